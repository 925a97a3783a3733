//! Corrects a provider's catalogue by a pool's kubelet settings, by NodeOverlays, and by what its
//! Nodes report.

use std::{
    cell::OnceCell, cmp::Reverse, collections::BTreeMap, hash::BuildHasher, sync::Arc,
    time::Duration,
};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, InstanceType, Node, NodeClass, NodeOverlay, Pool, keys};
use lifecycle_core::{Labels, Quantity, Resources, names};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::zones::ObservedZones;
use crate::{
    rules::{
        launch::{is_same_size, listed_capacity},
        replacement::needs_replacement,
    },
    runtime::age,
    store::{self, Record, clamp},
};

/// What the kubelet itself measures. A device plugin's count may dip for a while, so it is not learnt.
const RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pods"];
const LABELS: [&str; 2] = [names::ARCH, names::OS];
/// Machines of one type differ a little. Smaller differences are applied, but not reported.
const TOLERANCE: f64 = 1.02;
/// A type that has had no Node for this long gets another chance to be as large as it is listed.
const KEPT_FOR: Duration = Duration::from_hours(24);
/// A Node with less than this share of what its type lists may be broken, and the type sound.
const OUTLIER_BELOW: f64 = 0.75;
/// How long a single such Node is believed. The next Node of its type then settles the matter.
const OUTLIER_BELIEVED_FOR: Duration = Duration::from_mins(10);
/// Types whose listed amounts differ by less than this factor are expected to lose the same share.
const SIMILAR_WITHIN: f64 = 1.25;
/// Registration gives a Node its claim's labels, and a cloud controller restores its own every five
/// minutes.
const RELABELLED_WITHIN: Duration = Duration::from_mins(10);

pub(crate) const OBSERVED_TYPES: Record<ObservedTypes> = Record::new(keys::OBSERVED_TYPES);

/// What a pool has learnt from its Nodes.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedTypes {
    /// The node class and the kubelet settings that this is true of.
    of: String,
    /// When those last changed. Older Nodes say nothing about them.
    #[serde(skip_serializing_if = "Option::is_none")]
    since: Option<Timestamp>,
    types: BTreeMap<String, ObservedType>,
}

/// What a type's newest Node reports, where the catalogue promises more or says nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct ObservedType {
    /// The capacity that the type was listed with. Nothing here holds for another.
    #[serde(skip_serializing_if = "Resources::is_empty")]
    listed: Resources,
    allocatable: Resources,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
    #[serde(rename = "relabelledAs", skip_serializing_if = "Option::is_none")]
    relabelled_as: Option<String>,
    seen: Timestamp,
    /// The only Node that was this far below the listed size. Other pools do not believe it.
    #[serde(rename = "onlyNode", skip_serializing_if = "Option::is_none")]
    only_node: Option<String>,
    /// Set if several Nodes were.
    #[serde(skip_serializing_if = "Option::is_none")]
    agreed: Option<Agreed>,
    /// Whether its own pool has stopped believing them.
    #[serde(rename = "lapsed", skip_serializing_if = "std::ops::Not::not")]
    has_lapsed: bool,
}

/// Nodes that agree may all be broken, and no better one is bought for a pod that they rule out.
/// So such a pod gets a try after `until`, and each new Node that agrees doubles the wait.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Agreed {
    since: Timestamp,
    until: Timestamp,
}

impl Agreed {
    fn after(earlier: Option<Self>, newest: &Node, now: Timestamp) -> Self {
        let renewed = |since| {
            let wait = age(since, now).clamp(OUTLIER_BELIEVED_FOR, KEPT_FOR);
            Self { since, until: now.checked_add(wait).unwrap_or(now) }
        };
        match earlier {
            Some(it) if newest.meta.created.is_none_or(|created| created < it.until) => it,
            _ => renewed(earlier.map_or(now, |it| it.since)),
        }
    }
}

/// Names all that shapes a Node of the pool, other than its type.
fn configuration(view: &View, pool: &Pool) -> String {
    let class = match &pool.template.class {
        Some(class) => {
            let object = view.get::<NodeClass>("", &class.name);
            let generation = object.map_or(0, |it| it.meta.generation);
            format!("{}/{}@{generation}", class.kind.kind, class.name)
        }
        None => format!("{}@{}", pool.meta.name, pool.meta.generation),
    };
    pool.template.kubelet.as_ref().map_or(class.clone(), |it| format!("{class} {}", json!(it)))
}

