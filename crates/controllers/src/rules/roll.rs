//! A roll replaces the drifted or expired nodes of a pool.

use std::time::Duration;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{DisruptionReason, Pool};

use super::{blockers, replacement::needs_replacement};
use crate::runtime::time_left;

/// A roll whose commands are all older than this has stalled, and closes no node.
const ROLL_STALLS_AFTER: Duration = Duration::from_mins(15);

pub(crate) fn is_roll(reason: DisruptionReason) -> bool {
    matches!(reason, DisruptionReason::Drifted | DisruptionReason::Expired)
}

/// Whether the pool is replacing its drifted or expired nodes now.
pub(crate) fn is_rolling(view: &View, pool: &Pool, now: Timestamp) -> bool {
    let mut commands = view.claims_in(&pool.key()).filter_map(|it| it.disruption());
    commands.any(|it| is_roll(it.reason) && time_left(it.since, ROLL_STALLS_AFTER, now).is_some())
}

/// The Nodes that a roll of `pool` has yet to reach.
pub(crate) fn next_in_roll<'a>(
    view: &'a View,
    pool: &Pool,
    now: Timestamp,
) -> impl Iterator<Item = &'a str> {
    let due = view.claims_in(&pool.key()).filter(|it| needs_replacement(it) && !it.is_leaving());
    due.filter_map(move |claim| {
        let reason = DisruptionReason::Drifted;
        let node = super::only_node(view, claim)?;
        let pods = view.pods_on(&node.meta.name);
        blockers::protection(view, claim, node, pods, reason, now)
            .is_none()
            .then_some(&*node.meta.name)
    })
}
