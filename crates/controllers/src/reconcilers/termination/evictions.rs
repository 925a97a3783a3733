//! Evicts pods for all drains, with back-off per pod and a cap on retries overall.

use std::{fmt, num::NonZeroU32, sync::Arc, time::Duration};

use governor::Quota;
use lifecycle_api::{Node, Pod, Protection};
use lifecycle_core::text::one_line;
use parking_lot::Mutex;

use crate::{
    Error, clock,
    hash::HashMap,
    runtime::{Backoff, Context, Event, RateLimit, Requeue, Trigger, metrics},
};

/// First tries are not capped, so a blocked drain cannot starve another.
const RETRIES_PER_SECOND: NonZeroU32 = NonZeroU32::new(40).unwrap();
/// How long the cache gets to show an eviction before it could be asked for again.
const CACHE_LAG: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct PodId {
    namespace: String,
    name: String,
    uid: String,
}

impl PodId {
    fn of(pod: &Pod) -> Self {
        Self {
            namespace: pod.meta.namespace.clone(),
            name: pod.meta.name.clone(),
            uid: pod.meta.uid.clone(),
        }
    }
}

impl fmt::Display for PodId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

struct Request {
    /// Why the node goes, for the metric and the event.
    cause: String,
    /// What the API server said the last time that it refused.
    refusal: Option<String>,
    is_done: bool,
}

pub(super) struct Evictions<'a> {
    context: &'a Context,
    trigger: Trigger<PodId>,
    requests: Mutex<HashMap<PodId, Request>>,
    backoff: Backoff<PodId>,
    retries: RateLimit,
}

impl<'a> Evictions<'a> {
    pub(super) fn new(context: &'a Context, trigger: Trigger<PodId>) -> Self {
        Self {
            context,
            trigger,
            requests: Mutex::default(),
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(10)),
            retries: RateLimit::new(Quota::per_second(RETRIES_PER_SECOND)),
        }
    }

    /// Queues the eviction of `pod`, which is retried until it succeeds or is no longer needed.
    pub(super) fn request(&self, pod: &Pod, cause: &str) {
        let id = PodId::of(pod);
        self.requests.lock().entry(id.clone()).or_insert_with(|| {
            self.trigger.now(id);
            Request { cause: cause.into(), refusal: None, is_done: false }
        });
    }

    /// The API server's last refusal to evict each pod on `nodes`, by UID.
    pub(super) fn refusals(&self, nodes: &[Arc<Node>]) -> HashMap<String, String> {
        let (view, requests) = (self.context.cluster.view(), self.requests.lock());
        let pods =
            nodes.iter().flat_map(|node| view.pods_on(&node.meta.name)).map(|it| PodId::of(it));
        pods.filter_map(|id| Some((id.uid.clone(), requests.get(&id)?.refusal.clone()?))).collect()
    }

    pub(super) async fn reconcile(&self, id: PodId) -> Result<Requeue, Error> {
        let pod = {
            let view = self.context.cluster.view();
            let is_wanted = |pod: &Pod| {
                pod.meta.uid == id.uid
                    && !pod.meta.is_deleting()
                    && !matches!(pod.protection(clock::now()), Protection::Active(_))
                    && view.node(&pod.node_name).is_some_and(|node| node.meta.is_deleting())
            };
            view.get::<Pod>(&id.namespace, &id.name).filter(|pod| is_wanted(pod)).cloned()
        };
        let cause = self
            .requests
            .lock()
            .get(&id)
            .filter(|request| !request.is_done)
            .map(|r| r.cause.clone());
        let (Some(pod), Some(cause)) = (pod, cause) else {
            self.requests.lock().remove(&id);
            self.backoff.forget(&id);
            return Ok(Requeue::Never);
        };
        if self.backoff.contains(&id) && !self.retries.admits() {
            return Ok(Requeue::After(Duration::from_millis(fastrand::u64(250..1500))));
        }

        let outcome = self.context.api.evict(&pod).await;
        metrics::eviction_requested(outcome.as_ref().map_or_else(Error::code, |()| Some(200)));
        let mut requests = self.requests.lock();
        let Some(request) = requests.get_mut(&id) else { return Ok(Requeue::Never) };
        match outcome {
            Ok(()) => {
                (request.is_done, request.refusal) = (true, None);
                metrics::pod_drained(&cause);
                self.context.events.publish(Event::normal(
                    &pod,
                    "Evicted",
                    format!("Evicted pod: {cause}"),
                ));
                Ok(Requeue::After(CACHE_LAG))
            }
            // A conflict may come from the budget's own update, so retry until the cache shows the pod leaving.
            Err(error) => {
                request.refusal = (!error.is_outdated()).then(|| one_line(&error.to_string(), 300));
                Ok(Requeue::After(self.backoff.back_off(&id)))
            }
        }
    }
}
