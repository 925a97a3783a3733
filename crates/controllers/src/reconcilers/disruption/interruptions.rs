//! Polls the provider for notices of interruption, reads its queue, and keeps both on the claims.

use std::{convert::Infallible, sync::Arc};

use cloudprovider::{Interruption, InterruptionKind, InterruptionMessage};
use futures::future::join_all;
use lifecycle_api::Claim;
use lifecycle_core::Patch;
use tokio::{sync::Mutex, time::Instant};

use super::disruptor::Disruptor;
use crate::{
    Error,
    hash::HashMap,
    rules::{
        has_workload,
        interruption::{NOTICE, Notice, counts, drain_deadline, is_near},
        launch::LaunchAttempt,
    },
    runtime::{Event, Snapshot, metrics, report, run_all},
};

/// A claim whose stored notice is out of date, with the one to store.
type Change = (Arc<Claim>, Option<Notice>);

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Poll,
    Queue,
}

/// The notice that the claim should have, given the provider's `own` for its instance.
fn wanted(at: Snapshot<'_>, claim: &Claim, own: &[&Interruption], from: Source) -> Option<Notice> {
    let (stored, now) = (NOTICE.on(&claim.meta).ok(), at.now);
    // A cloud also reports the machines that Joiner stops.
    let is_drained = claim.meta.is_deleting() && !has_workload(at.view, claim);
    let news = own.iter().filter(|it| !is_drained || it.kind != InterruptionKind::Stopped);
    let dated = news.map(|it| match stored.filter(|old| old.kind.has_happened()) {
        _ if !it.kind.has_happened() => (it.kind, it.deadline),
        Some(first) => (it.kind, first.deadline),
        None => (it.kind, it.deadline.max(now)),
    });
    let is_early = |deadline| deadline > now && !counts(claim, deadline, now);
    let mut current = dated
        .filter(|it| counts(claim, it.1, now) || from == Source::Queue && is_early(it.1))
        .peekable();
    if from == Source::Queue && current.peek().is_none() {
        return stored;
    }
    let is_delivered = from == Source::Queue || stored.is_some_and(|it| it.is_delivered);
    let kept = stored.filter(|_| is_delivered).map(|it| (it.kind, it.deadline));
    let wanted = match kept.into_iter().chain(current).min_by_key(|it| it.1) {
        Some((kind, deadline)) => {
            let since = stored.map_or(now, |it| it.since);
            let (is_near, is_early) = (is_near(deadline, now), is_early(deadline));
            Some(Notice { kind, deadline, since, is_near, is_delivered, is_early })
        }
        // A cloud also stops reporting an instance that it has stopped.
        None => stored.filter(|it| {
            let is_draining = claim.meta.is_deleting() && drain_deadline(claim).is_some();
            it.deadline <= now || is_draining && own.is_empty()
        }),
    };
    wanted.filter(|it| !it.is_outlived(at.view, claim, now))
}

fn changes_from<'a>(
    at: Snapshot<'_>,
    reported: impl IntoIterator<Item = &'a Interruption>,
    source: Source,
) -> Vec<Change> {
    let mut by_id = HashMap::<&str, Vec<&Interruption>>::default();
    reported.into_iter().for_each(|it| by_id.entry(&it.provider_id).or_default().push(it));
    let change = |claim: &Arc<Claim>| {
        let own = by_id.get(claim.provider_id()?).map_or(&[][..], Vec::as_slice);
        let wanted = wanted(at, claim, own, source);
        (wanted != NOTICE.on(&claim.meta).ok()).then(|| (claim.clone(), wanted))
    };
    let claims = at.view.claims().filter(|it| at.scope.owns_claim(at.view, it));
    claims.filter_map(change).collect()
}

/// What a poll changes.
pub(super) fn changes(at: Snapshot<'_>, reported: &[Interruption]) -> Vec<Change> {
    changes_from(at, reported, Source::Poll)
}

/// What must be stored before `messages` are acknowledged.
pub(super) fn deliveries(at: Snapshot<'_>, messages: &[InterruptionMessage]) -> Vec<Change> {
    changes_from(at, messages.iter().flat_map(|it| &it.notices), Source::Queue)
}

/// Whether the notice may be for a claim that this process cannot write it to now: one that has not
/// recorded its instance, or one that is out of its scope.
pub(super) fn must_come_again(at: Snapshot<'_>, notice: &Interruption) -> bool {
    let is_launching = |it: &Arc<Claim>| {
        matches!(LaunchAttempt::of(it), Some(LaunchAttempt::CreateBegan(_)))
            && at.scope.owns_claim(at.view, it)
    };
    match at.view.claims_with_id(&notice.provider_id).next() {
        Some(claim) => !at.scope.owns_claim(at.view, claim),
        // A queue has every stop in the account, and a machine that stops so early never registers.
        None => notice.kind != InterruptionKind::Stopped && at.view.claims().any(is_launching),
    }
}

