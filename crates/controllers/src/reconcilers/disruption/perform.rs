//! Performs what `replacement` decides for a claim that has been chosen for disruption.

use std::sync::Arc;

use cluster_state::Kind;
use lifecycle_api::{Claim, DisruptionReason, Key, Node, keys};
use lifecycle_core::{Patch, merge, text::one_line};
use tokio::time::Instant;

use super::{
    Disruptor,
    fit::{self, Fit},
    replacement::{self, Action, BackOff, Fresh, Observed, Undo},
};
use crate::{
    Error,
    rules::{
        delete_first::{DELETIONS, Deletions},
        generations::generations,
        pause::{self, Failure, Pause},
        replacement::CALLED_OFF,
    },
    runtime::{ClaimUpdate, Event, Snapshot, metrics, report},
};

/// The `joiner/failure` of a replacement that disruption deletes.
pub(super) const REFUSED: &str = "replacement_refused";

impl Disruptor<'_> {
    pub(super) async fn continue_disruption(
        &self,
        update: &mut ClaimUpdate<'_>,
        mut seen: Observed,
    ) -> Result<(), Error> {
        let mut outcome = Ok(());
        while let Some(action) = update.decide(|at, claim| replacement::decide(at, claim, &seen)) {
            outcome = match action {
                Action::Taint(node) => {
                    self.taint(update, &node).await.map(|()| seen.has_tainted = true)
                }
                Action::ReadFresh { node, replacements } => {
                    self.read_fresh(&node, replacements).await.map(|it| seen.fresh = Some(it))
                }
                Action::Check(new) => {
                    seen.checked.insert(new.key(), self.check(&new).await.wanted);
                    Ok(())
                }
                Action::Simulate => self.simulate().await.map(|it| seen.fit = Some(it)),
                Action::AskAgain(disruption) => {
                    update.claim.set_disruption(Some(&disruption));
                    return update.save_metadata_if_current().await;
                }
                Action::RecordDeletion => self
                    .record_deletion(&update.claim)
                    .await
                    .map(|()| seen.has_recorded_deletion = true),
                Action::Delete { reason, is_replaced, node } => {
                    return self.finish(update, reason, is_replaced, &node).await;
                }
                Action::Undo(reason, undo) => return self.undo(update, reason, undo).await,
                Action::Restore => return self.restore(update).await,
            };
            match &outcome {
                Err(error) if error.is_outdated() => break,
                Err(error) => seen.error = Some(error.to_string()),
                Ok(()) => {}
            }
        }
        outcome
    }

    pub(super) async fn taint(
        &self,
        update: &mut ClaimUpdate<'_>,
        stored: &Arc<Node>,
    ) -> Result<(), Error> {
        let mut node = Node::clone(stored);
        merge::add_missing(&mut node.taints, &[keys::disrupted_taint()]);
        self.context.api.update_node(stored, &node).await?;
        update.save().await
    }

    pub(super) async fn read_fresh(
        &self,
        node: &str,
        replacements: Vec<Key>,
    ) -> Result<Fresh, Error> {
        let context = self.context;
        let pods = context.watches.read_pods_on(node).await?;
        let node = context.api.read_node(node).await?;
        for key in replacements {
            let cached = context.cluster.view().claim(&key).cloned();
            match (context.api.read_claim(&key).await, cached) {
                (Ok(new), _) if new.status.node_name.is_empty() => {}
                (Ok(new), _) => context.refresh_nodes_of(&new).await?,
                (Err(error), _) if error.code() != Some(404) => return Err(error),
                (_, Some(new)) => context.cluster.observe_gone(Kind::Claim(key.version), &new.meta),
                (_, None) => {}
            }
        }
        Ok(Fresh { node, pods })
    }

    /// Callers that wait together share one simulation, which begins after each of them asked.
    async fn simulate(&self) -> Result<Arc<Fit>, Error> {
        let asked = Instant::now();
        let mut last = self.last_fit.lock().await;
        if let Some((_, fit)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return Ok(fit.clone());
        }
        let began = Instant::now();
        let fit = Arc::new(Fit::from(self.context.snapshot(fit::simulation).run().await?));
        Ok(last.insert((began, fit)).1.clone())
    }

    async fn record_deletion(&self, claim: &Claim) -> Result<(), Error> {
        let edited = self.context.snapshot(|Snapshot { view, now, .. }| {
            let pool = view.pool(&claim.pool_key()?)?;
            Some((pool.key(), Deletions::with(view, pool, claim, now)))
        });
        let Some((pool, deletions)) = edited else { return Ok(()) };
        self.context.store(&pool, &DELETIONS, Some(deletions)).await
    }

    async fn finish(
        &self,
        update: &mut ClaimUpdate<'_>,
        reason: DisruptionReason,
        is_replaced: bool,
        node: &Node,
    ) -> Result<(), Error> {
        self.delete(update, metrics::disruption_reason(&update.claim, reason, is_replaced)).await?;
        let claim = &update.claim;
        metrics::disruption_decided(claim, reason, is_replaced);
        self.report_terminating(claim, Some(node), reason);
        if let Some(pool) = claim.pool_key().filter(|_| is_replaced) {
            self.set_pause(&pool, &pause::REPLACEMENTS, None).await;
        }
        Ok(())
    }

    pub(super) fn report_terminating(
        &self,
        claim: &Claim,
        node: Option<&Node>,
        reason: DisruptionReason,
    ) {
        let event = claim.version.pick("DisruptionTerminating", "DeprovisioningTerminating");
        let (events, message) = (&self.context.events, format!("Disrupting Node: {reason:?}"));
        events.publish(Event::normal(claim, event, &message));
        node.into_iter().for_each(|node| events.publish(Event::normal(node, event, &message)));
    }

    /// The back-off is stored first, so that a crash at any later point buys no further machine.
    async fn undo(
        &self,
        update: &mut ClaimUpdate<'_>,
        reason: DisruptionReason,
        Undo { back_off, why, discard }: Undo,
    ) -> Result<(), Error> {
        let claim = &mut update.claim;
        match (back_off, claim.pool_key()) {
            (BackOff::Pool(failure), Some(pool)) => {
                let why = format!("the node of {} stays: {why}", claim.meta.name);
                self.set_pause(&pool, &pause::REPLACEMENTS, Some((failure, &why))).await;
            }
            (BackOff::Claim, Some(pool)) => {
                self.context.snapshot(|Snapshot { view, now, .. }| {
                    let Some(pool) = view.pool(&pool) else { return };
                    let last = Pause::of_claim(view, pool, claim);
                    let (failure, generations) =
                        (Failure::ReplacementBlocked, generations(view, pool));
                    let next = Pause::after(last, failure, &why, generations, now);
                    pause::REPLACEMENTS.set(&mut claim.meta, Some(&next));
                })
            }
            _ => {}
        }
        let failure = if matches!(back_off, BackOff::Nothing) { CALLED_OFF } else { REFUSED };
        for new in discard {
            match self.discard(new.clone(), failure).await {
                Err(error) if error.is_outdated() => return Err(error),
                // The old node must not stay tainted because of this.
                Err(error) => report("disruption", &new.key(), &error),
                Ok(()) => {}
            }
        }
        metrics::disruption_undone(claim, reason);
        let event = claim.version.pick("DisruptionBlocked", "DeprovisioningBlocked");
        let message = format!("the node stays: {}", one_line(&why, 1000));
        tracing::info!(claim = claim.meta.name, "{message}");
        self.context.events.publish(Event::normal(claim, event, message).about("undone"));
        self.restore(update).await
    }

    pub(super) async fn discard(
        &self,
        new: Arc<Claim>,
        failure: &'static str,
    ) -> Result<(), Error> {
        self.delete_failed(&mut ClaimUpdate::new(self.context, new), failure).await
    }

    pub(super) async fn restore(&self, update: &mut ClaimUpdate<'_>) -> Result<(), Error> {
        let context = self.context;
        let mut nodes: Vec<Arc<Node>> =
            context.cluster.view().nodes_of(&update.claim).cloned().collect();
        nodes.retain(|node| replacement::is_tainted(node));
        for stored in nodes {
            // Termination sets the same taint, and the cache may not show the claim's deletion yet.
            if context.api.read_claim(&update.claim.key()).await?.meta.is_deleting() {
                return Ok(());
            }
            let mut node = Node::clone(&stored);
            node.taints.retain(|taint| taint.key != keys::DISRUPTED);
            context.api.update_node(&stored, &node).await?;
        }
        update.claim.status.conditions.remove(replacement::CONDITION);
        update.save().await?;
        update.claim.set_disruption(None);
        update.claim.meta.annotations.remove(keys::MOVE);
        update.save_metadata(Patch::new().locked()).await
    }
}
