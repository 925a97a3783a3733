//! Decides the next step of a move: wait, delete all its claims, or undo all of it.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use cluster_state::View;
use lifecycle_api::{Claim, DisruptionReason, Key, Node, Stage, keys};

use super::super::{
    conditions::ClaimState,
    fit::Fit,
    only_node,
    replacement::{ANSWER_TIMEOUT, CONDITION, Fresh},
};
use crate::{
    hash::{HashMap, HashSet},
    rules::{
        blockers, budget,
        consolidation::{delay, min_saving, price},
        has_workload,
        moves::StoredMove,
        replacement::replacements_of,
    },
    runtime::{Decision, Snapshot, time_left},
    simulation::Supply,
};

/// A change of a replacement does not trigger a reconcile of the move, so it is polled.
const RECHECK: Duration = Duration::from_millis(500);
const REASON: DisruptionReason = DisruptionReason::Underutilized;

/// The claims of one move that still exist. The leader comes last.
pub(super) struct Members(pub(super) Vec<(Arc<Claim>, StoredMove)>);

impl Members {
    pub(super) fn of(Snapshot { view, scope, .. }: Snapshot<'_>, id: &str) -> Self {
        let ours = StoredMove::members(view, id).filter(|(it, _)| scope.owns_claim(view, it));
        let mut all: Vec<_> = ours.map(|(claim, stored)| (claim.clone(), stored)).collect();
        all.sort_by_key(|(claim, stored)| (stored.is_leader, claim.key()));
        Self(all)
    }

    /// Those that are not being deleted.
    pub(super) fn live(&self) -> impl DoubleEndedIterator<Item = &Arc<Claim>> {
        self.0.iter().map(|(claim, _)| claim).filter(|it| !it.meta.is_deleting())
    }

    pub(super) fn size(&self) -> usize {
        self.0.first().map_or(0, |(_, stored)| stored.size)
    }

    pub(super) fn replacements(&self) -> Vec<Key> {
        match self.0.last() {
            Some((_, it)) if it.is_leader => it.replacements.iter().map(|it| it.key()).collect(),
            other => other.map(|(claim, _)| replacements_of(claim)).unwrap_or_default(),
        }
    }
}

#[derive(Default)]
pub(super) struct Observed {
    /// Whether the claims have been listed since the move was found to lack one.
    pub(super) has_listed_claims: bool,
    /// What the API server showed of each claim's Node after it was tainted.
    pub(super) fresh: Option<HashMap<Key, Fresh>>,
    pub(super) checked: HashMap<Key, ClaimState>,
    /// The current prices, and where the pods fit now.
    pub(super) fit: Option<(Supply, Fit)>,
    /// Why the last action failed. The timeouts apply all the same.
    pub(super) error: Option<String>,
}

pub(super) enum Action {
    ListClaims,
    Taint(Arc<Claim>, Arc<Node>),
    ReadFresh,
    Check(Arc<Claim>),
    Simulate,
    /// Records on the leader and the pools that the move is made, and deletes its claims.
    Commit,
    /// Deletes the claims that an interrupted commit has left.
    Finish,
    Undo {
        why: String,
        /// False if the move was never stored whole or was called off, which says nothing about the next one.
        backs_off: bool,
        discard: Vec<Arc<Claim>>,
    },
}

/// Why the claims are not deleted yet.
enum Stop {
    Wait(String),
    Perform(Action),
    Undo(String),
}

type Step<T = ()> = ControlFlow<Stop, T>;

fn need<T>(value: Option<T>, otherwise: impl FnOnce() -> Stop) -> Step<T> {
    value.map_or_else(|| ControlFlow::Break(otherwise()), ControlFlow::Continue)
}

fn undo_if(why: Option<String>) -> Step {
    why.map_or(ControlFlow::Continue(()), |why| ControlFlow::Break(Stop::Undo(why)))
}

