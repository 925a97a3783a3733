//! Polls the provider for notices of interruption, and keeps them on the claims.

use std::{convert::Infallible, sync::Arc};

use cloudprovider::Interruption;
use futures::future::join_all;
use lifecycle_api::Claim;
use lifecycle_core::Patch;

use super::disruptor::Disruptor;
use crate::{
    Error,
    hash::HashMap,
    rules::interruption::{NOTICE, Notice, counts, drain_deadline, is_near},
    runtime::{Event, Snapshot, metrics, report},
};

/// The claims whose stored notice differs from the provider's, each with the one to store.
pub(super) fn changes(
    at: Snapshot<'_>,
    reported: &[Interruption],
) -> Vec<(Arc<Claim>, Option<Notice>)> {
    let mut by_id = HashMap::<&str, Vec<&Interruption>>::default();
    reported.iter().for_each(|it| by_id.entry(&it.provider_id).or_default().push(it));
    let change = |claim: &Arc<Claim>| {
        let stored = Notice::of(claim);
        let since = stored.map_or(at.now, |it| it.since);
        let own = by_id.get(claim.provider_id()?);
        let counting = own.into_iter().flatten().filter(|it| counts(claim, it.deadline, at.now));
        let earliest = counting.min_by_key(|it| it.deadline);
        let wanted = match earliest {
            Some(&&Interruption { kind, deadline, .. }) => {
                Some(Notice { kind, deadline, since, is_near: is_near(deadline, at.now) })
            }
            // A cloud also stops reporting an instance that it has stopped.
            None => stored.filter(|it| {
                let is_draining = claim.meta.is_deleting() && drain_deadline(claim).is_some();
                it.deadline <= at.now || is_draining && own.is_none()
            }),
        };
        let wanted = wanted.filter(|it| !it.is_outlived(at.view, claim, at.now));
        (wanted != stored).then(|| (claim.clone(), wanted))
    };
    let claims = at.view.claims().filter(|it| at.scope.owns_claim(at.view, it));
    claims.filter_map(change).collect()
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
        let context = self.context;
        if !self.cloud.info.reports_interruptions {
            return std::future::pending().await;
        }
        loop {
            context.synced().await;
            let reported = self.cloud.interruptions().await.unwrap_or_else(|error| {
                report("disruption", &"interruptions", &error);
                context.snapshot(last_reported)
            });
            let changes = context.snapshot(|at| changes(at, &reported));
            let writes = changes.iter().map(async |(claim, notice)| {
                let outcome = self.store_notice(claim, *notice).await;
                outcome.unwrap_or_else(|error| report("disruption", &claim.key(), &error));
            });
            join_all(writes).await;
            tokio::time::sleep(context.settings.interruption_interval).await;
        }
    }

    async fn store_notice(&self, claim: &Arc<Claim>, notice: Option<Notice>) -> Result<(), Error> {
        if self.context.settings.dry_run {
            notice.inspect(|_| self.report_dry_run(claim, "interrupted"));
            return Ok(());
        }
        let mut meta = claim.meta.clone();
        NOTICE.set(&mut meta, notice.as_ref());
        self.context.api.update_claim_metadata(claim, &meta, Patch::new()).await?;
        if let Some(it) = notice.filter(|_| Notice::of(claim).is_none()) {
            metrics::interruption_noticed(claim, it.kind);
            self.context.events.publish(Event::warning(claim, "Interrupted", it));
        }
        Ok(())
    }
}
