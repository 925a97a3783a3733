//! Finds what keeps an initialized node from being replaced or removed.

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionReason, Marker, Node, Pool, Stage, keys};

use super::Blocker;
use crate::rules::{
    availability, blockers,
    budget::{self, BudgetUsage},
    buffers, controls, delete_first, has_workload,
    interruption::Notice,
    limits,
    pause::{self, Pause},
    replacement::{goes_regardless, replacements_of},
};

pub(super) const LOOSEN_PDB: &str = "Add replicas, fix the ones that are not Ready, or loosen the PodDisruptionBudget. Only one may select a pod. Every drain obeys it, so deleting the node does not help.";

/// A word for `why`, which says what keeps the node, and what gets past it.
pub(super) fn keeper(
    view: &View,
    claim: &Claim,
    node: &Node,
    reason: DisruptionReason,
    why: &str,
    now: Timestamp,
) -> (&'static str, &'static str) {
    let pods = view.pods_on(&node.meta.name);
    let job =
        "Wait for it, or annotate it with cluster-autoscaler.kubernetes.io/safe-to-evict=true.";
    let loss = "Give the workload another Ready replica. To give up the pod or the data, delete the claim.";
    let all = [
        (buffers::hold(claim), "Buffer", "Nothing, or shrink or delete that buffer."),
        (
            blockers::protection(view, claim, node, pods, reason, now),
            "Protected",
            "Remove the annotation.",
        ),
        (blockers::pod_budget(view, claim, node, reason, now), "PDB", LOOSEN_PDB),
        (blockers::running_job(view, claim, node), "Job", job),
        (availability::loss(view, node, now), "Unmovable", loss),
    ];
    let found = all.into_iter().find(|(cause, ..)| cause.as_deref() == Some(why));
    found.map_or(("Needed", "Wait."), |(_, word, advice)| (word, advice))
}

/// The reason for disruption that the claim's conditions show.
pub(super) fn due(view: &View, claim: &Claim) -> Option<DisruptionReason> {
    let is_marked =
        |marker| claim.status.conditions.is_true(claim.version.marker_condition(marker));
    if Notice::of(claim).is_some() {
        Some(DisruptionReason::Interrupted)
    } else if is_marked(Marker::Idle) && !has_workload(view, claim) {
        Some(DisruptionReason::Empty)
    } else if claim
        .pool_key()
        .and_then(|key| view.pool(&key))
        .is_some_and(|it| limits::must_shrink(view, it))
    {
        Some(DisruptionReason::OverLimit)
    } else if is_marked(Marker::Expired) {
        Some(DisruptionReason::Expired)
    } else {
        is_marked(Marker::Drifted).then_some(DisruptionReason::Drifted)
    }
}

/// What the claim itself, its Node and its pods show. `status` asks this of every claim.
pub(super) fn own_blocker(
    view: &View,
    claim: &Claim,
    node: &Node,
    now: Timestamp,
) -> Option<Blocker> {
    let make_room = "Raise the limit, or fix the pod or the provider that the message names. If the pool has no spare machine, annotate it with joiner/replacement=delete-first.";
    if let Some(disruption) = claim.disruption() {
        let is_ready =
            |key: &_| view.claim(key).is_some_and(|it| it.has_reached(Stage::Initialized));
        let starting = replacements_of(claim).into_iter().find(|key| !is_ready(key));
        let answer = disruption.planned.map(|it| it.blocked);
        let answer = if delete_first::applies(view, claim) { Some(None) } else { answer };
        let (message, advice) = match (answer, starting) {
            (Some(Some(why)), _) if !goes_regardless(claim) => {
                let message = format!("its replacement is blocked: {why}");
                return Some(Blocker::new("ReplacementBlocked", message, make_room));
            }
            (None, _) if !disruption.reason.only_removes() => (
                "it has asked for a replacement".into(),
                "If this lasts, check that joiner-provisioning runs and leads.",
            ),
            (_, Some(key)) => {
                (format!("its replacement {key} is not initialized yet"), "Explain that claim.")
            }
            _ => (
                "the last checks before its deletion have not passed yet".into(),
                "If this lasts, look for the provider's error in a DriftUnknown event of it or its replacement, and check that joiner-disruption runs and leads.",
            ),
        };
        return Some(Blocker::new("AwaitingReplacement", message, advice));
    }
    let reason = due(view, claim).filter(|_| blockers::pause(view, claim).is_none())?;
    if let Some(why) = blockers::any(view, claim, node, reason, now) {
        let (_, advice) = keeper(view, claim, node, reason, &why, now);
        return Some(Blocker::new(
            "DisruptionBlocked",
            format!("it is {reason:?}, but {why}"),
            advice,
        ));
    }
    let pool = view.pool(&claim.pool_key()?).filter(|_| !reason.only_removes())?;
    let backoff = Pause::of_claim(view, pool, claim)?;
    Some(Blocker::new("ReplacementBlocked", format!("it is {reason:?}, but {backoff}"), make_room))
}

