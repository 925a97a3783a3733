//! Creates claims for pending pods, for the pods of disrupted nodes, and for static pools. It works
//! in rounds. Only one round runs at a time, so the pools' limits are never exceeded.

mod batch;
mod buffers;
mod gauges;
mod hints;
mod history;
mod moves;
mod new_claim;
mod outcomes;
mod placement;
mod pools;
mod round;
mod state;
pub(crate) mod static_pools;
mod steering;
#[cfg(test)]
mod tests;
mod writes;

use std::{convert::Infallible, sync::Arc, time::Duration};

use cluster_state::{Cached, Change, Kind, Object, View};
use futures::FutureExt;
use lifecycle_api::{ApiVersion, Claim, PoolState, Stage, keys};
use tokio::time::Instant;

use self::{
    batch::Batcher,
    buffers::Templates,
    hints::Hints,
    history::History,
    placement::Placement,
    pools::Pools,
    round::Action,
    state::{Pods, Progress, RoundState},
    steering::Steering,
    writes::{RETRY, Writer},
};
use crate::{
    Controller, Error, clock,
    hash::HashSet,
    runtime::{Cloud, Context, Requeue, definition::*, metrics, report, run_all},
    supply::corrections::is_in_conflict,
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
        Kind::Deployment,
        Kind::StatefulSet,
        Kind::Job,
        Kind::Service,
        Kind::ResourceQuota,
    ],
    keys: None,
    rbac: &[
        ("claims", &["get", "create", "patch", "delete"]),
        RECORDS,
        ("nodes", &["patch"]),
        ("pods", &["patch"]),
        ("pods/status", &["patch"]),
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
    let hints = Arc::new(Hints::default());
    let pools = Pools::new(context, cloud, &history, &batcher);
    let _subscription = context.cluster.subscribe({
        let (batcher, history, versions) = (batcher.clone(), history.clone(), context.versions());
        let hints = hints.clone();
        move |view, change| {
            hints.observe(view, change);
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
        let (history, writer, hints) = (&*history, &writer, &*hints);
        let mut rounds =
            Rounds { context, history, hints, writer, templates, seen: RoundState::default() };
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
    let steering = Steering::new(context, &hints, &writer);
    run_all!(
        rounds,
        steering.run(),
        pools.run(),
        templates.run(context, &batcher),
        writer.confirm_claims()
    )
}

struct Rounds<'a> {
    context: &'a Context,
    history: &'a History,
    hints: &'a Hints,
    writer: &'a Writer<'a>,
    templates: &'a Templates,
    seen: RoundState,
}

impl Rounds<'_> {
    async fn run(&mut self) -> Result<Requeue, Error> {
        let Self { context, history, hints, writer, templates, seen } = self;
        seen.next_round();
        let (mut requeue, mut unplaced) = (Requeue::Never, 0);
        loop {
            seen.name_seed = fastrand::u64(..);
            let decision = context.decide(|at| {
                // Both are read under the cache's lock, so no claim ends unseen between them.
                if seen.solution.is_none() {
                    seen.ended = history.take_ended();
                    seen.forget_closed(at.view);
                    hints.add_inherited(&mut seen.hints);
                }
                round::decide(at, &seen.supply(at, context, history), seen)
            });
            requeue.merge(decision.requeue);
            match decision.action {
                Some(Action::Record(records)) => {
                    seen.note_recorded(&records);
                    writer.record(records).await;
                }
                Some(Action::ListPools) => {
                    context.refresh_pools(ApiVersion::V1).await?;
                    (seen.progress, seen.has_all_claims) = (Progress::ListedPools, false);
                }
                Some(Action::ListClaims) => seen.list_claims(context).await?,
                Some(Action::Resize(writes)) => {
                    // A claim that is deleted as surplus has not failed.
                    seen.closed.extend(writes.delete.iter().map(|claim| claim.meta.uid.clone()));
                    writer.send(writes).await;
                    seen.progress = Progress::Resized;
                }
                Some(Action::AnswerMoves(writes)) => {
                    writer.send(writes).await;
                    seen.progress = Progress::AnsweredMoves;
                }
                Some(Action::Solve(pods, simulation)) => {
                    let began = Instant::now();
                    seen.solution = Some((pods, simulation.run().await?));
                    metrics::solved(began.elapsed());
                }
                Some(Action::Place(pods, placement)) => {
                    count_nominations(seen, &placement);
                    unplaced += seen.remember(&placement, clock::now());
                    hints.update(&context.cluster.view(), &seen.hints);
                    writer.send(placement.writes).await;
                    if pods == Pods::Others && !context.snapshot(moves::is_asked) {
                        break;
                    }
                }
                None => break,
            }
        }
        requeue.merge(buffers::keep_room(context, history, writer, templates, seen).await?);
        // The first pending pod would otherwise have to wait for this.
        let _ = seen.list_claims(context).await;
        let (view, now) = (context.cluster.view(), clock::now());
        let held: usize = seen.backoffs.values().map(|it| it.held_pods(now)).sum();
        metrics::pods_unplaced(unplaced + held);
        let pending: HashSet<_> = view.unbound_pods().map(|pod| &pod.meta.uid).collect();
        seen.fits_since.retain(|uid, _| pending.contains(uid));
        if requeue == Requeue::Never {
            seen.hints.clear();
            hints.update(&view, &seen.hints);
        }
        requeue.merge(writer.take_requeue());
        Ok(requeue)
    }
}

fn count_nominations(seen: &RoundState, placement: &Placement) {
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
    if buffers::matters(view, change) {
        batcher.open();
    }
    match (&change.before, &change.after) {
        // The scheduler has given up a preemption, or a nomination of Joiner's.
        (Some(Object::Pod(old)), Some(Object::Pod(new)))
            if new.is_provisionable()
                && new.status.nominated_node.is_none()
                && old.status.nominated_node.is_some() =>
        {
            batcher.open()
        }
        (Some(Object::Pod(old)), _) if old.is_provisionable() => {}
        (_, Some(Object::Pod(new))) if new.is_provisionable() => batcher.extend(),
        (Some(Object::Claim(old)), Some(Object::Claim(new))) if state(old) == state(new) => {}
        (Some(Object::Claim(_)), _) => batcher.open(),
        (Some(Object::NodeOverlay(old)), Some(Object::NodeOverlay(new)))
            if (old.meta.generation, is_in_conflict(old))
                == (new.meta.generation, is_in_conflict(new)) => {}
        (Some(Object::NodeOverlay(_)), _) | (_, Some(Object::NodeOverlay(_))) => batcher.open(),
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
