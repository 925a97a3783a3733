//! The trait that a cloud implements.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use lifecycle_api::{Catalogue, Claim, ClassKind, Node};
use lifecycle_core::{ConditionStatus, Labels};

use crate::{
    CreateRequest, Error, Instance, InstanceRef, Interruption, InterruptionMessage, LaunchContext,
    Leader, NodeGroups,
};

/// Makes, finds and deletes machines.
///
/// Any call may be cancelled or its process killed, and several processes may use one cloud at
/// once. Keep state in the cloud, not in memory.
#[async_trait]
pub trait CloudProvider: Send + Sync + 'static {
    /// The provider's fixed properties.
    fn info(&self) -> ProviderInfo;

    /// All instance types, unavailable offerings included. This is called for each launch, so cache
    /// what is slow to get.
    async fn instance_types(&self, template: &LaunchContext) -> Result<Catalogue, Error>;

    /// Makes a machine that carries the cluster's ID and the claim's UID. If the claim has one
    /// already, returns that.
    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error>;

    /// The instance that `wanted` [matches](InstanceRef::matches), or [`Error::NotFound`].
    /// A provider ID of another provider is an untyped error.
    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error>;

    /// The instances of this cluster. Others may be included, and are left alone.
    async fn list(&self, cluster_id: &str) -> Result<Vec<Instance>, Error>;

    /// Starts to delete the instance that `wanted` [matches](InstanceRef::matches). It is called
    /// until it answers [`Error::NotFound`].
    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error>;

    /// Annotations to store on a claim before its machine is made from `template`, such as a hash
    /// of the class for [`drift`](Self::drift) to compare. They are there even if the reply to
    /// create is lost.
    fn launch_annotations(&self, _template: &LaunchContext) -> Labels {
        Labels::new()
    }

    /// Why the claim's instance should be replaced, as one word in CamelCase, if it should.
    async fn drift(
        &self,
        _template: &LaunchContext,
        _claim: &Claim,
    ) -> Result<Option<String>, Error> {
        Ok(None)
    }

    /// Every notice that holds now for an instance of this cluster. One that is no longer among them
    /// counts as withdrawn. This is polled if [`ProviderInfo::reports_interruptions`] is set.
    async fn interruptions(&self, _cluster_id: &str) -> Result<Vec<Interruption>, Error> {
        Ok(Vec::new())
    }

    /// The next messages of a queue that delivers a notice only until it is acknowledged. It may
    /// wait for one, within the call timeout. This is called if
    /// [`ProviderInfo::has_interruption_queue`] is set, and never in a dry run.
    async fn receive_interruptions(
        &self,
        _cluster_id: &str,
    ) -> Result<Vec<InterruptionMessage>, Error> {
        Ok(Vec::new())
    }

    /// Deletes a message from that queue. Its notices are stored by now, or concern no claim.
    async fn acknowledge_interruption(&self, _receipt: &str) -> Result<(), Error> {
        Ok(())
    }

    /// Work that runs for as long as this process leads the launch controller, such as a reconciler
    /// of node classes. It is dropped when the leadership ends, is started again after an error,
    /// and never runs in a dry run.
    async fn run_on_leader(&self, _leader: &dyn Leader) -> Result<(), Error> {
        Ok(())
    }

    /// What must finish before a Node counts as registered.
    fn registration_hooks(&self) -> Vec<Arc<dyn RegistrationHook>> {
        Vec::new()
    }

    /// Its node groups, if it has any.
    fn node_groups(&self) -> Option<&dyn NodeGroups> {
        None
    }
}

