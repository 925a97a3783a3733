//! Garbage collection: deletes claims whose instance or Node is gone, and instances without a claim.

mod claims;
mod invalid;
mod missing_crds;
mod nodes;
mod sweep;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc, time::Duration};

use cloudprovider::{ClusterCheck, Instance, InstanceRef};
use cluster_state::Kind;
use futures::{FutureExt, StreamExt, stream};
use lifecycle_api::{ApiVersion, Claim};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::{
    claims::{Action, Observed},
    missing_crds::FormerClaims,
};
use crate::{
    Controller, Error,
    hash::HashSet,
    runtime::{
        self, Backoff, Cloud, Context, Deletion, Event, Snapshot, definition::*, metrics, run_all,
    },
};

pub(crate) static DEF: ControllerDef = ControllerDef {
    id: Controller::Gc,
    watches: &[CLAIMS, Kind::Node],
    keys: None,
    rbac: &[("claims", &["delete"]), ("nodes", &["get", "delete"]), ("pods", &["list"])],
    calls: &[Call::Delete],
    flags: &[
        Flag(
            "gc-interval",
            Field::Time(|s| &mut s.gc_interval, MIN_INTERVAL),
            "How often the cloud's instances are compared with the claims",
        ),
        GC_GRACE,
    ],
    gauges: |_, _, _| (),
    run: Run::TaskWithCloud(|context, cloud| {
        let throttled = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));
        Collector { context, cloud, former_claims: Arc::default(), throttled }.run().boxed()
    }),
};

/// How many checks or deletes run at once.
const CONCURRENCY: usize = 20;

#[derive(Default)]
struct Orphans {
    /// The provider ID and the claim UID of each instance that had no claim on the last pass.
    last: HashSet<(String, Option<String>)>,
    breaker: sweep::Breaker,
}

struct Collector<'a> {
    context: &'a Context,
    cloud: Cloud,
    /// Take this lock after the cache's, never before: the cache's listeners run with that one held.
    former_claims: Arc<Mutex<FormerClaims>>,
    /// Holds back all provider calls after one was throttled.
    throttled: Backoff<()>,
}

