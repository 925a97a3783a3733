//! One turn in the teardown of one machine. Each turn starts from the top and goes as far as it
//! can, so a process that is killed anywhere is simply followed by another turn.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use cloudprovider::InstanceRef;
use cluster_state::Kind;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Key, Node, Stage, keys};
use lifecycle_core::{Condition, ConditionStatus, Patch};

use super::{Subject, Termination};
use crate::{
    Error,
    lifecycle::Draft,
    runtime::{Context, Deletion, Event, Next, metrics, time_left},
};

pub(crate) const INSTANCE_TERMINATING: &str = "InstanceTerminating";

/// Whether a step lets the turn go on, or ends it.
pub(super) type Step = Result<ControlFlow<Next>, Error>;
pub(super) const GO_ON: Step = Ok(ControlFlow::Continue(()));

pub(super) fn wait(pause: Duration) -> Step {
    Ok(ControlFlow::Break(Next::After(pause)))
}

pub(super) struct Teardown<'a> {
    pub(super) shared: &'a Termination<'a>,
    pub(super) context: &'a Context,
    subject: Subject,
    /// `None` for a Node whose claim is gone.
    pub(super) draft: Option<Draft<'a>>,
    pub(super) nodes: Vec<Arc<Node>>,
}

impl<'a> Teardown<'a> {
    pub(super) fn new(
        shared: &'a Termination<'a>,
        subject: Subject,
        claim: Option<Arc<Claim>>,
        nodes: Vec<Arc<Node>>,
    ) -> Self {
        let context = shared.context;
        Self {
            shared,
            context,
            subject,
            draft: claim.map(|claim| Draft::new(context, claim)),
            nodes,
        }
    }

    pub(super) async fn turn(mut self) -> Result<Next, Error> {
        let outcome = self.until_instance_is_gone().await;
        if let Ok(ControlFlow::Continue(())) = outcome {
            return self.release().await;
        }
        if let Some(draft) = &mut self.draft {
            draft.save().await?;
        }
        Ok(outcome?.break_value().unwrap_or_default())
    }

    async fn until_instance_is_gone(&mut self) -> Step {
        self.shared.cloud.info.check(&self.instance())?;
        self.set_deadline().await?;
        if self.claim().is_some_and(|claim| claim.provider_id().is_none()) {
            return self.find_unrecorded_instance().await;
        }
        self.delete_nodes().await?;
        if !self.is(INSTANCE_TERMINATING) {
            if self.nodes.is_empty() {
                // Without a Node nothing is drained, so a stale cache must not hide one.
                if self.has_unseen_node().await? {
                    return wait(Duration::ZERO);
                }
            } else if self.is_lost().await {
                return GO_ON;
            } else if let ControlFlow::Break(next) = self.empty_nodes().await? {
                return Ok(ControlFlow::Break(next));
            }
        }
        self.delete_instance().await
    }

    pub(super) fn claim(&self) -> Option<&Claim> {
        self.draft.as_ref().map(|draft| &draft.claim)
    }

    pub(super) fn is(&self, condition: &str) -> bool {
        self.claim().is_some_and(|claim| claim.status.conditions.is_true(condition))
    }

    pub(super) fn set(&mut self, condition: Condition) {
        if let Some(draft) = &mut self.draft {
            draft.claim.set_condition(condition, Timestamp::now());
        }
    }

    fn version(&self, node: &Node) -> ApiVersion {
        let by_node =
            || node.owning_claim().map(|(key, _)| key).or_else(|| Key::of_pool(&node.meta.labels));
        self.claim().map(Claim::key).or_else(by_node).map_or(ApiVersion::V1, |key| key.version)
    }

    fn instance(&self) -> InstanceRef {
        let cloud = &self.shared.cloud;
        let node = self.nodes.first();
        self.claim().map(|claim| cloud.instance_of(claim)).unwrap_or_else(|| {
            let (id, uid) =
                (node.map(|node| &*node.provider_id), node.and_then(|node| node.instance_uid()));
            InstanceRef::new(&cloud.cluster_id, id, uid)
        })
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        self.claim()?.annotated_time(keys::TERMINATION_DEADLINE)
    }

