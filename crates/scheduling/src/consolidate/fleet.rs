//! Consolidation's input.

use std::{collections::BTreeMap, sync::Arc};

use lifecycle_api::{Key, Pod, keys};
use lifecycle_core::{Quantity, merge};

use super::Move;
use crate::{ExistingNode, NewNode, Problem};

/// A running cluster, and what may be changed in it.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Fleet {
    /// The nodes and the pools. Its pods are those that need a node already, and they get their
    /// room first. A pod that is bound needs a name.
    pub problem: Problem,
    /// The nodes that may be removed.
    pub candidates: Vec<Candidate>,
    /// The policy of each candidate's pool. A pool that is absent has the default one.
    pub policies: BTreeMap<Key, Policy>,
    /// Whether spot nodes may be replaced by other spot nodes.
    pub spot_to_spot: bool,
    /// Counts the passes, so that a search that runs out of work tries other nodes the next time.
    pub pass: usize,
}

/// A node that may be removed.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Candidate {
    /// An index into [`Problem::nodes`].
    pub node: usize,
    /// Its pool.
    pub pool: Key,
    /// Its price per hour.
    pub price: f64,
}

impl Candidate {
    /// The node at the index `node`.
    pub fn new(node: usize, pool: Key, price: f64) -> Self {
        Self { node, pool, price }
    }
}

/// What a move that removes a pool's nodes must meet.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Policy {
    /// The share of its nodes' price that a move must save.
    pub min_saving: f64,
    /// How many of its nodes may be removed now.
    pub budget: usize,
    /// The price and the [`disruption_cost`] of all its nodes. A move must save `min_saving` of
    /// that price for each such cost.
    pub totals: Option<(f64, f64)>,
    /// Whether it has the policy `Balanced`, under which a move must save half of that price.
    pub is_balanced: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self { min_saving: 0.1, budget: usize::MAX, totals: None, is_balanced: false }
    }
}

/// What it costs to remove a node with these pods: 1, and about 1 for each pod that must move.
pub fn disruption_cost<'a>(pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> f64 {
    let moved = pods.into_iter().filter(|pod| pod.is_reschedulable());
    moved.fold(1.0, |sum, pod| sum + pod.eviction_cost().max(0.0))
}

impl Fleet {
    pub(super) fn policy(&self, pool: &Key) -> Policy {
        self.policies.get(pool).copied().unwrap_or_default()
    }

    /// Makes this the fleet as it is once a move has ended. The new nodes are appended to the nodes
    /// and to the candidates. The removed ones keep their indices, without pods or labels.
    pub fn apply(&mut self, chosen: &Move) {
        let first = self.problem.nodes.len();
        self.begin(chosen);
        self.candidates.retain(|it| !chosen.removed.contains(&it.node));
        for &node in &chosen.removed {
            let node = &mut self.problem.nodes[node];
            (node.labels, node.pods) = Default::default();
        }
        for (node, new) in (first..).zip(&chosen.plan.new_nodes) {
            self.problem.nodes[node].takes_pods = true;
            self.candidates.push(Candidate::new(node, new.pool.clone(), new.price));
        }
    }

    /// Takes the room, the limits, the stock and the budgets that a move needs, so that no other move does.
    pub(super) fn begin(&mut self, chosen: &Move) {
        for it in self.candidates.iter().filter(|it| chosen.removed.contains(&it.node)) {
            let budget = &mut self.policies.entry(it.pool.clone()).or_default().budget;
            *budget = budget.saturating_sub(1);
            let node = &mut self.problem.nodes[it.node];
            node.pods.retain(|pod| !pod.is_reschedulable());
            node.takes_pods = false;
        }
        for placement in &chosen.plan.placements {
            self.problem.nodes[placement.node].pods.extend(chosen.pods.get(placement.pod).cloned());
        }
        for new in &chosen.plan.new_nodes {
            let mut node = self.launch(new);
            node.pods = new.pods.iter().filter_map(|&pod| chosen.pods.get(pod)).cloned().collect();
            self.problem.nodes.push(node);
            for supply in &mut self.problem.pools {
                supply.catalogue.take_stock(&new.offering);
            }
        }
    }

    fn launch(&mut self, new: &NewNode) -> ExistingNode {
        let id = format!("new-{}", self.problem.nodes.len());
        let mut node = ExistingNode::new(id, new.labels.clone(), new.allocatable.clone());
        node.takes_pods = false;
        self.problem.max_new_nodes = self.problem.max_new_nodes.map(|most| most.saturating_sub(1));
        let supply = self.problem.pools.iter_mut().find(|it| it.pool.key() == new.pool);
        let Some(supply) = supply else { return node };
        let choices = supply.catalogue.suitable(&new.requirements, &new.requests);
        let mut taken = lifecycle_core::Resources::new();
        choices.iter().for_each(|it| taken.raise_to(&it.instance_type.capacity));
        taken.set(keys::NODES, Quantity::whole(1));
        taken.retain(|name, _| supply.headroom.contains(name));
        supply.headroom.subtract(&taken);
        node.labels.overlay(&supply.pool.claim_labels());
        node.taints.clone_from(&supply.pool.template.taints);
        if let Some(choice) = choices.iter().find(|it| it.id() == new.offering) {
            node.labels.overlay(&choice.labels());
            merge::add_missing(&mut node.taints, &choice.instance_type.taints);
            let limits = supply.attach_limits.get(&choice.instance_type.name);
            node.attach_limits = limits.cloned().unwrap_or_default();
        }
        node
    }
}
