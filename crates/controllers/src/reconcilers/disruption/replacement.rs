//! Decides the next step for a claim that has been chosen for disruption: wait, delete it, or undo.
//!
//! `joiner/disruption` is set first and removed last, so after a restart the annotation leads to
//! anything else that was left half done.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use lifecycle_api::{Claim, Disruption, DisruptionReason, Key, Node, Pod, Pool, Stage, keys};
use lifecycle_core::{Condition, ConditionStatus, text::first_few};

use super::{
    conditions::{ClaimState, DisruptionReasons},
    drift,
    fit::Fit,
    forceful, only_node,
};
use crate::{
    hash::HashMap,
    rules::{
        blockers, budget, delete_first,
        generations::is_edited,
        has_workload,
        interruption::Notice,
        limits,
        pause::Failure,
        replacement::{goes_regardless, replacements_of},
    },
    runtime::{Decision, Snapshot, stored_time_left, time_left},
};

pub(super) const CONDITION: &str = "DisruptionReason";
/// A change of a replacement does not trigger a reconcile of the old claim, so it is polled.
const RECHECK: Duration = Duration::from_millis(500);
/// The same once each reconcile makes requests.
const RECHECK_FRESH: Duration = Duration::from_secs(2);
/// Provisioning answers within one batch, so no answer after this long means that it is not running.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_mins(2);
/// How often provisioning is asked again. The limit ends a disagreement between the two simulations.
const MAX_RETRIES: u8 = 3;

#[derive(Default)]
pub(super) struct Observed {
    pub(super) reasons: DisruptionReasons,
    pub(super) is_drift_unknown: bool,
    /// The last copy of a replacement that got `joiner/failure`. It may be gone by now.
    pub(super) failed: Option<Arc<Claim>>,
    pub(super) has_tainted: bool,
    pub(super) has_recorded_deletion: bool,
    pub(super) fresh: Option<Fresh>,
    /// Whether each replacement would itself be replaced.
    pub(super) checked: HashMap<Key, ClaimState>,
    pub(super) fit: Option<Arc<Fit>>,
    /// Why the last action failed. The timeouts apply all the same.
    pub(super) error: Option<String>,
}

/// What the API server showed after the Node was tainted.
pub(super) struct Fresh {
    pub(super) node: Arc<Node>,
    pub(super) pods: Vec<Arc<Pod>>,
}

pub(super) enum Action {
    Taint(Arc<Node>),
    /// Also brings the replacements and their Nodes up to date in the cache.
    ReadFresh {
        node: String,
        replacements: Vec<Key>,
    },
    Check(Arc<Claim>),
    Simulate,
    /// Stores this disruption, which has no answer, so that provisioning plans the pods again.
    AskAgain(Disruption),
    /// Notes on the pool that the claim is deleted before its replacement exists.
    RecordDeletion,
    Delete {
        reason: DisruptionReason,
        is_replaced: bool,
        node: Arc<Node>,
    },
    Undo(DisruptionReason, Undo),
    /// Removes the taint, the condition and the annotation, where they are present.
    Restore,
}

pub(super) struct Undo {
    pub(super) back_off: BackOff,
    pub(super) why: String,
    /// The replacements to delete.
    pub(super) discard: Vec<Arc<Claim>>,
}

/// What waits before it is disrupted again, after a disruption is undone.
#[derive(Debug, Clone, Copy)]
pub(super) enum BackOff {
    Nothing,
    /// Only this claim, so that the pool's others are tried.
    Claim,
    Pool(Failure),
}

/// Why the old claim is not deleted yet.
enum Stop {
    Wait,
    Perform(Action),
    Undo(Undo),
}

type Step = ControlFlow<Stop>;
const NEXT_STEP: Step = ControlFlow::Continue(());

fn perform(action: Action) -> Step {
    ControlFlow::Break(Stop::Perform(action))
}

fn undo(back_off: BackOff, why: String, discard: Vec<Arc<Claim>>) -> Step {
    ControlFlow::Break(Stop::Undo(Undo { back_off, why, discard }))
}

