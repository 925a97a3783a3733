//! Reconciles one claim: performs what `forceful` and `conditions` decide, and goes on with its
//! command.

use lifecycle_api::{ApiVersion, Key, Node, keys};
use lifecycle_core::Patch;

use super::{
    conditions::ClaimState,
    disruptor::{BATCH_DELAY, Disruptor, PASS},
    engine::Engine,
    forceful, step,
};
use crate::{
    Error, clock,
    rules::{interruption::until_confirmed, only_node, template_metadata},
    runtime::{ClaimUpdate, Event, Requeue, metrics},
};

impl Disruptor<'_> {
    pub(super) async fn reconcile_claim(
        &self,
        engine: &Engine<'_>,
        key: Key,
    ) -> Result<Requeue, Error> {
        let stored = self.context.snapshot(|at| {
            at.view.claim(&key).filter(|claim| at.scope.owns_claim(at.view, claim)).cloned()
        });
        if stored.as_ref().is_none_or(|claim| claim.meta.is_deleting()) {
            self.forget(&key);
        }
        let Some(stored) = stored else { return Ok(Requeue::Never) };
        if let Some(left) = until_confirmed(&stored, self.context.resumed(), clock::now()) {
            return Ok(Requeue::After(left));
        }
        let update = &mut ClaimUpdate::new(self.context, stored);
        self.disrupt_by_force(update).await?;
        if update.is_deleted() {
            return Ok(update.requeue);
        }
        match self.update_in_place(update).await {
            // A template that the API server refuses must not stop the other checks.
            Err(error) if error.code() == Some(422) => {
                let message = format!("the pool's metadata is not applied in place: {error}");
                self.context.events.publish(Event::warning(
                    &update.claim,
                    "UpdateRefused",
                    message,
                ));
                update.discard();
            }
            outcome => outcome?,
        }
        let decision = self.check(&update.claim).await;
        let ClaimState { claim, reasons, .. } = decision.wanted;
        update.claim = claim;
        update.requeue.merge(decision.requeue);
        if reasons.is_empty() {
            self.due.lock().remove(&key);
        } else {
            self.due.lock().insert(key.clone(), reasons);
            self.passes.after(PASS, BATCH_DELAY);
        }
        if !self.context.settings.dry_run {
            update.save().await?;
            let failed = self.memory.lock().get(&key).and_then(|it| it.failed_replacement.clone());
            let seen = step::Observed { failed, ..Default::default() };
            update.requeue.merge(engine.run(&key, seen).await?);
        }
        Ok(update.requeue)
    }

    /// The Node goes first, because only the claim shows that an update is due.
    async fn update_in_place(&self, update: &mut ClaimUpdate<'_>) -> Result<(), Error> {
        let due = self.context.snapshot(|at| {
            let pool = at.view.pool(&update.claim.pool_key()?).filter(|_| !at.settings.dry_run)?;
            Some((
                template_metadata::due(&update.claim, pool)?,
                only_node(at.view, &update.claim)?.clone(),
            ))
        });
        let Some((meta, stored)) = due else { return Ok(()) };
        let mut node = Node::clone(&stored);
        template_metadata::replay(&mut node.meta, &update.claim.meta, &meta);
        self.context.api.update_node(&stored, &node).await?;
        update.claim.meta = meta;
        update.save_metadata_if_current().await
    }

    async fn disrupt_by_force(&self, update: &mut ClaimUpdate<'_>) -> Result<(), Error> {
        let (context, info) = (self.context, &self.cloud.info);
        let may_repair = info.delete_stops_machine || context.settings.repair_without_proof;
        let policies = if may_repair { &info.repair_policies[..] } else { &[] };
        let mut seen = forceful::Observed::default();
        loop {
            let decision =
                context.decide(|at| forceful::decide(at, policies, &update.claim, &seen));
            update.requeue.merge(decision.requeue);
            match decision.action {
                None => return Ok(()),
                Some(forceful::Action::ListPools) => {
                    context.refresh_pools(ApiVersion::V1).await?;
                    seen.has_listed_pools = true;
                }
                Some(forceful::Action::ReadNode) => {
                    context.refresh_nodes_of(&update.claim).await?;
                    seen.has_read_node = true;
                }
                Some(forceful::Action::Expire) => {
                    return self.delete(update, forceful::EXPIRED).await;
                }
                Some(forceful::Action::ExpireUnused) => {
                    return self.delete_failed(update, forceful::EXPIRED).await;
                }
                Some(forceful::Action::Interrupt) => {
                    return self.delete(update, forceful::INTERRUPTED).await;
                }
                Some(forceful::Action::InterruptUnused) => {
                    return self.delete_failed(update, forceful::INTERRUPTED).await;
                }
                // The deletion triggers the reconcile that sets the deadline.
                Some(forceful::Action::Repair(condition)) => {
                    self.delete(update, "unhealthy").await?;
                    if update.is_deleted() {
                        metrics::claim_repaired(&update.claim, &condition);
                    }
                    return Ok(());
                }
                Some(forceful::Action::SetDeadline(deadline)) => {
                    let annotations = &mut update.claim.meta.annotations;
                    annotations.set(keys::TERMINATION_DEADLINE, deadline.to_string());
                    return update.save_metadata(Patch::new()).await;
                }
            }
        }
    }
}
