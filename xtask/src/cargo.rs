//! Runs cargo from inside a task.

use std::{env, process::Command};

use anyhow::{Result, ensure};

pub(crate) fn build(selection: &[&str]) -> Result<()> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet"]).args(selection).current_dir(crate::workspace());
    // Build scripts watch these, and the outer cargo set them for this program alone.
    for (key, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|it| key.to_string_lossy().starts_with(it))
        {
            cargo.env_remove(key);
        }
    }
    ensure!(cargo.status()?.success(), "Joiner does not build");
    Ok(())
}

/// The same selection as the end-to-end tests build, so that nothing is compiled twice.
pub(crate) fn build_all() -> Result<()> {
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    build(&["--workspace", "--bins", "--examples", "--profile", profile])
}
