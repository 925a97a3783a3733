//! Decides the next step in removing one machine. Each reconcile starts from the first step and
//! goes as far as it can, so a process may be killed at any point.

use std::{ops::ControlFlow, sync::Arc, time::Duration};

use cloudprovider::{Instance, InstanceRef};
use cluster_state::Kind;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Node, Pod, Stage, keys};
use lifecycle_core::{Condition, ConditionStatus, merge};

use crate::{
    hash::HashMap,
    rules::{
        availability::{Evicting, saving_until},
        deadline, delete_reason,
        launch::LaunchAttempt,
        planned_pods,
    },
    runtime::{
        CloudInfo, Decision, Deletion, Event, Lookup, Snapshot, stored_time_left, time_left,
    },
};

pub(crate) const INSTANCE_TERMINATING: &str = "InstanceTerminating";
/// How long after its deletion an open claim is kept for provisioning, which may not be running. A
/// restart on another node can take minutes.
const KEEP_OPEN_CLAIM: Duration = Duration::from_mins(3);

/// What this reconcile has found out so far.
#[derive(Default)]
pub(super) struct Observed {
    /// The machine's Nodes. After `DeleteNodes`, only those that the finalizer holds.
    pub(super) nodes: Vec<Arc<Node>>,
    /// How long the next get call and the next delete call must wait.
    pub(super) lookup_backoff: Option<Duration>,
    pub(super) delete_backoff: Option<Duration>,
    /// How long every provider call must wait, because the last one was throttled.
    pub(super) throttled: Option<Duration>,
    /// The API server's last refusal to evict each pod, by UID.
    pub(super) refusals: HashMap<String, String>,
    pub(super) evicting: Evicting,
    pub(super) has_withdrawn_room: bool,
    pub(super) lookup: Option<Lookup>,
    /// The instance that has the Nodes' provider ID now, whichever claim it is for.
    pub(super) id_holder: Option<Option<Instance>>,
    pub(super) is_lost: Option<bool>,
    pub(super) listed: Vec<Kind>,
    pub(super) pods: Option<Vec<Arc<Pod>>>,
    pub(super) has_deleted_nodes: bool,
    /// When the delete call began, and its answer.
    pub(super) deletion: Option<(Timestamp, Deletion)>,
    pub(super) has_released_nodes: bool,
}

#[derive(Debug)]
pub(super) enum Action {
    SaveDeadline(Timestamp),
    GetInstance(InstanceRef),
    GetIdHolder(InstanceRef),
    /// A get call whose failure only means that the instance is not known to be lost.
    CheckLost(InstanceRef),
    List(Kind),
    ReadPods,
    /// Patches each stored Node to the wanted one, and deletes it.
    DeleteNodes(Vec<(Arc<Node>, Node)>),
    WithdrawRoom(Arc<Node>),
    RemovePods(Removals),
    DeleteInstance(InstanceRef),
    BackOffLookups,
    BackOffDeletes,
    ReleaseNodes,
    ReleaseClaim,
}

#[derive(Debug, Default)]
pub(super) struct Removals {
    /// Each with the Ready pod that its eviction relies on.
    pub(super) evict: Vec<(Arc<Pod>, Option<Arc<Pod>>)>,
    /// Those whose eviction must not be tried, even if it was asked for earlier.
    pub(super) waiting: Vec<Arc<Pod>>,
    /// Those to take out of their ReplicaSets.
    pub(super) release: Vec<Arc<Pod>>,
    /// Those that were released, and whose Deployments want no pod any more.
    pub(super) surplus: Vec<Arc<Pod>>,
    /// Those that the deadline forces out, each with its grace in seconds.
    pub(super) delete: Vec<(Arc<Pod>, u32)>,
    pub(super) cause: String,
}

impl Action {
    fn calls_provider(&self) -> bool {
        matches!(self, Self::GetInstance(_) | Self::GetIdHolder(_) | Self::DeleteInstance(_))
    }
}

