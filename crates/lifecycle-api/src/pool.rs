//! A NodePool or a Provisioner.

use std::time::Duration;

use jiff::Timestamp;
use lifecycle_core::{Condition, Labels, Meta, OwnerRef, Requirements, Resources, Stamp};
use serde::{Deserialize, Deserializer, de::Error};

use crate::{
    ApiVersion, Claim, ClaimSpec, ClassRef, Invalid, Key, PoolStatus, hash, keys,
    v1::{self, Budget, ConsolidationPolicy},
    v1alpha5,
};

/// A template for claims with its limits and policies, in either API version.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Pool {
    /// The version that it is stored in.
    pub version: ApiVersion,
    /// Its metadata.
    pub meta: Meta,
    /// Labels for its claims.
    pub template_labels: Labels,
    /// Annotations for its claims.
    pub template_annotations: Labels,
    /// The spec that its claims start from.
    pub template: ClaimSpec,
    /// Karpenter's hash of a NodePool's template, where it can be computed for certain.
    pub hash: Option<String>,
    /// That hash without the parts that only Karpenter can hash. They make no node differ.
    pub known_hash: Option<String>,
    /// The most capacity that it may have.
    pub limits: Resources,
    /// Pools with a higher weight are tried first.
    pub weight: i32,
    /// The fixed number of nodes of a static pool.
    pub replicas: Option<usize>,
    /// How long a node may stay empty; for ever if `None`.
    pub empty_after: Option<Duration>,
    /// How long a Provisioner's nodes may live. A NodePool's claims carry their own limit.
    pub expire_after: Option<Duration>,
    /// Whether it enables consolidation of underutilized nodes.
    pub wants_repacking: bool,
    /// Whether its `consolidationPolicy` is `Balanced`.
    pub is_balanced: bool,
    /// Limits on how many nodes may be disrupted at once.
    pub budgets: Vec<Budget>,
    /// Whether it is a Provisioner with inline provider settings.
    pub has_inline_provider: bool,
    /// Its status.
    pub status: PoolStatus,
    /// A duration or count that could not be read.
    pub(crate) unparsed: Option<Invalid>,
}

impl Pool {
    /// The type of the condition that says whether its spec is valid.
    pub const VALID: &str = "ValidationSucceeded";
    /// The type of the condition that says whether its node class is usable.
    pub const CLASS_READY: &str = "NodeClassReady";
    /// The type of the condition that says whether its recent claims registered.
    pub const REGISTRATION_HEALTHY: &str = "NodeRegistrationHealthy";

    /// A pool without requirements, limits or policies.
    pub fn new(version: ApiVersion, meta: Meta) -> Self {
        Self {
            version,
            meta,
            template_labels: Labels::new(),
            template_annotations: Labels::new(),
            template: ClaimSpec::default(),
            hash: None,
            known_hash: None,
            limits: Resources::new(),
            weight: 0,
            replicas: None,
            empty_after: None,
            expire_after: None,
            wants_repacking: false,
            is_balanced: false,
            budgets: Vec::new(),
            has_inline_provider: false,
            status: PoolStatus::default(),
            unparsed: None,
        }
    }

    /// Its version and name.
    pub fn key(&self) -> Key {
        Key::new(self.version, &self.meta.name)
    }

    /// The labels that all its claims have: the template's, the pool label and the class label.
    pub fn claim_labels(&self) -> Labels {
        let mut labels = self.template_labels.clone();
        labels.set(self.version.pool_label(), self.meta.name.as_str());
        if let (ApiVersion::V1, Some(class)) = (self.version, &self.template.class) {
            labels.set(&class.kind.label(), class.name.as_str());
        }
        labels
    }

    /// The template's requirements, narrowed by [`claim_labels`](Self::claim_labels).
    pub fn requirements(&self) -> Requirements {
        let mut requirements: Requirements = self.template.requirements.iter().collect();
        requirements.add_labels(&self.claim_labels());
        requirements
    }

    /// A new claim of this pool. `requirements` replace the template's.
    pub fn new_claim(
        &self,
        name: String,
        requirements: &Requirements,
        requests: Resources,
    ) -> Claim {
        let mut meta = Meta::named(name);
        meta.labels = self.claim_labels();
        meta.annotations = self.template_annotations.clone();
        self.store_hash(&mut meta);
        let (api_version, kind) = (self.version.group_version(), self.version.pool_kind());
        meta.owners.push(OwnerRef::blocking(api_version, kind, &self.meta));
        let requirements = requirements.to_specs();
        Claim::new(
            self.version,
            meta,
            ClaimSpec { requirements, requests, ..self.template.clone() },
        )
    }

    /// Notes on a claim that it matches the template as it is now.
    pub fn store_hash(&self, claim: &mut Meta) {
        if let Some(hash) = &self.hash {
            claim.annotations.set(keys::HASH, hash.as_str());
            claim.annotations.set(keys::HASH_VERSION, keys::CURRENT_HASH_VERSION);
            claim.annotations.remove(keys::TEMPLATE_HASH);
        } else if let Some(hash) = &self.known_hash {
            claim.annotations.set(keys::TEMPLATE_HASH, hash.as_str());
        }
    }

