//! Finds what blocks a pod. For a pending one it runs provisioning's simulation.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Event;
use lifecycle_api::{Catalogue, InstanceType, Offering, Pod, Pool, Stage, keys};
use lifecycle_core::{ConditionStatus, Labels, RequirementSpec, Requirements, names};
use scheduling::{Cause, PendingPod, Reason};

use super::{Blocker, claim, pool};
use crate::{
    hash::HashMap,
    rules::launch_backoff::LaunchBackoff,
    runtime::Snapshot,
    simulation::{Demand, Simulation, Solution},
    supply::Supply,
};

/// `events` are the pod's, the oldest first.
pub(super) fn blockers(at: Snapshot<'_>, pod: &Arc<Pod>, events: &[Event]) -> Vec<Blocker> {
    let Snapshot { view, now, .. } = at;
    if !pod.node_name.is_empty() || pod.is_finished() {
        let node = view.node(&pod.node_name).filter(|node| node.meta.is_deleting());
        let mut found = node.map(|node| claim::draining(view, node, now)).unwrap_or_default();
        found.retain(|blocker| blocker.message.contains(&format!("{} ", pod.path())));
        return found;
    }
    let is_preempting = crate::rules::workloads::is_preempting(view, pod);
    if !pod.is_provisionable() || is_preempting {
        let (message, advice) = if !pod.is_workload() {
            ("a daemon pod gets no node of its own", "Make room on the Node that it is meant for.")
        } else if is_preempting {
            ("the scheduler is making room for it by preemption", "Wait.")
        } else {
            (
                "the scheduler has not marked it Unschedulable",
                "Check its scheduling gates and its schedulerName.",
            )
        };
        return vec![Blocker::new("NotProvisionable", message, advice)];
    }
    let mut backoffs = view.pools().filter_map(|pool| LaunchBackoff::of(view, pool));
    if let Some(why) = backoffs.find_map(|it| Some(it.describe_pod(it.holds_pod(pod, now)?))) {
        let advice = "Read the scheduler's FailedScheduling event, and fix its cause. To try again now, run joiner retry.";
        return vec![Blocker::new("BackingOff", why, advice)];
    }
    if let Some(found) = nomination(at, pod) {
        return found;
    }
    let change = "Change the pod, or a pool so that it suits the pod.";
    if let Some(why) = why_none_fits(at, pod, &at.our_pools()) {
        return vec![Blocker::new("FailedScheduling", why, change)];
    }
    let of_suitable_pools = |find: &dyn Fn(&Pool) -> Vec<Blocker>| -> Vec<_> {
        let found = at.our_pools().into_iter().map(|it| (it, find(it)));
        let found =
            found.filter(|(it, all)| !all.is_empty() && why_none_fits(at, pod, &[it]).is_none());
        found.flat_map(|(it, all)| all.into_iter().map(|blocker| of_pool(it, blocker))).collect()
    };
    let mut found = of_suitable_pools(&pool::troubles);
    // Only provisioning has the catalogues, so its event is the one source of what they rule out.
    let is_ours =
        |it: &&Event| it.source.iter().any(|it| it.component.as_deref() == Some("karpenter"));
    let latest = events.iter().rfind(is_ours).filter(|_| found.is_empty());
    let failed = latest.filter(|it| it.reason.as_deref() == Some("FailedScheduling"));
    found.extend(
        failed.and_then(|it| Some(Blocker::new("FailedScheduling", it.message.as_ref()?, change))),
    );
    if !found.is_empty() {
        found.extend(of_suitable_pools(&|it| pool::smaller_nodes(it).into_iter().collect()));
        return found;
    }
    let starting = view.claims().filter(|it| !it.has_reached(Stage::Initialized)).count();
    let message = format!(
        "it needs a new node, and none of the {starting} claims in flight has room for it; provisioning's event about it may have been dropped"
    );
    let advice = "If this lasts, check that there is a pool with a large enough instance type, and that joiner-provisioning runs and leads.";
    let (mut found, usage) =
        (vec![Blocker::new("NotTaken", message, advice)], Supply::default().usage(at));
    for it in at.our_pools() {
        found.extend(pool::launch_blockers(it, &usage).into_iter().map(|all| of_pool(it, all)));
    }
    found
}

fn of_pool(pool: &Pool, Blocker { reason, message, advice }: Blocker) -> Blocker {
    Blocker::new(reason, format!("pool {}: {message}", pool.meta.name), advice)
}

