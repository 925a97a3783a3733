//! The pods that a claim was made for. A claim keeps `joiner/planned-pods` until provisioning knows
//! whether it has succeeded, and is called open until then.

use std::{collections::BTreeSet, sync::Arc};

use cluster_state::View;
use lifecycle_api::{Catalogue, Claim, Phase, Pod, Stage, keys};
use lifecycle_core::{Effect, Meta, Taint, merge, names};

use super::pods_of;
use super::steering::{is_cordoned, is_lifted};

/// The value of `joiner/failure` on a claim that came up but is of no use to its pods.
pub(crate) const PODS_NOT_SCHEDULED: &str = "pods_not_scheduled";
/// A sample of this size says as much about a node as all its pods would.
const MAX_PODS: usize = 256;

/// The start of the pod's UID, which is enough to tell pending pods apart.
pub(crate) fn id_of(pod: &Pod) -> &str {
    pod.meta.uid.get(..13).unwrap_or(&pod.meta.uid)
}

/// The start of the UID of the pod's controller.
pub(crate) fn workload_of(pod: &Pod) -> Option<&str> {
    let owner = pod.meta.owners.iter().find(|it| it.controller == Some(true))?;
    Some(owner.uid.get(..13).unwrap_or(&owner.uid))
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

pub(crate) fn store_workloads<'a>(claim: &mut Meta, pods: impl IntoIterator<Item = &'a Pod>) {
    let ids: BTreeSet<_> = pods.into_iter().take(MAX_PODS).filter_map(workload_of).collect();
    if !ids.is_empty() {
        claim.annotations.set(keys::PLANNED_WORKLOADS, Vec::from_iter(ids).join(","));
    }
}

/// The IDs of the workloads that an open claim was made for.
pub(crate) fn workloads(claim: &Claim) -> impl Iterator<Item = &str> {
    let ids = claim.meta.annotations.get(keys::PLANNED_WORKLOADS).unwrap_or_default();
    ids.split(',').filter(|id| !id.is_empty())
}

fn has_started(pod: &Pod) -> bool {
    matches!(pod.status.phase, Phase::Running | Phase::Succeeded)
        && !pod.is_daemon()
        && !pod.is_static()
}

/// Whether a workload's pod runs on the claim's node, or has run to its end there.
pub(crate) fn has_started_a_pod(view: &View, claim: &Claim) -> bool {
    pods_of(view, claim).any(|pod| has_started(pod))
}

/// Whether pods are bound to the claim's node and none has started. They stay bound for about a
/// minute after the Node is gone, and so are neither pending nor replaced.
pub(crate) fn has_only_unstarted_pods(view: &View, claim: &Claim) -> bool {
    let node = &claim.status.node_name;
    !node.is_empty()
        && view.pods_on(node).any(|pod| pod.is_reschedulable())
        && !view.pods_on(node).any(|pod| has_started(pod))
}

/// The pending pods that have taken the place of the claim's planned pods, if those are all gone
/// and none has started on its node.
pub(crate) fn successors<'a>(view: &'a View, claim: &Claim) -> Vec<&'a Arc<Pod>> {
    if !claim.has_reached(Stage::Registered) || has_started_a_pod(view, claim) {
        return Vec::new();
    }
    let (planned, workloads): (BTreeSet<_>, BTreeSet<_>) =
        (of(claim).collect(), workloads(claim).collect());
    let is_successor = |pod: &&Arc<Pod>| {
        pod.meta.created >= claim.meta.created
            && pod.is_provisionable()
            && workload_of(pod).is_some_and(|id| workloads.contains(id))
    };
    let is_planned = |pod: &Arc<Pod>| {
        !pod.meta.is_deleting() && !pod.is_finished() && planned.contains(id_of(pod))
    };
    let found: Vec<_> = view.unbound_pods().filter(is_successor).collect();
    let is_gone = |pod| !is_planned(pod);
    match found.iter().copied().all(is_gone) && !found.is_empty() && view.all::<Pod>().all(is_gone)
    {
        true => found,
        false => Vec::new(),
    }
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
