//! The objects that the scenarios create.

use anyhow::Result;
use jiff::Timestamp;
use joiner_checker::Object;
use serde_json::{Value, json};

const NODE: &str = include_str!("../../testdata/node.json");
const POD: &str = include_str!("../../testdata/pod.json");

pub(super) const CLUSTER_ID: &str = "bench";
pub(super) const POOL: &str = "default";
pub(super) const HASH: &str = "karpenter.sh/nodepool-hash";
pub(super) const FINALIZER: &str = "karpenter.sh/termination";
pub(super) const PODS_PER_NODE: usize = 10;
/// The type in kwok's catalogue that has the size of the Node in the test data.
const INSTANCE_TYPE: &str = "s-16x-amd64-linux";

/// The pool never disrupts, so no subject removes what a scenario has made.
pub(super) const CLASS_AND_POOL: &str = "
{apiVersion: karpenter.kwok.sh/v1alpha1, kind: KWOKNodeClass, metadata: {name: default}}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: default}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.kwok.sh, kind: KWOKNodeClass, name: default}
      expireAfter: Never
      requirements:
        - {key: kubernetes.io/os, operator: In, values: [linux]}
        - {key: kubernetes.io/arch, operator: In, values: [amd64]}
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
  disruption: {consolidationPolicy: WhenEmpty, consolidateAfter: Never}
";

pub(super) fn claim_name(index: usize) -> String {
    format!("claim-{index:06}")
}

pub(super) fn node_name(claim: &str) -> String {
    format!("kwok-{claim}")
}

pub(super) fn pod_name(index: usize) -> String {
    format!("shop-{index:07}")
}

/// The Node of the bound pod with this index.
pub(super) fn host_of(index: usize) -> String {
    node_name(&claim_name(index / PODS_PER_NODE))
}

pub(super) fn provider_id(claim: &Value) -> String {
    // The one form that both subjects read.
    format!("kwok://{}", node_name(claim.name()))
}

pub(super) fn owners(owner: &Value) -> Value {
    json!([{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"],
        "name": owner.name(), "uid": owner.uid(), "blockOwnerDeletion": true,
    }])
}

fn overlay(map: &mut Value, entries: &Value) {
    for (key, value) in entries.as_object().into_iter().flatten() {
        map[key] = value.clone();
    }
}

/// A claim as a provisioner makes it.
pub(super) fn claim(pool: &Value, index: usize) -> Value {
    let mut spec = pool["spec"]["template"]["spec"].clone();
    let of_type = json!({"key": "node.kubernetes.io/instance-type", "operator": "In", "values": [INSTANCE_TYPE]});
    spec["requirements"] = [spec.items("/requirements"), &[of_type]].concat().into();
    spec["resources"] = json!({"requests": {"cpu": "3", "memory": "6Gi", "pods": "10"}});
    let version = format!("{HASH}-version");
    let hashes = [HASH, &version].into_iter();
    let annotations: Value = hashes.filter_map(|key| Some((key, pool.annotation(key)?))).collect();
    json!({
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {
            "name": claim_name(index),
            "labels": {"karpenter.sh/nodepool": POOL, "karpenter.kwok.sh/kwoknodeclass": "default"},
            "annotations": annotations,
            "ownerReferences": owners(pool),
        },
        "spec": spec,
    })
}

/// What a launch finds out about the machine.
pub(super) fn launch_labels() -> Value {
    json!({
        "node.kubernetes.io/instance-type": INSTANCE_TYPE,
        "topology.kubernetes.io/zone": "test-zone-a",
        "karpenter.sh/capacity-type": "on-demand",
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/os": "linux",
        "karpenter.kwok.sh/instance-cpu": "16",
        "karpenter.kwok.sh/instance-family": "s",
        "karpenter.kwok.sh/instance-memory": "64Gi",
        "karpenter.kwok.sh/instance-size": "16",
    })
}