fn with_kubelet(pool: &Pool, listed: &Catalogue) -> Catalogue {
    pool.template.kubelet.as_ref().map_or_else(|| listed.clone(), |it| listed.with_kubelet(it))
}

/// A process may know only one pool's catalogue, so it takes conflicts in others from the status.
pub(crate) fn is_in_conflict(overlay: &NodeOverlay) -> bool {
    overlay.status.conditions.get(NodeOverlay::VALID).is_some_and(|it| {
        it.reason.as_deref() == Some(NodeOverlay::CONFLICT)
            && it.observed_generation == Some(overlay.meta.generation)
    })
}

fn overlays(view: &View) -> impl Iterator<Item = &NodeOverlay> {
    view.all::<NodeOverlay>().map(|it| &**it).filter(|it| !is_in_conflict(it))
}

/// The pools that share what they learn with `pool`, including itself.
fn alike<'a>(view: &'a View, pool: &'a Pool) -> impl Iterator<Item = &'a Arc<Pool>> {
    view.pools().filter(|it| it.template.class == pool.template.class)
}

impl ObservedTypes {
    pub(crate) fn of(view: &View, pool: &Pool) -> Option<Self> {
        OBSERVED_TYPES.of_pool(view, pool).ok()
    }

    /// What the pool should store now, given the catalogue as its provider lists it.
    pub(crate) fn updated(
        view: &View,
        pool: &Pool,
        listed: &Catalogue,
        now: Timestamp,
    ) -> Option<Self> {
        let of = configuration(view, pool);
        let mut this = match Self::of(view, pool) {
            Some(stored) if stored.of == of => stored,
            stored => Self { of, since: stored.map(|_| now), types: BTreeMap::new() },
        };
        let times = this.types.values_mut().map(|it| &mut it.seen).chain(&mut this.since);
        times.for_each(|time| clamp(time, Duration::ZERO, now));
        for agreed in this.types.values_mut().filter_map(|it| it.agreed.as_mut()) {
            clamp(&mut agreed.until, KEPT_FOR, now);
        }
        let (mut by_type, mut has_older) = (BTreeMap::<_, Vec<_>>::new(), false);
        for claim in view.claims_in(&pool.key()) {
            let is_older = this
                .since
                .zip(claim.meta.created)
                .is_some_and(|(since, at)| at.as_second() < since.as_second());
            has_older |= is_older;
            if let Some((name, node)) = evidence(view, pool, claim).filter(|_| !is_older) {
                by_type.entry(name).or_default().push((&**claim, node));
            }
        }
        let expected = with_kubelet(pool, listed);
        this.types.retain(|name, it| {
            let is_recent = by_type.contains_key(&**name) || age(it.seen, now) < KEPT_FOR;
            is_recent && it.holds_in(&expected, name)
        });
        let (taught, others) = (observed(view, pool, &expected), OnceCell::new());
        // The Nodes of a type in the other pools that share this one's configuration.
        let elsewhere = |it: &InstanceType| {
            let all = others.get_or_init(|| machines_of_others(view, pool));
            let size = measured(&it.capacity);
            let machines = all.get(&*it.name).into_iter().flatten();
            let current =
                machines.filter(|(claim, _)| is_same_size(&size, &listed_capacity(claim)));
            current.map(|(_, node)| *node).collect::<Vec<_>>()
        };
        this.types.retain(|name, it| {
            let idle = expected.get(name).filter(|_| !by_type.contains_key(&**name));
            !idle.is_some_and(|ty| {
                is_outlier(&it.allocatable, ty)
                    && elsewhere(ty).iter().any(|node| !is_outlier(&node.allocatable, ty))
            })
        });
        for (name, mut machines) in by_type {
            let Some(of_type) = expected.get(name) else { continue };
            let size = measured(&of_type.capacity);
            // A Node from before the type changed its size says nothing about the new one.
            machines.retain(|(claim, _)| is_same_size(&size, &listed_capacity(claim)));
            machines.sort_by_key(|(_, node)| Reverse((node.meta.created, &node.meta.name)));
            let mut nodes: Vec<_> = machines.iter().map(|(_, node)| *node).collect();
            if nodes.first().is_some_and(|it| is_outlier(&it.allocatable, of_type)) {
                nodes.extend(elsewhere(of_type));
            }
            let stored = this.types.get(name);
            let Some(mut fresh) = ObservedType::weigh(&nodes, of_type, stored, now) else {
                continue;
            };
            fresh.relabelled_as = (machines.iter())
                .find_map(|(claim, node)| relabelling(claim, node, now))
                .unwrap_or_else(|| stored?.relabelled_as.clone());
            match stored {
                // An empty entry says that the type is as large as listed, unlike a similar one.
                _ if fresh.is_empty() && inferred(&taught, &expected, of_type).is_empty() => {
                    this.types.remove(name);
                }
                Some(stored) if stored.still_describes(&fresh) => {}
                _ => drop(this.types.insert(name.into(), fresh)),
            }
        }
        for (name, it) in &mut this.types {
            it.has_lapsed = match it.agreed.zip(expected.get(name)) {
                Some((agreed, of_type)) => {
                    agreed.until <= now && it.rules_out_a_pod(view, of_type, now)
                }
                None => it.only_node.is_some() && age(it.seen, now) >= OUTLIER_BELIEVED_FOR,
            };
        }
        (has_older || !this.types.is_empty()).then_some(this)
    }
}

