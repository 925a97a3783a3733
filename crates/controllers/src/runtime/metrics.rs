//! Karpenter's metrics, under the names that each API version gave them.

use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, DisruptionReason, Node, Stage, keys};
use lifecycle_core::{Labels, names};
use metrics::{Label, counter, gauge, histogram};

use super::age;

/// The pool label, followed under v1 by `extra`: metric labels, with the keys of their values.
fn labels(version: ApiVersion, of: &Labels, extra: &[(&'static str, &str)]) -> Vec<Label> {
    let pool = (version.pick("nodepool", "provisioner"), version.pool_label());
    let all = [pool].into_iter().chain(version.pick(extra, &[]).iter().copied());
    all.map(|(name, key)| Label::new(name, of.get(key).unwrap_or_default().to_owned())).collect()
}

const ZONE: (&str, &str) = ("zone", names::ZONE);
const CAPACITY_TYPE: (&str, &str) = ("capacity_type", keys::CAPACITY_TYPE);

fn seconds_since(start: Option<Timestamp>) -> f64 {
    start.map_or(0.0, |start| age(start, Timestamp::now()).as_secs_f64())
}

pub(crate) fn stage_reached(claim: &Claim, stage: Stage) {
    let (version, of) = (claim.version, &claim.meta.labels);
    if version == ApiVersion::V1Alpha5 {
        let name = match stage {
            Stage::Launched => "karpenter_machines_launched",
            Stage::Registered => "karpenter_machines_registered",
            Stage::Initialized => "karpenter_machines_initialized",
        };
        counter!(name, labels(version, of, &[])).increment(1);
    }
    // A linked Machine's Node was there before.
    if stage == Stage::Registered && claim.link().is_none() {
        let name = version.pick("karpenter_nodes_created_total", "karpenter_nodes_created");
        counter!(name, labels(version, of, &[ZONE])).increment(1);
    }
}

/// Counts a claim that Joiner has just deleted.
pub(crate) fn claim_removed(claim: &Claim, reason: &'static str) {
    let name =
        claim.version.pick("karpenter_nodeclaims_disrupted_total", "karpenter_machines_terminated");
    let mut labels = labels(claim.version, &claim.meta.labels, &[CAPACITY_TYPE]);
    labels.push(Label::new("reason", reason));
    counter!(name, labels).increment(1);
}

pub(crate) fn claim_finalized(claim: &Claim, instance_deleted: Option<Timestamp>) {
    if claim.version != ApiVersion::V1 {
        return;
    }
    let with = |extra| labels(claim.version, &claim.meta.labels, extra);
    counter!("karpenter_nodeclaims_terminated_total", with(&[CAPACITY_TYPE, ZONE])).increment(1);
    histogram!("karpenter_nodeclaims_termination_duration_seconds", with(&[]))
        .record(seconds_since(claim.meta.deleted));
    if instance_deleted.is_some() {
        histogram!("karpenter_nodeclaims_instance_termination_duration_seconds", with(&[]))
            .record(seconds_since(instance_deleted));
    }
}

pub(crate) fn node_drained(claim: &Claim) {
    if claim.version == ApiVersion::V1 {
        counter!("karpenter_nodes_drained_total", labels(claim.version, &claim.meta.labels, &[]))
            .increment(1);
    }
}

pub(crate) fn node_finalized(node: &Node, version: ApiVersion) {
    let with = |extra| labels(version, &node.meta.labels, extra);
    counter!(
        version.pick("karpenter_nodes_terminated_total", "karpenter_nodes_terminated"),
        with(&[ZONE])
    )
    .increment(1);
    let duration = version.pick(
        "karpenter_nodes_termination_duration_seconds",
        "karpenter_nodes_termination_time_seconds",
    );
    histogram!(duration, with(&[])).record(seconds_since(node.meta.deleted));
    if version == ApiVersion::V1 {
        histogram!("karpenter_nodes_lifetime_duration_seconds", with(&[]))
            .record(seconds_since(node.meta.created));
    }
}

pub(crate) fn eviction_requested(code: Option<u16>) {
    let code = code.map(|code| code.to_string()).unwrap_or_default();
    counter!("karpenter_pods_eviction_requests_total", "code" => code).increment(1);
}

pub(crate) fn pod_drained(reason: &str) {
    counter!("karpenter_pods_drained_total", "reason" => reason.to_owned()).increment(1);
}

pub(crate) fn instance_swept() {
    counter!("joiner_instances_swept_total").increment(1);
}

/// What Karpenter calls a disruption in the `reason` label of a claim's metrics.
pub(crate) fn disruption_reason(
    claim: &Claim,
    reason: DisruptionReason,
    is_replaced: bool,
) -> &'static str {
    let (v1, deleted, replaced) = match reason {
        DisruptionReason::Empty => ("empty", "emptiness/delete", "emptiness/replace"),
        DisruptionReason::Expired => ("expired", "expiration/delete", "expiration/replace"),
        _ => ("drifted", "drift/delete", "drift/replace"),
    };
    claim.version.pick(v1, if is_replaced { replaced } else { deleted })
}

pub(crate) fn claim_created(claim: &Claim, replaces: Option<DisruptionReason>) {
    let version = claim.version;
    let reason = replaces.map(|reason| disruption_reason(claim, reason, true));
    let mut labels = labels(version, &claim.meta.labels, &[]);
    labels
        .push(Label::new("reason", reason.unwrap_or(version.pick("provisioned", "provisioning"))));
    labels.extend(version.pick(Some(Label::new("min_values_relaxed", "false")), None));
    counter!(
        version.pick("karpenter_nodeclaims_created_total", "karpenter_machines_created"),
        labels
    )
    .increment(1);
}

pub(crate) fn claim_repaired(claim: &Claim, condition: &str) {
    if claim.version == ApiVersion::V1 {
        let mut labels = labels(claim.version, &claim.meta.labels, &[CAPACITY_TYPE]);
        labels.push(Label::new("condition", condition.to_owned()));
        labels.push(Label::new("image_id", claim.status.image_id.clone()));
        counter!("karpenter_nodeclaims_unhealthy_disrupted_total", labels).increment(1);
    }
}

pub(crate) fn disruption_decided(claim: &Claim, reason: DisruptionReason, is_replaced: bool) {
    let (name, decision) = (
        disruption_reason(claim, reason, is_replaced),
        if is_replaced { "replace" } else { "delete" },
    );
    match name.split_once('/') {
        Some((method, _)) => counter!("karpenter_deprovisioning_actions_performed", "action" => name, "deprovisioner" => method),
        None => counter!("karpenter_voluntary_disruption_decisions_total", "decision" => decision, "reason" => name, "consolidation_type" => ""),
    }
    .increment(1);
}

pub(crate) fn solved(took: std::time::Duration) {
    histogram!("karpenter_scheduler_scheduling_duration_seconds", "controller" => "provisioner")
        .record(took);
}

pub(crate) fn pods_unplaced(count: usize) {
    gauge!("karpenter_scheduler_unschedulable_pods_count", "controller" => "provisioner")
        .set(count as f64);
}
