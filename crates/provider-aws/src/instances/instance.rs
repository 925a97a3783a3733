//! An instance as EC2 describes it, and its provider ID.

use cloudprovider::{Instance, InstanceState};
use serde::Deserialize;

use crate::{
    client::{Items, Tags},
    launch_template::Override,
    tags,
};

pub(crate) const PROVIDER_ID_PREFIX: &str = "aws://";
const RESERVED_ONLY: &str = "capacity-reservations-only";

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Ec2Instance {
    pub(crate) instance_id: String,
    instance_state: State,
    instance_type: String,
    placement: Placement,
    #[serde(default)]
    pub(crate) image_id: String,
    #[serde(default)]
    pub(crate) subnet_id: String,
    #[serde(default)]
    group_set: Items<Group>,
    #[serde(default)]
    pub(crate) tag_set: Tags,
    #[serde(default)]
    instance_lifecycle: String,
    #[serde(default)]
    capacity_reservation_id: String,
    #[serde(default)]
    capacity_reservation_specification: ReservationSpecification,
}

#[derive(Debug, Deserialize)]
struct State {
    name: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Placement {
    #[serde(default)]
    availability_zone: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    group_id: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ReservationSpecification {
    capacity_reservation_preference: String,
}

pub(crate) fn provider_id(zone: &str, instance_id: &str) -> String {
    format!("{PROVIDER_ID_PREFIX}/{zone}/{instance_id}")
}

/// The zone and the instance ID. A Fargate Node's provider ID has the same prefix, and neither.
pub(super) fn split_provider_id(id: &str) -> Option<(&str, &str)> {
    let (zone, id) = id.strip_prefix(PROVIDER_ID_PREFIX)?.strip_prefix('/')?.split_once('/')?;
    is_instance_id(id).then_some((zone, id))
}

/// One malformed ID would fail the whole batch that it is in.
pub(crate) fn is_instance_id(id: &str) -> bool {
    let is_hex = |it: &str| it.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
    id.strip_prefix("i-").is_some_and(|it| matches!(it.len(), 8 | 17) && is_hex(it))
}

impl Ec2Instance {
    /// A new instance, as far as its request shows. Its security groups are not known.
    pub(crate) fn launched(id: &str, from: &Override, image_id: &str, tag_set: Tags) -> Self {
        let Override { offering, subnet_id } = from;
        Self {
            instance_id: id.into(),
            instance_state: State { name: "pending".into() },
            instance_type: offering.instance_type.clone(),
            placement: Placement { availability_zone: offering.zone.clone() },
            image_id: image_id.into(),
            subnet_id: subnet_id.clone(),
            group_set: Items::default(),
            tag_set,
            instance_lifecycle: offering.capacity_type.clone(),
            capacity_reservation_id: offering.reservation_id.clone().unwrap_or_default(),
            capacity_reservation_specification: ReservationSpecification {
                capacity_reservation_preference: RESERVED_ONLY.into(),
            },
        }
    }

    pub(crate) fn zone(&self) -> &str {
        &self.placement.availability_zone
    }

    pub(crate) fn provider_id(&self) -> String {
        provider_id(self.zone(), &self.instance_id)
    }

    pub(crate) fn is_gone(&self) -> bool {
        self.instance_state.name == "terminated"
    }

    pub(crate) fn state(&self) -> InstanceState {
        match self.instance_state.name.as_str() {
            "pending" | "running" => InstanceState::Running,
            "shutting-down" | "terminated" => InstanceState::Terminating,
            _ => InstanceState::Unknown,
        }
    }

    pub(crate) fn security_groups(&self) -> impl Iterator<Item = &str> {
        self.group_set.iter().map(|it| it.group_id.as_str())
    }

    /// The reservation that it was launched for. An on-demand instance may also happen to run in an
    /// open one.
    pub(crate) fn reservation(&self) -> Option<&str> {
        let preference = &self.capacity_reservation_specification.capacity_reservation_preference;
        let id = self.capacity_reservation_id.as_str();
        (preference == RESERVED_ONLY && !id.is_empty()).then_some(id)
    }

    pub(crate) fn to_instance(&self) -> Instance {
        let mut it = Instance::default();
        it.provider_id = self.provider_id();
        it.cluster_id = self.tag_set.get(tags::CLUSTER_ID).map(Into::into);
        it.claim_uid = self.tag_set.get(tags::CLAIM_UID).map(Into::into);
        it.state = self.state();
        it.instance_type.clone_from(&self.instance_type);
        it.zone = self.zone().into();
        it.capacity_type = match self.reservation() {
            _ if self.instance_lifecycle == "spot" => "spot".into(),
            Some(_) => "reserved".into(),
            None => "on-demand".into(),
        };
        it.reservation_id = self.reservation().map(Into::into);
        it.image_id = Some(self.image_id.clone()).filter(|it| !it.is_empty());
        it
    }
}

#[test]
fn only_an_instance_of_ec2_has_an_instance_id() {
    for (id, expected) in [
        ("aws:///us-west-2a/i-0123456789abcdef0", Some(("us-west-2a", "i-0123456789abcdef0"))),
        ("aws:///us-west-2a/i-01234567", Some(("us-west-2a", "i-01234567"))),
        ("aws:///us-west-2a/0a1b/fargate-ip-10-0-0-1.us-west-2.compute.internal", None),
        ("aws:///us-west-2a/i-*", None),
        ("aws://i-0123456789abcdef0", None),
    ] {
        assert_eq!(split_provider_id(id), expected, "{id}");
    }
}