pub(super) fn decide(at: Snapshot<'_>, members: &Members, seen: &Observed) -> Decision<Action> {
    Decision::new((), |decision| {
        let since = members.live().next()?.disruption()?.since;
        let leader = members.0.last().filter(|(_, stored)| stored.is_leader);
        let is_whole = members.live().count() == members.size();
        let undo = |why, backs_off| {
            let replacements = members.replacements();
            let new = replacements.iter().filter_map(|key| at.view.claim(key));
            let discard = new.filter(|it| is_unused(at, it)).cloned().collect();
            Some(Action::Undo { why, backs_off, discard })
        };
        let Some((leader, _)) = leader.filter(|_| is_whole) else {
            return match leader {
                Some((_, stored)) if stored.is_validated => Some(Action::Finish),
                _ if !seen.has_listed_claims => Some(Action::ListClaims),
                _ => {
                    undo("one of its claims is gone, or was never marked".into(), leader.is_some())
                }
            };
        };
        if let Some(why) = closed_pool(at, members) {
            return undo(why, false);
        }
        let timeout = at.settings.replacement_timeout;
        match (Progress { at, members, leader, seen }).steps().break_value() {
            None => Some(Action::Commit),
            Some(Stop::Perform(action)) => Some(action),
            Some(Stop::Undo(why)) => undo(why, true),
            Some(Stop::Wait(why)) if time_left(since, timeout, at.now).is_none() => {
                undo(format!("after {timeout:?}, {why}"), true)
            }
            Some(Stop::Wait(_)) if seen.fresh.is_some() => decision.wait(4 * RECHECK),
            Some(Stop::Wait(_)) => decision.wait(RECHECK),
        }
    })
}

/// A pool may have been paused, or a budget's window begun, since the move was chosen.
fn closed_pool(Snapshot { view, now, .. }: Snapshot<'_>, members: &Members) -> Option<String> {
    let pools: HashSet<_> = members.live().filter_map(|it| it.pool_key()).collect();
    let mut pools = pools.iter().filter_map(|key| view.pool(key));
    pools.find_map(|pool| budget::closed(view, pool, REASON, now))
}

fn is_unused(Snapshot { view, now, .. }: Snapshot<'_>, claim: &Claim) -> bool {
    !claim.meta.is_deleting() && !has_workload(view, claim) && !blockers::is_nominated(claim, now)
}

struct Progress<'a> {
    at: Snapshot<'a>,
    members: &'a Members,
    leader: &'a Claim,
    seen: &'a Observed,
}

impl<'a> Progress<'a> {
    fn steps(&self) -> Step {
        let (Snapshot { view, now, .. }, seen) = (self.at, self.seen);
        let nodes = self.members.live().map(|claim| Some((claim, only_node(view, claim)?)));
        let nodes: Vec<_> =
            need(nodes.collect(), || Stop::Undo("one of its Nodes is gone".into()))?;
        for (claim, node) in &nodes {
            undo_if(blockers::protection(claim, node, view.pods_on(&node.meta.name), REASON, now))?;
            let pool = claim.pool_key().and_then(|key| view.pool(&key));
            let is_off = pool.is_none_or(|it| delay(it, self.at.settings).is_none());
            undo_if(
                is_off.then(|| format!("the pool of {} no longer consolidates", claim.meta.name)),
            )?;
        }
        let untainted = nodes.iter().find(|(claim, node)| {
            !node.has_taint(keys::DISRUPTED) || !claim.status.conditions.is_true(CONDITION)
        });
        if let Some(&(claim, node)) = untainted.filter(|_| seen.error.is_none()) {
            return ControlFlow::Break(Stop::Perform(Action::Taint(claim.clone(), node.clone())));
        }
        let replacements = self.replacements()?;
        if let Some(error) = &seen.error {
            return ControlFlow::Break(Stop::Wait(error.clone()));
        }

        // The rest is checked against the API server, now that the taints keep new pods away.
        let fresh = need(seen.fresh.as_ref(), || Stop::Perform(Action::ReadFresh))?;
        for (claim, node) in &nodes {
            let Fresh { node: read, pods } =
                need(fresh.get(&claim.key()), || Stop::Perform(Action::ReadFresh))?;
            undo_if(blockers::protection(claim, read, pods, REASON, now))?;
            // Another drain may have used up a PodDisruptionBudget for the moment.
            if let Some(why) = blockers::any(view, claim, node, REASON, now) {
                return ControlFlow::Break(Stop::Wait(why));
            }
            let cached: HashSet<_> = view.pods_on(&node.meta.name).map(|it| &it.meta.uid).collect();
            let unseen =
                pods.iter().find(|it| it.is_reschedulable() && !cached.contains(&it.meta.uid));
            need(unseen.is_none().then_some(()), || {
                Stop::Wait("the cache lacks one of its pods".into())
            })?;
        }
        replacements.iter().try_for_each(|it| self.would_stay(it))?;
        let (supply, fit) = need(seen.fit.as_ref(), || Stop::Perform(Action::Simulate))?;
        self.saves(supply, &replacements)?;
        for (claim, _) in &nodes {
            let pod = fit.unplaced.get(&claim.key());
            undo_if(pod.map(|pod| format!("pod {} no longer fits on another node", pod.path())))?;
            let hosts = fit.hosts.get(&claim.key()).into_iter().flatten();
            hosts.filter_map(|key| view.claim(key)).try_for_each(|host| is_ready(view, host))?;
        }
        ControlFlow::Continue(())
    }

