//! How long a pool, and each pod whose claims have failed, must wait for the next launch.
//!
//! Pods have their own counts. Otherwise other pods' successes would keep resetting the wait for a
//! pod that no node suits, and that pod's failures would keep the others waiting.

use std::{collections::BTreeMap, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{OfferingId, Pod, Pool, keys};
use lifecycle_core::text::one_line;
use serde::{Deserialize, Serialize};

use super::{
    generations::generations,
    planned_pods::{id_of, workload_of},
};
use crate::{
    runtime::age,
    store::{Record, clamp},
};

const FIRST_WAIT: Duration = Duration::from_secs(5);
const LONGEST_WAIT: Duration = Duration::from_mins(15);
/// The first wait of a pod that the scheduler kept off a new, empty node.
const REFUSED_WAIT: Duration = Duration::from_hours(1);
/// How often a pod may lose its room to other pods before it waits.
const FREE_TRIES: u32 = 4;
/// No wait is longer. Failures are forgotten after twice as long.
const DAY: Duration = Duration::from_hours(24);
const AVOID_FOR: Duration = Duration::from_hours(1);
/// These bound the record's size. Pods beyond the limit still wait with their pool.
const MAX_PODS: usize = 500;
const MAX_AVOIDED: usize = 32;

pub(crate) const LAUNCH_BACKOFF: Record<LaunchBackoff> = Record::new(keys::LAUNCH_BACKOFF);

/// The waits of a pool and of its claims' pods.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct LaunchBackoff {
    /// The sum of the pool's and its node class's generations, so that an edit of either ends the wait.
    generation: i64,
    /// How many times in a row the pool's claims have failed.
    pub(crate) failures: u32,
    pub(crate) until: Timestamp,
    /// Of the last failure.
    pub(crate) reason: String,
    pub(crate) message: String,
    /// By the ID of a pod, or of a workload whose pods were thrown out.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pods: BTreeMap<String, PodBackoff>,
    /// The offerings on which claims did not come up, the latest last.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) avoid: Vec<OfferingId>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PodBackoff {
    pub(crate) failures: u32,
    pub(crate) until: Timestamp,
    #[serde(rename = "refused", skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_refused: bool,
}

/// What a failure is blamed on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Blame {
    /// The machine did not come up as it should.
    Machine,
    /// The node is sound, but Joiner now sees that none of its pods fits there.
    Plan,
    /// The node is sound and empty, and the scheduler keeps its pods off it.
    Scheduler,
    /// The node is in use, but these pods need another.
    Pods,
    /// Other pods have taken these pods' room on the node. That is usual while pods keep arriving.
    OtherPods,
}