/// The fixed properties of a provider.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct ProviderInfo {
    /// A short name, for metrics and Leases.
    pub name: String,
    /// What its provider IDs start with. Nodes with such an ID are its own.
    pub provider_id_prefix: String,
    /// The kind of node class that its claims and pools refer to.
    pub class_kind: ClassKind,
    /// Whether node class objects exist. If not, the reference only identifies a claim's provider,
    /// and no CRD is needed.
    pub has_class_objects: bool,
    /// Whether create may be called while an earlier call for the claim could still take effect.
    /// If not, Joiner only looks for the instance until that call must have ended.
    pub idempotent: bool,
    /// How long a call may take.
    pub call_timeout: Duration,
    /// How many creates one process may run at once, if there is a limit. Pools share them fairly.
    /// As many other calls may run beside them, so that creates that hang delay no delete.
    pub max_concurrent_calls: Option<usize>,
    /// The Node conditions that call for a replacement.
    pub repair_policies: Vec<RepairPolicy>,
    /// Whether a machine has surely stopped once delete says that it is gone. If not, its pods may
    /// still run, so nodes are repaired only where a user asks for that.
    pub delete_stops_machine: bool,
    /// Whether it implements [`CloudProvider::interruptions`].
    pub reports_interruptions: bool,
    /// Whether it implements [`CloudProvider::receive_interruptions`].
    pub has_interruption_queue: bool,
    /// Among how many instance types one create may choose. With zero, a request has no
    /// [alternatives](CreateRequest::alternatives).
    pub max_types_per_create: usize,
    /// How long get and list may miss a new instance. It replaces a shorter default of
    /// `--gc-grace`, and is added to the default of `--launch-timeout`.
    pub visibility_delay: Duration,
    /// Set if a machine runs on when its capacity reservation ends. Once a listing shows it as
    /// `on-demand`, its claim and Node become that too, and lose these labels.
    pub reservation_labels: Option<Vec<String>>,
}

impl ProviderInfo {
    /// A provider without class objects whose calls take up to two minutes. It is not assumed to
    /// be idempotent.
    pub fn new(name: &str, provider_id_prefix: &str, class_kind: ClassKind) -> Self {
        Self {
            name: name.into(),
            provider_id_prefix: provider_id_prefix.into(),
            class_kind,
            has_class_objects: false,
            idempotent: false,
            call_timeout: Duration::from_mins(2),
            max_concurrent_calls: None,
            repair_policies: Vec::new(),
            delete_stops_machine: true,
            reports_interruptions: false,
            has_interruption_queue: false,
            max_types_per_create: 0,
            visibility_delay: Duration::ZERO,
            reservation_labels: None,
        }
    }

    /// Says that create is safe to repeat at any moment.
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// Says that its node classes are objects in the cluster, to be passed to it.
    pub fn with_class_objects(self) -> Self {
        Self { has_class_objects: true, ..self }
    }

    /// Whether `provider_id` is one of its own.
    pub fn owns(&self, provider_id: &str) -> bool {
        !self.provider_id_prefix.is_empty() && provider_id.starts_with(&self.provider_id_prefix)
    }

    /// Rejects another provider's provider ID, because this provider cannot know that the instance
    /// is gone.
    pub fn check(&self, wanted: &InstanceRef) -> Result<(), Error> {
        match &wanted.provider_id {
            Some(id) if !self.owns(id) => Err(Error::other(format!(
                "the provider ID {id:?} does not start with {:?}, so it is not {}'s",
                self.provider_id_prefix, self.name
            ))),
            _ => Ok(()),
        }
    }
}

/// A Node that has had a condition for too long is replaced.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct RepairPolicy {
    /// The condition's type.
    pub condition: String,
    /// The status that is unhealthy.
    pub status: ConditionStatus,
    /// How long the condition is tolerated.
    pub toleration: Duration,
}

impl RepairPolicy {
    /// Replaces a Node whose `condition` has had `status` for `toleration`.
    pub fn new(condition: &str, status: ConditionStatus, toleration: Duration) -> Self {
        Self { condition: condition.into(), status, toleration }
    }
}

/// Work that must finish before a Node counts as registered. It is called until it and all other
/// hooks are done in one pass, so it must be safe to repeat.
#[async_trait]
pub trait RegistrationHook: Send + Sync + 'static {
    /// The hook's name, which the claim's condition shows while the hook is pending.
    fn name(&self) -> &str;

    /// Does the work, or checks on it. Labels and annotations that it puts on `claim` are stored
    /// and copied to the Node.
    async fn run(&self, claim: &mut Claim, node: &Node) -> Result<HookOutcome, Error>;
}

/// How far a [`RegistrationHook`] has come.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum HookOutcome {
    /// It has finished.
    Done,
    /// Call it again, with exponential back-off.
    Retry,
    /// Call it again after this long.
    RetryAfter(Duration),
}
