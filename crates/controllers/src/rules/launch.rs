//! Which offerings suit a claim, and what a launch records on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use cloudprovider::{Instance, ProviderInfo};
use jiff::Timestamp;
use lifecycle_api::{
    ApiVersion, Catalogue, Choice, Claim, InstanceType, Offering, OfferingId, Stage, keys,
};
use lifecycle_core::{Labels, Requirements, Resources, names};

use crate::{
    runtime::age,
    store::{Record, clamp},
};

const LISTED_CAPACITY: Record<Resources> = Record::new(keys::LISTED_CAPACITY);

/// A scope is suspected of a shortage once so many of its instance types have been refused.
const SUSPECT_AFTER_TYPES: usize = 3;

/// The meaning of `joiner/launch-attempt`, which depends on whether the claim names an instance.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum LaunchAttempt {
    /// A create call began at this time, and its outcome is not recorded.
    CreateBegan(Timestamp),
    /// The cloud first failed to show the claim's recorded instance at this time.
    FirstMissed(Timestamp),
}

impl LaunchAttempt {
    pub(crate) fn of(claim: &Claim) -> Option<Self> {
        let mut time = claim.annotated_time(keys::LAUNCH_ATTEMPT)?;
        // No attempt begins after the deletion, and termination waits for the last one to settle.
        claim.meta.deleted.inspect(|deleted| clamp(&mut time, Duration::ZERO, *deleted));
        let is_recorded = claim.provider_id().is_some();
        Some(if is_recorded { Self::FirstMissed(time) } else { Self::CreateBegan(time) })
    }

    pub(crate) fn store(self, claim: &mut Claim) {
        let (Self::CreateBegan(time) | Self::FirstMissed(time)) = self;
        claim.meta.annotations.set(keys::LAUNCH_ATTEMPT, time.to_string());
    }
}

/// A node that takes longer than this to initialize may be removed as empty or drifted meanwhile.
pub(crate) const SLOW_START: Duration = Duration::from_mins(5);

pub(crate) fn starts_slowly(claim: &Claim, now: Timestamp) -> bool {
    !claim.has_reached(Stage::Initialized)
        && claim.reached_at(Stage::Registered).is_some_and(|at| age(at, now) >= SLOW_START)
}

/// The offering that the claim's last create call asked for.
pub(crate) fn tried_offering(claim: &Claim) -> Option<OfferingId> {
    Record::new(keys::OFFERING).on(&claim.meta).ok()
}

/// The capacity that the catalogue gave the claim's type when it was launched.
pub(crate) fn listed_capacity(claim: &Claim) -> Resources {
    LISTED_CAPACITY.on(&claim.meta).ok().unwrap_or_else(|| claim.status.capacity.clone())
}

/// Whether the two agree on each resource that both name.
pub(crate) fn is_same_size(one: &Resources, other: &Resources) -> bool {
    one.entries().all(|(name, amount)| other.value(name).is_none_or(|it| it == amount))
}

/// The offerings that launch tries only after all others, because earlier claims failed on them.
pub(crate) fn avoided_offerings(claim: &Claim) -> Vec<OfferingId> {
    Record::new(keys::AVOID_OFFERINGS).on(&claim.meta).ok().unwrap_or_default()
}

/// The families, zones and capacity types that seem to have run out as a whole. This guess saves
/// calls, so a cloud that tries many offerings in one call has no use for it.
pub(crate) fn suspected_scopes<'a>(
    cloud: Option<&ProviderInfo>,
    refused: impl IntoIterator<Item = &'a OfferingId>,
) -> BTreeSet<OfferingId> {
    if cloud.is_some_and(|it| it.max_types_per_create > 1) {
        return BTreeSet::new();
    }
    let mut by_scope = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
    for id in refused {
        for scope in id.scopes() {
            let (types, zones) = by_scope.entry(scope).or_default();
            types.insert(&id.instance_type);
            zones.insert(&id.zone);
        }
    }
    // Refusals in one zone say nothing about the others.
    by_scope.retain(|scope, (types, zones)| {
        types.len() >= SUSPECT_AFTER_TYPES && (zones.len() > 1 || zones.contains(&scope.zone))
    });
    by_scope.into_keys().collect()
}

/// The offerings that a claim could be launched as, the cheapest first.
pub(crate) fn suitable_offerings<'a>(claim: &Claim, catalogue: &'a Catalogue) -> Vec<Choice<'a>> {
    let mut requirements: Requirements = claim.spec.requirements.iter().collect();
    // Registration copies the claim's labels to the Node, so the machine must match them.
    requirements.add_labels(&claim.meta.labels);
    catalogue.suitable(&requirements, &claim.spec.requests)
}

/// Whether the claim may be launched at this price. A ceiling that is no number allows none.
pub(crate) fn is_affordable(claim: &Claim, price: f64) -> bool {
    let ceiling = claim.meta.annotations.get(keys::PRICE_CEILING);
    ceiling.is_none_or(|text| text.parse().is_ok_and(|ceiling| price <= ceiling))
}

/// The claim's labels, with those that its requirements need and that no offering sets.
pub(crate) fn own_labels(claim: &Claim, catalogue: &Catalogue) -> Labels {
    let mut labels =
        catalogue.derived_labels(claim.version, &claim.spec.requirements.iter().collect());
    labels.overlay(&claim.meta.labels);
    labels
}

