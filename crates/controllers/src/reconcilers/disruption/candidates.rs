//! Finds the claims that have a reason to be disrupted and room in their pools' budgets.

use std::convert::Infallible;

use lifecycle_api::{Claim, DisruptionReason, Key, Pool, Stage};

use super::{budgets::Budgets, command::Candidate, conditions::DisruptionReasons, forceful};
use crate::{
    hash::HashMap,
    rules::{
        blockers,
        controls::PoolSettings,
        has_workload,
        interruption::{Notice, is_imminent},
        launch::starts_slowly,
        pause::{self, Pause},
        replacement::awaited,
    },
    runtime::{Decision, Snapshot},
};

/// Whether the lack of room that made the claim back off has stopped mattering.
fn no_longer_needs_room(claim: &Claim, pool: &Pool) -> bool {
    PoolSettings::of(pool).deletes_first && Notice::of(claim).is_none()
}

/// A `terminationGracePeriod` overrides the pods' protections, which an early expiry must not do.
fn must_await_deadline(at: Snapshot<'_>, Candidate { claim, node, .. }: &Candidate) -> bool {
    claim.spec.termination_grace_period.is_some()
        && forceful::expiry(at.view, claim).is_some()
        && blockers::any(at.view, claim, node, DisruptionReason::OverLimit, at.now).is_some()
}

/// One candidate for each claim and reason. Nodes without a workload come first, and then those
/// that have been due for the longest. `due` has the reasons that each claim's last reconcile found.
pub(super) fn find(
    at: Snapshot<'_>,
    due: &HashMap<Key, DisruptionReasons>,
) -> Decision<Infallible, Vec<Candidate>> {
    let Snapshot { view, now, .. } = at;
    Decision::new(Vec::new(), |decision| {
        let mut budgets = Budgets::new(at, &mut decision.events);
        let replacements = awaited(view, now);
        let pools = at.our_pools().into_iter();
        let pools = pools.filter(|pool| !pool.meta.is_deleting() && !at.settings.ignores(pool));
        let mut ranked = Vec::new();
        let is_paused = |pool| {
            Pause::of_pool(&pause::REPLACEMENTS, view, pool).is_some_and(|it| now < it.until)
        };
        let pools = pools.map(|pool| (pool, is_paused(pool)));
        for ((pool, is_paused), claim) in
            pools.flat_map(|pool| view.claims_in(&pool.0.key()).map(move |it| (pool, it)))
        {
            let key = claim.key();
            let Some((reasons, node)) = due.get(&key).zip(view.nodes_of(claim).next()) else {
                continue;
            };
            let is_in_use = replacements.contains(&key)
                || blockers::is_nominated(claim, now) && !is_imminent(claim, now);
            let is_leaving = claim.is_leaving() || node.is_leaving();
            let has_started = claim.has_reached(Stage::Initialized)
                || starts_slowly(claim, now) && !has_workload(view, claim);
            let is_known = has_started && node.meta.unreadable.is_none();
            if is_in_use || is_leaving || !is_known {
                continue;
            }
            let has_workload = has_workload(view, claim);
            let is_backing_off = is_paused
                || Pause::of_claim(view, pool, claim)
                    .is_some_and(|it| now < it.until && !no_longer_needs_room(claim, pool));
            for &(reason, since) in reasons {
                let (claim, node, pool) = (claim.clone(), node.clone(), pool.clone());
                let it = Candidate { claim, node, pool, reason };
                let is_candidate = match reason {
                    // The pass makes calls for an empty candidate, so its few pods are read first.
                    DisruptionReason::Empty => {
                        !has_workload && budgets.has_room(&it) && !budgets.is_blocked(&it)
                    }
                    DisruptionReason::OverLimit => budgets.has_room(&it),
                    DisruptionReason::Expired if must_await_deadline(at, &it) => false,
                    _ => !is_backing_off && budgets.has_room(&it),
                };
                // A node with a Job would keep its place in the budget until that has finished.
                let rank = || {
                    (
                        has_workload,
                        blockers::running_job(view, &it.claim, &it.node).is_some(),
                        since,
                    )
                };
                ranked.extend(is_candidate.then(rank).map(|rank| (rank, it)));
            }
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        decision.wanted = ranked.into_iter().map(|(_, candidate)| candidate).collect();
        None
    })
}
