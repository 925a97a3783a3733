//! Decides what keeps a node from being disrupted.

use std::sync::Arc;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionReason, Node, Pod, Protection, keys};

use super::{
    availability::{self, Terms},
    controls, delete_first, drain,
    interruption::is_imminent,
    workloads,
};

/// With `terminationGracePeriod` the drain removes every pod, so pods do not block a replacement.
fn pods_can_block(claim: &Claim, reason: DisruptionReason) -> bool {
    reason.only_saves() || reason.only_removes() || claim.spec.termination_grace_period.is_none()
}

/// Whether the node is about to stop whatever Joiner does, so that nothing can keep it.
pub(crate) fn is_inevitable(claim: &Claim, reason: DisruptionReason, now: Timestamp) -> bool {
    reason == DisruptionReason::Interrupted && is_imminent(claim, now)
}

/// What keeps `node` from being chosen for `reason`.
pub(crate) fn any(
    view: &View,
    claim: &Claim,
    node: &Node,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<String> {
    let job = || running_job(view, claim, node).filter(|_| reason.only_saves());
    lasting(view, claim, node, reason, now).or_else(job)
}

/// The pause, the annotation, the PodDisruptionBudget or the loss that keeps `node`.
pub(crate) fn lasting(
    view: &View,
    claim: &Claim,
    node: &Node,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<String> {
    let is_careful = reason.only_saves() && !controls::follows_karpenter(view, claim);
    let own = protection(view, claim, node, view.pods_on(&node.meta.name), reason, now)
        .or_else(|| pod_budget(view, claim, node, reason, now))
        .or_else(|| is_careful.then(|| availability::loss(view, node, now)).flatten());
    pause(view, claim).or(own).filter(|_| !is_inevitable(claim, reason, now))
}

/// Names a pod on `node` that is left to finish.
pub(crate) fn running_job(view: &View, claim: &Claim, node: &Node) -> Option<String> {
    let job = view.pods_on(&node.meta.name).find(|it| workloads::is_left_to_finish(view, it))?;
    let is_careful = !controls::follows_karpenter(view, claim);
    is_careful.then(|| format!("pod {} is left to finish", job.path()))
}

/// Says that the claim's pool is paused, if it is.
pub(crate) fn pause(view: &View, claim: &Claim) -> Option<String> {
    let pool = view.pool(&claim.pool_key()?).filter(|pool| controls::is_paused(view, pool))?;
    Some(format!("pool {} is paused", pool.meta.name))
}

/// The annotation on `node` or on one of `pods` that forbids disrupting it for `reason`.
pub(crate) fn protection<'a>(
    view: &View,
    claim: &Claim,
    node: &Node,
    pods: impl IntoIterator<Item = &'a Arc<Pod>>,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<String> {
    if is_inevitable(claim, reason, now) {
        return None;
    }
    if let Some(why) = super::buffers::hold(claim).filter(|_| reason.only_saves()) {
        return Some(why);
    }
    let is_careful = !controls::follows_karpenter(view, claim);
    let on_node = [
        Some(keys::DO_NOT_DISRUPT),
        reason.only_saves().then_some(keys::DO_NOT_CONSOLIDATE),
        is_careful.then_some(keys::SCALE_DOWN_DISABLED),
    ];
    let is_set = |key: &&str| node.meta.annotations.is_true(key);
    if let Some(key) = on_node.into_iter().flatten().find(is_set) {
        return Some(format!("the Node has the annotation {key}"));
    }
    let mut running = pods.into_iter().filter(|pod| {
        pods_can_block(claim, reason) && !pod.is_finished() && !pod.meta.is_deleting()
    });
    running.find_map(|pod| {
        let key = if matches!(pod.protection(now), Protection::Active(_)) {
            keys::DO_NOT_DISRUPT
        } else if is_careful && pod.meta.annotations.get(keys::SAFE_TO_EVICT) == Some("false") {
            keys::SAFE_TO_EVICT
        } else {
            Some(keys::DO_NOT_EVICT).filter(|key| pod.meta.annotations.is_true(key))?
        };
        Some(format!("pod {} has the annotation {key}", pod.path()))
    })
}

/// The pod disruption budget that would refuse an eviction from `node` now.
pub(crate) fn pod_budget(
    view: &View,
    claim: &Claim,
    node: &Node,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<String> {
    let terms =
        Terms { follows_karpenter: controls::follows_karpenter(view, claim), ..Terms::default() };
    let is_evictable = |pod: &&Arc<Pod>| {
        !pod.is_finished() && !pod.meta.is_deleting() && !drain::stays(pod, &terms, now)
    };
    let pods = view
        .pods_on(&node.meta.name)
        .filter(|_| pods_can_block(claim, reason))
        .filter(is_evictable);
    let deletes_first = delete_first::applies_for(view, claim, reason);
    // Without a replacement, a successor may have no room.
    let may_surge =
        !terms.follows_karpenter && !deletes_first && reason != DisruptionReason::OverLimit;
    let held = pods.clone().find_map(|pod| {
        let why = drain::held_by_budgets(pod, view.budgets_of(pod))?;
        (!may_surge || !workloads::surges(view, pod)).then_some(why)
    });
    if held.is_some() || !deletes_first {
        return held;
    }
    // The evicted pods may get no node until this one is gone, so a drain that waits for them
    // would never end.
    let pods: Vec<&Pod> = pods.map(|pod| &**pod).collect();
    pods.iter().flat_map(|pod| view.budgets_of(pod)).find_map(|budget| {
        let covered: Vec<_> = pods.iter().copied().filter(|pod| budget.covers(pod)).collect();
        let (name, count) = (&budget.meta.name, covered.len());
        (!budget.allows_at_once(&covered)).then(|| {
            format!("its pool deletes first, and the PodDisruptionBudget {name} does not let its {count} pods go at once")
        })
    })
}

/// Whether provisioning expects pods on the claim's node.
pub(crate) fn is_nominated(claim: &Claim, now: Timestamp) -> bool {
    claim.annotated_time(keys::NOMINATED_UNTIL).is_some_and(|until| now < until)
}
