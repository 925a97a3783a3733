//! The variables that are meant for the script alone.

use tokio::process::Command;

const PREFIX: &str = "EXEC_ENV_";

/// Gives the script each `EXEC_ENV_NAME` as `NAME`. Under its own name, a variable such as
/// `CLUSTER_ID` or `KUBECONFIG` would configure Joiner too.
pub(crate) fn pass_to(script: &mut Command) {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.to_str()?.strip_prefix(PREFIX)?.to_owned(), value)));
    script.envs(variables.filter(|(name, _)| !name.is_empty()));
}
