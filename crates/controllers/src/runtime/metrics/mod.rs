//! Karpenter's metrics, under the names that each API version gave them.
//!
//! Counters and histograms are recorded here, through the `metrics` facade. Each controller computes
//! its gauges from the cache at each scrape instead, so that no series outlives its object.

pub(crate) mod catalogue;
mod page;
mod reconciles;

use std::time::Duration;

use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, DisruptionReason, Node, Pod, Pool, Stage, keys};
use lifecycle_core::{Meta, names};

use self::catalogue::*;
pub(crate) use self::{
    page::Page,
    reconciles::{Load, failed, timed},
};
use super::age;
use crate::clock;

/// The value of a label, or nothing.
pub(crate) fn label<'a>(meta: &'a Meta, key: &str) -> &'a str {
    meta.labels.get(key).unwrap_or_default()
}

fn pool(claim: &Claim) -> &str {
    claim.pool_name().unwrap_or_default()
}

pub(crate) fn seconds_since(start: Option<Timestamp>) -> f64 {
    start.map_or(0.0, |start| age(start, clock::now()).as_secs_f64())
}

/// What a claim does until it reaches `stage`, and since when it has done that.
pub(crate) fn work_towards(claim: &Claim, stage: Stage) -> (&'static str, Option<Timestamp>) {
    match stage {
        Stage::Launched => ("launching", claim.meta.created),
        Stage::Registered => ("registering", claim.reached_at(Stage::Launched)),
        Stage::Initialized => ("initializing", claim.reached_at(Stage::Registered)),
    }
}

pub(crate) fn stage_reached(claim: &Claim, stage: Stage) {
    let (work, since) = work_towards(claim, stage);
    // Stored times have whole seconds, so measuring up to the present would add half of one.
    let took = since.zip(claim.reached_at(stage)).map(|(start, end)| age(start, end));
    STAGE_TIME.record(&[pool(claim), work], took.unwrap_or_default().as_secs_f64());
    if claim.version == ApiVersion::V1Alpha5 {
        let metric = match stage {
            Stage::Launched => MACHINES_LAUNCHED,
            Stage::Registered => MACHINES_REGISTERED,
            Stage::Initialized => MACHINES_INITIALIZED,
        };
        metric.count(&[pool(claim)]);
    }
    // A linked Machine's Node was there before.
    if stage == Stage::Registered && claim.link().is_none() {
        let metric = claim.version.pick(NODES_CREATED, OLD_NODES_CREATED);
        metric.count(&[pool(claim), label(&claim.meta, names::ZONE)]);
    }
}

/// Counts a claim that Joiner has just deleted.
pub(crate) fn claim_removed(claim: &Claim, reason: &'static str) {
    let metric = claim.version.pick(CLAIMS_DISRUPTED, MACHINES_TERMINATED);
    metric.count(&[reason, pool(claim), label(&claim.meta, keys::CAPACITY_TYPE)]);
}

pub(crate) fn claim_finalized(claim: &Claim, instance_deleted: Option<Timestamp>) {
    if claim.version != ApiVersion::V1 {
        return;
    }
    let (meta, pool) = (&claim.meta, pool(claim));
    CLAIMS_TERMINATED.count(&[pool, label(meta, keys::CAPACITY_TYPE), label(meta, names::ZONE)]);
    CLAIM_TERMINATION.record(&[pool], seconds_since(meta.deleted));
    if instance_deleted.is_some() {
        INSTANCE_TERMINATION.record(&[pool], seconds_since(instance_deleted));
    }
}

pub(crate) fn node_drained(claim: &Claim) {
    if claim.version == ApiVersion::V1 {
        NODES_DRAINED.count(&[pool(claim)]);
    }
}

pub(crate) fn node_finalized(node: &Node, version: ApiVersion) {
    let (meta, pool) = (&node.meta, label(&node.meta, version.pool_label()));
    version.pick(NODES_TERMINATED, OLD_NODES_TERMINATED).count(&[pool, label(meta, names::ZONE)]);
    let duration = version.pick(NODE_TERMINATION, OLD_NODE_TERMINATION);
    duration.record(&[pool], seconds_since(meta.deleted));
    if version == ApiVersion::V1 {
        NODE_LIFETIME.record(&[pool], seconds_since(meta.created));
    }
}

pub(crate) fn eviction_requested(code: Option<u16>) {
    EVICTIONS.count(&[&code.map(|code| code.to_string()).unwrap_or_default()]);
}

pub(crate) fn pod_drained(reason: &str) {
    PODS_DRAINED.count(&[reason]);
}

pub(crate) fn instance_swept() {
    SWEPT.count(&[]);
}

/// What v1 calls a reason for disruption, and what v1alpha5 calls the method.
pub(crate) fn method(version: ApiVersion, reason: DisruptionReason) -> &'static str {
    match reason {
        DisruptionReason::Empty => version.pick("empty", "emptiness"),
        DisruptionReason::Expired => version.pick("expired", "expiration"),
        DisruptionReason::Underutilized => version.pick("underutilized", "consolidation"),
        DisruptionReason::Interrupted => version.pick("interrupted", "interruption"),
        DisruptionReason::OverLimit => version.pick("over_limit", "limit"),
        _ => version.pick("drifted", "drift"),
    }
}

