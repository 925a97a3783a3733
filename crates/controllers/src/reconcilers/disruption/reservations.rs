//! Relabels a node as on-demand once its capacity reservation has ended, so that it is priced and
//! checked for drift as what it now is.

use std::{convert::Infallible, sync::Arc};

use lifecycle_api::{Claim, Node, Stage, keys};
use lifecycle_core::{Meta, Patch};

use super::disruptor::Disruptor;
use crate::{Error, rules::only_node, runtime::report};

/// The instances are listed once in so many intervals of the poll for interruptions.
const INTERVALS: u32 = 12;

fn is_reserved(claim: &Claim) -> bool {
    claim.has_reached(Stage::Registered)
        && claim.meta.labels.get(keys::CAPACITY_TYPE) == Some("reserved")
}

fn make_on_demand(meta: &mut Meta, reservation_labels: &[String]) {
    meta.labels.retain(|key, _| !reservation_labels.iter().any(|it| it == key));
    meta.labels.set(keys::CAPACITY_TYPE, "on-demand");
    meta.annotations.remove(keys::RESERVATION_ID);
}

impl Disruptor<'_> {
    pub(super) async fn follow_reservations(&self) -> Infallible {
        let (labels, settings) = (&self.cloud.info.reservation_labels, &self.context.settings);
        let Some(labels) = labels.as_ref().filter(|_| !settings.dry_run) else {
            return std::future::pending().await;
        };
        loop {
            self.context.synced().await;
            let lapsed = self.lapsed().await.unwrap_or_else(|error| {
                report("disruption", &"reservations", &error);
                Vec::new()
            });
            for claim in lapsed {
                let outcome = self.relabel(&claim, labels).await;
                outcome.unwrap_or_else(|error| report("disruption", &claim.key(), &error));
            }
            tokio::time::sleep(settings.interruption_interval.saturating_mul(INTERVALS)).await;
        }
    }

    async fn lapsed(&self) -> Result<Vec<Arc<Claim>>, Error> {
        let mut claims: Vec<_> = (self.context)
            .snapshot(|at| at.our_claims().filter(|it| is_reserved(it)).cloned().collect());
        if !claims.is_empty() {
            let mut instances = self.cloud.list().await?;
            instances.retain(|it| it.capacity_type == "on-demand" && it.problem.is_none());
            claims.retain(|claim| {
                let own = self.cloud.info.instance_of(claim);
                instances.iter().any(|it| own.matches(it))
            });
        }
        Ok(claims)
    }

    /// The Node goes first, because only the claim shows that this is due.
    async fn relabel(&self, claim: &Arc<Claim>, labels: &[String]) -> Result<(), Error> {
        let api = &self.context.api;
        if let Some(stored) = self.context.snapshot(|at| only_node(at.view, claim).cloned()) {
            let mut node = Node::clone(&stored);
            make_on_demand(&mut node.meta, labels);
            api.update_node(&stored, &node).await?;
        }
        let mut meta = claim.meta.clone();
        make_on_demand(&mut meta, labels);
        api.update_claim_metadata(claim, &meta, Patch::new()).await?;
        tracing::info!(claim = meta.name, "a reservation has ended, so its node is on-demand");
        Ok(())
    }
}
