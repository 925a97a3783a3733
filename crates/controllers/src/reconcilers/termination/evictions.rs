//! Evicts pods for all drains, with back-off per pod and a cap on retries overall.

use std::{fmt, num::NonZeroU32, sync::Arc, time::Duration};

use governor::Quota;
use lifecycle_api::{Node, Pod, Protection};
use lifecycle_core::text::one_line;
use parking_lot::Mutex;

use crate::{
    Error, clock,
    hash::{HashMap, HashSet},
    rules::availability::Evicting,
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
    /// Whether the evicted pod was still stopping at the last look.
    was_stopping: bool,
    /// The Ready pod that it relies on.
    cover: Option<Arc<Pod>>,
    /// The pod's workload, unless a PodDisruptionBudget looks after that.
    workload: Option<String>,
}

pub(super) struct Evictions<'a> {
    context: &'a Context,
    trigger: Trigger<PodId>,
    requests: Mutex<HashMap<PodId, Request>>,
    /// The UIDs of the requests' pods, by their `workload`.
    by_workload: Mutex<HashMap<String, HashSet<String>>>,
    backoff: Backoff<PodId>,
    retries: RateLimit,
}

impl<'a> Evictions<'a> {
    pub(super) fn new(context: &'a Context, trigger: Trigger<PodId>) -> Self {
        Self {
            context,
            trigger,
            requests: Mutex::default(),
            by_workload: Mutex::default(),
            backoff: Backoff::new(Duration::from_millis(100), Duration::from_secs(10)),
            retries: RateLimit::new(Quota::per_second(RETRIES_PER_SECOND)),
        }
    }

    /// Queues the eviction of `pod`, which is retried until it succeeds or is no longer needed.
    pub(super) fn request(&self, pod: &Pod, cover: Option<Arc<Pod>>, cause: &str) {
        let has_budget = self.context.cluster.view().budgets_of(pod).next().is_some();
        let (id, mut requests) = (PodId::of(pod), self.requests.lock());
        let request = requests.entry(id.clone()).or_insert_with(|| {
            let workload = pod.workload().filter(|_| !has_budget).map(|it| it.to_string());
            if let Some(workload) = workload.clone() {
                self.by_workload.lock().entry(workload).or_default().insert(id.uid.clone());
            }
            self.trigger.now(id);
            Request {
                cause: cause.into(),
                refusal: None,
                is_done: false,
                was_stopping: false,
                cover: None,
                workload,
            }
        });
        request.cover = cover;
    }

    /// Stops retrying an eviction that has been refused.
    pub(super) fn withdraw(&self, pod: &Pod) {
        let id = PodId::of(pod);
        if self.requests.lock().get(&id).is_some_and(|it| it.refusal.is_some()) {
            self.forget(&id);
        }
    }

    fn forget(&self, id: &PodId) {
        self.backoff.forget(id);
        let Some(workload) = self.requests.lock().remove(id).and_then(|it| it.workload) else {
            return;
        };
        let mut all = self.by_workload.lock();
        if all.get_mut(&workload).is_some_and(|uids| uids.remove(&id.uid) && uids.is_empty()) {
            all.remove(&workload);
        }
    }

    /// The requests for any pod of the workloads on `nodes`.
    pub(super) fn under_way(&self, nodes: &[Arc<Node>]) -> Evicting {
        let (view, mut found) = (self.context.cluster.view(), Evicting::default());
        let all = self.by_workload.lock();
        let pods =
            nodes.iter().filter(|_| !all.is_empty()).flat_map(|it| view.pods_on(&it.meta.name));
        for workload in pods.filter_map(|it| it.workload()).map(|it| it.to_string()) {
            if let Some(uids) = all.get(&workload).filter(|_| found.workloads.insert(workload)) {
                found.uids.extend(uids.iter().cloned());
            }
        }
        found
    }

    /// The API server's last refusal to evict each pod on `nodes`, by UID.
    pub(super) fn refusals(&self, nodes: &[Arc<Node>]) -> HashMap<String, String> {
        let (view, requests) = (self.context.cluster.view(), self.requests.lock());
        let pods =
            nodes.iter().flat_map(|node| view.pods_on(&node.meta.name)).map(|it| PodId::of(it));
        pods.filter_map(|id| Some((id.uid.clone(), requests.get(&id)?.refusal.clone()?))).collect()
    }

    /// Whether an evicted pod is stopping or has only just gone. Some controllers make the next pod
    /// only then, and until they do, the last one would look like an only replica.
    fn may_lack_successor(&self, id: &PodId) -> bool {
        let pod = self.context.cluster.view().get::<Pod>(&id.namespace, &id.name).cloned();
        let is_stopping = pod.is_some_and(|it| it.meta.uid == id.uid && it.meta.is_deleting());
        let mut requests = self.requests.lock();
        let request = requests.get_mut(id).filter(|it| it.is_done && it.workload.is_some());
        request
            .is_some_and(|it| std::mem::replace(&mut it.was_stopping, is_stopping) || is_stopping)
    }

    pub(super) async fn reconcile(&self, id: PodId) -> Result<Requeue, Error> {
        if self.may_lack_successor(&id) {
            return Ok(Requeue::After(CACHE_LAG));
        }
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
        // A request outlives its eviction until the cache shows that, because other drains count on it.
        let request = self.requests.lock().get(&id).map(|it| (it.cause.clone(), it.cover.clone()));
        let (Some(pod), Some((cause, cover))) = (pod, request) else {
            self.forget(&id);
            return Ok(Requeue::Never);
        };
        if self.backoff.contains(&id) && !self.retries.admits() {
            return Ok(Requeue::After(Duration::from_millis(fastrand::u64(250..1500))));
        }

        if let Some(cover) = cover
            && !self.context.api.is_ready(&cover).await?
        {
            self.forget(&id);
            return Ok(Requeue::Never);
        }
        let outcome = self.context.api.evict(&pod).await;
        metrics::eviction_requested(outcome.as_ref().map_or_else(Error::code, |()| Some(200)));
        let mut requests = self.requests.lock();
        let Some(request) = requests.get_mut(&id) else { return Ok(Requeue::Never) };
        match outcome {
            Ok(()) if request.is_done => Ok(Requeue::After(CACHE_LAG)),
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
