//! Runs cargo from a program that cargo started.

use std::{env, path::Path, process::Command};

/// A quiet `cargo build` in `workspace`, for a test that needs another package's binaries.
///
/// It drops the variables that the outer cargo set for the running package. Build scripts watch
/// them, so with them much would be compiled again.
pub fn cargo_build(workspace: &Path) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.args(["build", "--quiet"]).current_dir(workspace);
    for (key, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"]
            .iter()
            .any(|it| key.to_string_lossy().starts_with(it))
        {
            cargo.env_remove(key);
        }
    }
    cargo
}