/// What Karpenter calls a disruption in the `reason` label of a claim's metrics.
pub(crate) fn disruption_reason(
    claim: &Claim,
    reason: DisruptionReason,
    is_replaced: bool,
) -> &'static str {
    let (deleted, replaced) = match reason {
        DisruptionReason::Empty => ("emptiness/delete", "emptiness/replace"),
        DisruptionReason::Expired => ("expiration/delete", "expiration/replace"),
        DisruptionReason::Underutilized => ("consolidation/delete", "consolidation/replace"),
        DisruptionReason::Interrupted => ("interruption/delete", "interruption/replace"),
        DisruptionReason::OverLimit => ("limit/delete", "limit/replace"),
        _ => ("drift/delete", "drift/replace"),
    };
    claim.version.pick(method(ApiVersion::V1, reason), if is_replaced { replaced } else { deleted })
}

pub(crate) fn claim_created(claim: &Claim, replaces: Option<DisruptionReason>) {
    let reason = replaces.map(|reason| disruption_reason(claim, reason, true));
    let reason = reason.unwrap_or(claim.version.pick("provisioned", "provisioning"));
    let relaxed = claim.meta.annotations.is_true(keys::MIN_VALUES_RELAXED).to_string();
    claim.version.pick(CLAIMS_CREATED, MACHINES_CREATED).count(&[reason, pool(claim), &relaxed]);
}

pub(crate) fn claim_repaired(claim: &Claim, condition: &str) {
    if claim.version == ApiVersion::V1 {
        let capacity_type = label(&claim.meta, keys::CAPACITY_TYPE);
        REPAIRS.count(&[condition, pool(claim), capacity_type, &claim.status.image_id]);
    }
}

pub(crate) fn interruption_noticed(claim: &Claim, kind: cloudprovider::InterruptionKind) {
    INTERRUPTIONS.count(&[&format!("{kind:?}"), pool(claim)]);
}

fn decision(is_replaced: bool) -> &'static str {
    if is_replaced { "replace" } else { "delete" }
}

/// Karpenter's `consolidation_type` of a move that removes this many nodes.
fn consolidation_type(nodes: usize) -> &'static str {
    if nodes == 1 { "single" } else { "multi" }
}

/// `score` is that of the policy `Balanced`.
pub(crate) fn move_judged(pool: &Pool, decision: &str, score: Option<f64>) {
    if pool.version == ApiVersion::V1 {
        let policy = if pool.is_balanced { "Balanced" } else { "WhenEmptyOrUnderutilized" };
        let labels = [decision, &pool.meta.name, policy];
        MOVES.count(&labels);
        score.into_iter().for_each(|score| MOVE_SCORE.record(&labels, score));
    }
}

pub(crate) fn consolidation_searched(took: Duration, candidates: usize) {
    let method = method(ApiVersion::V1, DisruptionReason::Underutilized);
    EVALUATION_TIME.record(&[method, consolidation_type(candidates)], took.as_secs_f64());
}

/// `claim` is the last of the command's `nodes`.
pub(crate) fn disruption_decided(
    claim: &Claim,
    reason: DisruptionReason,
    nodes: usize,
    is_replaced: bool,
) {
    let method = method(claim.version, reason);
    let kind =
        if reason == DisruptionReason::Underutilized { consolidation_type(nodes) } else { "" };
    if claim.version == ApiVersion::V1 {
        for metric in [DECISIONS, POOL_DECISIONS] {
            metric.count(&[decision(is_replaced), method, kind, pool(claim)]);
        }
        return;
    }
    ACTIONS.count(&[disruption_reason(claim, reason, is_replaced), method]);
    if is_replaced {
        REPLACEMENT_TIME.record(&[], seconds_since(claim.disruption().map(|it| it.since)));
    }
}

pub(crate) fn disruption_undone(
    claim: &Claim,
    reason: DisruptionReason,
    nodes: usize,
    is_replaced: bool,
) {
    if reason == DisruptionReason::Underutilized {
        let kind = consolidation_type(nodes);
        UNDONE.count(&[decision(is_replaced), method(ApiVersion::V1, reason), kind]);
        FAILED_VALIDATIONS.count(&[kind]);
    } else if claim.version == ApiVersion::V1 {
        let decision = decision(!reason.only_removes());
        UNDONE.count(&[decision, method(claim.version, reason), ""]);
    }
}

pub(crate) fn solved(took: Duration) {
    SOLVE_TIME.record(&["provisioner"], took.as_secs_f64());
}

pub(crate) fn pod_nominated(pod: &Pod) {
    POD_DECISION.record(&[], seconds_since(pod.meta.created));
}

pub(crate) fn pods_unplaced(count: usize) {
    UNPLACED.gauge(&["provisioner"]).set(count as f64);
}
