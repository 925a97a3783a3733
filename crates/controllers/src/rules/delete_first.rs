//! Replacement in a pool that deletes a node before it launches the next.
//!
//! The old claim is gone before its successor exists, so the pool remembers each deletion. Without
//! that, the budget would be free again while the pods still have no node.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionReason, Key, Marker, Pod, Pool, Stage, keys};
use serde::{Deserialize, Serialize};

use super::{
    controls::PoolSettings,
    generations::{Generations, generations, is_edited},
    pause::{self, Failure, Pause},
    planned_pods::workload_of,
    pods_of,
    replacement::{needs_replacement, replacements_of},
};
use crate::{
    hash::HashSet,
    runtime::{stored_time_left, time_left},
    store::{Record, clamp},
};

/// How long a workload's controller may take to create the successor of an evicted pod.
const CONTROLLER_LAG: Duration = Duration::from_mins(1);

pub(crate) const DELETIONS: Record<Deletions> = Record::new(keys::DELETED_FIRST);

/// Whether the claim has been chosen for disruption and waits for no replacement.
pub(crate) fn applies(view: &View, claim: &Claim) -> bool {
    claim.disruption().is_some_and(|it| applies_for(view, claim, it.reason))
        && replacements_of(claim).is_empty()
}

/// Whether the claim would be deleted first if it were chosen for `reason`.
pub(crate) fn applies_for(view: &View, claim: &Claim, reason: DisruptionReason) -> bool {
    let pool = claim.pool_key().and_then(|key| view.pool(&key));
    matches!(reason, DisruptionReason::Drifted | DisruptionReason::Expired)
        && pool.is_some_and(|pool| PoolSettings::of(pool).deletes_first)
}

#[derive(Serialize, Deserialize)]
struct Deletion {
    at: Timestamp,
    /// How many pods with a node each of the claim's workloads had, by the workload's ID.
    workloads: BTreeMap<String, usize>,
}

/// The nodes that a pool has deleted before their replacements.
#[derive(Serialize, Deserialize)]
pub(crate) struct Deletions {
    /// When the first node was deleted under these generations of the pool and its class.
    since: Timestamp,
    generations: Generations,
    /// By the claim's name.
    claims: BTreeMap<String, Deletion>,
}

fn count_bound(view: &View, workload: &str) -> usize {
    let bound = view.all::<Pod>().filter(|pod| pod.is_reschedulable() && !pod.node_name.is_empty());
    bound.filter(|pod| workload_of(pod) == Some(workload)).count()
}

/// Whether a workload has lost a pod whose successor still has no node. Pods that were pending
/// before the deletion do not count.
fn is_short(view: &View, Deletion { at, workloads }: &Deletion, now: Timestamp) -> bool {
    let is_recent = time_left(*at, CONTROLLER_LAG, now).is_some();
    let unbound = view.unbound_pods().filter(|pod| !pod.meta.is_deleting());
    let waiting: HashSet<_> = unbound.filter_map(|pod| workload_of(pod)).collect();
    workloads
        .iter()
        .any(|(id, then)| (is_recent || waiting.contains(&**id)) && count_bound(view, id) < *then)
}

impl Deletions {
    pub(crate) fn clamped(mut self, now: Timestamp) -> Self {
        let times = self.claims.values_mut().map(|it| &mut it.at).chain([&mut self.since]);
        times.for_each(|time| clamp(time, Duration::ZERO, now));
        self
    }

    /// The pool's record once `claim` is deleted.
    pub(crate) fn with(view: &View, pool: &Pool, claim: &Claim, now: Timestamp) -> Self {
        let (since, mut claims) = match DELETIONS.of_pool(view, pool).ok() {
            Some(it) if is_edited(view, pool, it.generations) => (now, it.claims),
            Some(it) => (it.since, it.claims),
            None => (now, BTreeMap::new()),
        };
        claims.retain(|name, deletion| match view.claim(&Key::new(pool.version, name)) {
            Some(claim) => claim.is_leaving(),
            None => is_short(view, deletion, now),
        });
        let pods = pods_of(view, claim).filter(|pod| pod.is_reschedulable());
        let ids: HashSet<_> = pods.filter_map(|pod| workload_of(pod)).collect();
        let workloads = ids.into_iter().map(|id| (id.into(), count_bound(view, id)));
        claims
            .insert(claim.meta.name.clone(), Deletion { at: now, workloads: workloads.collect() });
        Self { since, generations: generations(view, pool), claims }
    }
}

/// How many of the pool's nodes are gone and not replaced yet.
pub(crate) fn missing(view: &View, pool: &Pool, now: Timestamp) -> usize {
    let Some(Deletions { claims, .. }) = DELETIONS.of_pool(view, pool).ok() else { return 0 };
    if let Some(replicas) = pool.replicas {
        let present = view.claims_in(&pool.key()).filter(|it| it.has_reached(Stage::Initialized));
        return replicas.saturating_sub(present.count());
    }
    let gone =
        claims.iter().filter(|(name, _)| view.claim(&Key::new(pool.version, *name)).is_none());
    gone.filter(|(_, deletion)| is_short(view, deletion, now)).count()
}

/// Whether the pool has replaced all that it had to, so that its deletions can be forgotten.
pub(crate) fn has_ended(view: &View, pool: &Pool, now: Timestamp) -> bool {
    !view.claims_in(&pool.key()).any(|it| needs_replacement(it) || it.is_leaving())
        && missing(view, pool, now) == 0
}

/// A claim that was made since the deletions began and should itself be replaced, with why. The
/// roll would never end. Ignore claims created before the last back-off ended.
pub(crate) fn failed_successor<'a>(
    view: &'a View,
    pool: &Pool,
    now: Timestamp,
) -> Option<(&'a Arc<Claim>, Failure)> {
    let deletions =
        DELETIONS.of_pool(view, pool).ok().filter(|it| !is_edited(view, pool, it.generations))?;
    let ended = Pause::of_pool(&pause::REPLACEMENTS, view, pool).map(|it| it.until);
    let since =
        ended.filter(|end| *end <= now).map_or(deletions.since, |end| end.max(deletions.since));
    let is_new = |it: &&Arc<Claim>| {
        it.meta.created.and_then(|at| stored_time_left(at, Duration::ZERO, since)).is_some()
    };
    view.claims_in(&pool.key()).filter(is_new).find_map(|claim| {
        let marked =
            |marker| claim.status.conditions.true_since(claim.version.marker_condition(marker));
        let was_born_expired = marked(Marker::Expired)
            .is_some_and(|at| Some(at) <= claim.reached_at(Stage::Initialized));
        match marked(Marker::Drifted) {
            Some(_) => Some((claim, Failure::ReplacementDrifted)),
            None => was_born_expired.then_some((claim, Failure::ReplacementExpired)),
        }
    })
}
