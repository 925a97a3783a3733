//! Decides what keeps a node from being disrupted.

use std::{collections::HashSet, sync::Arc, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionBudget, DisruptionReason, Key, Node, Pod, Protection, keys};
use scheduling::{PendingPod, Problem};

use crate::{provisioning::fleet, runtime::time_left, termination::drain};

/// A pod that the scheduler has not looked at after this long is gated, or someone else's.
const SCHEDULER_LAG: Duration = Duration::from_mins(1);

/// A deadline would remove the pods anyway, so they do not hold back a replacement.
fn pods_matter(claim: &Claim, reason: DisruptionReason) -> bool {
    reason == DisruptionReason::Empty || claim.spec.termination_grace_period.is_none()
}

/// The annotation on `node` or on one of `pods` that forbids disrupting it for `reason`.
pub(crate) fn protection<'a>(
    claim: &Claim,
    node: &Node,
    pods: impl IntoIterator<Item = &'a Arc<Pod>>,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<String> {
    let on_node = [
        Some(keys::DO_NOT_DISRUPT),
        (reason == DisruptionReason::Empty).then_some(keys::DO_NOT_CONSOLIDATE),
    ];
    let is_set = |key: &&str| node.meta.annotations.is_true(key);
    if let Some(key) = on_node.into_iter().flatten().find(is_set) {
        return Some(format!("the Node has the annotation {key}"));
    }
    let mut running = pods
        .into_iter()
        .filter(|pod| pods_matter(claim, reason) && !pod.is_finished() && !pod.meta.is_deleting());
    running.find_map(|pod| {
        let key = if matches!(pod.protection(now), Protection::Active(_)) {
            keys::DO_NOT_DISRUPT
        } else {
            Some(keys::DO_NOT_EVICT).filter(|key| pod.meta.annotations.is_true(key))?
        };
        Some(format!("pod {} has the annotation {key}", pod.path()))
    })
}

/// The pod disruption budget that a drain of `node` would run into at once.
pub(crate) fn pod_budget(
    view: &View,
    claim: &Claim,
    node: &Node,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<String> {
    let is_evictable =
        |pod: &&Arc<Pod>| !pod.is_finished() && !pod.meta.is_deleting() && !drain::stays(pod, now);
    let mut pods =
        view.pods_on(&node.meta.name).filter(|_| pods_matter(claim, reason)).filter(is_evictable);
    pods.find_map(|pod| drain::held_by_budgets(pod, view.all::<DisruptionBudget>()))
}

/// Whether provisioning expects pods on the claim's node.
pub(super) fn is_nominated(claim: &Claim, now: Timestamp) -> bool {
    claim.annotated_time(keys::NOMINATED_UNTIL).is_some_and(|until| now < until)
}

/// The claims that others are waiting for as their replacements.
pub(super) fn replacements(view: &View) -> HashSet<Key> {
    let answers = view.claims().filter_map(|claim| claim.disruption()?.answer);
    answers.flat_map(|answer| answer.claims().collect::<Vec<_>>()).collect()
}

/// The pods that wait for a node and the nodes there are, with each node's claim, if any pod
/// waits. This covers the time before provisioning, if it runs at all, has nominated anything.
pub(super) fn waiting_pods(view: &View, now: Timestamp) -> Option<(Problem, Vec<Option<Key>>)> {
    let is_young = |pod: &Pod| {
        pod.meta.created.is_some_and(|born| time_left(born, SCHEDULER_LAG, now).is_some())
    };
    let is_waiting = |pod: &&Arc<Pod>| {
        pod.is_workload()
            && !pod.meta.is_deleting()
            && (pod.status.is_unschedulable || is_young(pod))
    };
    // Volumes can only narrow the choice, so leaving them out errs towards keeping a node.
    let without_volumes = |pod: &Arc<Pod>| {
        let mut pod = pod.clone();
        if !pod.volume_claims.is_empty() {
            Arc::make_mut(&mut pod).volume_claims.clear();
        }
        PendingPod::new(pod)
    };
    let mut problem = Problem::default();
    problem.pods = view.unbound_pods().filter(is_waiting).map(without_volumes).collect();
    if problem.pods.is_empty() {
        return None;
    }
    let members = fleet::members(view, |_| None).into_iter();
    let (nodes, claims) =
        members.map(|member| (member.node, member.claim.map(|claim| claim.key()))).unzip();
    problem.nodes = nodes;
    Some((problem, claims))
}
