//! A provider's instance types and their offerings.

use std::{collections::BTreeSet, fmt, sync::Arc};

use lifecycle_core::{Labels, Quantity, Requirements, Resources, Taint, names};
use serde::{Deserialize, Serialize};

use crate::{ApiVersion, keys};

/// The price per hour of a machine that states none. Only the proportions matter.
const PER_CPU: f64 = 0.03;
const PER_GIB: f64 = 0.004;
const PER_GPU: f64 = 1.0;
/// How the names of accelerators' resources end.
const ACCELERATORS: [&str; 4] = ["/gpu", "/neuron", "/gaudi", "/tpu"];

/// A size of machine.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct InstanceType {
    /// The value of its claims' instance type label, and normally of its Nodes'.
    pub name: String,
    /// What the cloud sets that label to on its Nodes, if it differs. Joiner learns this.
    pub relabelled_as: Option<String>,
    /// The capacity of its nodes.
    pub capacity: Resources,
    /// The resources reserved for the kubelet and the operating system.
    pub overhead: Resources,
    /// Further labels of its nodes, such as the architecture and the operating system.
    pub labels: Labels,
    /// Whether the architecture in `labels` is a guess, which its Nodes overrule.
    pub is_arch_assumed: bool,
    /// Taints that its nodes always have.
    pub taints: Vec<Taint>,
    /// The zones and capacity types that it can be launched in, with their prices.
    pub offerings: Vec<Offering>,
}

impl InstanceType {
    /// A type without overhead, labels or taints.
    pub fn new(name: impl Into<String>, capacity: Resources, offerings: Vec<Offering>) -> Self {
        Self { name: name.into(), capacity, offerings, ..Self::default() }
    }

    /// How many GPUs and other accelerators it has.
    fn accelerators(&self) -> f64 {
        let is_one = |name: &str| ACCELERATORS.iter().any(|end| name.ends_with(end));
        self.capacity.entries().filter(|it| is_one(it.0)).map(|it| it.1.as_f64()).sum()
    }

    /// What is left for pods: capacity less overhead, and memory less huge pages.
    pub fn allocatable(&self) -> Resources {
        let left = |(name, amount): (&str, &Quantity)| *amount - self.overhead.amount(name);
        let mut allocatable: Resources = self.capacity.entries().map(|e| (e.0, left(e))).collect();
        for (_, pages) in self.capacity.entries().filter(|(name, _)| name.starts_with("hugepages-"))
        {
            allocatable.set("memory", (allocatable.amount("memory") - *pages).max(Quantity::ZERO));
        }
        allocatable
    }
}

/// What stands for the hourly price of a machine with this capacity, where none is known.
pub fn price_by_size(capacity: &Resources) -> f64 {
    let gpus = capacity.entries().filter(|(name, _)| name.ends_with("/gpu"));
    PER_CPU * capacity.amount("cpu").as_f64()
        + PER_GIB * capacity.amount("memory").as_f64() / f64::from(1 << 30)
        + PER_GPU * gpus.map(|(_, count)| count.as_f64()).sum::<f64>()
}

/// An instance type's price and availability in one zone and capacity type.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Offering {
    /// The zone; empty where there are no zones.
    pub zone: String,
    /// `on-demand`, `spot` or `reserved`.
    pub capacity_type: String,
    /// The price per hour.
    pub price: f64,
    /// Whether it can be launched now.
    pub available: bool,
    /// How many more machines can be launched from it, if its stock is limited.
    pub remaining: Option<u32>,
    /// The capacity reservation that it draws on. This tells apart two `reserved` offerings of one
    /// type in one zone, each with its own stock.
    pub reservation_id: Option<String>,
    /// Further labels of nodes launched from this offering.
    pub labels: Labels,
    /// What the cloud and CSI drivers label its Nodes with, such as their own name for the zone.
    /// Joiner learns this.
    pub node_labels: Labels,
}

impl Offering {
    /// An available offering.
    pub fn new(zone: impl Into<String>, capacity_type: impl Into<String>, price: f64) -> Self {
        let (zone, capacity_type) = (zone.into(), capacity_type.into());
        Self { zone, capacity_type, price, available: true, ..Self::default() }
    }

