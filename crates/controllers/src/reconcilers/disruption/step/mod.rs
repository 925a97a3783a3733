//! Decides the next step of a command: wait, delete all its claims, or undo all of it.

mod replacements;
mod room;

use std::{collections::BTreeSet, ops::ControlFlow, sync::Arc, time::Duration};

use lifecycle_api::{Claim, Disruption, DisruptionReason, Key, Node, Pod, Pool};

use super::{
    command::Command,
    conditions::{self, ClaimState},
    fit::Fit,
    undo::{BackoffScope, Undo},
};
use crate::{
    hash::{HashMap, HashSet},
    rules::{
        blockers, budget,
        consolidation::delay,
        delete_first, limits, only_node,
        pause::Failure,
        replacement::{goes_regardless, replacements_of},
    },
    runtime::{CloudInfo, Decision, Snapshot, time_left},
    supply::Supply,
};

/// Provisioning answers within one batch, so no answer after this long means that it is not running.
const ANSWER_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Default)]
pub(super) struct Observed {
    /// What is known of the claim that is being reconciled, besides the cache.
    pub(super) own: conditions::Observed,
    /// The last copy of a replacement that got `joiner/failure`. It may be gone by now.
    pub(super) failed: Option<Arc<Claim>>,
    pub(super) has_listed_claims: bool,
    pub(super) has_tainted: bool,
    pub(super) fresh: HashMap<Key, Fresh>,
    /// Whether each replacement would itself be replaced.
    pub(super) checked: HashMap<Key, ClaimState>,
    pub(super) prices: Option<Supply>,
    pub(super) fit: Option<Arc<Fit>>,
    pub(super) has_recorded: bool,
    /// Why the last action failed. The timeouts apply all the same.
    pub(super) error: Option<String>,
}

/// What the API server showed of a claim's Node after it was tainted.
pub(super) struct Fresh {
    pub(super) node: Arc<Node>,
    pub(super) pods: Vec<Arc<Pod>>,
}

pub(super) enum Action {
    ListClaims,
    Taint,
    /// Also brings the replacements and their Nodes up to date in the cache.
    ReadFresh,
    /// Asks the provider about the claim, unless its last answers are recent.
    Check(Arc<Claim>),
    ReadPrices,
    Simulate,
    /// Stores these disruptions, which have no answer, so that provisioning plans the pods again.
    AskAgain(Vec<(Arc<Claim>, Disruption)>),
    /// Notes on the pool that the claim is deleted before its replacement exists.
    RecordDeletion,
    /// Notes which workloads are moved, and that the move's deletes may have begun.
    RecordMove,
    Delete,
    Undo(Undo),
}

/// Why the claims are not deleted yet.
enum Stop {
    /// For a change, and for this long at most.
    Wait(Duration),
    Perform(Action),
    Undo(Undo),
}

type Step<T = ()> = ControlFlow<Stop, T>;
const NEXT_STEP: Step = ControlFlow::Continue(());

fn perform<T>(action: Action) -> Step<T> {
    ControlFlow::Break(Stop::Perform(action))
}

fn undo<T>(scope: BackoffScope, why: String, discard: Vec<Arc<Claim>>) -> Step<T> {
    ControlFlow::Break(Stop::Undo(Undo { scope, why, discard, pools: BTreeSet::new() }))
}

pub(super) fn decide(
    at: Snapshot<'_>,
    cloud: &CloudInfo,
    command: &Command,
    seen: &Observed,
) -> Decision<Action> {
    Decision::new((), |decision| {
        let claim = command.live().next_back()?;
        let (disruption, replacements) = (claim.disruption()?, command.replacements());
        let pool = claim.pool_key().and_then(|key| at.view.pool(&key)).map(|it| &**it);
        // A reason may end at any step, so each step finds them afresh.
        let state = conditions::decide(at, cloud, claim, &seen.own);
        let progress = Progress { at, command, claim, pool, disruption, replacements, state, seen };
        match progress.steps().break_value() {
            Some(Stop::Undo(undo)) => Some(Action::Undo(undo.completed(at, command))),
            _ if !seen.has_tainted && seen.error.is_none() && progress.is_whole() => {
                Some(Action::Taint)
            }
            Some(Stop::Wait(left)) => decision.wait(left.min(until_next_window(at, command))),
            Some(Stop::Perform(action)) => Some(action),
            None => Some(Action::Delete),
        }
    })
}

/// A budget's window may begin at any full minute, and no watch reports that.
fn until_next_window(Snapshot { view, now, .. }: Snapshot<'_>, command: &Command) -> Duration {
    let mut budgets = command.pools().into_iter().filter_map(|key| view.pool(&key));
    match budgets.any(|pool| pool.budgets.iter().any(|it| it.schedule.is_some())) {
        true => Duration::from_secs(60 - now.as_second().unsigned_abs() % 60),
        false => Duration::MAX,
    }
}

