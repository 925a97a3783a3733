//! Says whether some healthy pool could serve a pod, without Joiner's solver. In doubt it says no.

use joiner_checker::{
    Object,
    keys::{INSTANCE_TYPE, POOL_LABEL, ZONE},
    pool_spec,
};
use serde_json::{Value, json};

use super::{World, workloads::DAEMON_MILLICPUS};
use crate::{
    api::Store,
    cloud::catalogue::{ZONES, cpus_of},
    kubernetes::{
        affinities_of,
        pod::{matches_terms, request, selects, tolerates_all},
    },
};

impl World {
    /// One Node for each offering that a healthy pool could buy now, within its limits.
    pub(super) fn possible_nodes(&self, store: &Store) -> Vec<Value> {
        let catalogue = self.cloud.catalogue();
        let (checker, mut nodes) = (self.journal.checker(), Vec::new());
        let pools = store.all("nodepools").chain(store.all("provisioners"));
        for pool in
            pools.filter(|it| it["spec"]["replicas"].is_null() && !checker.is_flawed(it.name()))
        {
            let template = pool_spec::template(pool);
            for choice in catalogue.choices().filter(|it| it.offering.is_in_stock()) {
                if template
                    .items("/requirements")
                    .iter()
                    .all(|it| it.admits(choice.label(it.text("/key"))))
                    && checker.exceeded(pool, &[cpus_of(&choice.instance_type.name)]).is_none()
                {
                    let mut node = json!({"metadata": {"labels": choice.labels()}, "spec": {"taints": template["taints"]}});
                    node["metadata"]["labels"][POOL_LABEL] = pool.name().into();
                    nodes.push(node);
                }
            }
        }
        nodes
    }
}

pub(super) fn could_serve(store: &Store, possible: &[Value], pod: &Value) -> bool {
    let Some(volumes) = affinities_of(store, pod) else { return false };
    let suits = |node: &&Value| {
        // A machine may have a tenth less than is listed.
        let millicpus = cpus_of(node.label(INSTANCE_TYPE).unwrap_or_default()) * 900;
        request(pod, "cpu") + DAEMON_MILLICPUS <= millicpus
            && selects(pod, node)
            && tolerates_all(pod, node.items("/spec/taints"))
            && volumes.iter().all(|it| matches_terms(it, node))
    };
    let serves = |zone| possible.iter().filter(suits).any(|it| it.label(ZONE) == Some(zone));
    // A spread may allow only one zone, and any of them.
    match pod.items("/spec/topologySpreadConstraints") {
        [] => ZONES.into_iter().any(serves),
        _ => ZONES.into_iter().all(serves),
    }
}
