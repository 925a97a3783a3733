//! What provisioning remembers between rounds: how claims have ended, and which writes are
//! outstanding.
//!
//! Most of it is read from changes of the claims, so it works when launch is another process.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use cluster_state::{Change, Object};
use lifecycle_api::{Claim, Key, Stage, keys};
use parking_lot::Mutex;

use super::new_claim::Unconfirmed;
use crate::{
    hash::HashMap,
    rules::{
        planned_pods::{PODS_NOT_SCHEDULED, is_sold_out, outcome_pending},
        replacement::CALLED_OFF,
    },
};

const OUTCOMES_KEPT: usize = 4;

/// Whether one claim registered.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Outcome {
    Registered,
    /// With the reason for the pool's condition.
    Failed(String),
}

#[derive(Default)]
pub(super) struct History {
    /// The latest outcomes by pool UID, the newest last.
    outcomes: Mutex<HashMap<String, VecDeque<Outcome>>>,
    /// The claims that have ended since the last round. The cache may no longer have them.
    ended: Mutex<Vec<Arc<Claim>>>,
    unconfirmed: Mutex<BTreeMap<Key, Unconfirmed>>,
}

impl History {
    pub(super) fn observe(&self, change: &Change) {
        match (&change.before, &change.after) {
            (Some(Object::Claim(old)), Some(Object::Claim(new))) => self.observe_claim(old, new),
            (Some(Object::Claim(old)), None) if outcome_pending(old) => {
                self.note_ended(old.clone())
            }
            (Some(Object::Pool(old)), Some(new))
                if new.meta().generation == old.meta.generation => {}
            (Some(Object::Pool(old)), _) => self.forget_outcomes(&old.meta.uid),
            _ => {}
        }
    }

    fn observe_claim(&self, old: &Claim, new: &Arc<Claim>) {
        if new.has_reached(Stage::Registered) && !old.has_reached(Stage::Registered) {
            self.record(new, Outcome::Registered);
        }
        let [before, failure] = [old, new].map(|it| it.meta.annotations.get(keys::FAILURE));
        let Some(failure) = failure.filter(|_| failure != before) else { return };
        if [PODS_NOT_SCHEDULED, CALLED_OFF].contains(&failure) || is_sold_out(new) {
            return;
        }
        self.note_ended(new.clone());
        if !new.has_reached(Stage::Registered) {
            let launch = new.stage(Stage::Launched).filter(|launch| !launch.is_true());
            let reason = launch.map_or("RegistrationFailed", |launch| {
                launch.reason.as_deref().unwrap_or("LaunchFailed")
            });
            self.record(new, Outcome::Failed(reason.into()));
        }
    }

    fn record(&self, claim: &Claim, outcome: Outcome) {
        let Some(pool) = claim.meta.owner(claim.version.group_version(), claim.version.pool_kind())
        else {
            return;
        };
        let mut all = self.outcomes.lock();
        let outcomes = all.entry(pool.uid.clone()).or_default();
        outcomes.push_back(outcome);
        if outcomes.len() > OUTCOMES_KEPT {
            outcomes.pop_front();
        }
    }

    pub(super) fn note_ended(&self, claim: Arc<Claim>) {
        self.ended.lock().push(claim);
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.ended.lock().is_empty()
    }

    pub(super) fn take_ended(&self) -> Vec<Arc<Claim>> {
        std::mem::take(&mut self.ended.lock())
    }

    pub(super) fn unconfirmed(&self) -> Vec<Unconfirmed> {
        self.unconfirmed.lock().values().cloned().collect()
    }

    pub(super) fn unconfirmed_of(&self, pool: &Key) -> Option<Unconfirmed> {
        let all = self.unconfirmed.lock();
        all.values().find(|it| it.new.claim.pool_key().as_ref() == Some(pool)).cloned()
    }

    pub(super) fn set_unconfirmed(&self, claim: &Key, state: Option<Unconfirmed>) {
        let mut all = self.unconfirmed.lock();
        all.remove(claim);
        all.extend(state.map(|it| (claim.clone(), it)));
    }

    pub(super) fn forget_outcomes(&self, pool_uid: &str) {
        self.outcomes.lock().remove(pool_uid);
    }

    /// The outcome that describes the pool's health. It takes two failures among the last four
    /// outcomes to make a pool unhealthy.
    pub(super) fn health(&self, pool_uid: &str) -> Option<Outcome> {
        let all = self.outcomes.lock();
        let outcomes = all.get(pool_uid)?;
        let is_failing =
            outcomes.iter().filter(|outcome| **outcome != Outcome::Registered).count() >= 2;
        outcomes
            .iter()
            .rev()
            .find(|outcome| is_failing != (**outcome == Outcome::Registered))
            .cloned()
    }
}
