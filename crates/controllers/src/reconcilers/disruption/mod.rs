//! Replaces and removes nodes that work but should go: drifted, expired, empty, underutilized,
//! interrupted or unhealthy ones.
//!
//! Reconciling a claim sets its conditions. One cluster-wide pass lets each method propose commands,
//! and stores those that the pools' budgets allow. The engine then carries each out, in the reconcile
//! of its last claim. Consolidation searches beside the pass, because that may take a second.

mod budgets;
mod candidates;
mod claims;
mod command;
mod conditions;
mod consolidation;
mod disruptor;
mod drift;
mod engine;
mod fit;
mod forceful;
mod gauges;
mod interruptions;
mod methods;
mod pass;
mod pools;
#[cfg(feature = "cli")]
pub(crate) mod preview;
mod reservations;
mod step;
mod taints;
#[cfg(test)]
mod tests;
mod times;
mod undo;
mod waiters;

use std::{convert::Infallible, time::Duration};

use cluster_state::{Change, Kind, Object, View};
use futures::FutureExt;
use lifecycle_api::{Key, Pod, keys};

use self::{
    consolidation::Consolidator,
    disruptor::{BATCH_DELAY, Disruptor, Memory, PASS},
    engine::Engine,
};
use crate::{
    Controller, clock,
    rules::{replacement::replacements_of, steering::is_candidate_taint},
    runtime::{Cloud, Context, Queue, Trigger, age, definition::*, run_all},
};

/// A pod that ends within this time is brief, however short `consolidateAfter` is.
const BRIEF: Duration = Duration::from_mins(1);

pub(crate) static DEF: ControllerDef = ControllerDef {
    id: Controller::Disruption,
    watches: &[
        CLAIMS,
        POOLS,
        Kind::Node,
        Kind::Pod,
        Kind::DisruptionBudget,
        Kind::NodeOverlay,
        Kind::PoolState,
        Kind::DaemonSet,
        Kind::Namespace,
        Kind::VolumeClaim,
        Kind::Volume,
        Kind::StorageClass,
        Kind::CsiNode,
        Kind::Deployment,
        Kind::StatefulSet,
        Kind::Job,
        Kind::Service,
        Kind::ResourceQuota,
    ],
    keys: None,
    rbac: &[
        ("claims", &["get", "patch", "delete"]),
        ("claims/status", &["patch"]),
        ("pools", &["patch"]),
        RECORDS,
        ("pools/status", &["patch"]),
        ("nodes", &["get", "patch"]),
    ],
    calls: &[Call::InstanceTypes, Call::Drift],
    flags: &[
        Flag(
            "min-empty-time",
            Field::Time(|s| &mut s.min_empty_time, Duration::ZERO),
            "How long a node must be empty at least before it is removed",
        ),
        Flag(
            "min-consolidate-after",
            Field::Time(|s| &mut s.min_consolidate_after, Duration::ZERO),
            "How long a node's pods must be unchanged at least before it is consolidated",
        ),
        MIN_SAVING,
        Flag(
            "replacement-timeout",
            Field::Time(|s| &mut s.replacement_timeout, MIN_INTERVAL),
            "How long a replacement may take before the old node is kept",
        ),
        Flag(
            "instance-type-grace",
            Field::Time(|s| &mut s.instance_type_grace, Duration::ZERO),
            "How old a claim must be before a missing instance type counts as drift",
        ),
        Flag(
            "missing-type-timeout",
            Field::Time(|s| &mut s.missing_type_timeout, Duration::ZERO),
            "How long an instance type must stay missing from the catalogue to count as drift",
        ),
        Flag(
            "node-repair",
            Field::Switch(|s| &mut s.node_repair),
            "Replace nodes that the provider's policies call unhealthy",
        ),
        Flag(
            "repair-toleration",
            Field::TimeOrOff(|s| &mut s.repair_toleration),
            "How long a node may be unhealthy, in place of the provider's times",
        ),
        Flag(
            "interruption-interval",
            Field::Time(|s| &mut s.interruption_interval, MIN_INTERVAL),
            "How often a provider that reports interruptions is asked for them",
        ),
        Flag(
            "dry-run",
            Field::Switch(|s| &mut s.dry_run),
            "Have disruption log what it would do and change nothing; other controllers still act",
        ),
    ],
    gauges: gauges::write,
    run: Run::TaskWithCloud(|context, cloud| run(context, cloud).boxed()),
};

