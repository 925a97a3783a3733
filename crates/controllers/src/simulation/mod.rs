//! Turns the cache into the solver's input, and the solver's plan back into claims and pods.
//! Provisioning, disruption and `explain` all simulate scheduling through this module.

mod demand;
pub(crate) mod fleet;
mod nodes;
pub(crate) mod room;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use cluster_state::{Cached, View};
use lifecycle_api::{Claim, DaemonSet, Key, OfferingId, Pod, Pool, Stage};
use scheduling::{PendingPod, Plan, PoolSupply, Problem, Reason};

pub(crate) use self::{demand::Demand, nodes::id_of};
use crate::{
    Error,
    hash::{HashMap, HashSet},
    rules::{
        planned_pods::{outcome_pending, undeclared_taints},
        replacement::goes_regardless,
        roll::{is_rolling, next_in_roll},
    },
    runtime::{Snapshot, time_left},
    supply::Supply,
};

/// What the indices and keys in a plan refer to.
#[derive(Default)]
pub(crate) struct PlanIndex {
    /// The ID and the claim of each existing node.
    pub(crate) nodes: Vec<(String, Option<Arc<Claim>>)>,
    pub(crate) pools: HashMap<Key, Arc<Pool>>,
    /// One line for each pool that may not launch, with the reason.
    pub(crate) excluded: Vec<String>,
}

impl PlanIndex {
    /// Why a pod fits nowhere, including the pools that the solver was not given.
    pub(crate) fn describe(&self, reason: &Reason) -> String {
        let mut parts = vec![reason.to_string()];
        if let Reason::NoFit(causes) = reason {
            parts.truncate(causes.len());
            parts.extend_from_slice(&self.excluded);
        }
        if parts.is_empty() { reason.to_string() } else { parts.join("; ") }
    }
}

/// A copy of all that the solver needs, so that it can run without holding the cache.
pub(crate) struct Simulation {
    pub(crate) problem: Problem,
    index: PlanIndex,
    demand: Demand,
    /// Pods that take room before those of `demand`, and get no new node.
    reserved: Vec<PendingPod>,
    /// What stays set aside if a pod has no other place than an avoided offering.
    sold_out: BTreeSet<OfferingId>,
}

pub(crate) struct Solution {
    pub(crate) plan: Plan,
    pub(crate) index: PlanIndex,
    /// The pods that the plan is about, each with the claim that it leaves.
    pub(crate) pods: Vec<(Arc<Pod>, Option<Key>)>,
    /// The claims that asked for a replacement, the oldest first.
    pub(crate) awaiting_plan: Vec<Arc<Claim>>,
    /// Those of them that cannot be replaced, each with the reason.
    pub(crate) blocked: BTreeMap<Key, String>,
}

impl Simulation {
    pub(crate) fn new(snapshot: Snapshot<'_>, supply: &Supply, demand: Demand) -> Self {
        let (mut problem, mut index) = (Problem::default(), PlanIndex::default());
        let mut members = nodes::members(snapshot.view, |key| supply.catalogues.get(key).cloned());
        let attach_limits = nodes::share_attach_limits(&mut members);
        let usage = supply.usage(snapshot);
        for nodes::Member { node, claim, .. } in members {
            index.nodes.push((node.id.clone(), claim));
            problem.nodes.push(node);
        }
        for pool in snapshot.our_pools().into_iter().filter(|pool| pool.replicas.is_none()) {
            match supply.usable(pool) {
                Ok(catalogue) => {
                    let mut supply = PoolSupply::new(pool.clone(), catalogue.clone());
                    (supply.headroom, supply.attach_limits) =
                        (usage.headroom(pool), attach_limits.clone());
                    problem.pools.push(supply);
                    index.pools.insert(pool.key(), pool.clone());
                }
                Err(why) => index.excluded.push(format!("pool {}: {why}", pool.meta.name)),
            }
        }
        problem.set_aside = &supply.set_aside | &supply.avoided;
        problem.ignores_preferences = snapshot.settings.ignores_preferences;
        problem.relaxes_min_values = snapshot.settings.relaxes_min_values;
        problem.max_new_nodes =
            snapshot.settings.max_nodes.map(|most| most.saturating_sub(usage.nodes));
        add_cluster_objects(&mut problem, snapshot.view);
        Self { problem, index, demand, reserved: Vec::new(), sold_out: supply.set_aside.clone() }
    }

