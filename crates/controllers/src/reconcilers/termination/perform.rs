//! Performs the actions that a teardown decides on.

use std::{ops::ControlFlow, sync::Arc};

use futures::future::join_all;
use jiff::Timestamp;
use lifecycle_api::{Claim, Node, Pod, keys};
use lifecycle_core::Patch;

use super::{
    draining::DRAINED,
    failure,
    state::{Subject, Termination},
    teardown::{self, Action, INSTANCE_TERMINATING, Observed, Removals},
};
use crate::{
    Error, clock,
    runtime::{ClaimUpdate, Event, Requeue, metrics, report},
};

/// One reconcile of a machine that is being removed.
pub(super) struct Removal<'a> {
    shared: &'a Termination<'a>,
    subject: Subject,
    /// `None` for a Node whose claim is gone.
    update: Option<ClaimUpdate<'a>>,
    seen: Observed,
    requeue: Requeue,
}

impl<'a> Removal<'a> {
    pub(super) async fn reconcile(
        shared: &'a Termination<'a>,
        subject: Subject,
        claim: Option<Arc<Claim>>,
        nodes: Vec<Arc<Node>>,
    ) -> Result<Requeue, Error> {
        let seen = Observed {
            lookup_backoff: shared.lookups.wait(&subject),
            delete_backoff: shared.deletions.wait(&subject),
            throttled: shared.throttled.wait(&subject),
            refusals: shared.evictions.refusals(&nodes),
            nodes,
            ..Observed::default()
        };
        let update = claim.map(|claim| ClaimUpdate::new(shared.context, claim));
        let mut this = Self { shared, subject, update, seen, requeue: Requeue::Never };
        let outcome = this.run().await;
        let outcome = this.conclude(outcome);
        // Once the Nodes are released the claim is about to go, and its status is not worth a write.
        if let Some(update) = this.update.as_mut().filter(|_| !this.seen.has_released_nodes) {
            update.save().await?;
        }
        outcome.map(|()| this.requeue)
    }

    /// Shows the outcome on the claim. A throttled call is no error, and is repeated after its delay.
    fn conclude(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        let (Termination { context, throttled, .. }, error) = (self.shared, outcome.as_ref().err());
        // A reconcile that only waited out a delay says nothing new about the provider.
        if error.is_some() || self.seen.throttled.is_none() {
            let claim = self.update.as_mut().map(|update| &mut update.claim);
            let events = failure::record(claim, &self.seen.nodes, error, clock::now());
            events.into_iter().for_each(|event| context.events.publish(event));
        }
        let Some(error) = error.filter(|error| error.is_throttled()) else { return outcome };
        self.requeue.within(throttled.hold_or_back_off(&self.subject, error.retry_after()));
        Ok(())
    }

    fn claim(&self) -> Option<&Claim> {
        self.update.as_ref().map(|update| &update.claim)
    }

    async fn run(&mut self) -> Result<(), Error> {
        let Termination { context, cloud, .. } = self.shared;
        cloud.info.check(&teardown::instance_of(&cloud.info, self.claim(), &self.seen.nodes))?;
        loop {
            // Nothing is awaited between this and the requests, so no two drains rely on each other's pod.
            self.seen.evicting = self.shared.evictions.under_way(&self.seen.nodes);
            let decision =
                context.decide(|at| teardown::decide(at, &cloud.info, self.claim(), &self.seen));
            if let Some((update, wanted)) = self.update.as_mut().zip(decision.wanted) {
                let is_drained = |claim: &Claim| claim.status.conditions.is_true(DRAINED);
                if is_drained(&wanted) && !is_drained(&update.claim) {
                    metrics::node_drained(&wanted);
                }
                update.claim = wanted;
            }
            self.requeue = decision.requeue;
            let Some(action) = decision.action else { return Ok(()) };
            if self.perform(action).await?.is_break() {
                return Ok(());
            }
        }
    }

    async fn perform(&mut self, action: Action) -> Result<ControlFlow<()>, Error> {
        let (Termination { context, cloud, lookups, deletions, .. }, seen) =
            (self.shared, &mut self.seen);
        match action {
            Action::SaveDeadline(deadline) => self.save_deadline(deadline).await?,
            Action::GetInstance(wanted) => seen.lookup = Some(cloud.look_up(&wanted).await?),
            Action::GetIdHolder(wanted) => seen.id_holder = Some(cloud.get(&wanted).await?),
            Action::CheckLost(wanted) => {
                let answer = cloud.get(&wanted).await;
                if !*seen.is_lost.insert(matches!(answer, Ok(None))) {
                    let delay = answer.err().and_then(|error| error.retry_after());
                    lookups.hold_or_back_off(&self.subject, delay);
                }
            }
            Action::List(kind) => {
                context.watches.refresh(kind).await?;
                // A Node that the listing adds may be newer than the last answer about its ID.
                seen.id_holder = None;
                seen.listed.push(kind);
            }
            Action::ReadPods => {
                let pods = seen.pods.insert(Vec::new());
                for node in &seen.nodes {
                    pods.extend(context.watches.read_pods_on(&node.meta.name).await?);
                }
            }
            Action::DeleteNodes(changes) => self.delete_nodes(changes).await?,
            Action::DeleteInstance(wanted) => {
                seen.deletion = Some((clock::now(), cloud.delete(&wanted).await?))
            }
            Action::ReleaseNodes => self.release_nodes().await?,
            Action::WithdrawRoom(node) => {
                // Without this a pod may be evicted again, which is no reason to stop the drain.
                if let Err(error) = context.api.withdraw_room(&node).await {
                    report("termination", &node.meta.name, &error);
                }
                seen.has_withdrawn_room = true;
            }
            Action::RemovePods(it) => return self.remove_pods(it).await.map(ControlFlow::Break),
            Action::BackOffLookups | Action::BackOffDeletes => {
                let calls =
                    if matches!(action, Action::BackOffLookups) { lookups } else { deletions };
                self.requeue.within(calls.back_off(&self.subject));
                return Ok(ControlFlow::Break(()));
            }
            Action::ReleaseClaim => return self.release_claim().await.map(ControlFlow::Break),
        }
        Ok(ControlFlow::Continue(()))
    }

