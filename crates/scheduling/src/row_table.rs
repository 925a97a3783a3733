//! The table of places where a pod could run: a row for each offering, then for each existing node.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
};

use fixedbitset::FixedBitSet;
use lifecycle_api::{Choice, InstanceType, keys};
use lifecycle_core::{Quantity, Resources, Taint, names};

use crate::{
    ExistingNode, PoolSupply, Problem,
    amounts::Amounts,
    template::{OfferingLabel, Template},
};

/// The name of a node that does not exist yet. It is not a valid name, so no selector matches it.
const UNNAMED: &str = "\0";

/// The node labels under which common CSI drivers publish the zone.
const CSI_ZONE_KEYS: [&str; 6] = [
    "topology.ebs.csi.aws.com/zone",
    "topology.gke.io/zone",
    "topology.disk.csi.azure.com/zone",
    "topology.cinder.csi.openstack.org/zone",
    "topology.diskplugin.csi.alibabacloud.com/zone",
    "topology.csi.vmware.com/k8s-zone",
];

/// An instance type under one template.
pub(crate) struct TypeInfo<'a> {
    pub(crate) instance_type: &'a InstanceType,
    pub(crate) allocatable: Resources,
    /// Its capacity in each resource that the pool limits.
    pub(crate) capacity: Vec<Quantity>,
    pub(crate) offerings: Vec<usize>,
}

/// An offering that meets a template's requirements.
pub(crate) struct OfferingRow<'a> {
    pub(crate) template: usize,
    pub(crate) ty: usize,
    pub(crate) choice: Choice<'a>,
    /// The index of its value in each of the template's `offering_labels`.
    pub(crate) position: Vec<usize>,
    pub(crate) is_set_aside: bool,
    /// Allocatable minus DaemonSet overhead. All zero if the DaemonSet pods do not fit.
    pub(crate) usable: Amounts,
    /// An index into [`RowTable::overheads`].
    pub(crate) overhead: usize,
}

impl OfferingRow<'_> {
    pub(crate) fn is_available(&self) -> bool {
        self.choice.offering.is_in_stock() && !self.is_set_aside
    }

    /// The price, clamped to a finite positive number so that it is safe to divide by.
    pub(crate) fn cost(&self) -> f64 {
        let price = self.choice.offering.price;
        if price.is_nan() { 1e12 } else { price.clamp(1e-9, 1e12) }
    }
}

#[derive(Default)]
pub(crate) struct RowTable<'a> {
    /// Highest weight first, then by name descending.
    pub(crate) pools: Vec<&'a PoolSupply>,
    pub(crate) templates: Vec<Template<'a>>,
    pub(crate) types: Vec<TypeInfo<'a>>,
    /// Template by template, in the order that a launch tries them.
    pub(crate) offerings: Vec<OfferingRow<'a>>,
    pub(crate) nodes: &'a [ExistingNode],
    /// The rows that each daemon runs on.
    pub(crate) daemon_rows: Vec<FixedBitSet>,
    /// The distinct sums of daemon requests.
    pub(crate) overheads: Vec<Resources>,
    /// The rows whose nodes may yet get labels and volumes from their agents: offerings, nodes that
    /// are not initialized, and nodes that an earlier plan chose for a pod that still waits.
    pub(crate) starting: FixedBitSet,
    /// The labels whose value is the zone, apart from Kubernetes' own.
    zone_keys: BTreeSet<&'a str>,
}

/// The resources that `supply` limits, apart from the number of nodes, with what is left of each.
pub(crate) fn capacity_limits(supply: &PoolSupply) -> impl Iterator<Item = (&str, Quantity)> {
    let limits = supply.headroom.entries().filter(|(name, _)| *name != keys::NODES);
    limits.map(|(name, left)| (name, (*left).max(Quantity::ZERO)))
}

impl<'a> RowTable<'a> {
    /// The offerings have no usable resources until `daemons::reserve_overhead` has run.
    pub(crate) fn new(problem: &'a Problem) -> Self {
        let mut pools: Vec<_> = problem.pools.iter().collect();
        pools.sort_by_key(|&supply| Reverse((supply.pool.weight, &supply.pool.meta.name)));
        let mut table = Self { pools: pools.clone(), nodes: &problem.nodes, ..Self::default() };
        let set_aside = (problem.set_aside.iter())
            .map(|id| [&*id.instance_type, &*id.zone, &*id.capacity_type])
            .collect();
        for (pool, supply) in pools.into_iter().enumerate() {
            for template in Template::all_of(pool, supply, problem) {
                table.add_template(template, &set_aside);
            }
            table.zone_keys.extend(supply.catalogue.zone_keys().iter().map(String::as_str));
        }
        table.zone_keys.extend(CSI_ZONE_KEYS);
        let hinted: HashSet<_> = problem.pods.iter().filter_map(|pod| pod.hint.as_ref()).collect();
        table.starting = table.rows_where(|row| {
            table.node_at(row).is_none_or(|node| !node.is_initialized || hinted.contains(&node.id))
        });
        table
    }

