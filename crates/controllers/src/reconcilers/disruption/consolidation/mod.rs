//! Consolidation: replaces underutilized nodes by cheaper ones, or by none.
//!
//! It only searches for moves, and proposes them to the pass that spends the budgets.

mod choose;
mod consolidator;
mod observe;
mod pass;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::atomic::Ordering, time::Duration};

use cluster_state::{Change, Object};
use lifecycle_api::{Claim, Node, Pod, Pool, PoolState, Stage, keys};

pub(super) use self::consolidator::Consolidator;
use super::disruptor::PASS;
use crate::{rules::replacement::needs_replacement, runtime::Queue};

/// A pass waits this long after a change, because changes come in bursts.
const BATCH_DELAY: Duration = Duration::from_secs(1);

impl Consolidator<'_> {
    pub(super) async fn run(&self) -> Infallible {
        let (context, passes) = (self.disruptor.context, Queue::new("disruption", 1));
        let (is_dirty, trigger) = (self.is_dirty.clone(), passes.trigger());
        let _subscription = context.cluster.subscribe(move |_, change| {
            if matters(change) && !is_dirty.swap(true, Ordering::Relaxed) {
                trigger.after(PASS, BATCH_DELAY);
            }
        });
        passes.trigger().after(PASS, BATCH_DELAY);
        passes.run(context, |_| self.pass()).await
    }
}

/// Whether `change` can alter what a search finds. Heartbeats and Joiner's own notes cannot.
fn matters(change: &Change) -> bool {
    fn of_pod(it: &Pod) -> impl PartialEq {
        let state = (it.is_reschedulable(), it.status.is_unschedulable, it.status.is_ready);
        (state, &it.node_name, &it.spec, &it.meta.labels, &it.meta.annotations)
    }
    fn of_node(it: &Node) -> impl PartialEq {
        let state = (it.is_ready(), it.unschedulable, it.meta.is_deleting());
        (state, &it.taints, &it.allocatable, &it.meta.labels, &it.meta.annotations)
    }
    fn of_claim(it: &Claim) -> impl PartialEq {
        let state = (it.has_reached(Stage::Initialized), it.is_leaving(), needs_replacement(it));
        (
            state,
            it.meta.annotations.contains(keys::BUFFER_ROOM),
            it.meta.annotations.get(keys::BOUGHT_AFTER_MOVE),
        )
    }
    fn of_state(it: &PoolState) -> impl PartialEq {
        let records = it.spec.records.iter().flat_map(|it| it.iter());
        let records = records.filter(|(key, _)| ![keys::BILL, keys::HISTORY].contains(key));
        (it.spec.paused, records.collect::<Vec<_>>())
    }
    match (&change.before, &change.after) {
        (Some(Object::Pod(old)), Some(Object::Pod(new))) => of_pod(old) != of_pod(new),
        (Some(Object::Node(old)), Some(Object::Node(new))) => of_node(old) != of_node(new),
        (Some(Object::Claim(old)), Some(Object::Claim(new))) => of_claim(old) != of_claim(new),
        (Some(Object::Pool(old)), Some(Object::Pool(new))) => {
            let state = |it: &Pool| (it.meta.generation, it.status.conditions.is_true("Ready"));
            state(old) != state(new)
                || old.meta.labels != new.meta.labels
                || old.meta.annotations != new.meta.annotations
        }
        (Some(Object::PoolState(old)), Some(Object::PoolState(new))) => {
            of_state(old) != of_state(new)
        }
        // Their status changes with each pod, and says nothing that the pods do not.
        (Some(Object::Deployment(old)), Some(new)) => old.meta.generation != new.meta().generation,
        (Some(Object::Job(_) | Object::Service(_)), Some(_)) => false,
        _ => true,
    }
}