/// A step either lets the next one run, or ends the decision with its action.
pub(super) type Step<T = ()> = ControlFlow<Option<Action>, T>;
pub(super) const NEXT_STEP: Step = ControlFlow::Continue(());

pub(super) fn perform<T>(action: Action) -> Step<T> {
    ControlFlow::Break(Some(action))
}

/// `claim` is `None` for a Node whose claim is gone.
pub(super) fn decide(
    at: Snapshot<'_>,
    cloud: &CloudInfo,
    claim: Option<&Claim>,
    seen: &Observed,
) -> Decision<Action, Option<Claim>> {
    Decision::new(claim.cloned(), |decision| {
        let action = Teardown { at, cloud, seen, decision }.steps().break_value().flatten()?;
        match seen.throttled {
            Some(pause) if action.calls_provider() => decision.wait(pause),
            _ => Some(action),
        }
    })
}

pub(super) fn instance_of(
    cloud: &CloudInfo,
    claim: Option<&Claim>,
    nodes: &[Arc<Node>],
) -> InstanceRef {
    claim.map(|claim| cloud.instance_of(claim)).unwrap_or_else(|| {
        let (id, uid) = nodes.first().map(|node| (&*node.provider_id, node.instance_uid())).unzip();
        InstanceRef::new(&cloud.cluster_id, id, uid.flatten())
    })
}

pub(super) fn version_of(claim: Option<&Claim>, node: &Node) -> ApiVersion {
    claim.map(|claim| claim.version).or_else(|| node.claim_version()).unwrap_or(ApiVersion::V1)
}

pub(super) struct Teardown<'a> {
    pub(super) at: Snapshot<'a>,
    cloud: &'a CloudInfo,
    pub(super) seen: &'a Observed,
    pub(super) decision: &'a mut Decision<Action, Option<Claim>>,
}

