//! Does for standalone Machines what a MachineDeployment does for its own: it notices that they
//! are outdated, and holds new ones back while their version could not join.

use jiff::Timestamp;
use lifecycle_api::Key;

use crate::{
    bootstrap::entries,
    keys,
    objects::{Cluster, Deployment, Machine},
};

/// By how many minor versions Kubernetes lets a kubelet be older than the API server.
const MAX_SKEW: u32 = 3;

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

/// Names the Machines of `pool` that have used up the supported skew. An upgrade of the Cluster waits
/// only for a deployment's own Machines, and so can leave Joiner's behind.
pub(crate) fn outdated<'a>(
    cluster: &Cluster,
    machines: impl Iterator<Item = &'a Machine> + Clone,
    pool: &Key,
) -> Option<String> {
    let control_plane = machines.clone().filter(|it| it.meta.labels.contains(keys::CONTROL_PLANE));
    let versions = control_plane.map(|it| it.spec.version.as_str());
    let newest = versions.fold(cluster.version(), |a, b| if minor(b) > minor(a) { b } else { a });
    let (major, latest) = minor(newest)?;
    let too_old = (major, latest.checked_sub(MAX_SKEW)?);
    let behind = machines.filter(|it| {
        minor(&it.spec.version).is_some_and(|own| own <= too_old)
            && it.launch().and_then(|it| Key::of_pool(&it.labels)).as_ref() == Some(pool)
    });
    let oldest = behind.min_by_key(|it| minor(&it.spec.version))?;
    Some(format!(
        "the Machine {} has {}, and the control plane has or is getting {newest}; a kubelet may be \
         at most {MAX_SKEW} minor versions older",
        oldest.meta.name, oldest.spec.version
    ))
}
