//! Calls the provider for the suite, with timeouts and panics caught, and records what to clean up.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, ClaimSpec, NodeClass};
use lifecycle_core::{Meta, Requirements, Resources, text::one_line};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use crate::{
    Catalogue, CloudProvider, CreateRequest, Error, Instance, InstanceRef, LaunchContext,
    ProviderInfo, checked::catch_panic,
};

/// How many of the cheapest offerings are tried.
const OFFERINGS: usize = 5;

pub(super) struct Caller {
    provider: Arc<dyn CloudProvider>,
    patience: Duration,
    /// Its sender is dropped when the run should stop.
    wanted: watch::Receiver<()>,
    pub(super) info: ProviderInfo,
    pub(super) template: LaunchContext,
    /// Every instance that may have been created.
    made: Mutex<Vec<InstanceRef>>,
}

/// Pauses between the attempts of a polling loop.
pub(super) struct Wait {
    began: Instant,
    patience: Duration,
    wanted: Option<watch::Receiver<()>>,
}

impl Wait {
    /// Pauses, and says whether to try again.
    pub(super) async fn again(&self) -> bool {
        let waited = self.began.elapsed();
        let is_stopped = self.wanted.as_ref().is_some_and(|wanted| wanted.has_changed().is_err());
        if is_stopped || waited >= self.patience {
            return false;
        }
        let pause = (waited / 4).clamp(Duration::from_millis(50), Duration::from_secs(5));
        tokio::time::sleep(pause).await;
        true
    }
}

/// A new ID in the form of a UUID.
pub(super) fn new_uid() -> String {
    let hex = |digits| std::iter::repeat_with(|| fastrand::digit(16)).take(digits).collect();
    let parts: [String; 5] = [8, 4, 4, 4, 12].map(hex);
    parts.join("-")
}

impl Caller {
    pub(super) fn new(
        provider: Arc<dyn CloudProvider>,
        class: Option<Arc<NodeClass>>,
        patience: Duration,
        wanted: watch::Receiver<()>,
    ) -> Self {
        let template = LaunchContext::new(&new_uid(), None, class);
        Self { info: provider.info(), provider, patience, wanted, template, made: Mutex::default() }
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.wanted.has_changed().is_err()
    }

    pub(super) fn wait(&self) -> Wait {
        let wanted = Some(self.wanted.clone());
        Wait { began: Instant::now(), patience: self.patience, wanted }
    }

    pub(super) fn name(&self, provider_id: Option<&str>, claim_uid: Option<&str>) -> InstanceRef {
        InstanceRef::new(&self.template.cluster_id, provider_id, claim_uid)
    }

    /// Repeats a call that is throttled, as the controllers do.
    async fn guarded<T, F>(&self, call: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        // Wait a little longer than the call timeout, so that the provider's own timeout error is
        // reported.
        let limit = self.info.call_timeout.saturating_add(Duration::from_secs(1));
        let late = || Error::other(format!("no answer within {:?}", self.info.call_timeout));
        let wait = Wait { wanted: None, ..self.wait() };
        loop {
            let attempt = catch_panic("the provider", async { call().await });
            let retry_after =
                match tokio::time::timeout(limit, attempt).await.map_err(|_| late())? {
                    Err(Error::Throttled { retry_after }) => retry_after,
                    outcome => return outcome,
                };
            if !wait.again().await {
                return Err(Error::Throttled { retry_after });
            }
            tokio::time::sleep(retry_after.unwrap_or_default().min(wait.patience)).await;
        }
    }

    pub(super) async fn instance_types(&self) -> Result<Catalogue, Error> {
        self.guarded(|| self.provider.instance_types(&self.template)).await
    }

