//! Pure rules that several controllers, or a controller and `explain`, must agree on.

pub(crate) mod availability;
pub(crate) mod bill;
pub(crate) mod blockers;
pub(crate) mod budget;
pub(crate) mod buffers;
pub(crate) mod cloud_labels;
pub(crate) mod consolidation;
pub(crate) mod controls;
pub(crate) mod deadline;
pub(crate) mod delete_first;
pub(crate) mod delete_reason;
pub(crate) mod drain;
pub(crate) mod generations;
pub(crate) mod history;
pub(crate) mod hooks;
pub(crate) mod interruption;
pub(crate) mod launch;
pub(crate) mod launch_backoff;
pub(crate) mod limits;
pub(crate) mod moves;
pub(crate) mod pause;
pub(crate) mod planned_pods;
pub(crate) mod pool_conditions;
pub(crate) mod replacement;
pub(crate) mod restore;
pub(crate) mod roll;
pub(crate) mod steering;
pub(crate) mod template_metadata;
pub(crate) mod volumes;
pub(crate) mod workloads;

use std::sync::Arc;

use cluster_state::View;
use fastrand::Rng;
use lifecycle_api::{Claim, Node, Pod, Pool};

/// The claim's Node, if it has exactly one.
pub(crate) fn only_node<'a>(view: &'a View, claim: &'a Claim) -> Option<&'a Arc<Node>> {
    let mut nodes = view.nodes_of(claim);
    nodes.next().filter(|_| nodes.next().is_none())
}

/// The pods that are bound to the claim's Nodes.
pub(crate) fn pods_of<'a>(view: &'a View, claim: &'a Claim) -> impl Iterator<Item = &'a Arc<Pod>> {
    view.nodes_of(claim).flat_map(|node| view.pods_on(&node.meta.name))
}

/// Whether the claim's node runs a pod that would need another node.
pub(crate) fn has_workload(view: &View, claim: &Claim) -> bool {
    pods_of(view, claim).any(|pod| pod.is_reschedulable())
}

/// A name for a new claim of `pool`.
pub(crate) fn generate_name(pool: &Pool, random: &mut Rng) -> String {
    // Kubernetes' alphabet for generated names. It has no vowels, so it spells no words.
    let letter = || random.choice(b"bcdfghjklmnpqrstvwxz2456789").map(|it| char::from(*it));
    format!("{}-{}", pool.meta.name, std::iter::from_fn(letter).take(7).collect::<String>())
}
