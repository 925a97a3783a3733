//! Turns the cache into consolidation's input. Disruption and `joiner plan` both use it.

use std::sync::Arc;

use lifecycle_api::{Claim, Key, Node, Pool};
use scheduling::consolidate::{Candidate, Fleet, Policy, disruption_cost};

use super::{Demand, PlanIndex, Simulation};
use crate::{
    hash::HashMap,
    rules::{
        blockers,
        buffers::holds_room,
        consolidation::{self, count_pods, node_hold, pool_hold},
        controls, has_workload,
        replacement::{awaited, needs_replacement},
        workloads,
    },
    runtime::Snapshot,
    supply::Supply,
};

/// What the caller knows besides the cache.
pub(crate) struct Limits<'a> {
    /// How many of the pool's nodes may be removed now.
    pub(crate) budget: &'a dyn Fn(&Pool) -> usize,
    /// Whether pods came to or left the claim's node too recently for it to take part.
    pub(crate) is_changing: &'a dyn Fn(&Claim) -> bool,
    /// Whether empty nodes are candidates. If not, emptiness removes them.
    pub(crate) removes_empty: bool,
}

pub(crate) struct FleetSimulation {
    pub(crate) fleet: Fleet,
    pub(crate) index: PlanIndex,
    /// The Node of each of the fleet's nodes. It stays here when a search takes the fleet.
    nodes: Vec<Option<Arc<Node>>>,
    /// The nodes with pods that are no candidates, each with why.
    pub(crate) holds: Vec<(usize, String)>,
    /// The nodes that would be candidates but for a Job. They are among the holds too.
    pub(crate) finishing: Vec<Candidate>,
    /// The empty nodes that emptiness will remove.
    pub(crate) empty: Vec<usize>,
    /// The nodes that keep room for buffers.
    pub(crate) spare: Vec<usize>,
}

impl FleetSimulation {
    pub(crate) fn new(at: Snapshot<'_>, supply: &Supply, limits: &Limits<'_>) -> Self {
        let Snapshot { view, settings, scope, now } = at;
        let Simulation { mut problem, index, demand, .. } =
            Simulation::new(at, supply, Demand::all(at));
        problem.pods = demand.pods.into_iter().map(|(pod, _)| pod).collect();
        let (mut fleet, mut holds, mut empty) = (Fleet::default(), Vec::new(), Vec::new());
        let pools: HashMap<Key, _> = (at.our_pools().into_iter())
            .map(|pool| (pool.key(), (pool, pool_hold(view, pool, settings, now))))
            .collect();
        let (pods, awaited) = (count_pods(view), awaited(view, now));
        let (mut nodes, mut spare, mut finishing) = (Vec::new(), Vec::new(), Vec::new());
        let mut totals = HashMap::<Key, (f64, f64)>::default();
        for (position, (node, (_, claim))) in problem.nodes.iter_mut().zip(&index.nodes).enumerate()
        {
            let stored = node.name.as_ref().and_then(|name| view.node(name));
            nodes.push(stored.cloned());
            // The search decides anew which nodes go next.
            node.is_last_resort = false;
            node.takes_pods &= node.is_initialized && stored.is_some_and(|it| it.is_ready())
                || claim.as_ref().is_some_and(|it| awaited.contains(&it.key()));
            let claim = claim.as_ref().filter(|it| scope.owns_claim(view, it) && !it.is_leaving());
            let Some((claim, stored)) = claim.zip(stored.filter(|it| !it.is_leaving())) else {
                continue;
            };
            let Some((pool, pool_hold)) = claim.pool_key().and_then(|key| pools.get(&key)) else {
                continue;
            };
            let price = supply.price_of(claim);
            let total = totals.entry(pool.key()).or_default();
            *total = (total.0 + price.unwrap_or(0.0), total.1 + disruption_cost(&node.pods));

            // No pod is planned onto a node that is about to go, or whose own pods are changing.
            let is_changing = (limits.is_changing)(claim);
            let is_awaited = awaited.contains(&claim.key());
            node.takes_pods &= is_awaited || !needs_replacement(claim) && !is_changing;
            if is_awaited {
                continue;
            }
            // A move into a buffer's room would only have that room bought again.
            if holds_room(claim) {
                node.takes_pods = false;
                spare.push(position);
            }
            if !limits.removes_empty && !has_workload(view, claim) {
                if goes_when_empty(at, pool, claim, stored) {
                    node.takes_pods = false;
                    empty.push(position);
                }
                continue;
            }
            let hold = pool_hold.clone().or_else(|| node_hold(view, claim, stored, pods, now));
            let job = blockers::running_job(view, claim, stored).filter(|_| hold.is_none());
            if hold.is_none() && !controls::follows_karpenter(view, claim) {
                node.pods.iter_mut().for_each(|pod| *pod = workloads::successor(view, pod));
            }
            let waits = price.filter(|_| job.is_some() && !is_changing);
            finishing.extend(waits.map(|price| Candidate::new(position, pool.key(), price)));
            match (hold.or(job), price) {
                (Some(why), _) => holds.push((position, why)),
                (None, None) => holds.push((position, NO_PRICE.into())),
                _ if is_changing => {}
                (None, Some(price)) => {
                    fleet.candidates.push(Candidate::new(position, pool.key(), price))
                }
            }
        }
        for (key, (pool, _)) in &pools {
            let mut policy = Policy::default();
            policy.min_saving = consolidation::min_saving(pool, settings).unwrap_or(1.0);
            policy.budget = (limits.budget)(pool);
            (policy.totals, policy.is_balanced) = (totals.get(key).copied(), pool.is_balanced);
            fleet.policies.insert(key.clone(), policy);
        }
        (fleet.problem, fleet.spot_to_spot) = (problem, settings.spot_to_spot_consolidation);
        Self { fleet, index, nodes, holds, finishing, empty, spare }
    }

    pub(crate) fn claim(&self, node: usize) -> Option<&Arc<Claim>> {
        self.index.nodes.get(node)?.1.as_ref()
    }

    pub(crate) fn node_name(&self, node: usize) -> Option<&str> {
        Some(&self.nodes.get(node)?.as_ref()?.meta.name)
    }
}

pub(crate) const NO_PRICE: &str =
    "the catalogue has no price for its instance type, zone and capacity type";

fn goes_when_empty(at: Snapshot<'_>, pool: &Pool, claim: &Claim, node: &Node) -> bool {
    let reason = lifecycle_api::DisruptionReason::Empty;
    pool.empty_after.is_some()
        && pool.replicas.is_none()
        && blockers::any(at.view, claim, node, reason, at.now).is_none()
}
