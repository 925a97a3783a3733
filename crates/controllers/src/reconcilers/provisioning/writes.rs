//! The writes that a round decides on, and the code that sends them. A write that fails holds up
//! only what depends on it.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use futures::future::join_all;
use lifecycle_api::{Claim, Key, Replacement, Stage, keys};
use lifecycle_core::{Meta, Patch, text::one_line};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::timeout};

use super::{
    batch::Batcher,
    history::History,
    new_claim::{NewClaim, Unconfirmed},
};
use crate::{
    Error, clock,
    hash::HashSet,
    rules::launch_backoff::{LAUNCH_BACKOFF, LaunchBackoff},
    runtime::{Backoff, Context, Event, Requeue, metrics, report},
    supply::observed::{OBSERVED_TYPES, ObservedTypes},
};

/// How soon a round follows one in which something failed.
pub(super) const RETRY: Duration = Duration::from_secs(1);

/// A missing permission will not be granted within a second.
pub(super) fn retry_after(error: &Error) -> Duration {
    if error.code() == Some(403) { 60 * RETRY } else { RETRY }
}

/// The answer to a claim that asked for a replacement.
#[derive(Default)]
pub(super) struct Answer {
    pub(super) replacement: Replacement,
    /// The initialized claims that take some of its pods.
    pub(super) hosts: Vec<Key>,
}

#[derive(Default)]
pub(super) struct Writes {
    pub(super) create: Vec<NewClaim>,
    /// The claims on whose nodes pods are expected, and for how long.
    pub(super) nominate: Vec<Arc<Claim>>,
    pub(super) nominate_for: Duration,
    pub(super) answer: Vec<(Arc<Claim>, Answer)>,
    pub(super) delete: Vec<Arc<Claim>>,
}

/// What is written after claims have been judged.
#[derive(Default)]
pub(super) struct Records {
    pub(super) backoffs: BTreeMap<Key, LaunchBackoff>,
    pub(super) observed_types: Vec<(Key, Option<ObservedTypes>)>,
    /// Each judged claim, with the metadata that it should have.
    pub(super) claims: Vec<(Arc<Claim>, Meta)>,
}

impl Records {
    pub(super) fn is_empty(&self) -> bool {
        self.backoffs.is_empty() && self.observed_types.is_empty() && self.claims.is_empty()
    }
}