    /// Stores the deadline, where it outlasts a restart and where a user can change it.
    async fn set_deadline(&mut self) -> Result<(), Error> {
        let (None, Some(draft)) = (self.deadline(), &mut self.draft) else { return Ok(()) };
        let claim = &mut draft.claim;
        let period = claim.spec.termination_grace_period.as_ref().and_then(|period| period.get());
        let Some(deadline) = period.and_then(|period| claim.meta.deleted?.checked_add(period).ok())
        else {
            return Ok(());
        };
        claim.meta.annotations.set(keys::TERMINATION_DEADLINE, deadline.to_string());
        draft.save_metadata_if_current().await?;
        let (reason, message) =
            ("TerminationGracePeriodExpiring", format!("all pods will be deleted by {deadline}"));
        self.context.events.publish(Event::warning(&draft.claim, reason, &message));
        self.nodes
            .iter()
            .for_each(|node| self.context.events.publish(Event::warning(node, reason, &message)));
        Ok(())
    }

    /// The claim names no instance, but an attempt whose outcome was lost may have made one.
    async fn find_unrecorded_instance(&mut self) -> Step {
        let (shared, is_deleting) = (self.shared, self.is(INSTANCE_TERMINATING));
        if let Some(pause) = shared.lookups.wait(&self.subject) {
            return wait(pause);
        }
        let began = Timestamp::now();
        let found = shared.cloud.get(&self.instance()).await?;
        let Some(draft) = &mut self.draft else { return GO_ON };
        match found {
            Some(instance) if instance.provider_id.is_empty() => self.delete_instance().await,
            Some(instance) => {
                draft.claim.record_instance(&instance.provider_id);
                wait(Duration::ZERO)
            }
            None => {
                let attempt =
                    draft.claim.annotated_time(keys::LAUNCH_ATTEMPT).filter(|_| !is_deleting);
                let settling = shared.cloud.settling_time(&self.context.settings);
                match attempt.and_then(|attempt| time_left(attempt, settling, began)) {
                    Some(_) => wait(shared.lookups.back_off(&self.subject)),
                    None => GO_ON,
                }
            }
        }
    }

    /// Closes the machine's Nodes to new pods and load balancers, and deletes them. Afterwards
    /// `nodes` has those that our finalizer holds.
    async fn delete_nodes(&mut self) -> Result<(), Error> {
        let api = &self.context.api;
        let mut held = Vec::new();
        for stored in &self.nodes {
            let is_deleting = stored.meta.is_deleting();
            let is_out_of_reach = is_deleting && !stored.meta.has_finalizer(keys::FINALIZER);
            if is_out_of_reach || !is_deleting && self.is_a_successor(stored).await? {
                continue;
            }
            let mut node = Node::clone(stored);
            node.meta.add_finalizer(keys::FINALIZER);
            // Without an owner it would pass for the Node of the next claim to get this ID.
            if let (Some(claim), None) = (self.claim(), stored.owning_claim()) {
                node.meta.set_owner(claim.as_owner());
            }
            node.meta.labels.set(keys::EXCLUDE_FROM_LOAD_BALANCERS, "karpenter");
            node.unschedulable |= self.version(&node) == ApiVersion::V1Alpha5;
            let taint = keys::disrupted_taint();
            node.taints.retain(|held| held.key != taint.key || held.effect == taint.effect);
            lifecycle_core::merge::add_missing(&mut node.taints, &[taint]);
            let mut node = api.update_node(stored, &node).await?;
            if !is_deleting {
                api.delete_node(&node).await?;
                node = self.context.cluster.view().node(&node.meta.name).cloned().unwrap_or(node);
            }
            held.push(node);
        }
        self.nodes = held;
        Ok(())
    }

    /// Whether `node` belongs to a new machine to which the cloud gave this one's ID.
    async fn is_a_successor(&self, node: &Node) -> Result<bool, Error> {
        let ours = self.instance();
        if node.instance_uid() == ours.claim_uid.as_deref() {
            return Ok(false);
        }
        let by_id = InstanceRef::new(&ours.cluster_id, Some(&node.provider_id), None);
        Ok(self.shared.cloud.get(&by_id).await?.is_some_and(|holder| !ours.matches(&holder)))
    }

