//! Decides which pods leave a node next.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionBudget, Pod, Protection, keys};

use super::{
    availability::{SUCCESSOR_WAIT, Terms},
    deadline,
    interruption::is_imminent,
    workloads,
};
use crate::runtime::{age, time_left};

/// A pod that has not stopped this long after its grace period is stuck, and is not awaited.
const STUCK_AFTER: Duration = Duration::from_mins(1);
/// A pod that tolerates the drain's taint may be bound to its node again and again. Those that are
/// created this long into the drain are left there.
const LATE_ARRIVAL: Duration = Duration::from_mins(2);
/// How long a pod gets when the deadline has passed.
const LAST_GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(crate) struct Drain {
    /// The pods that the drain waits for.
    pub(crate) awaited: Vec<Arc<Pod>>,
    /// Those to evict now.
    pub(crate) evict: Vec<Arc<Pod>>,
    /// Those that the deadline forces out, with the seconds that each gets.
    pub(crate) delete: Vec<(Arc<Pod>, u32)>,
    /// Those of the current tier that an annotation protects.
    pub(crate) protected: Vec<Arc<Pod>>,
}

/// Whether the pod holds up the drain of `claim` until someone changes it or its budgets.
pub(crate) fn is_stuck(
    view: &View,
    claim: &Claim,
    terms: &Terms,
    pod: &Pod,
    now: Timestamp,
) -> bool {
    let has_deadline = claim.spec.termination_grace_period.is_some()
        || claim.meta.is_deleting() && deadline::own(claim).is_some()
        || is_imminent(claim, now);
    if has_deadline || pod.meta.is_deleting() || stays(pod, terms, now) {
        return false;
    }
    matches!(pod.protection(now), Protection::Active(_))
        || match DisruptionBudget::refusing(pod, view.budgets_of(pod))[..] {
            [] => false,
            [only] => {
                only.always_blocks(pod)
                    && (terms.follows_karpenter || !workloads::surges(view, pod))
                    || is_long(claim, now) && is_long_ago(only.refuses_since(), now)
            }
            _ => true,
        }
}

/// Whether the claim's drain has outlasted any wait for a successor. It may then be held for ever, so
/// nothing waits for its end.
pub(crate) fn is_long(claim: &Claim, now: Timestamp) -> bool {
    is_long_ago(claim.meta.deleted, now)
}

fn is_long_ago(time: Option<Timestamp>, now: Timestamp) -> bool {
    time.is_some_and(|it| age(it, now) >= SUCCESSOR_WAIT)
}

/// Whether a drain leaves this pod where it is.
pub(crate) fn stays(pod: &Pod, terms: &Terms, now: Timestamp) -> bool {
    let times = terms.began.zip(pod.meta.created);
    let is_late = times.is_some_and(|(began, at)| time_left(began, LATE_ARRIVAL, at).is_none());
    pod.is_static()
        || tolerates_drain(pod) && (pod.is_daemon() || terms.follows_karpenter || is_late)
        || pod.meta.deleted.is_some_and(|due| time_left(due, STUCK_AFTER, now).is_none())
}

pub(crate) fn tolerates_drain(pod: &Pod) -> bool {
    keys::disrupted_taint().is_tolerated_by(&pod.spec.tolerations)
}

/// Workloads go before the daemons that serve them, and critical pods after both. A pod that names
/// the drain's taint asks to be the last.
fn tier(pod: &Pod) -> (bool, bool, bool) {
    let is_last = pod.spec.tolerations.iter().any(|it| it.key == keys::DISRUPTED);
    (is_last, pod.spec.is_critical, pod.is_daemon())
}

/// The grace to delete `pod` with, if waiting longer would carry it past `deadline`.
fn forced_grace(pod: &Pod, deadline: Timestamp, now: Timestamp) -> Option<u32> {
    let left = time_left(deadline, Duration::ZERO, now).unwrap_or_default();
    let grace = left.max(LAST_GRACE);
    let is_due = match pod.meta.deleted {
        // Stored times are cut to whole seconds, so one second over is no reason to repeat.
        Some(due) => {
            time_left(due, Duration::ZERO, now).is_some_and(|own| own > grace + LAST_GRACE)
        }
        None => left <= Duration::from_secs(pod.spec.grace_seconds.try_into().unwrap_or(0)),
    };
    is_due.then(|| grace.as_secs().try_into().unwrap_or(u32::MAX))
}

