//! Wraps the controllers' API requests with checks of leadership and of a dry run, a limit on
//! concurrency and a timeout.

use std::{sync::Arc, time::Duration};

use cluster_state::{Cluster, Kind, ResourceType, Timeouts, Watches};
use kube::{
    api::{DeleteParams, GetParams, Patch, PatchParams, PostParams},
    core::{Status, request::Error as BuildError},
};
use lifecycle_core::Meta;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::{Leadership, no_retry::without_retries};
use crate::Error;

const MAX_IN_FLIGHT: usize = 48;
const FIELD_MANAGER: &str = "joiner";

/// Gives a call of kube's client a timeout, and names `action` in its error.
pub(crate) async fn within<T>(
    limit: Duration,
    action: impl FnOnce() -> String,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    match tokio::time::timeout(limit, call).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(cause)) => Err(Error::request(action(), cause)),
        Err(_) => Err(Error::TimedOut { action: action() }),
    }
}

/// An object, or one of its subresources, that a request is about.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    resource: &'a ResourceType,
    meta: &'a Meta,
    subresource: Option<&'a str>,
    /// The object's kind, if the request is locked to the version in `meta`.
    locked: Option<Kind>,
}

impl<'a> Target<'a> {
    pub(crate) fn new(resource: &'a ResourceType, meta: &'a Meta) -> Self {
        Self { resource, meta, subresource: None, locked: None }
    }

    pub(crate) fn sub(self, subresource: &'a str) -> Self {
        Self { subresource: Some(subresource), ..self }
    }

    pub(super) fn locked(self, kind: Option<Kind>) -> Self {
        Self { locked: kind, ..self }
    }

    fn requests(&self) -> kube::core::Request {
        self.resource.requests(&self.meta.namespace)
    }
}

#[derive(Clone)]
pub(crate) struct Api {
    client: kube::Client,
    pub(super) cluster: Cluster,
    leadership: Leadership,
    timeouts: Timeouts,
    in_flight: Arc<Semaphore>,
    is_dry_run: bool,
}

impl Api {
    pub(crate) fn new(
        client: kube::Client,
        cluster: Cluster,
        leadership: Leadership,
        timeouts: Timeouts,
    ) -> Self {
        let (client, in_flight) =
            (without_retries(client), Arc::new(Semaphore::new(MAX_IN_FLIGHT)));
        Self { client, cluster, leadership, timeouts, in_flight, is_dry_run: false }
    }

    /// The same API with its own limit on concurrency, so that it never waits behind other callers.
    pub(crate) fn with_own_limit(&self) -> Self {
        Self { in_flight: Arc::new(Semaphore::new(MAX_IN_FLIGHT)), ..self.clone() }
    }

    /// The same API, which refuses every write with [`Error::DryRun`].
    pub(crate) fn dry_run(&self) -> Self {
        Self { is_dry_run: true, ..self.clone() }
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.leadership.is_held()
    }

    /// An empty cache with its watches, for reads that must not mix with the shared one.
    pub(crate) fn scratch_cache(&self) -> (Cluster, Watches) {
        let cluster = Cluster::new([]);
        (cluster.clone(), Watches::new(self.client.clone(), cluster, self.timeouts, None))
    }

    async fn send(
        &self,
        verb: &str,
        target: Target<'_>,
        request: Result<http::Request<Vec<u8>>, BuildError>,
    ) -> Result<String, Error> {
        let _permit = self.in_flight.acquire().await;
        if !self.is_leading() {
            return Err(Error::NotLeader);
        }
        if self.is_dry_run && verb != "get" {
            return Err(Error::DryRun);
        }
        let action = || {
            let subresource = target.subresource.map(|name| format!("/{name}")).unwrap_or_default();
            format!("{verb} {}{subresource} {}", target.resource, target.meta.name)
        };
        // The object may have changed during the wait for a permit. The server would refuse too.
        if target.locked.is_some_and(|kind| self.cluster.view().has_newer(kind, target.meta)) {
            let conflict = Status::failure("the object has been modified", "Conflict");
            return Err(Error::request(
                action(),
                kube::Error::Api(conflict.with_code(409).boxed()),
            ));
        }
        let call =
            async { self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await };
        within(self.timeouts.request, action, call).await
    }

    pub(crate) async fn get(&self, target: Target<'_>) -> Result<String, Error> {
        self.send("get", target, target.requests().get(&target.meta.name, &GetParams::default()))
            .await
    }

    pub(crate) async fn create(&self, target: Target<'_>, body: &Value) -> Result<String, Error> {
        let params =
            PostParams { field_manager: Some(FIELD_MANAGER.into()), ..PostParams::default() };
        let (requests, body) = (target.requests(), body.to_string().into_bytes());
        let request = match target.subresource {
            Some(subresource) => {
                requests.create_subresource(subresource, &target.meta.name, &params, body)
            }
            None => requests.create(&params, body),
        };
        self.send("create", target, request).await
    }

    pub(crate) async fn patch(
        &self,
        target: Target<'_>,
        patch: &Patch<Value>,
    ) -> Result<String, Error> {
        let params = PatchParams {
            force: matches!(patch, Patch::Apply(_)),
            ..PatchParams::apply(FIELD_MANAGER)
        };
        let (requests, name) = (target.requests(), &target.meta.name);
        let request = match target.subresource {
            Some(subresource) => requests.patch_subresource(subresource, name, &params, patch),
            None => requests.patch(name, &params, patch),
        };
        self.send("patch", target, request).await
    }

    pub(crate) async fn delete(
        &self,
        target: Target<'_>,
        params: &DeleteParams,
    ) -> Result<String, Error> {
        self.send("delete", target, target.requests().delete(&target.meta.name, params)).await
    }
}
