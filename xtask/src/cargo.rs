//! Runs cargo from inside a task.

use anyhow::{Result, ensure};

pub(crate) fn build(selection: &[&str]) -> Result<()> {
    let status = testbed::cargo_build(crate::workspace()).args(selection).status()?;
    ensure!(status.success(), "Joiner does not build");
    Ok(())
}

/// The same selection as the end-to-end tests build, so that nothing is compiled twice.
pub(crate) fn build_all() -> Result<()> {
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    build(&["--workspace", "--bins", "--examples", "--profile", profile])
}
