//! A cloud in memory, for tests. It makes no Nodes.
//!
//! ```
//! use cloudprovider::{CloudProvider, Error, fake::{Fake, Method}};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let cloud = Fake::new();
//! cloud.fail(Method::List, Error::other("rate limited"));
//! assert!(cloud.list("my-cluster").await.is_err());
//! assert!(cloud.list("my-cluster").await.is_ok());
//! assert_eq!(cloud.calls().len(), 2);
//! # }
//! ```

use std::{
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use futures::future::BoxFuture;
use lifecycle_api::Claim;
use lifecycle_core::{Quantity, names};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    Catalogue, ClassKind, CloudProvider, CreateRequest, Error, Instance, InstanceRef,
    InstanceState, InstanceType, Interruption, InterruptionMessage, LaunchContext, Leader,
    Offering, OfferingId, ProviderInfo,
};

/// A method of [`CloudProvider`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// [`CloudProvider::instance_types`].
    InstanceTypes,
    /// [`CloudProvider::create`].
    Create,
    /// [`CloudProvider::get`].
    Get,
    /// [`CloudProvider::list`].
    List,
    /// [`CloudProvider::delete`].
    Delete,
    /// [`CloudProvider::drift`].
    Drift,
    /// [`CloudProvider::interruptions`].
    Interruptions,
    /// [`CloudProvider::receive_interruptions`].
    ReceiveInterruptions,
    /// [`CloudProvider::acknowledge_interruption`].
    AcknowledgeInterruption,
    /// [`CloudProvider::run_on_leader`], once it has [work](Fake::set_leader_work).
    RunOnLeader,
}

/// What a [`Fake`] does on the leader.
pub type LeaderWork = for<'a> fn(&'a dyn Leader) -> BoxFuture<'a, Result<(), Error>>;

/// A call that a [`Fake`] received.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Call {
    /// What was called.
    pub method: Method,
    /// The instance that it was about, unless it was about all.
    pub instance: Option<InstanceRef>,
    /// What a create asked for.
    pub request: Option<CreateRequest>,
}

/// A provider that keeps its instances in memory. Clones share them, so a test can keep one to
/// control and inspect the cloud.
///
/// It starts idempotent, with the name `fake`, the prefix `fake://` and the class kind
/// `testing.joiner.internal/FakeNodeClass`, of which no objects are needed. It offers `small` (2
/// CPUs, 8Gi) and `large` (16 CPUs, 64Gi), on demand and spot, in `zone-a` and `zone-b`.
///
/// It hides each instance that it makes for the whole of its [`ProviderInfo::visibility_delay`].
#[derive(Clone)]
pub struct Fake(Arc<Mutex<Cloud>>);

struct Cloud {
    info: ProviderInfo,
    catalogue: Catalogue,
    machines: Vec<Machine>,
    made: usize,
    failures: HashMap<Method, VecDeque<Failure>>,
    delays: HashMap<Method, Duration>,
    creation_time: Duration,
    deletion_time: Duration,
    unlisted: HashSet<String>,
    drifted: HashMap<String, String>,
    interruptions: Vec<Interruption>,
    queue: Vec<InterruptionMessage>,
    sold_out: BTreeSet<OfferingId>,
    leader_work: Option<LeaderWork>,
    calls: Vec<Call>,
}

struct Machine {
    instance: Instance,
    /// While it is creating: since when, and the provider ID that it will get.
    creating: Option<(Instant, String)>,
    deleted: Option<Instant>,
    /// When create made it.
    made: Option<Instant>,
}

impl Machine {
    fn is_visible(&self, delay: Duration) -> bool {
        self.made.is_none_or(|at| at.elapsed() >= delay)
    }
}

enum Failure {
    Before(Error),
    After(Error),
    Panic,
}

impl Cloud {
    fn machines(&mut self) -> &mut Vec<Machine> {
        let time = self.deletion_time;
        self.machines.retain(|machine| machine.deleted.is_none_or(|at| at.elapsed() < time));
        for Machine { instance, creating, deleted, .. } in &mut self.machines {
            let is_done = |(since, _): &mut (Instant, _)| since.elapsed() >= self.creation_time;
            if deleted.is_none()
                && let Some((_, id)) = creating.take_if(is_done)
            {
                (instance.provider_id, instance.state) = (id, InstanceState::Running);
            }
        }
        &mut self.machines
    }