/// Adds to `found` what the claim's pool and the other claims show. A claim that should be
/// disrupted always gets a blocker.
pub(super) fn add_pool_blockers(
    view: &View,
    claim: &Claim,
    now: Timestamp,
    found: &mut Vec<Blocker>,
) {
    let node = view.nodes_of(claim).next().filter(|_| claim.has_reached(Stage::Initialized));
    let Some((node, key)) = node.zip(claim.pool_key()) else { return };
    let Some(pool) = view.pool(&key) else {
        let message = format!("its pool {} does not exist, so it is never replaced", key.name);
        return found.push(Blocker::new(
            "PoolNotFound",
            message,
            "Create the pool, or delete the claim.",
        ));
    };
    found.extend(readiness(pool));
    if let Some(paused) = pause(view, pool) {
        return found.push(paused);
    }
    let Some(reason) = due(view, claim).filter(|_| !claim.is_leaving()) else { return };
    let backoff = Pause::of_pool(&pause::REPLACEMENTS, view, pool);
    if let Some(it) = backoff.filter(|it| now < it.until && !reason.only_removes()) {
        let message = format!("pool {} replaces no node for now, because {it}", pool.meta.name);
        let advice = "Fix the cause. To end the back-off, run joiner retry.";
        found.push(Blocker::new("ReplacementsBackingOff", message, advice));
    }
    if !blockers::is_inevitable(claim, reason, now) {
        found.extend(budget(&BudgetUsage::of(view, pool, now), pool, node, reason, now));
    }
    let missing = delete_first::missing(view, pool, now);
    if missing > 0 {
        let message = format!(
            "{missing} nodes of its pool were deleted first, and count against the budgets until they are replaced"
        );
        found.push(Blocker::new(
            "AwaitingReplacement",
            message,
            "Explain a pending pod, or the pool.",
        ));
    }
    let nominated = claim.annotated_time(keys::NOMINATED_UNTIL);
    if let Some(until) = nominated.filter(|_| blockers::is_nominated(claim, now)) {
        let message = format!("it is {reason:?}, but pods are expected on it until {until:.0}");
        found.push(Blocker::new("Nominated", message, "Wait."));
    }
    if found.is_empty() {
        let advice = match reason {
            DisruptionReason::Empty => {
                "An empty node stays for its pool's delay, for a pending pod that fits on it, and for its node group's minimum. Otherwise check that joiner-disruption runs and leads."
            }
            _ => {
                "Look for the provider's error in a DriftUnknown event, and check that joiner-disruption runs and leads, with the provider of this claim's class."
            }
        };
        let message = format!("it is {reason:?}, but has not been chosen for disruption");
        found.push(Blocker::new("NotChosen", message, advice));
    }
}

pub(super) fn pause(view: &View, pool: &Pool) -> Option<Blocker> {
    let message = format!(
        "pool {} is paused, so none of its nodes is disrupted, expired or repaired",
        pool.meta.name
    );
    let paused = controls::is_paused(view, pool)
        .then(|| Blocker::new("Paused", message, "Run joiner resume once the incident is over."));
    let advice = "Wait. Joiner drops the record after 15 minutes, and disrupts no node until then.";
    paused.or_else(|| Some(Blocker::new("RecordUnreadable", budget::hold(view, pool)?, advice)))
}

fn readiness(pool: &Pool) -> Option<Blocker> {
    let (conditions, name) = (&pool.status.conditions, &pool.meta.name);
    if conditions.is_true("Ready") {
        return None;
    }
    let mut failed =
        [Pool::VALID, Pool::CLASS_READY].into_iter().filter_map(|it| conditions.get(it));
    let cause = failed.find(|it| it.status == lifecycle_core::ConditionStatus::False);
    Some(match cause.and_then(|it| it.message.as_deref()) {
        Some(why) => Blocker::new(
            "PoolNotReady",
            format!("its pool {name} is not Ready: {why}"),
            "Fix the pool. Until then it launches no replacement.",
        ),
        None => Blocker::new(
            "PoolNotTaken",
            format!("no provisioning controller has taken its pool {name}"),
            "Check that joiner-provisioning runs and leads, with the provider of the pool's class.",
        ),
    })
}

/// The budget that keeps one of the pool's nodes, if it keeps all that should be disrupted.
pub(super) fn pool_budget(view: &View, pool: &Pool, now: Timestamp) -> Option<Blocker> {
    let (usage, mut first) = (BudgetUsage::of(view, pool, now), None);
    let waiting = view.claims_in(&pool.key()).filter(|it| !it.is_leaving());
    for (node, reason) in waiting.filter_map(|it| view.nodes_of(it).next().zip(due(view, it))) {
        // Every node of one reason and readiness has the same answer.
        if first.as_ref().is_none_or(|(kind, _)| *kind != (reason, node.is_ready())) {
            let blocker = budget(&usage, pool, node, reason, now)?;
            first.get_or_insert(((reason, node.is_ready()), blocker));
        }
    }
    first.map(|(_, blocker)| blocker)
}