    fn add_template(&mut self, mut template: Template<'a>, set_aside: &HashSet<[&str; 3]>) {
        let supply = template.supply;
        let choices = supply.catalogue.suitable(&template.requirements, &Resources::new());
        let stated = choices.iter().flat_map(|choice| choice.offering.labels.keys());
        let always = [names::ZONE, keys::CAPACITY_TYPE];
        let further: BTreeSet<_> = stated
            .filter(|key| !supply.pool.version.is_restricted(key) && !always.contains(key))
            .filter(|key| names::current_key(key) == *key)
            .collect();
        let label_keys = always.into_iter().chain(further);
        template.offering_labels =
            label_keys.map(|key| OfferingLabel { key, values: Vec::new() }).collect();

        let mut types = HashMap::new();
        for choice in choices {
            let Choice { instance_type, offering } = choice;
            let ty = *types.entry(std::ptr::from_ref(instance_type)).or_insert_with(|| {
                let limited = capacity_limits(supply);
                self.types.push(TypeInfo {
                    instance_type,
                    allocatable: instance_type.allocatable(),
                    capacity: limited
                        .map(|(name, _)| instance_type.capacity.amount(name))
                        .collect(),
                    offerings: Vec::new(),
                });
                self.types.len() - 1
            });
            self.types[ty].offerings.push(self.offerings.len());
            let position = template.offering_labels.iter_mut().map(|label| {
                let value = choice.label(label.key);
                label.values.iter().position(|known| *known == value).unwrap_or_else(|| {
                    label.values.push(value);
                    label.values.len() - 1
                })
            });
            let id = [&*instance_type.name, &*offering.zone, &*offering.capacity_type];
            self.offerings.push(OfferingRow {
                template: self.templates.len(),
                ty,
                choice,
                position: position.collect(),
                is_set_aside: set_aside.contains(&id),
                usable: Amounts::new(),
                overhead: 0,
            });
        }
        self.templates.push(template);
    }

    pub(crate) fn len(&self) -> usize {
        self.offerings.len() + self.nodes.len()
    }

    pub(crate) fn row_of_node(&self, node: usize) -> usize {
        self.offerings.len() + node
    }

    pub(crate) fn node_at(&self, row: usize) -> Option<&'a ExistingNode> {
        self.nodes.get(row.checked_sub(self.offerings.len())?)
    }

    pub(crate) fn template_of(&self, offering: usize) -> &Template<'a> {
        &self.templates[self.offerings[offering].template]
    }

    pub(crate) fn daemons_on(&self, row: usize) -> impl Iterator<Item = usize> {
        (0..self.daemon_rows.len()).filter(move |&daemon| self.daemon_rows[daemon].contains(row))
    }

    pub(crate) fn rows_where(&self, holds: impl Fn(usize) -> bool) -> FixedBitSet {
        let mut rows = FixedBitSet::with_capacity(self.len());
        rows.extend((0..self.len()).filter(|&row| holds(row)));
        rows
    }

    pub(crate) fn name(&self, row: usize) -> &'a str {
        self.node_at(row).map_or(UNNAMED, |node| node.name.as_ref().unwrap_or(&node.id))
    }

    /// The well-known label that has the same value as `key`, or else `key` itself.
    pub(crate) fn well_known_key<'k>(&self, key: &'k str) -> &'k str {
        if self.zone_keys.contains(key) { names::ZONE } else { names::current_key(key) }
    }

    /// A label's value once the node has started. A starting node is expected to get the deprecated
    /// and the CSI forms of its labels. Any other has only those that kube-scheduler sees on it.
    pub(crate) fn label(&self, row: usize, key: &str) -> Option<&str> {
        let node = self.node_at(row);
        let stated = |key| match node {
            Some(node) => node.labels.get(key),
            None => self.offerings[row]
                .choice
                .node_label(key)
                .or_else(|| self.template_of(row).labels.get(key)),
        };
        match key {
            names::HOSTNAME => node.and_then(|node| node.labels.get(key)).or(Some(self.name(row))),
            keys::REGISTERED | keys::INITIALIZED if node.is_none_or(|n| !n.is_initialized) => {
                Some("true")
            }
            _ if !self.starting.contains(row) => stated(key),
            _ => stated(key)
                .or_else(|| stated(Some(self.well_known_key(key)).filter(|k| *k != key)?)),
        }
    }

    pub(crate) fn taints(&self, row: usize) -> impl Iterator<Item = &'a Taint> + use<'a> {
        let (first, second): (&'a [Taint], &'a [Taint]) = match self.node_at(row) {
            Some(node) => (&node.taints, &[]),
            None => (
                &self.template_of(row).supply.pool.template.taints,
                &self.offerings[row].choice.instance_type.taints,
            ),
        };
        first.iter().chain(second)
    }
}