    /// Keeps other pods out of the room that moves have planned for theirs.
    pub(crate) fn reserve_for_moves(&mut self, at: Snapshot<'_>) {
        // A move's replacement may not have been created yet.
        let exists = |id: &String| self.index.nodes.binary_search_by(|it| it.0.cmp(id)).is_ok();
        let moving = Demand::default().with_moves(at).pods.into_iter().map(|(pod, _)| pod);
        self.reserved = moving.filter(|it| it.hint.as_ref().is_none_or(exists)).collect();
    }

    /// Keeps the pods of leaving nodes off those that a roll will replace next.
    pub(crate) fn avoid_rolls(&mut self, at: Snapshot<'_>) {
        let has_leaving = self.demand.pods.iter().any(|(_, from)| from.is_some());
        let pools =
            at.our_pools().into_iter().filter(|it| has_leaving && is_rolling(at.view, it, at.now));
        let next: HashSet<_> = pools.flat_map(|it| next_in_roll(at.view, it, at.now)).collect();
        for node in &mut self.problem.nodes {
            node.is_leaving_soon = node.name.as_deref().is_some_and(|it| next.contains(it));
        }
    }

    /// Leaves only new nodes for the pods.
    pub(crate) fn close_nodes(&mut self) {
        self.problem.nodes.iter_mut().for_each(|node| node.takes_pods = false);
    }

    /// Expects a new Node to lose the taints that nothing declared, until `--scheduling-timeout`
    /// after it is initialized. Agents often taint a Node until they are ready.
    pub(crate) fn overlook_new_taints(&mut self, at: Snapshot<'_>, supply: &Supply) {
        for (node, (_, claim)) in self.problem.nodes.iter_mut().zip(&self.index.nodes) {
            let is_late =
                |since| time_left(since, at.settings.scheduling_timeout, at.now).is_none();
            let Some(claim) = claim.as_ref().filter(|claim| {
                outcome_pending(claim) && !claim.reached_at(Stage::Initialized).is_some_and(is_late)
            }) else {
                continue;
            };
            let catalogue = claim.pool_key().and_then(|key| supply.catalogues.get(&key));
            for taint in undeclared_taints(at.view, claim, catalogue) {
                node.taints.retain(|it| it != taint);
            }
        }
    }

    pub(crate) async fn run(self) -> Result<Solution, Error> {
        on_blocking_thread(move || self.solve()).await
    }

    /// A replacement is all or nothing: if one of a claim's pods fits nowhere, no node is launched
    /// for the others.
    pub(crate) fn solve(self) -> Solution {
        let Self {
            mut problem,
            index,
            demand: Demand { mut pods, awaiting_plan },
            reserved,
            sold_out,
        } = self;
        if !reserved.is_empty() {
            bind_first(&mut problem, &reserved, pods.iter().map(|(pod, _)| pod));
        }
        let mut blocked = BTreeMap::new();
        loop {
            problem.pods = pods.iter().map(|(pod, _)| pod.clone()).collect();
            let plan = solve_avoiding(&mut problem, &sold_out);
            let is_stranded =
                |it: &scheduling::Unplaced| matches!(pods.get(it.pod), Some((_, Some(_))));
            if plan.unplaced.iter().any(is_stranded)
                && problem.nodes.iter().any(|it| it.is_leaving_soon)
            {
                // Moving a pod twice is better than a roll that never ends.
                problem.nodes.iter_mut().for_each(|it| it.is_leaving_soon = false);
                continue;
            }
            let mut causes = BTreeMap::new();
            for unplaced in &plan.unplaced {
                if let Some((pending, Some(from))) = pods.get(unplaced.pod) {
                    causes.entry(from.clone()).or_insert_with(|| {
                        let why = index.describe(&unplaced.reason);
                        format!("pod {} fits nowhere: {why}", pending.pod.path())
                    });
                }
            }
            let stuck = awaiting_plan
                .iter()
                .filter_map(|claim| Some((claim, causes.remove(&claim.key())?)));
            let (tolerated, mut refused): (Vec<_>, Vec<_>) =
                stuck.partition(|(claim, _)| goes_regardless(claim));
            if refused.is_empty() {
                blocked.extend(tolerated.into_iter().map(|(claim, cause)| (claim.key(), cause)));
                let pods = pods.into_iter().map(|(it, from)| (it.pod, from)).collect();
                return Solution { plan, index, pods, awaiting_plan, blocked };
            }
            // The replacements may only compete for one limit, so solve again with the older half.
            blocked.extend(
                refused.drain(refused.len() / 2..).map(|(claim, cause)| (claim.key(), cause)),
            );
            pods.retain(|(_, from)| !from.as_ref().is_some_and(|from| blocked.contains_key(from)));
        }
    }
}

