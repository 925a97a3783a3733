//! Lists and watches that keep the cache current.
//!
//! kube-runtime's watcher hides when a watch is back and at which version a listing was taken.
//! The cache needs the first to say when it is stale and the second to order replies and
//! listings, so this loop drives the requests itself.

use std::{collections::HashMap, sync::Arc, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use kube::api::{ListParams, WatchParams};
use lifecycle_api::Pod;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Cached, Cluster, Kind, ResourceType,
    cause::Cause,
    pages::{Listed, Pages},
    reply::Event,
    table,
};

/// How long after its end a watch may still be open before the connection counts as dead.
const WATCH_MARGIN: Duration = Duration::from_secs(5);
/// How long a 404 must last to mean that a CRD is gone. An API server that starts may send some.
const LASTING_NOT_FOUND: Duration = Duration::from_secs(3);

/// How long the API server may take.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Timeouts {
    /// For one request.
    pub request: Duration,
    /// How long a watch lasts before it is renewed, up to 290 s. A connection that has gone
    /// silent is noticed five seconds after that.
    pub watch: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { request: Duration::from_secs(30), watch: Duration::from_mins(1) }
    }
}

/// A list or a watch that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {verb} {resource}: {cause}")]
pub struct WatchError {
    verb: &'static str,
    resource: String,
    cause: Cause,
}

impl WatchError {
    /// The HTTP status, if the API server answered with one.
    pub fn code(&self) -> Option<u16> {
        if let Cause::Refused(status) = &self.cause { Some(status.code) } else { None }
    }
}

/// When the last complete refresh of a kind began. A refresh holds the lock while it runs.
type LastRefresh = Arc<tokio::sync::Mutex<Option<Instant>>>;

/// Fills a [`Cluster`] from the API server. Clones share their work.
#[derive(Clone)]
pub struct Watches {
    client: kube::Client,
    cluster: Cluster,
    timeouts: Timeouts,
    class: Option<ResourceType>,
    refreshed: Arc<Mutex<HashMap<Kind, LastRefresh>>>,
}

impl Watches {
    /// Fills `cluster` through `client`. `class` says where [`Kind::NodeClass`] is served.
    pub fn new(
        client: kube::Client,
        cluster: Cluster,
        timeouts: Timeouts,
        class: Option<ResourceType>,
    ) -> Self {
        Self { client, cluster, timeouts, class, refreshed: Arc::default() }
    }

    /// Lists and watches `kind` for ever. It returns only if the API server refuses before the
    /// first watch was established, because retrying would not help.
    pub async fn follow(&self, kind: Kind) -> WatchError {
        self.follow_until(kind, |_, has_worked| !has_worked, false).await
    }

    /// Like [`follow`](Self::follow), for a kind that a CRD serves at `resource`. It returns a 404
    /// once that has lasted, whether or not a watch has worked before.
    pub async fn follow_crd(&self, kind: Kind, resource: &ResourceType) -> WatchError {
        let class = (kind == Kind::NodeClass).then(|| resource.clone());
        let watches = Self { class, ..self.clone() };
        watches.follow_until(kind, |lasted, _| lasted >= LASTING_NOT_FOUND, false).await
    }

    /// Like [`follow_crd`](Self::follow_crd), for a kind that the caller can do without. It also
    /// returns a 403 that comes before any watch has worked, and does not make the kind stale for it.
    pub async fn follow_optional(&self, kind: Kind) -> WatchError {
        self.follow_until(kind, |lasted, _| lasted >= LASTING_NOT_FOUND, true).await
    }

