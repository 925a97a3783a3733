//! A cluster as consolidation would find it if Joiner ran there, without budgets or timers.

use std::{collections::BTreeMap, sync::Arc};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, DaemonSet, DisruptionReason, Key, Node, OfferingId, Pod};
use lifecycle_core::Resources;
use scheduling::consolidate::Fleet;
use serde::Serialize;

use super::cluster_copy::{ClusterCopy, assumed_pool, is_virtual};
use crate::{
    Settings, clock,
    hash::HashMap,
    rules::{availability, blockers, buffers, cloud_labels, consolidation::price, controls},
    runtime::{Scope, Snapshot},
    simulation::fleet::{FleetSimulation, Limits},
    supply::Supply,
};

/// What `joiner plan` searches for savings in.
pub struct Survey {
    /// Consolidation's input. It has only the cluster's own pools.
    pub fleet: Fleet,
    /// One for each of the fleet's nodes, in the same order.
    pub nodes: Vec<SurveyedNode>,
    /// The instance types for the Nodes that no pool describes.
    pub catalogue: Catalogue,
}

/// A Node of a [`Survey`].
pub struct SurveyedNode {
    /// The Node.
    pub node: Arc<Node>,
    /// What would manage it.
    pub standing: Standing,
    /// Its pool in the fleet's policies. One pool has all Nodes that are undescribed.
    pub pool: Option<Key>,
    /// Its price per hour, if a catalogue has it.
    pub price: Option<f64>,
    /// Why it may not be removed.
    pub hold: Option<String>,
    /// The protections that keep it. Empty if it would stay without them too.
    pub protections: Vec<Protection>,
}

/// What would manage a Node.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standing {
    /// One of the cluster's pools.
    Pool,
    /// It is a machine that no pool describes, such as one of a managed node group.
    Undescribed,
    /// It belongs to the control plane.
    ControlPlane,
    /// It [is virtual](is_virtual).
    Virtual,
}

/// A kind of reason for which a node is not removed to save money.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Protection {
    /// An annotation of the Node or of one of its pods.
    Annotation,
    /// A PodDisruptionBudget.
    DisruptionBudget,
    /// The outage or the loss that an eviction would cause.
    Availability,
    /// A Job that is left to finish.
    Job,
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

/// A node that is launched.
#[derive(Debug, Clone, Serialize)]
pub struct Launch {
    /// Its pool.
    pub pool: String,
    /// Its offering.
    #[serde(flatten)]
    pub offering: OfferingId,
}

impl Size {
    /// Counts one more node.
    pub fn add(&mut self, allocatable: &Resources, price: f64) {
        self.node_count += 1;
        self.cpu += allocatable.amount("cpu").as_f64();
        self.memory_bytes += allocatable.amount("memory").as_f64();
        self.price_per_hour = self.price_per_hour.map(|sum| sum + price);
    }
}

impl Survey {
    /// `catalogues` has one for each of the copy's pools.
    pub fn of(
        copy: &ClusterCopy,
        catalogues: HashMap<Key, Catalogue>,
        settings: &Settings,
    ) -> Self {
        let now = clock::now();
        let (cluster, assumed) = (copy.adopted(now), assumed_pool().key());
        let mut supply = Supply { catalogues, ..Supply::default() };
        exclude_undefined(&mut supply, copy);
        let first = copy.pools().iter().find_map(|it| supply.catalogues.get(&it.key()).cloned());
        let catalogue = first.unwrap_or_default();
        supply.catalogues.insert(assumed.clone(), catalogue.clone());
        supply.excluded.insert(assumed.clone(), "it only holds Nodes".into());
        let view = &*cluster.view();
        let at = Snapshot { view, settings, scope: &Scope::default(), now };
        let limits =
            Limits { budget: &|_| usize::MAX, is_changing: &|_| false, removes_empty: true };
        let FleetSimulation { mut fleet, holds, .. } = FleetSimulation::new(at, &supply, &limits);
        fleet.problem.daemons.extend(unlisted_daemons(view));

        let (mut holds, mut nodes) = (HashMap::from_iter(holds), Vec::new());
        for (position, existing) in fleet.problem.nodes.iter_mut().enumerate() {
            let node = existing.name.as_ref().and_then(|it| view.node(it));
            let node = node.cloned().unwrap_or_default();
            let (claim, hold) = (view.claim_of(&node), holds.remove(&position));
            let pool = claim.and_then(|it| it.pool_key());
            let standing = match &pool {
                Some(key) if *key == assumed => Standing::Undescribed,
                Some(_) => Standing::Pool,
                None if is_virtual(&node) => Standing::Virtual,
                None => Standing::ControlPlane,
            };
            existing.takes_pods &= standing != Standing::Virtual;
            let held = claim.zip(hold.as_deref());
            let protections = held.map(|(claim, why)| protections(view, claim, &node, why, now));
            let (price, protections) =
                (price_of(view, &supply, &node), protections.unwrap_or_default());
            nodes.push(SurveyedNode { node, standing, pool, price, hold, protections });
        }
        Self { fleet, nodes, catalogue }
    }
}

/// Every protection of the node, if its `hold` is one of them.
fn protections(
    view: &View,
    claim: &Claim,
    node: &Node,
    hold: &str,
    now: Timestamp,
) -> Vec<Protection> {
    let (reason, pods) = (DisruptionReason::Underutilized, view.pods_on(&node.meta.name));
    let is_careful = !controls::follows_karpenter(view, claim);
    let all = [
        (Protection::Annotation, blockers::protection(view, claim, node, pods, reason, now)),
        (Protection::DisruptionBudget, blockers::pod_budget(view, claim, node, reason, now)),
        (Protection::Availability, availability::loss(view, node, now).filter(|_| is_careful)),
        (Protection::Job, blockers::running_job(view, claim, node)),
    ];
    let is_cause =
        !buffers::holds_room(claim) && all.iter().any(|it| it.1.as_deref() == Some(hold));
    all.into_iter().filter(|(_, why)| is_cause && why.is_some()).map(|(kind, _)| kind).collect()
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