    async fn save_deadline(&mut self, deadline: Timestamp) -> Result<(), Error> {
        let (Some(update), events) = (&mut self.update, &self.shared.context.events) else {
            return Ok(());
        };
        update.claim.meta.annotations.set(keys::TERMINATION_DEADLINE, deadline.to_string());
        update.save_metadata_if_current().await?;
        let (reason, message) =
            ("TerminationGracePeriodExpiring", format!("all pods will be deleted by {deadline}"));
        events.publish(Event::warning(&update.claim, reason, &message));
        self.seen.nodes.iter().for_each(|it| events.publish(Event::warning(it, reason, &message)));
        Ok(())
    }

    async fn delete_nodes(&mut self, changes: Vec<(Arc<Node>, Node)>) -> Result<(), Error> {
        let context = self.shared.context;
        (self.seen.nodes, self.seen.has_deleted_nodes) = (Vec::new(), true);
        for (stored, wanted) in changes {
            let mut node = context.api.update_node(&stored, &wanted).await?;
            if !stored.meta.is_deleting() {
                context.api.delete_node(&node).await?;
                node = context.cluster.view().node(&node.meta.name).cloned().unwrap_or(node);
            }
            self.seen.nodes.push(node);
        }
        Ok(())
    }

    async fn remove_pods(&self, removals: Removals) -> Result<(), Error> {
        let Removals { evict, waiting, release, surplus, delete, cause } = removals;
        let Termination { context, evictions, .. } = self.shared;
        evict.into_iter().for_each(|(pod, cover)| evictions.request(&pod, cover, &cause));
        waiting.iter().for_each(|pod| evictions.withdraw(pod));
        self.delete_pods(&delete, &cause).await?;
        for pod in surplus {
            context
                .api
                .delete_pod(&pod, pod.spec.grace_seconds.try_into().unwrap_or(u32::MAX))
                .await?;
        }
        let release = release.iter().map(async |pod| {
            context.api.release(pod).await?;
            let message = "it has left its ReplicaSet, and is evicted once its successor is Ready";
            context.events.publish(Event::normal(pod, "Released", message));
            Ok(())
        });
        join_all(release).await.into_iter().collect()
    }

    async fn delete_pods(&self, pods: &[(Arc<Pod>, u32)], cause: &str) -> Result<(), Error> {
        let context = self.shared.context;
        let delete = async |(pod, grace): &(Arc<Pod>, u32)| {
            context.api.delete_pod(pod, *grace).await?;
            let message =
                format!("deleted with {grace} s of grace to meet its node's termination deadline");
            context.events.publish(Event::normal(pod, "Disrupted", message));
            metrics::pod_drained(cause);
            Ok(())
        };
        join_all(pods.iter().map(delete)).await.into_iter().collect()
    }

    async fn release_nodes(&mut self) -> Result<(), Error> {
        self.seen.has_released_nodes = true;
        self.seen.listed.clear();
        for stored in &self.seen.nodes {
            let mut node = Node::clone(stored);
            node.meta.remove_finalizer(keys::FINALIZER);
            match self.shared.context.api.update_node(stored, &node).await {
                Err(error) if error.code() == Some(404) => {}
                outcome => drop(outcome?),
            }
            metrics::node_finalized(stored, teardown::version_of(self.claim(), stored));
            tracing::info!(node = stored.meta.name, "released the Node");
        }
        Ok(())
    }

    async fn release_claim(&mut self) -> Result<(), Error> {
        let held = self.update.as_mut().filter(|it| it.claim.meta.has_finalizer(keys::FINALIZER));
        if let Some(update) = held {
            update.claim.meta.remove_finalizer(keys::FINALIZER);
            update.save_metadata(Patch::new()).await?;
            let claim = &update.claim;
            metrics::claim_finalized(
                claim,
                claim.status.conditions.true_since(INSTANCE_TERMINATING),
            );
            tracing::info!(claim = claim.meta.name, "released the claim");
        }
        // One more reconcile drops the back-offs of this machine.
        self.shared.trigger.now(self.subject.clone());
        Ok(())
    }
}
