//! What the API server and the controllers need of a provider's answers.

use std::collections::HashSet;

use lifecycle_core::{Labels, Quantity, Resources, Taint, names};

use crate::{Error, Instance, InstanceRef, InstanceType, Offering, ProviderInfo};

/// Half of what the API server allows an object, which leaves room for the annotations of others.
pub(crate) const MAX_ANNOTATION_BYTES: usize = 128 << 10;
const WORD: &str =
    "use up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

/// Checks a provider's name and prefix.
pub fn info(info: &ProviderInfo) -> Result<(), String> {
    if !names::is_object_name(&info.name) || !names::is_label_value(&info.name) {
        return Err(format!("name is {:?}; use up to 63 of a-z, 0-9 and '-'", info.name));
    }
    if info.provider_id_prefix.is_empty() {
        return Err("providerIDPrefix is empty; give one such as \"mycloud://\"".into());
    }
    Ok(())
}

pub(crate) fn instance_types(types: &[InstanceType]) -> Result<(), String> {
    let mut seen = HashSet::new();
    for it in types {
        if !seen.insert(&it.name) {
            return Err(format!("the name {:?} is given to two instance types", it.name));
        }
        instance_type(it).map_err(|problem| format!("instance type {:?}: {problem}", it.name))?;
    }
    Ok(())
}

/// Checks an instance type and all its offerings.
pub fn instance_type(it: &InstanceType) -> Result<(), String> {
    apart_from_offerings(it)?;
    offerings(it).try_for_each(|outcome| outcome.map(drop))
}

pub(crate) fn apart_from_offerings(it: &InstanceType) -> Result<(), String> {
    if it.name.is_empty() || !names::is_label_value(&it.name) {
        return Err(format!("name cannot be a label's value; {WORD}"));
    }
    if it.capacity.is_empty() {
        return Err("capacity is empty; state at least cpu, memory and pods".into());
    }
    amounts("capacity", &it.capacity)?;
    amounts("capacity less overhead", &it.allocatable())?;
    labels(&it.labels)?;
    taints(&it.taints)
}

/// Each offering of `it`, or what is wrong with it.
pub(crate) fn offerings(it: &InstanceType) -> impl Iterator<Item = Result<&Offering, String>> {
    let mut seen = HashSet::new();
    it.offerings.iter().enumerate().map(move |(at, each)| {
        offering(each).map_err(|problem| format!("offerings[{at}]: {problem}"))?;
        if !seen.insert((&each.zone, &each.capacity_type, &each.reservation_id, &each.labels)) {
            return Err(format!("offerings[{at}] repeats an earlier zone and capacity type"));
        }
        Ok(each)
    })
}

fn offering(offering: &Offering) -> Result<(), String> {
    let Offering { zone, capacity_type, price, .. } = offering;
    label_value("zone", zone)?;
    if !["on-demand", "spot", "reserved"].contains(&capacity_type.as_str()) {
        return Err(format!("capacityType is {capacity_type:?}; use on-demand, spot or reserved"));
    }
    if !price.is_finite() || *price < 0.0 {
        return Err(format!("price is {price}; use zero or more"));
    }
    offering.reservation_id.iter().try_for_each(|id| label_value("reservationID", id))?;
    labels(&offering.labels)
}

/// An instance's provider ID may be empty while it is creating.
pub(crate) fn provider_id(info: &ProviderInfo, id: &str) -> Result<(), String> {
    if id.is_empty() || info.owns(id) {
        return Ok(());
    }
    Err(format!("providerID is {id:?}; it must start with {:?}", info.provider_id_prefix))
}

pub(crate) fn differs(field: &str, found: Option<&str>, wanted: &str) -> String {
    match found {
        Some(found) => format!("{field} is {found:?}, but {wanted:?} was asked for"),
        None => format!("{field} is missing; it must be {wanted:?}"),
    }
}

/// Checks that a reply to get is the instance that was asked for, whoever owns it. A different
/// instance is an error, because it does not prove that the wanted one is gone.
pub fn is_asked_for(
    info: &ProviderInfo,
    wanted: &InstanceRef,
    found: &Instance,
) -> Result<(), String> {
    match (&wanted.provider_id, &wanted.claim_uid) {
        (Some(id), _) if *id != found.provider_id => Err(differs(
            "providerID",
            Some(found.provider_id.as_str()).filter(|it| !it.is_empty()),
            id,
        )),
        (None, Some(uid)) if found.claim_uid.as_ref() != Some(uid) => {
            Err(differs("claimUID", found.claim_uid.as_deref(), uid))
        }
        _ => provider_id(info, &found.provider_id),
    }
}

/// `found`, unless the cloud has given the wanted provider ID to another claim's machine.
pub fn owned(wanted: &InstanceRef, found: Instance) -> Result<Instance, Error> {
    wanted.check_cluster(&found)?;
    if wanted.matches(&found) { Ok(found) } else { Err(Error::NotFound) }
}

pub(crate) fn amounts(field: &str, amounts: &Resources) -> Result<(), String> {
    amounts.entries().try_for_each(|(name, each)| amount(field, name, each))
}

pub(crate) fn amount(field: &str, name: &str, amount: &Quantity) -> Result<(), String> {
    if *amount < Quantity::ZERO {
        return Err(format!("{field} has {amount} of {name:?}; use zero or more"));
    }
    Ok(())
}

pub(crate) fn label_value(field: &str, value: &str) -> Result<(), String> {
    if names::is_label_value(value) { Ok(()) } else { Err(format!("{field} is {value:?}; {WORD}")) }
}

/// Checks one annotation, and takes its size from the bytes that are `left` for all.
pub(crate) fn annotation(key: &str, value: &str, left: &mut usize) -> Result<(), String> {
    // The API server ignores case in an annotation's key, unlike in a label's.
    pair("annotations", &key.to_ascii_lowercase(), "")?;
    *left = left.checked_sub(key.len() + value.len()).ok_or_else(|| {
        format!("annotations exceed {} KiB with {key:?}; shorten them", MAX_ANNOTATION_BYTES >> 10)
    })?;
    Ok(())
}

pub(crate) fn labels(labels: &Labels) -> Result<(), String> {
    labels.iter().try_for_each(|(key, value)| pair("labels", key, value))
}

pub(crate) fn taints(taints: &[Taint]) -> Result<(), String> {
    taints.iter().try_for_each(|taint| pair("taints", &taint.key, &taint.value))
}

/// Checks a label's key and value. The problem names `field`.
pub fn pair(field: &str, key: &str, value: &str) -> Result<(), String> {
    if !names::is_label_key(key) {
        return Err(format!("{field} has the key {key:?}; after an optional domain/, {WORD}"));
    }
    if !names::is_label_value(value) {
        return Err(format!("{field} has {value:?} under {key:?}; {WORD}"));
    }
    Ok(())
}