    /// The catalogue, whose stock the instances have reduced.
    fn offered(&mut self) -> Catalogue {
        let mut catalogue = self.catalogue.clone();
        for Machine { instance: it, .. } in self.machines() {
            catalogue.take_stock(&it.offering());
        }
        catalogue
    }

    fn find(&mut self, wanted: &InstanceRef) -> Result<&mut Machine, Error> {
        self.info.check(wanted)?;
        let delay = self.info.visibility_delay;
        let mut visible = self.machines().iter_mut().filter(|m| m.is_visible(delay));
        visible.find(|m| wanted.matches(&m.instance)).ok_or(Error::NotFound)
    }
}

fn instance_type(name: &str, cpus: i32) -> InstanceType {
    let memory = Quantity::whole((i64::from(cpus) * 4) << 30).binary();
    let capacity =
        [("cpu", Quantity::whole(cpus.into())), ("memory", memory), ("pods", Quantity::whole(110))];
    let offerings = ["zone-a", "zone-b"].into_iter().flat_map(|zone| {
        [("on-demand", 0.05), ("spot", 0.02)]
            .map(|(kind, per_cpu)| Offering::new(zone, kind, per_cpu * f64::from(cpus)))
    });
    let mut it = InstanceType::new(name, capacity.into_iter().collect(), offerings.collect());
    it.labels = [(names::ARCH, "amd64"), (names::OS, "linux")].into_iter().collect();
    it
}

impl Default for Fake {
    fn default() -> Self {
        Self::new()
    }
}

impl Fake {
    /// An empty cloud.
    pub fn new() -> Self {
        let kind = ClassKind::new("testing.joiner.internal", "FakeNodeClass");
        Self(Arc::new(Mutex::new(Cloud {
            info: ProviderInfo::new("fake", "fake://", kind).idempotent(),
            catalogue: Catalogue::new(vec![instance_type("small", 2), instance_type("large", 16)]),
            machines: Vec::new(),
            made: 0,
            failures: HashMap::new(),
            delays: HashMap::new(),
            creation_time: Duration::ZERO,
            deletion_time: Duration::ZERO,
            unlisted: HashSet::new(),
            drifted: HashMap::new(),
            interruptions: Vec::new(),
            queue: Vec::new(),
            sold_out: BTreeSet::new(),
            leader_work: None,
            calls: Vec::new(),
        })))
    }

    /// Replaces its [`ProviderInfo`].
    pub fn with_info(self, info: ProviderInfo) -> Self {
        self.0.lock().info = info;
        self
    }

    /// Replaces its instance types. Each instance takes one from its offering's `remaining`.
    pub fn set_catalogue(&self, catalogue: Catalogue) {
        self.0.lock().catalogue = catalogue;
    }

    /// Makes one call of `method` fail without taking effect. Failures queue up, one for a call.
    pub fn fail(&self, method: Method, error: Error) {
        self.0.lock().failures.entry(method).or_default().push_back(Failure::Before(error));
    }

    /// Makes one call of `method` take effect and then fail, as when a reply is lost.
    pub fn fail_after_effect(&self, method: Method, error: Error) {
        self.0.lock().failures.entry(method).or_default().push_back(Failure::After(error));
    }

    /// Makes the next call of `method` panic without taking effect.
    pub fn panic_on(&self, method: Method) {
        self.0.lock().failures.entry(method).or_default().push_front(Failure::Panic);
    }

    /// Keeps new instances creating, without a provider ID, for this long. It applies to those that
    /// already are.
    pub fn set_creation_time(&self, time: Duration) {
        let mut cloud = self.0.lock();
        // Finish the instances that are due, so that a longer time does not hold them back.
        cloud.machines();
        cloud.creation_time = time;
    }

    /// Makes every call of `method` wait this long before it takes effect.
    pub fn set_delay(&self, method: Method, delay: Duration) {
        self.0.lock().delays.insert(method, delay);
    }

    /// Keeps deleted instances terminating for this long. It applies to those that already are.
    pub fn set_deletion_time(&self, time: Duration) {
        let mut cloud = self.0.lock();
        // Drop the instances that have expired already, so that a longer time does not bring them
        // back.
        cloud.machines();
        cloud.deletion_time = time;
    }

    /// Sets whether listings show this instance. Get finds it either way.
    pub fn set_listed(&self, provider_id: &str, listed: bool) {
        let unlisted = &mut self.0.lock().unlisted;
        if listed {
            unlisted.remove(provider_id);
        } else {
            unlisted.insert(provider_id.into());
        }
    }

