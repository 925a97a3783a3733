//! Decides whether a claim is empty, consolidatable, expired or drifted, and shows that in its conditions.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use lifecycle_api::{
    ApiVersion, Claim, DisruptionReason, Marker, Node, NodeClass, Pool, Stage, keys,
};
use lifecycle_core::{Condition, ConditionStatus};

use super::{
    drift::{self, TypeCheck},
    forceful,
    times::with_clamped_times,
};
use crate::{
    rules::{
        buffers::holds_room,
        consolidation, has_workload,
        interruption::Notice,
        launch::{SLOW_START, starts_slowly},
        limits, only_node,
    },
    runtime::{CloudInfo, Decision, Event, Snapshot, age, time_left},
};

/// `joiner/empty-since` is written only after this long, which saves two writes for a new node.
const STORE_EMPTY_AFTER: Duration = Duration::from_secs(5);

/// Why a claim should be disrupted, and since when. The reason that is tried first comes first.
pub(super) type DisruptionReasons = Vec<(DisruptionReason, Timestamp)>;

/// The provider's answers about one claim.
#[derive(Clone, Default)]
pub(super) struct ProviderAnswers {
    pub(super) catalogue: Option<TypeCheck>,
    /// When the provider answered, and its reason for drift.
    pub(super) drift: Option<(Timestamp, Option<String>)>,
}

#[derive(Default)]
pub(super) struct Observed {
    /// When this process last saw a workload pod come to or leave the node.
    pub(super) last_pod_event: Option<Timestamp>,
    /// The same for the pods that end by themselves soon, which do not restart `consolidateAfter`.
    pub(super) last_brief_pod: Option<Timestamp>,
    pub(super) answers: ProviderAnswers,
    /// How long the next provider call must wait, because the last one failed.
    pub(super) call_backoff: Option<Duration>,
}

#[derive(Debug)]
pub(super) enum Action {
    GetCatalogue,
    GetDrift,
}

pub(super) struct ClaimState {
    pub(super) claim: Claim,
    pub(super) reasons: DisruptionReasons,
    /// Since when its node has had the same workload pods, or none.
    pub(super) unchanged_since: Option<Timestamp>,
    /// Why the claim has drifted.
    pub(super) drift: Option<String>,
    /// Whether the provider's drift check could not be made.
    pub(super) is_drift_unknown: bool,
}

pub(super) fn decide(
    at: Snapshot<'_>,
    cloud: &CloudInfo,
    claim: &Claim,
    seen: &Observed,
) -> Decision<Action, ClaimState> {
    let state = ClaimState {
        claim: with_clamped_times(at, claim),
        reasons: vec![],
        unchanged_since: None,
        drift: None,
        is_drift_unknown: false,
    };
    Decision::new(state, |decision| {
        // What an invalid pool asks for is unknown. Its claims keep their conditions but get no
        // reason, so a disruption that is in progress is undone.
        let pool = at.view.pool(&claim.pool_key()?)?;
        if !at.scope.owns_pool(at.view, pool) || pool.validate().is_err() {
            return None;
        }
        let node = only_node(at.view, claim);
        let mut decider = Decider { at, cloud, pool, node, seen, decision };
        let notice = Notice::in_force(at.view, claim, at.now)
            .map(|it| (DisruptionReason::Interrupted, it.since));
        decider.decision.wanted.reasons.extend(notice);
        let since = claim.meta.created.unwrap_or(at.now);
        let over =
            limits::must_shrink(at.view, pool).then_some((DisruptionReason::OverLimit, since));
        decider.decision.wanted.reasons.extend(over);
        let registered = claim.reached_at(Stage::Registered);
        if let Some(since) = registered.filter(|_| !claim.has_reached(Stage::Initialized)) {
            decider.decision.has_passed(since, SLOW_START, at.now);
        }
        decider.emptiness();
        decider.expiry();
        let action = decider.drift();
        let ClaimState { claim, reasons, is_drift_unknown, .. } = &mut decision.wanted;
        if reasons.is_empty() && !*is_drift_unknown {
            claim.meta.annotations.remove(keys::REPLACEMENT_BACKOFF);
        }
        action
    })
}

/// A condition's time is not Joiner's to rewrite, so one that is far ahead is ignored.
fn initialized_at(claim: &Claim, now: Timestamp) -> Option<Timestamp> {
    let at = claim.reached_at(Stage::Initialized)?;
    Some(if age(now, at) > Duration::from_mins(1) { Timestamp::UNIX_EPOCH } else { at })
}