/// The node or claim that the pod fits when all pending pods are placed, with that claim's blockers.
fn nomination(at: Snapshot<'_>, pod: &Pod) -> Option<Vec<Blocker>> {
    let demand = Demand::gather(at, &HashMap::default());
    let mut simulation = Simulation::new(at, &Supply::default(), demand);
    simulation.overlook_new_taints(at, &Supply::default());
    simulation.reserve_for_moves(at);
    let Solution { plan, index, pods, .. } = simulation.solve();
    let position = pods.iter().position(|(it, _)| it.meta.uid == pod.meta.uid)?;
    let (id, host) = index.nodes.get(plan.placements.iter().find(|it| it.pod == position)?.node)?;
    let name = host.as_ref().map_or(id, |claim| &claim.meta.name);
    let nominated =
        Blocker::new("Nominated", format!("it is planned for {name}"), "Explain that claim.");
    let of_host = host.iter().flat_map(|it| claim::blockers(at.view, it, at.now));
    Some([nominated].into_iter().chain(of_host).collect())
}

/// Why none of `pools` can launch a node for the pod, if that holds whatever the providers sell.
fn why_none_fits(at: Snapshot<'_>, pod: &Arc<Pod>, pools: &[&Arc<Pool>]) -> Option<String> {
    let mut supply = Supply::default();
    for pool in pools {
        let class = pool.status.conditions.get(Pool::CLASS_READY);
        let class = class
            .filter(|it| it.status == ConditionStatus::False)
            .and_then(|it| it.message.clone());
        let problem = pool.validate().err().map(|it| it.to_string()).or(class);
        supply.excluded.extend(problem.map(|why| (pool.key(), why)));
        supply.catalogues.insert(pool.key(), ideal_catalogue(pool, pod));
    }
    let demand =
        Demand { pods: vec![(PendingPod::new(pod.clone()), None)], awaiting_plan: Vec::new() };
    let mut simulation = Simulation::new(at, &supply, demand);
    simulation.problem.daemons.clear();
    simulation.close_nodes();
    let Solution { plan, index, .. } = simulation.solve();
    let reason = &plan.unplaced.first()?.reason;
    let is_certain =
        |cause: &Cause| matches!(cause, Cause::Taint(_) | Cause::Label(_) | Cause::Limit(_));
    let is_certain =
        !matches!(reason, Reason::NoFit(all) if !all.iter().all(|it| is_certain(&it.1)));
    Some(index.describe(reason)).filter(|why| is_certain && !why.is_empty())
}

/// For each of the pod's node selector terms, an instance type of exactly the pod's size that has
/// every label that the pod asks for and the pool allows.
fn ideal_catalogue(pool: &Pool, pod: &Pod) -> Catalogue {
    let affinity = pod.spec.affinity.iter().flat_map(|it| &it.node_affinity.required);
    let terms = affinity.flat_map(|it| &it.terms).map(|term| &term.match_expressions[..]);
    let examples = |all: &Requirements| -> Labels {
        let required = all.iter().filter(|(_, it)| !it.matches(None));
        required.filter_map(|(key, it)| Some((key, it.example()?))).collect()
    };
    let ideal = |term: &[RequirementSpec]| {
        let mut both: Requirements = pool.template.requirements.iter().chain(term).collect();
        both.add_labels(&pool.claim_labels());
        both.add_labels(&pod.spec.node_selector);
        let mut labels = examples(&pool.requirements());
        labels.overlay(&examples(&both));
        let label = |key, default| labels.get(key).unwrap_or(default);
        let offering =
            Offering::new(label(names::ZONE, ""), label(keys::CAPACITY_TYPE, "on-demand"), 1.0);
        let name = label(names::INSTANCE_TYPE, "any");
        let mut it = InstanceType::new(name, pod.spec.requests.clone(), vec![offering]);
        it.labels = labels;
        it
    };
    Catalogue::new(terms.chain([&[][..]]).map(ideal).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{self, Fixture, claim_at, condition, node};

    #[test]
    fn a_pending_pod_is_explained_without_any_event() {
        let taken = [Pool::VALID, Pool::CLASS_READY, "Ready"].map(|it| condition(it, "True", 60));
        let any = || testing::pool("default", json!({"status": {"conditions": taken}}));
        let taint = json!({"key": "gpu", "effect": "NoSchedule"});
        let tainted = json!({"spec": {"template": {"spec": {"taints": [taint]}}}});
        let starting = |extra| claim_at(Stage::Launched, "a", extra);
        let small = json!({"status": {"allocatable": {"cpu": "1m"}}});
        let ready = claim_at(Stage::Initialized, "a", json!({}));
        for (objects, reason, part) in [
            (vec![any(), ready, node("a", json!({}))], "Nominated", "planned for a"),
            (vec![any(), starting(json!({}))], "Nominated", "planned for a"),
            (vec![testing::pool("default", tainted)], "FailedScheduling", "gpu:NoSchedule"),
            (vec![any(), starting(small)], "NotTaken", "none of the 1 claims in flight"),
            (vec![any()], "NotTaken", "may have been dropped"),
        ] {
            let pending = testing::pod("web", "", json!({}));
            let fixture = Fixture::new(objects.into_iter().chain([pending]));
            let found =
                fixture.snapshot(|at| blockers(at, at.view.unbound_pods().next().unwrap(), &[]));
            assert!(found[0].reason == reason && found[0].message.contains(part), "{found:?}");
        }
    }
}
