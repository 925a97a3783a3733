//! What consolidation would save in a cluster, if its budgets and timers let it run to its end.

use std::{collections::BTreeMap, sync::Arc};

use cluster_state::View;
use lifecycle_api::{Catalogue, Claim, DaemonSet, Key, Node, OfferingId, Pod};
use lifecycle_core::Resources;
use scheduling::consolidate::{Move, Stay, consolidate};
use serde::Serialize;

use super::{ClusterCopy, assumed_pool};
use crate::{
    Settings, clock,
    hash::HashMap,
    rules::{cloud_labels, consolidation::price},
    runtime::{Scope, Snapshot},
    simulation::fleet::{FleetSimulation, Limits},
    supply::Supply,
};

const MAX_PASSES: usize = 50;

/// A fleet before and after consolidation. It serializes as `joiner plan -o json` prints it.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Savings {
    /// The fleet as it is.
    pub current: Size,
    /// The fleet after the moves.
    #[serde(flatten)]
    pub after: Size,
    /// The moves, in order.
    pub moves: Vec<PlannedMove>,
    /// The nodes that stay.
    pub held: Vec<Held>,
    /// How many Nodes the prices leave out, because the catalogue lacks them.
    pub unpriced_nodes: usize,
}

/// The size of some nodes.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size {
    /// How many there are.
    pub node_count: usize,
    /// Their allocatable CPUs.
    pub cpu: f64,
    /// Their allocatable memory.
    pub memory_bytes: f64,
    /// `None` if no prices were given.
    pub price_per_hour: Option<f64>,
}

/// One move.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlannedMove {
    /// The Nodes that it removes.
    pub remove: Vec<String>,
    /// The nodes that it launches.
    pub launch: Vec<Launch>,
    /// How many pods it evicts.
    pub pods: usize,
    /// `None` if no prices were given.
    pub saving_per_hour: Option<f64>,
}

/// A node that a move launches.
#[derive(Debug, Clone, Serialize)]
pub struct Launch {
    /// Its pool.
    pub pool: String,
    /// Its offering.
    #[serde(flatten)]
    pub offering: OfferingId,
}

/// A Node that stays.
#[derive(Debug, Serialize)]
pub struct Held {
    /// Its name.
    pub node: String,
    /// Why it stays.
    pub reason: String,
}

impl Size {
    pub(super) fn add(&mut self, allocatable: &Resources, price: f64) {
        self.node_count += 1;
        self.cpu += allocatable.amount("cpu").as_f64();
        self.memory_bytes += allocatable.amount("memory").as_f64();
        self.price_per_hour = self.price_per_hour.map(|sum| sum + price);
    }
}

