//! Replaces and removes nodes that work but should go: drifted, expired, empty, underutilized,
//! interrupted or unhealthy ones.
//!
//! Reconciling a claim sets its conditions and continues a disruption that it has been chosen for.
//! One cluster-wide pass chooses among the claims, within the pools' budgets. Consolidation has a
//! pass of its own, because its search may take a second.

mod budgets;
mod candidates;
mod claims;
mod conditions;
mod consolidation;
mod drift;
mod fit;
mod forceful;
mod gauges;
mod interruptions;
mod methods;
mod pass;
mod perform;
mod pools;
#[cfg(feature = "cli")]
pub(crate) mod preview;
mod replacement;
#[cfg(test)]
mod tests;
mod times;

use std::{convert::Infallible, sync::Arc, time::Duration};

use cluster_state::{Change, Kind, Object, View};
use futures::FutureExt;
use lifecycle_api::{ApiVersion, Claim, Key, Node, Pod, keys};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{claims::Memory, conditions::DisruptionReasons, fit::Fit};
use crate::{
    Controller, clock,
    hash::{HashMap, HashSet},
    rules::replacement::replacements_of,
    runtime::{Backoff, Cloud, Context, Queue, Trigger, definition::*, run_all},
};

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
    ],
    keys: None,
    rbac: &[
        ("claims", &["get", "patch", "delete"]),
        ("claims/status", &["patch"]),
        ("pools", &["patch"]),
        RECORDS,
        ("pools/status", &["patch"]),
        ("nodes", &["get", "patch"]),
        // Consolidation lists these when it needs them, so the rest works without the right to.
        ("daemonsets.apps", &["list"]),
        ("namespaces", &["list"]),
        ("persistentvolumeclaims", &["list"]),
        ("persistentvolumes", &["list"]),
        ("storageclasses.storage.k8s.io", &["list"]),
        ("csinodes.storage.k8s.io", &["list"]),
    ],
    calls: &[Call::InstanceTypes],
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

/// The one key in the queue of passes.
const PASS: &str = "cluster";
/// A pass waits this long, so that claims that become due together are chosen together.
const BATCH_DELAY: Duration = Duration::from_millis(200);

/// Take these locks after the cache's, never before: the cache's listeners run with that one held.
struct Disruptor<'a> {
    context: &'a Context,
    cloud: Cloud,
    /// The claims that have a reason to be disrupted, as of their last reconcile.
    due: Mutex<HashMap<Key, DisruptionReasons>>,
    memory: Arc<Mutex<HashMap<Key, Memory>>>,
    passes: Trigger<&'static str>,
    pools: Trigger<Key>,
    /// The moves of consolidation, by ID.
    moves: Trigger<String>,
    /// Held while claims are chosen, so that the two passes do not spend a budget twice.
    choosing: tokio::sync::Mutex<()>,
    /// Until when each pool with an unreadable record keeps it.
    unreadable: Backoff<Key>,
    /// The back-off of claims that the provider failed to check for drift.
    failing_checks: Backoff<Key>,
    /// The last simulation for replacements, and when it began.
    last_fit: tokio::sync::Mutex<Option<(Instant, Arc<Fit>)>>,
    /// Keeps `--dry-run` from logging a claim on every pass.
    reported: Backoff<Key>,
    /// The API versions for which the cache is known to show every claim that has been chosen.
    counted_versions: Mutex<HashSet<ApiVersion>>,
}

async fn run(context: &Context, cloud: Cloud) -> Infallible {
    let (claims, pools) = (Queue::new("disruption", 64), Queue::new("disruption", 16));
    let (passes, moves) = (Queue::new("disruption", 1), Queue::new("disruption", 4));
    let disruptor = Disruptor {
        context,
        cloud,
        due: Mutex::default(),
        memory: Arc::default(),
        passes: passes.trigger(),
        pools: pools.trigger(),
        moves: moves.trigger(),
        choosing: Default::default(),
        unreadable: Backoff::new(Duration::ZERO, Duration::ZERO),
        failing_checks: Backoff::new(Duration::from_secs(1), Duration::from_mins(1)),
        last_fit: Default::default(),
        reported: Backoff::new(Duration::ZERO, Duration::ZERO),
        counted_versions: Mutex::default(),
    };
    let (claim_trigger, pool_trigger, pass_trigger, memory) =
        (claims.trigger(), pools.trigger(), passes.trigger(), disruptor.memory.clone());
    let _subscription = context.cluster.subscribe(move |view, change| {
        if let Some(claim) = workload_moved(view, change) {
            memory.lock().entry(claim.clone()).or_default().last_pod_event = Some(clock::now());
            claim_trigger.now(claim);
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
        claims.run(context, |key| disruptor.reconcile_claim(key)),
        pools.run(context, |key| disruptor.reconcile_pool(key)),
        passes.run(context, |_| disruptor.pass()),
        disruptor.poll_interruptions(),
        consolidation::run(&disruptor, moves)
    )
}

impl Disruptor<'_> {
    /// Logs each claim at most once in ten minutes.
    fn report_dry_run(&self, claim: &Claim, reason: &str) {
        if self.reported.wait(&claim.key()).is_none() {
            self.reported.hold(&claim.key(), Duration::from_mins(10));
            let node = &claim.status.node_name;
            tracing::info!(claim = claim.meta.name, node, reason, "would disrupt a node");
        }
    }
}

/// The claim's Node, if it has exactly one.
fn only_node<'a>(view: &'a View, claim: &'a Claim) -> Option<&'a Arc<Node>> {
    let mut nodes = view.nodes_of(claim);
    nodes.next().filter(|_| nodes.next().is_none())
}

/// The claim that a workload pod has just come to or left.
fn workload_moved(view: &View, change: &Change) -> Option<Key> {
    let place = |object: &Option<Object>| match object {
        Some(Object::Pod(pod)) if Pod::is_reschedulable(pod) => view.node(&pod.node_name).cloned(),
        _ => None,
    };
    match (place(&change.before), place(&change.after)) {
        (Some(node), None) | (None, Some(node)) => view.claim_of(&node).map(|claim| claim.key()),
        _ => None,
    }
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
        (_, Some(Object::NodeClass(_))) => claims.all(view.claims().map(|claim| claim.key())),
        _ => {}
    }
}
