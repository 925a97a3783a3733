//! Evicts pods for all drains, with back-off per pod and a cap on retries overall.

use std::{collections::HashMap, fmt, num::NonZeroU32, time::Duration};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use jiff::Timestamp;
use lifecycle_api::{Pod, Protection};
use lifecycle_core::text::one_line;
use parking_lot::Mutex;

use crate::{
    Error,
    runtime::{Context, Event, Next, Pacer, Trigger, metrics},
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
    pacer: Pacer<PodId>,
    retries: DefaultDirectRateLimiter,
}

impl<'a> Evictions<'a> {
    pub(super) fn new(context: &'a Context, trigger: Trigger<PodId>) -> Self {
        Self {
            context,
            trigger,
            requests: Mutex::default(),
            pacer: Pacer::new(Duration::from_millis(100), Duration::from_secs(10)),
            retries: RateLimiter::direct(Quota::per_second(RETRIES_PER_SECOND)),
        }
    }

    /// Has `pod` evicted, however many tries it takes. Returns the last refusal, if there was one.
    pub(super) fn request(&self, pod: &Pod, cause: &str) -> Option<String> {
        let id = PodId::of(pod);
        let mut requests = self.requests.lock();
        let request = requests.entry(id.clone()).or_insert_with(|| {
            self.trigger.now(id);
            Request { cause: cause.into(), refusal: None, is_done: false }
        });
        request.refusal.clone()
    }

    pub(super) async fn reconcile(&self, id: PodId) -> Result<Next, Error> {
        let pod = {
            let view = self.context.cluster.view();
            let is_wanted = |pod: &Pod| {
                pod.meta.uid == id.uid
                    && !pod.meta.is_deleting()
                    && !matches!(pod.protection(Timestamp::now()), Protection::Active(_))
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
            self.pacer.forget(&id);
            return Ok(Next::Idle);
        };
        if self.pacer.knows(&id) && self.retries.check().is_err() {
            return Ok(Next::After(Duration::from_millis(fastrand::u64(250..1500))));
        }

        let outcome = self.context.api.evict(&pod).await;
        metrics::eviction_requested(outcome.as_ref().map_or_else(Error::code, |()| Some(200)));
        let mut requests = self.requests.lock();
        let Some(request) = requests.get_mut(&id) else { return Ok(Next::Idle) };
        match outcome {
            Ok(()) => {
                (request.is_done, request.refusal) = (true, None);
                metrics::pod_drained(&cause);
                self.context.events.publish(Event::normal(
                    &pod,
                    "Evicted",
                    &format!("Evicted pod: {cause}"),
                ));
                Ok(Next::After(CACHE_LAG))
            }
            // A conflict may come from the budget's own update, so only the cache ends the tries.
            Err(error) => {
                request.refusal = (!error.is_outdated()).then(|| one_line(&error.to_string(), 300));
                Ok(Next::After(self.pacer.back_off(&id)))
            }
        }
    }
}