    /// `ends_on_404` is told how long the 404 has lasted, and whether a watch has ever worked.
    async fn follow_until(
        &self,
        kind: Kind,
        ends_on_404: fn(Duration, bool) -> bool,
        is_optional: bool,
    ) -> WatchError {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(3))
            .with_jitter()
            .without_max_times();
        let (mut backoff, mut has_worked, mut version) = (pauses.build(), false, None);
        let mut not_found_since = None;
        loop {
            let (started, earlier_404) = (Instant::now(), not_found_since.take());
            let Err(error) = self.resume(kind, &mut version, &mut has_worked).await else {
                continue;
            };
            if is_optional && !has_worked && error.code() == Some(403) {
                return error;
            }
            self.cluster.set_synced(kind, false);
            match error.code() {
                Some(401 | 403) if !has_worked && !is_optional => return error,
                Some(404) => {
                    let since = not_found_since.insert(earlier_404.unwrap_or_else(Instant::now));
                    if ends_on_404(since.elapsed(), has_worked) {
                        return error;
                    }
                    tracing::warn!("{error}");
                    version = None;
                }
                // The version is too old for the server, or newer than it has seen.
                Some(410 | 504) => version = None,
                _ => tracing::warn!("{error}"),
            }
            if started.elapsed() > WATCH_MARGIN {
                backoff = pauses.build();
            }
            sleep(backoff.next().unwrap_or_default()).await;
        }
    }

    /// Makes the cache reflect all that happened to `kind` before this call, whatever the state
    /// of its watch. Callers that wait at the same time share one listing.
    pub async fn refresh(&self, kind: Kind) -> Result<(), WatchError> {
        let asked = Instant::now();
        let last = self.refreshed.lock().entry(kind).or_default().clone();
        let mut last = last.lock().await;
        if last.is_none_or(|began| began <= asked) {
            let began = Instant::now();
            self.list(kind, false).await?;
            *last = Some(began);
        }
        Ok(())
    }

    /// The pods on `node`, read from the API server and not from the cache.
    pub async fn read_pods_on(&self, node: &str) -> Result<Vec<Arc<Pod>>, WatchError> {
        let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
        let mut pods = Vec::new();
        let take = |part: Listed<'_>| {
            if let Listed::Object(pod) = part {
                pods.extend(Pod::of(&pod).cloned());
            }
        };
        let listed = self.pages(Kind::Pod).read(params, take).await;
        listed.map_err(|cause| self.error("list", Kind::Pod, cause))?;
        Ok(pods)
    }

    fn resource_type(&self, kind: Kind) -> ResourceType {
        let class = self.class.clone().filter(|_| kind == Kind::NodeClass);
        class.unwrap_or_else(|| kind.resource_type())
    }

    fn error(&self, verb: &'static str, kind: Kind, cause: Cause) -> WatchError {
        WatchError { verb, resource: self.resource_type(kind).to_string(), cause }
    }

    /// Returns the version at which the listing was taken.
    async fn list(&self, kind: Kind, restarts_watch: bool) -> Result<String, WatchError> {
        let mut listing = self.cluster.begin_listing(kind);
        let add = |part: Listed<'_>| match part {
            Listed::Version(version) => listing.taken_at(version),
            Listed::Object(object) => listing.add(object),
        };
        // A stream is at least as new as the page before it, so it serves a refresh too.
        let listed = self.pages(kind).stream(add).await;
        let taken_at = listed.map_err(|cause| self.error("list", kind, cause))?;
        listing.finish(restarts_watch);
        Ok(taken_at)
    }

    fn pages(&self, kind: Kind) -> Pages<'_> {
        let requests = self.resource_type(kind).requests("");
        Pages { client: &self.client, kind, requests, limit: self.timeouts.request }
    }

    /// Runs one watch from `version`, or from a new listing if that version is of no use.
    async fn resume(
        &self,
        kind: Kind,
        version: &mut Option<String>,
        has_worked: &mut bool,
    ) -> Result<(), WatchError> {
        if let Some(held) = version.as_deref() {
            // The API server accepts a watch from a version that it has not reached, as after a
            // restore of etcd, and then sends nothing. Only a list tells which version it is at.
            let known = table::version(held).max(self.cluster.newest_version(kind));
            match self.pages(kind).current_version().await {
                Ok(current) if table::version(&current) >= known => {}
                Ok(_) => {
                    self.cluster.set_synced(kind, false);
                    *version = None;
                }
                Err(cause) => {
                    // etcd may be restored during an outage, and pass this version before the
                    // next check.
                    let error = self.error("list", kind, cause);
                    version.take_if(|_| error.code().is_none_or(|code| code >= 500));
                    return Err(error);
                }
            }
        }
        let version = match version {
            Some(version) => version,
            None => version.insert(self.list(kind, true).await?),
        };
        self.watch(kind, version, has_worked).await
    }

    /// Runs one watch to its end, keeping `version` at the point to resume from.
    async fn watch(
        &self,
        kind: Kind,
        version: &mut String,
        has_worked: &mut bool,
    ) -> Result<(), WatchError> {
        let seconds = self.timeouts.watch.as_secs().clamp(1, 290);
        let events = async {
            let params = WatchParams::default().timeout(seconds as u32);
            let mut reply = self.pages(kind).watch(&params, version).await?;
            *has_worked = true;
            self.cluster.set_synced(kind, true);
            let opened = Instant::now();
            while let Some(event) = reply.event(kind).await? {
                *version = self.apply_event(event);
            }
            if opened.elapsed() < Duration::from_millis(500) {
                return Err(Cause::other("the watch was closed at once"));
            }
            Ok(())
        };
        let outcome = timeout(Duration::from_secs(seconds) + WATCH_MARGIN, events).await;
        outcome.unwrap_or(Err(Cause::TimedOut)).map_err(|cause| self.error("watch", kind, cause))
    }

    /// Returns the event's version.
    fn apply_event(&self, event: Event) -> String {
        match event {
            Event::Bookmark(meta) => meta.resource_version,
            Event::Deleted(object) => {
                self.cluster.watched_deletion(&object);
                object.meta().resource_version.clone()
            }
            Event::Changed(object) => {
                let version = object.meta().resource_version.clone();
                self.cluster.watched(object);
                version
            }
        }
    }
}