impl Teardown<'_> {
    fn steps(&mut self) -> Step {
        if !self.seen.has_released_nodes {
            self.until_instance_is_gone()?;
            return perform(Action::ReleaseNodes);
        }
        // A kubelet may have registered at the last moment, and nothing else would remove its Node.
        if self.claim().is_some_and(|claim| !claim.has_reached(Stage::Registered)) {
            self.restart_if_a_node_is_new()?;
        }
        self.await_provisioning()?;
        perform(Action::ReleaseClaim)
    }

    /// An open claim is the only record of a failed launch until provisioning has stored that on the
    /// pool. If the claim went first, a restart would skip the back-off.
    fn await_provisioning(&mut self) -> Step {
        let open = self.claim().filter(|claim| planned_pods::outcome_pending(claim));
        let left = open.and_then(|it| time_left(it.meta.deleted?, KEEP_OPEN_CLAIM, self.at.now));
        let Some((claim, left)) = open.zip(left) else { return NEXT_STEP };
        let message =
            "the instance is gone, and provisioning has yet to record how the claim ended";
        let event = Event::normal(claim, "AwaitingProvisioning", message);
        self.decision.events.push(event);
        self.wait(left)
    }

    fn until_instance_is_gone(&mut self) -> Step {
        if let Some((began, deletion)) = self.seen.deletion {
            return self.after_delete(began, deletion);
        }
        self.set_deadline()?;
        if self.claim().is_some_and(|claim| claim.provider_id().is_none()) {
            return self.find_unrecorded_instance();
        }
        self.delete_nodes()?;
        if !self.is(INSTANCE_TERMINATING) {
            if self.seen.nodes.is_empty() {
                // Without a Node nothing is drained, so a stale cache must not hide one.
                self.restart_if_a_node_is_new()?;
            } else if self.is_lost()? {
                return NEXT_STEP;
            } else {
                self.drain()?;
                self.await_volumes()?;
            }
        }
        self.delete_instance()
    }

    pub(super) fn claim(&self) -> Option<&Claim> {
        self.decision.wanted.as_ref()
    }

    pub(super) fn is(&self, condition: &str) -> bool {
        self.claim().is_some_and(|claim| claim.status.conditions.is_true(condition))
    }

    pub(super) fn set(&mut self, condition: Condition) {
        if let Some(claim) = &mut self.decision.wanted {
            claim.set_condition(condition, self.at.now);
        }
    }

    pub(super) fn wait(&mut self, pause: Duration) -> Step {
        ControlFlow::Break(self.decision.wait(pause))
    }

    pub(super) fn list(&self, kind: Kind) -> Step {
        if self.seen.listed.contains(&kind) { NEXT_STEP } else { perform(Action::List(kind)) }
    }

    fn instance(&self) -> InstanceRef {
        instance_of(self.cloud, self.claim(), &self.seen.nodes)
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        deadline::of(self.claim()?)
    }

    /// Stores the deadline on the claim, so that it survives a restart and a user can change it.
    fn set_deadline(&self) -> Step {
        let deadline = self.claim().filter(|it| deadline::own(it).is_none()).and_then(|claim| {
            let period = claim.spec.termination_grace_period.as_ref()?.get()?;
            // Saving money is no reason to force a pod out.
            let from = saving_until(self.at.view, claim);
            from.is_none_or(|it| it <= self.at.now).then_some(())?;
            from.max(claim.meta.deleted)?.checked_add(period).ok()
        });
        deadline.map_or(NEXT_STEP, |deadline| perform(Action::SaveDeadline(deadline)))
    }

    /// The claim names no instance, but a create call whose outcome was lost may have made one.
    fn find_unrecorded_instance(&mut self) -> Step {
        if let Some(pause) = self.seen.lookup_backoff {
            return self.wait(pause);
        }
        let Some(Lookup { began, found }) = &self.seen.lookup else {
            return perform(Action::GetInstance(self.instance()));
        };
        let settling = self.cloud.settling_time(self.at.settings);
        match (found, self.claim().and_then(LaunchAttempt::of)) {
            (Some(instance), _) if instance.provider_id.is_empty() => self.delete_instance(),
            (Some(Instance { provider_id, .. }), _) => {
                self.decision
                    .wanted
                    .iter_mut()
                    .for_each(|claim| claim.record_instance(provider_id));
                self.wait(Duration::ZERO)
            }
            (None, Some(LaunchAttempt::CreateBegan(attempt)))
                if !self.is(INSTANCE_TERMINATING)
                    && time_left(attempt, settling, *began).is_some() =>
            {
                perform(Action::BackOffLookups)
            }
            (None, _) => NEXT_STEP,
        }
    }

    /// Taints the machine's Nodes, takes them out of load balancers, and deletes them.
    fn delete_nodes(&self) -> Step {
        if self.seen.has_deleted_nodes {
            return NEXT_STEP;
        }
        let mut changes = Vec::new();
        for stored in &self.seen.nodes {
            if !self.must_remove(stored)? {
                continue;
            }
            let mut node = Node::clone(stored);
            node.meta.add_finalizer(keys::FINALIZER);
            // Without an owner, the Node would be matched to the next claim that gets this ID.
            if let (Some(claim), None) = (self.claim(), stored.owning_claim()) {
                node.meta.set_owner(claim.as_owner());
            }
            node.meta.labels.set(keys::EXCLUDE_FROM_LOAD_BALANCERS, "karpenter");
            node.unschedulable |= version_of(self.claim(), &node) == ApiVersion::V1Alpha5;
            let taint = keys::disrupted_taint();
            node.taints.retain(|held| held.key != taint.key || held.effect == taint.effect);
            merge::add_missing(&mut node.taints, &[taint]);
            changes.push((stored.clone(), node));
        }
        perform(Action::DeleteNodes(changes))
    }

    /// False for a deleting Node without the finalizer, and for the Node of a new machine to which
    /// the cloud has given this one's provider ID.
    fn must_remove(&self, node: &Node) -> Step<bool> {
        let ours = self.instance();
        ControlFlow::Continue(match &self.seen.id_holder {
            _ if node.meta.is_deleting() => node.meta.has_finalizer(keys::FINALIZER),
            _ if node.instance_uid() == ours.claim_uid.as_deref() => true,
            Some(holder) => holder.as_ref().is_none_or(|holder| ours.matches(holder)),
            None => {
                let by_id = InstanceRef::new(&ours.cluster_id, Some(&node.provider_id), None);
                return perform(Action::GetIdHolder(by_id));
            }
        })
    }

    /// Lists the Nodes, and starts a new reconcile if the claim has one that this one has not seen.
    fn restart_if_a_node_is_new(&mut self) -> Step {
        let claim = self.claim().filter(|claim| claim.provider_id().is_some());
        let Some(claim) = claim.cloned() else { return NEXT_STEP };
        self.list(Kind::Node)?;
        for node in self.at.view.nodes_of(&claim) {
            let is_new = self.seen.nodes.iter().all(|seen| seen.meta.uid != node.meta.uid);
            if is_new && self.must_remove(node)? {
                return self.wait(Duration::ZERO);
            }
        }
        NEXT_STEP
    }

    /// Whether the instance is so new at `time` that the cloud may not show it yet.
    fn may_not_be_visible(&self, time: Timestamp) -> bool {
        let is_unconfirmed = |claim: &&Claim| {
            claim.provider_id().is_some()
                && claim.link().is_none()
                // A cloud that states a delay may take longer than its machines take to register.
                && !(claim.has_reached(Stage::Registered) && self.cloud.visibility_delay.is_zero())
                && !self.is(INSTANCE_TERMINATING)
        };
        let Some(claim) = self.claim().filter(is_unconfirmed) else { return false };
        let (since, period) = match claim.reached_at(Stage::Launched) {
            Some(launched) => (Some(launched), self.at.settings.gc_grace),
            // The launch time was not stored, but no create call begins after the claim is deleted.
            None => (claim.meta.deleted, self.cloud.settling_time(self.at.settings)),
        };
        since.and_then(|since| stored_time_left(since, period, time)).is_some()
    }

    /// Whether no Node is Ready and the cloud says that the instance is gone. Nothing could stop
    /// the pods of such a machine, so it is not drained.
    fn is_lost(&self) -> Step<bool> {
        let must_ask = self.seen.is_lost.is_none()
            && self.seen.lookup_backoff.or(self.seen.throttled).is_none()
            && !self.seen.nodes.iter().any(|node| node.may_be_ready())
            && !self.may_not_be_visible(self.at.now);
        if must_ask {
            return perform(Action::CheckLost(self.instance()));
        }
        ControlFlow::Continue(self.seen.is_lost == Some(true))
    }

    fn delete_instance(&mut self) -> Step {
        if let Some(pause) = self.seen.delete_backoff {
            return self.wait(pause);
        }
        let mut wanted = self.instance();
        if wanted.claim_uid.is_none() {
            // The Node does not say which claim it had. Ask the cloud, and keep a live claim's instance.
            let Some(lookup) = &self.seen.lookup else {
                return perform(Action::GetInstance(wanted));
            };
            let Some(Instance { claim_uid, .. }) = &lookup.found else { return NEXT_STEP };
            if self.at.view.claims().any(|it| Some(it.instance_uid()) == claim_uid.as_deref()) {
                return NEXT_STEP;
            }
            wanted.claim_uid.clone_from(claim_uid);
        }
        let reason = delete_reason::of(self.claim(), &self.seen.nodes, &self.cloud.repair_policies);
        perform(Action::DeleteInstance(wanted.because(reason)))
    }

    fn after_delete(&mut self, began: Timestamp, deletion: Deletion) -> Step {
        match deletion {
            Deletion::Gone if !self.may_not_be_visible(began) => return NEXT_STEP,
            Deletion::Gone => {}
            Deletion::UnderWay => {
                self.set(Condition::new(INSTANCE_TERMINATING, ConditionStatus::True))
            }
        }
        perform(Action::BackOffDeletes)
    }

    pub(super) fn publish_on_nodes(&mut self, event: impl Fn(&Arc<Node>) -> Event) {
        self.decision.events.extend(self.seen.nodes.iter().map(event));
    }
}
