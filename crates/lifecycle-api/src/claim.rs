//! A NodeClaim or a Machine.

use std::sync::Arc;

use jiff::Timestamp;
use lifecycle_core::{
    Condition, ConditionStatus, Meta, OwnerRef, RequirementSpec, Resources, Stamp, Taint, names,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    ApiVersion, ClaimStatus, ClassRef, DurationText, Key, OfferingId, Stage, keys, v1,
    v1alpha5::{self, FreeForm},
};

/// A request for one node, in either API version.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Stored")]
#[non_exhaustive]
pub struct Claim {
    /// The version that it is stored in.
    pub version: ApiVersion,
    /// Its metadata.
    pub meta: Meta,
    /// Its spec.
    pub spec: Arc<ClaimSpec>,
    /// Its status.
    pub status: ClaimStatus,
}

/// The node that a claim asks for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ClaimSpec {
    /// The provider's settings. A Machine may have none.
    pub class: Option<ClassRef>,
    /// What the node's labels must satisfy.
    pub requirements: Vec<RequirementSpec>,
    /// What must fit on the node.
    pub requests: Resources,
    /// Taints that the node keeps.
    pub taints: Vec<Taint>,
    /// Taints that the node starts with, and that something on it removes.
    pub startup_taints: Vec<Taint>,
    /// A Machine's kubelet settings.
    pub kubelet: Option<FreeForm>,
    /// How long a NodeClaim's drain may take.
    pub termination_grace_period: Option<DurationText>,
    /// How long a NodeClaim may live.
    pub expire_after: Option<DurationText>,
}

impl Claim {
    /// A claim that has not been stored yet.
    pub fn new(version: ApiVersion, meta: Meta, spec: ClaimSpec) -> Self {
        Self { version, meta, spec: Arc::new(spec), status: ClaimStatus::default() }
    }

    /// Its version and name.
    pub fn key(&self) -> Key {
        Key::new(self.version, &self.meta.name)
    }

    /// The name of its pool.
    pub fn pool_name(&self) -> Option<&str> {
        self.meta.labels.get(self.version.pool_label())
    }

    /// The key of its pool.
    pub fn pool_key(&self) -> Option<Key> {
        self.pool_name().map(|name| Key::new(self.version, name))
    }

    /// A reference that makes it a Node's owner.
    pub fn as_owner(&self) -> OwnerRef {
        OwnerRef::blocking(self.version.group_version(), self.version.claim_kind(), &self.meta)
    }

    /// Whether the condition for `stage` is True.
    pub fn has_reached(&self, stage: Stage) -> bool {
        self.status.conditions.is_true(self.version.stage_condition(stage))
    }

    /// When it reached `stage`.
    pub fn reached_at(&self, stage: Stage) -> Option<Timestamp> {
        self.status.conditions.true_since(self.version.stage_condition(stage))
    }

    /// The condition for `stage`.
    pub fn stage(&self, stage: Stage) -> Option<&Condition> {
        self.status.conditions.get(self.version.stage_condition(stage))
    }

    /// Records that it has reached `stage`.
    pub fn mark_reached(&mut self, stage: Stage, now: Timestamp) {
        let kind = self.version.stage_condition(stage);
        self.set_condition(Condition::new(kind, ConditionStatus::True), now);
    }

    /// Records why it has not reached `stage` yet.
    pub fn mark_waiting(&mut self, stage: Stage, reason: &str, message: &str, now: Timestamp) {
        let kind = self.version.stage_condition(stage);
        let condition = Condition::new(kind, self.version.pending_status());
        self.set_condition(condition.because(reason, message), now);
    }

    /// Writes a condition in the shape of its version, and keeps Ready up to date.
    pub fn set_condition(&mut self, condition: Condition, now: Timestamp) {
        if self.meta.is_deleting() {
            self.status.conditions.restamp(self.meta.generation);
        }
        let (style, inputs) = (self.version.condition_style(), self.version.stage_conditions());
        self.status.conditions.set(condition, &Stamp::new(style, inputs, &self.meta, now));
    }

