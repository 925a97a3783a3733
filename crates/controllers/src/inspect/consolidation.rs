//! Finds why consolidation keeps a node that has pods.

use std::sync::Arc;

use lifecycle_api::{ApiVersion, Claim, DisruptionReason, Marker, Node, Pool, Stage, keys};
use scheduling::PendingPod;

use super::{Blocker, disruption};
use crate::{
    rules::{
        blockers::running_job,
        budget::BudgetUsage,
        consolidation::{count_pods, delay, node_hold, pool_hold},
        has_workload, pods_of,
    },
    runtime::Snapshot,
    simulation::{Demand, Simulation, id_of},
    supply::Supply,
};

/// The claim's pool and Node, if consolidation looks at it.
pub(super) fn subject<'a>(
    at: Snapshot<'a>,
    claim: &'a Claim,
) -> Option<(&'a Arc<Pool>, &'a Arc<Node>)> {
    let pool = at.view.pool(&claim.pool_key()?).filter(|it| delay(it, at.settings).is_some())?;
    let is_used = claim.has_reached(Stage::Initialized) && has_workload(at.view, claim);
    Some((pool, at.view.nodes_of(claim).next().filter(|_| is_used && !claim.is_leaving())?))
}

pub(super) fn blockers(at: Snapshot<'_>, claim: &Claim) -> Vec<Blocker> {
    let Snapshot { view, settings, now, .. } = at;
    let Some((pool, node)) = subject(at, claim) else { return Vec::new() };
    let stays = |why: &str, advice| Blocker::new("Unconsolidatable", why, advice);
    let of_pool = pool_hold(view, pool, settings, now);
    let mut found =
        Vec::from_iter(of_pool.map(|why| stays(&why, "Remove the cause, or wait for it to end.")));
    let hold = node_hold(view, claim, node, count_pods(view), now)
        .or_else(|| running_job(view, claim, node));
    found.extend(hold.map(|why| {
        stays(
            &why,
            disruption::keeper(view, claim, node, DisruptionReason::Underutilized, &why, now).1,
        )
    }));
    found.extend(unsteady(claim).map(|why| stays(why, "Wait.")));
    let usage = BudgetUsage::of(view, pool, now);
    found.extend(disruption::budget(&usage, pool, node, DisruptionReason::Underutilized, now));
    found.extend(without_room(at, claim).map(|why| {
        stays(&why, "Nothing, if the node is well used. Otherwise loosen the pod's constraints.")
    }));
    // Only disruption has the prices, so its note is the one source of what a replacement saves.
    let note = claim.meta.annotations.get(keys::UNCONSOLIDATABLE);
    found.extend(note.map(|why| {
        let advice =
            "Nothing, or allow cheaper instance types, or lower the pool's joiner/min-saving.";
        stays(&format!("when it was last tried, {why}"), advice)
    }));
    if found.is_empty() {
        let why = "its pods fit on other nodes, but it has not been chosen for a move";
        let advice = "A move needs the nodes that take the pods to be unchanged for consolidateAfter too. Otherwise check that joiner-disruption runs and leads.";
        found.push(Blocker::new("NotChosen", why, advice));
    }
    found
}

/// Says that the node's pods have changed too recently for a move, if its claim shows that.
pub(super) fn unsteady(claim: &Claim) -> Option<&'static str> {
    let is_steady = claim.status.conditions.is_true(claim.version.marker_condition(Marker::Idle));
    (!is_steady && claim.version == ApiVersion::V1)
        .then_some("its pods have changed within its pool's consolidateAfter")
}

/// Names a pod of the claim that fits on no other node.
fn without_room(at: Snapshot<'_>, claim: &Claim) -> Option<String> {
    let pods = pods_of(at.view, claim).filter(|pod| pod.is_reschedulable());
    let pods = pods.map(|pod| (PendingPod::new(pod.clone()), None)).collect();
    let mut simulation =
        Simulation::new(at, &Supply::default(), Demand { pods, awaiting_plan: Vec::new() });
    let id = id_of(&claim.key());
    simulation.problem.nodes.iter_mut().for_each(|node| node.takes_pods &= node.id != id);
    let solution = simulation.solve();
    let (pod, _) = solution.pods.get(solution.plan.unplaced.first()?.pod)?;
    let [cpu, memory] = ["cpu", "memory"].map(|name| pod.spec.requests.amount(name));
    Some(format!(
        "{} of its {} pods fit on no other node, such as {}, which requests {cpu} CPU and {memory} of memory",
        solution.plan.unplaced.len(),
        solution.pods.len(),
        pod.path()
    ))
}
