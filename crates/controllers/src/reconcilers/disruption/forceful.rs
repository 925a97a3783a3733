//! Decides on the disruptions that ignore budgets: a NodeClaim's expiry, an interruption that is
//! too near to wait for, and node repair.

use std::{sync::Arc, time::Duration};

use cloudprovider::RepairPolicy;
use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionReason, Key, Node, Pool, Stage};

use crate::{
    rules::{
        blockers, budget,
        controls::PoolSettings,
        deadline, has_workload,
        interruption::{Notice, is_near},
        launch_backoff::LaunchBackoff,
        only_node,
    },
    runtime::{Decision, Event, Snapshot, age},
};

/// Repair stops while more than one node in this many is unhealthy. The cause of such an outage is
/// unlikely to be the nodes.
const MAX_UNHEALTHY_ONE_IN: usize = 5;
const RECHECK_OUTAGE: Duration = Duration::from_secs(30);
/// After an outage of this length, its nodes are repaired one at a time.
const LONG_OUTAGE: Duration = Duration::from_hours(1);
/// What early expiry allows for replacing and draining one node.
const TIME_PER_REPLACEMENT: Duration = Duration::from_mins(15);
/// The reason of a forceful expiry, in the metric and in `joiner/failure`.
pub(super) const EXPIRED: &str = "expired";
/// The reason of an interruption, in the metric and in `joiner/failure`.
pub(super) const INTERRUPTED: &str = "interrupted";

#[derive(Default)]
pub(super) struct Observed {
    pub(super) has_listed_pools: bool,
    pub(super) has_read_node: bool,
}

#[derive(Debug)]
pub(super) enum Action {
    ListPools,
    ReadNode,
    Expire,
    /// The claim expired before it was initialized, and so will the next one.
    ExpireUnused,
    Interrupt,
    /// The claim got its notice before it was initialized, and so may the next one.
    InterruptUnused,
    /// Deletes the claim. Holds the Node's unhealthy condition.
    Repair(String),
    /// An unhealthy kubelet may never stop a pod, so the drain must not wait.
    SetDeadline(Timestamp),
}

/// When the claim was created and how long it may live, if it then expires forcefully.
pub(super) fn expiry(view: &View, claim: &Claim) -> Option<(Timestamp, Duration)> {
    let pool = claim.pool_key().and_then(|key| view.pool(&key));
    let life = claim.spec.expire_after.as_ref().and_then(|life| life.get());
    claim
        .meta
        .created
        .zip(life)
        .filter(|_| !pool.is_some_and(|it| PoolSettings::of(it).expires_gracefully))
}

/// The age from which a claim that expires forcefully after `life` is replaced within the budgets.
/// That leaves time to replace the whole pool, and at least a tenth of the life for closed windows
/// and slow drains. It never takes more than half.
pub(super) fn replacement_age(view: &View, pool: &Pool, life: Duration) -> Duration {
    let rounds =
        budget::rounds(pool, DisruptionReason::Expired, view.claims_in(&pool.key()).count());
    let needed = TIME_PER_REPLACEMENT.saturating_mul(rounds.try_into().unwrap_or(u32::MAX));
    life - needed.clamp(life / 10, life / 2)
}