    /// The provider ID of the existing instance that this Machine adopts.
    pub fn link(&self) -> Option<&str> {
        let link = self.meta.annotations.get(keys::LINKED);
        link.filter(|id| !id.is_empty() && self.version == ApiVersion::V1Alpha5)
    }

    /// The UID in `joiner/launched-for`; `None` if that annotation names another claim.
    fn recorded_uid(&self) -> Option<&str> {
        let (name, uid) = self.meta.annotations.get(keys::LAUNCHED_FOR)?.split_once('/')?;
        (name == self.meta.name).then_some(uid)
    }

    /// The claim UID that its instance carries: its own, unless it was restored from a backup.
    pub fn instance_uid(&self) -> &str {
        self.recorded_uid().unwrap_or(&self.meta.uid)
    }

    /// The provider ID of its instance: from its status, `joiner/provider-id` or its link.
    pub fn provider_id(&self) -> Option<&str> {
        let recorded = || self.recorded_uid().and(self.meta.annotations.get(keys::PROVIDER_ID));
        let is_set = |id: &&str| !id.is_empty();
        let stored = Some(self.status.provider_id.as_str()).filter(is_set);
        stored.or_else(|| recorded().filter(is_set)).or_else(|| self.link())
    }

    /// Copies the provider ID to annotations, because a backup drops the status and the UID.
    pub fn record_instance(&mut self, provider_id: &str) {
        let launched_for = format!("{}/{}", self.meta.name, self.instance_uid());
        self.meta.annotations.set(keys::LAUNCHED_FOR, launched_for);
        self.meta.annotations.set(keys::PROVIDER_ID, provider_id);
        self.meta.annotations.remove(keys::LAUNCH_ATTEMPT);
        self.status.provider_id = provider_id.into();
    }

    /// The time in the annotation `key`, if it holds one.
    pub fn annotated_time(&self, key: &str) -> Option<Timestamp> {
        self.meta.annotations.get(key)?.parse().ok()
    }

    /// The offering that its instance was launched from. A cloud may label the Node differently.
    pub fn offering(&self) -> Option<OfferingId> {
        let label = |key| self.meta.labels.get(key).filter(|_| self.has_reached(Stage::Launched));
        let zone = label(names::ZONE).unwrap_or_default();
        let id = OfferingId::new(label(names::INSTANCE_TYPE)?, zone, label(keys::CAPACITY_TYPE)?);
        Some(id.in_reservation(self.meta.annotations.get(keys::RESERVATION_ID)))
    }