impl Savings {
    /// `catalogues` has one for each of the copy's pools. Without `has_prices`, their prices only
    /// stand for sizes and are not reported.
    pub fn of(
        copy: &ClusterCopy,
        catalogues: HashMap<Key, Catalogue>,
        has_prices: bool,
        settings: &Settings,
    ) -> Self {
        let now = clock::now();
        let (cluster, assumed) = (copy.adopted(now), assumed_pool().key());
        let mut supply = Supply { catalogues, ..Supply::default() };
        exclude_undefined(&mut supply, copy);
        let first =
            copy.pools().iter().find_map(|pool| supply.catalogues.get(&pool.key()).cloned());
        if let Some(first) = first.filter(|_| !supply.catalogues.contains_key(&assumed)) {
            supply.catalogues.insert(assumed.clone(), first);
            supply.excluded.insert(assumed, "it only holds the Nodes that no pool made".into());
        }
        let view = &*cluster.view();
        let at = Snapshot { view, settings, scope: &Scope::default(), now };
        let limits =
            Limits { budget: &|_| usize::MAX, is_changing: &|_| false, removes_empty: true };
        let FleetSimulation { mut fleet, holds, .. } = FleetSimulation::new(at, &supply, &limits);
        fleet.problem.daemons.extend(unlisted_daemons(view));
        let names: Vec<_> =
            fleet.problem.nodes.iter().map(|it| it.name.clone().unwrap_or_default()).collect();

        let (mut moves, mut stays) = (Vec::<Move>::new(), BTreeMap::new());
        for pass in 0..MAX_PASSES {
            fleet.pass = pass;
            let found = consolidate(fleet.clone());
            stays.extend(found.stays);
            found.moves.iter().for_each(|it| fleet.apply(it));
            // The nodes of one move are not replaced by the next, so each move names real Nodes.
            fleet.candidates.retain(|it| it.node < names.len());
            if found.moves.is_empty() {
                break;
            }
            moves.extend(found.moves);
        }

        let mut reasons: HashMap<_, _> = fleet
            .candidates
            .iter()
            .map(|it| (it.node, "no move that saves enough was found".to_owned()))
            .collect();
        reasons.extend(stays.iter().map(|(node, stay)| (*node, describe(stay, has_prices))));
        reasons.extend(holds);
        let none = Size { price_per_hour: has_prices.then_some(0.0), ..Size::default() };
        let (current, after) = (none.clone(), none);
        let mut this =
            Self { current, after, moves: Vec::new(), held: Vec::new(), unpriced_nodes: 0 };
        let is_removed: crate::hash::HashSet<_> = moves.iter().flat_map(|it| &it.removed).collect();
        for (position, node) in
            names.iter().enumerate().filter_map(|(at, it)| Some((at, view.node(it)?)))
        {
            let price = price_of(view, &supply, node);
            this.unpriced_nodes += usize::from(price.is_none());
            this.current.add(&node.allocatable, price.unwrap_or(0.0));
            if !is_removed.contains(&position) {
                this.after.add(&node.allocatable, price.unwrap_or(0.0));
                let other =
                    if node.is_leaving() { "it is leaving already" } else { "it is in no pool" };
                let reason = reasons.remove(&position).unwrap_or_else(|| other.into());
                this.held.push(Held { node: node.meta.name.clone(), reason });
            }
        }
        for it in &moves {
            it.plan.new_nodes.iter().for_each(|new| this.after.add(&new.allocatable, new.price));
            let launch = |new: &scheduling::NewNode| Launch {
                pool: new.pool.name.clone(),
                offering: new.offering.clone(),
            };
            this.moves.push(PlannedMove {
                remove: it.removed.iter().filter_map(|&node| names.get(node).cloned()).collect(),
                launch: it.plan.new_nodes.iter().map(launch).collect(),
                pods: it.pods.len(),
                saving_per_hour: has_prices.then(|| it.saving()),
            });
        }
        this
    }
}

/// Excludes the pools that require a cloud's label which no type defines.
pub(super) fn exclude_undefined(supply: &mut Supply, copy: &ClusterCopy) {
    for pool in copy.pools() {
        let catalogue = supply.catalogues.get(&pool.key());
        let undefined = catalogue.and_then(|it| cloud_labels::undefined(&pool, it));
        supply.excluded.extend(undefined.map(|why| (pool.key(), why)));
    }
}

pub(super) fn price_of(view: &View, supply: &Supply, node: &Node) -> Option<f64> {
    let has_catalogue =
        |it: &&Arc<Claim>| it.pool_key().is_some_and(|key| supply.catalogues.contains_key(&key));
    let any = || {
        supply.catalogues.values().filter_map(|it| price(it, &node.meta.labels)).reduce(f64::min)
    };
    view.claim_of(node).filter(has_catalogue).map_or_else(any, |it| supply.price_of(it))
}

fn describe(stay: &Stay, has_prices: bool) -> String {
    match stay {
        Stay::SmallSaving { pod: Some(pod), .. } if !has_prices => {
            format!("pod {pod} fits on no other node, and on no clearly smaller one")
        }
        Stay::SpotToSpot(_) if !has_prices => {
            "the feature gate SpotToSpotConsolidation is off".into()
        }
        other => other.to_string(),
    }
}

/// One pod of each DaemonSet that the copy lacks, so that new nodes have room for it.
fn unlisted_daemons(view: &View) -> Vec<Arc<Pod>> {
    let mut found = BTreeMap::new();
    for pod in view.all::<Pod>() {
        let Some(owner) = pod.meta.owner("apps/v1", "DaemonSet") else { continue };
        if view.get::<DaemonSet>(&pod.meta.namespace, &owner.name).is_none() {
            found.entry((&pod.meta.namespace, &owner.name)).or_insert_with(|| {
                // Its controller has pinned it to one Node.
                let mut daemon = Pod::clone(pod);
                (daemon.meta.name, Arc::make_mut(&mut daemon.spec).affinity) =
                    (owner.name.clone(), None);
                Arc::new(daemon)
            });
        }
    }
    found.into_values().collect()
}