/// Repair deletes the claim first and sets its deadline afterwards, so a crash never leaves a
/// deadline on a node that stays.
pub(super) fn decide(
    at: Snapshot<'_>,
    policies: &[RepairPolicy],
    claim: &Claim,
    seen: &Observed,
) -> Decision<Action> {
    Decision::new((), |decision| {
        let Snapshot { view, settings, now, .. } = at;
        if let Some(notice) =
            Notice::in_force(view, claim, now).filter(|_| !claim.meta.is_deleting())
        {
            let is_unused = !claim.has_reached(Stage::Initialized) && !has_workload(view, claim);
            if is_unused && is_near(notice.deadline, now) {
                return Some(Action::InterruptUnused);
            }
            match notice.until_drain(view, claim, now) {
                Duration::ZERO => return Some(Action::Interrupt),
                left => decision.requeue.within(left),
            }
        }
        let pool = claim.pool_key().and_then(|key| view.pool(&key));
        if blockers::pause(view, claim).is_some() || pool.is_some_and(|it| settings.ignores(it)) {
            return None;
        }
        if let Some((created, life)) = expiry(view, claim).filter(|_| !claim.meta.is_deleting())
            && decision.has_passed(created, life, now)
        {
            return Some(match (seen.has_listed_pools, claim.has_reached(Stage::Initialized)) {
                (false, _) => Action::ListPools,
                (true, false) => Action::ExpireUnused,
                (true, true) => Action::Expire,
            });
        }

        let has_deadline = |deleted| deadline::of(claim).is_some_and(|it| it <= now.max(deleted));
        if claim.meta.deleted.is_some_and(|deleted| settings.dry_run || has_deadline(deleted)) {
            return None;
        }
        // A new Node is not Ready for a while, and has its own timeouts.
        let has_started = claim.has_reached(Stage::Initialized) || claim.meta.is_deleting();
        let node = only_node(view, claim).filter(|_| settings.node_repair && has_started)?;
        let overdue = unhealthy_conditions(policies, node).filter(|(policy, since)| {
            let toleration = settings.repair_toleration.unwrap_or(policy.toleration);
            since.is_some_and(|since| decision.has_passed(since, toleration, now))
        });
        let (policy, _) = overdue.last()?;
        if let Some(why) = outage(view, policies, claim, now) {
            decision.events.push(Event::warning(node, "NodeRepairBlocked", why));
            return decision.wait(RECHECK_OUTAGE);
        }
        Some(match claim.meta.deleted {
            _ if !seen.has_read_node => Action::ReadNode,
            None => Action::Repair(policy.condition.clone()),
            Some(deleted) => Action::SetDeadline(deleted),
        })
    })
}

/// The policies that `node` matches, each with the time of the condition's last change.
fn unhealthy_conditions<'a>(
    policies: &'a [RepairPolicy],
    node: &'a Node,
) -> impl Iterator<Item = (&'a RepairPolicy, Option<Timestamp>)> {
    policies.iter().filter_map(|policy| {
        let condition =
            node.condition(&policy.condition).filter(|it| it.status == policy.status)?;
        Some((policy, condition.since))
    })
}

/// Says how many of the pool's nodes are unhealthy, if that is too many to repair `claim`.
fn outage(view: &View, policies: &[RepairPolicy], claim: &Claim, now: Timestamp) -> Option<String> {
    let pool = claim.pool_key();
    let pool = pool.as_ref();
    let is_in_pool = |node: &&Arc<Node>| {
        pool.is_none_or(|pool| Key::of_pool(&node.meta.labels).as_ref() == Some(pool))
    };
    let nodes: Vec<_> = view.all::<Node>().filter(is_in_pool).collect();
    let unhealthy = nodes.iter().filter(|it| unhealthy_conditions(policies, it).next().is_some());
    let ranked = unhealthy.clone().filter_map(|node| {
        let since = unhealthy_conditions(policies, node).filter_map(|it| it.1).min()?;
        let own = view.claim_of(node).filter(|_| age(since, now) >= LONG_OUTAGE)?;
        Some((!own.meta.is_deleting(), since, &own.meta.uid))
    });
    let is_next = || {
        ranked.min().is_some_and(|(.., uid)| *uid == claim.meta.uid)
            && (claim.meta.is_deleting() || !has_unproven_launches(view, pool, now))
    };
    let (unhealthy, all) = (unhealthy.count(), nodes.len());
    (unhealthy > all.div_ceil(MAX_UNHEALTHY_ONE_IN) && !is_next())
        .then(|| format!("{unhealthy} of {all} nodes are unhealthy, which is more than 20%"))
}

/// Whether the pool's new machines are still starting or have failed. They may share the outage.
fn has_unproven_launches(view: &View, pool: Option<&Key>, now: Timestamp) -> bool {
    pool.and_then(|key| view.pool(key)).is_some_and(|pool| {
        LaunchBackoff::current(view, pool, now).is_on_trial(now)
            || view.claims_in(&pool.key()).any(|it| !it.has_reached(Stage::Initialized))
    })
}