    /// The offerings that had no capacity for it.
    pub fn unavailable_offerings(&self) -> Vec<OfferingId> {
        let recorded = self.meta.annotations.get(keys::UNAVAILABLE);
        recorded.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// The object to create, in its version's form.
    pub fn to_manifest(&self) -> Value {
        let spec = &*self.spec;
        let resources = v1::ResourceRequests { requests: spec.requests.clone() };
        let class = spec.class.clone();
        let unless_empty = |taints: &Vec<Taint>| Some(taints.clone()).filter(|t| !t.is_empty());
        let stored_spec = match self.version {
            ApiVersion::V1 => json!(v1::NodeClaimSpec {
                node: v1::NodeSpec {
                    node_class_ref: class.map_or_else(Default::default, |class| {
                        let ClassRef { kind, name, .. } = class;
                        v1::NodeClassReference { group: kind.group, kind: kind.kind, name }
                    }),
                    requirements: spec.requirements.clone(),
                    taints: unless_empty(&spec.taints),
                    startup_taints: unless_empty(&spec.startup_taints),
                    termination_grace_period: spec.termination_grace_period.clone(),
                    expire_after: spec.expire_after.clone(),
                },
                resources,
            }),
            ApiVersion::V1Alpha5 => json!(v1alpha5::MachineSpec {
                node: v1alpha5::NodeSpec {
                    requirements: spec.requirements.clone(),
                    taints: spec.taints.clone(),
                    startup_taints: spec.startup_taints.clone(),
                },
                resources,
                kubelet: spec.kubelet.clone(),
                machine_template_ref: class.map(|ClassRef { kind, version, name }| {
                    let api_version = format!("{}/{version}", kind.group).trim_matches('/').into();
                    v1alpha5::TemplateReference { api_version, kind: kind.kind, name }
                }),
            }),
        };
        json!({
            "apiVersion": self.version.group_version(),
            "kind": self.version.claim_kind(),
            "metadata": {
                "name": self.meta.name,
                "labels": self.meta.labels,
                "annotations": self.meta.annotations,
                "ownerReferences": self.meta.owners,
            },
            "spec": stored_spec,
        })
    }
}

/// The fields of both API versions, so that a claim decodes in one pass.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    api_version: ApiVersion,
    metadata: Meta,
    #[serde(default)]
    spec: StoredSpec,
    #[serde(default)]
    status: ClaimStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredSpec {
    node_class_ref: Option<v1::NodeClassReference>,
    machine_template_ref: Option<v1alpha5::TemplateReference>,
    requirements: Vec<RequirementSpec>,
    resources: v1::ResourceRequests,
    taints: Vec<Taint>,
    startup_taints: Vec<Taint>,
    kubelet: Option<FreeForm>,
    termination_grace_period: Option<DurationText>,
    expire_after: Option<DurationText>,
}

impl From<Stored> for Claim {
    fn from(Stored { api_version, metadata, spec, status }: Stored) -> Self {
        let template = spec.machine_template_ref.map(ClassRef::from);
        let spec = ClaimSpec {
            class: spec.node_class_ref.map(ClassRef::from).or(template),
            requirements: spec.requirements,
            requests: spec.resources.requests,
            taints: spec.taints,
            startup_taints: spec.startup_taints,
            kubelet: spec.kubelet,
            termination_grace_period: spec.termination_grace_period,
            expire_after: spec.expire_after,
        };
        Self { status, ..Self::new(api_version, metadata, spec) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_is_written_as_it_was_read() {
        let shared = json!({
            "requirements": [{"key": "a", "operator": "In", "values": ["b"]}],
            "resources": {"requests": {"cpu": "1500m"}},
            "taints": [{"key": "a", "value": "b", "effect": "NoExecute"}],
            "startupTaints": [{"key": "c", "effect": "NoSchedule"}],
        });
        let v1 = json!({
            "nodeClassRef": {"group": "g", "kind": "K", "name": "n"},
            "expireAfter": "Never", "terminationGracePeriod": "24h",
        });
        let v1alpha5 = json!({
            "machineTemplateRef": {"apiVersion": "g/v1", "kind": "K", "name": "n"},
            "kubelet": {"maxPods": 20},
        });
        for version in ApiVersion::ALL {
            let mut spec = version.pick(&v1, &v1alpha5).clone();
            spec.as_object_mut().unwrap().extend(shared.as_object().unwrap().clone());
            let stored =
                json!({"apiVersion": version.group_version(), "metadata": {}, "spec": spec});
            assert_eq!(Claim::deserialize(&stored).unwrap().to_manifest()["spec"], spec);
        }
    }

    #[test]
    fn a_restored_claim_keeps_its_instance_but_a_renamed_copy_does_not() {
        let mut claim = Claim::new(ApiVersion::V1, Meta::named("a"), ClaimSpec::default());
        claim.meta.uid = "first".into();
        claim.record_instance("cloud:1");
        (claim.meta.uid, claim.status) = ("second".into(), ClaimStatus::default());
        assert_eq!((claim.provider_id(), claim.instance_uid()), (Some("cloud:1"), "first"));
        claim.meta.name = "b".into();
        assert_eq!((claim.provider_id(), claim.instance_uid()), (None, "second"));
    }
}
