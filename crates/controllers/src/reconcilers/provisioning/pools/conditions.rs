//! Decides the conditions that say what is wrong with a pool's catalogue and its launches.

use std::time::Duration;

use cluster_state::View;
use lifecycle_api::{Catalogue, Pool};
use lifecycle_core::text::{first_few, one_line};

use crate::{
    rules::{launch_backoff::LaunchBackoff, planned_pods::outcome_pending},
    runtime::{Snapshot, time_left},
    supply::{observed::shortfalls, problems::Problem},
};

/// A failure is reported for this long after its wait, so that an alert lasts from try to try.
const REPORT_FOR: Duration = Duration::from_mins(1);

pub(super) fn mismatch(view: &View, pool: &Pool, expected: &Catalogue) -> Option<Problem<'static>> {
    let found = shortfalls(view, pool, expected);
    (!found.is_empty()).then(|| ("NodesSmallerThanListed", one_line(&first_few(&found, 5), 600)))
}

pub(super) fn priced_by_size(listed: &Catalogue) -> Option<Problem<'static>> {
    let cause = one_line(listed.missing_prices()?, 600);
    Some(("PricedBySize", format!("nodes are chosen and consolidated by size alone: {cause}")))
}

/// Lasts until a claim succeeds, or until nothing is tried any more.
pub(super) fn failing<'a>(
    at: Snapshot<'_>,
    pool: &Pool,
    backoff: &'a LaunchBackoff,
) -> Option<Problem<'a>> {
    let is_trying = || {
        time_left(backoff.until, REPORT_FOR, at.now).is_some()
            || at.view.claims_in(&pool.key()).any(|claim| outcome_pending(claim))
    };
    let message = match backoff.held_pods(at.now) {
        _ if backoff.failures > 0 && is_trying() => backoff.describe(),
        0 => return None,
        pods => format!("{pods} pods get no new node for now: {}", backoff.message),
    };
    Some((&backoff.reason, message))
}
