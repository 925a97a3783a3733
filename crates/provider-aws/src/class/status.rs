//! The status of an EC2NodeClass, and how the reconciler's findings change it.

use jiff::Timestamp;
use lifecycle_api::NodeClass;
use lifecycle_core::{
    Condition, ConditionStatus, ConditionStyle, Conditions, Labels, Patch, RequirementSpec, Stamp,
    text::{first_few, one_line},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Problem;

pub(super) const IMAGES: &str = "AMIsReady";
pub(super) const SUBNETS: &str = "SubnetsReady";
pub(super) const GROUPS: &str = "SecurityGroupsReady";
pub(super) const PROFILE: &str = "InstanceProfileReady";
pub(super) const VALID: &str = "ValidationSucceeded";
pub(super) const PLACEMENT: &str = "PlacementGroupReady";
pub(super) const RESERVATIONS: &str = "CapacityReservationsReady";
const READY_INPUTS: [&str; 7] = [IMAGES, SUBNETS, GROUPS, PROFILE, VALID, PLACEMENT, RESERVATIONS];
/// Does not count towards Ready, and is there only while it is False.
const USER_DATA_KEPT: &str = "UserDataKept";
const READY: &str = "Ready";

/// What the selectors of a class have found.
#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// The selected subnets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) subnets: Vec<Subnet>,
    /// The selected security groups.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) security_groups: Vec<SecurityGroup>,
    /// The selected images. An instance type gets the first whose requirements it meets.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) amis: Vec<Image>,
    /// The selected capacity reservations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) capacity_reservations: Vec<Reservation>,
    /// The instance profile of new instances.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) instance_profile: Option<String>,
    /// Whether the class can be used, and why not.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub(crate) conditions: Conditions,
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
pub(crate) struct Subnet {
    /// Its ID.
    pub(crate) id: String,
    /// Its zone's name.
    pub(crate) zone: String,
    /// Its zone's ID, which is the same in all accounts.
    #[serde(rename = "zoneID", skip_serializing_if = "Option::is_none")]
    pub(crate) zone_id: Option<String>,
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
pub(crate) struct SecurityGroup {
    /// Its ID.
    #[serde(alias = "groupId")]
    pub(crate) id: String,
    /// Its name.
    #[serde(alias = "groupName", skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
pub(crate) struct Image {
    /// Its ID.
    pub(crate) id: String,
    /// Its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) name: Option<String>,
    /// Whether its owner has deprecated it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) deprecated: bool,
    /// The labels of the instance types that it suits.
    pub(crate) requirements: Vec<RequirementSpec>,
}

/// The image of an instance type that has these labels.
pub(crate) fn image_for<'a>(images: &'a [Image], labels: &Labels) -> Option<&'a Image> {
    images.iter().find(|image| image.requirements.iter().all(|it| it.matches(labels.get(&it.key))))
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Reservation {
    /// Its ID.
    pub(crate) id: String,
    /// The account that owns it.
    #[serde(rename = "ownerID")]
    pub(crate) owner_id: String,
    /// Its instance type.
    pub(crate) instance_type: String,
    /// Its zone.
    pub(crate) availability_zone: String,
    /// open or targeted.
    pub(crate) instance_match_criteria: String,
    /// default or capacity-block.
    #[serde(default)]
    pub(crate) reservation_type: String,
    /// Whether its owner can take it back.
    #[serde(default)]
    pub(crate) interruptible: bool,
    /// active, or expiring for a capacity block that EC2 is about to empty.
    #[serde(default)]
    pub(crate) state: String,
    /// When it ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub(crate) end_time: Option<Timestamp>,
}

impl Reservation {
    pub(crate) fn is_block(&self) -> bool {
        self.reservation_type == "capacity-block"
    }
}

/// Whether the class was found Ready with the spec that it has now.
pub(super) fn is_current(class: &NodeClass) -> bool {
    let ready = class.status.conditions.get(READY).filter(|it| it.is_true());
    ready.is_some_and(|it| it.observed_generation == Some(class.meta.generation))
}

impl Status {
    /// Lists that cannot be read count as absent, and so are written anew.
    pub(super) fn of(class: &NodeClass) -> Self {
        let lists = Self::deserialize(&class.status.fields).unwrap_or_default();
        Self { conditions: class.status.conditions.clone(), ..lists }
    }

    pub(super) fn patch_to(&self, new: &Self) -> Patch {
        let (held, reserved) = (&self.capacity_reservations, &new.capacity_reservations);
        Patch::new()
            .list(&["status", "subnets"], &self.subnets, &new.subnets)
            .list(&["status", "securityGroups"], &self.security_groups, &new.security_groups)
            .list(&["status", "amis"], &self.amis, &new.amis)
            .list(&["status", "capacityReservations"], held, reserved)
            .field(&["status", "instanceProfile"], &self.instance_profile, &new.instance_profile)
            .list(&["status", "conditions"], self.conditions.as_slice(), new.conditions.as_slice())
    }
}

/// The conditions of `class` after these `outcomes`. `dropped` names settings of its user data.
pub(super) fn conditions(
    class: &NodeClass,
    outcomes: &[(&str, Result<(), Problem>)],
    dropped: &[String],
    now: Timestamp,
) -> Conditions {
    let (held, generation) = (&class.status.conditions, class.meta.generation);
    let stamp = Stamp::new(ConditionStyle::Standard, &READY_INPUTS, &class.meta, now);
    let mut all = held.clone();
    all.restamp(generation);
    for (kind, outcome) in outcomes {
        let with = |status, reason: &str, problem: &Problem| {
            Condition::new(*kind, status).because(reason, one_line(&problem.to_string(), 1000))
        };
        let still_holds =
            |it: &Condition| it.is_true() && it.observed_generation == Some(generation);
        let condition = match outcome {
            Ok(()) => Condition::new(*kind, ConditionStatus::True),
            Err(it @ Problem::Unusable { reason, .. }) => with(ConditionStatus::False, reason, it),
            // An outage of AWS does not undo what was found for this spec.
            Err(_) if held.get(kind).is_some_and(still_holds) => continue,
            Err(it) => with(ConditionStatus::Unknown, "ResolutionFailed", it),
        };
        all.set(condition, &stamp);
    }
    if dropped.is_empty() {
        all.remove(USER_DATA_KEPT);
    } else {
        let message = format!("these settings are left out: {}", first_few(dropped, 10));
        let condition = Condition::new(USER_DATA_KEPT, ConditionStatus::False);
        all.set(condition.because("UnknownSettings", one_line(&message, 1000)), &stamp);
    }
    with_causes(&all)
}

/// Makes Ready's message say what is wrong, and not only which conditions are.
fn with_causes(all: &Conditions) -> Conditions {
    let open = READY_INPUTS.iter().filter_map(|kind| all.get(kind)).filter(|it| !it.is_true());
    let open = open.filter(|it| it.reason.as_deref() != Some("AwaitingReconciliation"));
    let causes: Vec<_> = open.filter_map(|it| it.message.as_deref()).collect();
    let mut all = all.as_slice().to_vec();
    if let Some(ready) = all.iter_mut().find(|it| it.kind == READY) {
        ready.message = Some(causes.join("; "));
    }
    all.into()
}
