//! Simulates where the pods of leaving nodes go, now that their replacements have real Nodes.

use std::{collections::BTreeSet, sync::Arc};

use cluster_state::View;
use lifecycle_api::{Key, Namespace, Pod, storage::VolumeClaim};
use scheduling::Reason;

use crate::{
    hash::{HashMap, HashSet},
    runtime::Snapshot,
    simulation::{Demand, Simulation, Solution, Supply},
};

/// One simulation serves every replacement that waits for it.
#[derive(Default)]
pub(super) struct Fit {
    /// For each leaving claim, one of its pods that fits on no node.
    pub(super) unplaced: HashMap<Key, Arc<Pod>>,
    /// For each leaving claim, the claims that its pods fit on.
    pub(super) hosts: HashMap<Key, BTreeSet<Key>>,
    /// The claims that any pod fits on, pending ones included.
    pub(super) used: HashSet<Key>,
}

/// The pods that provisioning has planned for, and no pool to launch more nodes from.
pub(super) fn simulation(at: Snapshot<'_>) -> Simulation {
    simulation_of(at, Demand::gather(at, &HashMap::default()))
}

pub(super) fn simulation_of(at: Snapshot<'_>, mut demand: Demand) -> Simulation {
    let asking: HashSet<_> = demand.asking.drain(..).map(|claim| claim.key()).collect();
    demand.pods.retain(|(_, from)| !from.as_ref().is_some_and(|from| asking.contains(from)));
    demand.pods.iter_mut().for_each(|(it, _)| drop_unknown_constraints(at.view, &mut it.pod));
    Simulation::new(at, &Supply::default(), demand)
}

/// Volumes and Namespaces are cached only if provisioning runs in this process.
fn drop_unknown_constraints(view: &View, pod: &mut Arc<Pod>) {
    let is_cached = |name: &String| view.get::<VolumeClaim>(&pod.meta.namespace, name).is_some();
    if !pod.volume_claims.iter().all(is_cached) {
        Arc::make_mut(pod).volume_claims.clear();
    }
    if pod.spec.affinity.is_some()
        && view.all::<Namespace>().next().is_none()
        && let Some(affinity) = &mut Arc::make_mut(&mut Arc::make_mut(pod).spec).affinity
    {
        for terms in [&mut affinity.pod_affinity, &mut affinity.pod_anti_affinity] {
            terms.required.retain(|term| term.namespace_selector.is_none());
        }
    }
}

impl From<Solution> for Fit {
    fn from(Solution { plan, index, pods, .. }: Solution) -> Self {
        let mut fit = Self::default();
        // The other reasons are about the pod alone, and no other node would help.
        for unplaced in plan.unplaced.iter().filter(|it| matches!(it.reason, Reason::NoFit(_))) {
            if let Some((pod, Some(from))) = pods.get(unplaced.pod) {
                fit.unplaced.entry(from.clone()).or_insert_with(|| pod.clone());
            }
        }
        for placement in &plan.placements {
            let Some((_, Some(host))) = index.nodes.get(placement.node) else { continue };
            if let Some((_, Some(from))) = pods.get(placement.pod) {
                fit.hosts.entry(from.clone()).or_default().insert(host.key());
            }
            fit.used.insert(host.key());
        }
        fit
    }
}
