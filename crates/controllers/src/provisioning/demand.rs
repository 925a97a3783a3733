//! Gathers the pods that need a node, and solves for them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use cluster_state::{Cached, View};
use jiff::Timestamp;
use lifecycle_api::{
    ApiVersion, Claim, DaemonSet, DisruptionBudget, DisruptionReason, Key, Pod, Protection,
};
use scheduling::{PendingPod, Plan, Problem};

use super::fleet;
use crate::runtime::Scope;

/// The pods that need a node, each with the leaving claim that it is on, if it is not pending.
#[derive(Default)]
pub(super) struct Demand {
    pub(super) pods: Vec<(PendingPod, Option<Key>)>,
    /// The claims that have asked for a replacement and have no answer yet, the oldest first.
    pub(super) asking: Vec<Arc<Claim>>,
}

impl Demand {
    /// `hints` says where an earlier round put each pod, by UID.
    pub(super) fn gather(
        view: &View,
        scope: &Scope,
        hints: &HashMap<String, String>,
        now: Timestamp,
    ) -> Self {
        let mut demand = Self::default();
        let mut add = |pod: &Arc<Pod>, from: Option<Key>, fallback: Option<&String>| {
            let mut pending = PendingPod::new(pod.clone());
            pending.hint = hints.get(&pod.meta.uid).or(fallback).cloned();
            demand.pods.push((pending, from));
        };
        view.unbound_pods()
            .filter(|pod| pod.is_provisionable())
            .for_each(|pod| add(pod, None, None));

        let mut leaving: Vec<_> =
            view.claims().filter(|c| c.is_leaving() && scope.owns_claim(view, c)).collect();
        leaving.sort_by_key(|claim| (claim.disruption().map(|it| it.since), claim.key()));
        for claim in leaving {
            let disruption = claim.disruption();
            let answer = disruption.as_ref().and_then(|it| it.answer.as_ref());
            if !claim.meta.is_deleting() {
                let is_static = claim
                    .pool_key()
                    .and_then(|key| view.pool(&key))
                    .is_some_and(|pool| pool.replicas.is_some());
                let is_for_emptiness =
                    disruption.as_ref().is_none_or(|it| it.reason == DisruptionReason::Empty);
                if is_static || is_for_emptiness || has_failed(view, claim) {
                    continue;
                }
                demand.asking.extend(answer.is_none().then(|| claim.clone()));
            }
            let replacement =
                answer.and_then(|answer| answer.claims().next()).map(|key| fleet::id_of(&key));
            let pods = view.nodes_of(claim).flat_map(|node| view.pods_on(&node.meta.name));
            for pod in
                pods.filter(|pod| pod.is_reschedulable() && will_leave(view, claim, pod, now))
            {
                add(pod, Some(claim.key()), replacement.as_ref());
            }
        }
        demand
    }
}

/// v1alpha5 lets a node expire even if its pods fit nowhere.
pub(crate) fn goes_regardless(claim: &Claim) -> bool {
    claim.version == ApiVersion::V1Alpha5
        && claim.disruption().is_some_and(|it| it.reason == DisruptionReason::Expired)
}

/// Whether the claim's replacement was refused or has been lost, so that it will stay.
pub(super) fn has_failed(view: &View, claim: &Claim) -> bool {
    claim.disruption().and_then(|disruption| disruption.answer).is_some_and(|answer| {
        answer.blocked.is_some() && !goes_regardless(claim)
            || answer.claims().any(|key| view.claim(&key).is_none_or(|it| it.meta.is_deleting()))
    })
}

/// A node for a pod that no drain can move would stand empty.
fn will_leave(view: &View, claim: &Claim, pod: &Pod, now: Timestamp) -> bool {
    let budgets: Vec<_> =
        view.all::<DisruptionBudget>().filter(|budget| budget.covers(pod)).collect();
    let is_stuck = matches!(pod.protection(now), Protection::Active(_))
        || budgets.len() > 1
        || budgets.iter().any(|budget| budget.always_blocks(pod));
    !is_stuck || claim.spec.termination_grace_period.is_some()
}

/// Adds the objects that decide where pods can go, other than nodes and pools.
pub(super) fn add_surroundings(problem: &mut Problem, view: &View) {
    fn all<T: Cached>(view: &View) -> Vec<Arc<T>> {
        view.all().cloned().collect()
    }
    problem.namespaces = all(view);
    problem.volume_claims = all(view);
    problem.volumes = all(view);
    problem.storage_classes = all(view);

    // Admission may add to what a template asks for, so a DaemonSet's newest pod knows better.
    let mut newest: HashMap<&str, &Arc<Pod>> = HashMap::new();
    for pod in view.all::<Pod>() {
        if let Some(owner) = pod.meta.owner("apps/v1", "DaemonSet") {
            let held = newest.entry(&owner.uid).or_insert(pod);
            *held = std::cmp::max_by_key(*held, pod, |pod| (pod.meta.created, &pod.meta.name));
        }
    }
    let daemon = |set: &Arc<DaemonSet>| {
        let mut pod = set.pod();
        if let Some(running) = newest.get(set.meta.uid.as_str()) {
            Arc::make_mut(&mut pod.spec).requests.raise_to(&running.spec.requests);
        }
        Arc::new(pod)
    };
    problem.daemons =
        view.all::<DaemonSet>().filter(|set| !set.meta.is_deleting()).map(daemon).collect();
    problem.daemons.sort_by_key(|pod| pod.path());
}

pub(super) struct Solution {
    pub(super) plan: Plan,
    /// The pods that the plan is about, each with the claim that it leaves.
    pub(super) pods: Vec<(Arc<Pod>, Option<Key>)>,
    /// Why each claim that cannot be replaced cannot.
    pub(super) blocked: BTreeMap<Key, String>,
}

/// A replacement is all or nothing: if one of a claim's pods fits nowhere, no node is launched
/// for the others.
pub(super) fn solve(mut problem: Problem, demand: &Demand) -> Solution {
    let (mut pods, mut blocked) = (demand.pods.clone(), BTreeMap::new());
    loop {
        problem.pods = pods.iter().map(|(pod, _)| pod.clone()).collect();
        let plan = scheduling::solve(&problem);
        let mut causes = BTreeMap::new();
        for unplaced in &plan.unplaced {
            if let Some((pending, Some(from))) = pods.get(unplaced.pod) {
                causes.entry(from.clone()).or_insert_with(|| {
                    format!("pod {} fits nowhere: {}", pending.pod.path(), unplaced.reason)
                });
            }
        }
        let stuck =
            demand.asking.iter().filter_map(|claim| Some((claim, causes.remove(&claim.key())?)));
        let (tolerated, mut refused): (Vec<_>, Vec<_>) =
            stuck.partition(|(claim, _)| goes_regardless(claim));
        if refused.is_empty() {
            blocked.extend(tolerated.into_iter().map(|(claim, cause)| (claim.key(), cause)));
            return Solution {
                plan,
                pods: pods.into_iter().map(|(it, from)| (it.pod, from)).collect(),
                blocked,
            };
        }
        // Under a tight limit they may only be in each other's way, so the older half tries again.
        blocked
            .extend(refused.drain(refused.len() / 2..).map(|(claim, cause)| (claim.key(), cause)));
        pods.retain(|(_, from)| !from.as_ref().is_some_and(|from| blocked.contains_key(from)));
    }
}
