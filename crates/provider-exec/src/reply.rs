//! Reads the script's replies. Whether the values are valid is for [`cloudprovider::checked`] to say.

use cloudprovider::{
    Catalogue, ClassKind, Instance, InstanceRef, InstanceState, InstanceType, Offering,
    ProviderInfo, RepairPolicy, validate,
};
use lifecycle_api::parse_duration;
use lifecycle_core::{ConditionStatus, Labels, Quantity, names};
use serde::{Deserialize, de::DeserializeOwned};

use crate::{
    ExecNodeClass,
    json::{self, Entries, Object},
};

/// How many problems are kept for one instance or instance type, to bound memory.
const MAX_PROBLEMS: usize = 8;

// Optional fields are `Option`s, because jq writes null for a missing value.

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an object with name and providerIDPrefix")]
pub(crate) struct Info {
    name: String,
    #[serde(rename = "providerIDPrefix")]
    prefix: String,
    idempotent: Option<bool>,
    interruptions: Option<bool>,
    repair_policies: Option<Vec<Repair>>,
    delete_stops_machine: Option<bool>,
    zone_keys: Option<Vec<String>>,
    max_types_per_create: Option<usize>,
    visibility_delay: Option<String>,
    reservation_labels: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a repair policy")]
struct Repair {
    condition_type: String,
    condition_status: ConditionStatus,
    toleration_duration: String,
}

/// Also returns the zone keys, which go into each catalogue.
pub(crate) fn info(reply: Info) -> Result<(ProviderInfo, Vec<String>), String> {
    let kind = ClassKind::of::<ExecNodeClass>();
    let mut info = ProviderInfo::new(&reply.name, &reply.prefix, kind).with_class_objects();
    info.idempotent = reply.idempotent.unwrap_or(false);
    info.reports_interruptions = reply.interruptions.unwrap_or(false);
    info.delete_stops_machine = reply.delete_stops_machine.unwrap_or(true);
    info.max_types_per_create = reply.max_types_per_create.unwrap_or(0);
    info.reservation_labels = reply.reservation_labels;
    if let Some(delay) = reply.visibility_delay {
        info.visibility_delay =
            parse_duration(&delay).map_err(|error| format!("visibilityDelay: {error}"))?;
    }
    for (at, repair) in reply.repair_policies.into_iter().flatten().enumerate() {
        let toleration = parse_duration(&repair.toleration_duration)
            .map_err(|error| format!("repairPolicies[{at}].tolerationDuration: {error}"))?;
        let policy = RepairPolicy::new(&repair.condition_type, repair.condition_status, toleration);
        info.repair_policies.push(policy);
    }
    let zone_keys = reply.zone_keys.unwrap_or_default();
    zone_keys.iter().try_for_each(|key| validate::pair("zoneKeys", key, ""))?;
    validate::info(&info).map(|()| (info, zone_keys))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an offering")]
struct OfferingReply {
    zone: String,
    capacity_type: String,
    price: f64,
    available: Option<bool>,
    remaining: Option<u32>,
    #[serde(rename = "reservationID")]
    reservation_id: Option<String>,
    labels: Option<Labels>,
}

/// A type or an offering that does not parse is rejected, and the rest are kept.
pub(crate) fn catalogue(Entries(entries): Entries) -> Catalogue {
    let (mut types, mut rejected) = (Vec::new(), Vec::new());
    for entry in &entries {
        let (mut name, mut problems) = (String::new(), Vec::new());
        let read = json::parse("the entry", entry).and_then(|object: Object| {
            name = object.required("name")?;
            instance_type(&name, &object, &mut problems)
        });
        match read {
            Ok(it) if it.offerings.is_empty() && !problems.is_empty() => {}
            Ok(it) => types.push(it),
            Err(problem) => problems.push(problem),
        }
        rejected.extend(problems.into_iter().map(|problem| (name.clone(), problem)));
    }
    Catalogue::new(types).with_rejected(rejected)
}

fn instance_type(
    name: &str,
    object: &Object,
    bad_offerings: &mut Vec<String>,
) -> Result<InstanceType, String> {
    let mut it = InstanceType::new(name, object.required("capacity")?, Vec::new());
    it.labels.set(names::OS, "linux");
    it.labels.overlay(&object.optional("labels")?.unwrap_or_default());
    it.taints = object.optional("taints")?.unwrap_or_default();
    it.overhead = object.optional("overhead")?.unwrap_or_default();
    for (at, entry) in object.required::<Entries>("offerings")?.0.iter().enumerate() {
        match json::parse::<OfferingReply>(&format!("offerings[{at}]"), entry) {
            Ok(reply) => {
                let mut offering = Offering::new(reply.zone, reply.capacity_type, reply.price);
                offering.available = reply.available.unwrap_or(true);
                offering.remaining = reply.remaining;
                offering.reservation_id = reply.reservation_id.filter(|it| !it.is_empty());
                offering.labels = reply.labels.unwrap_or_default();
                it.offerings.push(offering);
            }
            Err(problem) if bad_offerings.len() < MAX_PROBLEMS => bad_offerings.push(problem),
            Err(_) => {}
        }
    }
    Ok(it)
}

const IDS: [&str; 3] = ["providerID", "clusterID", "claimUID"];

/// Reads what it can. A required field that it cannot read becomes the instance's problem.
fn instance(object: &Object) -> Instance {
    let (mut problems, mut dropped) = (Vec::new(), Vec::new());
    let stated = |text: Option<String>| text.filter(|text| !text.is_empty());
    let [provider_id, cluster_id, claim_uid] =
        IDS.map(|field| stated(or_default(object.optional(field), &mut problems)));
    let state = state(object).unwrap_or_else(|problem| {
        problems.push(problem);
        InstanceState::Unknown
    });
    if provider_id.is_none() && state != InstanceState::Creating {
        problems.push("providerID is missing, though the state is not creating".into());
    }
    let mut it = Instance::default();
    [it.instance_type, it.zone, it.capacity_type] = ["instanceType", "zone", "capacityType"]
        .map(|field| or_default::<String>(object.required(field), &mut problems));
    (it.provider_id, it.state) = (provider_id.unwrap_or_default(), state);
    (it.cluster_id, it.claim_uid) = (cluster_id, claim_uid);
    it.image_id = stated(or_default(object.optional("imageID"), &mut dropped));
    it.reservation_id = stated(or_default(object.optional("reservationID"), &mut dropped));
    it.sold_out = or_default(object.optional("soldOut"), &mut dropped).unwrap_or_default();
    it.labels = readable::<String>(object, "labels", &mut dropped).into_iter().collect();
    it.capacity = readable::<Quantity>(object, "capacity", &mut dropped).into_iter().collect();
    (it.problem, it.dropped) = (problems.into_iter().next(), dropped);
    it
}

fn state(object: &Object) -> Result<InstanceState, String> {
    match object.optional::<String>("state")?.as_deref() {
        Some("creating") => Ok(InstanceState::Creating),
        Some("running") | None => Ok(InstanceState::Running),
        Some("terminating") => Ok(InstanceState::Terminating),
        Some(other) => Err(format!("state is {other:?}; use creating, running or terminating")),
    }
}

fn or_default<T: Default>(read: Result<T, String>, problems: &mut Vec<String>) -> T {
    read.map_err(|problem| problems.push(problem)).unwrap_or_default()
}

/// The entries of a map that can be read.
fn readable<V: DeserializeOwned>(
    object: &Object,
    field: &str,
    dropped: &mut Vec<String>,
) -> Vec<(String, V)> {
    let Object(entries) = or_default(object.optional(field), dropped).unwrap_or_default();
    let mut read = Vec::new();
    for (key, value) in entries {
        match json::parse(&format!("{field}.{key}"), &value) {
            Ok(value) => read.push((key, value)),
            Err(problem) if dropped.len() < MAX_PROBLEMS => dropped.push(problem),
            Err(_) => {}
        }
    }
    read
}

/// The reply to get or create. Unlike an entry of a listing, it must say whose instance it is.
pub(crate) fn one_instance(
    object: &Object,
    wanted: &InstanceRef,
    info: &ProviderInfo,
) -> Result<Instance, String> {
    IDS.iter().try_for_each(|field| object.optional::<String>(field).map(drop))?;
    let found = instance(object);
    validate::is_asked_for(info, wanted, &found)?;
    match (&found.cluster_id, &found.claim_uid) {
        (None, Some(_)) => Err("clusterID is missing, though there is a claimUID".into()),
        (Some(_), None) => Err("claimUID is missing, though there is a clusterID".into()),
        _ => Ok(found),
    }
}

pub(crate) fn listing(Entries(entries): Entries) -> Vec<Instance> {
    let unreadable = |problem| {
        let mut it = Instance::default();
        (it.state, it.problem) = (InstanceState::Unknown, Some(problem));
        it
    };
    let objects = entries.iter().map(|entry| json::parse::<Object>("the entry", entry));
    objects.map(|object| object.map_or_else(unreadable, |object| instance(&object))).collect()
}
