//! Reconciles one claim: performs what `forceful` and `conditions` decide, and goes on with its
//! disruption.

use std::sync::Arc;

use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Key, Node, Stage, keys};
use lifecycle_core::{Patch, text::one_line};

use super::{
    BATCH_DELAY, Disruptor, PASS,
    conditions::{self, ClaimState, ProviderAnswers},
    drift::TypeCheck,
    forceful, only_node, replacement,
};
use crate::{
    Error, clock,
    rules::{moves::StoredMove, template_metadata},
    runtime::{ClaimUpdate, Decision, Event, Requeue, metrics},
};

/// What is remembered about a claim between reconciles. Losing it only delays a disruption.
#[derive(Default)]
pub(super) struct Memory {
    pub(super) last_pod_event: Option<Timestamp>,
    pub(super) failed_replacement: Option<Arc<Claim>>,
    answers: ProviderAnswers,
    /// The generation of the node class that `answers` are for, and whether the claim was initialized.
    answers_for: (Option<i64>, bool),
}

impl Disruptor<'_> {
    pub(super) async fn reconcile_claim(&self, key: Key) -> Result<Requeue, Error> {
        let stored = self.context.snapshot(|at| {
            at.view.claim(&key).filter(|claim| at.scope.owns_claim(at.view, claim)).cloned()
        });
        if stored.as_ref().is_none_or(|claim| claim.meta.is_deleting()) {
            self.due.lock().remove(&key);
            self.memory.lock().remove(&key);
            self.failing_checks.forget(&key);
            self.reported.forget(&key);
        }
        let Some(stored) = stored else { return Ok(Requeue::Never) };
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
        let ClaimState { claim, reasons, is_drift_unknown, .. } = decision.wanted;
        update.claim = claim;
        update.requeue.merge(decision.requeue);
        if reasons.is_empty() {
            self.due.lock().remove(&key);
        } else {
            self.due.lock().insert(key.clone(), reasons.clone());
            self.passes.after(PASS, BATCH_DELAY);
        }
        if !self.context.settings.dry_run {
            update.save().await?;
            if let Some(stored) = StoredMove::of(&update.claim) {
                self.moves.now(stored.id);
                return Ok(update.requeue);
            }
            let failed = self.memory.lock().get(&key).and_then(|it| it.failed_replacement.clone());
            let seen =
                replacement::Observed { reasons, is_drift_unknown, failed, ..Default::default() };
            self.continue_disruption(update, seen).await?;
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
        let (context, policies) = (self.context, &self.cloud.info.repair_policies);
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

    /// Under `--dry-run` the claim is only reported.
    pub(super) async fn delete(
        &self,
        update: &mut ClaimUpdate<'_>,
        reason: &'static str,
    ) -> Result<(), Error> {
        if self.context.settings.dry_run {
            self.report_dry_run(&update.claim, reason);
            return Ok(());
        }
        update.delete(reason).await?;
        let Claim { meta, status, .. } = &update.claim;
        tracing::info!(claim = meta.name, node = status.node_name, reason, "disrupted a node");
        Ok(())
    }

    /// Deletes a claim that was bought in vain. `joiner/failure` makes provisioning back off.
    pub(super) async fn delete_failed(
        &self,
        update: &mut ClaimUpdate<'_>,
        reason: &'static str,
    ) -> Result<(), Error> {
        if !self.context.settings.dry_run {
            update.claim.meta.annotations.set(keys::FAILURE, reason);
            update.save_metadata(Patch::new()).await?;
        }
        self.delete(update, reason).await
    }

    /// Finds out whether the claim is empty, expired or drifted, and asks the provider if it must.
    pub(super) async fn check(&self, claim: &Claim) -> Decision<conditions::Action, ClaimState> {
        let (context, cloud, key) = (self.context, &self.cloud, claim.key());
        let launch = cloud.info.launch_context_of(&context.cluster.view(), claim);
        let generation = launch.class.as_ref().map(|class| class.meta.generation);
        let answers_for = (generation, claim.has_reached(Stage::Initialized));
        let remembered = |it: &Memory| (it.answers_for == answers_for).then(|| it.answers.clone());
        let mut seen = conditions::Observed {
            answers: self.memory.lock().get(&key).and_then(remembered).unwrap_or_default(),
            call_backoff: self.failing_checks.wait(&key),
            last_pod_event: None,
        };
        let decision = loop {
            let decision = context.decide(|at| {
                seen.last_pod_event = self.memory.lock().get(&key).and_then(|it| it.last_pod_event);
                conditions::decide(at, &cloud.info, claim, &seen)
            });
            let answers = &mut seen.answers;
            let outcome = match decision.action {
                None => break decision,
                Some(conditions::Action::GetCatalogue) => {
                    cloud.catalogue(&launch).await.map(|it| {
                        let last = answers.catalogue.take();
                        answers.catalogue = Some(TypeCheck::after(last, claim, &it, clock::now()));
                    })
                }
                Some(conditions::Action::GetDrift) => {
                    let answer = cloud.drift(&launch, claim).await;
                    answer.map(|it| answers.drift = Some((clock::now(), it)))
                }
            };
            if let Err(error) = outcome {
                let cause = one_line(&error.to_string(), 500);
                let message = format!("the provider failed to check for drift: {cause}");
                context.events.publish(Event::warning(claim, "DriftUnknown", message));
                seen.call_backoff = Some(self.failing_checks.back_off(&key));
            }
        };
        if !decision.wanted.is_drift_unknown {
            self.failing_checks.forget(&key);
        }
        let mut memory = self.memory.lock();
        let memory = memory.entry(key).or_default();
        memory.last_pod_event = memory.last_pod_event.max(decision.wanted.unchanged_since);
        (memory.answers, memory.answers_for) = (seen.answers, answers_for);
        decision
    }
}
