//! Builders and accessors for JSON objects.

use serde_json::{Value, json};

pub(crate) const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub(crate) const FINALIZER: &str = "karpenter.sh/termination";

/// What one API version calls things.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Version {
    pub(crate) name: &'static str,
    pub(crate) claims: &'static str,
    pub(crate) pools: &'static str,
    pub(crate) pool_label: &'static str,
    pub(crate) launched: &'static str,
    pub(crate) registered: &'static str,
    pub(crate) initialized: &'static str,
}

pub(crate) const V1: Version = Version {
    name: "v1",
    claims: "nodeclaims",
    pools: "nodepools",
    pool_label: "karpenter.sh/nodepool",
    launched: "Launched",
    registered: "Registered",
    initialized: "Initialized",
};

pub(crate) const V1ALPHA5: Version = Version {
    name: "v1alpha5",
    claims: "machines",
    pools: "provisioners",
    pool_label: "karpenter.sh/provisioner-name",
    launched: "MachineLaunched",
    registered: "MachineRegistered",
    initialized: "MachineInitialized",
};

pub(crate) const VERSIONS: [Version; 2] = [V1, V1ALPHA5];

/// The group and kind of a provider's node class.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Class(pub(crate) &'static str, pub(crate) &'static str);

pub(crate) const KWOK: Class = Class("karpenter.kwok.sh", "KWOKNodeClass");
pub(crate) const SIM: Class = Class("example.test", "SimNodeClass");
pub(crate) const FAKE: Class = Class("testing.joiner.internal", "FakeNodeClass");

impl Version {
    /// The name of the PoolState of `pool`.
    pub(crate) fn state_of(self, pool: &str) -> String {
        format!("{}.{pool}", self.pools.trim_end_matches('s'))
    }

    fn class_ref(self, Class(group, kind): Class) -> Value {
        if self == V1 {
            json!({"group": group, "kind": kind, "name": "default"})
        } else {
            json!({"apiVersion": format!("{group}/v1alpha1"), "kind": kind, "name": "default"})
        }
    }

    /// A claim of the pool `default` for any machine of the class `default`.
    pub(crate) fn claim(self, name: &str, class: Class) -> Value {
        let (kind, reference) = if self == V1 {
            ("NodeClaim", "nodeClassRef")
        } else {
            ("Machine", "machineTemplateRef")
        };
        json!({
            "apiVersion": format!("karpenter.sh/{}", self.name),
            "kind": kind,
            "metadata": {"name": name, "labels": {self.pool_label: "default"}},
            "spec": {reference: self.class_ref(class), "requirements": []},
        })
    }

    /// A pool of the class `default` that never removes a node.
    pub(crate) fn pool(self, name: &str, class: Class) -> Value {
        let class = self.class_ref(class);
        let (kind, spec) = if self == V1 {
            let template = json!({"spec": {"nodeClassRef": class, "requirements": []}});
            ("NodePool", json!({"template": template, "disruption": {"consolidateAfter": "Never"}}))
        } else {
            ("Provisioner", json!({"providerRef": class}))
        };
        json!({"apiVersion": format!("karpenter.sh/{}", self.name), "kind": kind, "metadata": {"name": name}, "spec": spec})
    }
}

/// `object` with `patch` merged in.
pub(crate) fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

pub(crate) fn taint(key: &str) -> Value {
    json!({"key": key, "effect": "NoSchedule"})
}

pub(crate) fn one_of(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

/// A Ready Node, as a machine with `provider_id` would register it. It has no kubelet.
pub(crate) fn booted(name: &str, provider_id: &str) -> Value {
    let resources = json!({"cpu": "2", "memory": "8Gi", "pods": "110"});
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name},
        "spec": {"providerID": provider_id},
        "status": {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

/// A pod that is bound to `node`, or pending if that is empty. The test plays its controller, whose
/// kind the garbage collector does not know, and accepts an outage.
pub(crate) fn pod(name: &str, node: &str) -> Value {
    let owner = json!({"apiVersion": "example.test/v1", "kind": "Test", "name": name, "uid": name, "controller": true});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}, "ownerReferences": [owner], "annotations": {SAFE_TO_EVICT: "true"}},
        "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]},
    })
}