pub(super) struct Writer<'a> {
    context: &'a Context,
    history: &'a History,
    batcher: &'a Batcher,
    retries: Backoff<Key>,
    has_more_to_retry: Notify,
    requeue: Mutex<Requeue>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(context: &'a Context, history: &'a History, batcher: &'a Batcher) -> Self {
        let retries = Backoff::new(Duration::from_millis(500), Duration::from_mins(1));
        let (has_more_to_retry, requeue) = Default::default();
        Self { context, history, batcher, retries, has_more_to_retry, requeue }
    }

    /// When to run another round because of the writes that have failed since the last call.
    pub(super) fn take_requeue(&self) -> Requeue {
        std::mem::take(&mut self.requeue.lock())
    }

    /// Reports a failure, and returns whether the write succeeded.
    pub(super) fn check(&self, key: &impl std::fmt::Display, outcome: Result<(), Error>) -> bool {
        let Err(error) = outcome else { return true };
        report("provisioning", key, &error);
        self.requeue.lock().within(retry_after(&error));
        false
    }

    /// Pools go before claims, so that a crash can only count a failure twice, and never lose it.
    pub(super) async fn record(&self, Records { backoffs, observed_types, claims }: Records) {
        let backoffs = backoffs.into_iter().map(async |(key, backoff)| {
            let stored = self
                .context
                .store(&key, &LAUNCH_BACKOFF, Some(backoff).filter(|it| !it.is_empty()))
                .await;
            (!self.check(&key, stored)).then_some(key)
        });
        let unsaved: HashSet<_> = join_all(backoffs).await.into_iter().flatten().collect();
        let observed_types = observed_types.into_iter().map(async |(pool, observed)| {
            self.check(&pool, self.context.store(&pool, &OBSERVED_TYPES, observed).await);
        });
        join_all(observed_types).await;
        let claims = claims.iter().map(async |(stored, wanted)| {
            let is_there = |it: &Arc<Claim>| it.meta.uid == stored.meta.uid;
            let must_stay_open = stored.pool_key().is_some_and(|pool| unsaved.contains(&pool));
            if !must_stay_open
                && self.context.cluster.view().claim(&stored.key()).is_some_and(is_there)
            {
                let saved = self.context.api.update_claim_metadata(stored, wanted, Patch::new());
                self.check(&stored.key(), saved.await.map(drop));
            }
        });
        join_all(claims).await;
    }

    /// Nominations go before answers, so that no answer relies on a node that could be removed as
    /// empty.
    pub(super) async fn send(&self, writes: Writes) {
        join_all(writes.create.into_iter().map(|claim| self.create(claim, 1))).await;
        let nominations = writes.nominate.iter().map(async |claim| {
            let outcome = self.nominate(claim, writes.nominate_for).await;
            (!self.check(&claim.key(), outcome)).then(|| claim.key())
        });
        let failed: HashSet<_> = join_all(nominations).await.into_iter().flatten().collect();
        let answers = writes.answer.iter().map(async |(claim, Answer { replacement, hosts })| {
            if !hosts.iter().any(|host| failed.contains(host)) {
                self.check(&claim.key(), self.answer(claim, replacement).await);
            }
        });
        join_all(answers).await;
        for claim in writes.delete {
            if self.check(&claim.key(), self.context.api.delete_claim(&claim).await) {
                tracing::info!(
                    claim = claim.meta.name,
                    "deleted a claim beyond its pool's replicas"
                );
            }
        }
    }

    /// Repeats the unconfirmed creates beside the rounds. A claim's name is fixed, so a repeat
    /// creates nothing twice.
    pub(super) async fn confirm_claims(&self) -> Infallible {
        loop {
            let mut due = self.history.unconfirmed();
            due.retain(|it| self.retries.wait(&it.new.claim.key()).is_none());
            if due.is_empty() {
                let pause = self.retries.shortest_wait().unwrap_or(Duration::from_mins(1));
                let _ = timeout(pause, self.has_more_to_retry.notified()).await;
                continue;
            }
            join_all(due.into_iter().map(|it| self.create(it.new, it.tries + 1))).await;
            self.batcher.open();
        }
    }

    async fn create(&self, mut new: NewClaim, tries: u32) {
        let (Context { api, cluster, events, .. }, key) = (self.context, new.claim.key());
        let created = match api.create_claim(&new.claim).await {
            Err(error) if error.code() == Some(409) => api.read_claim(&key).await,
            created => created,
        };
        let pool = new.claim.pool_key().and_then(|key| cluster.view().pool(&key).cloned());
        match created {
            Ok(claim) => {
                tracing::info!(claim = claim.meta.name, requests = ?claim.spec.requests, "created a claim");
                metrics::claim_created(&claim, new.replaces);
            }
            Err(error) if error.code().is_some_and(|it| it < 500 && it != 429 && it != 408) => {
                let message = one_line(&error.to_string(), 1000);
                pool.iter()
                    .for_each(|it| events.publish(Event::warning(it, "ClaimRefused", &message)));
                new.claim.meta.annotations.set(keys::FAILURE, "refused");
                new.claim.mark_waiting(Stage::Launched, "ClaimRefused", &message, clock::now());
                self.history.note_ended(Arc::new(new.claim));
                self.batcher.open();
            }
            Err(error) => {
                report("provisioning", &key, &error);
                self.retries.back_off(&key);
                let error = one_line(&error.to_string(), 600);
                self.history.set_unconfirmed(&key, Some(Unconfirmed { new, error, tries }));
                return self.has_more_to_retry.notify_one();
            }
        }
        self.retries.forget(&key);
        self.history.set_unconfirmed(&key, None);
    }

    pub(super) async fn nominate(
        &self,
        stored: &Arc<Claim>,
        period: Duration,
    ) -> Result<(), Error> {
        let (now, mut meta) = (clock::now(), stored.meta.clone());
        let until = now.checked_add(period).unwrap_or(now);
        meta.annotations.set(keys::NOMINATED_UNTIL, format!("{until:.0}"));
        self.context.api.update_claim_metadata(stored, &meta, Patch::new()).await.map(drop)
    }

    /// Writes nothing if the claim's request has changed, or if a replacement was not created.
    async fn answer(&self, asked: &Claim, answer: &Replacement) -> Result<(), Error> {
        let current = self.context.snapshot(|at| {
            let is_complete = answer.claims().all(|key| at.view.claim(&key).is_some());
            let claim = at.view.claim(&asked.key())?;
            (is_complete && claim.disruption() == asked.disruption()).then(|| claim.clone())
        });
        let Some((stored, mut disruption)) = current.zip(asked.disruption()) else { return Ok(()) };
        let mut wanted = Claim::clone(&stored);
        disruption.planned = Some(answer.clone());
        wanted.set_disruption(Some(&disruption));
        let api = &self.context.api;
        api.update_claim_metadata(&stored, &wanted.meta, Patch::new().locked()).await.map(drop)
    }
}