/// The stored notices. Their deadlines come nearer while the provider fails to answer.
fn last_reported(at: Snapshot<'_>) -> Vec<Interruption> {
    let reported = |claim: &Arc<Claim>| {
        let notice = Notice::of(claim)?;
        Some(Interruption::new(claim.provider_id()?, notice.kind, notice.deadline))
    };
    at.view.claims().filter_map(reported).collect()
}

impl Disruptor<'_> {
    pub(super) async fn poll_interruptions(&self) -> Infallible {
        // Otherwise a poll could withdraw a notice that the queue has just confirmed.
        let writing = Mutex::new(());
        run_all!(self.poll(&writing), self.read_queue(&writing))
    }

    /// With only a queue there is nothing to ask, but the stored deadlines still come nearer.
    async fn poll(&self, writing: &Mutex<()>) -> Infallible {
        let (context, info) = (self.context, &self.cloud.info);
        if !info.reports_interruptions && !info.has_interruption_queue {
            return std::future::pending().await;
        }
        loop {
            context.synced().await;
            let answer = match info.reports_interruptions {
                true => self.cloud.interruptions().await,
                false => Ok(Vec::new()),
            };
            let turn = writing.lock().await;
            let reported = answer.unwrap_or_else(|error| {
                report("disruption", &"interruptions", &error);
                context.snapshot(last_reported)
            });
            self.store_notices(context.snapshot(|at| changes(at, &reported))).await;
            drop(turn);
            tokio::time::sleep(context.settings.interruption_interval).await;
        }
    }

    async fn read_queue(&self, writing: &Mutex<()>) -> Infallible {
        let context = self.context;
        // Even receiving a message would hide it from the controller that acts.
        if !self.cloud.info.has_interruption_queue || context.settings.dry_run {
            return std::future::pending().await;
        }
        loop {
            context.synced().await;
            let began = Instant::now();
            let mut messages = self.cloud.receive_interruptions().await.unwrap_or_else(|error| {
                report("disruption", &"the interruption queue", &error);
                Vec::new()
            });
            let turn = writing.lock().await;
            context.synced().await;
            let (changes, mut unsettled) = context.snapshot(|at| {
                let notices = messages.iter().flat_map(|it| &it.notices);
                let later = notices.filter(|it| must_come_again(at, it));
                let later: Vec<_> = later.map(|it| it.provider_id.clone()).collect();
                (deliveries(at, &messages), later)
            });
            unsettled.extend(self.store_notices(changes).await);
            drop(turn);
            messages.retain(|it| it.notices.iter().all(|it| !unsettled.contains(&it.provider_id)));
            let acknowledged = messages.iter().map(async |message| {
                let outcome = self.cloud.acknowledge_interruption(&message.receipt).await;
                outcome
                    .inspect_err(|it| report("disruption", &"the interruption queue", it))
                    .is_ok()
            });
            // A queue that has just given something may have more.
            if !join_all(acknowledged).await.contains(&true) {
                let pause = context.settings.interruption_interval.saturating_sub(began.elapsed());
                tokio::time::sleep(pause).await;
            }
        }
    }

    /// Returns the provider IDs of the claims that it failed to write.
    async fn store_notices(&self, changes: Vec<Change>) -> Vec<String> {
        let writes = changes.iter().map(async |(claim, notice)| {
            let error = self.store_notice(claim, *notice).await.err()?;
            report("disruption", &claim.key(), &error);
            claim.provider_id().map(String::from)
        });
        join_all(writes).await.into_iter().flatten().collect()
    }

    async fn store_notice(&self, claim: &Arc<Claim>, notice: Option<Notice>) -> Result<(), Error> {
        if self.context.settings.dry_run {
            notice.inspect(|_| self.report_dry_run(claim, "interrupted"));
            return Ok(());
        }
        let mut meta = claim.meta.clone();
        NOTICE.set(&mut meta, notice.as_ref());
        self.context.api.update_claim_metadata(claim, &meta, Patch::new()).await?;
        if let Some(it) = notice.filter(|it| !it.is_early && Notice::of(claim).is_none()) {
            metrics::interruption_noticed(claim, it.kind);
            self.context.events.publish(Event::warning(claim, "Interrupted", it));
        }
        Ok(())
    }
}
