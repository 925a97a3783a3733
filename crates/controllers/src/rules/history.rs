//! What Joiner has launched and removed in a pool, and when the pool was paused.
//!
//! A claim shows when and why it was launched for as long as it exists. Its launch is therefore stored
//! only with its removal, in the write that the bill needs anyway.

use std::{cmp::Reverse, collections::BTreeMap};

use cloudprovider::RepairPolicy;
use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, OfferingId, Pod, Pool, Stage, keys};
use lifecycle_core::text::one_line;
use serde::{Deserialize, Serialize};

use super::{bill::rounded, delete_reason, pods_of};
use crate::{hash::HashSet, store::Record};

pub(crate) const HISTORY: Record<StoredHistory> = Record::new(keys::HISTORY);
pub(crate) const LAUNCH_REASON: Record<Cause> = Record::new(keys::LAUNCH_REASON);

/// These bound the record's size: the entries that name their node, and the totals of older ones.
const MAX_ENTRY_BYTES: usize = 128 * 1024;
const MAX_TOTALS: usize = 300;
const MAX_WORKLOADS: usize = 5;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Why a node came or went, and the pods that it was for or that had to leave it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Cause {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) reason: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pods: usize,
    /// How many of the pods each of the largest workloads has, by its `namespace/name`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) workloads: BTreeMap<String, usize>,
}

impl Cause {
    pub(crate) fn new<'a>(reason: String, pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let mut counts = BTreeMap::<_, usize>::new();
        for pod in pods {
            let name = pod.workload().map_or(&*pod.meta.name, |it| it.name);
            *counts.entry((&pod.meta.namespace, name)).or_default() += 1;
        }
        let (pods, mut largest) = (counts.values().sum(), Vec::from_iter(counts));
        largest.sort_by_key(|(_, count)| Reverse(*count));
        let workloads = largest.into_iter().take(MAX_WORKLOADS);
        let workloads = workloads.map(|((namespace, name), count)| {
            (one_line(&format!("{namespace}/{name}"), 200), count)
        });
        Self { reason, pods, workloads: workloads.collect() }
    }
}

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Action {
    #[default]
    Launched,
    Removed,
    Paused,
    Resumed,
}

/// One launch, removal or pause, or an hour's total of the launches or removals with one reason.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Entry {
    pub(crate) time: Timestamp,
    pub(crate) action: Action,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) claim: String,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) node: String,
    /// How many nodes it stands for.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) nodes: usize,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) offering: Option<OfferingId>,
    /// Those nodes' price per hour.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) price: Option<f64>,
    #[serde(flatten)]
    pub(crate) cause: Cause,
}

impl Entry {
    /// `None` until the claim has a machine.
    pub(crate) fn launch(claim: &Claim) -> Option<Self> {
        claim.provider_id()?;
        let unknown = || Cause { reason: "Unknown".into(), ..Cause::default() };
        let mut cause = LAUNCH_REASON.on(&claim.meta).ok().unwrap_or_else(unknown);
        // Anyone can write an annotation, and a reason is kept in the totals.
        cause.reason.retain(|it| it.is_ascii_alphanumeric());
        cause.reason.truncate(30);
        Some(Self {
            time: claim.reached_at(Stage::Launched).or(claim.meta.created)?,
            action: Action::Launched,
            claim: claim.meta.name.clone(),
            node: claim.status.node_name.clone(),
            nodes: 1,
            offering: claim.offering(),
            price: None,
            cause,
        })
    }

    /// The launch and the removal of a claim whose deletion has begun, or that went without one.
    pub(crate) fn life(
        view: &View,
        claim: &Claim,
        policies: &[RepairPolicy],
        now: Timestamp,
    ) -> Option<[Self; 2]> {
        let launch = Self::launch(claim)?;
        let nodes: Vec<_> = view.nodes_of(claim).cloned().collect();
        let reason = format!("{:?}", delete_reason::of(Some(claim), &nodes, policies));
        let moved = pods_of(view, claim).filter(|it| it.is_reschedulable());
        let cause = Cause::new(reason, moved.map(|it| &**it));
        let time = claim.meta.deleted.unwrap_or_else(|| cut_to(1, now));
        Some([launch.clone(), Self { time, action: Action::Removed, cause, ..launch }])
    }