    /// Whether it is available and has a machine left.
    pub fn is_in_stock(&self) -> bool {
        self.available && self.remaining != Some(0)
    }
}

/// Names an offering.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct OfferingId {
    /// The instance type's name.
    pub instance_type: String,
    /// The zone.
    pub zone: String,
    /// The capacity type.
    pub capacity_type: String,
    /// The capacity reservation, if the offering has one.
    #[serde(default, rename = "reservationID", skip_serializing_if = "Option::is_none")]
    pub reservation_id: Option<String>,
}

impl OfferingId {
    /// The offering of `instance_type` in `zone`, which is empty where there are no zones.
    pub fn new(instance_type: &str, zone: &str, capacity_type: &str) -> Self {
        let [instance_type, zone, capacity_type] =
            [instance_type, zone, capacity_type].map(Into::into);
        Self { instance_type, zone, capacity_type, reservation_id: None }
    }

    /// The same offering in this capacity reservation, or in none.
    pub fn in_reservation(self, reservation_id: Option<&str>) -> Self {
        Self { reservation_id: reservation_id.map(Into::into), ..self }
    }

    /// Stands for every offering of its capacity type.
    pub fn whole_capacity_type(&self) -> Self {
        Self::new("*", "*", &self.capacity_type)
    }

    /// Stands for every offering of its capacity type in its zone.
    pub fn whole_zone(&self) -> Self {
        Self::new("*", &self.zone, &self.capacity_type)
    }

    /// Stands for every offering of its capacity type whose type has the same name up to the first
    /// `.` or `-`, such as `m5` or `n2`.
    pub fn whole_family(&self) -> Self {
        let family = self.instance_type.split(['.', '-']).next().unwrap_or_default();
        Self::new(&format!("{family}.*"), "*", &self.capacity_type)
    }

    /// The IDs that stand for this offering among others.
    pub fn scopes(&self) -> [Self; 3] {
        [self.whole_family(), self.whole_zone(), self.whole_capacity_type()]
    }

    /// Whether `ids` has this offering, or one of its [scopes](Self::scopes).
    pub fn is_among(&self, ids: &std::collections::BTreeSet<Self>) -> bool {
        !ids.is_empty() && (ids.contains(self) || self.scopes().iter().any(|it| ids.contains(it)))
    }
}

impl fmt::Display for OfferingId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.capacity_type, self.instance_type)?;
        if !self.zone.is_empty() {
            write!(f, " in {}", self.zone)?;
        }
        self.reservation_id.iter().try_for_each(|id| write!(f, " from {id}"))
    }
}

/// An instance type with one of its offerings, which is enough to launch a machine.
#[derive(Debug, Clone, Copy)]
pub struct Choice<'a> {
    /// The type.
    pub instance_type: &'a InstanceType,
    /// The offering.
    pub offering: &'a Offering,
}

impl<'a> Choice<'a> {
    /// The offering's name.
    pub fn id(&self) -> OfferingId {
        OfferingId {
            instance_type: self.instance_type.name.clone(),
            zone: self.offering.zone.clone(),
            capacity_type: self.offering.capacity_type.clone(),
            reservation_id: self.offering.reservation_id.clone(),
        }
    }

    /// Those of `others` that one launch may offer beside it, from the first `max_types` types, its
    /// own included. They have its capacity type and taints, and accelerators only if it has some.
    pub fn alternatives(
        &self,
        others: impl IntoIterator<Item = Self>,
        max_types: usize,
    ) -> Vec<Self> {
        let (own, mut types) = (self.instance_type, BTreeSet::from([&self.instance_type.name]));
        let may_stand_in = |other: &Self| {
            let it = other.instance_type;
            other.offering.capacity_type == self.offering.capacity_type
                && (types.contains(&it.name) || types.len() < max_types)
                && it.taints == own.taints
                && (own.accelerators() > 0.0 || it.accelerators() == 0.0)
                && other.id() != self.id()
                && {
                    types.insert(&it.name);
                    true
                }
        };
        others.into_iter().take_while(|_| max_types > 0).filter(may_stand_in).collect()
    }

