//! A claim that provisioning is about to create.

use std::collections::BTreeSet;

use lifecycle_api::{Claim, DisruptionReason, OfferingId, Pod, Pool, keys};
use lifecycle_core::{RequirementSpec, Requirements, Resources};
use serde_json::json;

use crate::rules::{
    history::{Cause, LAUNCH_REASON},
    planned_pods, template_metadata,
};

#[derive(Clone)]
pub(super) struct NewClaim {
    pub(super) claim: Claim,
    /// Why the claim that it replaces is disrupted, for the metric.
    pub(super) replaces: Option<DisruptionReason>,
}

/// A claim of `pool`, with what Joiner notes about its template.
pub(super) fn claim_of(
    pool: &Pool,
    name: String,
    requirements: &Requirements,
    requests: Resources,
) -> Claim {
    let mut claim = pool.new_claim(name, requirements, requests);
    template_metadata::record(&mut claim, pool);
    let is_relaxed = |spec: &RequirementSpec| {
        requirements.get(&spec.key).is_some_and(|it| it.min_values() < spec.min_values)
    };
    if pool.template.requirements.iter().any(is_relaxed) {
        claim.meta.annotations.set(keys::MIN_VALUES_RELAXED, "true");
    }
    claim
}

impl NewClaim {
    pub(super) fn new<'a>(
        mut claim: Claim,
        pods: impl IntoIterator<Item = &'a str>,
        avoid: impl IntoIterator<Item = &'a OfferingId>,
        replaces: Option<DisruptionReason>,
    ) -> Self {
        planned_pods::store(&mut claim.meta, pods);
        let avoid: BTreeSet<_> = avoid.into_iter().collect();
        if !avoid.is_empty() {
            claim.meta.annotations.set(keys::AVOID_OFFERINGS, json!(avoid).to_string());
        }
        Self { claim, replaces }
    }

    /// Notes on the claim what the history shows of its launch. A replacement has its node's reason.
    pub(super) fn because<'a>(
        mut self,
        reason: &str,
        pods: impl IntoIterator<Item = &'a Pod>,
    ) -> Self {
        let reason = self.replaces.map_or(reason.into(), |it| format!("{it:?}"));
        LAUNCH_REASON.set(&mut self.claim.meta, Some(&Cause::new(reason, pods)));
        self
    }
}

/// A claim whose create request had an unknown outcome.
#[derive(Clone)]
pub(super) struct Unconfirmed {
    pub(super) new: NewClaim,
    pub(super) error: String,
    pub(super) tries: u32,
}

impl Unconfirmed {
    pub(super) fn describe(&self) -> String {
        format!("the API server does not confirm its claim: {}", self.error)
    }
}