impl Collector<'_> {
    async fn run(self) -> Infallible {
        let (context, settings) = (self.context, &self.context.settings);
        let former_claims = self.former_claims.clone();
        let _subscription =
            context.cluster.subscribe(move |_, change| former_claims.lock().observe(change));
        let compare_with_cloud = async {
            let mut orphans = Orphans::default();
            let mut warned = invalid::Warned::default();
            loop {
                context.synced().await;
                let pass = self.compare_with_cloud(&mut orphans, &mut warned);
                self.report(metrics::timed("gc", pass).await);
                if self.throttled.wait(&()).is_none() {
                    self.throttled.forget(&());
                }
                sleep(settings.gc_interval.max(self.throttled.wait(&()).unwrap_or_default())).await;
            }
        };
        let look_for_missing_nodes = async {
            let mut missing = claims::MissingNodes::default();
            let pause = settings.gc_interval.min(settings.gc_grace).max(Duration::from_millis(100));
            loop {
                context.synced().await;
                let claims = context.snapshot(|at| missing.overdue(at, Instant::now()));
                let seen = Observed { claims, ..Observed::default() };
                self.report(self.collect(seen, claims::without_node).await);
                sleep(pause).await;
            }
        };
        run_all!(compare_with_cloud, look_for_missing_nodes)
    }

    async fn compare_with_cloud(
        &self,
        orphans: &mut Orphans,
        warned: &mut invalid::Warned,
    ) -> Result<(), Error> {
        // The claims are read first, so that each one's instance is older than the listing.
        let claims = self.context.snapshot(claims::past_grace);
        let instances = &self.cloud.list().await?;
        let events = self.context.snapshot(|at| warned.new_events(at, instances));
        events.into_iter().for_each(|event| self.context.events.publish(event));
        self.context.snapshot(|at| self.former_claims.lock().prune(at.view, instances));
        let seen = Observed { claims, instances, ..Observed::default() };
        let cloud = &self.cloud.info;
        self.report(self.collect(seen, |at, seen| claims::without_instance(at, cloud, seen)).await);
        self.report(self.remove_nodes(instances).await);
        self.sweep(instances, orphans).await
    }

    /// Deletes the Nodes that are left behind, if a fresh read and a get call agree.
    async fn remove_nodes(&self, instances: &[Instance]) -> Result<(), Error> {
        let Self { context, cloud, .. } = self;
        let find = |at: Snapshot<'_>| {
            let mut found = nodes::left_behind(at, instances);
            found.retain(|node| at.scope.owns_node(node));
            found
        };
        if context.snapshot(find).is_empty() {
            return Ok(());
        }
        context.watches.refresh(Kind::Node).await?;
        let remove = async |node: Arc<lifecycle_api::Node>| {
            let wanted = InstanceRef::new(&cloud.info.cluster_id, Some(&node.provider_id), None);
            if cloud.get(&wanted).await?.is_none() {
                context.api.delete_node(&node).await?;
                tracing::info!(
                    node = node.meta.name,
                    "deleted a Node without a claim or an instance"
                );
            }
            Ok(())
        };
        self.call_in_batches(context.snapshot(find).into_iter().map(remove).collect()).await;
        Ok(())
    }

    async fn collect(
        &self,
        mut seen: Observed<'_>,
        decide: impl Fn(Snapshot<'_>, &Observed<'_>) -> Option<Action>,
    ) -> Result<(), Error> {
        let Self { context, cloud, .. } = self;
        while let Some(action) = context.snapshot(|at| decide(at, &seen)) {
            match action {
                Action::GetInstances(claims) => {
                    let get = async |claim: Arc<Claim>| {
                        let found = cloud.get(&cloud.info.instance_of(&claim)).await?;
                        Ok((claim.meta.uid.clone(), found))
                    };
                    let answers = self.call_in_batches(claims.into_iter().map(get).collect()).await;
                    seen.lookups = Some(answers.into_iter().collect());
                }
                Action::ReadNodes(claims) => {
                    context.refresh_nodes_of_all(&claims).await?;
                    // The other claims' Nodes were not read, so this pass must not delete them.
                    (seen.claims, seen.has_read_nodes) = (claims, true);
                }
                Action::DeleteClaims(claims, why) => {
                    self.in_batches(claims.iter().map(|it| self.delete_claim(it, why)).collect())
                        .await;
                    break;
                }
            }
        }
        Ok(())
    }

    async fn delete_claim(&self, claim: &Claim, why: &str) -> Result<(), Error> {
        self.context.api.delete_claim(claim).await?;
        let provider_id = claim.provider_id();
        tracing::info!(claim = claim.meta.name, provider_id, "collected a claim because {why}");
        metrics::claim_removed(claim, "garbage_collected");
        Ok(())
    }

    /// Deletes the instances that fresh listings of the claims lack on two passes in a row.
    async fn sweep(&self, instances: &[Instance], known: &mut Orphans) -> Result<(), Error> {
        let (context, cluster_id) = (self.context, &self.cloud.info.cluster_id);
        let earlier = std::mem::take(&mut known.last);
        let orphans = sweep::orphans(&context.cluster.view(), cluster_id, instances);
        if orphans.is_empty() {
            known.breaker = sweep::Breaker::default();
            return Ok(());
        }
        // A version that this process does not serve may still have claims.
        let (fresh, watches) = context.api.scratch_cache();
        let mut missing = Vec::new();
        for &version in ApiVersion::ALL {
            let is_served = context.cluster.view().is_served(Kind::Claim(version));
            match watches.refresh(Kind::Claim(version)).await {
                Err(error) if error.code() == Some(404) && !is_served => missing.push(version),
                outcome => outcome?,
            }
        }
        let mut orphans = sweep::orphans(&fresh.view(), cluster_id, orphans);
        let identity = |it: &Instance| (it.provider_id.clone(), it.claim_uid.clone());
        known.last = orphans.iter().map(|it| identity(it)).collect();
        // One failed pass must not start the breaker's count again.
        if earlier.is_empty() {
            return Ok(());
        }
        orphans.retain(|it| earlier.contains(&identity(it)));
        if !orphans.is_empty() {
            context.watches.refresh(Kind::Node).await?;
            orphans.retain(|it| !self.may_lack_its_crd(it, &missing));
        }
        let fleet = instances.iter().filter(|it| it.cluster_id.as_ref() == Some(cluster_id));
        if let Some(why) = known.breaker.stops(orphans.len(), fleet.count()) {
            tracing::warn!("{why}");
            let view = context.cluster.view();
            let nodes = orphans.iter().flat_map(|it| view.nodes_with_id(&it.provider_id));
            let events: Vec<_> = nodes.map(|it| Event::warning(it, "SweepStopped", &why)).collect();
            drop(view);
            events.into_iter().for_each(|event| context.events.publish(event));
            return Ok(());
        }
        self.call_in_batches(orphans.into_iter().map(|it| self.remove_orphan(it)).collect()).await;
        Ok(())
    }

    fn may_lack_its_crd(&self, orphan: &Instance, missing: &[ApiVersion]) -> bool {
        let view = self.context.cluster.view();
        let version = self.former_claims.lock().possible_version(&view, orphan, missing);
        if let Some(kind) = version.map(ApiVersion::claim_kind) {
            tracing::warn!(
                provider_id = orphan.provider_id,
                "kept an instance without a claim, because it may have had a {kind} and that CRD is missing"
            );
        }
        version.is_some()
    }

    async fn remove_orphan(&self, orphan: &Instance) -> Result<(), Error> {
        let (Self { context, cloud, .. }, id) = (self, &orphan.provider_id);
        let mut wanted =
            InstanceRef::new(&cloud.info.cluster_id, Some(id), orphan.claim_uid.as_deref());
        // The listing has just shown its cluster ID.
        wanted.cluster_check = ClusterCheck::Reply;
        let nodes = context.cluster.view().nodes_with_id(id).cloned().collect();
        let mut seen = sweep::Observed { nodes, ..sweep::Observed::default() };
        loop {
            match context.decide(|_| sweep::decide(orphan, &seen)).action {
                None => return Ok(()),
                Some(sweep::Action::ReadPods) => {
                    let pods = seen.pods.insert(Vec::new());
                    for node in &seen.nodes {
                        pods.extend(context.watches.read_pods_on(&node.meta.name).await?);
                    }
                }
                Some(sweep::Action::GetInstance) => {
                    let found = cloud.get(&wanted).await?;
                    seen.still_exists = Some(found.is_some_and(|it| it.problem.is_none()));
                }
                Some(sweep::Action::Delete) => break,
            }
        }
        // The Nodes go first, because a later pass finds them only through the instance.
        for node in &seen.nodes {
            context.api.delete_node(node).await?;
        }
        // With kwok the Node is the instance, so it may be gone already.
        if cloud.delete(&wanted.because(cloudprovider::DeleteReason::Orphaned)).await?
            == Deletion::UnderWay
            || !seen.nodes.is_empty()
        {
            tracing::info!(provider_id = id, "deleted an instance without a claim");
            metrics::instance_swept();
        }
        Ok(())
    }

    /// A failure is only reported, because the next pass starts from scratch.
    fn report(&self, outcome: Result<(), Error>) {
        let Err(error) = outcome else { return };
        if error.is_throttled() && self.throttled.wait(&()).is_none() {
            self.throttled.hold_or_back_off(&(), error.retry_after());
        }
        runtime::report("gc", &"cluster", &error);
    }

    /// Runs `jobs` a few at a time, and returns the results of those that did not fail.
    async fn in_batches<T>(&self, jobs: Vec<impl Future<Output = Result<T, Error>>>) -> Vec<T> {
        let (mut outcomes, mut results) =
            (stream::iter(jobs).buffer_unordered(CONCURRENCY), vec![]);
        while let Some(outcome) = outcomes.next().await {
            self.report(outcome.map(|result| results.push(result)));
        }
        results
    }

    /// Runs jobs that call the provider. Once it is throttled, the rest wait for a later pass.
    async fn call_in_batches<T>(
        &self,
        jobs: Vec<impl Future<Output = Result<T, Error>>>,
    ) -> Vec<T> {
        let jobs = jobs.into_iter().map(|job| async {
            if self.throttled.wait(&()).is_some() { Ok(None) } else { job.await.map(Some) }
        });
        self.in_batches(jobs.collect()).await.into_iter().flatten().collect()
    }
}