    pub(crate) fn pause(is_paused: bool, now: Timestamp) -> Self {
        let action = if is_paused { Action::Paused } else { Action::Resumed };
        Self { time: cut_to(1, now), action, ..Self::default() }
    }
}

fn cut_to(seconds: i64, time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second() / seconds * seconds).unwrap_or(time)
}

/// The record `joiner/history`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StoredHistory {
    /// What no longer fits in `entries`, the oldest first.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) totals: Vec<Entry>,
    /// In the order in which they were stored.
    pub(crate) entries: Vec<Entry>,
    /// The time of the last removal in `totals`, which no longer names the claim.
    #[serde(skip_serializing_if = "is_default")]
    summed_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    is_paused: bool,
}

impl StoredHistory {
    /// Adds what it lacks of `seen`, and of the pool's claims that are being deleted.
    pub(crate) fn add(
        &mut self,
        (view, pool): (&View, &Pool),
        seen: impl IntoIterator<Item = Entry>,
        policies: &[RepairPolicy],
        price: impl Fn(&OfferingId) -> Option<f64>,
    ) {
        let (key, summed_until) = (pool.key(), self.summed_until);
        let deleting = view.claims_in(&key).filter(|it| it.meta.deleted > summed_until);
        let deleting = deleting.filter_map(|it| Entry::life(view, it, policies, it.meta.deleted?));
        let id = |it: &Entry| (it.claim.clone(), it.action, it.time);
        let mut known: HashSet<_> = self.entries.iter().map(id).collect();
        for entry in seen.into_iter().chain(deleting.flatten()) {
            let is_new = match entry.action {
                Action::Paused => !std::mem::replace(&mut self.is_paused, true),
                Action::Resumed => std::mem::replace(&mut self.is_paused, false),
                Action::Launched | Action::Removed => known.insert(id(&entry)),
            };
            if is_new {
                let price = entry.offering.as_ref().and_then(&price);
                self.entries.push(Entry { price, ..entry });
            }
        }
    }

    /// Sums up the oldest entries by the hour, and drops the oldest totals, until it is small enough.
    pub(crate) fn bounded(mut self) -> Self {
        let mut bytes = 0;
        let is_beyond = |it: &Entry| {
            bytes += serde_json::to_string(it).map_or(0, |text| text.len() + 1);
            bytes > MAX_ENTRY_BYTES
        };
        let Some(last) = self.entries.iter().rposition(is_beyond) else { return self };
        let mut totals = BTreeMap::<_, Entry>::new();
        for old in self.totals.drain(..).chain(self.entries.drain(..=last)) {
            let Entry { time, action, nodes, price, cause: Cause { reason, pods, .. }, .. } = old;
            self.summed_until = self.summed_until.max((action == Action::Removed).then_some(time));
            // A pause keeps its time.
            let time = if nodes == 0 { time } else { cut_to(3600, time) };
            let total = totals.entry((time, action, reason.clone())).or_default();
            (total.time, total.action, total.cause.reason) = (time, action, reason);
            total.nodes = total.nodes.saturating_add(nodes);
            total.cause.pods = total.cause.pods.saturating_add(pods);
            total.price = total.price.into_iter().chain(price).reduce(|a, b| rounded(a + b));
        }
        let surplus = totals.len().saturating_sub(MAX_TOTALS);
        Self { totals: totals.into_values().skip(surplus).collect(), ..self }
    }

