//! Sorts the nodes that no pool describes into groups of nodes that can stand in for each other, and
//! says what each group may launch.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use controllers::inspect::{SPOT_LABELS, Standing, Survey};
use lifecycle_api::{ApiVersion, Catalogue, InstanceType, Node, Offering, Pool, keys};
use lifecycle_core::{Labels, Meta, Quantity, Resources, Taint, names};
use scheduling::Problem;

use super::search::Terms;
use crate::family::{Family, GENERAL, accelerator, has_accelerator};

/// The labels that name a Node's group.
const GROUP_LABELS: [&str; 7] = [
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "kops.k8s.io/instancegroup",
    keys::NODE_POOL,
    keys::PROVISIONER,
];
/// The labels that name a Node's GPU model.
const GPU_LABELS: [&str; 4] = [
    "nvidia.com/gpu.product",
    "k8s.amazonaws.com/accelerator",
    "cloud.google.com/gke-accelerator",
    "kubernetes.azure.com/accelerator",
];
const DISK: &str = "ephemeral-storage";

/// What all nodes of a group have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Shape {
    name: String,
    arch: String,
    capacity_type: String,
    /// Whether they report an accelerator, and the model that the catalogue gives their type.
    accelerator: (bool, Option<String>),
    is_burstable: bool,
    /// Their values of the labels that decide where some pod runs.
    labels: Vec<Option<String>>,
    taints: BTreeSet<String>,
}

pub(super) struct Group {
    /// No other group has it.
    pub(super) name: String,
    shape: Shape,
    /// Positions in the fleet, by zone.
    pub(super) zones: BTreeMap<String, Vec<usize>>,
    types: BTreeSet<String>,
    families: BTreeSet<String>,
    categories: BTreeSet<&'static str>,
    /// The share of the listed CPU and memory that its Nodes have. A price list rarely subtracts
    /// what the kubelet keeps.
    usable: [(&'static str, f64); 2],
    /// The size of the root disk belongs to the group, and not to an instance type.
    disk: Option<Quantity>,
    /// The most pods that any of its Nodes takes, which may be a setting of the group too.
    pods: Option<Quantity>,
}

fn label<'a>(node: &'a Node, key: &str) -> &'a str {
    node.meta.labels.get(key).unwrap_or_default()
}

/// Whether another size of machine would have another value.
fn is_of_machine(key: &str) -> bool {
    ["/instance-", "/sku-", "/machine-family"].iter().any(|part| key.contains(part))
        || [names::HOSTNAME, names::ARCH, keys::CAPACITY_TYPE].contains(&names::current_key(key))
}

/// Without the taints that only tell the state of one Node.
fn lasting_taints(node: &Node) -> impl Iterator<Item = &Taint> {
    let passing = ["node.kubernetes.io/", "karpenter.sh/", keys::OWN_PREFIX];
    node.taints.iter().filter(move |it| {
        !keys::is_ephemeral(it)
            && !it.key.ends_with("ClusterAutoscaler")
            && !passing.iter().any(|prefix| it.key.starts_with(prefix))
    })
}

/// The labels that some pod selects or spreads by, apart from the zone and those of the machine.
fn deciding_labels(problem: &Problem) -> BTreeSet<&str> {
    let (mut keys, mut seen) = (BTreeSet::from_iter(GPU_LABELS), HashSet::new());
    let pods = problem.nodes.iter().flat_map(|it| &it.pods).chain(&problem.daemons);
    for spec in pods.map(|it| &it.spec).filter(|it| seen.insert(Arc::as_ptr(it))) {
        keys.extend(spec.node_selector.keys());
        keys.extend(spec.spread.iter().map(|it| &*it.topology_key));
        let Some(affinity) = &spec.affinity else { continue };
        let terms = affinity.node_affinity.required.iter().flat_map(|it| &it.terms);
        keys.extend(terms.flat_map(|it| &it.match_expressions).map(|it| &*it.key));
        let terms =
            affinity.pod_affinity.required.iter().chain(&affinity.pod_anti_affinity.required);
        keys.extend(terms.map(|it| &*it.topology_key));
    }
    keys.insert(names::OS);
    keys.retain(|key| !is_of_machine(key) && names::current_key(key) != names::ZONE);
    keys
}

