//! DaemonSets, which give each suitable Node a pod that the scheduler then binds.

use std::time::Duration;

use joiner_checker::Object;
use serde_json::{Value, json};

use super::{
    MANAGER, names,
    pod::{from_template, selects, tolerates_all},
};
use crate::api::{ApiServer, Change, DeleteOptions, Store};

const AFFINITY: &str = "/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution";

pub(super) fn start(server: &ApiServer) {
    let keys = |store: &Store, change: &Change| {
        let is_lost = change.is_gone && change.object.controller()["kind"] == "DaemonSet";
        if is_lost || !change.is("pods") { names(store.all("daemonsets")) } else { Vec::new() }
    };
    server.control(&["daemonsets", "nodes", "pods"], keys, reconcile);
}

fn target(pod: &Value) -> &str {
    pod.at(AFFINITY).text("/nodeSelectorTerms/0/matchFields/0/values/0")
}

fn reconcile(store: &mut Store, name: &str) -> Option<Duration> {
    let set = store.get("daemonsets", name)?;
    let (pods, mut template) = (store.dependents_of(&set), from_template(&set));
    let added =
        [("not-ready", "NoExecute"), ("unreachable", "NoExecute"), ("unschedulable", "NoSchedule")];
    let added = added.map(|(key, effect)| {
        json!({"key": format!("node.kubernetes.io/{key}"), "operator": "Exists", "effect": effect})
    });
    template["spec"]["tolerations"] = [template.items("/spec/tolerations"), &added].concat().into();
    let needs_pod = |node: &Value| {
        pods.iter().all(|pod| target(pod) != node.name())
            && selects(&template, node)
            && tolerates_all(&template, node.items("/spec/taints"))
    };
    for node in names(store.all("nodes").filter(|it| needs_pod(it))) {
        let mut pod = template.clone();
        let term =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        *AFFINITY.split('/').skip(1).fold(&mut pod, |it, key| &mut it[key]) =
            json!({"nodeSelectorTerms": [term]});
        store.add(MANAGER, pod);
    }
    for pod in pods.iter().filter(|it| it.host().is_empty()) {
        if store.get("nodes", target(pod)).is_none() {
            store.delete(MANAGER, "pods", pod.name(), &DeleteOptions::default());
        }
    }
    None
}