pub(crate) fn plan<'a>(
    pods: impl Iterator<Item = &'a Arc<Pod>>,
    terms: &Terms,
    now: Timestamp,
) -> Drain {
    let deadline = terms.deadline;
    let has_passed = |time: Option<Timestamp>, margin| {
        time.is_some_and(|time| time_left(time, margin, now).is_none())
    };
    let is_out_of_time = |pod: &Pod| {
        has_passed(deadline, Duration::ZERO) && has_passed(pod.meta.deleted, LAST_GRACE)
    };
    let awaited =
        pods.filter(|pod| !pod.is_finished() && !stays(pod, terms, now) && !is_out_of_time(pod));
    let mut drain = Drain { awaited: awaited.cloned().collect(), ..Drain::default() };
    let first_tier = drain.awaited.iter().map(|pod| tier(pod)).min();
    for pod in &drain.awaited {
        if let Some(grace) = deadline.and_then(|deadline| forced_grace(pod, deadline, now)) {
            drain.delete.push((pod.clone(), grace));
        } else if Some(tier(pod)) == first_tier && !pod.meta.is_deleting() {
            let is_protected = matches!(pod.protection(now), Protection::Active(_));
            if is_protected { &mut drain.protected } else { &mut drain.evict }.push(pod.clone());
        }
    }
    // The scheduler places their successors in about this order, and small pods fill gaps best.
    drain
        .evict
        .sort_by_key(|pod| Reverse(["cpu", "memory"].map(|it| pod.spec.requests.amount(it))));
    drain
}

pub(crate) fn held_by_annotation(pod: &Pod) -> String {
    format!("pod {} is protected by its annotation {}", pod.path(), keys::DO_NOT_DISRUPT)
}

/// Says which disruption budgets keep `pod` from being evicted right now, if any do.
pub(crate) fn held_by_budgets<'a>(
    pod: &Pod,
    budgets: impl Iterator<Item = &'a Arc<DisruptionBudget>>,
) -> Option<String> {
    let refusing = DisruptionBudget::refusing(pod, budgets);
    let mut names: Vec<_> = refusing.iter().map(|budget| budget.meta.name.as_str()).collect();
    names.sort_unstable();
    let state = match names.len() {
        0 => return None,
        1 => "is held by the PodDisruptionBudget",
        _ => "cannot be evicted under several PodDisruptionBudgets:",
    };
    Some(format!("pod {} {state} {}", pod.path(), names.join(", ")))
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// The words of the name say what the pod is like. Each has 30 s of grace.
    fn pod(name: &str) -> Arc<Pod> {
        let has = |word| name.split('-').any(|part| part == word);
        let owners = [("daemon", "apps/v1", "DaemonSet"), ("static", "v1", "Node")]
            .into_iter()
            .filter(|o| has(o.0));
        let protection = [("protected", "true"), ("timed", "120s"), ("typo", "yes")]
            .into_iter()
            .find(|p| has(p.0));
        let stored = json!({
            "metadata": {
                "name": name,
                "deletionTimestamp": has("deleting").then(|| at(110)),
                "ownerReferences": owners.map(|o| json!({"apiVersion": o.1, "kind": o.2})).collect::<Vec<_>>(),
                "annotations": protection.map_or(json!({}), |(_, value)| json!({keys::DO_NOT_DISRUPT: value})),
            },
            "spec": {
                "priorityClassName": if has("critical") { "system-node-critical" } else { "" },
                "tolerations": vec![json!({"operator": "Exists"}); has("tolerant").into()],
            },
            "status": {"phase": if has("finished") { "Succeeded" } else { "Running" }, "startTime": at(0)},
        });
        Arc::new(Pod::deserialize(stored).unwrap())
    }

    #[test]
    fn pods_leave_tier_by_tier_unless_the_deadline_is_near() {
        for (pods, deadline, now, expected) in [
            ("static tolerant-daemon finished", None, 100, "0 awaited"),
            ("tolerant daemon", None, 100, "2 awaited, evict tolerant"),
            ("web typo daemon critical", None, 100, "4 awaited, evict web, evict typo"),
            ("critical-daemon critical daemon", None, 100, "3 awaited, evict daemon"),
            ("critical-daemon critical", None, 100, "2 awaited, evict critical"),
            ("deleting daemon", None, 100, "2 awaited"),
            ("deleting daemon", None, 171, "1 awaited, evict daemon"),
            ("protected timed daemon", None, 100, "3 awaited"),
            ("protected timed daemon", None, 120, "3 awaited, evict timed"),
            ("protected critical", Some(131), 100, "2 awaited"),
            (
                "protected critical",
                Some(130),
                100,
                "2 awaited, delete protected in 30, delete critical in 30",
            ),
            ("deleting", Some(120), 100, "1 awaited"),
            ("deleting", Some(105), 100, "1 awaited, delete deleting in 5"),
            ("deleting web", Some(105), 112, "1 awaited, delete web in 1"),
        ] {
            let pods: Vec<_> = pods.split(' ').map(pod).collect();
            let drain = plan(
                pods.iter(),
                &Terms { deadline: deadline.map(at), ..Terms::default() },
                at(now),
            );
            let mut steps = vec![format!("{} awaited", drain.awaited.len())];
            steps.extend(drain.evict.iter().map(|pod| format!("evict {}", pod.meta.name)));
            steps.extend(
                drain
                    .delete
                    .iter()
                    .map(|(pod, grace)| format!("delete {} in {grace}", pod.meta.name)),
            );
            assert_eq!(steps.join(", "), expected);
        }
    }
}
