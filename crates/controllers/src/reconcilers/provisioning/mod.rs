//! Creates claims for pending pods, for the pods of disrupted nodes, and for static pools. It works
//! in rounds. Only one round runs at a time, so the pools' limits are never exceeded.

mod batch;
mod billing;
mod buffers;
mod conditions;
mod gauges;
mod history;
mod moves;
mod outcomes;
mod overlays;
mod placement;
mod pools;
mod round;
pub(crate) mod static_pools;
#[cfg(test)]
mod tests;
mod writes;

use std::{convert::Infallible, sync::Arc, time::Duration};

use cluster_state::{Cached, Change, Kind, Object, View};
use futures::{FutureExt, future::try_join_all};
use lifecycle_api::{ApiVersion, Claim, PoolState, Stage, keys};
use tokio::time::Instant;

use self::{
    batch::Batcher,
    buffers::Templates,
    history::History,
    placement::Placement,
    pools::Pools,
    round::{Action, Observed, Pods},
    writes::{RETRY, Writer},
};
use crate::{
    Controller, Error, clock,
    hash::HashSet,
    runtime::{Cloud, Context, Requeue, definition::*, metrics, report, run_all},
};

pub(crate) static DEF: ControllerDef = ControllerDef {
    id: Controller::Provisioning,
    watches: &[
        CLAIMS,
        POOLS,
        Kind::Node,
        Kind::Pod,
        Kind::DisruptionBudget,
        Kind::DaemonSet,
        Kind::Namespace,
        Kind::VolumeClaim,
        Kind::Volume,
        Kind::StorageClass,
        Kind::CsiNode,
        Kind::NodeOverlay,
        Kind::CapacityBuffer,
        Kind::PoolState,
    ],
    keys: None,
    rbac: &[
        ("claims", &["get", "create", "patch", "delete"]),
        RECORDS,
        ("pools/finalizers", &["update"]),
        ("pools/status", &["patch"]),
        ("nodeoverlays/status.karpenter.sh", &["patch"]),
        ("capacitybuffers/status.autoscaling.x-k8s.io", &["patch"]),
        // What a CapacityBuffer refers to.
        ("podtemplates", &["get"]),
        ("deployments.apps", &["get"]),
        ("statefulsets.apps", &["get"]),
        ("replicasets.apps", &["get"]),
    ],
    calls: &[Call::InstanceTypes],
    flags: &[
        Flag(
            "batch-idle-duration",
            Field::Time(|s| &mut s.batch_idle, Duration::ZERO),
            "How long without a new pending pod ends a batch",
        ),
        Flag(
            "batch-max-duration",
            Field::Time(|s| &mut s.batch_max, Duration::ZERO),
            "How long a batch lasts at most",
        ),
        Flag(
            "scheduling-timeout",
            Field::Time(|s| &mut s.scheduling_timeout, MIN_INTERVAL),
            "How long a pod may stay pending although a node seems to have room for it",
        ),
        Flag("max-nodes", Field::CountOrOff(|s| &mut s.max_nodes), "The most nodes over all pools"),
        METRICS_PER_NODE,
        Flag(
            "metrics-per-pod",
            Field::Switch(|s| &mut s.metrics_per_pod),
            "Export series for each pod",
        ),
    ],
    gauges: gauges::write,
    run: Run::TaskWithCloud(|context, cloud| run(context, cloud).boxed()),
};

async fn run(context: &Context, cloud: Cloud) -> Infallible {
    let (batcher, history) = (Arc::new(Batcher::default()), Arc::new(History::default()));
    let pools = Pools::new(context, cloud, &history, &batcher);
    let _subscription = context.cluster.subscribe({
        let (batcher, history, versions) = (batcher.clone(), history.clone(), context.versions());
        move |view, change| {
            if let (Some(Object::Pod(old)), Some(Object::Pod(new))) =
                (&change.before, &change.after)
            {
                gauges::pod_changed(old, new, &versions);
            }
            history.observe(change);
            request_round(&batcher, view, change);
        }
    });
    let writer = Writer::new(context, &history, &batcher);
    let templates = &Templates::default();
    let rounds = async {
        let (history, pools, writer) = (&*history, &pools, &writer);
        let mut rounds =
            Rounds { context, history, pools, writer, templates, seen: Observed::default() };
        let mut pause = Some(Duration::ZERO);
        loop {
            batcher.next(pause, &context.settings).await;
            pools.await_catalogues().await;
            context.synced().await;
            pause = match metrics::timed("provisioning", rounds.run()).await {
                Ok(Requeue::Never) => None,
                Ok(Requeue::After(pause)) => Some(pause),
                Err(error) => {
                    report("provisioning", &"cluster", &error);
                    Some(RETRY)
                }
            };
        }
    };
    run_all!(rounds, pools.run(), templates.run(context, &batcher), writer.confirm_claims())
}

struct Rounds<'a> {
    context: &'a Context,
    history: &'a History,
    pools: &'a Pools<'a>,
    writer: &'a Writer<'a>,
    templates: &'a Templates,
    seen: Observed,
}