    pub(super) async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.guarded(|| self.provider.get(wanted)).await
    }

    pub(super) async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        self.guarded(|| self.provider.delete(wanted)).await
    }

    /// The listed instances of this claim.
    pub(super) async fn listed(&self, claim_uid: &str) -> Result<Vec<Instance>, Error> {
        let mut all = self.guarded(|| self.provider.list(&self.template.cluster_id)).await?;
        all.retain(|instance| instance.claim_uid.as_deref() == Some(claim_uid));
        Ok(all)
    }

    /// Calls create until the instance has a provider ID.
    pub(super) async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let (mut request, wait) = (request.clone(), self.wait());
        self.note(request.earlier_instance());
        loop {
            let made = self.guarded(|| self.provider.create(&request)).await;
            if matches!(made, Ok(_) | Err(Error::Other(_))) {
                self.await_visible(&request.earlier_instance()).await;
            }
            let made = made?;
            if !made.provider_id.is_empty() {
                self.note(self.name(Some(&made.provider_id), Some(&request.claim.meta.uid)));
                return Ok(made);
            }
            if !wait.again().await {
                return Err(Error::other("the instance never got a provider ID"));
            }
            request.previous_attempt = Some(Timestamp::now());
        }
    }

    /// The clean-up would take an instance that the cloud does not show yet for gone.
    async fn await_visible(&self, wanted: &InstanceRef) {
        let patience = self.info.visibility_delay;
        let wait = Wait { patience, wanted: None, ..self.wait() };
        while !patience.is_zero() && self.get(wanted).await.is_err() && wait.again().await {}
    }

    /// Makes an instance for a new claim, with `calls` calls at once.
    pub(super) async fn launch(
        &self,
        calls: usize,
    ) -> Result<(CreateRequest, Vec<Instance>), Error> {
        let catalogue = self.instance_types().await?;
        let mut choices = catalogue.suitable(&Requirements::default(), &Resources::new());
        choices.retain(|it| it.offering.is_in_stock());
        choices.truncate(OFFERINGS);
        let mut shortage = Error::InsufficientCapacity("no offering is available".into());
        for (at, &choice) in choices.iter().enumerate() {
            let uid = new_uid();
            let mut meta = Meta::named(format!("conformance-{}", &uid[..8]));
            (meta.uid, meta.created) = (uid, Some(Timestamp::now()));
            let claim = Claim::new(ApiVersion::V1, meta, ClaimSpec::default());
            let later = choices[at..].iter().copied();
            let request = CreateRequest::new(self.template.clone(), claim, choice)
                .with_alternatives(choice.alternatives(later, self.info.max_types_per_create));
            let made = futures::future::join_all((0..calls).map(|_| self.create(&request))).await;
            match made.into_iter().collect() {
                Ok(made) => return Ok((request, made)),
                Err(error) if error.is_shortage() => shortage = error,
                Err(error) => return Err(error),
            }
        }
        Err(shortage)
    }

    fn note(&self, made: InstanceRef) {
        let mut all = self.made.lock();
        if !all.contains(&made) {
            all.push(made);
        }
    }

    /// Deletes until the answer is not found.
    pub(super) async fn delete_until_gone(
        &self,
        wanted: &InstanceRef,
        wait: Wait,
    ) -> Result<(), String> {
        let mut failures = 0;
        loop {
            let last = match self.delete(wanted).await {
                Err(Error::NotFound) => return Ok(()),
                Err(error) => {
                    failures += 1;
                    format!("delete failed: {error}")
                }
                Ok(()) => format!("delete still finds it after {:?}", wait.patience),
            };
            if failures == 5 || !wait.again().await {
                return Err(last);
            }
        }
    }

    /// Deletes all that was made, and describes what may be left.
    pub(super) async fn clean_up(&self) -> Vec<String> {
        let made = self.made.lock().clone();
        let clean = |wanted: InstanceRef| async move {
            let problem =
                self.delete_until_gone(&wanted, Wait { wanted: None, ..self.wait() }).await.err();
            let uid = wanted.claim_uid.unwrap_or_default();
            let is_listed = self.listed(&uid).await.is_ok_and(|listed| !listed.is_empty());
            let is_there = || async { self.get(&self.name(None, Some(&uid))).await.is_ok() };
            let problem = match problem {
                None if wanted.provider_id.is_none() && is_listed && is_there().await => {
                    "delete says that it is gone, but it is not".into()
                }
                problem => problem?,
            };
            let id = wanted.provider_id.unwrap_or_else(|| "any instance".into());
            Some(one_line(&format!("{id} with claim UID {uid}: {problem}"), 900))
        };
        // Delete by provider ID first. The claim's UID then finds what a failed create made.
        let (by_id, by_uid): (Vec<_>, Vec<_>) =
            made.into_iter().partition(|wanted| wanted.provider_id.is_some());
        let mut left = futures::future::join_all(by_id.into_iter().map(clean)).await;
        left.extend(futures::future::join_all(by_uid.into_iter().map(clean)).await);
        left.into_iter().flatten().collect()
    }
}
