//! What a provider is told when it is asked for a machine.

use std::sync::Arc;

use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Choice, Claim, NodeClass, OfferingId, Pool, keys};
use lifecycle_core::{Labels, Taint, merge, names};

use crate::{Instance, InstanceRef};

/// The pool and the node class that machines are asked for. A claim may have neither.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct LaunchContext {
    /// The ID of the cluster that makes the request.
    pub cluster_id: String,
    /// The pool.
    pub pool: Option<Arc<Pool>>,
    /// The node class.
    pub class: Option<Arc<NodeClass>>,
    /// Whether `drift` may update the machine in place, where that needs no replacement. A dry run
    /// may not.
    pub may_update: bool,
}

impl LaunchContext {
    /// The context for a request from the cluster `cluster_id`.
    pub fn new(cluster_id: &str, pool: Option<Arc<Pool>>, class: Option<Arc<NodeClass>>) -> Self {
        Self { cluster_id: cluster_id.into(), pool, class, may_update: false }
    }
}

/// An offering that a create may launch in place of the one that it is asked for.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// The offering.
    #[serde(flatten)]
    pub offering: OfferingId,
    /// Its price per hour, after NodeOverlays.
    pub price: f64,
}

/// Asks for one machine.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct CreateRequest {
    /// The cluster, the pool and the node class.
    pub template: LaunchContext,
    /// The claim. Its UID identifies the request: asking twice must yield one instance.
    pub claim: Claim,
    /// The cheapest offering that matches the claim and has not failed for it.
    pub offering: OfferingId,
    /// Other offerings that would do, the cheapest first, if the provider
    /// [takes them](crate::ProviderInfo::max_types_per_create). Each has the capacity type of
    /// `offering`, is in stock, and is within the pool's limits and the claim's price ceiling.
    pub alternatives: Vec<Alternative>,
    /// The labels that the kubelet must register with. They hold for every alternative too.
    pub register_labels: Labels,
    /// The taints that the kubelet must register with.
    pub register_taints: Vec<Taint>,
    /// When an earlier call for this claim began, if its outcome is unknown.
    pub previous_attempt: Option<Timestamp>,
}

impl CreateRequest {
    /// The first request for `claim`.
    pub fn new(template: LaunchContext, claim: Claim, choice: Choice<'_>) -> Self {
        let mut register_labels = choice.labels();
        register_labels.overlay(&claim.meta.labels);
        // A claim copied from another may carry the labels that only registration should set.
        register_labels.retain(|key, _| {
            names::kubelet_may_set(key) && key != keys::REGISTERED && key != keys::INITIALIZED
        });
        let mut register_taints = claim.spec.taints.clone();
        merge::add_missing(&mut register_taints, &claim.spec.startup_taints);
        merge::add_missing(&mut register_taints, &choice.instance_type.taints);
        // A Machine's Node needs it only so that no other pod takes the room of the planned ones.
        if claim.version == ApiVersion::V1 || claim.meta.annotations.contains(keys::PLANNED_PODS) {
            merge::add_missing(&mut register_taints, &[keys::unregistered_taint()]);
        }
        Self {
            template,
            claim,
            offering: choice.id(),
            alternatives: Vec::new(),
            register_labels,
            register_taints,
            previous_attempt: None,
        }
    }

    /// Adds alternatives, whose types must have the same taints as the first. Only the labels that
    /// all have in common are left to register with.
    pub fn with_alternatives<'a>(mut self, choices: impl IntoIterator<Item = Choice<'a>>) -> Self {
        for choice in choices {
            let own = &self.claim.meta.labels;
            self.register_labels
                .retain(|key, value| own.contains(key) || choice.label(key) == Some(value));
            let price = choice.offering.price;
            self.alternatives.push(Alternative { offering: choice.id(), price });
        }
        self
    }

    /// Its offering, and then the alternatives.
    pub fn offerings(&self) -> impl Iterator<Item = &OfferingId> {
        [&self.offering].into_iter().chain(self.alternatives.iter().map(|it| &it.offering))
    }

    /// Names the instance that an earlier call for this claim may have made.
    pub fn earlier_instance(&self) -> InstanceRef {
        InstanceRef::new(&self.template.cluster_id, None, Some(&self.claim.meta.uid))
    }

    /// The running instance that this request asks for, under `provider_id`.
    pub fn instance(&self, provider_id: impl Into<String>) -> Instance {
        Instance {
            provider_id: provider_id.into(),
            cluster_id: Some(self.template.cluster_id.clone()),
            claim_uid: Some(self.claim.meta.uid.clone()),
            instance_type: self.offering.instance_type.clone(),
            zone: self.offering.zone.clone(),
            capacity_type: self.offering.capacity_type.clone(),
            reservation_id: self.offering.reservation_id.clone(),
            ..Instance::default()
        }
    }
}