pub(super) fn decide(at: Snapshot<'_>, claim: &Claim, seen: &Observed) -> Decision<Action, Claim> {
    Decision::<_, Claim>::new(claim.clone(), |decision| {
        // A claim of a move gets here only if its `joiner/move` is missing or cannot be read.
        let disruption =
            claim.disruption().filter(|it| it.reason != DisruptionReason::Underutilized);
        let (Some(disruption), Some(node)) = (disruption, only_node(at.view, claim)) else {
            // This also clears what Karpenter leaves when it stops in the middle of a disruption.
            return Some(Action::Restore);
        };
        let (reason, replacements) = (disruption.reason, replacements_of(claim));
        let is_replaced = !replacements.is_empty();
        let pool = claim.pool_key().and_then(|key| at.view.pool(&key)).map(|it| &**it);
        let progress = Progress { at, claim, node, pool, disruption, replacements, seen };
        match progress.steps().break_value() {
            Some(Stop::Undo(undo)) => Some(Action::Undo(reason, undo)),
            _ if !seen.has_tainted && seen.error.is_none() => {
                let reason = format!("{reason:?}");
                let condition = Condition::new(CONDITION, ConditionStatus::True);
                decision.wanted.set_condition(condition.because(&reason, &reason), at.now);
                Some(Action::Taint(node.clone()))
            }
            Some(Stop::Wait) if seen.fresh.is_some() => decision.wait(RECHECK_FRESH),
            Some(Stop::Wait) => decision.wait(RECHECK),
            Some(Stop::Perform(action)) => Some(action),
            None => Some(Action::Delete { reason, is_replaced, node: node.clone() }),
        }
    })
}

struct Progress<'a> {
    at: Snapshot<'a>,
    claim: &'a Claim,
    node: &'a Node,
    pool: Option<&'a Pool>,
    disruption: Disruption,
    replacements: Vec<Key>,
    seen: &'a Observed,
}