pub(super) fn budget(
    usage: &BudgetUsage,
    pool: &Pool,
    node: &Node,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<Blocker> {
    let allowance = match usage.allowance(pool, reason, now) {
        Ok(allowance) if usage.counted_for(node, reason) < allowance => return None,
        Ok(allowance) => allowance,
        Err(why) => {
            let advice = "Fix that budget. Until then no node is disrupted.";
            return Some(Blocker::new("InvalidBudget", why, advice));
        }
    };
    let end = usage.window_end(pool, node, reason, now);
    let message = format!(
        "the budgets of pool {} allow {allowance} {reason:?} nodes at once{}, and {} are leaving or not Ready",
        pool.meta.name,
        end.map(|end| format!(" until {end:.0}")).unwrap_or_default(),
        usage.spent
    );
    Some(Blocker::new("DisruptionBudget", message, "Wait, or raise the pool's budget."))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        inspect::claim::blockers,
        rules::pause::Failure,
        testing::{self, *},
    };

    fn explain(pool_patch: Value, claim_patch: Value) -> String {
        let ready = json!({"status": {"conditions": [condition("Ready", "True", 60)]}});
        let conditions = ["Launched", "Registered", "Initialized", "Drifted"];
        let drifted =
            json!({"status": {"conditions": conditions.map(|it| condition(it, "True", 60))}});
        let fixture = Fixture::new([
            with(pool("default", ready), pool_patch),
            with(claim_at(Stage::Initialized, "a", drifted), claim_patch),
            testing::node("a", json!({})),
        ]);
        let (claim, view) = (fixture.claim("a"), fixture.cluster.view());
        let mut found = blockers(&view, &claim, NOW);
        add_pool_blockers(&view, &claim, NOW, &mut found);
        found.iter().map(|it| format!("{}: {}\n", it.reason, it.message)).collect()
    }

    #[test]
    fn a_claim_that_should_be_replaced_always_has_a_blocker_that_says_what_to_wait_for() {
        let none = || json!({});
        let backoff = |failure, why| {
            let it = Pause::after(None, failure, why, (0, None), NOW);
            annotated(keys::REPLACEMENT_BACKOFF, json!(it))
        };
        let answer = |answer| {
            annotated(
                keys::DISRUPTION,
                json!({"reason": "Drifted", "since": NOW, "answer": answer}),
            )
        };
        let status = |conditions| json!({"status": {"conditions": conditions}});
        let budgets = |budgets| json!({"spec": {"disruption": {"budgets": budgets}}});
        let window = |schedule| json!({"nodes": "0", "schedule": schedule, "duration": "2h"});
        let no_class =
            with(condition(Pool::CLASS_READY, "False", 1), json!({"message": "no class"}));
        let undrifted = || {
            status(json!([
                condition("Launched", "True", 1),
                condition("Registered", "True", 1),
                condition("Initialized", "True", 1)
            ]))
        };
        let launched = status(json!([condition("Launched", "True", 1)]));
        let timed_out = with(annotated(keys::FAILURE, "registration_timeout"), deleted(1));
        // The time is 08:00:00.
        for (pool, claim, expected) in [
            (none(), none(), "NotChosen: it is Drifted, but"),
            (none(), answer(json!({"blocked": "limit reached"})), "is blocked: limit reached"),
            (none(), answer(json!({})), "AwaitingReplacement: the last checks"),
            (
                none(),
                backoff(Failure::ReplacementBlocked, "limit reached"),
                "limit reached; the back-off ends at 2027-01-15T08:00:10Z",
            ),
            (
                backoff(Failure::ReplacementDrifted, "b drifted"),
                none(),
                "because b drifted; the back-off ends at 2027-01-15T08:05:00Z",
            ),
            (budgets(json!([window("0 7 * * *")])), none(), "once until 2027-01-15T09:00:00Z,"),
            (budgets(json!([window("0 7,9 * * *")])), none(), "once until 2027-01-15T11:00:00Z,"),
            (budgets(json!([window("0 * * * *")])), none(), "0 Drifted nodes at once, and"),
            (budgets(json!([window("0 7 * * *"), {"nodes": "0"}])), none(), "at once, and"),
            (status(json!([no_class])), undrifted(), "its pool default is not Ready: no class"),
            (status(json!([])), undrifted(), "PoolNotTaken"),
            (json!({"metadata": {"name": "other"}}), undrifted(), "PoolNotFound"),
            (none(), with(launched, timed_out), "the machine fake://a never registered"),
        ] {
            let text = explain(pool, claim);
            assert!(text.contains(expected), "{expected:?} is not in {text:?}");
        }
        assert_eq!(explain(none(), undrifted()), "");
    }
}