    /// One label of a claim launched from this offering.
    pub fn label(&self, key: &str) -> Option<&'a str> {
        let Self { instance_type, offering } = self;
        match key {
            names::INSTANCE_TYPE => Some(&instance_type.name),
            keys::CAPACITY_TYPE => Some(&offering.capacity_type),
            names::ZONE if !offering.zone.is_empty() => Some(&offering.zone),
            _ => offering.labels.get(key).or_else(|| instance_type.labels.get(key)),
        }
    }

    /// One label of that claim's Node, which is what pods select.
    pub fn node_label(&self, key: &str) -> Option<&'a str> {
        let own = self.instance_type.relabelled_as.as_deref();
        let own = own.filter(|_| key == names::INSTANCE_TYPE);
        own.or_else(|| self.offering.node_labels.get(key)).or_else(|| self.label(key))
    }

    fn keys(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let zone = (!self.offering.zone.is_empty()).then_some(names::ZONE);
        let stated = self.instance_type.labels.keys().chain(self.offering.labels.keys());
        stated.chain([names::INSTANCE_TYPE, keys::CAPACITY_TYPE]).chain(zone)
    }

    /// All labels of a claim launched from this offering.
    pub fn labels(&self) -> Labels {
        self.keys().filter_map(|key| Some((key, self.label(key)?))).collect()
    }
}

/// A provider's instance types. Clones share them.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Catalogue {
    types: Arc<[InstanceType]>,
    keys: Arc<BTreeSet<String>>,
    zone_keys: Arc<[String]>,
    rejected: Arc<[(String, String)]>,
    version_skew: Option<Arc<str>>,
    missing_prices: Option<Arc<str>>,
}

impl Catalogue {
    /// A catalogue of `types`.
    pub fn new(types: Vec<InstanceType>) -> Self {
        let mut catalogue = Self { types: types.into(), ..Self::default() };
        let keys: BTreeSet<&str> = catalogue.choices().flat_map(|choice| choice.keys()).collect();
        catalogue.keys = Arc::new(keys.into_iter().map(String::from).collect());
        catalogue
    }

    /// Names further node labels whose value is the zone, such as a CSI driver's topology key. Joiner
    /// already knows the keys of the common drivers.
    pub fn with_zone_keys<K: Into<String>>(self, keys: impl IntoIterator<Item = K>) -> Self {
        Self { zone_keys: keys.into_iter().map(Into::into).collect(), ..self }
    }

    /// The labels that [`with_zone_keys`](Self::with_zone_keys) named.
    pub fn zone_keys(&self) -> &[String] {
        &self.zone_keys
    }

    /// A copy in which `change` has edited each type.
    pub fn map_types(&self, change: impl FnMut(&mut InstanceType)) -> Self {
        let mut types = self.types.to_vec();
        types.iter_mut().for_each(change);
        self.with_types(types)
    }

    /// A copy that has `types` in place of its own.
    pub fn with_types(&self, types: Vec<InstanceType>) -> Self {
        let Self { types, keys, .. } = Self::new(types);
        Self { types, keys, ..self.clone() }
    }

    /// A copy with only some types. It still [defines](Self::defines) the labels of the others.
    pub fn filter(&self, keep: impl Fn(&InstanceType) -> bool) -> Self {
        Self { types: self.types.iter().filter(|it| keep(it)).cloned().collect(), ..self.clone() }
    }

    /// Takes one machine from the offering's stock, if that is limited. A machine whose zone was
    /// left to the cloud, or whose reservation is not known, counts against the first.
    pub fn take_stock(&mut self, id: &OfferingId) {
        let is_it = |it: &Offering| {
            (id.zone.is_empty() || it.zone == id.zone)
                && it.capacity_type == id.capacity_type
                && (id.reservation_id.is_none() || it.reservation_id == id.reservation_id)
        };
        let found = self.types.iter().enumerate().find(|(_, it)| it.name == id.instance_type);
        let Some((ty, found)) = found else { return };
        let Some(at) = found.offerings.iter().position(is_it) else { return };
        if let Some(left) = found.offerings[at].remaining {
            Arc::make_mut(&mut self.types)[ty].offerings[at].remaining =
                Some(left.saturating_sub(1));
        }
    }

