//! Simulates where the pods of leaving nodes go, now that their replacements have real Nodes.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, Key, Node, Pod};
use lifecycle_core::text::first_few;
use scheduling::Reason;

use super::command::Command;
use crate::{
    hash::{HashMap, HashSet},
    rules::steering::is_lifted,
    runtime::{Snapshot, time_left},
    simulation::{Demand, Simulation, Solution, id_of},
    supply::Supply,
};

/// A plan is made from a snapshot that may be this much older than its command.
const PLANNING_TIME: Duration = Duration::from_secs(5);

/// One simulation serves every command that waits for it.
#[derive(Default)]
pub(super) struct Fit {
    /// For each leaving claim, one of its pods that fits on no node.
    pub(super) unplaced: HashMap<Key, Arc<Pod>>,
    /// For each leaving claim, the claims that its pods fit on.
    hosts: HashMap<Key, BTreeSet<Key>>,
    /// The claims that any pod fits on, pending ones included.
    pub(super) used: HashSet<Key>,
}

impl Fit {
    /// The claims that the pods of `command` fit on.
    pub(super) fn hosts_of(&self, command: &Command) -> BTreeSet<Key> {
        command.live().filter_map(|it| self.hosts.get(&it.key())).flatten().cloned().collect()
    }
}

/// The pods that have been planned for, and no pool to launch more nodes from.
pub(super) fn simulation(at: Snapshot<'_>) -> Simulation {
    let mut demand = Demand::gather(at, &HashMap::default()).with_moves(at);
    let awaiting_plan: HashSet<_> =
        demand.awaiting_plan.drain(..).map(|claim| claim.key()).collect();
    demand.pods.retain(|(_, from)| !from.as_ref().is_some_and(|from| awaiting_plan.contains(from)));
    let mut simulation = Simulation::new(at, &Supply::default(), demand);
    for node in simulation.problem.nodes.iter_mut().filter(|it| it.is_initialized) {
        let stored = node.name.as_ref().and_then(|name| at.view.node(name));
        node.takes_pods &= stored.is_some_and(|it| it.is_ready());
    }
    simulation
}

impl From<Solution> for Fit {
    fn from(Solution { plan, index, pods, .. }: Solution) -> Self {
        let mut fit = Self::default();
        // The other reasons are about the pod alone, and no other node would help.
        for unplaced in plan.unplaced.iter().filter(|it| matches!(it.reason, Reason::NoFit(_))) {
            if let Some((pod, Some(from))) = pods.get(unplaced.pod) {
                fit.unplaced.entry(from.clone()).or_insert_with(|| pod.clone());
            }
        }
        for placement in &plan.placements {
            let Some((_, Some(host))) = index.nodes.get(placement.node) else { continue };
            if let Some((_, Some(from))) = pods.get(placement.pod) {
                fit.hosts.entry(from.clone()).or_default().insert(host.key());
            }
            fit.used.insert(host.key());
        }
        fit
    }
}

/// Whether a pod that is newer than the command's plan has been bound where it may have taken the
/// planned room. Only a move says where that is.
pub(super) fn has_arrivals(view: &View, command: &Command, since: Timestamp) -> bool {
    let own = command.claims.iter().map(|it| id_of(&it.key()));
    let hosts = command.parts.iter().flat_map(|it| it.hosts.keys().cloned());
    let hosts: HashSet<_> = hosts.chain(own).collect();
    let is_new = |pod: &&Arc<Pod>| {
        pod.is_reschedulable()
            && pod.meta.created.is_some_and(|at| time_left(at, PLANNING_TIME, since).is_some())
    };
    view.all::<Pod>().filter(is_new).filter_map(|pod| view.node(&pod.node_name)).any(|node| {
        let id = view.claim_of(node).map(|it| id_of(&it.key()));
        !command.is_move() || hosts.contains(id.as_ref().unwrap_or(&node.meta.name))
    })
}

/// How `node` differs from what its claim asked for, if that is plain to see.
pub(super) fn misfit(pod: &Pod, claim: &Claim, node: &Node) -> Option<String> {
    let taints = node.taints.iter().filter(|it| !it.is_tolerated_by(&pod.spec.tolerations));
    let taints: Vec<_> = taints.filter(|it| !is_lifted(it)).collect();
    if !taints.is_empty() {
        return Some(format!("has the taint {}", first_few(&taints, 3)));
    }
    let mut requests = claim.spec.requests.entries();
    let (name, needed) =
        requests.find(|(name, needed)| node.allocatable.amount(name) < **needed)?;
    Some(format!(
        "has {} {name} allocatable where {needed} is needed",
        node.allocatable.amount(name)
    ))
}
