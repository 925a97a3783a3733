//! Checks that a command's replacements are ready, would stay, and cost what was planned.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionReason, Stage, keys};

use super::{
    super::{drift, forceful, undo::BackoffScope},
    Action, NEXT_STEP, Progress, Step, Stop, perform, undo,
};
use crate::{
    rules::{
        consolidation::min_saving, generations::is_edited, has_workload, interruption::Notice,
        only_node, pause::Failure, replacement::replacements_of,
    },
    runtime::{Snapshot, stored_time_left, time_left},
};

/// No watch reports a price that was missing.
const RECHECK_PRICE: Duration = Duration::from_secs(10);

impl Progress<'_> {
    pub(super) fn replacements_ready(&self) -> Step {
        for key in &self.replacements {
            let failed = self.seen.failed.as_ref().filter(|it| it.key() == *key);
            match (self.at.view.claim(key), failed) {
                (Some(it), _) if !it.meta.is_deleting() => {}
                (Some(it), _) | (_, Some(it)) => return self.blame(it, has_ended(it)),
                // The cache may not show it yet.
                _ if self.seen.fresh.is_empty() => return NEXT_STEP,
                _ => {
                    let why = format!("its replacement {key} is gone");
                    let planned = self.command.planned_claims().filter(|it| it.key() == *key);
                    let step = undo(BackoffScope::Pool(Failure::ReplacementFailed), why, vec![]);
                    return self.blame_pools(planned.map(|it| it.pool_key()), step);
                }
            }
        }
        self.claims(&self.replacements).try_for_each(|it| self.blame(it, self.is_ready(it)))
    }

    pub(super) fn is_ready(&self, new: &Claim) -> Step {
        let state = match new.provider_id() {
            // Until it is read afresh, the Node may be older than the claim's conditions.
            _ if new.has_reached(Stage::Initialized) && self.seen.fresh.is_empty() => {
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

    /// Whether `claim` was created after this command began, and so may have been bought for it.
    pub(super) fn is_new(&self, claim: &Claim) -> bool {
        let is_later = |at: Timestamp| stored_time_left(at, Duration::ZERO, self.disruption.since);
        claim.meta.created.and_then(is_later).is_some()
    }

    /// Whether deleting `new` takes a node from no pod.
    pub(super) fn may_discard(&self, new: &Claim) -> bool {
        let Snapshot { view, scope, .. } = self.at;
        let mut draining = view.claims().filter(|it| it.meta.is_deleting());
        self.is_new(new)
            && scope.owns_claim(view, new)
            && !has_workload(view, new)
            && !draining.any(|old| replacements_of(old).contains(&new.key()))
    }

    /// A replacement that would itself be replaced starts a roll that never ends.
    pub(super) fn would_stay(&self, new: &Arc<Claim>) -> Step {
        let (Snapshot { view, scope, .. }, key) = (self.at, new.key());
        if !scope.owns_claim(view, new) {
            return NEXT_STEP;
        }
        if let Some(notice) = Notice::of(new) {
            let why = format!("its replacement {key} cannot stay: {notice}");
            return undo(BackoffScope::Pool(Failure::ReplacementFailed), why, vec![]);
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
        let scope = match () {
            () if then.is_some_and(|(pool, it)| is_edited(view, pool, it)) => BackoffScope::Nothing,
            () if !self.is_new(new) => BackoffScope::Pool(Failure::ReplacementOutdated),
            () => BackoffScope::Pool(failure),
        };
        let discard = Vec::from_iter(self.may_discard(new).then(|| new.clone()));
        undo(scope, format!("its replacement {key} {how}"), discard)
    }

    /// Prices may have changed, and a cloud may launch another offering than it was asked for. Half
    /// the usual saving is enough, because the replacements have been bought already.
    pub(super) fn saves(&self) -> Step {
        let Snapshot { view, settings, .. } = self.at;
        let Some(supply) = &self.seen.prices else { return perform(Action::ReadPrices) };
        let priced = |claim: &Claim| {
            let found = claim.pool_key().and_then(|key| {
                let share = min_saving(view.pool(&key)?, settings).unwrap_or(settings.min_saving);
                Some((supply.price_of(claim)?, share))
            });
            match found {
                Some(found) => ControlFlow::Continue(found),
                None if self.time_left(settings.replacement_timeout).is_some() => {
                    ControlFlow::Break(Stop::Wait(RECHECK_PRICE))
                }
                None => self.wait(format!("the price of {} is not known", claim.meta.name)),
            }
        };
        let planned: Vec<_> = self.command.planned_claims().map(|it| it.key()).collect();
        if planned.is_empty() {
            return NEXT_STEP;
        }
        let (mut before, mut most, mut after) = (0.0, 0.0, 0.0);
        for claim in self.command.live() {
            let (price, share) = priced(claim)?;
            (before, most) = (before + price, most + price * (1.0 - share / 2.0));
        }
        for claim in self.claims(&planned) {
            after += priced(claim)?.0;
        }
        if after <= most && after < before {
            return NEXT_STEP;
        }
        self.keep(format!(
            "its replacements cost {after:.4} per hour, against {before:.4} for its nodes"
        ))
    }
}

/// Undoes the command, because someone has deleted the replacement `new`.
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
    undo(BackoffScope::Pool(failure), why, vec![])
}
