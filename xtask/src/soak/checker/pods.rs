//! Every pod here has a disruption budget, and the API server holds evictions to it. That leaves
//! two ways around: deleting the pod, and taking its machine away.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::{Checker, Rule::PodBudgets, Verdict, broken};
use crate::soak::objects::Object;

fn deadline(claim: &Value) -> Option<Timestamp> {
    let period: SignedDuration = claim.text("/spec/terminationGracePeriod").parse().ok()?;
    Some(claim.text("/metadata/deletionTimestamp").parse::<Timestamp>().ok()? + period)
}

impl Checker {
    /// A pod may be deleted just early enough to have its grace by the deadline.
    pub(super) fn check_pod_deletion(&mut self, name: &str) -> Verdict {
        let pod = self.placed.get(name).cloned().unwrap_or_default();
        let grace = pod["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap_or_default();
        let deadline = self.life_of(pod.host()).and_then(|(_, life)| deadline(&life.claim));
        if deadline.is_some_and(|deadline| self.now + SignedDuration::from_secs(grace) >= deadline)
        {
            self.forced_pods += 1;
            return Ok(());
        }
        broken(
            PodBudgets,
            self.subject_of(pod.host()),
            format!("the pod {name} was deleted, not evicted"),
        )
    }

    pub(super) fn check_drained(&self, node: &str, event: &str) -> Verdict {
        let Some((machine, life)) = self.life_of(node) else { return Ok(()) };
        if machine.was_reclaimed
            || deadline(&life.claim).is_some_and(|deadline| deadline <= self.now)
        {
            return Ok(());
        }
        // Nothing can keep a scheduler with a stale cache from binding a pod after the drain.
        let came_in_time = |pod: &Value| {
            let placed = self.placed.get(pod.name()).map(|pod| pod.revision());
            life.condemned.is_none_or(|condemned| placed < Some(condemned))
        };
        match self.objects.pods_on(node).find(|pod| came_in_time(pod)) {
            Some(pod) => {
                let detail = format!("the pod {} still ran on {node} when {event}", pod.name());
                broken(PodBudgets, &machine.claim_uid, detail)
            }
            None => Ok(()),
        }
    }
}
