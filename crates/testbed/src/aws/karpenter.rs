//! The real karpenter-provider-aws, which is not part of this repository.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use super::{Aws, CLUSTER, QUEUE};
use crate::{Result, require_only_loopback};

/// `KARPENTER_AWS`: the controller of karpenter-provider-aws 1.14.
pub fn karpenter_binary() -> Option<PathBuf> {
    env::var_os("KARPENTER_AWS").filter(|it| !it.is_empty()).map(Into::into)
}

/// The command that runs `binary` against `aws` and the cluster of `kubeconfig`, and no others.
///
/// Its metrics and probes listen on every interface, so this fails outside a network namespace
/// that has only loopback. The caller chooses their ports.
pub fn karpenter_command(binary: &Path, aws: &Aws, kubeconfig: &Path) -> Result<Command> {
    require_only_loopback("Karpenter's provider for AWS")?;
    let mut command = Command::new(binary);
    command.env_clear().envs(aws.env()).env("KUBECONFIG", kubeconfig);
    command.args([format!("--cluster-name={CLUSTER}"), format!("--interruption-queue={QUEUE}")]);
    Ok(command)
}
