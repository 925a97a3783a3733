//! Decides what a static pool needs in order to have its `replicas`.

use std::sync::Arc;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, Key, Pool, Protection, Replacement, Stage};

use super::demand::has_failed;
use crate::runtime::{Scope, age};

#[derive(Default)]
pub(super) struct Resize {
    /// How many claims are missing.
    pub(super) missing: usize,
    /// The claims that are too many.
    pub(super) surplus: Vec<Arc<Claim>>,
    /// The claims that wait for an answer, each with the name of its replacement if it needs one.
    pub(super) asking: Vec<(Arc<Claim>, Option<Key>)>,
}

/// The same after a restart, so that a replacement that was made but not announced is found.
fn replacement_of(pool: &Pool, claim: &Claim, since: Timestamp) -> Key {
    let uid: String = claim.meta.uid.chars().filter(char::is_ascii_alphanumeric).take(6).collect();
    Key::new(
        pool.version,
        format!("{}-{uid}{:03x}", pool.meta.name, since.as_millisecond() & 0xfff),
    )
}

pub(super) fn resize(
    view: &View,
    scope: &Scope,
    pool: &Pool,
    replicas: usize,
    now: Timestamp,
) -> Resize {
    let living = view.claims_in(&pool.key()).filter(|claim| !claim.meta.is_deleting());
    let (leaving, mut staying): (Vec<_>, Vec<_>) =
        living.cloned().partition(|claim| claim.is_leaving());
    let (mut resize, mut count) = (Resize::default(), staying.len());
    for claim in leaving {
        let Some(disruption) = claim.disruption() else { continue };
        let successor = replacement_of(pool, &claim, disruption.since);
        let is_made = view.claim(&successor).is_some();
        // Until its replacement exists, a leaving claim holds its place.
        match disruption.answer {
            Some(_) => count += usize::from(has_failed(view, &claim)),
            None if is_made || count < replicas => {
                count += usize::from(!is_made);
                resize.asking.push((claim, Some(successor)));
            }
            None => resize.asking.push((claim, None)),
        }
    }
    resize.missing = replicas.saturating_sub(count);
    let excess = staying.len().saturating_sub(replicas);
    if excess > 0 {
        staying.retain(|claim| scope.owns_claim(view, claim));
        let mut ranked: Vec<_> =
            staying.into_iter().map(|claim| (removal_rank(view, &claim, now), claim)).collect();
        ranked
            .sort_by(|((a, a_cost), _), ((b, b_cost), _)| a.cmp(b).then(a_cost.total_cmp(b_cost)));
        resize.surplus = ranked.into_iter().take(excess).map(|(_, claim)| claim).collect();
    }
    resize
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Unlaunched,
    Starting,
    Empty,
    Busy,
    Protected,
}

/// The lowest goes first. Among busy nodes that is the one whose pods are cheapest to move for
/// the life that it has left.
fn removal_rank(view: &View, claim: &Claim, now: Timestamp) -> (Rank, f64) {
    let pods = view.nodes_of(claim).flat_map(|node| view.pods_on(&node.meta.name));
    let pods: Vec<_> = pods.filter(|pod| !pod.is_finished()).collect();
    let rank = if claim.provider_id().is_none() {
        Rank::Unlaunched
    } else if pods.iter().any(|pod| matches!(pod.protection(now), Protection::Active(_))) {
        Rank::Protected
    } else if pods.iter().any(|pod| pod.is_workload()) {
        Rank::Busy
    } else if claim.has_reached(Stage::Initialized) {
        Rank::Empty
    } else {
        Rank::Starting
    };
    let life =
        claim.spec.expire_after.as_ref().and_then(|life| life.get()).filter(|life| !life.is_zero());
    let spent =
        life.map_or(0.0, |life| age(claim.meta.created.unwrap_or(now), now).div_duration_f64(life));
    (rank, pods.iter().map(|pod| pod.eviction_cost()).sum::<f64>() * (1.0 - spent).max(0.0))
}

/// The answer that names `successor`, or that none is needed.
pub(super) fn answer(successor: Option<&Key>) -> Replacement {
    let mut answer = Replacement::default();
    successor.into_iter().for_each(|key| answer.add(key));
    answer
}