struct Decider<'a> {
    at: Snapshot<'a>,
    cloud: &'a CloudInfo,
    pool: &'a Pool,
    node: Option<&'a Arc<Node>>,
    seen: &'a Observed,
    decision: &'a mut Decision<Action, ClaimState>,
}

impl Decider<'_> {
    /// Sets the marker's condition with `reason`, or removes it. Returns since when it is True.
    fn mark(&mut self, marker: Marker, reason: Option<&str>) -> Option<Timestamp> {
        let claim = &mut self.decision.wanted.claim;
        let kind = claim.version.marker_condition(marker);
        match reason {
            Some(reason) => {
                let condition = Condition::new(kind, ConditionStatus::True).because(reason, reason);
                claim.set_condition(condition, self.at.now)
            }
            None => claim.status.conditions.remove(kind),
        }
        claim.status.conditions.true_since(kind)
    }

    fn emptiness(&mut self) {
        let (Snapshot { view, settings, now, .. }, pool) = (self.at, self.pool);
        let claim = &mut self.decision.wanted.claim;
        let is_empty = self.node.is_some()
            && (claim.has_reached(Stage::Initialized) || starts_slowly(claim, now))
            && !has_workload(view, claim)
            && !holds_room(claim);
        let Some(delay) = pool.empty_after.filter(|_| is_empty && pool.replicas.is_none()) else {
            claim.meta.annotations.remove(keys::EMPTY_SINCE);
            return self.steadiness();
        };
        // Pods may have left while Joiner was down, so without a record the timer starts now.
        let (stored, version) = (claim.annotated_time(keys::EMPTY_SINCE), claim.version);
        let unknown = if starts_slowly(claim, now) { Timestamp::UNIX_EPOCH } else { now };
        let initialized = initialized_at(claim, now).unwrap_or(unknown);
        let since = stored.max(self.seen.last_pod_event).unwrap_or(now).max(initialized);
        let is_idle = |it| self.decision.has_passed(it, settings.min_empty_time, now);
        let is_due = self.seen.last_brief_pod.is_none_or(is_idle)
            & self.decision.has_passed(since, delay.max(settings.min_empty_time), now);
        let is_stored =
            is_due || stored.is_some() || self.decision.has_passed(since, STORE_EMPTY_AFTER, now);
        let ClaimState { claim, reasons, unchanged_since, .. } = &mut self.decision.wanted;
        if is_stored {
            claim.meta.annotations.set(keys::EMPTY_SINCE, since.to_string());
            if version == ApiVersion::V1 {
                claim.status.last_pod_event_time = Timestamp::from_second(since.as_second()).ok();
            }
        }
        *unchanged_since = Some(since);
        reasons.extend(is_due.then_some((DisruptionReason::Empty, since)));
        let has_condition = version.pick(is_due, is_stored);
        self.mark(Marker::Idle, has_condition.then_some(version.marker_condition(Marker::Idle)));
    }

    /// A node with pods takes part in consolidation once they have been unchanged for a while.
    fn steadiness(&mut self) {
        let (Snapshot { settings, now, .. }, claim) = (self.at, &self.decision.wanted.claim);
        let initialized = initialized_at(claim, now).filter(|_| self.node.is_some());
        let (version, delay) = (claim.version, consolidation::delay(self.pool, settings));
        let Some((initialized, delay)) = initialized.zip(delay) else {
            self.mark(Marker::Idle, None);
            return;
        };
        // Pods may have changed while Joiner was down, so the timer starts now unless it had ended.
        let kind = version.marker_condition(Marker::Idle);
        let ended =
            claim.status.conditions.true_since(kind).and_then(|it| it.checked_sub(delay).ok());
        let since = self.seen.last_pod_event.or(ended).unwrap_or(now).max(initialized);
        let is_due = self.decision.has_passed(since, delay, now);
        self.decision.wanted.unchanged_since = Some(since);
        self.mark(Marker::Idle, (is_due && version == ApiVersion::V1).then_some(kind));
    }

    /// The expiry that launches replacements first: a Provisioner's, `joiner/expiry=graceful`, or
    /// the one that comes before a forceful expiry.
    fn expiry(&mut self) {
        let (Snapshot { view, now, .. }, claim) = (self.at, &self.decision.wanted.claim);
        let own = claim.spec.expire_after.as_ref().and_then(|life| life.get());
        let kind = claim.version.marker_condition(Marker::Expired);
        let life = match forceful::expiry(view, claim) {
            // The pool is counted only when that matters, and a change of its size undoes nothing.
            Some((created, life))
                if age(created, now) < life / 2 || claim.status.conditions.is_true(kind) =>
            {
                Some(life / 2)
            }
            Some((_, life)) => Some(forceful::replacement_age(view, self.pool, life)),
            None => own.or(self.pool.expire_after),
        };
        // A linked Machine is younger than its Node.
        let node = self.node.filter(|_| claim.version == ApiVersion::V1Alpha5);
        let created =
            claim.meta.created.into_iter().chain(node.and_then(|it| it.meta.created)).min();
        let is_expired = created
            .zip(life)
            .is_some_and(|(at, life)| self.decision.has_passed(at, life, self.at.now));
        let since = self.mark(Marker::Expired, is_expired.then_some("Expired"));
        self.decision.wanted.reasons.extend(since.map(|since| (DisruptionReason::Expired, since)));
    }

    fn drift(&mut self) -> Option<Action> {
        let (Snapshot { view, settings, now, .. }, seen) = (self.at, self.seen);
        let claim = &mut self.decision.wanted.claim;
        if !claim.has_reached(Stage::Launched) {
            return None;
        }
        let held = claim.status.conditions.get(claim.version.marker_condition(Marker::Drifted));
        let held = held.filter(|it| it.is_true());
        let was_lost = held.is_some_and(|it| it.reason.as_deref() == Some(drift::BY_TYPE));
        // A Machine's condition keeps no reason while it is True.
        let may_be_lost = was_lost || held.is_some_and(|it| it.reason.is_none());
        let has_condition = held.is_some();
        drift::update_hash_version(claim, self.pool, has_condition);
        if let Some(reason) = drift::from_pool(claim, self.node.map(|it| &**it), self.pool) {
            return self.conclude(Some(reason));
        }
        if let Some(since) = self.node.and_then(|it| drift::daemon_lacks_room_since(view, it))
            && self.decision.has_passed(since, drift::DAEMON_PATIENCE, now)
        {
            return self.conclude(Some(drift::BY_DAEMON));
        }
        let claim = &mut self.decision.wanted.claim;
        if let Some(class) = claim.spec.class.as_ref().filter(|_| self.cloud.has_class_objects)
            && view.get::<NodeClass>("", &class.name).is_none()
        {
            let message = "it cannot be checked for drift, because its node class does not exist";
            self.decision.events.push(Event::warning(claim, "DriftUnknown", message));
            return self.unknown(Duration::from_mins(1));
        }

        // A new instance type may be missing from some of the cloud's answers for a while.
        let (grace, timeout) = (settings.instance_type_grace, settings.missing_type_timeout);
        let mut is_in_doubt = false;
        if claim.meta.created.is_some_and(|at| time_left(at, grace, now).is_none()) {
            let is_current =
                |it: &TypeCheck| !self.decision.has_passed(it.answered, it.interval(timeout), now);
            let Some(check) = seen.answers.catalogue.filter(is_current) else {
                return self.ask(Action::GetCatalogue);
            };
            if check.is_lost(timeout, was_lost) {
                return self.conclude(Some(drift::BY_TYPE));
            }
            is_in_doubt = may_be_lost && !check.is_listed();
        }
        match &seen.answers.drift {
            Some((at, reason)) if !self.decision.has_passed(*at, drift::INTERVAL, now) => {
                if reason.is_none() && is_in_doubt {
                    return self.unknown(drift::INTERVAL);
                }
                self.conclude(reason.as_deref())
            }
            _ => self.ask(Action::GetDrift),
        }
    }

    fn ask(&mut self, action: Action) -> Option<Action> {
        self.seen.call_backoff.map_or(Some(action), |pause| self.unknown(pause))
    }

    /// The condition stays as it is, but no replacement starts or finishes because of it.
    fn unknown(&mut self, pause: Duration) -> Option<Action> {
        self.decision.wanted.is_drift_unknown = true;
        self.decision.wait(pause)
    }

    fn conclude(&mut self, reason: Option<&str>) -> Option<Action> {
        let since = self.mark(Marker::Drifted, reason);
        self.decision.wanted.drift = reason.map(Into::into);
        self.decision.wanted.reasons.extend(since.map(|since| (DisruptionReason::Drifted, since)));
        self.decision.wait(drift::INTERVAL)
    }
}