    /// The replacements, once all are ready.
    fn replacements(&self) -> Step<Vec<&'a Arc<Claim>>> {
        let Snapshot { view, settings, now, .. } = self.at;
        let disruption = need(self.leader.disruption(), || Stop::Undo("it cannot be read".into()))?;
        let patience = ANSWER_TIMEOUT.saturating_add(settings.batch_max);
        let answer = need(disruption.answer, || {
            let why = "provisioning has not answered; is it running?".into();
            if time_left(disruption.since, patience, now).is_some() {
                Stop::Wait(why)
            } else {
                Stop::Undo(why)
            }
        })?;
        undo_if(answer.blocked.map(|why| format!("a replacement is blocked: {why}")))?;
        let mut found = Vec::new();
        for key in self.members.replacements() {
            let new = need(view.claim(&key), || match self.seen.has_listed_claims {
                true => Stop::Undo(format!("its replacement {key} is gone")),
                false => Stop::Perform(Action::ListClaims),
            })?;
            let cause = new.meta.annotations.get(keys::FAILURE).unwrap_or("deleted");
            undo_if(
                new.meta.is_deleting().then(|| format!("its replacement {key} failed ({cause})")),
            )?;
            found.push(new);
        }
        found.iter().try_for_each(|new| is_ready(view, new))?;
        ControlFlow::Continue(found)
    }

    fn would_stay(&self, new: &Arc<Claim>) -> Step {
        let key = new.key();
        let state =
            need(self.seen.checked.get(&key), || Stop::Perform(Action::Check(new.clone())))?;
        let due = state.reasons.iter().find(|(reason, _)| !reason.only_removes());
        undo_if(due.map(|(reason, _)| format!("its replacement {key} is itself {reason:?}")))?;
        let why = || Stop::Wait(format!("its replacement {key} cannot be checked for drift"));
        need((!state.is_drift_unknown).then_some(()), why)
    }

    /// Prices may have changed, and a cloud may launch another offering than it was asked for. Half
    /// the usual saving is enough, because the replacements have been bought already.
    fn saves(&self, supply: &Supply, replacements: &[&Arc<Claim>]) -> Step {
        let Snapshot { view, settings, .. } = self.at;
        let priced = |claim: &Claim| {
            let found = claim.pool_key().and_then(|key| {
                let share = min_saving(view.pool(&key)?, settings).unwrap_or(settings.min_saving);
                Some((
                    price(supply.catalogues.get(&key)?, &only_node(view, claim)?.meta.labels)?,
                    share,
                ))
            });
            need(found, || Stop::Wait(format!("the price of {} is not known", claim.meta.name)))
        };
        if replacements.is_empty() {
            return ControlFlow::Continue(());
        }
        let (mut before, mut most, mut after) = (0.0, 0.0, 0.0);
        for claim in self.members.live() {
            let (price, share) = priced(claim)?;
            (before, most) = (before + price, most + price * (1.0 - share / 2.0));
        }
        for claim in replacements {
            after += priced(claim)?.0;
        }
        undo_if((after > most || after >= before).then(|| {
            format!("its replacements cost {after:.4} per hour, against {before:.4} for its nodes")
        }))
    }
}

fn is_ready(view: &View, claim: &Claim) -> Step {
    let is_ready = claim.has_reached(Stage::Initialized)
        && only_node(view, claim).is_some_and(|it| it.is_ready());
    need(is_ready.then_some(()), || {
        Stop::Wait(format!("{} is not initialized and Ready", claim.meta.name))
    })
}
