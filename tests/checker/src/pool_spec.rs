//! What a pool of either API version asks for.

use jiff::{Timestamp, tz::TimeZone};
use serde_json::Value;

use crate::{
    Object, amount, count_or_share,
    keys::{CAPACITY_TYPE, GENERATION},
};

/// The part of a pool that has its nodes' `requirements` and `taints`.
pub fn template(pool: &Value) -> &Value {
    pool["spec"].get("template").map_or(&pool["spec"], |it| &it["spec"])
}

/// The pool's limit of `cpu` or `nodes`.
pub fn limit(pool: &Value, resource: &str) -> Option<u64> {
    let limits = pool.at("/spec/limits");
    amount(limits.get("resources").unwrap_or(limits).get(resource)?)
}

/// The name of the node class of a claim or of a pool's template.
pub(crate) fn class_of(spec: &Value) -> &str {
    let mut references = ["nodeClassRef", "machineTemplateRef", "providerRef"].into_iter();
    references.find_map(|key| spec[key]["name"].as_str()).unwrap_or_default()
}

/// Whether the pool has been edited so that the claim no longer matches it.
pub(crate) fn is_outdated(claim: &Value, pool: &Value) -> bool {
    let generation = pool["spec"]["template"].label(GENERATION);
    generation.is_some_and(|now| claim.label(GENERATION) != Some(now))
        || !claim.meets(template(pool).items("/requirements"))
}

pub(crate) fn needs_reservation(pool: &Value) -> bool {
    let mut requirements = template(pool).items("/requirements").iter();
    requirements.any(|it| it["key"] == CAPACITY_TYPE && it.items("/values") == ["reserved"])
}

pub(crate) fn is_expired(claim: &Value, pool: &Value, now: Timestamp) -> bool {
    let life = claim.duration("/spec/expireAfter");
    let life = life.or_else(|| pool.duration("/spec/ttlSecondsUntilExpired"));
    claim.time("/metadata/creationTimestamp").zip(life).is_some_and(|(at, life)| at + life <= now)
}

pub(crate) fn removes_empty_nodes(pool: &Value) -> bool {
    pool["spec"]["replicas"].is_null()
        && pool.duration("/spec/disruption/consolidateAfter").is_some()
        || !pool.at("/spec/ttlSecondsAfterEmpty").is_null()
        || pool.at("/spec/consolidation/enabled") == true
}

pub(crate) fn repacks(pool: &Value) -> bool {
    let policy = pool.text("/spec/disruption/consolidationPolicy");
    matches!(policy, "WhenEmptyOrUnderutilized" | "Balanced")
        || pool.at("/spec/consolidation/enabled") == true
}

/// How many of `nodes` may be disrupted at once for `reason`, if there is a bound.
pub(crate) fn allowance(pool: &Value, reason: &str, nodes: u64, now: Timestamp) -> Option<u64> {
    if pool["kind"] == "Provisioner" {
        return (reason != "Empty").then(|| nodes.div_ceil(10));
    }
    let applies = |budget: &&Value| {
        let reasons = budget.items("/reasons");
        (reasons.is_empty() || reasons.iter().any(|it| it == reason)) && is_active(budget, now)
    };
    let budgets = pool.items("/spec/disruption/budgets").iter().filter(applies);
    budgets.filter_map(|budget| count_or_share(&budget["nodes"], nodes)).min()
}

/// It knows only schedules of the form `0 HOUR * * *`, with durations of whole hours.
fn is_active(budget: &Value, now: Timestamp) -> bool {
    let start = budget.text("/schedule").split(' ').nth(1).and_then(|it| it.parse::<i64>().ok());
    start.zip(budget.duration("/duration")).is_none_or(|(start, length)| {
        (i64::from(now.to_zoned(TimeZone::UTC).hour()) - start).rem_euclid(24) < length.as_hours()
    })
}