    /// Writes a condition in the shape of its version, and keeps Ready up to date.
    pub fn set_condition(&mut self, condition: Condition, now: Timestamp) {
        let inputs = &[Self::VALID, Self::CLASS_READY];
        let stamp = Stamp::new(self.version.condition_style(), inputs, &self.meta, now);
        self.status.conditions.set(condition, &stamp);
    }

    fn with_v1(self, spec: v1::NodePoolSpec) -> Self {
        let (hash, known_hash) =
            (hash::of_template(&spec.template), hash::of_known_parts(&spec.template));
        let (metadata, node) = (spec.template.metadata.unwrap_or_default(), spec.template.spec);
        let durations = [
            ("spec.disruption.consolidateAfter", Some(&spec.disruption.consolidate_after)),
            ("spec.template.spec.expireAfter", node.expire_after.as_ref()),
            ("spec.template.spec.terminationGracePeriod", node.termination_grace_period.as_ref()),
        ];
        let unparsed = durations
            .into_iter()
            .find_map(|(field, text)| Some(Invalid::new(field, text?.parse().err()?)));
        Self {
            template_labels: metadata.labels.unwrap_or_default(),
            template_annotations: metadata.annotations.unwrap_or_default(),
            template: ClaimSpec {
                class: Some(node.node_class_ref.into()),
                requirements: node.requirements,
                taints: node.taints.unwrap_or_default(),
                startup_taints: node.startup_taints.unwrap_or_default(),
                termination_grace_period: node.termination_grace_period,
                expire_after: node.expire_after,
                ..ClaimSpec::default()
            },
            hash,
            known_hash,
            limits: spec.limits,
            weight: spec.weight.unwrap_or(0),
            replicas: spec.replicas.map(|count| usize::try_from(count).unwrap_or(0)),
            empty_after: spec.disruption.consolidate_after.get(),
            wants_repacking: spec.disruption.consolidation_policy != ConsolidationPolicy::WhenEmpty,
            is_balanced: spec.disruption.consolidation_policy == ConsolidationPolicy::Balanced,
            budgets: spec.disruption.budgets,
            unparsed,
            ..self
        }
    }

    fn with_v1alpha5(self, spec: v1alpha5::ProvisionerSpec) -> Self {
        let seconds = |ttl: Option<i64>| Some(Duration::from_secs(ttl?.try_into().ok()?));
        let consolidates = spec.consolidation.and_then(|c| c.enabled).unwrap_or(false);
        let (empty, expired) = (spec.ttl_seconds_after_empty, spec.ttl_seconds_until_expired);
        let faults = [
            (empty.is_some_and(i64::is_negative), "spec.ttlSecondsAfterEmpty", "is negative"),
            (expired.is_some_and(i64::is_negative), "spec.ttlSecondsUntilExpired", "is negative"),
            (
                empty.is_some() && consolidates,
                "spec.ttlSecondsAfterEmpty",
                "excludes consolidation",
            ),
            (
                spec.provider.is_some() && spec.provider_ref.is_some(),
                "spec.provider",
                "excludes providerRef",
            ),
        ];
        Self {
            template_labels: spec.labels,
            template_annotations: spec.annotations,
            template: ClaimSpec {
                class: spec.provider_ref.map(ClassRef::from),
                requirements: spec.node.requirements,
                taints: spec.node.taints,
                startup_taints: spec.node.startup_taints,
                kubelet: spec.kubelet_configuration,
                ..ClaimSpec::default()
            },
            limits: spec.limits.unwrap_or_default().resources,
            weight: spec.weight.unwrap_or(0),
            empty_after: seconds(empty).or(consolidates.then_some(Duration::ZERO)),
            expire_after: seconds(expired),
            wants_repacking: consolidates,
            has_inline_provider: spec.provider.is_some(),
            unparsed: faults
                .iter()
                .find(|fault| fault.0)
                .map(|(_, at, why)| Invalid::new(*at, why)),
            ..self
        }
    }
}

impl<'de> Deserialize<'de> for Pool {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Stored {
            api_version: ApiVersion,
            metadata: Meta,
            spec: Option<serde_json::Value>,
            #[serde(default)]
            status: PoolStatus,
        }
        let Stored { api_version, metadata, spec, status } = Stored::deserialize(deserializer)?;
        let pool = Self { status, ..Self::new(api_version, metadata) };
        let Some(spec) = spec else { return Ok(pool) };
        // Skip the hash if the template has an unknown field, because Karpenter would include it.
        let template = spec.pointer("/template/spec").and_then(serde_json::Value::as_object);
        let is_known = template
            .into_iter()
            .flat_map(|it| it.keys())
            .all(|key| hash::KNOWN_FIELDS.contains(&key.as_str()));
        match api_version {
            ApiVersion::V1 => serde_path_to_error::deserialize(spec).map(|spec| {
                let pool = pool.with_v1(spec);
                Self { hash: pool.hash.filter(|_| is_known), ..pool }
            }),
            ApiVersion::V1Alpha5 => {
                serde_path_to_error::deserialize(spec).map(|s| pool.with_v1alpha5(s))
            }
        }
        .map_err(|error| D::Error::custom(format_args!("in spec: {error}")))
    }
}
