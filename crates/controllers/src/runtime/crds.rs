//! Watches the kinds that CRDs define, which may be removed and installed while Joiner runs.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use cluster_state::{Cluster, Kind, ResourceType, WatchError};
use futures::{StreamExt, stream::FuturesUnordered};
use lifecycle_api::{ApiVersion, ClassKind};
use tokio::time::sleep;

use super::{Context, Discovery};
use crate::Error;

/// CRDs that are discovered together, with those of them that are served.
pub(crate) struct Crds {
    group: Group,
    served: Served,
}

enum Group {
    Version(ApiVersion),
    Class(ClassKind),
}

type Served = Vec<(Kind, ResourceType)>;

impl Crds {
    pub(crate) fn of_version(version: ApiVersion, installed: &[Kind]) -> Self {
        let kinds = [Kind::Claim(version), Kind::Pool(version)].into_iter();
        // A pool is of no use without claims. Claims without pools must still be able to terminate.
        let served = kinds.take_while(|kind| installed.contains(kind));
        let served = served.map(|kind| (kind, kind.resource_type())).collect();
        Self { group: Group::Version(version), served }
    }

    pub(crate) fn of_class(class: ClassKind, resource: Option<ResourceType>) -> Self {
        let served = resource.map(|resource| (Kind::NodeClass, resource));
        Self { group: Group::Class(class), served: served.into_iter().collect() }
    }

    pub(crate) fn kinds(&self) -> Vec<Kind> {
        match self.group {
            Group::Version(version) => vec![Kind::Claim(version), Kind::Pool(version)],
            Group::Class(_) => vec![Kind::NodeClass],
        }
    }

    fn missing(&self) -> Vec<Kind> {
        let mut kinds = self.kinds();
        kinds.retain(|kind| self.served.iter().all(|(served, _)| served != kind));
        kinds
    }

    /// Empties the cache of the missing kinds, and lets the controllers go on without them.
    pub(crate) fn drop_missing(&self, cluster: &Cluster) {
        let missing = self.missing();
        missing.iter().for_each(|kind| cluster.set_served(*kind, false));
        // Without any kind of claim no controller can work, and the process must not look ready.
        let has_claims = |version| cluster.view().is_served(Kind::Claim(version));
        let can_go_on = ApiVersion::ALL.iter().copied().any(has_claims);
        missing.iter().for_each(|kind| cluster.set_synced(*kind, can_go_on));
    }

    /// Keeps the served kinds in the cache. It returns only if the API server refuses at start-up.
    pub(crate) async fn follow(mut self, context: Context, discovery: Discovery) -> Error {
        let (cluster, mut is_start_up) = (&context.cluster, true);
        loop {
            // Made stale first, so that no controller takes the empty cache of a new kind for current.
            self.mark_stale(&context);
            self.served.iter().for_each(|(kind, _)| cluster.set_served(*kind, true));
            self.drop_missing(cluster);
            let ended = tokio::select! {
                biased;
                error = self.watch(&context) => Err(error),
                served = self.await_change(cluster, &discovery) => Ok(served),
            };
            self.mark_stale(&context);
            let served = match ended {
                Ok(served) => served,
                Err(error) if error.code() == Some(404) => {
                    self.discover(&discovery).await.unwrap_or_else(|| self.served.clone())
                }
                Err(error) if is_start_up => return error.into(),
                // A CRD that this process may not read must not stop the work on the others.
                Err(error) => {
                    tracing::warn!("{}", Error::from(error));
                    Served::new()
                }
            };
            self.replace(served);
            is_start_up = false;
        }
    }

    /// Marks the kinds that are served and watched as stale, until their next watch begins.
    fn mark_stale(&self, context: &Context) {
        for (kind, _) in &self.served {
            context.cluster.set_synced(*kind, !context.kinds.contains(kind));
        }
    }

    fn replace(&mut self, served: Served) {
        for (_, resource) in self.served.iter().filter(|old| !served.contains(old)) {
            let version = &resource.api_version;
            tracing::warn!("going on without {resource} of {version}; their machines are kept");
        }
        for (_, resource) in served.iter().filter(|new| !self.served.contains(new)) {
            tracing::info!("found {resource} of {}", resource.api_version);
        }
        self.served = served;
    }

    async fn watch(&self, context: &Context) -> WatchError {
        let mut watches = FuturesUnordered::new();
        for (kind, resource) in self.served.iter().filter(|(kind, _)| context.kinds.contains(kind))
        {
            watches.push(context.watches.follow_crd(*kind, resource));
        }
        match watches.next().await {
            Some(error) => error,
            None => std::future::pending().await,
        }
    }

    /// Polls discovery while a CRD is missing, until it serves one of the missing kinds.
    async fn await_change(&self, cluster: &Cluster, discovery: &Discovery) -> Served {
        let pauses = ExponentialBuilder::new().with_max_delay(Duration::from_secs(30));
        let mut pauses = pauses.without_max_times().build();
        while !self.missing().is_empty() {
            sleep(pauses.next().unwrap_or_default()).await;
            match self.discover(discovery).await {
                Some(served) if served.len() > self.served.len() => return served,
                // Another version may have come or gone meanwhile.
                _ => self.drop_missing(cluster),
            }
        }
        std::future::pending().await
    }

    async fn discover(&self, discovery: &Discovery) -> Option<Served> {
        let found = match &self.group {
            Group::Version(version) => {
                discovery.kinds(*version).await.map(|kinds| Self::of_version(*version, &kinds))
            }
            Group::Class(class) => {
                discovery.class(class).await.map(|found| Self::of_class(class.clone(), found))
            }
        };
        found.map(|found| found.served).inspect_err(|error| tracing::warn!("{error}")).ok()
    }
}