    /// Adds to what [`rejected`](Self::rejected) returns.
    pub fn with_rejected(self, more: Vec<(String, String)>) -> Self {
        Self { rejected: self.rejected.iter().cloned().chain(more).collect(), ..self }
    }

    /// The name and the problem of each type that the provider listed, but that was left out or lost
    /// an offering because it is not valid. The name is empty if it could not be read.
    pub fn rejected(&self) -> &[(String, String)] {
        &self.rejected
    }

    /// Sets what [`version_skew`](Self::version_skew) returns.
    pub fn with_version_skew(self, message: Option<String>) -> Self {
        Self { version_skew: message.map(Into::into), ..self }
    }

    /// Which of the pool's machines are too old for the control plane, or for its next upgrade.
    pub fn version_skew(&self) -> Option<&str> {
        self.version_skew.as_deref()
    }

    /// A copy for a cloud whose prices cannot be had, because of `cause`. Every offering is priced
    /// [by its type's size](price_by_size), so only a smaller machine is a saving. A reservation is
    /// paid for already, and so is almost free.
    pub fn without_prices(&self, cause: &str) -> Self {
        let sized = self.map_types(|it| {
            let size = price_by_size(&it.capacity).max(PER_GPU * it.accelerators());
            for offering in &mut it.offerings {
                offering.price = match offering.capacity_type.as_str() {
                    "reserved" => size * 1e-6,
                    // Enough to break a tie at a launch, and too little to count as a saving.
                    "spot" => size * (1.0 - 1e-12),
                    _ => size,
                };
            }
        });
        Self { missing_prices: Some(cause.into()), ..sized }
    }

    /// Why its prices only stand for sizes, if they do.
    pub fn missing_prices(&self) -> Option<&str> {
        self.missing_prices.as_deref()
    }

    /// Its types.
    pub fn types(&self) -> &[InstanceType] {
        &self.types
    }

    /// The type called `name`.
    pub fn get(&self, name: &str) -> Option<&InstanceType> {
        self.types.iter().find(|instance_type| instance_type.name == name)
    }

    /// Whether the choice of offering decides this label. The claim must set any other label.
    pub fn defines(&self, key: &str) -> bool {
        self.keys.contains(key)
    }

    /// Every offering of every type.
    pub fn choices(&self) -> impl Iterator<Item = Choice<'_>> {
        self.types.iter().flat_map(|instance_type| {
            instance_type.offerings.iter().map(move |offering| Choice { instance_type, offering })
        })
    }

    /// The offerings, available or not, that meet `requirements` and fit `requests`. The cheapest
    /// comes first; ties keep the catalogue's order.
    pub fn suitable(&self, requirements: &Requirements, requests: &Resources) -> Vec<Choice<'_>> {
        let decided: Vec<_> = requirements.iter().filter(|(key, _)| self.defines(key)).collect();
        let named = requirements.get(names::INSTANCE_TYPE);
        let has_room = |instance_type: &&InstanceType| {
            named.is_none_or(|it| it.allows(&instance_type.name))
                && (requests.is_empty() || requests.fits_in(&instance_type.allocatable()))
        };
        let mut choices: Vec<_> = (self.types.iter().filter(has_room))
            .flat_map(|it| {
                it.offerings.iter().map(|offering| Choice { instance_type: it, offering })
            })
            .filter(|choice| decided.iter().all(|(key, wanted)| wanted.matches(choice.label(key))))
            .collect();
        choices.sort_by(|a, b| a.offering.price.total_cmp(&b.offering.price));
        choices
    }

    /// The labels that a claim must set itself to meet `requirements`, because no offering does.
    /// A well-known label states a fact about the machine, so it is set only where the
    /// requirements leave no choice.
    pub fn derived_labels(&self, version: ApiVersion, requirements: &Requirements) -> Labels {
        let derived = requirements.iter().filter(|(key, requirement)| {
            let is_pinned = || requirement.listed().is_some_and(|values| values.count() == 1);
            !self.defines(key)
                && !requirement.matches(None)
                && !version.is_restricted(key)
                && (!keys::is_well_known(key) || is_pinned())
        });
        derived.filter_map(|(key, requirement)| Some((key, requirement.example()?))).collect()
    }
}
