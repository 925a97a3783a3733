//! A provider wrapper that can block any call, and that does not hide a repeated create.

use cloudprovider::{
    Catalogue, CloudProvider, CreateRequest, Error, Instance, InstanceRef, LaunchContext,
    ProviderInfo, async_trait,
    fake::{Fake, Method},
};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Whether a call is blocked before or after it takes effect.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Before,
    After,
}

/// One process's access to a [`Fake`]. Unless the fake says that it is idempotent, every create
/// makes another machine.
pub(crate) struct Interceptor {
    cloud: Fake,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: Vec<(Method, Instant)>,
    trap: Option<(Method, usize, Side)>,
    has_hung: bool,
    deletes_to_ignore: usize,
    pool_without_catalogue: Option<String>,
}

impl Interceptor {
    pub(crate) fn new(cloud: &Fake) -> Self {
        Self { cloud: cloud.clone(), state: Mutex::default() }
    }

    /// Makes the call of `method` that follows `earlier` others hang for ever.
    pub(crate) fn hang(&self, method: Method, earlier: usize, side: Side) {
        self.state.lock().trap = Some((method, earlier, side));
    }

    pub(crate) fn has_hung(&self) -> bool {
        self.state.lock().has_hung
    }

    /// Makes so many deletes succeed without doing anything.
    pub(crate) fn ignore_deletes(&self, count: usize) {
        self.state.lock().deletes_to_ignore = count;
    }

    /// Makes every request for this pool's instance types fail.
    pub(crate) fn fail_catalogue_of(&self, pool: &str) {
        self.state.lock().pool_without_catalogue = Some(pool.into());
    }

    /// Every call so far, with when it began.
    pub(crate) fn calls(&self) -> Vec<(Method, Instant)> {
        self.state.lock().calls.clone()
    }

    pub(crate) fn count(&self, method: Method) -> usize {
        self.state.lock().calls.iter().filter(|call| call.0 == method).count()
    }

    async fn pass<T>(&self, method: Method, call: impl Future<Output = T>) -> T {
        let earlier = self.count(method);
        self.state.lock().calls.push((method, Instant::now()));
        self.hang_if_at((method, earlier, Side::Before)).await;
        let outcome = call.await;
        self.hang_if_at((method, earlier, Side::After)).await;
        outcome
    }

    async fn hang_if_at(&self, point: (Method, usize, Side)) {
        if self.state.lock().trap == Some(point) {
            self.state.lock().has_hung = true;
            std::future::pending::<()>().await;
        }
    }

    fn ignores_delete(&self) -> bool {
        let left = &mut self.state.lock().deletes_to_ignore;
        left.checked_sub(1).map(|fewer| *left = fewer).is_some()
    }
}

#[async_trait]
impl CloudProvider for Interceptor {
    fn info(&self) -> ProviderInfo {
        self.cloud.info()
    }

    async fn instance_types(&self, template: &LaunchContext) -> Result<Catalogue, Error> {
        let pool = template.pool.as_ref().map(|pool| pool.meta.name.clone());
        if pool.is_some() && pool == self.state.lock().pool_without_catalogue {
            return Err(Error::other("service unavailable"));
        }
        self.pass(Method::InstanceTypes, self.cloud.instance_types(template)).await
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let create = async {
            let earlier = request.earlier_instance();
            // A create for an instance that has no provider ID yet resumes it.
            let is_made = |it: &Instance| earlier.matches(it) && !it.provider_id.is_empty();
            let is_repeat = self.cloud.instances().iter().any(is_made);
            let mut made = self.cloud.create(request).await?;
            if is_repeat && !self.info().idempotent {
                made.provider_id += &format!("-again-{}", self.count(Method::Create));
                self.cloud.insert(made.clone());
            }
            Ok(made)
        };
        self.pass(Method::Create, create).await
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.pass(Method::Get, self.cloud.get(wanted)).await
    }

    async fn drift(
        &self,
        template: &LaunchContext,
        claim: &lifecycle_api::Claim,
    ) -> Result<Option<String>, Error> {
        self.pass(Method::Drift, self.cloud.drift(template, claim)).await
    }

    async fn interruptions(&self, id: &str) -> Result<Vec<cloudprovider::Interruption>, Error> {
        self.pass(Method::Interruptions, self.cloud.interruptions(id)).await
    }

    async fn receive_interruptions(
        &self,
        id: &str,
    ) -> Result<Vec<cloudprovider::InterruptionMessage>, Error> {
        self.pass(Method::ReceiveInterruptions, self.cloud.receive_interruptions(id)).await
    }

    async fn acknowledge_interruption(&self, receipt: &str) -> Result<(), Error> {
        let call = self.cloud.acknowledge_interruption(receipt);
        self.pass(Method::AcknowledgeInterruption, call).await
    }

    async fn run_on_leader(&self, leader: &dyn cloudprovider::Leader) -> Result<(), Error> {
        self.cloud.run_on_leader(leader).await
    }

    async fn list(&self, cluster_id: &str) -> Result<Vec<Instance>, Error> {
        self.pass(Method::List, self.cloud.list(cluster_id)).await
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        let delete =
            async { if self.ignores_delete() { Ok(()) } else { self.cloud.delete(wanted).await } };
        self.pass(Method::Delete, delete).await
    }
}
