//! A move that Joiner chooses takes no workload to zero, and fails no Job.

use jiff::SignedDuration;
use serde_json::Value;

use crate::{Checked, Checker, Kind, Object, Rule::Availability, broken, keys::DISRUPTION_MARK};

/// The documented waits of a drain that must end.
const SUCCESSOR_WAIT: SignedDuration = SignedDuration::from_mins(30);
const JOB_WAIT: SignedDuration = SignedDuration::from_hours(4);
const UNREPLACED_WAIT: SignedDuration = SignedDuration::from_mins(1);

fn is_up(pod: &Value) -> bool {
    pod.is("Ready") && !pod.is_deleting()
}

fn is_saving(mark: &str) -> bool {
    ["Empty", "Underutilized"].iter().any(|it| mark.contains(it))
}

pub(crate) fn is_released(pod: &Value) -> bool {
    pod.annotation("joiner/released-from").is_some()
}

impl Checker {
    /// The pods of one workload share the label `app`.
    pub(crate) fn siblings<'a>(&'a self, pod: &'a Value) -> impl Iterator<Item = &'a Value> {
        let all = self.objects.all(Kind::Pod).map(|it| &**it);
        all.filter(|it| it.label("app") == pod.label("app") && it.uid() != pod.uid())
    }

    /// Whether the drain only saves money, and so waits for other pods however long they take.
    pub(crate) fn awaits_siblings(&self, pod: &Value) -> bool {
        let Some((_, tracked)) = self.tracked_claim_of(pod.host()) else { return false };
        let others: Vec<_> = self.siblings(pod).map(is_up).collect();
        let is_stateful = pod.controller()["kind"] == "StatefulSet";
        is_saving(tracked.claim.annotation(DISRUPTION_MARK).unwrap_or_default())
            && !self.objects.has_lost_pool(&tracked.claim)
            && match is_stateful {
                // A set that was scaled to one meanwhile cannot start the successor first.
                true => others.contains(&false) || others.is_empty(),
                false => others.contains(&false) && !others.contains(&true),
            }
    }

    /// Notes when a workload loses a pod in another way than by an eviction.
    pub(crate) fn note_loss(&mut self, before: Option<&Value>, pod: &Value, is_gone: bool) {
        let is_lost = before.is_some_and(is_up) && (is_gone || !is_up(pod));
        if is_lost && self.last_evicted != pod.uid() {
            self.losses.insert(pod.label("app").unwrap_or_default().into(), self.now);
        }
    }

    /// Must be called before the eviction is applied.
    pub(crate) fn check_eviction(&mut self, name: &str) -> Checked {
        let Some(pod) = self.objects.get(Kind::Pod, name).cloned() else { return Ok(()) };
        self.last_evicted = pod.uid().into();
        let Some((machine, tracked)) = self.tracked_claim_of(pod.host()) else { return Ok(()) };
        let (claim, app) = (&*tracked.claim, pod.label("app").unwrap_or_default());
        let mark = claim.annotation(DISRUPTION_MARK).unwrap_or_default();
        let is_chosen =
            (!mark.is_empty() || tracked.has_expired) && !self.objects.has_lost_pool(claim);
        let is_sound = !machine.was_unhealthy_since(self.now - self.terms.staleness)
            && self.losses.get(app).is_none_or(|at| !self.is_recent(*at));
        let is_due = self.deadline(pod.host()).is_some_and(|it| it <= self.now) && !is_saving(mark);
        if !is_chosen || !is_sound || is_due || !pod.is_workload() || !is_up(&pod) {
            return Ok(());
        }
        let pool = self.objects.pool_of(claim);
        let only_saves = is_saving(mark)
            && pool.is_none_or(|it| !crate::pool_spec::is_expired(claim, it, self.now))
            && machine.notice.is_none();
        let waited =
            claim.time("/metadata/deletionTimestamp").map(|it| self.now.duration_since(it));
        let has_waited = |wait| !only_saves && waited.is_some_and(|it| it >= wait);
        let mut budgets = self.objects.all(Kind::PodDisruptionBudget);
        let has_budget = budgets.any(|it| it.at("/spec/selector").selects(&pod));
        let others: Vec<_> = self.siblings(&pod).collect();
        let is_stateful = pod.controller()["kind"] == "StatefulSet";
        let is_unreplaced = ["OverLimit", "blocked"].iter().any(|it| mark.contains(it))
            || pool.is_some_and(|it| it.annotation("joiner/replacement").is_some());
        let harm = if pod.text("/spec/restartPolicy") == "Never" {
            (!has_waited(JOB_WAIT)).then_some("before it had finished")
        } else if has_budget && !is_released(&pod)
            || has_waited(if is_unreplaced { UNREPLACED_WAIT } else { SUCCESSOR_WAIT })
            || self.is_recent(self.last_input) && others.is_empty()
            || is_stateful && others.is_empty() && !only_saves
        {
            None
        } else if is_stateful
            && !others.iter().all(|it| is_up(it))
            && !self.is_recent(self.last_input)
        {
            Some("while another pod of its StatefulSet was down")
        } else {
            (!others.iter().any(|it| is_up(it))).then_some("as the last Ready one of its workload")
        };
        harm.map_or(Ok(()), |harm| {
            broken(Availability, app, format!("the pod {name} was evicted {harm}"))
        })
    }
}
