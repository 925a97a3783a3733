//! The part of a teardown that gets pods and volumes off the machine.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use cluster_state::Kind;
use futures::future::join_all;
use jiff::Timestamp;
use lifecycle_api::{DisruptionBudget, Pod, Protection, keys};
use lifecycle_core::{Condition, ConditionStatus, text};

use super::{
    drain::{self, Drain},
    teardown::{GO_ON, Step, Teardown, wait},
    volumes,
};
use crate::{
    Error,
    runtime::{Event, metrics, time_left},
};

const DRAINED: &str = "Drained";
const VOLUMES_DETACHED: &str = "VolumesDetached";
/// Protections and deadlines run out without an event.
const RECHECK: Duration = Duration::from_secs(1);

impl Teardown<'_> {
    pub(super) async fn empty_nodes(&mut self) -> Step {
        match self.drain().await? {
            ControlFlow::Continue(()) => self.await_volumes().await,
            ended => Ok(ended),
        }
    }

    fn is_overdue(&self, now: Timestamp) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now)
    }

    async fn drain(&mut self) -> Step {
        let (context, deadline, now) = (self.context, self.deadline(), Timestamp::now());
        let mut drain = {
            let view = context.cluster.view();
            drain::plan(
                self.nodes.iter().flat_map(|node| view.pods_on(&node.meta.name)),
                deadline,
                now,
            )
        };
        if drain.awaited.is_empty() {
            if self.is(DRAINED) {
                return GO_ON;
            }
            let began = match self.claim() {
                Some(claim) => {
                    claim.status.conditions.get(DRAINED).and_then(|draining| draining.since)
                }
                None => self.nodes.first().and_then(|node| node.meta.deleted),
            };
            let left = time_left(began.unwrap_or(now), context.settings.min_drain_time, now);
            if let Some(left) = left.filter(|_| !self.is_overdue(now)) {
                self.set_draining("waiting for pods to leave");
                return wait(left.min(RECHECK));
            }
            // The instance is about to go, which the cache alone is not good enough for.
            let mut pods = Vec::new();
            for node in &self.nodes {
                pods.extend(context.feeds.read_pods_on(&node.meta.name).await?);
            }
            drain = drain::plan(pods.iter(), deadline, now);
        }
        if drain.awaited.is_empty() {
            self.set(Condition::new(DRAINED, ConditionStatus::True));
            self.claim().into_iter().for_each(metrics::node_drained);
            return GO_ON;
        }
        self.remove_pods(&drain, now).await?;
        wait(RECHECK)
    }

    fn set_draining(&mut self, message: &str) {
        self.set(Condition::new(DRAINED, ConditionStatus::Unknown).because("Draining", message));
    }

    async fn remove_pods(&mut self, drain: &Drain, now: Timestamp) -> Result<(), Error> {
        let context = self.context;
        let disruption = self
            .claim()
            .and_then(|claim| claim.status.conditions.get("DisruptionReason")?.reason.clone());
        let cause = disruption.unwrap_or_else(|| "Forceful Termination".into());

        let mut blocker = drain.protected.first().map(|pod| drain::held_by_annotation(pod));
        for pod in &drain.evict {
            let refusal = self.shared.evictions.request(pod, &cause);
            if let (None, Some(refusal)) = (&blocker, refusal) {
                let by_budget =
                    drain::held_by_budgets(pod, context.cluster.view().all::<DisruptionBudget>());
                blocker = Some(by_budget.unwrap_or(refusal));
            }
            if pod.protection(now) == Protection::Invalid {
                let message = format!(
                    "{} is neither true nor a duration, and protects nothing",
                    keys::DO_NOT_DISRUPT
                );
                context.events.publish(Event::warning(
                    pod,
                    "InvalidDoNotDisruptAnnotation",
                    &message,
                ));
            }
        }
        if let Some(blocker) = &blocker {
            for node in &self.nodes {
                context
                    .events
                    .publish(Event::warning(node, "FailedDraining", blocker).about(blocker));
            }
        }
        self.set_draining(blocker.as_deref().unwrap_or("waiting for pods to leave"));

        let force = async |(pod, grace): &(Arc<Pod>, u32)| {
            context.api.delete_pod(pod, *grace).await?;
            let message =
                format!("deleted with {grace} s of grace to meet its node's termination deadline");
            context.events.publish(Event::normal(pod, "Disrupted", &message));
            metrics::pod_drained(&cause);
            Ok(())
        };
        join_all(drain.delete.iter().map(force)).await.into_iter().collect()
    }

    async fn await_volumes(&mut self) -> Step {
        let (context, now) = (self.context, Timestamp::now());
        let find = || -> Vec<_> {
            let view = context.cluster.view();
            self.nodes
                .iter()
                .flat_map(|node| volumes::blocking(&view, &node.meta.name, now))
                .collect()
        };
        // As with pods, the cache alone is not good enough to let the instance go.
        if find().is_empty() && !self.is(VOLUMES_DETACHED) && !self.is_overdue(now) {
            context.feeds.refresh(Kind::VolumeAttachment).await?;
        }
        let attached = find();
        let condition = |status| Condition::new(VOLUMES_DETACHED, status);
        if attached.is_empty() {
            self.set(condition(ConditionStatus::True));
            return GO_ON;
        }
        let message = format!("still attached: {}", text::first_few(&attached, 3));
        if self.is_overdue(now) {
            self.set(
                condition(ConditionStatus::False).because("TerminationGracePeriodElapsed", message),
            );
            return GO_ON;
        }
        let reason = "AwaitingVolumeDetachment";
        self.nodes
            .iter()
            .for_each(|node| context.events.publish(Event::normal(node, reason, &message)));
        self.set(condition(ConditionStatus::Unknown).because(reason, message));
        wait(RECHECK)
    }
}
