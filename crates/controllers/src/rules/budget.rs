//! How many of a pool's nodes may be disrupted at once.

use std::time::Duration;

use cluster_state::View;
use croner::parser::{CronParser, Seconds, Year};
use jiff::{Timestamp, tz::TimeZone};
use lifecycle_api::{ApiVersion, Claim, DisruptionReason, Node, Pool, Stage, keys, v1::Budget};

use super::{
    controls, delete_first,
    launch::starts_slowly,
    moves::MOVED_WORKLOADS,
    pause,
    replacement::{needs_replacement, planned_by_move, replacements_of},
};
use crate::{hash::HashSet, runtime::stored_time_left};

/// What a pool's budgets are measured against.
pub(crate) struct BudgetUsage {
    /// Its initialized or chosen nodes. A node and its replacement count as one.
    pub(crate) base: usize,
    /// Those of them that are leaving or not Ready, or were deleted first and are not replaced yet.
    pub(crate) spent: usize,
    /// `spent` without those that are only not Ready.
    leaving: usize,
    /// Whether the pool is paused, or has a record that cannot be read.
    is_held: bool,
}

impl BudgetUsage {
    pub(crate) fn of(view: &View, pool: &Pool, now: Timestamp) -> Self {
        let claims = view
            .claims_in(&pool.key())
            .filter(|it| it.has_reached(Stage::Initialized) || it.disruption().is_some());
        let claims: Vec<&Claim> = claims.map(|it| &**it).collect();
        let missing = delete_first::missing(view, pool, now);
        let (mut spent, mut leaving) = (missing, missing);
        for claim in &claims {
            let is_leaving = claim.is_leaving() || view.nodes_of(claim).any(|it| it.is_leaving());
            leaving += usize::from(is_leaving);
            spent += usize::from(is_leaving || !view.nodes_of(claim).any(|it| it.is_ready()));
        }
        // A percentage of no nodes would keep a pool's only node while that fails to initialize.
        let least =
            claims.is_empty() && view.claims_in(&pool.key()).any(|it| starts_slowly(it, now));
        Self {
            base: (claims.len() + missing - count_replacements(&claims)).max(least.into()),
            spent,
            leaving,
            is_held: hold(view, pool).is_some(),
        }
    }

    pub(crate) fn allowance(
        &self,
        pool: &Pool,
        reason: DisruptionReason,
        now: Timestamp,
    ) -> Result<usize, String> {
        if self.is_held { Ok(0) } else { allowance(pool, reason, self.base, now) }
    }

    /// `node` may leave if the allowance is greater than this. A node that is not Ready has its
    /// place in the budget already, so it waits only for those that are leaving.
    pub(crate) fn counted_against(&self, node: &Node) -> usize {
        if node.is_ready() { self.spent } else { self.leaving }
    }

    /// Removing an empty node costs no pod its place, so nodes that are not Ready do not delay it.
    pub(crate) fn counted_for(&self, node: &Node, reason: DisruptionReason) -> usize {
        if reason == DisruptionReason::Empty { self.leaving } else { self.counted_against(node) }
    }

    pub(crate) fn spend(&mut self, claim: &Claim, node: &Node) {
        let is_counted = claim.has_reached(Stage::Initialized) && !node.is_ready();
        self.spent += usize::from(!is_counted);
        self.leaving += 1;
    }

    /// When the budgets that keep `node` stop being active, if all of them have a schedule.
    #[cfg(any(feature = "cli", test))]
    pub(crate) fn window_end(
        &self,
        pool: &Pool,
        node: &Node,
        reason: DisruptionReason,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let is_full = |it: &&Budget| {
            applies(it, reason)
                && size(&it.nodes, self.base)
                    .is_ok_and(|size| size <= self.counted_for(node, reason))
        };
        let mut time = now;
        // Windows can overlap, even for ever.
        for _ in 0..100 {
            let full = pool.budgets.iter().filter(is_full);
            match full.filter_map(|it| active_until(it, time).ok()?).max() {
                None => return Some(time).filter(|end| *end > now),
                Some(end) if end == Timestamp::MAX => return None,
                Some(end) => time = end,
            }
        }
        None
    }
}

/// The key of a record that disruption relies on and cannot read, with the cause.
pub(crate) fn unreadable(view: &View, pool: &Pool) -> Option<(&'static str, String)> {
    let all = [
        (keys::DELETED_FIRST, delete_first::DELETIONS.of_pool(view, pool).error()),
        (keys::REPLACEMENT_BACKOFF, pause::REPLACEMENTS.of_pool(view, pool).error()),
        (keys::CONSOLIDATION_BACKOFF, pause::MOVES.of_pool(view, pool).error()),
        (keys::MOVED_WORKLOADS, MOVED_WORKLOADS.of_pool(view, pool).error()),
    ];
    all.into_iter().find_map(|(key, why)| Some((key, why?)))
}

