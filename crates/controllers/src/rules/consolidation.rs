//! Decides which pools and nodes take part in consolidation.

use std::time::Duration;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Claim, DisruptionReason, Node, Pod, Pool, Stage, keys};
use lifecycle_core::{Labels, Resources, names};

use super::{
    blockers,
    controls::PoolSettings,
    pause::{self, Pause},
    pods_of,
};
use crate::{Settings, runtime::age};

/// How long a node that was bought after a move is kept at most.
const KEPT_AFTER_MOVE: Duration = Duration::from_hours(7 * 24);

/// How long a node's pods must be unchanged; `None` if the pool does not repack.
pub(crate) fn delay(pool: &Pool, settings: &Settings) -> Option<Duration> {
    let after = pool.empty_after.filter(|_| pool.wants_repacking && pool.replicas.is_none());
    after.map(|after| after.max(settings.min_consolidate_after))
}

pub(crate) fn min_saving(pool: &Pool, settings: &Settings) -> Result<f64, String> {
    PoolSettings::of(pool).min_saving.unwrap_or(Ok(settings.min_saving))
}

/// Why none of the pool's nodes is consolidated now, budgets apart.
pub(crate) fn pool_hold(
    view: &View,
    pool: &Pool,
    settings: &Settings,
    now: Timestamp,
) -> Option<String> {
    let name = &pool.meta.name;
    if delay(pool, settings).is_none() {
        return Some(format!(
            "the policy of pool {name} does not consolidate nodes that have pods"
        ));
    }
    if pool.meta.is_deleting() || pool.validate().is_err() {
        return Some(format!("pool {name} is invalid or is being deleted"));
    }
    let backoff = Pause::of_pool(&pause::MOVES, view, pool).filter(|it| now < it.until);
    let backoff = backoff.map(|it| format!("the last move in pool {name} was undone: {it}"));
    min_saving(pool, settings).err().or(backoff)
}

/// The number of pods in the cluster that need a node.
pub(crate) fn count_pods(view: &View) -> usize {
    view.all::<Pod>().filter(|pod| pod.is_reschedulable()).count()
}

/// Why this node is not consolidated, even once its Jobs have finished. `pods` is [`count_pods`].
pub(crate) fn node_hold(
    view: &View,
    claim: &Claim,
    node: &Node,
    pods: usize,
    now: Timestamp,
) -> Option<String> {
    let is_usable = claim.has_reached(Stage::Initialized) && node.is_ready();
    if !is_usable || node.meta.unreadable.is_some() {
        return Some("it is not initialized and Ready".into());
    }
    if blockers::is_nominated(claim, now) {
        return Some("pending pods are expected on it".into());
    }
    let is_recent = claim.meta.created.is_some_and(|at| age(at, now) < KEPT_AFTER_MOVE);
    if is_recent && is_still_needed(view, claim, pods) {
        return Some("it had to be bought for pods that an earlier move evicted, and the workload has not shrunk since".into());
    }
    blockers::lasting(view, claim, node, DisruptionReason::Underutilized, now)
}

/// Removing a node that was bought after a move would repeat that move, unless the cluster has lost
/// a tenth of its pods, or the node half of its requests.
fn is_still_needed(view: &View, claim: &Claim, pods: usize) -> bool {
    let then = claim.meta.annotations.get(keys::BOUGHT_AFTER_MOVE);
    let Some(then) = then.and_then(|it| it.parse::<usize>().ok()) else { return false };
    let mut requests = Resources::new();
    pods_of(view, claim)
        .filter(|it| !it.is_finished())
        .for_each(|it| requests.add(&it.spec.requests));
    let is_halved = |name: &&str| {
        2.0 * requests.amount(name).as_f64() <= claim.spec.requests.amount(name).as_f64()
    };
    pods > then - then.div_ceil(10) && !["cpu", "memory"].iter().all(is_halved)
}

/// The price of the offering that a node with these labels was launched as. Of several, it is the
/// lowest, so that no saving is overstated.
pub(crate) fn price(catalogue: &Catalogue, labels: &Labels) -> Option<f64> {
    let offerings = &catalogue.get(labels.get(names::INSTANCE_TYPE)?)?.offerings;
    let agrees =
        |key: &str, value: &str| value.is_empty() || labels.get(key).is_none_or(|it| it == value);
    let capacity_type = labels.get(keys::CAPACITY_TYPE).unwrap_or("on-demand");
    let matching = offerings.iter().filter(|it| {
        it.capacity_type == capacity_type
            && agrees(names::ZONE, &it.zone)
            && it.labels.iter().all(|(key, value)| agrees(key, value))
    });
    matching.map(|it| it.price).reduce(f64::min)
}
