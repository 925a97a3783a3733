//! What a move of consolidation stores on its claims and their pools.
//!
//! Every claim of a move has `joiner/move`. The first of them, the *leader*, is marked last and
//! deleted last, and only its annotation describes the replacements.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Key, Pod, Pool, keys};
use lifecycle_core::{Labels, RequirementSpec, Resources};
use serde::{Deserialize, Serialize};

use super::{
    planned_pods::{id_of, workload_of},
    pods_of,
};
use crate::{
    hash::HashMap,
    runtime::{stored_time_left, time_left},
    store::Record,
};

/// How long after a move a node for one of its workloads counts as bought because of it.
const AFTERMATH: Duration = Duration::from_mins(15);
const MAX_WORKLOADS: usize = 1000;
/// How long a move's first pods have for their successors to be bound, at least and at most.
const HEAD_START: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(40));

const MOVE: Record<StoredMove> = Record::new(keys::MOVE);
pub(crate) const MOVED_WORKLOADS: Record<MovedWorkloads> = Record::new(keys::MOVED_WORKLOADS);

/// The annotation `joiner/move`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct StoredMove {
    pub(crate) id: String,
    /// How many claims it removes.
    pub(crate) size: usize,
    /// The IDs of this claim's pods, by the solver's ID of the node that is to take them.
    pub(crate) hosts: BTreeMap<String, Vec<String>>,
    /// The IDs of this claim's pods that are evicted before the move's others. `None` if no claim
    /// of the move has such pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) first: Option<Vec<String>>,
    pub(crate) is_leader: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) replacements: Vec<PlannedClaim>,
    /// Whether the checks have passed and the deletes may have begun.
    pub(crate) is_validated: bool,
}

/// A claim that provisioning is to create. Its name is fixed, so it is never created twice.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PlannedClaim {
    pub(crate) api_version: ApiVersion,
    pub(crate) name: String,
    pub(crate) pool: String,
    /// The generation of the pool that it was planned for.
    pub(crate) generation: i64,
    pub(crate) requirements: Vec<RequirementSpec>,
    pub(crate) requests: Resources,
    pub(crate) labels: Labels,
    pub(crate) price_ceiling: f64,
}

impl PlannedClaim {
    pub(crate) fn key(&self) -> Key {
        Key::new(self.api_version, &self.name)
    }

    pub(crate) fn pool_key(&self) -> Key {
        Key::new(self.api_version, &self.pool)
    }
}

impl StoredMove {
    pub(crate) fn of(claim: &Claim) -> Option<Self> {
        MOVE.on(&claim.meta).ok().filter(|_| claim.meta.annotations.contains(keys::DISRUPTION))
    }

    pub(crate) fn store(&self, claim: &mut Claim) {
        MOVE.set(&mut claim.meta, Some(self));
    }

    /// The claims of the move `id`, each with its part of the move.
    pub(crate) fn members<'a>(
        view: &'a View,
        id: &str,
    ) -> impl Iterator<Item = (&'a Arc<Claim>, Self)> {
        let mentions_id = move |it: &&Arc<Claim>| {
            it.meta.annotations.get(keys::MOVE).is_some_and(|it| it.contains(id))
        };
        let parsed = view.claims().filter(mentions_id).filter_map(|it| Some((it, Self::of(it)?)));
        parsed.filter(move |(_, stored)| stored.id == id)
    }

    /// The IDs of the only pods that the drain of `claim` may evict now, while the first pods of its
    /// move have their head start.
    pub(crate) fn head_start(view: &View, claim: &Claim, now: Timestamp) -> Option<Vec<String>> {
        let (Self { id, first, .. }, deleted) = Self::of(claim).zip(claim.meta.deleted)?;
        let is_within = |time| stored_time_left(deleted, time, now).is_some();
        // A StatefulSet creates a successor only once its pod has stopped.
        let has_first_pod = |(member, stored): (&Arc<Claim>, Self)| {
            let first = stored.first.unwrap_or_default();
            pods_of(view, member).any(|pod| first.iter().any(|id| id == id_of(pod)))
        };
        first.filter(|_| {
            is_within(HEAD_START.0)
                || is_within(HEAD_START.1) && Self::members(view, &id).any(has_first_pod)
        })
    }

    pub(crate) fn host_by_pod(&self) -> HashMap<&str, &str> {
        let hosts = self.hosts.iter();
        hosts.flat_map(|(host, pods)| pods.iter().map(move |pod| (&**pod, &**host))).collect()
    }
}

/// For each workload that a move evicted pods of, how many
/// pods it had then, and when that was.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct MovedWorkloads(BTreeMap<String, (usize, Timestamp)>);

fn replicas(view: &View) -> HashMap<&str, usize> {
    let mut counts = HashMap::default();
    let pods = view.all::<Pod>().filter(|pod| pod.is_reschedulable());
    pods.filter_map(|pod| workload_of(pod)).for_each(|it| *counts.entry(it).or_default() += 1);
    counts
}

impl MovedWorkloads {
    fn of(view: &View, pool: &Pool, now: Timestamp) -> Self {
        let mut stored = MOVED_WORKLOADS.of_pool(view, pool).ok().unwrap_or_default();
        // A time far ahead would never pass.
        stored.0.retain(|_, (_, at)| {
            time_left(*at, AFTERMATH, now).is_some_and(|it| it < 2 * AFTERMATH)
        });
        stored
    }

    /// The pool's record once `pods` are being moved.
    pub(crate) fn with<'a>(
        view: &View,
        pool: &Pool,
        pods: impl Iterator<Item = &'a Arc<Pod>>,
        now: Timestamp,
    ) -> Self {
        let (Self(mut all), counts) = (Self::of(view, pool, now), replicas(view));
        for id in pods.filter(|pod| pod.is_reschedulable()).filter_map(|pod| workload_of(pod)) {
            // An earlier move may have evicted pods that have no successors yet.
            let earlier = all.get(id).map(|(count, _)| count);
            all.insert(id.into(), (counts.get(id).max(earlier).copied().unwrap_or(0), now));
        }
        let mut newest: Vec<_> = all.into_iter().collect();
        newest.sort_by_key(|(_, (_, at))| std::cmp::Reverse(*at));
        Self(newest.into_iter().take(MAX_WORKLOADS).collect())
    }

    /// Tells whether a pending pod is the successor of one that a move evicted. It is not if its
    /// workload has grown since.
    pub(crate) fn matcher(view: &View, now: Timestamp) -> impl Fn(&Pod) -> bool {
        let moved: Vec<_> = view.pools().map(|pool| Self::of(view, pool, now).0).collect();
        let counts = moved.iter().any(|it| !it.is_empty()).then(|| replicas(view));
        move |pod| {
            let Some((id, counts)) = workload_of(pod).zip(counts.as_ref()) else { return false };
            moved.iter().filter_map(|it| it.get(id)).any(|(then, _)| counts.get(id) <= Some(then))
        }
    }
}
