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
    rules::interruption::{NOTICE, Notice},
    runtime::{Event, Snapshot, metrics, report},
};

/// The claims whose stored notice differs from the provider's, each with the one to store.
pub(super) fn changes(
    at: Snapshot<'_>,
    reported: &[Interruption],
) -> Vec<(Arc<Claim>, Option<Notice>)> {
    let mut earliest = HashMap::<&str, &Interruption>::default();
    for it in reported {
        let known = earliest.entry(&it.provider_id).or_insert(it);
        *known = std::cmp::min_by_key(*known, it, |it| it.deadline);
    }
    let change = |claim: &Arc<Claim>| {
        let stored = Notice::of(claim);
        let since = stored.map_or(at.now, |it| it.since);
        let wanted = match earliest.get(claim.provider_id()?) {
            Some(it) => Some(Notice { kind: it.kind, deadline: it.deadline, since }),
            // A cloud also stops reporting an instance that it has stopped.
            None => stored.filter(|it| claim.meta.is_deleting() || it.deadline <= at.now),
        };
        let wanted = wanted.filter(|it| !it.is_outlived(at.view, claim, at.now));
        (wanted != stored).then(|| (claim.clone(), wanted))
    };
    let claims = at.view.claims().filter(|it| at.scope.owns_claim(at.view, it));
    claims.filter_map(change).collect()
}

impl Disruptor<'_> {
    pub(super) async fn poll_interruptions(&self) -> Infallible {
        let context = self.context;
        if !self.cloud.info.reports_interruptions {
            return std::future::pending().await;
        }
        loop {
            context.synced().await;
            match self.cloud.interruptions().await {
                Ok(reported) => {
                    let changes = context.snapshot(|at| changes(at, &reported));
                    let writes = changes.iter().map(async |(claim, notice)| {
                        let outcome = self.store_notice(claim, *notice).await;
                        outcome.unwrap_or_else(|error| report("disruption", &claim.key(), &error));
                    });
                    join_all(writes).await;
                }
                Err(error) => report("disruption", &"interruptions", &error),
            }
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
