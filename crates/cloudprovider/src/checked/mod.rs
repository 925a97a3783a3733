//! The one wrapper that validates a provider's replies and turns its panics into errors.

mod groups;
mod hook;
mod panics;
pub(crate) mod reply;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashSet, VecDeque},
    hash::BuildHasher,
    sync::Arc,
};

use async_trait::async_trait;
use lifecycle_api::Claim;
use lifecycle_core::{Labels, text::one_line};
use parking_lot::Mutex;

pub(crate) use self::panics::catch_panic;
use self::panics::catch_panic_now;
pub use self::{hook::CheckedHook, reply::catalogue};
use crate::{
    Catalogue, CloudProvider, CreateRequest, Error, Instance, InstanceRef, Interruption,
    InterruptionMessage, LaunchContext, Leader, NodeGroups, ProviderInfo, RegistrationHook,
    validate,
};

const INVALID_REPLIES: &str = "joiner_provider_invalid_replies_total";
const PROVIDER: &str = "the provider";
/// Beyond this many logged problems all are forgotten, to bound memory.
const MAX_LOGGED: usize = 100_000;
const MAX_VALID_CATALOGUES: usize = 8;

/// A provider whose replies the API server accepts, and that does not panic.
pub struct Checked {
    provider: Arc<dyn CloudProvider>,
    info: ProviderInfo,
    hooks: Vec<Arc<dyn RegistrationHook>>,
    /// The hashes of the problems that have been logged.
    logged: Mutex<HashSet<u64>>,
    /// Each launch asks for the catalogue, so those that were valid are not checked again.
    valid_catalogues: Mutex<VecDeque<Catalogue>>,
}

impl Checked {
    /// Fails if `provider` panics when asked for its fixed properties.
    pub fn new(provider: Arc<dyn CloudProvider>) -> Result<Self, Error> {
        let (info, hooks) =
            catch_panic_now(PROVIDER, || (provider.info(), provider.registration_hooks()))?;
        Ok(Self {
            provider,
            info,
            hooks,
            logged: Mutex::default(),
            valid_catalogues: Mutex::default(),
        })
    }

    /// [`CloudProvider::launch_annotations`], which has no way to report a panic.
    pub fn try_launch_annotations(&self, context: &LaunchContext) -> Result<Labels, Error> {
        let mut annotations =
            catch_panic_now(PROVIDER, || self.provider.launch_annotations(context))?;
        let mut dropped = Vec::new();
        reply::keep_valid_annotations(&mut annotations, &mut dropped);
        self.report("LaunchAnnotations", dropped.iter().map(|it| format!("{it}; it is left out")));
        Ok(annotations)
    }

    /// Whether `problem` has not been logged yet.
    fn is_new(&self, problem: &str) -> bool {
        let mut logged = self.logged.lock();
        if logged.len() == MAX_LOGGED {
            logged.clear();
        }
        let hash = logged.hasher().hash_one(problem);
        logged.insert(hash)
    }

    /// Counts one reply as invalid if it has `problems`, and logs each problem once.
    fn report(&self, method: &'static str, problems: impl IntoIterator<Item = String>) {
        let mut is_invalid = false;
        for problem in problems {
            is_invalid = true;
            if self.is_new(&problem) {
                let problem = one_line(&problem, 1000);
                tracing::warn!(method, "the provider's reply is not valid: {problem}");
            }
        }
        // Adding zero creates the series, without which Prometheus would miss its first increase.
        metrics::counter!(INVALID_REPLIES, "method" => method).increment(is_invalid.into());
    }

    /// Reports a reply of which nothing can be used.
    fn refuse(&self, method: &'static str, problem: String) -> Error {
        let message = format!("the provider's reply is not valid: {}", one_line(&problem, 600));
        self.report(method, [problem]);
        Error::other(message)
    }

    fn instances(&self, method: &'static str, all: Vec<Instance>) -> Vec<Instance> {
        let mut all: Vec<_> = all.into_iter().map(|it| reply::instance(&self.info, it)).collect();
        self.report(method, all.iter_mut().flat_map(reply::take_problems));
        all
    }

    fn instance(&self, method: &'static str, instance: Instance) -> Instance {
        self.instances(method, vec![instance]).pop().unwrap_or_default()
    }

    fn keep_own_notices(&self, method: &'static str, notices: &mut Vec<Interruption>) {
        let foreign = notices.extract_if(.., |it| !self.info.owns(&it.provider_id));
        let problem = |it: Interruption| {
            format!("the provider ID {:?} has another prefix; it is left out", it.provider_id)
        };
        self.report(method, foreign.map(problem));
    }