/// The most pods on the type `name` in a group whose Nodes take `pods`. On EC2, a limit other than the
/// kubelet's own comes from addresses, of which small sizes have fewer.
fn pod_limit(name: &str, pods: Quantity) -> Quantity {
    let is_general = Family::of(name).category.is_some_and(|it| GENERAL.contains(&it));
    let small = [(".medium", 8), (".large", 29)].into_iter().find(|it| name.ends_with(it.0));
    match small.filter(|_| is_general && pods != Quantity::whole(110)) {
        Some((_, most)) => pods.min(Quantity::whole(most)),
        None => pods,
    }
}

impl Group {
    pub(super) fn all_of(survey: &Survey) -> Vec<Self> {
        let deciding = deciding_labels(&survey.fleet.problem);
        let mut by_shape = BTreeMap::<_, Vec<_>>::new();
        let nodes = survey.nodes.iter().enumerate();
        for (position, it) in nodes.filter(|(_, it)| it.standing == Standing::Undescribed) {
            let (node, labels) = (&*it.node, &it.node.meta.labels);
            let instance_type = label(node, names::INSTANCE_TYPE);
            let (family, listed) = (Family::of(instance_type), survey.catalogue.get(instance_type));
            let arch = labels.get(names::ARCH).or_else(|| listed?.labels.get(names::ARCH));
            let shape = Shape {
                name: GROUP_LABELS
                    .iter()
                    .find_map(|it| labels.get(it))
                    .unwrap_or("ungrouped")
                    .into(),
                arch: arch.or(family.arch).unwrap_or("amd64").into(),
                capacity_type: label(node, keys::CAPACITY_TYPE).into(),
                accelerator: (has_accelerator(&node.allocatable), listed.and_then(accelerator)),
                is_burstable: family.is_burstable,
                labels: deciding.iter().map(|key| labels.get(key).map(String::from)).collect(),
                taints: lasting_taints(node).map(Taint::to_string).collect(),
            };
            by_shape.entry(shape).or_default().push((position, node, listed));
        }
        let mut counts = BTreeMap::<String, usize>::new();
        let group = |(shape, members): (Shape, Vec<_>)| {
            let count = counts.entry(shape.name.clone()).and_modify(|it| *it += 1).or_insert(1);
            let suffix = if *count > 1 { format!(" ({count})") } else { String::new() };
            Self::new(format!("{}{suffix}", shape.name), shape, &members)
        };
        by_shape.into_iter().map(group).collect()
    }

    fn new(name: String, shape: Shape, members: &[(usize, &Node, Option<&InstanceType>)]) -> Self {
        let mut zones = BTreeMap::<String, Vec<_>>::new();
        for (position, node, _) in members {
            zones.entry(label(node, names::ZONE).into()).or_default().push(*position);
        }
        let types: BTreeSet<_> =
            members.iter().map(|it| label(it.1, names::INSTANCE_TYPE).to_owned()).collect();
        let share = |resource| {
            let shares = members.iter().filter_map(|(_, node, listed)| {
                let listed = (*listed)?.allocatable().amount(resource).as_f64();
                Some(node.allocatable.amount(resource).as_f64() / listed)
            });
            (resource, shares.filter(|it| *it > 0.0).fold(1.0, f64::min))
        };
        Self {
            families: types.iter().map(|it| Family::of(it).name).collect(),
            categories: types.iter().filter_map(|it| Family::of(it).category).collect(),
            usable: ["cpu", "memory"].map(share),
            disk: members.iter().filter_map(|it| it.1.allocatable.value(DISK)).min().copied(),
            pods: members.iter().filter_map(|it| it.1.allocatable.value("pods")).max().copied(),
            name,
            shape,
            zones,
            types,
        }
    }

    pub(super) fn is_burstable(&self) -> bool {
        self.shape.is_burstable
    }

