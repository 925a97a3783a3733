//! The API server enforces PodDisruptionBudgets and grace periods for evictions. This checks the
//! two ways to bypass them: deleting the pod, and deleting its machine.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    Checked, Checker, Kind, Machine, Object, Rule::PodBudgets, availability::is_released, broken,
};

/// A cloud's deadline that is further away than this forces nothing.
pub(crate) const NEAR: SignedDuration = SignedDuration::from_hours(1);
/// A machine that is still there this long after its deadline has outlived the notice.
const OUTLIVED: SignedDuration = SignedDuration::from_mins(5);

impl Checker {
    /// The deadline that the cloud had announced for the machine at the time `at`.
    pub(crate) fn notice(&self, machine: &Machine, at: Timestamp) -> Option<Timestamp> {
        let known = at - self.terms.staleness;
        let is_withdrawn = machine.notice_withdrawn.is_some_and(|it| it < known);
        // Joiner polls, so it may not know of a change yet.
        let former = machine.changed_notice.filter(|it| self.is_recent(it.1)).map(|it| it.0);
        let deadlines = machine.notice.filter(|_| !is_withdrawn).into_iter().chain(former);
        deadlines.filter(|deadline| known <= *deadline + OUTLIVED).min()
    }

    /// When the pods of a node must be gone, because its owner, its cloud or its repair says so.
    pub(crate) fn deadline(&self, node: &str) -> Option<Timestamp> {
        let (machine, tracked) = self.tracked_claim_of(node)?;
        let deleted = tracked.claim.time("/metadata/deletionTimestamp").unwrap_or(self.now);
        let period = tracked.claim.duration("/spec/terminationGracePeriod");
        let notice = self.notice(machine, deleted).or_else(|| self.notice(machine, self.now));
        let notice = notice.filter(|it| *it <= self.now + NEAR);
        let is_repaired =
            self.terms.repairs && machine.was_unhealthy_since(deleted - self.terms.staleness);
        [period.map(|it| deleted + it), notice, is_repaired.then_some(deleted)]
            .into_iter()
            .flatten()
            .min()
    }

    /// A pod may be deleted just early enough to have its grace by the deadline.
    pub(crate) fn check_pod_deletion(&mut self, name: &str) -> Checked {
        let pod = self.placed.get(name).cloned().unwrap_or_default();
        let grace = pod.duration("/spec/terminationGracePeriodSeconds").unwrap_or_default();
        if self.deadline(pod.host()).is_some_and(|deadline| self.now + grace >= deadline) {
            self.forced_pods += 1;
            return Ok(());
        }
        // A pod that has left its ReplicaSet goes with its Deployment's others.
        let is_surplus = |pod: &Value| {
            let is_wanted = self.siblings(pod).any(|it| !it.is_deleting() && !is_released(it));
            is_released(pod) && (!is_wanted || self.is_recent(self.last_input))
        };
        if self.objects.get(Kind::Pod, name).is_some_and(|it| is_surplus(it)) {
            return Ok(());
        }
        let detail = format!("the pod {name} was deleted, not evicted");
        broken(PodBudgets, self.subject_of(pod.host()), detail)
    }

    pub(crate) fn check_drained(&self, node: &str, event: &str) -> Checked {
        let Some((machine, tracked)) = self.tracked_claim_of(node) else { return Ok(()) };
        if machine.was_reclaimed || self.deadline(node).is_some_and(|it| it <= self.now) {
            return Ok(());
        }
        // Nothing can keep a scheduler with a stale cache from binding a pod after the drain.
        let came_in_time = |pod: &Value| {
            let placed = self.placed.get(pod.name()).map(|pod| pod.revision());
            tracked.deleted_at.is_none_or(|deleted_at| placed < Some(deleted_at))
        };
        let has_grace_left =
            |pod: &Value| pod.time("/metadata/deletionTimestamp").is_none_or(|it| self.now < it);
        match self.objects.workloads_on(node).find(|pod| came_in_time(pod) && has_grace_left(pod)) {
            Some(pod) => {
                let detail = format!("the pod {} still ran on {node} when {event}", pod.name());
                broken(PodBudgets, &machine.claim_uid, detail)
            }
            None => Ok(()),
        }
    }

    /// Whether its owner has said that the pod may not be evicted now.
    pub(crate) fn is_protected(&self, pod: &Value) -> bool {
        let refuses = |budget: &Value| {
            budget.at("/spec/selector").selects(pod) && budget.at("/status/disruptionsAllowed") == 0
        };
        pod.annotation(crate::keys::DO_NOT_DISRUPT).is_some()
            || self.objects.all(Kind::PodDisruptionBudget).any(|it| refuses(it))
    }
}
