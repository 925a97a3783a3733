//! Finds what blocks a pool.

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Pool};

use super::{Blocker, disruption};
use crate::rules::{
    limits::{self, Usage},
    pool_conditions::{self, *},
};

/// What keeps the pool from launching.
pub(super) fn launch_blockers(pool: &Pool, usage: &Usage) -> Vec<Blocker> {
    if let Err(invalid) = pool.validate() {
        return vec![Blocker::new("Invalid", invalid.to_string(), "Fix that field of the pool.")];
    }
    let failed = |kind, reason, advice| Some(Blocker::new(reason, message_of(pool, kind)?, advice));
    let class = failed(Pool::CLASS_READY, "NodeClassNotReady", "Create or fix the node class.");
    let health = failed(
        Pool::REGISTRATION_HEALTHY,
        "RegistrationUnhealthy",
        "Explain one of the pool's new claims.",
    );
    let headroom = usage.headroom(pool);
    let full = headroom.entries().filter(|(_, left)| left.is_zero()).map(|(resource, _)| {
        let message =
            format!("its limit of {} {resource} is reached", pool.limits.amount(resource));
        Blocker::new("LimitReached", message, "Raise the pool's limit, if it should grow.")
    });
    class.into_iter().chain(troubles(pool)).chain(health).chain(full).collect()
}

fn message_of<'a>(pool: &'a Pool, kind: &'a str) -> Option<&'a str> {
    Some(pool_conditions::failed(pool, kind)?.message.as_deref().unwrap_or(kind))
}

/// What keeps a valid pool from launching, whatever a pod asks for.
pub(super) fn troubles(pool: &Pool) -> Vec<Blocker> {
    if pool.status.conditions.get(Pool::VALID).is_none() {
        let advice =
            "Check that joiner-provisioning runs and leads, with the provider of the pool's class.";
        return vec![Blocker::new(
            "PoolNotTaken",
            "no provisioning controller has taken it",
            advice,
        )];
    }
    let reason = |kind| pool_conditions::failed(pool, kind).and_then(|it| it.reason.as_deref());
    let types = match reason(TYPES_AVAILABLE) {
        Some("InstanceTypesFailed") => {
            ("ProviderOutage", "Check the provider and its credentials. Joiner keeps asking it.")
        }
        Some("InsufficientCapacity") => {
            ("InsufficientCapacity", "Wait, or let the pool use more types and zones.")
        }
        _ if message_of(pool, REQUIREMENTS_DEFINED).is_some() => (
            "UndefinedCloudLabel",
            "Require a label that the instance types have, or add this one to the catalogue.",
        ),
        _ => ("NoCompatibleInstanceTypes", "Loosen the pool's requirements."),
    };
    let launches = ("LaunchesFailing", "Fix the cause. To end a back-off, run joiner retry.");
    let all = [(TYPES_AVAILABLE, types), (LAUNCHES_SUCCEEDING, launches)].into_iter();
    all.filter_map(|(kind, (reason, advice))| {
        Some(Blocker::new(reason, message_of(pool, kind)?, advice))
    })
    .collect()
}

/// Whether the pool launches nothing, because it requires a cloud's label that `catalogue` lacks.
pub fn requires_undefined_label(pool: &Pool, catalogue: &Catalogue) -> bool {
    crate::rules::cloud_labels::undefined(pool, catalogue).is_some()
}

/// What would not work as the pool's author expects, as far as `catalogue` shows it.
pub fn pool_mistakes(pool: &Pool, catalogue: Option<&Catalogue>) -> Vec<String> {
    let mut found = crate::rules::controls::PoolSettings::of(pool).mistakes;
    if let Some(catalogue) = catalogue {
        found.extend(crate::rules::cloud_labels::undefined(pool, catalogue));
        let is_unmet = catalogue.suitable(&pool.requirements(), &Default::default()).is_empty();
        found.extend(is_unmet.then(|| "no instance type meets its requirements".into()));
    }
    found
}

pub(super) fn smaller_nodes(pool: &Pool) -> Option<Blocker> {
    let advice = "Correct the catalogue. Until then Joiner plans with what the Nodes report.";
    Some(Blocker::new("NodesSmallerThanListed", message_of(pool, TYPES_MATCH_NODES)?, advice))
}

pub(super) fn blockers(view: &View, pool: &Pool, usage: &Usage, now: Timestamp) -> Vec<Blocker> {
    let mut found = launch_blockers(pool, usage);
    let advice = "Fix the cause. To end the back-off, run joiner retry.";
    let replacements = message_of(pool, REPLACEMENTS_SUCCEEDING);
    found.extend(replacements.map(|why| Blocker::new("ReplacementsFailing", why, advice)));
    found.extend(smaller_nodes(pool));
    let advice = "Let these nodes be replaced before you upgrade the control plane further.";
    let skew = message_of(pool, VERSIONS_SUPPORTED);
    found.extend(skew.map(|why| Blocker::new("KubeletsTooOld", why, advice)));
    let invalid = message_of(pool, ANNOTATIONS_VALID);
    found.extend(invalid.map(|why| Blocker::new("InvalidAnnotation", why, "Fix that annotation.")));
    if limits::must_shrink(view, pool) {
        let message = "it is above a limit that it enforces, so its nodes are being removed";
        found.push(Blocker::new("OverLimit", message, "Wait, or explain one of its nodes."));
    }
    found
        .extend(disruption::pause(view, pool).or_else(|| disruption::pool_budget(view, pool, now)));
    found
}
