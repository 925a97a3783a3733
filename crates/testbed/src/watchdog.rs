//! Clean-up that happens even when the owner is killed.

use std::{
    ffi::OsStr,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::{Result, error::Context};

/// A shell that leads a new process group and runs a script when this process dies.
///
/// It blocks on a pipe that only the owner holds open, which the kernel closes on any kind of
/// exit. Dropping it kills the whole group without running the script.
#[derive(Debug)]
pub(crate) struct Watchdog(Child);

impl Watchdog {
    /// The script finds `args` in `$1` and up.
    pub(crate) fn spawn(script: &str, args: &[&OsStr]) -> Result<Self> {
        // The kernel sends SIGHUP to an orphaned group that has a paused member.
        let script = format!("trap '' HUP INT TERM; read -r _; {script}");
        Command::new("/bin/sh")
            .args(["-c", &script, "testbed-watchdog"])
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .map(Self)
            .step("start /bin/sh as a watchdog")
    }

    /// The group's ID, which cannot be reused until this is dropped.
    pub(crate) fn group(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = kill_process_group(self.group(), Signal::KILL);
        let _ = self.0.wait();
    }
}