impl Progress<'_> {
    fn steps(&self) -> Step {
        let (Self { at, claim, node, seen, .. }, reason) = (self, self.disruption.reason);
        let is_due = match self.pool.filter(|_| reason == DisruptionReason::OverLimit) {
            Some(pool) => limits::is_surplus(at.view, pool, claim, |_| false),
            None => seen.reasons.iter().any(|(due, _)| *due == reason),
        };
        let may_be_due = is_due || seen.is_drift_unknown && reason == DisruptionReason::Drifted;
        if !may_be_due {
            return undo(BackOff::Nothing, format!("it no longer counts as {reason:?}"), vec![]);
        }
        self.is_still_allowed()?;
        self.unprotected(node, at.view.pods_on(&node.meta.name))?;
        let deletes_first = self.pool.filter(|_| delete_first::applies(at.view, claim));
        if deletes_first.is_none() {
            self.answered()?;
            self.replacements_ready()?;
        }
        if let Some(error) = &seen.error {
            return self.wait(error.clone());
        }

        // The rest is checked against the API server, now that the taint keeps new pods away.
        let Some(fresh) = &seen.fresh else {
            let (node, replacements) = (node.meta.name.clone(), self.replacements.clone());
            return perform(Action::ReadFresh { node, replacements });
        };
        self.unprotected(&fresh.node, &fresh.pods)?;
        let is_needed = blockers::is_nominated(claim, at.now)
            || fresh.pods.iter().any(|pod| pod.is_reschedulable());
        if reason == DisruptionReason::Empty && is_needed {
            return undo(BackOff::Nothing, "a pod has come or is expected".into(), vec![]);
        }
        if !is_due {
            return self.wait("the provider cannot say whether it is still drifted".into());
        }
        if let Some(pool) = deletes_first {
            return self.may_delete_first(pool);
        }
        self.claims(&self.replacements).try_for_each(|it| self.would_stay(it))?;
        self.pods_fit()
    }

    /// A pause, or a budget of zero, calls off every disruption that has not begun to drain.
    fn is_still_allowed(&self) -> Step {
        let Snapshot { view, now, .. } = self.at;
        let called_off = |claim: &Claim| {
            let (reason, pool) = (claim.disruption()?.reason, view.pool(&claim.pool_key()?)?);
            let closed = budget::closed(view, pool, reason, now);
            blockers::pause(view, claim)
                .or(closed.filter(|_| !blockers::is_inevitable(claim, reason, now)))
        };
        let Some(why) = called_off(self.claim) else { return NEXT_STEP };
        let is_awaited = |new: &Claim| {
            let mut old = view.claims().filter(|old| replacements_of(old).contains(&new.key()));
            old.any(|old| called_off(old).is_none())
        };
        let unused =
            self.claims(&self.replacements).filter(|it| self.may_discard(it) && !is_awaited(it));
        undo(BackOff::Nothing, why, unused.cloned().collect())
    }

    fn may_delete_first(&self, pool: &Pool) -> Step {
        if let Some((new, failure)) =
            delete_first::failed_successor(self.at.view, pool, self.at.now)
        {
            let why = format!("the new claim {} should itself be replaced", new.key());
            return undo(BackOff::Pool(failure), why, vec![]);
        }
        if self.seen.has_recorded_deletion { NEXT_STEP } else { perform(Action::RecordDeletion) }
    }

    fn claims<'a>(
        &'a self,
        keys: impl IntoIterator<Item = &'a Key>,
    ) -> impl Iterator<Item = &'a Arc<Claim>> {
        keys.into_iter().filter_map(|key| self.at.view.claim(key))
    }

    fn is_late(&self, timeout: Duration) -> bool {
        time_left(self.disruption.since, timeout, self.at.now).is_none()
    }

    /// Waits until `--replacement-timeout`, and then undoes the disruption.
    fn wait(&self, why: String) -> Step {
        let timeout = self.at.settings.replacement_timeout;
        match self.disruption.reason {
            _ if !self.is_late(timeout) => ControlFlow::Break(Stop::Wait),
            reason if reason.only_removes() => undo(BackOff::Nothing, why, vec![]),
            _ => {
                let why = format!("after {timeout:?}, {why}");
                undo(BackOff::Pool(Failure::ReplacementTimedOut), why, vec![])
            }
        }
    }

    fn unprotected<'a>(&self, node: &Node, pods: impl IntoIterator<Item = &'a Arc<Pod>>) -> Step {
        blockers::protection(self.claim, node, pods, self.disruption.reason, self.at.now)
            .map_or(NEXT_STEP, |why| undo(BackOff::Nothing, why, vec![]))
    }

    fn answered(&self) -> Step {
        match self.disruption.answer.as_ref().map(|answer| &answer.blocked) {
            _ if self.disruption.reason.only_removes() => NEXT_STEP,
            Some(Some(why)) if !goes_regardless(self.claim) => {
                undo(BackOff::Claim, format!("its replacement is blocked: {why}"), vec![])
            }
            Some(_) => NEXT_STEP,
            None if self.disruption.retries.is_some() => {
                self.wait("provisioning has not planned its pods again".into())
            }
            None if self.is_late(ANSWER_TIMEOUT.saturating_add(self.at.settings.batch_max)) => {
                let why = "provisioning has not answered; is it running?".into();
                undo(BackOff::Pool(Failure::ProvisioningNotAnswering), why, vec![])
            }
            None => ControlFlow::Break(Stop::Wait),
        }
    }

    fn replacements_ready(&self) -> Step {
        for key in &self.replacements {
            let failed = self.seen.failed.as_ref().filter(|it| it.key() == *key);
            match (self.at.view.claim(key), failed) {
                (Some(it), _) if !it.meta.is_deleting() => {}
                (Some(it), _) | (_, Some(it)) => return has_ended(it),
                // The cache may not show it yet.
                _ if self.seen.fresh.is_none() => return NEXT_STEP,
                _ => {
                    let why = format!("its replacement {key} is gone");
                    return undo(BackOff::Pool(Failure::ReplacementFailed), why, vec![]);
                }
            }
        }
        self.claims(&self.replacements).try_for_each(|it| self.is_ready(it))
    }

    fn is_ready(&self, new: &Claim) -> Step {
        let state = match new.provider_id() {
            // Until it is read afresh, the Node may be older than the claim's conditions.
            _ if new.has_reached(Stage::Initialized) && self.seen.fresh.is_none() => {
                return NEXT_STEP;
            }
            _ if new.has_reached(Stage::Initialized) => {
                if only_node(self.at.view, new).is_some_and(|node| node.is_ready()) {
                    return NEXT_STEP;
                }
                "is not Ready".into()
            }
            Some(id) if !new.has_reached(Stage::Registered) => format!("({id}) is not registered"),
            _ => "is not initialized".to_owned(),
        };
        self.wait(format!("its replacement {} {state}", new.key()))
    }

    /// Whether `claim` was created after this disruption began, and so may have been bought for it.
    fn is_new(&self, claim: &Claim) -> bool {
        let since = self.disruption.since;
        claim.meta.created.and_then(|at| stored_time_left(at, Duration::ZERO, since)).is_some()
    }

    /// Whether deleting `new` takes a node from no pod.
    fn may_discard(&self, new: &Claim) -> bool {
        let Snapshot { view, scope, .. } = self.at;
        let mut draining = view.claims().filter(|it| it.meta.is_deleting());
        self.is_new(new)
            && scope.owns_claim(view, new)
            && !has_workload(view, new)
            && !draining.any(|old| replacements_of(old).contains(&new.key()))
    }

    /// A replacement that would itself be replaced starts a roll that never ends.
    fn would_stay(&self, new: &Arc<Claim>) -> Step {
        let (Snapshot { view, scope, .. }, key) = (self.at, new.key());
        if !scope.owns_claim(view, new) {
            return NEXT_STEP;
        }
        if let Some(notice) = Notice::of(new) {
            let why = format!("its replacement {key} cannot stay: {notice}");
            return undo(BackOff::Pool(Failure::ReplacementFailed), why, vec![]);
        }
        let Some(state) = self.seen.checked.get(&key) else {
            return perform(Action::Check(new.clone()));
        };
        let is_expired = forceful::expiry(view, new)
            .is_some_and(|(created, life)| time_left(created, life, self.at.now).is_none())
            || state.reasons.iter().any(|(reason, _)| *reason == DisruptionReason::Expired);
        let (failure, how) = match state.drift.as_deref() {
            _ if is_expired => (Failure::ReplacementExpired, "has already expired".into()),
            Some(reason @ drift::BY_HASH) => {
                (Failure::ReplacementOutdated, format!("is itself drifted ({reason})"))
            }
            Some(reason) => (Failure::ReplacementDrifted, format!("is itself drifted ({reason})")),
            None if state.is_drift_unknown => {
                return self.wait(format!("its replacement {key} cannot be checked for drift"));
            }
            None => return NEXT_STEP,
        };
        // A claim that was asked for before the last edit says nothing about the next one.
        let then = self.pool.zip(self.disruption.generations);
        let back_off = match () {
            () if then.is_some_and(|(pool, then)| is_edited(view, pool, then)) => BackOff::Nothing,
            () if !self.is_new(new) => BackOff::Pool(Failure::ReplacementOutdated),
            () => BackOff::Pool(failure),
        };
        let discard = Vec::from_iter(self.may_discard(new).then(|| new.clone()));
        undo(back_off, format!("its replacement {key} {how}"), discard)
    }

    /// Provisioning planned with the catalogue, but a real Node may be smaller, or tainted.
    fn pods_fit(&self) -> Step {
        let (view, old) = (self.at.view, self.claim.key());
        let is_static = self.pool.is_some_and(|pool| pool.replicas.is_some());
        // An answer that names no claim is checked too, because it may have come only after the
        // node that was bought for these pods had initialized.
        if self.disruption.reason.only_removes() || is_static {
            return NEXT_STEP;
        }
        let Some(fit) = &self.seen.fit else { return perform(Action::Simulate) };
        let Some(pod) = fit.unplaced.get(&old).filter(|_| !goes_regardless(self.claim)) else {
            // Provisioning may have bought another node for the pods since it answered.
            return self.claims(fit.hosts.get(&old).into_iter().flatten()).try_for_each(|host| {
                let is_new = self.is_new(host);
                if is_new || !host.has_reached(Stage::Initialized) {
                    self.is_ready(host)?;
                }
                if is_new { self.would_stay(host) } else { NEXT_STEP }
            });
        };
        let idle: Vec<_> =
            self.claims(&self.replacements).filter(|it| !has_workload(view, it)).collect();
        let Some(first) = idle.first() else { return self.ask_again(pod) };
        let cause = only_node(view, first).and_then(|node| misfit(pod, first, node));
        let why = format!(
            "pod {} does not fit on its replacement {}{}",
            pod.path(),
            first.key(),
            cause.map(|cause| format!(", which {cause}")).unwrap_or_default()
        );
        let unused = idle.into_iter().filter(|it| !fit.used.contains(&it.key()));
        let discard = unused.filter(|it| self.may_discard(it)).cloned().collect();
        undo(BackOff::Pool(Failure::ReplacementUnsuitable), why, discard)
    }

    /// A node looks free between an eviction and the evicted pod's successor, so a roll often loses
    /// planned room. Provisioning then buys another node, which an undo would leave unused.
    fn ask_again(&self, pod: &Pod) -> Step {
        let retries = self.disruption.retries.unwrap_or(0);
        if retries >= MAX_RETRIES {
            let why = format!("other pods have taken the room for pod {}", pod.path());
            return undo(BackOff::Claim, why, vec![]);
        }
        let mut again = self.disruption.clone();
        (again.answer, again.retries) = (None, Some(retries + 1));
        perform(Action::AskAgain(again))
    }
}

