//! Replaces and removes nodes that work but should go: drifted, expired, empty or unhealthy ones.
//!
//! Each claim has turns, which judge it and carry on a disruption that it has been chosen for.
//! Each pool has turns too, which choose among its claims within its budgets.

pub(crate) mod budget;
mod choose;
mod drift;
mod judge;
pub(crate) mod obstacles;
mod progress;
mod repair;

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use cluster_state::{Change, Object, View};
use jiff::Timestamp;
use lifecycle_api::{Key, Pod};
use parking_lot::Mutex;

use self::judge::{Memory, Verdict};
use crate::runtime::{Cloud, Context, Pacer, Queue, Trigger};

/// Claims that become due together are chosen together.
const GATHERING: Duration = Duration::from_millis(200);

struct Disruptor<'a> {
    context: &'a Context,
    cloud: Cloud,
    /// What the last turn of each claim found, for the claims that are due to go.
    verdicts: Mutex<HashMap<Key, Verdict>>,
    memory: Arc<Mutex<HashMap<Key, Memory>>>,
    pools: Trigger<Key>,
    /// Holds back a pool whose replacements fail.
    failing_pools: Pacer<Key>,
    /// Holds back a claim that could not be replaced, so that its pool's others get their turn.
    stuck_claims: Pacer<Key>,
    /// Keeps `--dry-run` from repeating itself.
    reported: Pacer<Key>,
    /// The pools for which the cache is known to show every claim that has been chosen.
    counted_pools: Mutex<HashSet<Key>>,
    /// The UID and generation at which each pool last got its notices.
    described_pools: Mutex<HashMap<Key, (String, i64)>>,
}

pub(crate) async fn run(context: &Context, cloud: Cloud) -> Infallible {
    let (claims, pools) = (Queue::new("disruption", 64), Queue::new("disruption", 16));
    let disruptor = Disruptor {
        context,
        cloud,
        verdicts: Mutex::default(),
        memory: Arc::default(),
        pools: pools.trigger(),
        failing_pools: Pacer::new(Duration::from_secs(10), Duration::from_mins(15)),
        stuck_claims: Pacer::new(Duration::from_secs(10), Duration::from_mins(10)),
        reported: Pacer::new(Duration::ZERO, Duration::ZERO),
        counted_pools: Mutex::default(),
        described_pools: Mutex::default(),
    };
    let (claim_trigger, pool_trigger, memory) =
        (claims.trigger(), pools.trigger(), disruptor.memory.clone());
    let _subscription = context.cluster.subscribe(move |view, change| {
        if let Some(claim) = workload_moved(view, change) {
            memory.lock().entry(claim.clone()).or_default().last_pod_event = Some(Timestamp::now());
            claim_trigger.now(claim);
        }
        notice(view, change, &claim_trigger, &pool_trigger);
    });
    claims.trigger().all(context.cluster.view().claims().map(|claim| claim.key()));
    pools.trigger().all(context.cluster.view().pools().map(|pool| pool.key()));
    tokio::select! {
        never = claims.run(&context.cluster, |key| disruptor.judge(key)) => never,
        never = pools.run(&context.cluster, |key| disruptor.choose(key)) => never,
    }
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

fn notice(view: &View, change: &Change, claims: &Trigger<Key>, pools: &Trigger<Key>) {
    match (&change.before, change.objects().last()) {
        (_, Some(Object::Claim(claim))) => {
            claims.now(claim.key());
            // Its share of the budget is free again.
            if let Some(pool) = claim.pool_key().filter(|_| change.after.is_none()) {
                pools.after(pool, GATHERING);
            }
        }
        (_, Some(Object::Node(node))) => claims.all(view.claim_of(node).map(|claim| claim.key())),
        (before, Some(Object::Pool(pool))) => {
            let is_same = |old: &Object| {
                let old = old.meta();
                (old.generation, &old.uid, &old.annotations)
                    == (pool.meta.generation, &pool.meta.uid, &pool.meta.annotations)
            };
            if change.after.is_none() || !before.as_ref().is_some_and(is_same) {
                claims.all(view.claims_in(&pool.key()).map(|claim| claim.key()));
                pools.now(pool.key());
            }
        }
        (_, Some(Object::NodeClass(_))) => claims.all(view.claims().map(|claim| claim.key())),
        _ => {}
    }
}