    /// Since when it is complete, if it has had to drop something.
    #[cfg(feature = "cli")]
    pub(crate) fn start(&self) -> Option<Timestamp> {
        self.totals.first().filter(|_| self.totals.len() >= MAX_TOTALS).map(|it| it.time)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{store, testing::*};

    fn add(history: &mut StoredHistory, fixture: &Fixture, seen: Vec<Entry>) {
        history.add((&fixture.cluster.view(), &fixture.pool("default")), seen, &[], |_| Some(0.25));
    }

    #[test]
    fn a_removal_and_a_pause_are_added_once_however_often_they_are_seen() {
        let reason = annotated(keys::LAUNCH_REASON, json!({"reason": "PendingPods", "pods": 2}));
        let drifted = annotated(keys::DISRUPTION, json!({"reason": "Drifted", "since": NOW}));
        let fixture = Fixture::new([
            pool("default", json!({})),
            claim_at(Stage::Initialized, "a", with(with(reason, drifted), deleted(5))),
            node("a", json!({})),
            pod("web", "a", json!({})),
            pod("done", "a", json!({"status": {"phase": "Succeeded"}})),
            claim_at(Stage::Initialized, "stays", json!({})),
            claim("never-launched", deleted(5)),
        ]);
        let mut history = StoredHistory::default();
        for is_paused in [false, true, true, false, false] {
            add(&mut history, &fixture, vec![Entry::pause(is_paused, NOW)]);
        }
        let offering = json!({"instanceType": "small", "zone": "zone-a", "capacityType": "spot"});
        let of_node =
            json!({"claim": "a", "node": "a", "nodes": 1, "offering": offering, "price": 0.25});
        let expected = json!({"entries": [
            with(of_node.clone(), json!({"time": ago(60), "action": "launched", "reason": "PendingPods", "pods": 2})),
            with(of_node, json!({"time": ago(5), "action": "removed", "reason": "Drifted", "pods": 1, "workloads": {"default/web": 1}})),
            {"time": NOW, "action": "paused"},
            {"time": NOW, "action": "resumed"},
        ]});
        assert_eq!(json!(history), expected);
        assert_eq!(serde_json::from_value::<StoredHistory>(expected).unwrap(), history);
    }

    #[test]
    fn it_stays_bounded_and_counts_each_removal_once_until_it_drops_the_oldest() {
        for (seed, seconds_apart) in [(1, 0), (2, 20), (3, 4000)] {
            let random = &mut fastrand::Rng::with_seed(seed);
            let fixture = Fixture::new([pool("default", json!({}))]);
            let mut history = StoredHistory::default();
            for batch in (0..8).rev() {
                let mut seen = Vec::new();
                for index in (batch * 60..(batch + 1) * 60).rev() {
                    let name = format!("{index}{}", "x".repeat(random.usize(..240)));
                    let reason = "\"A\u{1}".repeat(random.usize(..3) * 100);
                    let reason = annotated(keys::LAUNCH_REASON, json!({"reason": reason}));
                    let patch = with(reason, deleted(index * seconds_apart));
                    fixture.put(claim_at(Stage::Initialized, &name, patch));
                    let life =
                        Entry::life(&fixture.cluster.view(), &fixture.claim(&name), &[], NOW);
                    seen.extend(life.unwrap());
                }
                add(&mut history, &fixture, seen);
                history = history.bounded();
                assert!(json!(history).to_string().len() <= store::MAX_BYTES);
            }
            let all = history.totals.iter().chain(&history.entries);
            let removed = all.filter(|it| it.action == Action::Removed);
            let (nodes, price) =
                removed.fold((0, 0.0), |sum, it| (sum.0 + it.nodes, sum.1 + it.price.unwrap()));
            assert!(history.entries.last().unwrap().claim.starts_with('0'));
            match seconds_apart {
                4000 => assert!(history.totals.len() == MAX_TOTALS && nodes < 480),
                _ => assert_eq!((nodes, price, history.totals.is_empty()), (480, 120.0, false)),
            }
        }
    }
}
