//! Keeps what disruption stores on a pool: its hash, and the back-off and the deletions of its
//! replacements.

use std::time::Duration;

use cluster_state::View;
use lifecycle_api::{ApiVersion, Key, Pool, keys};

use super::Disruptor;
use crate::{
    Error,
    rules::{
        consolidation, controls, delete_first,
        pool_conditions::{self, REPLACEMENTS_SUCCEEDING},
        replacement::{Failure, ReplacementBackoff, generations, is_marked},
    },
    runtime::{Event, Requeue, Snapshot, report},
};

/// How often a pool with a back-off is checked for having nothing left to replace.
const RECHECK: Duration = Duration::from_secs(5);

/// The pool with the annotation and the condition that show `backoff`. A back-off that has ended is
/// kept while the pool has a claim to replace, so that the next pause is longer.
pub(super) fn with_backoff(
    Snapshot { view, now, .. }: Snapshot<'_>,
    pool: &Pool,
    backoff: Option<ReplacementBackoff>,
) -> Pool {
    let mut wanted = pool.clone();
    // The successor of a claim that was deleted first may have to be replaced too.
    let has_work = pool.meta.annotations.contains(keys::DELETED_FIRST)
        || view.claims_in(&pool.key()).any(|it| is_marked(it));
    let backoff = backoff.filter(|it| now < it.until || has_work);
    match &backoff {
        Some(it) => wanted.meta.annotations.set(keys::REPLACEMENT_BACKOFF, it.annotation()),
        None => drop(wanted.meta.annotations.remove(keys::REPLACEMENT_BACKOFF)),
    }
    let reason = backoff.as_ref().map(|it| format!("{:?}", it.reason));
    let problem = reason.as_deref().zip(backoff.map(|it| it.to_string()));
    pool_conditions::report(&mut wanted, REPLACEMENTS_SUCCEEDING, problem, now);
    wanted
}

impl Disruptor<'_> {
    /// Writes the pool's hash and back-off, and reports what Joiner will not do for the pool.
    pub(super) async fn reconcile_pool(&self, key: Key) -> Result<Requeue, Error> {
        let (context, events) = (self.context, &self.context.events);
        let pool = context.snapshot(|at| {
            let pool = at.view.pool(&key).filter(|pool| !pool.meta.is_deleting())?;
            at.scope.owns_pool(at.view, pool).then(|| pool.clone())
        });
        let Some(pool) = pool else {
            self.unsaved_backoffs.lock().remove(&key);
            return Ok(Requeue::Never);
        };
        if let Err(why) = consolidation::min_saving(&pool, &context.settings) {
            events.publish(Event::warning(&pool, "Unconsolidatable", why));
        }
        for why in controls::mistakes(&pool) {
            events.publish(Event::warning(&pool, "InvalidAnnotation", &why).about(&why));
        }
        if pool.version == ApiVersion::V1 && pool.hash.is_none() {
            let message = "the template's hash cannot be computed for certain, as when a taint has timeAdded, so edits of the template replace no node";
            events.publish(Event::warning(&pool, "DriftUnknown", message));
        }
        if context.settings.dry_run {
            return Ok(Requeue::Never);
        }
        if let Some(hash) = pool.hash.as_deref() {
            let mut meta = pool.meta.clone();
            meta.annotations.set(keys::HASH, hash);
            meta.annotations.set(keys::HASH_VERSION, keys::CURRENT_HASH_VERSION);
            context.api.update_pool_metadata(&pool, &meta).await?;
        }
        let mut requeue = self.save_backoff(&key).await?;
        if pool.meta.annotations.contains(keys::DELETED_FIRST) {
            self.forget_deletions(&key).await?;
            requeue.within(RECHECK);
        }
        Ok(requeue)
    }

    async fn forget_deletions(&self, key: &Key) -> Result<(), Error> {
        let _choosing = self.choosing.lock().await;
        let ended = self.context.snapshot(|Snapshot { view, now, .. }| {
            view.pool(key).filter(|pool| delete_first::has_ended(view, pool, now)).cloned()
        });
        let Some(pool) = ended else { return Ok(()) };
        let mut meta = pool.meta.clone();
        meta.annotations.remove(keys::DELETED_FIRST);
        self.context.api.annotate_pool(&pool, &meta).await
    }

    /// The back-off of the pool's replacements, whether or not it has ended.
    pub(super) fn backoff_of(&self, view: &View, pool: &Pool) -> Option<ReplacementBackoff> {
        match self.unsaved_backoffs.lock().get(&pool.key()) {
            Some(unsaved) => unsaved.clone().filter(|it| it.applies_to(view, pool)),
            None => ReplacementBackoff::stored(view, pool, &pool.meta),
        }
    }

    /// Lengthens the pool's back-off after a failed replacement, or resets it after one that
    /// succeeded. If the write fails, the back-off holds from memory and the write is repeated.
    pub(super) async fn record_replacement(&self, key: &Key, failure: Option<(Failure, &str)>) {
        let has_changed = self.context.snapshot(|Snapshot { view, now, .. }| {
            let Some(pool) = view.pool(key) else { return false };
            let (last, generations) = (self.backoff_of(view, pool), generations(view, pool));
            let next = failure.map(|(reason, why)| {
                ReplacementBackoff::after(last.clone(), reason, why, generations, now)
            });
            if next == last {
                return false;
            }
            if let Some(it) = &next {
                let event = Event::warning(pool, "ReplacementsBackingOff", it);
                self.context.events.publish(event.about(&it.until.to_string()));
            }
            self.unsaved_backoffs.lock().insert(key.clone(), next);
            true
        });
        if has_changed {
            if let Err(error) = self.save_backoff(key).await {
                report("disruption", key, &error);
            }
            self.pools.now(key.clone());
        }
    }

    async fn save_backoff(&self, key: &Key) -> Result<Requeue, Error> {
        let api = &self.context.api;
        let decide = |at: Snapshot<'_>| {
            let pool = at.view.pool(key)?;
            Some((pool.clone(), with_backoff(at, pool, self.backoff_of(at.view, pool))))
        };
        let unsaved = self.unsaved_backoffs.lock().get(key).cloned();
        let Some((stored, wanted)) = self.context.snapshot(decide) else {
            return Ok(Requeue::Never);
        };
        let annotated = api.annotate_pool(&stored, &wanted.meta).await;
        if annotated.is_ok() {
            self.unsaved_backoffs
                .lock()
                .retain(|it, held| it != key || Some(&*held) != unsaved.as_ref());
        }
        let shown = match self.context.snapshot(decide) {
            Some((stored, wanted)) => api.update_pool_status(&stored, &wanted).await,
            None => Ok(()),
        };
        annotated.and(shown)?;
        let is_stored = wanted.meta.annotations.contains(keys::REPLACEMENT_BACKOFF);
        Ok(if is_stored { Requeue::After(RECHECK) } else { Requeue::Never })
    }
}