async fn run(context: &Context, cloud: Cloud) -> Infallible {
    let (claims, pools) = (Queue::new("disruption", 64), Queue::new("disruption", 16));
    let (passes, taints) = (Queue::new("disruption", 1), Queue::new("disruption", 1));
    let disruptor = Disruptor::new(
        context,
        cloud,
        [claims.trigger(), pools.trigger()],
        [passes.trigger(), taints.trigger()],
    );
    taints.trigger().now(PASS);
    let consolidator = Consolidator::new(&disruptor);
    let engine = Engine::new(&disruptor, &consolidator);
    let (claim_trigger, pool_trigger, pass_trigger) =
        (claims.trigger(), pools.trigger(), passes.trigger());
    let taint_trigger = taints.trigger();
    let (memory, waiters) = (disruptor.memory.clone(), disruptor.waiters.clone());
    let _subscription = context.cluster.subscribe(move |view, change| {
        claim_trigger.all(waiters.take(view, change));
        if let Some((claim, is_brief)) = workload_moved(view, change) {
            let mut memory = memory.lock();
            let Memory { last_pod_event, last_brief_pod, .. } =
                memory.entry(claim.clone()).or_default();
            *if is_brief { last_brief_pod } else { last_pod_event } = Some(clock::now());
            claim_trigger.now(claim);
        }
        // A node whose command is undone may still have the taint of a candidate.
        if let Some(Object::Node(node)) = &change.after
            && node.taints.iter().any(is_candidate_taint)
        {
            taint_trigger.after(PASS, Duration::from_secs(1));
        }
        // A failed claim may be gone before the claim that it was to replace is reconciled.
        if let Some(Object::Claim(new)) = &change.after
            && new.meta.annotations.contains(keys::FAILURE)
        {
            for old in view.claims().filter(|old| replacements_of(old).contains(&new.key())) {
                memory.lock().entry(old.key()).or_default().failed_replacement = Some(new.clone());
                claim_trigger.now(old.key());
            }
        }
        // A claim that is gone no longer counts against its pool's budget.
        if matches!((&change.before, &change.after), (Some(Object::Claim(_)), None)) {
            pass_trigger.after(PASS, BATCH_DELAY);
        }
        enqueue(view, change, &claim_trigger, &pool_trigger);
    });
    claims.trigger().all(context.cluster.view().claims().map(|claim| claim.key()));
    pools.trigger().all(context.cluster.view().pools().map(|pool| pool.key()));
    run_all!(
        claims.run(context, |key| disruptor.reconcile_claim(&engine, key)),
        pools.run(context, |key| disruptor.reconcile_pool(key)),
        passes.run(context, |_| disruptor.pass()),
        taints.run(context, |_| disruptor.taint_candidates(Default::default())),
        disruptor.poll_interruptions(),
        disruptor.follow_reservations(),
        consolidator.run()
    )
}

/// The claim that a workload pod has just come to or left, and whether the pod is a brief one: it
/// ends by itself, within the time for which a repacking pool wants its nodes unchanged.
fn workload_moved(view: &View, change: &Change) -> Option<(Key, bool)> {
    let place = |object: &Option<Object>| match object {
        Some(Object::Pod(pod)) if Pod::is_reschedulable(pod) => {
            Some((view.node(&pod.node_name)?.clone(), pod.clone()))
        }
        _ => None,
    };
    let (before, after) = (place(&change.before), place(&change.after));
    let has_come = after.is_some();
    let (node, pod) = before.xor(after)?;
    let claim = view.claim_of(&node)?;
    let pool = claim.pool_key().and_then(|key| view.pool(&key)).filter(|it| it.wants_repacking);
    let is_young = |period| pod.meta.created.is_some_and(|at| age(at, clock::now()) < period);
    let is_brief = pod.spec.runs_to_completion
        && pool
            .and_then(|it| it.empty_after)
            .is_some_and(|period: Duration| has_come || is_young(period.max(BRIEF)));
    Some((claim.key(), is_brief))
}

fn enqueue(view: &View, change: &Change, claims: &Trigger<Key>, pools: &Trigger<Key>) {
    match (&change.before, change.objects().last()) {
        (_, Some(Object::Claim(claim))) => claims.now(claim.key()),
        (_, Some(Object::Node(node))) => claims.all(view.claim_of(node).map(|claim| claim.key())),
        (before, Some(Object::Pool(pool))) => {
            let is_same = |old: &Object| {
                let old = old.meta();
                (old.generation, &old.uid, &old.labels)
                    == (pool.meta.generation, &pool.meta.uid, &pool.meta.labels)
                    && old.annotations == pool.meta.annotations
            };
            if change.after.is_none() || !before.as_ref().is_some_and(is_same) {
                claims.all(view.claims_in(&pool.key()).map(|claim| claim.key()));
                pools.now(pool.key());
            }
        }
        (_, Some(Object::PoolState(state))) => {
            let Some(pool) = state.pool_key() else { return };
            let is_paused =
                |it: &Option<Object>| matches!(it, Some(Object::PoolState(it)) if it.spec.paused);
            if is_paused(&change.before) != is_paused(&change.after) {
                claims.all(view.claims_in(&pool).map(|claim| claim.key()));
            }
            pools.now(pool);
        }
        (_, Some(Object::Pod(pod))) => {
            let was_pending = change
                .objects()
                .any(|it| matches!(it, Object::Pod(it) if it.status.is_unschedulable));
            let node = pod.daemon_target().filter(|_| was_pending).and_then(|it| view.node(it));
            claims.all(node.and_then(|it| view.claim_of(it)).map(|it| it.key()));
        }
        (_, Some(Object::NodeClass(_))) => claims.all(view.claims().map(|claim| claim.key())),
        _ => {}
    }
}