/// The claim's type and its Node, if that shows what the pool's Nodes of this type are like.
fn evidence<'a>(view: &'a View, pool: &Pool, claim: &'a Claim) -> Option<(&'a str, &'a Node)> {
    let is_alike =
        claim.spec.class == pool.template.class && claim.spec.kubelet == pool.template.kubelet;
    let node = view.nodes_of(claim).find(|node| !node.allocatable.amount("cpu").is_zero())?;
    Some((claim.meta.labels.get(names::INSTANCE_TYPE).filter(|_| is_alike)?, node))
}

fn machines_of_others<'a>(
    view: &'a View,
    pool: &'a Pool,
) -> BTreeMap<&'a str, Vec<(&'a Claim, &'a Node)>> {
    let mut by_type = BTreeMap::<_, Vec<_>>::new();
    for other in alike(view, pool).filter(|it| it.key() != pool.key()) {
        for claim in view.claims_in(&other.key()).filter(|it| !needs_replacement(it)) {
            if let Some((name, node)) = evidence(view, pool, claim) {
                by_type.entry(name).or_default().push((&**claim, node));
            }
        }
    }
    by_type
}

/// The resources of which `allocatable` has far less than its type lists.
fn far_below(allocatable: &Resources, listed: &InstanceType) -> [bool; RESOURCES.len()] {
    let promised = listed.allocatable();
    RESOURCES.map(|name| {
        let real = allocatable.amount(name);
        !real.is_zero() && real.as_f64() < promised.amount(name).as_f64() * OUTLIER_BELOW
    })
}

fn is_outlier(allocatable: &Resources, listed: &InstanceType) -> bool {
    far_below(allocatable, listed).contains(&true)
}

/// The amounts to expect of `listed`, from the least share that types of a similar size have lost.
fn inferred(
    observed: &BTreeMap<String, ObservedType>,
    catalogue: &Catalogue,
    listed: &InstanceType,
) -> Resources {
    let mut amounts = Resources::new();
    for resource in ["cpu", "memory"] {
        let shares = observed.iter().filter(|it| *it.0 != listed.name).filter_map(|(name, it)| {
            let sizes = [&it.listed, &listed.capacity].map(|it| it.amount(resource).as_f64());
            let is_similar = sizes[0].max(sizes[1]) < sizes[0].min(sizes[1]) * SIMILAR_WITHIN;
            let real = it.allocatable.value(resource).filter(|_| is_similar)?.as_f64();
            let share = real / catalogue.get(name)?.allocatable().amount(resource).as_f64();
            (OUTLIER_BELOW..1.0).contains(&share).then_some(share)
        });
        if let Some(share) = shares.reduce(f64::max) {
            let millis = listed.allocatable().amount(resource).as_f64() * share * 1000.0;
            let unit = if resource == "cpu" { 1 } else { 1000 };
            amounts.set(resource, Quantity::from_millis(millis.round() as i64 / unit * unit));
        }
    }
    amounts
}

fn measured(capacity: &Resources) -> Resources {
    let mut part = capacity.normalized();
    part.retain(|name, _| RESOURCES.contains(&name));
    part
}

/// The instance type that the cloud has put on the Node in place of the claim's. The outer `None`
/// says that this Node cannot tell.
fn relabelling(claim: &Claim, node: &Node, now: Timestamp) -> Option<Option<String>> {
    // Registration never labelled a linked Node.
    let label = node.meta.labels.get(names::INSTANCE_TYPE).filter(|_| claim.link().is_none())?;
    if Some(label) != claim.meta.labels.get(names::INSTANCE_TYPE) {
        return Some(Some(label.into()));
    }
    (age(node.meta.created?, now) >= RELABELLED_WITHIN).then_some(None)
}