impl Rounds<'_> {
    async fn run(&mut self) -> Result<Requeue, Error> {
        let Self { context, history, pools, writer, seen, .. } = self;
        seen.next_round();
        let listed = |key: &_| pools.listed(key).map(|(catalogue, _)| catalogue);
        for (stored, wanted) in context.snapshot(|at| overlays::conditions(at, listed)) {
            let written = context.api.update_overlay_status(&stored, &wanted).await;
            writer.check(&stored.meta.name, written);
        }
        let (mut requeue, mut unplaced) = (Requeue::Never, 0);
        loop {
            seen.name_seed = fastrand::u64(..);
            let decision = context.decide(|at| {
                // Both are read under the cache's lock, so no claim ends unseen between them.
                if seen.solution.is_none() {
                    seen.ended = history.take_ended();
                    seen.forget_closed(at.view);
                }
                round::decide(at, &pools.supply(at, seen), seen)
            });
            requeue.merge(decision.requeue);
            match decision.action {
                Some(Action::Record(records)) => {
                    seen.note_recorded(&records);
                    writer.record(records).await;
                }
                Some(Action::ListPools) => {
                    context.refresh_pools(ApiVersion::V1).await?;
                    (seen.has_listed_pools, seen.has_all_claims) = (true, false);
                }
                Some(Action::ListClaims) => {
                    list_claims(context).await?;
                    seen.has_all_claims = true;
                }
                Some(Action::Resize(writes)) => {
                    // A claim that is deleted as surplus has not failed.
                    seen.closed.extend(writes.delete.iter().map(|claim| claim.meta.uid.clone()));
                    writer.send(writes).await;
                    seen.has_resized = true;
                }
                Some(Action::AnswerMoves(writes)) => {
                    writer.send(writes).await;
                    seen.has_answered_moves = true;
                }
                Some(Action::Solve(pods, simulation)) => {
                    let began = Instant::now();
                    seen.solution = Some((pods, simulation.run().await?));
                    metrics::solved(began.elapsed());
                }
                Some(Action::Place(pods, placement)) => {
                    count_nominations(seen, &placement);
                    unplaced += seen.remember(&placement, clock::now());
                    writer.send(placement.writes).await;
                    if pods == Pods::Others && !context.snapshot(moves::is_asked) {
                        break;
                    }
                }
                None => break,
            }
        }
        requeue.merge(self.keep_room().await?);
        // The first pending pod would otherwise have to wait for this.
        if !self.seen.has_all_claims {
            self.seen.has_all_claims = list_claims(self.context).await.is_ok();
        }
        let Self { context, writer, seen, .. } = self;
        let (view, now) = (context.cluster.view(), clock::now());
        let held: usize = seen.backoffs.values().map(|it| it.held_pods(now)).sum();
        metrics::pods_unplaced(unplaced + held);
        let pending: HashSet<_> = view.unbound_pods().map(|pod| &pod.meta.uid).collect();
        seen.fits_since.retain(|uid, _| pending.contains(uid));
        if requeue == Requeue::Never {
            seen.hints.clear();
        }
        requeue.merge(writer.take_requeue());
        Ok(requeue)
    }
}

async fn list_claims(context: &Context) -> Result<(), Error> {
    let kinds = context.versions().into_iter().map(Kind::Claim);
    Ok(try_join_all(kinds.map(|kind| context.watches.refresh(kind))).await.map(drop)?)
}

fn count_nominations(seen: &Observed, placement: &Placement) {
    for (pod, leaves) in seen.solution.iter().flat_map(|(_, solution)| &solution.pods) {
        let uid = &pod.meta.uid;
        if leaves.is_none() && placement.hints.contains_key(uid) && !seen.hints.contains_key(uid) {
            metrics::pod_nominated(pod);
        }
    }
}

/// A process that has stopped leading must not go on reporting its last count.
impl Drop for Rounds<'_> {
    fn drop(&mut self) {
        metrics::pods_unplaced(0);
    }
}

/// Asks for a round if `change` may call for one.
fn request_round(batcher: &Batcher, view: &View, change: &Change) {
    let state = |claim: &Claim| {
        let has_failed = claim.meta.annotations.contains(keys::FAILURE);
        let progress =
            (claim.has_reached(Stage::Initialized), has_failed, claim.meta.is_deleting());
        (progress, claim.disruption().map(|it| (it.since, it.retries)))
    };
    let is_static = |claim: &Claim| {
        claim.pool_key().and_then(|key| view.pool(&key)).is_some_and(|pool| pool.replicas.is_some())
    };
    if overlays::matters(change) || buffers::matters(view, change) {
        batcher.open();
    }
    match (&change.before, &change.after) {
        (Some(Object::Pod(old)), _) if old.is_provisionable() => {}
        (_, Some(Object::Pod(new))) if new.is_provisionable() => batcher.extend(),
        (Some(Object::Claim(old)), Some(Object::Claim(new))) if state(old) == state(new) => {}
        (Some(Object::Claim(_)), _) => batcher.open(),
        // A user may have ended a back-off or a pause.
        (Some(Object::PoolState(old)), after) => {
            let waits = |it: &PoolState| {
                (it.spec.paused, it.spec.records.iter().any(|it| it.contains(keys::LAUNCH_BACKOFF)))
            };
            let (was, is) = (
                waits(old),
                after.as_ref().and_then(PoolState::of).map(|it| waits(it)).unwrap_or_default(),
            );
            if was.0 && !is.0 || was.1 && !is.1 {
                batcher.open()
            }
        }
        (None, Some(Object::Claim(new))) if is_static(new) => batcher.open(),
        _ => {}
    }
}
