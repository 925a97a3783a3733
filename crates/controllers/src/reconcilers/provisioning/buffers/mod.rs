//! Keeps the room that CapacityBuffers ask for. It is the last step of a round, so real pods get
//! the nodes and the limits first.

mod decide;
mod templates;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering;

use cluster_state::{Change, Object, View};
use futures::future::join_all;
use lifecycle_api::{CapacityBuffer, Node, Pod};

pub(super) use self::templates::Templates;
use self::{decide::Changes, templates::key_of};
use super::{
    history::History,
    state::RoundState,
    writes::{RETRY, Writer, Writes},
};
use crate::{
    Error,
    rules::buffers::holds_room,
    runtime::{Context, Requeue, Snapshot},
    simulation::{on_blocking_thread, room::RoomSimulation},
};

/// Whether `change` may have taken some of a buffer's room. Room that comes free is found when the
/// templates are next read.
pub(super) fn matters(view: &View, change: &Change) -> bool {
    fn of_node(it: &Node) -> impl PartialEq {
        (it.unschedulable, &it.taints, &it.allocatable, &it.meta.labels)
    }
    let is_holder = |node: &Node| view.claim_of(node).is_some_and(|it| holds_room(it));
    let is_on_holder = |pod: &Pod| view.node(&pod.node_name).is_some_and(|it| is_holder(it));
    match (&change.before, &change.after) {
        (Some(Object::Pod(old)), Some(Object::Pod(new))) if old.node_name == new.node_name => false,
        (_, Some(Object::Pod(new))) => is_on_holder(new),
        (Some(Object::Node(old)), Some(Object::Node(new))) => {
            of_node(old) != of_node(new) && is_holder(new)
        }
        _ => false,
    }
}

pub(super) async fn keep_room(
    context: &Context,
    history: &History,
    writer: &Writer<'_>,
    templates: &Templates,
    seen: &mut RoundState,
) -> Result<Requeue, Error> {
    let has_work = |at: Snapshot<'_>| {
        at.view.all::<CapacityBuffer>().next().is_some() || at.our_claims().any(|it| holds_room(it))
    };
    if !context.snapshot(has_work) {
        return Ok(Requeue::Never);
    }
    seen.list_claims(context).await?;
    let packs = templates.is_fresh.swap(false, Ordering::Relaxed);
    let prepared = context.snapshot(|at| {
        // A solve would replace a claim that has failed before its failure is counted.
        if seen.has_new_ending(at) || history.has_ended() {
            return None;
        }
        let current: Vec<_> = at.view.all::<CapacityBuffer>().map(|it| key_of(it)).collect();
        let mut known = templates.known.lock();
        known.retain(|key, _| current.contains(key));
        let supply = seen.supply(at, context, history);
        let mut buffer_demands = decide::buffer_demands(at, &known, &seen.backoffs);
        for buffer_demand in
            buffer_demands.iter_mut().filter(|it| seen.unconfirmed_pods.contains(&it.id))
        {
            buffer_demand.wait = Some("the API server has not confirmed its last claim".into());
        }
        Some((known.clone(), RoomSimulation::new(at, &supply, &seen.hints, buffer_demands)))
    });
    let Some((known, simulation)) = prepared else { return Ok(Requeue::After(RETRY)) };
    let plan = on_blocking_thread(move || simulation.solve(packs)).await?;
    let Changes { records, create, statuses } = context.snapshot(|at| {
        decide::changes(at, &known, &plan, &seen.backoffs, &mut fastrand::Rng::new())
    });
    let has_failure = !records.backoffs.is_empty();
    writer.record(records).await;
    writer.send(Writes { create, ..Writes::default() }).await;
    let statuses = statuses.iter().map(async |(stored, wanted)| {
        writer.check(&stored.path(), context.api.update_buffer_status(stored, wanted).await);
    });
    join_all(statuses).await;
    Ok(if has_failure || plan.has_more { Requeue::After(RETRY) } else { Requeue::Never })
}
