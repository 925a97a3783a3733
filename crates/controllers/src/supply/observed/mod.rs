//! What a pool has learnt from its Nodes about the instance types of its catalogue.

mod instance_type;
#[cfg(test)]
mod tests;

use std::{cell::OnceCell, cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, InstanceType, Node, NodeClass, Pool, keys};
use lifecycle_core::{Quantity, Resources, names};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::instance_type::{
    KEPT_FOR, OUTLIER_BELIEVED_FOR, OUTLIER_BELOW, ObservedType, TOLERANCE, is_outlier, measured,
    shrink,
};
use crate::{
    rules::{
        launch::{is_same_size, listed_capacity},
        replacement::needs_replacement,
    },
    runtime::age,
    store::{Record, clamp},
};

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

/// Names all that shapes a Node of the pool, other than its type.
pub(super) fn configuration(view: &View, pool: &Pool) -> String {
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

pub(super) fn with_kubelet(pool: &Pool, listed: &Catalogue) -> Catalogue {
    pool.template.kubelet.as_ref().map_or_else(|| listed.clone(), |it| listed.with_kubelet(it))
}

/// The pools that share what they learn with `pool`, including itself.
pub(super) fn alike<'a>(view: &'a View, pool: &'a Pool) -> impl Iterator<Item = &'a Arc<Pool>> {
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

pub(super) fn with_observed(view: &View, pool: &Pool, expected: &Catalogue) -> Catalogue {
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