    fn without_invalid_types(&self, catalogue: Catalogue) -> Catalogue {
        // Each remembered catalogue keeps its types allocated, so their address identifies them.
        let is_same = |valid: &Catalogue| std::ptr::eq(valid.types(), catalogue.types());
        if self.valid_catalogues.lock().iter().any(is_same) {
            return catalogue;
        }
        if validate::instance_types(catalogue.types()).is_err() {
            return reply::catalogue(&catalogue);
        }
        let mut valid = self.valid_catalogues.lock();
        valid.truncate(MAX_VALID_CATALOGUES - 1);
        valid.push_front(catalogue.clone());
        catalogue
    }
}

// Each call is made inside an `async` block, because a provider that implements the trait without
// `async_trait` can panic before it returns its future.
#[async_trait]
impl CloudProvider for Checked {
    fn info(&self) -> ProviderInfo {
        self.info.clone()
    }

    async fn instance_types(&self, context: &LaunchContext) -> Result<Catalogue, Error> {
        let call = async { self.provider.instance_types(context).await };
        let catalogue = self.without_invalid_types(catch_panic(PROVIDER, call).await?);
        let rejected = catalogue.rejected().iter();
        let mut problems =
            rejected.map(|(name, problem)| format!("instance type {name:?}: {problem}"));
        // An empty catalogue would replace the last good one, and would hide the cause.
        if catalogue.types().is_empty()
            && let Some(problem) = problems.next()
        {
            return Err(self.refuse("GetInstanceTypes", problem));
        }
        self.report("GetInstanceTypes", problems.map(|it| format!("{it}; it is left out")));
        if let Some(cause) = catalogue.missing_prices().filter(|it| self.is_new(it)) {
            let cause = one_line(cause, 600);
            tracing::warn!("the provider has no prices, so its offerings go by size: {cause}");
        }
        Ok(catalogue)
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let mut made = catch_panic(PROVIDER, async { self.provider.create(request).await }).await;
        if let Ok(Instance { sold_out, .. }) | Err(Error::SoldOut(sold_out, _)) = &mut made {
            reply::keep_storable_offerings(sold_out);
        }
        let made = made?;
        let made = reply::instance(&self.info, made);
        match reply::created_for(request, &made) {
            Ok(()) => Ok(self.instance("Create", made)),
            Err(problem) => Err(self.refuse("Create", problem)),
        }
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.info.check(wanted)?;
        let found = catch_panic(PROVIDER, async { self.provider.get(wanted).await }).await?;
        validate::is_asked_for(&self.info, wanted, &found).map_err(|it| self.refuse("Get", it))?;
        Ok(self.instance("Get", validate::owned(wanted, found)?))
    }

    async fn list(&self, cluster_id: &str) -> Result<Vec<Instance>, Error> {
        let all = catch_panic(PROVIDER, async { self.provider.list(cluster_id).await }).await?;
        Ok(self.instances("List", all))
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        self.info.check(wanted)?;
        catch_panic(PROVIDER, async { self.provider.delete(wanted).await }).await
    }

    fn launch_annotations(&self, context: &LaunchContext) -> Labels {
        self.try_launch_annotations(context).unwrap_or_default()
    }

    async fn drift(&self, context: &LaunchContext, claim: &Claim) -> Result<Option<String>, Error> {
        let call = async { self.provider.drift(context, claim).await };
        Ok(catch_panic(PROVIDER, call).await?.and_then(reply::drift_reason))
    }

    async fn interruptions(&self, cluster_id: &str) -> Result<Vec<Interruption>, Error> {
        let call = async { self.provider.interruptions(cluster_id).await };
        let mut all = catch_panic(PROVIDER, call).await?;
        self.keep_own_notices("Interruptions", &mut all);
        Ok(all)
    }

    async fn receive_interruptions(
        &self,
        cluster_id: &str,
    ) -> Result<Vec<InterruptionMessage>, Error> {
        let call = async { self.provider.receive_interruptions(cluster_id).await };
        let mut all = catch_panic(PROVIDER, call).await?;
        for message in &mut all {
            self.keep_own_notices("ReceiveInterruptions", &mut message.notices);
        }
        Ok(all)
    }

    async fn acknowledge_interruption(&self, receipt: &str) -> Result<(), Error> {
        catch_panic(PROVIDER, async { self.provider.acknowledge_interruption(receipt).await }).await
    }

    async fn run_on_leader(&self, leader: &dyn Leader) -> Result<(), Error> {
        catch_panic(PROVIDER, async { self.provider.run_on_leader(leader).await }).await
    }

    fn registration_hooks(&self) -> Vec<Arc<dyn RegistrationHook>> {
        self.hooks.clone()
    }

    fn node_groups(&self) -> Option<&dyn NodeGroups> {
        // After a panic it is unknown whether there are groups, so each call on them must fail.
        let has_none = matches!(self.inner_groups(), Ok(None));
        (!has_none).then_some(self as &dyn NodeGroups)
    }
}
