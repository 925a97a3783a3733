//! Hands a task to the program in `tests/sim`, which is built for release because it runs for long.

use std::{env, ffi::OsString, os::unix::process::CommandExt, process::Command};

use anyhow::{Context, Result};

pub(crate) fn run(words: &[OsString]) -> Result<()> {
    let own = env::current_exe()?;
    let target = own.ancestors().nth(2).context("this program is not in a target folder")?;
    crate::cargo::build(&["--release", "--package", "joiner-sim"])?;
    let sim = target.join("release/joiner-sim");
    Err(Command::new(&sim).args(words).exec()).with_context(|| format!("start {}", sim.display()))
}
