//! Weighs what the Nodes of one instance type report.

use std::time::Duration;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, InstanceType, Node};
use lifecycle_core::{Labels, Quantity, Resources, names};
use serde::{Deserialize, Serialize};

use crate::{rules::launch::is_same_size, runtime::age};

/// What the kubelet itself measures. A device plugin's count may dip for a while, so it is not learnt.
const RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pods"];
const LABELS: [&str; 2] = [names::ARCH, names::OS];
/// Machines of one type differ a little. Smaller differences are applied, but not reported.
pub(super) const TOLERANCE: f64 = 1.02;
/// A type that has had no Node for this long gets another chance to be as large as it is listed.
pub(super) const KEPT_FOR: Duration = Duration::from_hours(24);
/// A Node with less than this share of what its type lists may be broken, and the type sound.
pub(super) const OUTLIER_BELOW: f64 = 0.75;
/// How long a single such Node is believed. The next Node of its type then settles the matter.
pub(super) const OUTLIER_BELIEVED_FOR: Duration = Duration::from_mins(10);

/// What a type's newest Node reports, where the catalogue promises more or says nothing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ObservedType {
    /// The capacity that the type was listed with. Nothing here holds for another.
    #[serde(skip_serializing_if = "Resources::is_empty")]
    pub(super) listed: Resources,
    pub(super) allocatable: Resources,
    #[serde(skip_serializing_if = "Labels::is_empty")]
    labels: Labels,
    #[serde(rename = "relabelledAs", skip_serializing_if = "Option::is_none")]
    pub(super) relabelled_as: Option<String>,
    pub(super) seen: Timestamp,
    /// The only Node that was this far below the listed size. Other pools do not believe it.
    #[serde(rename = "onlyNode", skip_serializing_if = "Option::is_none")]
    pub(super) only_node: Option<String>,
    /// Set if several Nodes were.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) agreed: Option<Agreed>,
    /// Whether its own pool has stopped believing them.
    #[serde(rename = "lapsed", skip_serializing_if = "std::ops::Not::not")]
    pub(super) has_lapsed: bool,
}

/// Nodes that agree may all be broken, and no better one is bought for a pod that they rule out.
/// So such a pod gets a try after `until`, and each new Node that agrees doubles the wait.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Agreed {
    since: Timestamp,
    pub(super) until: Timestamp,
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

/// The resources of which `allocatable` has far less than its type lists.
fn far_below(allocatable: &Resources, listed: &InstanceType) -> [bool; RESOURCES.len()] {
    let promised = listed.allocatable();
    RESOURCES.map(|name| {
        let real = allocatable.amount(name);
        !real.is_zero() && real.as_f64() < promised.amount(name).as_f64() * OUTLIER_BELOW
    })
}

pub(super) fn is_outlier(allocatable: &Resources, listed: &InstanceType) -> bool {
    far_below(allocatable, listed).contains(&true)
}

pub(super) fn measured(capacity: &Resources) -> Resources {
    let mut part = capacity.normalized();
    part.retain(|name, _| RESOURCES.contains(&name));
    part
}

impl ObservedType {
    /// What `nodes` say of their type. The first one counts, unless it is far smaller than listed
    /// and at least half of them are not.
    pub(super) fn weigh(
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
    pub(super) fn rules_out_a_pod(
        &self,
        view: &View,
        listed: &InstanceType,
        now: Timestamp,
    ) -> bool {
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

    pub(super) fn is_empty(&self) -> bool {
        self.allocatable.is_empty() && self.labels.is_empty() && self.relabelled_as.is_none()
    }

    pub(super) fn holds_in(&self, catalogue: &Catalogue, name: &str) -> bool {
        catalogue.get(name).is_none_or(|it| is_same_size(&self.listed, &it.capacity))
    }

    /// Whether writing `fresh` would gain too little. A lower amount is always worth a write.
    pub(super) fn still_describes(&self, fresh: &Self) -> bool {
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

    pub(super) fn apply(&self, it: &mut InstanceType) {
        shrink(it, &self.allocatable);
        if it.is_arch_assumed && self.labels.contains(names::ARCH) {
            it.labels.remove(names::ARCH);
        }
        let stated = std::mem::replace(&mut it.labels, self.labels.clone());
        it.labels.overlay(&stated);
        it.relabelled_as.clone_from(&self.relabelled_as);
    }
}

pub(super) fn shrink(it: &mut InstanceType, allocatable: &Resources) {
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