    fn allows(&self, it: &InstanceType, terms: Terms) -> bool {
        let family = Family::of(&it.name);
        let is_own = self.families.contains(&family.name);
        let arch = it.labels.get(names::ARCH).or(family.arch);
        let arch = arch.or(is_own.then_some(&*self.shape.arch));
        let keeps_arch = arch == Some(&*self.shape.arch);
        let is_resized =
            is_own && keeps_arch && (family.is_dependable() || self.types.contains(&it.name));
        let is_comparable = !family.is_previous_generation
            && (!family.is_burstable || self.shape.is_burstable)
            && family.category.is_none_or(|it| {
                self.categories.contains(it) || terms.other_families && GENERAL.contains(&it)
            });
        let is_opened =
            if keeps_arch { terms.other_families } else { terms.arm && arch == Some("arm64") };
        (is_resized || is_comparable && is_opened) && accelerator(it) == self.shape.accelerator.1
    }

    /// The type as a node of this group would have it. `labels` are the group's.
    fn adapt(&self, listed: &InstanceType, labels: &Labels) -> InstanceType {
        let mut it = listed.clone();
        if !it.labels.contains(names::ARCH) {
            it.labels.set(names::ARCH, Family::of(&it.name).arch.unwrap_or(&self.shape.arch));
        }
        let allocatable = it.allocatable();
        let kept = self.usable.iter().map(|&(resource, share)| {
            let millis = allocatable.amount(resource).as_f64() * (1.0 - share) * 1000.0;
            (resource, Quantity::from_millis(millis as i64))
        });
        it.overhead.add(&kept.collect::<Resources>());
        if let Some(disk) = self.disk {
            it.capacity.set(DISK, disk);
            it.overhead.remove(DISK);
        }
        let pods = self.pods.map(|pods| pod_limit(&it.name, pods));
        if let Some(pods) = pods.filter(|pods| *pods < it.capacity.amount("pods")) {
            it.capacity.set("pods", pods);
        }
        for offering in &mut it.offerings {
            let is_own = offering.capacity_type == self.shape.capacity_type;
            for (key, spot) in SPOT_LABELS {
                if let Some(value) = if is_own { labels.get(key) } else { Some(spot) } {
                    offering.labels.set(key, value);
                }
            }
        }
        it
    }

    /// A pool called `name` that launches nodes like `nodes`, which are some of this group's.
    pub(super) fn pool(
        &self,
        name: String,
        nodes: &[&Node],
        listed: &Catalogue,
        terms: Terms,
    ) -> (Pool, Catalogue) {
        let mut labels = nodes.first().map(|it| it.meta.labels.clone()).unwrap_or_default();
        labels.retain(|key, value| {
            // A label that holds the Node's name, as a driver of local volumes sets, is no other's.
            let is_common = |it: &&Node| {
                label(it, key) == &**value
                    && (it.meta.name != **value || GROUP_LABELS.contains(&key))
            };
            !is_of_machine(key) && key != keys::PROVISIONER && nodes.iter().all(is_common)
        });
        let zones: BTreeSet<_> = nodes.iter().map(|it| label(it, names::ZONE)).collect();
        let is_sold = |it: &Offering| {
            (it.zone.is_empty() || zones.contains("") || zones.contains(&*it.zone))
                && (it.capacity_type == self.shape.capacity_type
                    || terms.spot && it.capacity_type == "spot")
        };
        let os = labels.get(names::OS).unwrap_or("linux");
        let allowed = listed.types().iter().filter(|it| {
            it.labels.get(names::OS).is_none_or(|it| it == os) && self.allows(it, terms)
        });
        let mut types: Vec<_> = allowed.map(|it| self.adapt(it, &labels)).collect();
        for it in &mut types {
            it.offerings = it.offerings.drain(..).filter(is_sold).collect();
        }
        types.retain(|it| !it.offerings.is_empty());

        // A pool that sets a label which some types define would rule out the types that lack it.
        labels.retain(|key, _| SPOT_LABELS.iter().all(|it| it.0 != key));
        let mut defined = labels.clone();
        defined.retain(|key, _| listed.defines(names::current_key(key)));
        labels.retain(|key, _| !defined.contains(key));
        for it in &mut types {
            let own = std::mem::replace(&mut it.labels, defined.clone());
            it.labels.overlay(&own);
        }
        let mut pool = Pool::new(ApiVersion::V1Alpha5, Meta::named(name));
        pool.template_labels = labels;
        pool.template.taints =
            nodes.iter().take(1).flat_map(|it| lasting_taints(it)).cloned().collect();
        (pool, listed.with_types(types))
    }
}
