//! Does for standalone Machines what a MachineDeployment does for its own: it notices that they
//! are outdated, and holds new ones back while their version could not join.

use jiff::Timestamp;

use crate::{
    bootstrap::entries,
    keys,
    objects::{Deployment, Machine},
};

/// Why `machine` should be replaced by one from `deployment` as that is now.
pub(crate) fn reason(
    machine: &Machine,
    deployment: &Deployment,
    now: Timestamp,
) -> Option<&'static str> {
    if deployment.spec.paused {
        return None;
    }
    let (made_from, current) = (machine.launch()?.source, deployment.source().ok()?);
    let is_restarted = (machine.meta.created.zip(deployment.rollout_after()))
        .is_some_and(|(created, after)| created < after && after <= now);
    if made_from.version != current.version {
        Some("VersionDrifted")
    } else if made_from.infrastructure != current.infrastructure {
        Some("InfrastructureTemplateDrifted")
    } else if made_from != current {
        Some("BootstrapTemplateDrifted")
    } else {
        is_restarted.then_some("RolloutRequested")
    }
}

fn minor(version: &str) -> Option<(u32, u32)> {
    let mut parts = version.trim_start_matches('v').split('.').map(str::parse);
    Some((parts.next()?.ok()?, parts.next()?.ok()?))
}

/// Why a Machine of `deployment` could not join the control plane among `machines`. A managed
/// control plane has no Machines, and is not checked.
pub(crate) fn version_skew<'a>(
    deployment: &Deployment,
    machines: impl IntoIterator<Item = &'a Machine>,
) -> Option<String> {
    let source = deployment.source().ok()?;
    let version = source.version?;
    let own = minor(&version)?;
    let skipped = deployment.meta.annotations.get(keys::SKIP_PREFLIGHT).unwrap_or_default();
    let is_checked = |check| !entries(skipped).any(|it| it == check || it == "All");
    let is_kubeadm = source.bootstrap.is_some_and(|it| it.cloned_kind() == "KubeadmConfig");
    let mut control_plane = (machines.into_iter())
        .filter(|it| it.meta.labels.contains(keys::CONTROL_PLANE) && !it.meta.is_deleting());
    control_plane.find_map(|machine| {
        let (theirs, named) = (minor(&machine.spec.version)?, &machine.spec.version);
        let rule = if own > theirs && is_checked("KubernetesVersionSkew") {
            "a kubelet must not be newer"
        } else if own != theirs && is_kubeadm && is_checked("KubeadmVersionSkew") {
            "kubeadm joins only with the same minor version"
        } else {
            return None;
        };
        Some(format!("its version is {version} and the control plane's is {named}, but {rule}"))
    })
}