/// Says why no node of the pool may be disrupted, whatever its budgets are.
pub(crate) fn hold(view: &View, pool: &Pool) -> Option<String> {
    let name = &pool.meta.name;
    let paused = controls::is_paused(view, pool).then(|| format!("pool {name} is paused"));
    paused.or_else(|| unreadable(view, pool).map(|(_, why)| format!("in pool {name}, {why}")))
}

/// Says why no node of the pool may be disrupted for `reason` now, however many it has.
pub(crate) fn closed(
    view: &View,
    pool: &Pool,
    reason: DisruptionReason,
    now: Timestamp,
) -> Option<String> {
    let name = &pool.meta.name;
    hold(view, pool).or_else(|| match allowance(pool, reason, 1, now) {
        Ok(1..) => None,
        Ok(0) => {
            Some(format!("the budgets of pool {name} allow no disruption of {reason:?} nodes now"))
        }
        Err(why) => Some(format!("pool {name} has an invalid budget: {why}")),
    })
}

/// How many of `claims` replace one of the others.
fn count_replacements(claims: &[&Claim]) -> usize {
    let (mut named, mut waiting_since) = (HashSet::default(), Vec::new());
    for claim in claims {
        let Some(it) = claim.disruption().filter(|it| !it.reason.only_removes()) else {
            continue;
        };
        // A second answer no longer names the claims that the move's search has planned.
        named.extend(planned_by_move(claim));
        let before = named.len();
        named.extend(replacements_of(claim));
        let is_unnamed = named.len() == before
            && (it.reason != DisruptionReason::Underutilized || it.retries.is_some());
        waiting_since.extend(is_unnamed.then_some(it.since));
    }
    // An answer does not name a replacement that is initialized already. It only nominates it.
    let may_be_one = |claim: &Claim| {
        let latest = claim.meta.created.max(claim.annotated_time(keys::NOMINATED_UNTIL));
        let times = latest.zip(waiting_since.iter().min());
        times.and_then(|(at, since)| stored_time_left(at, Duration::ZERO, *since)).is_some()
            && !needs_replacement(claim)
    };
    let staying = claims.iter().filter(|claim| !claim.is_leaving());
    let (known, others): (Vec<&Claim>, _) = staying.partition(|it| named.contains(&it.key()));
    known.len() + others.into_iter().filter(|it| may_be_one(it)).take(waiting_since.len()).count()
}

/// The most nodes of `pool` that may be disrupted at once for `reason`, out of `nodes`. A budget
/// that cannot be read is an error whatever the reason.
fn allowance(
    pool: &Pool,
    reason: DisruptionReason,
    nodes: usize,
    now: Timestamp,
) -> Result<usize, String> {
    let is_emptiness = reason == DisruptionReason::Empty;
    // A Provisioner has no budgets, but must not lose all its working nodes at once either.
    if pool.version == ApiVersion::V1Alpha5 {
        return Ok(if is_emptiness { usize::MAX } else { nodes.div_ceil(10) });
    }
    pool.budgets.iter().enumerate().try_fold(usize::MAX, |least, (index, budget)| {
        let read = || Ok((size(&budget.nodes, nodes)?, active_until(budget, now)?));
        let (size, end) =
            read().map_err(|why: String| format!("spec.disruption.budgets[{index}]: {why}"))?;
        Ok(if end.is_some() && applies(budget, reason) { least.min(size) } else { least })
    })
}

/// How many batches it takes to disrupt all `nodes` under the budgets that have no schedule.
pub(crate) fn rounds(pool: &Pool, reason: DisruptionReason, nodes: usize) -> usize {
    let lasting = pool.budgets.iter().filter(|it| it.schedule.is_none() && applies(it, reason));
    let least = lasting.filter_map(|it| size(&it.nodes, nodes).ok()).min();
    least.filter(|it| *it > 0).map_or(1, |least| nodes.div_ceil(least))
}

fn applies(budget: &Budget, reason: DisruptionReason) -> bool {
    budget.reasons.as_ref().is_none_or(|reasons| reasons.contains(&reason.budget_reason()))
}

