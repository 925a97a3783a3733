//! The fields of a Node that the controllers read.

use jiff::Timestamp;
use lifecycle_core::{ConditionStatus, Meta, Resources, Taint};
use serde::Deserialize;

use crate::{ApiVersion, Key, keys};

/// A Node without its images, addresses and heartbeats.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(from = "Stored")]
#[non_exhaustive]
pub struct Node {
    /// Its metadata.
    pub meta: Meta,
    /// The provider ID of its instance; may be empty.
    pub provider_id: String,
    /// Its taints.
    pub taints: Vec<Taint>,
    /// Whether it is cordoned.
    pub unschedulable: bool,
    /// Its capacity.
    pub capacity: Resources,
    /// Its allocatable resources.
    pub allocatable: Resources,
    /// Its conditions.
    pub conditions: Vec<NodeCondition>,
}

/// One of a Node's conditions.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeCondition {
    /// What was observed.
    #[serde(rename = "type")]
    pub kind: Box<str>,
    /// Whether it holds.
    pub status: ConditionStatus,
    /// When the status last changed.
    #[serde(rename = "lastTransitionTime")]
    pub since: Option<Timestamp>,
}

impl Node {
    /// The condition of this type.
    pub fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.conditions.iter().find(|condition| &*condition.kind == kind)
    }

    /// Whether its Ready condition is True.
    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == ConditionStatus::True)
    }

    /// Whether the Node is Ready or could not be decoded. Check this before deleting anything,
    /// because an undecodable Node may be healthy.
    pub fn may_be_ready(&self) -> bool {
        self.is_ready() || self.meta.unreadable.is_some()
    }

    /// Whether it has a taint with this key.
    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// Whether it is deleting or tainted for disruption.
    pub fn is_leaving(&self) -> bool {
        self.meta.is_deleting() || self.has_taint(keys::DISRUPTED)
    }

    /// The claim that owns it, with that claim's UID.
    pub fn owning_claim(&self) -> Option<(Key, &str)> {
        ApiVersion::ALL.iter().find_map(|version| {
            let owner = self.meta.owner(version.group_version(), version.claim_kind())?;
            Some((Key::new(*version, &owner.name), owner.uid.as_str()))
        })
    }

    /// The API version of its claim, by its owner or else by its pool's label.
    pub fn claim_version(&self) -> Option<ApiVersion> {
        let key = self.owning_claim().map(|(key, _)| key);
        key.or_else(|| Key::of_pool(&self.meta.labels)).map(|key| key.version)
    }

    /// The claim UID that its instance carries, if the Node has been registered.
    pub fn instance_uid(&self) -> Option<&str> {
        let recorded =
            self.meta.annotations.get(keys::LAUNCHED_FOR).and_then(|r| r.split_once('/'));
        recorded.map(|(_, uid)| uid).or_else(|| Some(self.owning_claim()?.1))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Meta,
    spec: StoredSpec,
    status: StoredStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredSpec {
    #[serde(rename = "providerID")]
    provider_id: String,
    taints: Vec<Taint>,
    unschedulable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredStatus {
    capacity: Resources,
    allocatable: Resources,
    conditions: Vec<NodeCondition>,
}

impl From<Stored> for Node {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        Self {
            meta: metadata,
            provider_id: spec.provider_id,
            taints: spec.taints,
            unschedulable: spec.unschedulable,
            capacity: status.capacity,
            allocatable: status.allocatable,
            conditions: status.conditions,
        }
    }
}
