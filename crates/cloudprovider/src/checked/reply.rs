//! Takes the parts that are not valid out of a reply, and keeps the rest.

use std::collections::HashSet;

use lifecycle_core::{Labels, text::one_line};

use crate::{
    Catalogue, CreateRequest, Instance, InstanceState, OfferingId, ProviderInfo, validate,
};

const MAX_PROBLEM_BYTES: usize = 300;
const MAX_IMAGE_BYTES: usize = 4096;
const MAX_REASON_BYTES: usize = 128;
/// With these two bounds, the offerings that have run out fit into a claim's annotation.
const MAX_SOLD_OUT: usize = 512;
const MAX_OFFERING_BYTES: usize = 150;

/// Whether `outcome` is a success. If not, its problem is added to `problems`.
fn passes(outcome: Result<(), String>, problems: &mut Vec<String>) -> bool {
    outcome.map_err(|problem| problems.push(one_line(&problem, MAX_PROBLEM_BYTES))).is_ok()
}

/// Drops the optional values that are not valid. A bad required field becomes the `problem`.
pub(crate) fn instance(info: &ProviderInfo, mut it: Instance) -> Instance {
    let Instance { labels, annotations, capacity, image_id, reservation_id, dropped, .. } = &mut it;
    if validate::labels(labels).is_err() {
        labels.retain(|key, value| passes(validate::pair("labels", key, value), dropped));
    }
    if validate::amounts("capacity", capacity).is_err() {
        capacity.retain(|name, amount| passes(validate::amount("capacity", name, amount), dropped));
    }
    keep_valid_annotations(annotations, dropped);
    if image_id.take_if(|id| id.len() > MAX_IMAGE_BYTES).is_some() {
        dropped.push(format!("imageID has more than {MAX_IMAGE_BYTES} bytes"));
    }
    reservation_id.take_if(|id| !passes(validate::label_value("reservationID", id), dropped));

    let mut problems = Vec::new();
    passes(it.problem.take().map_or(Ok(()), Err), &mut problems);
    passes(validate::provider_id(info, &it.provider_id), &mut problems);
    if it.state == InstanceState::Unknown {
        problems.push("state is unknown".into());
    }
    // These become the values of the claim's labels.
    for (field, value) in [
        ("instanceType", &mut it.instance_type),
        ("zone", &mut it.zone),
        ("capacityType", &mut it.capacity_type),
    ] {
        if !passes(validate::label_value(field, value), &mut problems) {
            value.clear();
        }
    }
    Instance { problem: problems.into_iter().next(), ..it }
}

pub(super) fn keep_valid_annotations(annotations: &mut Labels, dropped: &mut Vec<String>) {
    if annotations.is_empty() {
        return;
    }
    let mut left = validate::MAX_ANNOTATION_BYTES;
    annotations.retain(|key, value| passes(validate::annotation(key, value, &mut left), dropped));
}

/// Leaving one out costs only a later try of it.
pub(super) fn keep_storable_offerings(offerings: &mut Vec<OfferingId>) {
    offerings.retain(|it| it.to_string().len() <= MAX_OFFERING_BYTES);
    offerings.truncate(MAX_SOLD_OUT);
}

/// Describes all that was wrong with `it`, for the log.
pub(super) fn take_problems(it: &mut Instance) -> Vec<String> {
    let dropped = std::mem::take(&mut it.dropped).into_iter();
    let problems = dropped.map(|problem| format!("{problem}; it is left out"));
    let name = || match (it.provider_id.as_str(), &it.claim_uid) {
        ("", Some(uid)) => format!("the instance of the claim UID {uid:?}"),
        ("", None) => "an instance without IDs".into(),
        (id, _) => format!("instance {id:?}"),
    };
    problems.chain(it.problem.clone()).map(|problem| format!("{}: {problem}", name())).collect()
}

/// Checks that a claim can record `made` as its instance.
pub(super) fn created_for(request: &CreateRequest, made: &Instance) -> Result<(), String> {
    let ids = [
        ("clusterID", &made.cluster_id, &request.template.cluster_id),
        ("claimUID", &made.claim_uid, &request.claim.meta.uid),
    ];
    for (field, found, wanted) in ids {
        if found.as_ref().is_some_and(|found| found != wanted) {
            return Err(validate::differs(field, found.as_deref(), wanted));
        }
    }
    made.problem.clone().map_or(Ok(()), Err)
}

/// Rejects each type and each offering that is not valid, and a type that has lost all offerings.
pub fn catalogue(all: &Catalogue) -> Catalogue {
    let (mut types, mut rejected, mut names) = (Vec::new(), Vec::new(), HashSet::new());
    for it in all.types() {
        let mut problems = Vec::new();
        if !names.insert(&it.name) {
            problems.push("an earlier instance type has the same name".into());
        } else if passes(validate::apart_from_offerings(it), &mut problems) {
            let mut offerings = Vec::new();
            for outcome in validate::offerings(it) {
                passes(outcome.map(|offering| offerings.push(offering.clone())), &mut problems);
            }
            if !offerings.is_empty() || problems.is_empty() {
                let mut kept = it.clone();
                kept.offerings = offerings;
                types.push(kept);
            }
        }
        rejected.extend(problems.into_iter().map(|problem| (it.name.clone(), problem)));
    }
    all.with_types(types).with_rejected(rejected)
}

/// A reason that a condition cannot hold becomes `ProviderDrifted`.
pub(super) fn drift_reason(reason: String) -> Option<String> {
    let is_word = reason.starts_with(|c: char| c.is_ascii_alphabetic())
        && reason.chars().all(|c| c.is_ascii_alphanumeric());
    match reason.len() {
        0 => None,
        1..=MAX_REASON_BYTES if is_word => Some(reason),
        _ => Some("ProviderDrifted".into()),
    }
}