fn size(text: &str, nodes: usize) -> Result<usize, String> {
    let size = match text.strip_suffix('%') {
        Some(percent) => {
            percent.parse::<usize>().map(|percent| nodes.saturating_mul(percent).div_ceil(100))
        }
        None => text.parse(),
    };
    size.map_err(|_| format!("nodes {text:?} is neither a count nor a percentage"))
}

/// The end of the budget's current window, or `None` if it is not active.
fn active_until(budget: &Budget, now: Timestamp) -> Result<Option<Timestamp>, String> {
    let (schedule, duration) = match (&budget.schedule, &budget.duration) {
        (None, None) => return Ok(Some(Timestamp::MAX)),
        (Some(schedule), Some(duration)) => {
            (schedule.trim(), duration.parse().map_err(|error| error.to_string())?)
        }
        _ => return Err("schedule and duration go together".into()),
    };
    let parser = CronParser::builder()
        .seconds(Seconds::Disallowed)
        .year(Year::Disallowed)
        .sloppy_ranges(true)
        .build();
    let cron = parser.parse(if schedule == "@midnight" { "@daily" } else { schedule }).map_err(
        |error| format!("schedule {schedule:?} is not five cron fields in UTC: {error}"),
    )?;
    let window = duration.unwrap_or(Duration::MAX);
    // A schedule that never fires has no last firing.
    let last = cron.find_previous_occurrence(&now.to_zoned(TimeZone::UTC), true).ok();
    let end = last.map(|last| last.timestamp().checked_add(window).unwrap_or(Timestamp::MAX));
    Ok(end.filter(|end| now < *end))
}

#[cfg(test)]
mod tests {
    use lifecycle_core::Meta;
    use serde_json::json;

    use super::*;
    use crate::testing::{Fixture, NOW, claim_at, node, pool};

    #[test]
    fn a_chosen_node_takes_one_place_whatever_its_state() {
        for stage in [Stage::Registered, Stage::Initialized] {
            for ready in ["True", "False"] {
                let status =
                    json!({"status": {"conditions": [{"type": "Ready", "status": ready}]}});
                let objects = [
                    pool("default", json!({})),
                    claim_at(stage, "a", json!({})),
                    node("a", status),
                ];
                let fixture = Fixture::new(objects);
                let (pool, claim) = (fixture.pool("default"), fixture.claim("a"));
                let view = fixture.cluster.view();
                let mut usage = BudgetUsage::of(&view, &pool, NOW);
                usage.spend(&claim, view.nodes_of(&claim).next().unwrap());
                assert_eq!([usage.spent, usage.leaving], [1, 1], "{stage:?} {ready}");
            }
        }
    }

    #[test]
    fn the_strictest_active_budget_holds() {
        // A Friday.
        let now = "2026-12-25T09:30:00.5Z".parse().unwrap();
        let window = |schedule, duration| json!([{"nodes": "0", "schedule": schedule, "duration": duration}]);
        for (budgets, expected) in [
            (json!([]), Ok(usize::MAX)),
            (json!([{"nodes": "10%"}]), Ok(3)),
            (json!([{"nodes": "50%"}, {"nodes": "4"}]), Ok(4)),
            (
                json!([{"nodes": "0", "reasons": ["Empty"]}, {"nodes": "2", "reasons": ["Drifted"]}]),
                Ok(2),
            ),
            (json!([{"nodes": "0", "reasons": []}]), Ok(usize::MAX)),
            (window("0 9 * * mon-fri", "8h"), Ok(0)),
            (window("0 9 * * 1-4", "8h"), Ok(usize::MAX)),
            (window("0 9 * * *", "30m"), Ok(usize::MAX)),
            (window("0/15 * * * *", "1m"), Ok(0)),
            (window("0 9 1 * fri", "1h"), Ok(0)),
            (window("@midnight", "10h"), Ok(0)),
            (window("0 0 31 2 *", "1h"), Ok(usize::MAX)),
            (window("0 0 9 * * *", "1h"), Err("budgets[0]: schedule")),
            (
                json!([{"nodes": "1"}, {"nodes": "a", "reasons": ["Empty"]}]),
                Err("budgets[1]: nodes"),
            ),
        ] {
            let mut pool = Pool::new(ApiVersion::V1, Meta::default());
            pool.budgets = serde_json::from_value(budgets.clone()).unwrap();
            match (allowance(&pool, DisruptionReason::Drifted, 21, now), expected) {
                (Err(why), Err(part)) => assert!(why.contains(part), "{why}"),
                (allowed, expected) => assert_eq!(allowed.ok(), expected.ok(), "{budgets}"),
            }
        }
    }
}