/// A Deployment of one small pod that wants a node of `pool`.
pub(crate) fn workload(version: Version, pool: &str) -> Value {
    let labels = json!({"app": pool});
    let spec = json!({
        "nodeSelector": {version.pool_label: pool, "kubernetes.io/os": "linux"},
        "containers": [{"name": "main", "image": "none", "resources": {"requests": {"cpu": "500m"}}}],
    });
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": pool}, "spec": spec})
}

/// The text at `pointer`.
pub(crate) fn text<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object
        .pointer(pointer)
        .and_then(Value::as_str)
        .unwrap_or_else(|| panic!("no {pointer} in {object}"))
}

pub(crate) fn name(object: &Value) -> &str {
    text(object, "/metadata/name")
}

pub(crate) fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// The entries of the list at `pointer`; none if it is absent.
pub(crate) fn items<'a>(object: &'a Value, pointer: &str) -> &'a [Value] {
    object.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The condition of this type, or null.
pub(crate) fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(object, "/status/conditions")
        .iter()
        .find(|condition| condition["type"] == kind)
        .unwrap_or(&Value::Null)
}

pub(crate) fn is_true(object: &Value, kind: &str) -> bool {
    condition(object, kind)["status"] == "True"
}

/// Whether a claim of either API version is marked as drifted.
pub(crate) fn is_drifted(claim: &Value) -> bool {
    is_true(claim, "Drifted") || is_true(claim, "MachineDrifted")
}

pub(crate) fn taint_keys(node: &Value) -> Vec<&str> {
    items(node, "/spec/taints").iter().map(|taint| text(taint, "/key")).collect()
}

pub(crate) fn overlay(name: &str, requirements: &[Value], spec: Value) -> Value {
    let spec = with(json!({"requirements": requirements}), spec);
    json!({"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": name}, "spec": spec})
}

/// A CapacityBuffer for so many pods of a Deployment.
pub(crate) fn buffer(name: &str, deployment: &str, replicas: usize) -> Value {
    let of = json!({"apiGroup": "apps", "kind": "Deployment", "name": deployment});
    let spec = json!({"scalableRef": of, "replicas": replicas});
    json!({"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer", "metadata": {"name": name}, "spec": spec})
}

pub(crate) fn container(cpu: &str) -> Value {
    json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu}}})
}

/// A Deployment whose pods have the label `app`, stop at once, and have `spec` merged in.
pub(crate) fn deployment(name: &str, replicas: usize, cpu: &str, spec: Value) -> Value {
    let plain = json!({"containers": [container(cpu)], "terminationGracePeriodSeconds": 0});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": with(plain, spec)},
        },
    })
}

pub(crate) fn is_running(pod: &Value) -> bool {
    is_true(pod, "Ready") && !is_deleting(pod)
}

/// Whether a Node is deleting, or tainted for a disruption.
pub(crate) fn is_leaving(node: &Value) -> bool {
    is_deleting(node) || taint_keys(node).contains(&"karpenter.sh/disrupted")
}

/// A template Node of the group `team`, with its minimum, maximum and desired size.
pub(crate) fn group_template(team: &str, [min, max, desired]: [i32; 3]) -> Value {
    let count = |name, count: i32| {
        (format!("cluster-autoscaler.kwok.nodegroup/{name}-count"), count.to_string())
    };
    let counts =
        Value::from_iter([count("min", min), count("max", max), count("desired", desired)]);
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "template", "labels": {"team": team}, "annotations": counts},
        "status": {"capacity": {"cpu": "4", "memory": "16Gi"}},
    })
}

pub(crate) fn config_map(name: &str, key: &str, text: impl ToString) -> Value {
    let data = json!({key: text.to_string()});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}
