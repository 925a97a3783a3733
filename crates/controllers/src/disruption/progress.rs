//! Carries a chosen claim to its deletion, or back to work.
//!
//! The claim's annotation is set first and removed last, so whatever else a killed process left
//! half done is found by the next turn.

use std::{sync::Arc, time::Duration};

use cluster_state::View;
use lifecycle_api::{Claim, Disruption, DisruptionReason, Key, Node, Stage, keys};
use lifecycle_core::{Condition, ConditionStatus, Patch, merge};

use super::{Disruptor, judge::Case, obstacles};
use crate::{
    Error,
    provisioning::goes_regardless,
    runtime::{Event, metrics},
};

const CONDITION: &str = "DisruptionReason";
/// Replacements are other claims, whose changes bring this one no turn.
const RECHECK: Duration = Duration::from_millis(500);
/// Provisioning answers within one batch, so silence means that it is not running.
const ANSWER_TIMEOUT: Duration = Duration::from_mins(2);

enum Step {
    Wait,
    Delete,
    Undo(Fault, String),
}

/// Whose fault it is that a disruption is undone, and so who is held back afterwards.
enum Fault {
    Nobody,
    Claim,
    Pool,
}

impl Disruptor<'_> {
    pub(super) async fn progress(&self, case: &mut Case<'_>) -> Result<(), Error> {
        let (Some(disruption), Some(node)) = (case.draft.claim.disruption(), case.node.clone())
        else {
            // This also clears what Karpenter leaves when it stops in the middle of a disruption.
            return self.restore(case).await;
        };
        let mut step = self.next_step(&self.context.cluster.view(), case, &disruption, &node);
        if !matches!(step, Step::Undo(..)) {
            self.close(case, &disruption, &node).await?;
        }
        if matches!(step, Step::Delete) {
            step = self.last_look(case, &disruption, &node).await?;
        }
        let (events, claim) = (&self.context.events, &case.draft.claim);
        let pool = claim.pool_key();
        match step {
            Step::Wait => case.next.within(RECHECK),
            Step::Delete => {
                let is_replaced =
                    disruption.answer.is_some_and(|answer| answer.claims().next().is_some());
                self.delete(
                    claim,
                    metrics::disruption_reason(claim, disruption.reason, is_replaced),
                )
                .await?;
                metrics::disruption_decided(claim, disruption.reason, is_replaced);
                let reason =
                    claim.version.pick("DisruptionTerminating", "DeprovisioningTerminating");
                let message = format!("Disrupting Node: {:?}", disruption.reason);
                events.publish(Event::normal(claim, reason, &message));
                events.publish(Event::normal(&node, reason, &message));
                pool.into_iter()
                    .filter(|_| is_replaced)
                    .for_each(|pool| self.failing_pools.forget(&pool));
            }
            Step::Undo(fault, why) => {
                metrics::disruption_undone(claim, disruption.reason);
                match (fault, pool) {
                    (Fault::Pool, Some(pool)) if self.failing_pools.wait(&pool).is_none() => {
                        self.failing_pools.back_off(&pool);
                    }
                    (Fault::Claim, _) => {
                        self.stuck_claims.back_off(&claim.key());
                    }
                    _ => {}
                }
                let reason = claim.version.pick("DisruptionBlocked", "DeprovisioningBlocked");
                events.publish(
                    Event::normal(claim, reason, &format!("the node stays: {why}")).about("undone"),
                );
                tracing::info!(
                    claim = claim.meta.name,
                    "the node stays: {}",
                    lifecycle_core::text::one_line(&why, 1000)
                );
                self.restore(case).await?;
            }
        }
        Ok(())
    }

    fn next_step(
        &self,
        view: &View,
        case: &mut Case<'_>,
        disruption: &Disruption,
        node: &Node,
    ) -> Step {
        let (reason, claim) = (disruption.reason, &case.draft.claim);
        if case.verdict.iter().all(|(due, _)| *due != reason) {
            return Step::Undo(Fault::Nobody, format!("it no longer counts as {reason:?}"));
        }
        if let Some(why) =
            obstacles::protection(claim, node, view.pods_on(&node.meta.name), reason, case.now)
        {
            return Step::Undo(Fault::Nobody, why);
        }
        if reason == DisruptionReason::Empty {
            return Step::Delete;
        }
        let Some(answer) = &disruption.answer else {
            if case.has_passed(
                disruption.since,
                ANSWER_TIMEOUT.saturating_add(self.context.settings.batch_max),
            ) {
                return Step::Undo(
                    Fault::Pool,
                    "provisioning has not answered; is it running?".into(),
                );
            }
            return Step::Wait;
        };
        if let Some(why) = answer.blocked.as_ref().filter(|_| !goes_regardless(claim)) {
            return Step::Undo(Fault::Claim, format!("its replacement is blocked: {why}"));
        }
        let mut step = Step::Delete;
        for key in answer.claims() {
            match view.claim(&key) {
                Some(it) if it.meta.is_deleting() => {
                    return Step::Undo(Fault::Pool, format!("its replacement {key} failed"));
                }
                Some(it) if it.has_reached(Stage::Initialized) => {}
                // It is gone, or has yet to arrive on another watch. The last look tells which.
                None => return Step::Delete,
                _ if case
                    .has_passed(disruption.since, self.context.settings.replacement_timeout) =>
                {
                    return Step::Undo(
                        Fault::Pool,
                        format!("its replacement {key} was not initialized in time"),
                    );
                }
                _ => step = Step::Wait,
            }
        }
        step
    }

    /// Keeps new pods off the Node, and says why on the claim.
    async fn close(
        &self,
        case: &mut Case<'_>,
        disruption: &Disruption,
        node: &Arc<Node>,
    ) -> Result<(), Error> {
        let mut closed = Node::clone(node);
        merge::add_missing(&mut closed.taints, &[keys::disrupted_taint()]);
        self.context.api.update_node(node, &closed).await?;
        let reason = format!("{:?}", disruption.reason);
        let condition = Condition::new(CONDITION, ConditionStatus::True).because(&reason, &reason);
        case.draft.claim.set_condition(condition, case.now);
        case.draft.save().await
    }

    /// Checks against the API server what the cache said, now that no more pods can come.
    async fn last_look(
        &self,
        case: &Case<'_>,
        disruption: &Disruption,
        node: &Node,
    ) -> Result<Step, Error> {
        let (context, claim, reason) = (self.context, &case.draft.claim, disruption.reason);
        let pods = context.feeds.read_pods_on(&node.meta.name).await?;
        let node = context.api.read_node(&node.meta.name).await?;
        if let Some(why) = obstacles::protection(claim, &node, &pods, reason, case.now) {
            return Ok(Step::Undo(Fault::Nobody, why));
        }
        let is_wanted = |claim: &Claim| {
            obstacles::is_nominated(claim, case.now)
                || pods.iter().any(|pod| pod.is_reschedulable())
        };
        if reason == DisruptionReason::Empty && is_wanted(claim) {
            return Ok(Step::Undo(Fault::Nobody, "a pod has come or is expected".into()));
        }
        let replacements: Vec<Key> =
            disruption.answer.iter().flat_map(|answer| answer.claims()).collect();
        for key in replacements {
            match context.api.read_claim(&key).await {
                Ok(it) if !it.meta.is_deleting() && it.has_reached(Stage::Initialized) => {}
                Ok(it) if !it.meta.is_deleting() => return Ok(Step::Wait),
                Err(error) if error.code() != Some(404) => return Err(error),
                _ => return Ok(Step::Undo(Fault::Pool, format!("its replacement {key} is gone"))),
            }
        }
        Ok(Step::Delete)
    }

    async fn restore(&self, case: &mut Case<'_>) -> Result<(), Error> {
        let context = self.context;
        let nodes: Vec<_> = context.cluster.view().nodes_of(&case.draft.claim).cloned().collect();
        let is_tainted =
            |node: &&Arc<Node>| node.has_taint(keys::DISRUPTED) && !node.meta.is_deleting();
        for node in nodes.iter().filter(is_tainted) {
            // Termination taints too, and its claim's deletion may not have reached the cache.
            if context.api.read_claim(&case.draft.claim.key()).await?.meta.is_deleting() {
                return Ok(());
            }
            let mut open = Node::clone(node);
            open.taints.retain(|taint| taint.key != keys::DISRUPTED);
            context.api.update_node(node, &open).await?;
        }
        case.draft.claim.status.conditions.remove(CONDITION);
        case.draft.save().await?;
        case.draft.claim.set_disruption(None);
        case.draft.save_metadata(Patch::new().locked()).await
    }
}