impl ObservedType {
    /// What `nodes` say of their type. The first one counts, unless it is far smaller than listed
    /// and at least half of them are not.
    fn weigh(
        nodes: &[&Node],
        expected: &InstanceType,
        stored: Option<&Self>,
        now: Timestamp,
    ) -> Option<Self> {
        let first = nodes.first()?;
        let lacks = far_below(&first.allocatable, expected);
        if !lacks.contains(&true) {
            return Some(Self::of(first, expected, now));
        }
        let agrees = |it: &Resources| far_below(it, expected) == lacks;
        let witnesses = nodes.iter().filter(|it| agrees(&it.allocatable)).count();
        let sound: Vec<_> =
            nodes.iter().filter(|it| !is_outlier(&it.allocatable, expected)).collect();
        if let Some(node) = sound.first().filter(|_| sound.len() >= witnesses) {
            return Some(Self::of(node, expected, now));
        }
        let earlier = stored.filter(|it| agrees(&it.allocatable));
        let name = Some(first.meta.name.clone());
        if witnesses > 1 || earlier.is_some_and(|it| it.only_node != name) {
            let agreed = Some(Agreed::after(earlier.and_then(|it| it.agreed), first, now));
            return Some(Self { agreed, ..Self::of(first, expected, now) });
        }
        let seen = earlier.map_or(now, |it| it.seen);
        Some(Self { only_node: name, ..Self::of(first, expected, seen) })
    }

    fn of(node: &Node, expected: &InstanceType, seen: Timestamp) -> Self {
        let promised = expected.allocatable();
        let mut allocatable = node.allocatable.normalized();
        allocatable.retain(|name, real| {
            RESOURCES.contains(&name)
                && !real.is_zero()
                && promised.value(name).is_none_or(|promised| real < promised)
        });
        let is_stated = |key| {
            expected.labels.contains(key) && !(expected.is_arch_assumed && key == names::ARCH)
                || expected.offerings.iter().any(|it| it.labels.contains(key))
        };
        let missing = LABELS.into_iter().filter(|key| !is_stated(key));
        let labels = missing.filter_map(|key| Some((key, node.meta.labels.get(key)?))).collect();
        Self { listed: measured(&expected.capacity), allocatable, labels, seen, ..Self::default() }
    }

    /// Whether a pod has long been pending that may fit the type as listed, but not as observed.
    fn rules_out_a_pod(&self, view: &View, listed: &InstanceType, now: Timestamp) -> bool {
        let promised = listed.allocatable();
        let mut pending = view.unbound_pods().filter(|pod| {
            pod.is_provisionable()
                && pod.meta.created.is_some_and(|it| age(it, now) >= OUTLIER_BELIEVED_FOR)
        });
        pending.any(|pod| {
            let asks = |name| pod.spec.requests.amount(name);
            // Daemons need some of the room too.
            let is_tight = |(name, real): (&str, &Quantity)| match name {
                "pods" => real.as_f64() < promised.amount(name).as_f64() * OUTLIER_BELOW,
                _ => pod.spec.requests.amount(name).as_f64() > real.as_f64() / 2.0,
            };
            ["cpu", "memory"].into_iter().all(|it| asks(it) <= promised.amount(it))
                && self.allocatable.entries().any(is_tight)
        })
    }

    fn is_empty(&self) -> bool {
        self.allocatable.is_empty() && self.labels.is_empty() && self.relabelled_as.is_none()
    }

    fn holds_in(&self, catalogue: &Catalogue, name: &str) -> bool {
        catalogue.get(name).is_none_or(|it| is_same_size(&self.listed, &it.capacity))
    }

    /// Whether writing `fresh` would gain too little. A lower amount is always worth a write.
    fn still_describes(&self, fresh: &Self) -> bool {
        let is_close = |(name, real): (&str, &Quantity)| {
            let stored = self.allocatable.amount(name);
            stored <= *real && real.as_f64() <= stored.as_f64() * TOLERANCE
        };
        self.allocatable.keys().eq(fresh.allocatable.keys())
            && fresh.allocatable.entries().all(is_close)
            && (&self.listed, &self.labels, &self.relabelled_as, &self.only_node)
                == (&fresh.listed, &fresh.labels, &fresh.relabelled_as, &fresh.only_node)
            && self.agreed == fresh.agreed
            && age(self.seen, fresh.seen) < KEPT_FOR / 2
    }

