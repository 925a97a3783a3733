//! Gathers the pods that need a node.

use std::{sync::Arc, time::Duration};

use cluster_state::View;
use lifecycle_api::{Claim, DisruptionReason, Key, Pod};
use scheduling::PendingPod;

use super::id_of;
use crate::{
    hash::{HashMap, HashSet},
    rules::{
        availability::Terms, delete_first, drain, launch_backoff::LaunchBackoff, moves::StoredMove,
        planned_pods, pods_of, replacement::has_failed, workloads,
    },
    runtime::{Snapshot, time_left},
};

/// A pod that the scheduler has not tried after this long is gated, or has another scheduler.
const SCHEDULER_LAG: Duration = Duration::from_mins(1);

/// The pods that need a node, each with the leaving claim that it is on, if it is not pending.
#[derive(Default)]
pub(crate) struct Demand {
    pub(crate) pods: Vec<(PendingPod, Option<Key>)>,
    /// The claims that have asked for a replacement and have no answer yet, the oldest first.
    pub(crate) awaiting_plan: Vec<Arc<Claim>>,
}

impl Demand {
    /// `hints` says where an earlier round put each pod, by UID.
    pub(crate) fn gather(snapshot: Snapshot<'_>, hints: &HashMap<String, String>) -> Self {
        let Snapshot { view, scope, now, .. } = snapshot;
        let mut demand = Self::default();
        // The claims say what their pods were planned for, which a restart would otherwise forget.
        let open = view.claims().filter(|claim| !claim.meta.is_deleting());
        let planned: HashMap<_, _> =
            open.flat_map(|claim| planned_pods::of(claim).map(move |id| (id, claim))).collect();
        let mut add = |pod: &Arc<Pod>, from: Option<Key>, fallback: Option<&String>| {
            let mut pending = PendingPod::new(pod.clone());
            let planned = || planned.get(planned_pods::id_of(pod)).map(|it| id_of(&it.key()));
            pending.hint = hints.get(&pod.meta.uid).cloned().or_else(planned).or(fallback.cloned());
            demand.pods.push((pending, from));
        };
        workloads::pending(view).for_each(|pod| add(pod, None, None));

        let mut leaving: Vec<_> =
            view.claims().filter(|c| c.is_leaving() && scope.owns_claim(view, c)).collect();
        leaving.sort_by_key(|claim| (claim.disruption().map(|it| it.since), claim.key()));
        for claim in leaving {
            let disruption = claim.disruption();
            // A node for these pods would cost what their move is to save. If the scheduler finds
            // no room for one, it becomes pending and gets a node then.
            if disruption.as_ref().is_some_and(|it| it.reason == DisruptionReason::Underutilized)
                && !has_lost_room(claim)
            {
                continue;
            }
            // These pods get a node once they are pending.
            if delete_first::applies(view, claim) {
                continue;
            }
            let answer = disruption.as_ref().and_then(|it| it.planned.as_ref());
            if !claim.meta.is_deleting() {
                let is_static = claim
                    .pool_key()
                    .and_then(|key| view.pool(&key))
                    .is_some_and(|pool| pool.replicas.is_some());
                let is_only_removed = disruption.as_ref().is_none_or(|it| it.reason.only_removes());
                if is_static || is_only_removed || has_failed(view, claim) {
                    continue;
                }
                demand.awaiting_plan.extend(answer.is_none().then(|| claim.clone()));
            }
            let replacement =
                answer.and_then(|answer| answer.claims().next()).map(|key| id_of(&key));
            // A node that is launched for a pod that no drain can evict would stay empty.
            let terms = Terms::of(view, claim, now);
            for pod in returning(view, claim, &terms) {
                if !drain::is_stuck(view, claim, &terms, &pod, now) {
                    add(&pod, Some(claim.key()), replacement.as_ref());
                }
            }
        }
        demand
    }

    /// Adds the pods that moves of consolidation will evict, each with its planned node as a hint.
    pub(crate) fn with_moves(mut self, Snapshot { view, scope, now, .. }: Snapshot<'_>) -> Self {
        let moving = view.claims().filter_map(|it| Some((it, StoredMove::of(it)?)));
        let moving = moving.filter(|(it, _)| !has_lost_room(it));
        let mut moving: Vec<_> = moving.filter(|(it, _)| scope.owns_claim(view, it)).collect();
        moving.sort_by_key(|(claim, _)| claim.key());
        for (claim, stored) in moving {
            let hosts = stored.host_by_pod();
            for pod in returning(view, claim, &Terms::of(view, claim, now)) {
                let mut pending = PendingPod::new(pod.clone());
                pending.hint = hosts.get(planned_pods::id_of(&pod)).map(|&id| id.into());
                self.pods.push((pending, Some(claim.key())));
            }
        }
        self
    }

    /// Every pod that will need room: those of `gather`, `with_moves` and `unbound`.
    pub(crate) fn all(at: Snapshot<'_>) -> Self {
        let mut demand = Self::gather(at, &HashMap::default()).with_moves(at);
        let untried = Self::unbound(at).pods.into_iter();
        demand.pods.extend(untried.filter(|(it, _)| !it.pod.is_provisionable()));
        demand.awaiting_plan.clear();
        demand
    }

    /// The unbound pods, including new ones that the scheduler has not tried yet.
    pub(crate) fn unbound(Snapshot { view, now, .. }: Snapshot<'_>) -> Self {
        let is_new = |pod: &Pod| {
            pod.meta.created.is_some_and(|created| time_left(created, SCHEDULER_LAG, now).is_some())
        };
        let pods = view.unbound_pods().filter(|pod| pod.is_workload() && !pod.meta.is_deleting());
        // No node is kept for a pod that the scheduler has refused an empty one.
        let backoffs: Vec<_> =
            view.pools().filter_map(|pool| LaunchBackoff::of(view, pool)).collect();
        let pods = pods.filter(|pod| {
            !backoffs.iter().any(|it| it.holds_pod(pod, now).is_some_and(|it| it.is_refused))
        });
        let pods = pods.filter(|pod| pod.status.is_unschedulable || is_new(pod));
        let pods = pods.map(|pod| (PendingPod::new(pod.clone()), None));
        Self { pods: pods.collect(), awaiting_plan: Vec::new() }
    }

    /// Keeps the pods that pass `keep`. A claim that loses a pod gets no answer in this round,
    /// because an answer says that all its pods have room.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&Pod) -> bool) {
        let dropped = self.pods.extract_if(.., |(it, _)| !keep(&it.pod));
        let incomplete: HashSet<_> = dropped.filter_map(|(_, from)| from).collect();
        let unanswered =
            self.awaiting_plan.extract_if(.., |claim| incomplete.contains(&claim.key()));
        let unanswered: HashSet<_> = unanswered.map(|claim| claim.key()).collect();
        self.pods.retain(|(_, from)| !from.as_ref().is_some_and(|it| unanswered.contains(it)));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pods.is_empty() && self.awaiting_plan.is_empty()
    }
}

/// Whether new pods have taken the room that a move had planned for the pods of `claim`. Provisioning
/// then plans them like those of any other replacement.
fn has_lost_room(claim: &Claim) -> bool {
    !claim.meta.is_deleting() && claim.disruption().is_some_and(|it| it.retries.is_some())
}

/// The successors of the claim's pods, as they will be.
fn returning(view: &View, claim: &Claim, terms: &Terms) -> Vec<Arc<Pod>> {
    let pods =
        pods_of(view, claim).filter(|it| it.is_reschedulable() && terms.comes_back(view, it));
    pods.map(|it| workloads::successor(view, it)).collect()
}
