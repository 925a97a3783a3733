//! Deployments, which roll with a surge of a quarter, and their ReplicaSets.

use std::{
    cmp::Reverse,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use joiner_checker::Object;
use serde_json::{Value, json};

use super::{
    MANAGER,
    pod::{from_template, is_active, is_healthy, owned_by, replicas},
};
use crate::api::{ApiServer, DeleteOptions, Store};

pub(super) fn start(server: &ApiServer) {
    server.control_workload(("Deployment", "deployments"), "replicasets", roll);
    server.control_workload(("ReplicaSet", "replicasets"), "pods", scale);
}

fn roll(store: &mut Store, deployment: &Value) -> Option<Duration> {
    let mut template = deployment["spec"]["template"].clone();
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(template.to_string());
    let hash = format!("{:08x}", hash as u32);
    let name = format!("{}-{hash}", deployment.name());
    let current = store.get("replicasets", &name).or_else(|| {
        template["metadata"]["labels"]["pod-template-hash"] = hash.into();
        let metadata = json!({"name": name, "ownerReferences": owned_by(deployment)});
        let spec = json!({"replicas": 0, "template": template});
        store.add(MANAGER, json!({"kind": "ReplicaSet", "metadata": metadata, "spec": spec}))
    })?;
    let mut old = store.dependents_of(deployment);
    old.retain(|it| it.name() != name);
    let ready = |set: &Value| {
        replicas(set).min(set["status"]["readyReplicas"].as_u64().unwrap_or(0) as usize)
    };
    let mut resize = |set: &Value, size: usize| {
        store.merge(MANAGER, "replicasets", set.name(), &json!({"spec": {"replicas": size}}));
    };
    let (wanted, old_pods) = (replicas(deployment), old.iter().map(|it| replicas(it)).sum());
    let room = (wanted + wanted.div_ceil(4)).saturating_sub(old_pods);
    resize(&current, room.max(replicas(&current)).min(wanted));
    // Old pods go as far as the ready new ones allow, those that are not ready first.
    let mut keep = (wanted - wanted / 4).saturating_sub(ready(&current));
    old.sort_by_key(|it| Reverse(ready(it)));
    for set in old.iter().filter(|it| replicas(it) > 0) {
        resize(set, keep.min(replicas(set)));
        keep = keep.saturating_sub(replicas(set));
    }
    None
}

fn scale(store: &mut Store, set: &Value) -> Option<Duration> {
    let mut pods = store.dependents_of(set);
    let hash = set["spec"]["template"].label("pod-template-hash");
    for pod in pods.extract_if(.., |it| it.label("pod-template-hash") != hash) {
        store.merge(MANAGER, "pods", pod.name(), &json!({"metadata": {"ownerReferences": null}}));
    }
    pods.retain(|it| is_active(it));
    for _ in pods.len()..replicas(set) {
        store.add(MANAGER, from_template(set));
    }
    // The pods that have come furthest stay, and of those the oldest.
    pods.sort_by_key(|it| {
        (it.host().is_empty(), !it.is("Ready"), it.time("/metadata/creationTimestamp"))
    });
    for pod in pods.drain(replicas(set).min(pods.len())..) {
        store.delete(MANAGER, "pods", pod.name(), &DeleteOptions::default());
    }
    let ready = pods.iter().filter(|it| is_healthy(it)).count();
    store.merge(MANAGER, "replicasets", set.name(), &json!({"status": {"readyReplicas": ready}}));
    None
}