/// Gives a Node's `labels` the claim's. What the kubelet or the cloud says of the machine stays,
/// because volumes and CSI drivers go by it.
pub(crate) fn label_node(labels: &mut Labels, claim: &Claim) {
    let is_given = |key: &str| {
        let is_progress = key == keys::REGISTERED || key == keys::INITIALIZED;
        !(is_progress || names::describes_machine(key) && labels.contains(key))
    };
    let given = claim.meta.labels.iter().filter(|(key, _)| is_given(key)).collect();
    labels.overlay(&given);
}

/// The type and the offering of `instance`. What the catalogue no longer lists has only its name.
pub(crate) fn launched_as(instance: &Instance, catalogue: &Catalogue) -> (InstanceType, Offering) {
    let Instance { instance_type: name, zone, capacity_type, reservation_id, .. } = instance;
    let unlisted = || InstanceType::new(name, Default::default(), Vec::new());
    let instance_type = catalogue.get(name).cloned().unwrap_or_else(unlisted);
    // Offerings that differ only in labels are told apart by the instance's own.
    let agrees = |labels: &Labels| {
        labels.iter().all(|(key, value)| instance.labels.get(key).is_none_or(|own| own == value))
    };
    let offering = (instance_type.offerings.iter())
        .filter(|it| reservation_id.is_none() || it.reservation_id == *reservation_id)
        .find(|it| it.zone == *zone && it.capacity_type == *capacity_type && agrees(&it.labels))
        .map_or_else(|| Offering::new(zone, capacity_type, 0.0), Offering::clone);
    (instance_type, offering)
}

/// Makes `claim` describe `instance`.
pub(crate) fn record_launch(
    claim: &mut Claim,
    instance: &Instance,
    catalogue: &Catalogue,
    now: Timestamp,
) {
    let (mut sized, offering) = launched_as(instance, catalogue);
    let mut labels = sized.labels.clone();
    labels.overlay(&offering.labels);
    let stated = [
        (names::INSTANCE_TYPE, &instance.instance_type),
        (names::ZONE, &instance.zone),
        (keys::CAPACITY_TYPE, &instance.capacity_type),
    ];
    for (key, value) in stated.into_iter().filter(|(_, value)| !value.is_empty()) {
        labels.set(key, value.as_str());
    }
    labels.overlay(&instance.labels);
    super::template_metadata::exclude_provider_labels(claim, &labels);
    labels.overlay(&own_labels(claim, catalogue));
    claim.meta.labels = labels;
    claim.meta.annotations.overlay(&instance.annotations);
    if let Some(id) = instance.reservation_id.as_ref().or(offering.reservation_id.as_ref()) {
        claim.meta.annotations.set(keys::RESERVATION_ID, id.as_str());
    }

    if !is_same_size(&sized.capacity, &instance.capacity) {
        LISTED_CAPACITY.set(&mut claim.meta, Some(&sized.capacity));
    }
    sized.capacity.overlay(&instance.capacity);
    claim.status.allocatable = sized.allocatable().normalized();
    claim.status.capacity = sized.capacity.normalized();
    if let (ApiVersion::V1, Some(image)) = (claim.version, &instance.image_id) {
        claim.status.image_id.clone_from(image);
    }
    claim.record_instance(&instance.provider_id);
    claim.mark_reached(Stage::Launched, now);
}

#[cfg(test)]
mod tests {
    use cloudprovider::ShortageScope::{self, CapacityType, Family, Zone};

    use super::*;

    #[test]
    fn a_zone_or_a_family_is_out_if_the_cloud_says_so_or_three_of_its_types_are_refused() {
        let spot = |text: &str| {
            let (name, zone) = text.split_once('/').unwrap();
            OfferingId::new(name, zone, "spot")
        };
        let stated = |scope: ShortageScope| [scope.around(&spot("m5.a/x"))].into();
        let inferred = |refused: &str| {
            let refused: Vec<_> = refused.split(' ').map(spot).collect();
            suspected_scopes(None, &refused)
        };
        for (scopes, expected) in [
            (stated(Zone), "m5.z/x r5.z/x"),
            (stated(Family), "m5.z/x m5.z/y"),
            (stated(CapacityType), "m5.z/x m5.z/y r5.z/x r5.z/y"),
            (inferred("m5.a/x c5.a/x"), ""),
            (inferred("m5.a/x c5.a/x t3.a/x"), "m5.z/x r5.z/x"),
            (inferred("m5.a/x m5.b/x m5.c/x"), "m5.z/x r5.z/x"),
            (inferred("m5.a/x m5.b/y m5.c/x"), "m5.z/x m5.z/y r5.z/x r5.z/y"),
        ] {
            let others = ["m5.z/x", "m5.z/y", "r5.z/x", "r5.z/y"].into_iter();
            let out: Vec<_> = others.filter(|it| spot(it).is_among(&scopes)).collect();
            assert_eq!(out.join(" "), expected, "{scopes:?}");
        }
        assert!(inferred("m5.a/x m5.b/y m5.c/x").contains(&spot("m5.a/x").whole_family()));
    }
}
