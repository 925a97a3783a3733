//! The pods that a claim was made for. A claim keeps `joiner/planned-pods` until provisioning knows
//! whether it has succeeded, and is called open until then.

use cluster_state::View;
use lifecycle_api::{Catalogue, Claim, Pod, keys};
use lifecycle_core::{Effect, Meta, Taint, merge, names};

use super::steering::{is_cordoned, is_lifted};

/// The value of `joiner/failure` on a claim that came up but is of no use to its pods.
pub(crate) const PODS_NOT_SCHEDULED: &str = "pods_not_scheduled";
/// A sample of this size says as much about a node as all its pods would.
const MAX_PODS: usize = 256;

/// The start of the pod's UID, which is enough to tell pending pods apart.
pub(crate) fn id_of(pod: &Pod) -> &str {
    pod.meta.uid.get(..13).unwrap_or(&pod.meta.uid)
}

pub(crate) fn outcome_pending(claim: &Claim) -> bool {
    claim.meta.annotations.contains(keys::PLANNED_PODS)
}

/// Whether the claim is being deleted, or launch has given it up.
pub(crate) fn is_ending(claim: &Claim) -> bool {
    claim.meta.is_deleting() || claim.meta.annotations.contains(keys::FAILURE)
}

/// Setting such a claim's offerings aside is enough, so its pool's others can be tried at once.
pub(crate) fn is_sold_out(claim: &Claim) -> bool {
    claim.meta.annotations.get(keys::FAILURE) == Some("insufficient_capacity")
        && claim.meta.annotations.contains(keys::UNAVAILABLE)
}

/// Whether the claim was of no use to its pods, and its node is still there and empty.
pub(crate) fn is_unused(view: &View, claim: &Claim) -> bool {
    claim.meta.annotations.get(keys::FAILURE) == Some(PODS_NOT_SCHEDULED)
        && !claim.meta.is_deleting()
        && !super::has_workload(view, claim)
}

/// The IDs of the pods. A static pool's claim has none.
pub(crate) fn of(claim: &Claim) -> impl Iterator<Item = &str> {
    let ids = claim.meta.annotations.get(keys::PLANNED_PODS).unwrap_or_default();
    ids.split(',').filter(|id| !id.is_empty())
}

pub(crate) fn store<'a>(claim: &mut Meta, ids: impl IntoIterator<Item = &'a str>) {
    let ids: Vec<_> = ids.into_iter().take(MAX_PODS).collect();
    claim.annotations.set(keys::PLANNED_PODS, ids.join(","));
}

/// The taints that keep pods off the claim's Node, and that neither the claim nor its instance type
/// announced.
pub(crate) fn undeclared_taints<'a>(
    view: &'a View,
    claim: &'a Claim,
    catalogue: Option<&'a Catalogue>,
) -> impl Iterator<Item = &'a Taint> {
    let name = claim.meta.labels.get(names::INSTANCE_TYPE);
    let of_type = catalogue.zip(name).and_then(|(all, name)| all.get(name));
    let of_type = of_type.map_or(&[][..], |it| &it.taints);
    let declared = [&claim.spec.taints[..], &claim.spec.startup_taints, of_type];
    let nodes = view.nodes_of(claim).filter(|node| !is_cordoned(node) && !node.is_leaving());
    nodes.flat_map(|node| &node.taints).filter(move |taint| {
        taint.effect != Effect::PreferNoSchedule
            && !keys::is_ephemeral(taint)
            && !is_lifted(taint)
            && !declared.iter().any(|list| merge::contains(list, taint))
    })
}
