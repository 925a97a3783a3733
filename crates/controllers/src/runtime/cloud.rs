//! Wraps provider calls with leadership, slots, a timeout and a check of the cluster ID.

#[cfg(test)]
mod tests;

use std::{ops::Deref, sync::Arc, time::Duration};

use cloudprovider::{
    CloudProvider, ClusterCheck, CreateRequest, Error as CloudError, Instance, InstanceRef,
    Interruption, InterruptionMessage, LaunchContext, Leader, Metered, NodeGroup, ProviderInfo,
    checked::Checked,
};
use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, ClassRef, Node, NodeClass, Pool, keys};
use lifecycle_core::Labels;
use tokio::time::{Instant, timeout};

use super::{
    Leadership,
    metrics::catalogue::PROVIDER_FAILURES,
    slots::{Slot, Slots},
};
use crate::{Controller, Error, Settings, clock};

/// Added to the timeout so that the provider's own fires first, with its more precise message.
const TIMEOUT_MARGIN: Duration = Duration::from_secs(1);
/// Bounds on the delay that a throttled provider asks for. A shorter one would make a busy loop,
/// and a longer one would leave a claim few tries within its launch timeout.
const MIN_RETRY_AFTER: Duration = Duration::from_millis(100);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(1);
/// A reconcile waits no longer for a create slot, so that its claim can time out or be deleted.
const MAX_SLOT_WAIT: Duration = Duration::from_secs(10);
/// Each waiting reconcile occupies a worker, and one pool must not occupy them all.
const MAX_WAITING_CREATES: usize = 128;

impl Error {
    /// Whether a provider call did nothing, because there are too many.
    pub(crate) fn is_throttled(&self) -> bool {
        matches!(self, Self::Provider(CloudError::Throttled { .. }))
    }

    /// The delay that a throttled provider asked for.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        let Self::Provider(CloudError::Throttled { retry_after }) = self else { return None };
        *retry_after
    }
}

/// What decisions know about the cloud without calling it.
#[derive(Clone)]
pub(crate) struct CloudInfo {
    pub(crate) provider: ProviderInfo,
    pub(crate) cluster_id: String,
}

impl Deref for CloudInfo {
    type Target = ProviderInfo;

    fn deref(&self) -> &ProviderInfo {
        &self.provider
    }
}

impl CloudInfo {
    /// How long after a create call began its instance may still appear.
    pub(crate) fn settling_time(&self, settings: &Settings) -> Duration {
        let in_flight = if self.idempotent { Duration::ZERO } else { self.call_timeout };
        in_flight.saturating_add(settings.gc_grace)
    }

    /// What the provider is told about a pool and a class reference.
    pub(crate) fn launch_context(
        &self,
        view: &View,
        pool: Option<&Arc<Pool>>,
        class: Option<&ClassRef>,
    ) -> LaunchContext {
        let class = class.and_then(|class| view.get::<NodeClass>("", &class.name));
        LaunchContext::new(&self.cluster_id, pool.cloned(), class.cloned())
    }

    pub(crate) fn launch_context_of(&self, view: &View, claim: &Claim) -> LaunchContext {
        let pool = claim.pool_key().and_then(|key| view.pool(&key));
        let mut context = self.launch_context(view, pool, claim.spec.class.as_ref());
        // A create that is resumed under another cluster ID would make a second instance.
        if may_have_instance(claim) {
            context.cluster_id = self.instance_of(claim).cluster_id;
        }
        context
    }

    /// Names the claim's instance, under the cluster ID that it was launched with.
    pub(crate) fn instance_of(&self, claim: &Claim) -> InstanceRef {
        let recorded = claim.meta.annotations.get(keys::CLUSTER_ID).filter(|id| !id.is_empty());
        // A claim with a new UID may be a copy from another cluster. Acting under the ID that it
        // records would take over that cluster's instance.
        let is_copy = claim.instance_uid() != claim.meta.uid;
        let cluster_id = recorded.filter(|_| !is_copy).unwrap_or(&self.cluster_id);
        let mut wanted = InstanceRef::of_claim(cluster_id, claim);
        wanted.cluster_check = match recorded {
            _ if is_copy && claim.status.provider_id.is_empty() => ClusterCheck::Skip,
            Some(id) if id != cluster_id => ClusterCheck::Differs(id.into()),
            None if may_have_instance(claim) => ClusterCheck::Listing,
            Some(_) | None => ClusterCheck::Reply,
        };
        wanted
    }
}

fn without_reserved(catalogue: &Catalogue) -> Catalogue {
    catalogue.map_types(|it| {
        it.offerings
            .iter_mut()
            .for_each(|offering| offering.available &= offering.capacity_type != "reserved");
    })
}

fn may_have_instance(claim: &Claim) -> bool {
    claim.provider_id().is_some() || claim.meta.annotations.contains(keys::LAUNCH_ATTEMPT)
}