struct Progress<'a> {
    at: Snapshot<'a>,
    command: &'a Command,
    /// The command's last claim, with its pool and its disruption.
    claim: &'a Arc<Claim>,
    pool: Option<&'a Pool>,
    disruption: Disruption,
    replacements: BTreeSet<Key>,
    /// Why the last claim should go now.
    state: Decision<conditions::Action, ClaimState>,
    seen: &'a Observed,
}

impl<'a> Progress<'a> {
    fn steps(&self) -> Step {
        let Self { at, command, claim, seen, .. } = *self;
        if !self.is_whole() {
            return self.finish_or_undo();
        }
        // A move that waited now would be finished without checks if it lost a claim.
        if command.is_move() && seen.has_recorded {
            return NEXT_STEP;
        }
        self.is_still_allowed()?;
        self.each_node(|claim, node| self.may_go(claim, node))?;
        let deletes_first = self.pool.filter(|_| delete_first::applies(at.view, claim));
        if deletes_first.is_none() {
            command.live().try_for_each(|it| self.answered(it))?;
            self.replacements_ready()?;
        }
        if let Some(error) = &seen.error {
            return self.wait(error.clone());
        }
        // Another drain may have used up a PodDisruptionBudget for the moment. A drain that waited
        // for it would let other pods take the room of a move.
        if command.is_move() {
            self.each_node(|claim, node| {
                let blocker = blockers::any(at.view, claim, node, command.reason, at.now);
                blocker.map_or(NEXT_STEP, |why| self.wait(why))
            })?;
        }

        // The rest is checked against the API server, now that the taints keep new pods away.
        self.each_node(|claim, _| self.is_unchanged(claim))?;
        if command.reason == DisruptionReason::Drifted && self.state.wanted.is_drift_unknown {
            return self.wait("the provider cannot say whether it is still drifted".into());
        }
        if let Some(pool) = deletes_first {
            return self.may_delete_first(pool);
        }
        self.claims(&self.replacements).try_for_each(|it| self.blame(it, self.would_stay(it)))?;
        if command.is_move() {
            self.blame_planned(self.saves())?;
        }
        self.pods_fit()?;
        if command.is_move() { perform(Action::RecordMove) } else { NEXT_STEP }
    }

    fn is_whole(&self) -> bool {
        self.command.live().count() == self.command.size()
    }

    /// A move that lacks a claim is finished if its deletes had begun.
    fn finish_or_undo(&self) -> Step {
        let why = "one of its claims is gone, or was never marked".into();
        match self.command.leader() {
            Some((_, part)) if part.is_validated => NEXT_STEP,
            _ if !self.seen.has_listed_claims => perform(Action::ListClaims),
            Some(_) => undo(BackoffScope::Pool(Failure::MoveUndone), why, vec![]),
            None => undo(BackoffScope::Nothing, why, vec![]),
        }
    }

    /// If `step` undoes a move, these pools pause and the move's others do not.
    fn blame_pools(&self, pools: impl IntoIterator<Item = Key>, mut step: Step) -> Step {
        if let ControlFlow::Break(Stop::Undo(undo)) = &mut step {
            undo.pools.extend(pools);
        }
        step
    }

    fn blame(&self, claim: &Claim, step: Step) -> Step {
        self.blame_pools(claim.pool_key(), step)
    }

    fn blame_planned(&self, step: Step) -> Step {
        self.blame_pools(self.command.planned_claims().map(|it| it.pool_key()), step)
    }

    fn each_node(&self, check: impl Fn(&Claim, &Node) -> Step) -> Step {
        self.command.live().try_for_each(|claim| {
            let step = only_node(self.at.view, claim).map(|node| check(claim, node));
            self.blame(claim, step.unwrap_or_else(|| self.keep("its Node is gone".into())))
        })
    }