pub(super) fn capacity() -> Value {
    json!({"cpu": "16", "memory": "64Gi", "pods": "256", "ephemeral-storage": "20Gi"})
}

/// The status of a claim whose conditions in `reached` are true, and whose others are unknown.
pub(super) fn claim_status(claim: &Value, reached: &[&str]) -> Value {
    let now = format!("{:.0}", Timestamp::now());
    let open = ["Launched", "Registered", "Initialized", "Ready"];
    let open = open.iter().filter(|kind| !reached.contains(kind)).map(|it| (it, "Unknown"));
    let conditions = reached.iter().map(|it| (it, "True")).chain(open).map(|(kind, status)| {
        json!({"type": kind, "status": status, "reason": kind, "message": "",
               "lastTransitionTime": now, "observedGeneration": 1})
    });
    json!({
        "providerID": provider_id(claim),
        "nodeName": node_name(claim.name()),
        "capacity": capacity(),
        "allocatable": capacity(),
        "conditions": conditions.collect::<Vec<_>>(),
    })
}

/// An initialized claim. Its status needs a separate write.
pub(super) fn steady_claim(pool: &Value, index: usize) -> Value {
    let mut claim = claim(pool, index);
    claim["status"] = claim_status(&claim, &["Launched", "Registered", "Initialized", "Ready"]);
    claim["metadata"]["finalizers"] = json!([FINALIZER]);
    overlay(&mut claim["metadata"]["labels"], &launch_labels());
    claim
}

/// The Node of a stored [`steady_claim`].
pub(super) fn steady_node(claim: &Value) -> Result<Value> {
    let mut node: Value = serde_json::from_str(&NODE.replace("NAME", &node_name(claim.name())))?;
    node["spec"]["providerID"] = provider_id(claim).into();
    let metadata = &mut node["metadata"];
    metadata["finalizers"] = json!([FINALIZER]);
    metadata["ownerReferences"] = owners(claim);
    let labels = json!({"karpenter.sh/registered": "true", "karpenter.sh/initialized": "true",
                        "joiner/claim-uid": claim.uid()});
    let annotations = json!({"kwok.x-k8s.io/node": "fake", "joiner/cluster-id": CLUSTER_ID,
                             "joiner/claim-uid": claim.uid()});
    for (map, own) in [("labels", labels), ("annotations", annotations)] {
        overlay(&mut metadata[map], &claim["metadata"][map]);
        overlay(&mut metadata[map], &own);
    }
    Ok(node)
}

/// A pod of one of `workloads`. Ten of them fill their Node, so consolidation finds no move.
pub(super) fn steady_pod(index: usize, workloads: usize) -> Result<Value> {
    let mut pod = bound_pod(index)?;
    pod["metadata"]["labels"]["app"] = workload_name(index % workloads).into();
    pod["spec"]["containers"][0]["resources"] =
        json!({"requests": {"cpu": "1500m", "memory": "6Gi"}});
    Ok(pod)
}

pub(super) fn workload_name(index: usize) -> String {
    format!("shop-{index:04}")
}

pub(super) fn bound_pod(index: usize) -> Result<Value> {
    let node = host_of(index);
    Ok(serde_json::from_str(&POD.replace("NAME", &pod_name(index)).replace("NODE", &node))?)
}

/// Thirty sizes in turn, so that the choice of instance types matters.
pub(super) fn pending_pod(index: usize) -> Result<Value> {
    let mut pod = bound_pod(index)?;
    pod["spec"]["nodeName"] = Value::Null;
    pod["spec"]["containers"][0]["resources"] = json!({"requests": requests(index, index / 5)});
    Ok(pod)
}

/// One of the sizes in Karpenter's scheduling benchmark.
pub(super) fn requests(cpu_choice: usize, memory_choice: usize) -> Value {
    let cpu = [100, 250, 500, 1000, 1500][cpu_choice % 5];
    let memory = [100, 256, 512, 1024, 2048, 4096][memory_choice % 6];
    json!({"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")})
}