/// The answer to a get call. The answer may be as old as the start of the call.
pub(crate) struct Lookup {
    pub(crate) began: Timestamp,
    pub(crate) found: Option<Instance>,
}

/// The instances of other clusters in the last listing, or why it failed.
struct OtherClusters {
    began: Instant,
    instances: Result<Vec<Instance>, Error>,
}

#[derive(Clone)]
pub(crate) struct Cloud {
    checked: Arc<Checked>,
    /// `checked`, perhaps with metrics.
    provider: Arc<dyn CloudProvider>,
    leadership: Leadership,
    /// Creates have their own slots, so that those that hang delay no other call.
    create_slots: Slots,
    other_slots: Slots,
    other_clusters: Arc<tokio::sync::Mutex<Option<OtherClusters>>>,
    pub(crate) info: CloudInfo,
    /// If not, every `reserved` offering is unavailable.
    uses_reserved: bool,
}

impl Cloud {
    pub(crate) fn new(checked: Arc<Checked>, cluster_id: String, leadership: Leadership) -> Self {
        let info = CloudInfo { provider: checked.info(), cluster_id };
        Self {
            provider: checked.clone(),
            checked,
            leadership,
            create_slots: Slots::new(info.max_concurrent_calls),
            other_slots: Slots::new(info.max_concurrent_calls),
            other_clusters: Arc::default(),
            info,
            uses_reserved: true,
        }
    }

    pub(crate) fn with_reserved_capacity(self, uses_reserved: bool) -> Self {
        Self { uses_reserved, ..self }
    }

    /// The same cloud, with its calls counted under `controller` in the metrics.
    pub(crate) fn metered(&self, controller: Controller) -> Self {
        let provider = Arc::new(Metered::new(self.checked.clone(), controller.name()));
        Self { provider, ..self.clone() }
    }

    /// Makes a call other than create. Each `action` waits for a slot in a queue of its own.
    async fn call<T>(
        &self,
        method: &str,
        action: &str,
        call: impl Future<Output = Result<T, CloudError>>,
    ) -> Result<T, Error> {
        let slot = timeout(self.info.call_timeout / 2, self.other_slots.reserve(action)).await;
        let slot = slot.map_err(|_| CloudError::Throttled { retry_after: None })?;
        self.call_in(slot, method, action, call).await
    }

    /// `method` labels the metric, and `action` names the call in an error.
    async fn call_in<T>(
        &self,
        _slot: Slot,
        method: &str,
        action: &str,
        call: impl Future<Output = Result<T, CloudError>>,
    ) -> Result<T, Error> {
        if !self.leadership.is_held() {
            return Err(Error::NotLeader);
        }
        let outcome = timeout(self.info.call_timeout.saturating_add(TIMEOUT_MARGIN), call).await;
        let failures = PROVIDER_FAILURES.gauge(&[method]);
        match &outcome {
            Err(_) | Ok(Err(CloudError::Other(_))) => failures.increment(1),
            Ok(_) => failures.set(0),
        }
        match outcome {
            Err(_) => Err(Error::TimedOut { action: action.into() }),
            Ok(Err(CloudError::Throttled { retry_after })) => {
                let retry_after = retry_after.map(|it| it.clamp(MIN_RETRY_AFTER, MAX_RETRY_AFTER));
                Err(CloudError::Throttled { retry_after }.into())
            }
            Ok(outcome) => Ok(outcome?),
        }
    }

    pub(crate) async fn catalogue(&self, launch: &LaunchContext) -> Result<Catalogue, Error> {
        // The action names the pool, so that one pool's calls cannot take the slots of all.
        let pool = launch.pool.as_ref().map(|pool| format!(" of {}", pool.meta.name));
        let action = format!("get the instance types{}", pool.unwrap_or_default());
        let listed =
            self.call("GetInstanceTypes", &action, self.provider.instance_types(launch)).await?;
        Ok(if self.uses_reserved { listed } else { without_reserved(&listed) })
    }

    pub(crate) fn launch_annotations(&self, launch: &LaunchContext) -> Result<Labels, Error> {
        Ok(self.checked.try_launch_annotations(launch)?)
    }

    /// Waits until `pool` may start one more create. The wait may be cancelled at any time.
    async fn reserve(&self, pool: &str) -> Slot {
        self.create_slots.reserve(pool).await
    }

    /// Like [`reserve`](Self::reserve), but gives up if the wait is long or many already wait.
    pub(crate) async fn try_reserve(&self, pool: &str) -> Option<Slot> {
        if self.create_slots.waiting(pool) >= MAX_WAITING_CREATES {
            return None;
        }
        timeout(MAX_SLOT_WAIT, self.reserve(pool)).await.ok()
    }

    /// The timeout counts from now, however long the wait for `slot` took.
    pub(crate) async fn create(
        &self,
        request: &CreateRequest,
        slot: Slot,
    ) -> Result<Instance, Error> {
        self.call_in(slot, "Create", "create the instance", self.provider.create(request)).await
    }