    fn apply(&self, it: &mut InstanceType) {
        shrink(it, &self.allocatable);
        if it.is_arch_assumed && self.labels.contains(names::ARCH) {
            it.labels.remove(names::ARCH);
        }
        let stated = std::mem::replace(&mut it.labels, self.labels.clone());
        it.labels.overlay(&stated);
        it.relabelled_as.clone_from(&self.relabelled_as);
    }
}

fn shrink(it: &mut InstanceType, allocatable: &Resources) {
    let promised = it.allocatable();
    for (name, &real) in allocatable.entries() {
        match promised.value(name) {
            None => it.capacity.set(name, real),
            Some(&promised) if real < promised => {
                it.overhead.set(name, it.overhead.amount(name) + (promised - real));
            }
            Some(_) => {}
        }
    }
}

#[derive(Clone)]
pub(crate) struct Corrected {
    /// With the pool's kubelet settings and the overlays.
    pub(crate) expected: Catalogue,
    /// As the pool's Nodes will really be.
    pub(crate) real: Catalogue,
}

impl Corrected {
    pub(crate) fn new(view: &View, pool: &Pool, listed: &Catalogue) -> Self {
        let overlays: Vec<_> = overlays(view).collect();
        let expected = NodeOverlay::apply(&overlays, pool, &with_kubelet(pool, listed));
        let real = ObservedZones::of(view, pool).apply(with_observed(view, pool, &expected));
        Self { real, expected }
    }
}

/// A hash of all that [`Corrected::new`] reads besides the listed catalogue.
pub(super) fn fingerprint(view: &View, pool: &Pool, hasher: &impl BuildHasher) -> u64 {
    let overlays = overlays(view).map(|it| &it.meta).chain([&pool.meta]);
    let edits = overlays.map(|it| hasher.hash_one((&it.name, &it.uid, it.generation)));
    let learnt = alike(view, pool).filter_map(|it| store::text(view, it, keys::OBSERVED_TYPES));
    let learnt = learnt.chain(store::text(view, pool, keys::OBSERVED_ZONES));
    let all = edits.chain(learnt.map(|it| hasher.hash_one(it)));
    all.fold(hasher.hash_one(configuration(view, pool)), u64::wrapping_add)
}

/// What the pool believes of each type, from its own record and those of its node class.
fn observed(view: &View, pool: &Pool, expected: &Catalogue) -> BTreeMap<String, ObservedType> {
    let (of, mut all) = (configuration(view, pool), Vec::new());
    for other in alike(view, pool) {
        let record = ObservedTypes::of(view, other).filter(|it| it.of == of);
        for (name, mut it) in record.into_iter().flat_map(|it| it.types) {
            if it.has_lapsed || it.only_node.is_some() && other.key() != pool.key() {
                it.allocatable = Resources::new();
            }
            all.extend(it.holds_in(expected, &name).then_some((name, it)));
        }
    }
    all.sort_by_key(|(_, it)| (it.only_node.is_none() || !it.allocatable.is_empty(), it.seen));
    all.into_iter().collect()
}

fn with_observed(view: &View, pool: &Pool, expected: &Catalogue) -> Catalogue {
    let observed = observed(view, pool, expected);
    if observed.is_empty() {
        return expected.clone();
    }
    // Every real Node has some of these, so a type without a Node gets the least that any has had.
    let least = |name| {
        let amounts = observed.values().filter_map(|it| it.allocatable.value(name));
        amounts.min().map(|amount| (name, *amount))
    };
    let gaps: Vec<_> = ["ephemeral-storage", "pods"].into_iter().filter_map(least).collect();
    expected.map_types(|it| {
        match observed.get(&it.name) {
            Some(observed) => observed.apply(it),
            None => {
                let amounts = inferred(&observed, expected, it);
                shrink(it, &amounts);
            }
        }
        for &(name, amount) in &gaps {
            if !it.capacity.contains(name) {
                it.capacity.set(name, amount);
            }
        }
    })
}