    /// Reads the Nodes afresh, and says whether the claim has one that this turn has not seen.
    async fn has_unseen_node(&self) -> Result<bool, Error> {
        let Some(claim) = self.claim().filter(|claim| claim.provider_id().is_some()) else {
            return Ok(false);
        };
        self.context.feeds.refresh(Kind::Node).await?;
        let nodes: Vec<_> = self.context.cluster.view().nodes_of(claim).cloned().collect();
        for node in
            nodes.iter().filter(|node| self.nodes.iter().all(|seen| seen.meta.uid != node.meta.uid))
        {
            let needs_us = if node.meta.is_deleting() {
                node.meta.has_finalizer(keys::FINALIZER)
            } else {
                !self.is_a_successor(node).await?
            };
            if needs_us {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether the instance is so new that "not found" may only mean "not yet".
    fn may_be_out_of_sight(&self) -> bool {
        let is_unseen = |claim: &&Claim| {
            claim.provider_id().is_some()
                && claim.link().is_none()
                && !claim.has_reached(Stage::Registered)
                && !self.is(INSTANCE_TERMINATING)
        };
        let Some(claim) = self.claim().filter(is_unseen) else { return false };
        let settings = &self.context.settings;
        let (since, period) = match claim.reached_at(Stage::Launched) {
            Some(launched) => (Some(launched), settings.gc_grace),
            // The status was lost, but no attempt begins once a claim is deleting.
            None => (claim.meta.deleted, self.shared.cloud.settling_time(settings)),
        };
        // Stored times are cut to whole seconds.
        let period = period.saturating_add(Duration::from_secs(1));
        since.and_then(|since| time_left(since, period, Timestamp::now())).is_some()
    }

    /// Whether both the kubelet and the cloud say that the machine is gone. Its pods could then
    /// never be stopped, so there is no drain.
    async fn is_lost(&self) -> bool {
        let lookups = &self.shared.lookups;
        if self.nodes.iter().any(|node| node.may_be_ready())
            || self.may_be_out_of_sight()
            || lookups.wait(&self.subject).is_some()
        {
            return false;
        }
        let is_lost = matches!(self.shared.cloud.get(&self.instance()).await, Ok(None));
        if !is_lost {
            lookups.back_off(&self.subject);
        }
        is_lost
    }

    async fn delete_instance(&mut self) -> Step {
        let (shared, mut wanted) = (self.shared, self.instance());
        if let Some(pause) = shared.deletions.wait(&self.subject) {
            return wait(pause);
        }
        if wanted.claim_uid.is_none() {
            // Nothing says whose machine this Node was, so ask, and spare a living claim's.
            let Some(instance) = shared.cloud.get(&wanted).await? else { return GO_ON };
            let has_claim = |uid: &String| {
                self.context.cluster.view().claims().any(|c| c.instance_uid() == uid)
            };
            if instance.claim_uid.as_ref().is_some_and(has_claim) {
                return GO_ON;
            }
            wanted.claim_uid = instance.claim_uid;
        }
        let is_too_new = self.may_be_out_of_sight();
        match shared.cloud.delete(&wanted).await? {
            Deletion::Gone if !is_too_new => return GO_ON,
            Deletion::Gone => {}
            Deletion::UnderWay => {
                self.set(Condition::new(INSTANCE_TERMINATING, ConditionStatus::True))
            }
        }
        wait(shared.deletions.back_off(&self.subject))
    }

    async fn release(mut self) -> Result<Next, Error> {
        for stored in &self.nodes {
            let mut node = Node::clone(stored);
            node.meta.remove_finalizer(keys::FINALIZER);
            match self.context.api.update_node(stored, &node).await {
                Err(error) if error.code() == Some(404) => {}
                outcome => drop(outcome?),
            }
            metrics::node_finalized(stored, self.version(stored));
            tracing::info!(node = stored.meta.name, "released the Node");
        }
        // A kubelet may have registered at the last moment, and nothing else would remove its Node.
        let may_boot_late = self.claim().is_some_and(|claim| !claim.has_reached(Stage::Registered));
        if may_boot_late && self.has_unseen_node().await? {
            return Ok(Next::After(Duration::ZERO));
        }
        if let Some(draft) =
            self.draft.as_mut().filter(|draft| draft.claim.meta.has_finalizer(keys::FINALIZER))
        {
            draft.claim.meta.remove_finalizer(keys::FINALIZER);
            draft.save_metadata(Patch::new()).await?;
            metrics::claim_finalized(
                &draft.claim,
                draft.claim.status.conditions.true_since(INSTANCE_TERMINATING),
            );
            tracing::info!(claim = draft.claim.meta.name, "released the claim");
        }
        // One more turn forgets what was remembered about this machine.
        self.shared.trigger.now(self.subject);
        Ok(Next::Idle)
    }
}
