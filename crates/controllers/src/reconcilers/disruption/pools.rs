//! Keeps a pool's hash, the conditions that disruption sets on it, and disruption's records of it.

use std::time::Duration;

use lifecycle_api::{Key, Pool, keys};
use lifecycle_core::text::one_line;

use super::disruptor::Disruptor;
use crate::{
    Error,
    rules::{
        budget,
        controls::PoolSettings,
        delete_first::{self, DELETIONS},
        generations::generations,
        pause::{self, Failure, Pause},
        pool_conditions::{self, ANNOTATIONS_VALID, REPLACEMENTS_SUCCEEDING},
        replacement::needs_replacement,
    },
    runtime::{Event, Requeue, Snapshot, report},
    store::{self, Record},
};

/// How often a pool with a back-off is checked for having nothing left to replace.
const RECHECK: Duration = Duration::from_secs(5);
/// How long an unreadable record stops the pool's disruptions before it is dropped.
const UNREADABLE_FOR: Duration = Duration::from_mins(15);

/// The pause that the pool should store. One that has ended is kept while the pool has a claim to
/// replace, so that the next one is longer.
pub(super) fn kept_pause(Snapshot { view, now, .. }: Snapshot<'_>, pool: &Pool) -> Option<Pause> {
    // The successor of a claim that was deleted first may have to be replaced too.
    let has_work = store::text(view, pool, keys::DELETED_FIRST).is_some()
        || view.claims_in(&pool.key()).any(|it| needs_replacement(it));
    let pause = Pause::of_pool(&pause::REPLACEMENTS, view, pool)?.clamped(now);
    (now < pause.until || has_work).then_some(pause)
}

/// The pool with the conditions that show its pause, an unreadable record and unknown settings.
pub(super) fn with_conditions(at: Snapshot<'_>, pool: &Pool) -> Pool {
    let (mut wanted, pause) = (pool.clone(), kept_pause(at, pool));
    let reason = pause.as_ref().map(|it| format!("{:?}", it.reason));
    let problem = budget::unreadable(at.view, pool).map(|(_, why)| ("RecordUnreadable", why));
    let problem = problem.or(reason.as_deref().zip(pause.map(|it| it.to_string())));
    pool_conditions::report(&mut wanted, REPLACEMENTS_SUCCEEDING, problem, at.now);
    let mistakes = Some(PoolSettings::of(pool).mistakes).filter(|it| !it.is_empty());
    let problem = mistakes.map(|it| ("InvalidAnnotation", one_line(&it.join("; "), 1000)));
    pool_conditions::report(&mut wanted, ANNOTATIONS_VALID, problem, at.now);
    wanted
}

impl Disruptor<'_> {
    pub(super) async fn reconcile_pool(&self, key: Key) -> Result<Requeue, Error> {
        let (context, events) = (self.context, &self.context.events);
        let current = || {
            context.snapshot(|at| {
                let pool = at.view.pool(&key).filter(|pool| !pool.meta.is_deleting())?;
                at.scope.owns_pool(at.view, pool).then(|| pool.clone())
            })
        };
        let Some(pool) = current() else { return Ok(Requeue::Never) };
        for why in PoolSettings::of(&pool).mistakes {
            events.publish(Event::warning(&pool, "InvalidAnnotation", &why).about(&why));
        }
        if context.settings.dry_run {
            return Ok(Requeue::Never);
        }
        // Each write is tried, because one that is refused says nothing about the others.
        let kept = self.keep_records(&pool).await;
        let mut meta = pool.meta.clone();
        if let Some(hash) = pool.hash.as_deref() {
            meta.annotations.set(keys::HASH, hash);
            meta.annotations.set(keys::HASH_VERSION, keys::CURRENT_HASH_VERSION);
        }
        if context.cluster.view().state_of(&pool).is_some_and(|it| it.spec.records.is_some()) {
            meta.annotations.retain(|key, _| !keys::POOL_RECORDS.contains(&key));
        }
        let annotated = context.api.update_pool_metadata(&pool, &meta).await;
        if let Some(pool) = current() {
            let wanted = context.snapshot(|at| with_conditions(at, &pool));
            context.api.update_pool_status(&pool, &wanted).await?;
        }
        annotated.and(kept)
    }

    /// Drops the records that have served, and cuts their times.
    async fn keep_records(&self, pool: &Pool) -> Result<Requeue, Error> {
        let (context, key) = (self.context, &pool.key());
        let unreadable = budget::unreadable(&context.cluster.view(), pool);
        if let Some((name, _)) = unreadable {
            if !self.unreadable.contains(key) {
                self.unreadable.hold(key, UNREADABLE_FOR);
            } else if self.unreadable.wait(key).is_none() {
                context.store(key, &Record::<()>::new(name), None).await?;
            }
            return Ok(Requeue::After(RECHECK));
        }
        self.unreadable.forget(key);
        // Each record is read just before it is stored, because a command may change it meanwhile.
        let deletions = context.snapshot(|Snapshot { view, now, .. }| {
            let stored = DELETIONS.of_pool(view, pool).ok();
            stored.filter(|_| !delete_first::has_ended(view, pool, now)).map(|it| it.clamped(now))
        });
        let is_deleting = deletions.is_some();
        context.store(key, &DELETIONS, deletions).await?;
        let moves = context
            .snapshot(|at| Some(Pause::of_pool(&pause::MOVES, at.view, pool)?.clamped(at.now)));
        context.store(key, &pause::MOVES, moves).await?;
        let replacements = context.snapshot(|at| kept_pause(at, pool));
        let has_work = is_deleting || replacements.is_some();
        context.store(key, &pause::REPLACEMENTS, replacements).await?;
        Ok(if has_work { Requeue::After(RECHECK) } else { Requeue::Never })
    }

    /// Lengthens one of the pool's pauses after a failure, or ends it after a success. If the write
    /// fails, the change holds from memory, and the pool's reconcile repeats the write.
    pub(super) async fn set_pause(
        &self,
        key: &Key,
        record: &Record<Pause>,
        failure: Option<(Failure, &str)>,
    ) {
        let changed = self.context.snapshot(|Snapshot { view, now, .. }| {
            let pool = view.pool(key)?;
            let (last, generations) = (Pause::of_pool(record, view, pool), generations(view, pool));
            let next = failure
                .map(|(reason, why)| Pause::after(last.clone(), reason, why, generations, now));
            (next != last).then(|| (pool.clone(), next))
        });
        let Some((pool, next)) = changed else { return };
        if let Some(it) = next.as_ref().filter(|_| record.key == keys::REPLACEMENT_BACKOFF) {
            let event = Event::warning(&pool, "ReplacementsBackingOff", it);
            self.context.events.publish(event.about(&it.until.to_string()));
        }
        if let Err(error) = self.context.store(key, record, next).await {
            report("disruption", key, &error);
        }
        self.pools.now(key.clone());
    }
}
