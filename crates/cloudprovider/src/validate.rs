//! What the API server and the controllers need of a provider's answers.

use std::collections::HashSet;

use lifecycle_core::{Labels, Resources, Taint, names};

use crate::{InstanceType, Offering, ProviderInfo};

const WORD: &str =
    "use up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

pub(crate) fn info(info: &ProviderInfo) -> Result<(), String> {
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

pub(crate) fn instance_type(it: &InstanceType) -> Result<(), String> {
    if it.name.is_empty() || !names::is_label_value(&it.name) {
        return Err(format!("name cannot be a label's value; {WORD}"));
    }
    if it.capacity.is_empty() {
        return Err("capacity is empty; state at least cpu, memory and pods".into());
    }
    amounts("capacity", &it.capacity)?;
    amounts("capacity less overhead", &it.allocatable())?;
    labels(&it.labels)?;
    taints(&it.taints)?;
    let mut seen = HashSet::new();
    for (at, each) in it.offerings.iter().enumerate() {
        offering(each).map_err(|problem| format!("offerings[{at}]: {problem}"))?;
        if !seen.insert((&each.zone, &each.capacity_type)) {
            return Err(format!("offerings[{at}] repeats an earlier zone and capacity type"));
        }
    }
    Ok(())
}

fn offering(offering: &Offering) -> Result<(), String> {
    let Offering { zone, capacity_type, price, .. } = offering;
    if !names::is_label_value(zone) {
        return Err(format!("zone is {zone:?}; {WORD}"));
    }
    if !["on-demand", "spot", "reserved"].contains(&capacity_type.as_str()) {
        return Err(format!("capacityType is {capacity_type:?}; use on-demand, spot or reserved"));
    }
    if !price.is_finite() || *price < 0.0 {
        return Err(format!("price is {price}; use zero or more"));
    }
    labels(&offering.labels)
}

pub(crate) fn amounts(field: &str, amounts: &Resources) -> Result<(), String> {
    match amounts.entries().find(|(_, amount)| **amount < Default::default()) {
        Some((name, amount)) => Err(format!("{field} has {amount} of {name:?}; use zero or more")),
        None => Ok(()),
    }
}

pub(crate) fn labels(labels: &Labels) -> Result<(), String> {
    labels.iter().try_for_each(|(key, value)| pair("labels", key, value))
}

pub(crate) fn taints(taints: &[Taint]) -> Result<(), String> {
    taints.iter().try_for_each(|taint| pair("taints", &taint.key, &taint.value))
}

fn pair(field: &str, key: &str, value: &str) -> Result<(), String> {
    if !names::is_label_key(key) {
        return Err(format!("{field} has the key {key:?}; after an optional domain/, {WORD}"));
    }
    if !names::is_label_value(value) {
        return Err(format!("{field} has {value:?} under {key:?}; {WORD}"));
    }
    Ok(())
}