/// Undoes the disruption, because someone has deleted the replacement `new`.
fn has_ended(new: &Claim) -> Step {
    let cause = new.meta.annotations.get(keys::FAILURE);
    let mut why = match cause {
        Some(cause) => format!("its replacement {} failed ({cause})", new.key()),
        None => format!("its replacement {} was deleted", new.key()),
    };
    // A claim that launch has refused at once still has its first, empty condition.
    let launch = new.stage(Stage::Launched).filter(|it| !it.is_true());
    let launch = launch.filter(|it| it.reason.as_deref() != Some("AwaitingReconciliation"));
    if let Some(id) = new.provider_id().filter(|_| !new.has_reached(Stage::Registered)) {
        why += &format!(": the machine {id} never registered");
    } else if let Some(message) = launch.and_then(|it| it.message.as_deref()) {
        why += &format!(": {message}");
    }
    let is_expired = cause == Some(forceful::EXPIRED);
    let failure = if is_expired { Failure::ReplacementExpired } else { Failure::ReplacementFailed };
    undo(BackOff::Pool(failure), why, vec![])
}

/// How `node` differs from what its claim asked for, if that is plain to see.
fn misfit(pod: &Pod, claim: &Claim, node: &Node) -> Option<String> {
    let taints = node.taints.iter().filter(|it| !it.is_tolerated_by(&pod.spec.tolerations));
    let taints: Vec<_> = taints.collect();
    if !taints.is_empty() {
        return Some(format!("has the taint {}", first_few(&taints, 3)));
    }
    let mut requests = claim.spec.requests.entries();
    let (name, needed) =
        requests.find(|(name, needed)| node.allocatable.amount(name) < **needed)?;
    Some(format!(
        "has {} {name} allocatable where {needed} is needed",
        node.allocatable.amount(name)
    ))
}

/// Whether disruption's taint must come off `node` when its claim is restored.
pub(super) fn is_tainted(node: &Node) -> bool {
    node.has_taint(keys::DISRUPTED) && !node.meta.is_deleting()
}
