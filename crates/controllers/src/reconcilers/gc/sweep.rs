//! Decides which instances to delete because Joiner made them for this cluster and no claim has them.

use std::sync::Arc;

use cloudprovider::{Instance, InstanceState};
use cluster_state::View;
use lifecycle_api::{Node, Pod, keys};

use crate::{
    hash::HashSet,
    runtime::{Decision, Event},
};

/// The instances of the cluster `cluster_id` that no claim in `view` has or is launching.
pub(super) fn orphans<'a>(
    view: &View,
    cluster_id: &str,
    instances: impl IntoIterator<Item = &'a Instance>,
) -> Vec<&'a Instance> {
    let launching = view.claims().filter(|claim| claim.provider_id().is_none());
    let launching: HashSet<&str> = launching.map(|claim| claim.meta.uid.as_str()).collect();
    let is_orphan = |it: &&Instance| {
        it.cluster_id.as_deref() == Some(cluster_id)
            && it.problem.is_none()
            && it.state != InstanceState::Terminating
            && it
                .claim_uid
                .as_deref()
                .is_some_and(|uid| !uid.is_empty() && !launching.contains(uid))
            && view.claims_with_id(&it.provider_id).next().is_none()
    };
    instances.into_iter().filter(is_orphan).collect()
}

/// For how many passes a large sweep waits, which is a day by default.
const PATIENT_PASSES: u32 = 720;

/// Stops a sweep of much of the fleet, because its claims may be about to be restored.
#[derive(Default)]
pub(super) struct Breaker {
    passes: u32,
}

impl Breaker {
    /// Counts a pass that found `orphans` among the cluster's `instances`, and says why they stay.
    pub(super) fn stops(&mut self, orphans: usize, instances: usize) -> Option<String> {
        let is_much = orphans > 3.max(instances / 5);
        self.passes = if is_much { self.passes.saturating_add(1) } else { 0 };
        (1..=PATIENT_PASSES).contains(&self.passes).then(|| {
            format!(
                "{orphans} of {instances} instances have no claim, so they are kept for {PATIENT_PASSES} passes of garbage collection; restore the claims, or delete the machines yourself"
            )
        })
    }
}

/// What has been found out about one orphan.
#[derive(Default)]
pub(super) struct Observed {
    pub(super) nodes: Vec<Arc<Node>>,
    /// The pods on those Nodes, read from the API server.
    pub(super) pods: Option<Vec<Arc<Pod>>>,
    pub(super) still_exists: Option<bool>,
}

#[derive(Debug)]
pub(super) enum Action {
    ReadPods,
    GetInstance,
    /// Deletes the Nodes, and then the instance.
    Delete,
}

pub(super) fn decide(orphan: &Instance, seen: &Observed) -> Decision<Action> {
    Decision::new((), |decision| {
        let Some(node) = seen.nodes.first() else { return Some(Action::Delete) };
        // Termination is draining such a Node, and deletes the instance afterwards.
        if seen
            .nodes
            .iter()
            .any(|it| it.meta.is_deleting() && it.meta.has_finalizer(keys::FINALIZER))
        {
            return None;
        }
        let Some(pods) = &seen.pods else { return Some(Action::ReadPods) };
        if let Some(pod) = pods.iter().find(|pod| pod.is_workload()) {
            let message = format!(
                "the instance {} has no claim, but is kept because it runs {}; drain the Node to have it removed",
                orphan.provider_id,
                pod.path()
            );
            let node = seen.nodes.iter().find(|it| it.meta.name == pod.node_name).unwrap_or(node);
            decision.events.push(Event::warning(node, "InstanceWithoutClaim", message));
            return None;
        }
        // Since the listing, the cloud may have given the ID, and so the Nodes, to another machine.
        seen.still_exists.map_or(Some(Action::GetInstance), |it| it.then_some(Action::Delete))
    })
}