    /// Sets why this instance has drifted, or that it has not.
    pub fn set_drift(&self, provider_id: &str, reason: Option<&str>) {
        let drifted = &mut self.0.lock().drifted;
        match reason {
            Some(reason) => drifted.insert(provider_id.into(), reason.into()),
            None => drifted.remove(provider_id),
        };
    }

    /// Replaces its notices. They are asked for only if its [`ProviderInfo`] says that it has any.
    pub fn set_interruptions(&self, notices: Vec<Interruption>) {
        self.0.lock().interruptions = notices;
    }

    /// Adds a message to its queue, which delivers it until it is acknowledged.
    pub fn send(&self, message: InterruptionMessage) {
        self.0.lock().queue.push(message);
    }

    /// The messages that have not been acknowledged.
    pub fn queue(&self) -> Vec<InterruptionMessage> {
        self.0.lock().queue.clone()
    }

    /// Sets the offerings and scopes that are listed as available, but that create finds sold out.
    pub fn set_sold_out(&self, offerings: Vec<OfferingId>) {
        self.0.lock().sold_out = offerings.into_iter().collect();
    }

    /// Sets its background work, for operators that start to lead later.
    pub fn set_leader_work(&self, work: LeaderWork) {
        self.0.lock().leader_work = Some(work);
    }

    /// Adds an instance, in place of any with its provider ID.
    pub fn insert(&self, instance: Instance) {
        let machines = &mut self.0.lock().machines;
        machines.retain(|machine| machine.instance.provider_id != instance.provider_id);
        machines.push(Machine { instance, creating: None, deleted: None, made: None });
    }

    /// Makes an instance vanish, as in a spot reclaim.
    pub fn remove(&self, provider_id: &str) -> Option<Instance> {
        let mut cloud = self.0.lock();
        let at = cloud.machines().iter().position(|m| m.instance.provider_id == provider_id)?;
        Some(cloud.machines.remove(at).instance)
    }

    /// Every instance of every cluster, oldest first.
    pub fn instances(&self) -> Vec<Instance> {
        self.0.lock().machines().iter().map(|machine| machine.instance.clone()).collect()
    }

    /// Every call so far, in the order in which they began.
    pub fn calls(&self) -> Vec<Call> {
        self.0.lock().calls.clone()
    }

    #[expect(clippy::panic, reason = "a test asks for it with `panic_on`")]
    async fn answer<T>(
        &self,
        method: Method,
        instance: Option<InstanceRef>,
        request: Option<&CreateRequest>,
        effect: impl FnOnce(&mut Cloud) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (delay, failure) = {
            let mut cloud = self.0.lock();
            cloud.calls.push(Call { method, instance, request: request.cloned() });
            let failure = cloud.failures.get_mut(&method).and_then(VecDeque::pop_front);
            (cloud.delays.get(&method).copied(), failure)
        };
        if let Some(delay) = delay {
            tokio::time::sleep(delay).await;
        }
        match failure {
            None => effect(&mut self.0.lock()),
            Some(Failure::Before(error)) => Err(error),
            Some(Failure::Panic) => panic!("the fake cloud was told to panic in {method:?}"),
            Some(Failure::After(error)) => {
                effect(&mut self.0.lock()).ok();
                Err(error)
            }
        }
    }
}

#[async_trait]
impl CloudProvider for Fake {
    fn info(&self) -> ProviderInfo {
        self.0.lock().info.clone()
    }

    async fn instance_types(&self, _: &LaunchContext) -> Result<Catalogue, Error> {
        self.answer(Method::InstanceTypes, None, None, |cloud| Ok(cloud.offered())).await
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let create = |cloud: &mut Cloud| {
            let earlier = request.earlier_instance();
            if let Some(it) = cloud.machines().iter().find(|it| earlier.matches(&it.instance)) {
                return Ok(it.instance.clone());
            }
            let offered = cloud.offered();
            let is_on_sale = |id: &OfferingId| {
                !id.is_among(&cloud.sold_out)
                    && offered.choices().any(|it| it.offering.is_in_stock() && it.id() == *id)
            };
            let sold_out: Vec<_> =
                request.offerings().take_while(|id| !is_on_sale(id)).cloned().collect();
            let Some(offering) = request.offerings().nth(sold_out.len()).cloned() else {
                return Err(Error::InsufficientCapacity(format!("no {}", request.offering)));
            };
            cloud.made += 1;
            let id = format!("{}{}", cloud.info.provider_id_prefix, cloud.made);
            let chosen = CreateRequest { offering, ..request.clone() };
            let instance = Instance { state: InstanceState::Creating, ..chosen.instance("") };
            let (creating, made) = (Some((Instant::now(), id)), Some(Instant::now()));
            cloud.machines.push(Machine { instance, creating, deleted: None, made });
            let made = cloud.machines().last().map(|it| it.instance.clone()).unwrap_or_default();
            Ok(Instance { sold_out, ..made })
        };
        self.answer(Method::Create, Some(request.earlier_instance()), Some(request), create).await
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        let get = |cloud: &mut Cloud| Ok(cloud.find(wanted)?.instance.clone());
        self.answer(Method::Get, Some(wanted.clone()), None, get).await
    }