    fn claims<'k>(
        &self,
        keys: impl IntoIterator<Item = &'k Key>,
    ) -> impl Iterator<Item = &'a Arc<Claim>> {
        keys.into_iter().filter_map(|key| self.at.view.claim(key))
    }

    fn time_left(&self, timeout: Duration) -> Option<Duration> {
        time_left(self.disruption.since, timeout, self.at.now)
    }

    /// Waits until `--replacement-timeout`, and then undoes the command.
    fn wait<T>(&self, why: String) -> Step<T> {
        let timeout = self.at.settings.replacement_timeout;
        match self.time_left(timeout) {
            Some(left) => ControlFlow::Break(Stop::Wait(left)),
            None if self.command.reason.only_removes() => undo(BackoffScope::Nothing, why, vec![]),
            None => {
                let why = format!("after {timeout:?}, {why}");
                undo(BackoffScope::Pool(Failure::ReplacementTimedOut), why, vec![])
            }
        }
    }

    /// Undoes the command, because one of its own nodes has to stay. A move pauses even so, because
    /// the next search may buy nodes for the others again.
    fn keep(&self, why: String) -> Step {
        match self.command.is_move() {
            true => undo(BackoffScope::Pool(Failure::MoveUndone), why, vec![]),
            false => undo(BackoffScope::Nothing, why, vec![]),
        }
    }

    /// A pause, or a budget of zero, calls off every command that has not begun to drain.
    fn is_still_allowed(&self) -> Step {
        let Snapshot { view, now, .. } = self.at;
        let called_off = |claim: &Arc<Claim>| {
            let (reason, pool) = (claim.disruption()?.reason, view.pool(&claim.pool_key()?)?);
            let closed = budget::closed(view, pool, reason, now);
            blockers::pause(view, claim)
                .or(closed)
                .filter(|_| !blockers::is_inevitable(claim, reason, now))
        };
        let mut pools = HashSet::default();
        let one_of_each_pool = self.command.live().filter(|it| pools.insert(it.pool_key()));
        let Some(why) = one_of_each_pool.filter_map(called_off).next() else { return NEXT_STEP };
        let is_awaited = |new: &Claim| {
            let mut old = view.claims().filter(|old| replacements_of(old).contains(&new.key()));
            old.any(|old| called_off(old).is_none())
        };
        let unused =
            self.claims(&self.replacements).filter(|it| self.may_discard(it) && !is_awaited(it));
        undo(BackoffScope::Nothing, why, unused.cloned().collect())
    }

    /// Checks that the command's reason still holds for `claim`, and that nothing protects it.
    fn may_go(&self, claim: &Claim, node: &Node) -> Step {
        let (Snapshot { view, settings, .. }, reason) = (self.at, self.command.reason);
        let ClaimState { reasons, is_drift_unknown, .. } = &self.state.wanted;
        match (reason, claim.pool_key().and_then(|key| view.pool(&key))) {
            (DisruptionReason::Underutilized, Some(pool)) if delay(pool, settings).is_some() => {}
            (DisruptionReason::Underutilized, _) => {
                return self
                    .keep(format!("the pool of {} no longer consolidates", claim.meta.name));
            }
            (DisruptionReason::OverLimit, Some(pool))
                if limits::is_surplus(view, pool, claim, |_| false) => {}
            (DisruptionReason::Drifted, _) if self.state.action.is_some() => {
                return perform(Action::Check(self.claim.clone()));
            }
            (DisruptionReason::Drifted, _) if *is_drift_unknown => {}
            _ if reason != DisruptionReason::OverLimit
                && reasons.iter().any(|(due, _)| *due == reason) => {}
            _ => return self.keep(format!("it no longer counts as {reason:?}")),
        }
        let pods = view.pods_on(&node.meta.name);
        let protection = blockers::protection(view, claim, node, pods, reason, self.at.now);
        protection.map_or(NEXT_STEP, |why| self.keep(why))
    }

    /// Checks that the API server shows no pod or protection that the cache lacks.
    fn is_unchanged(&self, claim: &Claim) -> Step {
        let (Snapshot { view, now, .. }, reason) = (self.at, self.command.reason);
        let Some(Fresh { node, pods }) = self.seen.fresh.get(&claim.key()) else {
            return perform(Action::ReadFresh);
        };
        if let Some(why) = blockers::protection(view, claim, node, pods, reason, now) {
            return self.keep(why);
        }
        let mut workload = pods.iter().filter(|pod| pod.is_reschedulable());
        if reason == DisruptionReason::Empty
            && (blockers::is_nominated(claim, now) || workload.next().is_some())
        {
            return self.keep("a pod has come or is expected".into());
        }
        let cached: HashSet<_> = view.pods_on(&node.meta.name).map(|it| &it.meta.uid).collect();
        if !reason.only_removes() && workload.any(|it| !cached.contains(&it.meta.uid)) {
            return self.wait("the cache lacks one of its pods".into());
        }
        NEXT_STEP
    }

    fn may_delete_first(&self, pool: &Pool) -> Step {
        if let Some((new, failure)) =
            delete_first::failed_successor(self.at.view, pool, self.at.now)
        {
            let why = format!("the new claim {} should itself be replaced", new.key());
            return undo(BackoffScope::Pool(failure), why, vec![]);
        }
        if self.seen.has_recorded { NEXT_STEP } else { perform(Action::RecordDeletion) }
    }

    fn answered(&self, claim: &Claim) -> Step {
        let waiting = claim.disruption().filter(|it| !it.reason.only_removes());
        let Some(Disruption { planned, retries, .. }) = waiting else { return NEXT_STEP };
        match planned.map(|it| it.blocked) {
            Some(Some(why)) if !goes_regardless(claim) => {
                let why = format!("its replacement is blocked: {why}");
                let step = undo(BackoffScope::Claim, why, vec![]);
                if retries.is_some() { self.blame(claim, step) } else { self.blame_planned(step) }
            }
            Some(_) => NEXT_STEP,
            None if retries.is_some() => {
                self.wait("provisioning has not planned its pods again".into())
            }
            None => match self.time_left(ANSWER_TIMEOUT.saturating_add(self.at.settings.batch_max))
            {
                Some(left) => ControlFlow::Break(Stop::Wait(left)),
                None => {
                    let why = "provisioning has not answered; is it running?".into();
                    undo(BackoffScope::Pool(Failure::ProvisioningNotAnswering), why, vec![])
                }
            },
        }
    }
}