impl Blame {
    pub(crate) fn leaves_node_in_use(self) -> bool {
        matches!(self, Self::Pods | Self::OtherPods)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Failure {
    pub(crate) blame: Blame,
    pub(crate) reason: &'static str,
    pub(crate) message: String,
    /// The IDs of the planned pods that still need a node.
    pub(crate) pods: Vec<String>,
    pub(crate) offering: Option<OfferingId>,
}

fn generation(view: &View, pool: &Pool) -> i64 {
    let (own, class) = generations(view, pool);
    own.saturating_add(class.unwrap_or(0))
}

/// `first`, doubled for each failure after the first one.
fn end(now: Timestamp, first: Duration, failures: u32, longest: Duration) -> Timestamp {
    let Some(doublings) = failures.checked_sub(1) else { return now };
    now.checked_add(first.saturating_mul(1 << doublings.min(20)).min(longest)).unwrap_or(now)
}

impl LaunchBackoff {
    pub(crate) fn of(view: &View, pool: &Pool) -> Option<Self> {
        LAUNCH_BACKOFF.of_pool(view, pool).ok()
    }

    /// What is left of the pool's record after edits and the passing of time.
    pub(crate) fn current(view: &View, pool: &Pool, now: Timestamp) -> Self {
        let (stored, generation) = (Self::of(view, pool), generation(view, pool));
        let stored =
            stored.filter(|it| it.generation == generation && age(it.until, now) < DAY * 2);
        let mut this = stored.unwrap_or(Self { generation, ..Self::default() });
        let longest = |first, failures| age(now, end(now, first, failures, DAY)).max(LONGEST_WAIT);
        clamp(&mut this.until, longest(FIRST_WAIT, this.failures), now);
        for pod in this.pods.values_mut() {
            let first = if pod.is_refused { REFUSED_WAIT } else { FIRST_WAIT };
            clamp(&mut pod.until, longest(first, pod.failures), now);
        }
        if this.failures == 0 && age(this.until, now) >= AVOID_FOR {
            this.avoid.clear();
        }
        this
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.failures == 0 && self.pods.is_empty() && self.avoid.is_empty()
    }

    /// Whether the pool may launch nothing now.
    pub(crate) fn holds_pool(&self, now: Timestamp) -> bool {
        self.failures > 0 && now < self.until
    }

    /// Whether the pool tries one machine at a time, because none has succeeded since a failure.
    pub(crate) fn is_on_trial(&self, now: Timestamp) -> bool {
        self.failures > 0 && age(self.until, now) < AVOID_FOR
    }

    /// The wait of the pod or of its workload, if it has not ended.
    pub(crate) fn holds_pod(&self, pod: &Pod, now: Timestamp) -> Option<&PodBackoff> {
        let ids = [id_of(pod)].into_iter().chain(workload_of(pod));
        ids.filter_map(|id| self.pods.get(id)).find(|it| now < it.until)
    }

    pub(crate) fn held_pods(&self, now: Timestamp) -> usize {
        self.pods.values().filter(|it| now < it.until).count()
    }

    /// When the waits that have not ended will end.
    pub(crate) fn ends(&self, now: Timestamp) -> impl Iterator<Item = Timestamp> {
        let of_pods = self.pods.values().map(|it| it.until);
        of_pods.chain(self.holds_pool(now).then_some(self.until)).filter(move |end| now < *end)
    }

    pub(crate) fn note_success(&mut self, now: Timestamp) {
        (self.failures, self.until) = (0, self.until.min(now));
    }

    /// While the pool `has_unused` nodes from earlier failures, each try adds to the bill, so the
    /// waits keep doubling beyond their usual limit.
    pub(crate) fn note_failure(&mut self, failure: Failure, has_unused: bool, now: Timestamp) {
        let Failure { blame, reason, message, pods, offering } = failure;
        let longest = if has_unused || blame != Blame::Machine { DAY } else { LONGEST_WAIT };
        let has_new_pod = pods.iter().any(|id| !self.pods.contains_key(id));
        let blames_pool = match blame {
            Blame::Machine => true,
            Blame::Plan | Blame::Scheduler => has_new_pod,
            Blame::Pods | Blame::OtherPods => false,
        };
        // Claims that fail during one wait were launched before it, so they count once.
        if blames_pool && !self.holds_pool(now) {
            self.failures = self.failures.saturating_add(1);
            self.until = end(now, FIRST_WAIT, self.failures, longest);
        }
        self.until = self.until.max(now);
        if !blame.leaves_node_in_use() || self.failures == 0 {
            (self.reason, self.message) = (reason.into(), one_line(&message, 600));
        }
        for id in pods {
            if self.pods.len() >= MAX_PODS && !self.pods.contains_key(&id) {
                continue;
            }
            let pod = self.pods.entry(id).or_default();
            let was_refused = std::mem::replace(&mut pod.is_refused, blame == Blame::Scheduler);
            let is_first_refusal = pod.is_refused && !was_refused;
            pod.failures = if is_first_refusal { 1 } else { pod.failures.saturating_add(1) };
            pod.until = match blame {
                Blame::Scheduler => end(now, REFUSED_WAIT, pod.failures, DAY),
                // An agent that starts a pod on each new node would take the room for ever.
                Blame::OtherPods => {
                    end(now, FIRST_WAIT, pod.failures.saturating_sub(FREE_TRIES), longest)
                }
                // Half the pool's wait, so that another pool gets the pod before this one does.
                _ => end(now, FIRST_WAIT, pod.failures - 1, longest),
            };
        }
        if let Some(offering) = offering {
            self.avoid.retain(|it| *it != offering);
            self.avoid.push(offering);
            self.avoid.drain(..self.avoid.len().saturating_sub(MAX_AVOIDED));
        }
    }

    /// A node has lost the predecessor of `pod` before it started. Each successor has another ID,
    /// so the failure counts for the workload, and once for each wait.
    pub(crate) fn note_thrown_out(&mut self, pod: &Pod, now: Timestamp) {
        let has_room = |id: &&str| self.pods.len() < MAX_PODS || self.pods.contains_key(*id);
        let Some(id) = workload_of(pod).filter(has_room) else { return };
        let workload = self.pods.entry(id.into()).or_default();
        if workload.until <= now {
            workload.failures = workload.failures.saturating_add(1);
            workload.until = end(now, FIRST_WAIT, workload.failures, LONGEST_WAIT);
        }
    }

    /// Forgets the pods that need no node any more.
    pub(crate) fn keep_pods(&mut self, is_waiting: impl Fn(&str) -> bool) {
        self.pods.retain(|id, _| is_waiting(id));
    }

    /// Why the pool launches nothing, or has had to wait.
    pub(crate) fn describe(&self) -> String {
        let Self { failures, until, message, .. } = self;
        format!("it is backing off until {until:.0}, after {failures} failed launches: {message}")
    }

    pub(crate) fn describe_pod(&self, pod: &PodBackoff) -> String {
        let (PodBackoff { failures, until, .. }, message) = (pod, &self.message);
        match pod.is_refused {
            true => format!(
                "the scheduler refused it a new, empty node, so it gets no other until {until:.0}"
            ),
            false => format!(
                "{failures} nodes were launched for it in vain, so it gets no other until {until:.0}: {message}"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::NOW;

    fn failure(blame: Blame, pod: &str) -> Failure {
        Failure {
            blame,
            reason: "",
            message: String::new(),
            pods: vec![pod.into()],
            offering: None,
        }
    }

    /// The pool's and the pod's waits, in seconds, after each of `count` failures in a row.
    fn waits(blame: Blame, has_unused: bool, succeeds: bool, count: usize) -> [Vec<u64>; 2] {
        let (mut it, mut now, mut waits) = (LaunchBackoff::default(), NOW, [vec![], vec![]]);
        for _ in 0..count {
            it.note_failure(failure(blame, "a"), has_unused, now);
            let ends = [it.until, it.pods["a"].until];
            waits.iter_mut().zip(ends).for_each(|(all, end)| all.push(age(now, end).as_secs()));
            now = ends[0].max(ends[1]);
            if succeeds {
                it.note_success(now);
            }
        }
        waits
    }

    #[test]
    fn waits_double_for_whatever_is_to_blame() {
        for (blame, succeeds, pool, pod) in [
            (Blame::Machine, false, [5, 10, 20, 40], [0, 5, 10, 20]),
            (Blame::Machine, true, [5, 5, 5, 5], [0, 5, 10, 20]),
            (Blame::Plan, false, [5, 0, 0, 0], [0, 5, 10, 20]),
            (Blame::Pods, false, [0, 0, 0, 0], [0, 5, 10, 20]),
            (Blame::OtherPods, false, [0, 0, 0, 0], [0, 0, 0, 0]),
            (Blame::Scheduler, false, [5, 0, 0, 0], [3600, 7200, 14400, 28800]),
        ] {
            assert_eq!(waits(blame, false, succeeds, 4), [pool, pod], "{blame:?} {succeeds}");
        }
        for (has_unused, longest) in [(false, 900), (true, 86_400)] {
            assert_eq!(waits(Blame::Machine, has_unused, false, 40)[0].last(), Some(&longest));
        }
    }

    #[test]
    fn failures_during_one_wait_count_once_and_the_record_stays_small() {
        let mut it = LaunchBackoff::default();
        for pod in 0..2 * MAX_PODS {
            it.note_failure(failure(Blame::Machine, &pod.to_string()), false, NOW);
        }
        assert_eq!((it.failures, it.pods.len()), (1, MAX_PODS));
    }
}
