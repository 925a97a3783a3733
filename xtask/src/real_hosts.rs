//! Hands a task to the program in `tests/hosts`, which reads the arguments itself.

use std::{env, ffi::OsString, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    pub(crate) words: Vec<OsString>,
}

pub(crate) fn run(task: &str, args: &Args) -> Result<()> {
    // Before the build, which may replace this program.
    let hosts = env::current_exe()?.with_file_name("hosts");
    crate::cargo::build_all()?;
    Err(Command::new(&hosts).arg(task).args(&args.words).exec())
        .with_context(|| format!("start {}", hosts.display()))
}