    async fn list(&self, _: &str) -> Result<Vec<Instance>, Error> {
        let list = |cloud: &mut Cloud| {
            let delay = cloud.info.visibility_delay;
            let visible = cloud.machines().iter().filter(|m| m.is_visible(delay));
            let mut all: Vec<_> = visible.map(|m| m.instance.clone()).collect();
            all.retain(|instance| !cloud.unlisted.contains(&instance.provider_id));
            Ok(all)
        };
        self.answer(Method::List, None, None, list).await
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        let delete = |cloud: &mut Cloud| {
            let machine = cloud.find(wanted)?;
            machine.instance.state = InstanceState::Terminating;
            machine.deleted.get_or_insert_with(Instant::now);
            Ok(())
        };
        self.answer(Method::Delete, Some(wanted.clone()), None, delete).await
    }

    async fn drift(
        &self,
        template: &LaunchContext,
        claim: &Claim,
    ) -> Result<Option<String>, Error> {
        let drift = |cloud: &mut Cloud| {
            Ok(claim.provider_id().and_then(|id| cloud.drifted.get(id)).cloned())
        };
        let instance = InstanceRef::of_claim(&template.cluster_id, claim);
        self.answer(Method::Drift, Some(instance), None, drift).await
    }

    async fn interruptions(&self, _: &str) -> Result<Vec<Interruption>, Error> {
        self.answer(Method::Interruptions, None, None, |cloud| Ok(cloud.interruptions.clone()))
            .await
    }

    async fn receive_interruptions(&self, _: &str) -> Result<Vec<InterruptionMessage>, Error> {
        self.answer(Method::ReceiveInterruptions, None, None, |cloud| Ok(cloud.queue.clone())).await
    }

    async fn acknowledge_interruption(&self, receipt: &str) -> Result<(), Error> {
        let delete = |cloud: &mut Cloud| {
            cloud.queue.retain(|it| it.receipt != receipt);
            Ok(())
        };
        self.answer(Method::AcknowledgeInterruption, None, None, delete).await
    }

    async fn run_on_leader(&self, leader: &dyn Leader) -> Result<(), Error> {
        let Some(work) = self.0.lock().leader_work else { return Ok(()) };
        self.answer(Method::RunOnLeader, None, None, |_| Ok(())).await?;
        work(leader).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_instance_can_be_unlisted_terminating_or_removed() {
        let (cloud, id) = (Fake::new(), "fake://old");
        let wanted = InstanceRef::new("c", Some(id), None);
        cloud.insert(Instance { provider_id: id.into(), ..Instance::default() });
        cloud.set_listed(id, false);
        assert_eq!(cloud.list("c").await.unwrap(), []);

        cloud.set_deletion_time(Duration::from_mins(1));
        cloud.fail_after_effect(Method::Delete, Error::other("reply lost"));
        cloud.delete(&wanted).await.unwrap_err();
        assert_eq!(cloud.get(&wanted).await.unwrap().state, InstanceState::Terminating);
        cloud.set_delay(Method::Get, Duration::from_mins(1));
        assert!(matches!(cloud.get(&wanted).await, Err(Error::NotFound)));
        assert_eq!(cloud.remove(id), None);
    }

    #[tokio::test(start_paused = true)]
    async fn an_instance_has_no_provider_id_during_the_creation_time() {
        let cloud = Fake::new();
        cloud.set_creation_time(Duration::from_mins(1));
        let request = crate::testing::request();
        let made = cloud.create(&request).await.unwrap();
        assert_eq!(made, Instance { state: InstanceState::Creating, ..request.instance("") });
        assert_eq!(cloud.get(&request.earlier_instance()).await.unwrap(), made);
        tokio::time::advance(Duration::from_mins(1)).await;
        assert_eq!(cloud.create(&request).await.unwrap(), request.instance("fake://1"));
    }
}