/// Uses the offerings that are set aside but not `sold_out` only if more pods get a place that way.
fn solve_avoiding(problem: &mut Problem, sold_out: &BTreeSet<OfferingId>) -> Plan {
    let plan = scheduling::solve(problem);
    if plan.unplaced.is_empty() || problem.set_aside == *sold_out {
        return plan;
    }
    let set_aside = std::mem::replace(&mut problem.set_aside, sold_out.clone());
    let other = scheduling::solve(problem);
    problem.set_aside = set_aside;
    std::cmp::min_by_key(plan, other, |it| it.unplaced.len())
}

/// Moves `reserved` to where they fit on existing nodes. Those of `others` that have been planned for
/// a node keep their room.
fn bind_first<'a>(
    problem: &mut Problem,
    reserved: &'a [PendingPod],
    others: impl Iterator<Item = &'a PendingPod>,
) {
    let pools = std::mem::take(&mut problem.pools);
    problem.pods = reserved.iter().chain(others.filter(|it| it.hint.is_some())).cloned().collect();
    let placements = scheduling::solve(problem).placements;
    let uids: HashSet<_> = reserved.iter().map(|it| &it.pod.meta.uid).collect();
    problem.nodes.iter_mut().for_each(|node| node.pods.retain(|it| !uids.contains(&it.meta.uid)));
    for it in placements {
        problem.nodes[it.node].pods.extend(reserved.get(it.pod).map(|it| it.pod.clone()));
    }
    problem.pools = pools;
}

/// Solves on another thread, so that other controllers and the watches keep running.
pub(crate) async fn on_blocking_thread<T: Send + 'static>(
    solve: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    if crate::clock::is_virtual() {
        // A thread would end at no repeatable moment. The pause lets the cache change meanwhile.
        tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(1..50))).await;
        return Ok(solve());
    }
    tokio::task::spawn_blocking(solve).await.map_err(|panic| Error::Solver(panic.to_string()))
}

/// Adds the objects that decide where pods can go, other than nodes and pools.
fn add_cluster_objects(problem: &mut Problem, view: &View) {
    fn all<T: Cached>(view: &View) -> Vec<Arc<T>> {
        view.all().cloned().collect()
    }
    problem.namespaces = all(view);
    problem.volume_claims = all(view);
    problem.volumes = all(view);
    problem.storage_classes = all(view);

    // Admission can raise a template's requests, so also use those of the DaemonSet's newest pod.
    let mut newest: HashMap<&str, &Arc<Pod>> = HashMap::default();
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

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_panic_of_the_solver_is_reported_with_its_message() {
        let error =
            super::on_blocking_thread::<()>(|| panic!("row 7 is missing")).await.err().unwrap();
        let text = error.to_string();
        assert!(text.contains("panicked") && text.contains("row 7 is missing"), "{text}");
    }
}