    /// `None` only if the provider says that the instance does not exist.
    pub(crate) async fn get(&self, wanted: &InstanceRef) -> Result<Option<Instance>, Error> {
        match self.call("Get", "get the instance", self.provider.get(wanted)).await {
            Err(Error::Provider(CloudError::NotFound)) => {
                self.confirm_gone(wanted).await.map(|()| None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub(crate) async fn look_up(&self, wanted: &InstanceRef) -> Result<Lookup, Error> {
        let began = clock::now();
        Ok(Lookup { began, found: self.get(wanted).await? })
    }

    /// The provider's reason for drift.
    pub(crate) async fn drift(
        &self,
        launch: &LaunchContext,
        claim: &Claim,
    ) -> Result<Option<String>, Error> {
        self.call("IsDrifted", "check for drift", self.provider.drift(launch, claim)).await
    }

    pub(crate) async fn interruptions(&self) -> Result<Vec<Interruption>, Error> {
        let call = self.provider.interruptions(&self.info.cluster_id);
        self.call("Interruptions", "get the interruptions", call).await
    }

    pub(crate) async fn receive_interruptions(&self) -> Result<Vec<InterruptionMessage>, Error> {
        let call = self.provider.receive_interruptions(&self.info.cluster_id);
        self.call("ReceiveInterruptions", "receive the interruptions", call).await
    }

    pub(crate) async fn acknowledge_interruption(&self, receipt: &str) -> Result<(), Error> {
        let call = self.provider.acknowledge_interruption(receipt);
        self.call("AcknowledgeInterruption", "acknowledge an interruption", call).await
    }

    /// It has neither a slot nor a timeout, because it may run for ever.
    pub(crate) async fn run_on_leader(&self, leader: &dyn Leader) -> Result<(), Error> {
        Ok(self.provider.run_on_leader(leader).await?)
    }

    pub(crate) async fn group_of(&self, node: &Node) -> Result<Option<NodeGroup>, Error> {
        let Some(groups) = self.provider.node_groups() else { return Ok(None) };
        self.call("GroupOf", "find a Node's group", groups.group_of(node)).await
    }

    pub(crate) async fn nodes_in_group(&self, group: &str) -> Result<Vec<String>, Error> {
        let Some(groups) = self.provider.node_groups() else { return Ok(Vec::new()) };
        self.call("GroupNodes", "list a group's Nodes", groups.nodes(group)).await
    }

    pub(crate) async fn list(&self) -> Result<Vec<Instance>, Error> {
        self.call("List", "list the instances", self.provider.list(&self.info.cluster_id)).await
    }

    pub(crate) async fn delete(&self, wanted: &InstanceRef) -> Result<Deletion, Error> {
        match self.call("Delete", "delete the instance", self.provider.delete(wanted)).await {
            Err(Error::Provider(CloudError::NotFound)) => {
                self.confirm_gone(wanted).await.map(|()| Deletion::Gone)
            }
            outcome => outcome.map(|()| Deletion::UnderWay),
        }
    }

    /// Fails if the provider answered "not found" only because `--cluster-id` has changed.
    async fn confirm_gone(&self, wanted: &InstanceRef) -> Result<(), Error> {
        match &wanted.cluster_check {
            ClusterCheck::Differs(recorded) => {
                let id = wanted.provider_id.as_deref().unwrap_or_default();
                Ok(wanted.refuse_cluster(id, recorded)?)
            }
            ClusterCheck::Listing if wanted.claim_uid.is_some() => self.check_listing(wanted).await,
            ClusterCheck::Listing | ClusterCheck::Reply | ClusterCheck::Skip => Ok(()),
        }
    }

    /// Callers that wait together share one listing, which begins after each of them asked.
    async fn check_listing(&self, wanted: &InstanceRef) -> Result<(), Error> {
        let asked = Instant::now();
        let mut last = self.other_clusters.lock().await;
        let listing = match last.take().filter(|listing| listing.began > asked) {
            Some(listing) => listing,
            None => {
                let (began, ours) = (Instant::now(), Some(&self.info.cluster_id));
                let instances = self.list().await;
                let others = |all: Vec<Instance>| {
                    all.into_iter().filter(|it| it.cluster_id.as_ref() != ours).collect()
                };
                OtherClusters { began, instances: instances.map(others) }
            }
        };
        let instances = last.insert(listing).instances.as_ref().map_err(|error| {
            if error.is_throttled() {
                return CloudError::Throttled { retry_after: error.retry_after() };
            }
            CloudError::other(format!("cannot confirm that the instance is gone: {error}"))
        })?;
        Ok(instances.iter().try_for_each(|instance| wanted.check_cluster(instance))?)
    }
}

/// The answer to a delete call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Deletion {
    UnderWay,
    Gone,
}