/// One phrase for each resource of which a type's Nodes have clearly less than it lists.
pub(crate) fn shortfalls(view: &View, pool: &Pool, expected: &Catalogue) -> Vec<String> {
    let mut found = Vec::new();
    let types = ObservedTypes::of(view, pool).unwrap_or_default().types.into_iter();
    for (name, observed) in types.filter(|(name, it)| it.holds_in(expected, name)) {
        let promised = expected.get(&name).map(InstanceType::allocatable).unwrap_or_default();
        for (resource, real) in observed.allocatable.entries() {
            let promised = promised.amount(resource);
            if promised.as_f64() > real.as_f64() * TOLERANCE {
                found.push(format!("{name} lists {promised} {resource} but its Nodes have {real}"));
            }
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use lifecycle_api::Stage;
    use serde_json::Value;

    use super::*;
    use crate::testing::*;

    /// A pool's claim of the type `small`, whose Node is `seconds` old and reports `allocatable`.
    fn machine(name: &str, seconds: u64, allocatable: Value) -> [Value; 2] {
        let created = json!({"metadata": {"creationTimestamp": ago(seconds)}});
        let status = json!({"status": {"allocatable": allocatable}});
        [claim_at(Stage::Initialized, name, created.clone()), node(name, with(created, status))]
    }

    /// Stores what the pool `default` has learnt, and returns whether that took a write.
    fn learn(fixture: &Fixture, listed: &Catalogue) -> bool {
        let stored = fixture.pool("default");
        let wanted =
            fixture.snapshot(|at| ObservedTypes::updated(at.view, &stored, listed, at.now));
        let patch = wanted.as_ref().map(|it| annotated(keys::OBSERVED_TYPES, json!(it)));
        fixture.put(pool("default", patch.unwrap_or(json!({}))));
        wanted != ObservedTypes::of(&fixture.cluster.view(), &stored)
    }

    fn amount(fixture: &Fixture, pool: &str, listed: &Catalogue, of: [&str; 2]) -> String {
        let catalogue = Corrected::new(&fixture.cluster.view(), &fixture.pool(pool), listed).real;
        catalogue.get(of[0]).unwrap().allocatable().amount(of[1]).to_string()
    }

    #[test]
    fn the_newest_node_corrects_its_type() {
        let (fixture, listed) = (Fixture::new([pool("default", json!({}))]), catalogue());
        let steps = [
            ("2", false, "2", 0),
            ("1800m", true, "1800m", 1),
            ("1810m", false, "1800m", 1),
            ("1790m", true, "1790m", 1),
            ("0", false, "1790m", 1),
            ("1990m", true, "1990m", 0),
            ("4", true, "2", 0),
        ];
        for (seconds, (reported, is_written, expected, reports)) in (0..60).rev().zip(steps) {
            let objects = machine(&format!("n{seconds}"), seconds, json!({"cpu": reported}));
            objects.into_iter().for_each(|it| fixture.put(it));
            assert_eq!(learn(&fixture, &listed), is_written, "{reported}");
            assert_eq!(amount(&fixture, "default", &listed, ["small", "cpu"]), expected);
            assert_eq!(amount(&fixture, "default", &listed, ["large", "cpu"]), "16");
            assert_eq!(
                fixture.snapshot(|at| shortfalls(at.view, &fixture.pool("default"), &listed)).len(),
                reports,
                "{reported}"
            );
        }
    }

    #[test]
    fn what_is_learnt_holds_for_one_generation_of_one_node_class() {
        let class = |generation| {
            let metadata = json!({"name": "default", "generation": generation});
            json!({"apiVersion": "a/v1", "kind": "FakeNodeClass", "metadata": metadata})
        };
        let other = json!({"spec": {"template": {"spec": {"nodeClassRef": {"name": "other"}}}}});
        let pools = [pool("default", json!({})), pool("alike", json!({})), pool("other", other)];
        let objects = pools.into_iter().chain(machine("a", 60, json!({"cpu": "1800m"})));
        let (fixture, listed) = (Fixture::new(objects.chain([class(1)])), catalogue());
        let cpus = || {
            learn(&fixture, &listed);
            ["default", "alike", "other"].map(|it| amount(&fixture, it, &listed, ["small", "cpu"]))
        };
        assert_eq!(cpus(), ["1800m", "1800m", "2"]);
        fixture.put(class(2));
        assert_eq!([cpus(), cpus()], [["2"; 3]; 2], "a Node from before the edit counts");
        machine("b", 0, json!({"cpu": "1900m"})).into_iter().for_each(|it| fixture.put(it));
        assert_eq!(cpus(), ["1900m", "1900m", "2"]);
    }

    #[test]
    fn a_learnt_size_holds_only_for_the_listed_size_that_it_corrected() {
        let larger = catalogue().map_types(|it| it.capacity.set("cpu", Quantity::whole(8)));
        for old in ["1800m", "2"] {
            let objects = machine("old", 60, json!({"cpu": old}));
            let fixture = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
            let cpu = || amount(&fixture, "default", &larger, ["small", "cpu"]);
            learn(&fixture, &catalogue());
            assert_eq!(cpu(), "8", "before the record is rewritten");
            learn(&fixture, &larger);
            assert_eq!(cpu(), "8", "the old Node teaches nothing");

            let [claim, node] = machine("new", 0, json!({"cpu": "7"}));
            let mut instance = instance("new");
            instance.capacity.set("cpu", Quantity::whole(7));
            [claim, node].into_iter().for_each(|it| fixture.put(it));
            let mut claim = Claim::clone(&fixture.claim("new"));
            crate::rules::launch::record_launch(&mut claim, &instance, &larger, NOW);
            fixture.put_claim(claim);
            learn(&fixture, &larger);
            assert_eq!(cpu(), "7", "an instance that reports its own size still teaches");
        }
    }

    #[test]
    fn a_new_node_that_is_not_relabelled_yet_does_not_unlearn_the_clouds_name() {
        let mut fixture = Fixture::new([pool("default", json!({}))]);
        for (name, seconds, label, later, expected) in [
            ("a", 60, "small", 0, None),
            ("a", 60, "m5.large", 0, Some("m5.large")),
            ("b", 0, "small", 0, Some("m5.large")),
            ("b", 0, "small", 600, None),
        ] {
            let [claim, node] = machine(name, seconds, json!({}));
            fixture.put(claim);
            fixture.put(with(node, json!({"metadata": {"labels": {names::INSTANCE_TYPE: label}}})));
            fixture.now += Duration::from_secs(later);
            learn(&fixture, &catalogue());
            let real =
                Corrected::new(&fixture.cluster.view(), &fixture.pool("default"), &catalogue())
                    .real;
            assert_eq!(
                real.get("small").unwrap().relabelled_as.as_deref(),
                expected,
                "{name} {label}"
            );
        }
    }

    #[test]
    fn a_node_overrules_an_architecture_only_if_that_was_assumed() {
        for (is_assumed, expected) in [(true, ["arm64", "amd64"]), (false, ["amd64"; 2])] {
            let listed = catalogue().map_types(|it| it.is_arch_assumed = is_assumed);
            let [claim, node] = machine("a", 60, json!({}));
            let node = with(node, json!({"metadata": {"labels": {names::ARCH: "arm64"}}}));
            let fixture = Fixture::new([claim, node, pool("default", json!({}))]);
            learn(&fixture, &listed);
            let pool = fixture.pool("default");
            let real = Corrected::new(&fixture.cluster.view(), &pool, &listed).real;
            let arch = |name| real.get(name).unwrap().labels.get(names::ARCH).unwrap();
            assert_eq!(["small", "large"].map(arch), expected);
        }
    }

    #[test]
    fn a_type_without_nodes_is_forgotten_after_a_day() {
        let objects = machine("a", 60, json!({"cpu": "1800m"}));
        let first = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
        learn(&first, &catalogue());
        let stored = first.pool("default");
        let empty = Fixture::new([]);
        for (hours, is_kept) in [(23, true), (24, false)] {
            let now = NOW + Duration::from_hours(hours);
            let kept = ObservedTypes::updated(&empty.cluster.view(), &stored, &catalogue(), now);
            assert_eq!(kept.is_some(), is_kept, "{hours}");
        }
    }

    #[test]
    fn the_first_node_fills_the_gaps_of_a_catalogue() {
        let listed = catalogue().map_types(|it| it.labels = Labels::new());
        let objects = machine("a", 60, json!({"ephemeral-storage": "20Gi"}));
        let fixture = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
        learn(&fixture, &listed);
        let filled =
            Corrected::new(&fixture.cluster.view(), &fixture.pool("default"), &listed).real;
        let of = |it: &InstanceType| {
            format!("{} {:?}", it.capacity.amount("ephemeral-storage"), it.labels.get(names::ARCH))
        };
        let found: Vec<_> = filled.types().iter().map(of).collect();
        assert_eq!(found, [r#"20Gi Some("amd64")"#, "20Gi None"]);
        assert_eq!(
            fixture.snapshot(|at| shortfalls(at.view, &fixture.pool("default"), &listed)),
            [] as [String; 0]
        );
    }

    #[test]
    fn an_outlier_counts_briefly_and_only_in_its_pool_until_another_node_agrees() {
        for (resource, small, sound) in [("cpu", "1", "2"), ("pods", "1", "110")] {
            let mut fixture = Fixture::new([pool("default", json!({})), pool("alike", json!({}))]);
            let add = |fixture: &Fixture, name, seconds, amount| {
                let objects = machine(name, seconds, json!({resource: amount}));
                objects.into_iter().for_each(|it| fixture.put(it));
            };
            let amounts = |fixture: &Fixture| {
                learn(fixture, &catalogue());
                ["default", "alike"]
                    .map(|it| amount(fixture, it, &catalogue(), ["small", resource]))
            };
            add(&fixture, "a", 9, small);
            assert_eq!([amounts(&fixture), amounts(&fixture)], [[small, sound]; 2]);
            fixture.now += OUTLIER_BELIEVED_FOR;
            assert_eq!(amounts(&fixture), [sound; 2]);
            add(&fixture, "b", 8, small);
            assert_eq!(amounts(&fixture), [small; 2]);

            for name in ["c", "d"] {
                add(&fixture, name, 60, sound);
                let labels = json!({"metadata": {"labels": {keys::NODE_POOL: "alike"}}});
                fixture.put(claim_at(Stage::Initialized, name, labels));
            }
            assert_eq!(amounts(&fixture), [sound; 2], "older Nodes of another pool outweigh them");
        }
    }

    #[test]
    fn nodes_that_agree_keep_a_pod_pending_only_until_the_next_try() {
        let mut fixture = Fixture::new([pool("default", json!({}))]);
        let mut minutes = 0;
        let mut cpus_at = |fixture: &mut Fixture, at: u64, new: Option<&str>| {
            fixture.now += Duration::from_mins(at - std::mem::replace(&mut minutes, at));
            for it in new.into_iter().flat_map(|name| machine(name, 0, json!({"cpu": "1"}))) {
                fixture.put(with(it, json!({"metadata": {"creationTimestamp": fixture.now}})));
            }
            learn(fixture, &catalogue());
            amount(fixture, "default", &catalogue(), ["small", "cpu"])
        };
        for (at, new) in [(0, Some("a")), (0, Some("b")), (30, None)] {
            assert_eq!(cpus_at(&mut fixture, at, new), "1", "no pod needs more at {at}");
        }
        let container = json!({"name": "a", "resources": {"requests": {"cpu": "1500m"}}});
        let unschedulable =
            json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let status = json!({"phase": "Pending", "conditions": [unschedulable]});
        let pending = json!({"metadata": {"creationTimestamp": ago(0)}, "spec": {"containers": [container]}, "status": status});
        fixture.put(pod("large", "", pending));
        for (at, new, expected) in [
            (30, None, "2"),
            (31, Some("c"), "1"),
            (61, None, "1"),
            (62, None, "2"),
            (63, Some("d"), "1"),
            (125, None, "1"),
            (126, None, "2"),
        ] {
            assert_eq!(cpus_at(&mut fixture, at, new), expected, "{at}");
        }
    }

    #[test]
    fn a_type_is_expected_to_be_like_one_of_its_size_until_its_own_node_says_otherwise() {
        let small = catalogue().get("small").unwrap().clone();
        let mut twin = small.clone();
        twin.name = "twin".into();
        let listed = Catalogue::new(vec![small, twin, catalogue().get("large").unwrap().clone()]);
        let objects = machine("a", 60, json!({"memory": "7Gi"}));
        let fixture = Fixture::new(objects.into_iter().chain([pool("default", json!({}))]));
        let gibibytes = || {
            learn(&fixture, &listed);
            let real =
                Corrected::new(&fixture.cluster.view(), &fixture.pool("default"), &listed).real;
            let of = |name| real.get(name).unwrap().allocatable().amount("memory").units() >> 30;
            ["small", "twin", "large"].map(of)
        };
        assert_eq!(gibibytes(), [7, 7, 64]);
        let [claim, node] = machine("b", 0, json!({}));
        fixture.put(with(claim, json!({"metadata": {"labels": {names::INSTANCE_TYPE: "twin"}}})));
        fixture.put(node);
        assert_eq!([gibibytes(), gibibytes()], [[7, 8, 64]; 2]);
    }
}
