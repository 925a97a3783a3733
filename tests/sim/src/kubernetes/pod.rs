//! What several stand-ins need to know about pods and Nodes.

use joiner_checker::{Object, thousandths};
use serde_json::{Value, json};

use crate::time::stamp;

/// Whether the pod counts towards its workload's replicas.
pub(crate) fn is_active(pod: &Value) -> bool {
    !pod.is_finished() && !pod.is_deleting()
}

pub(super) fn is_healthy(pod: &Value) -> bool {
    is_active(pod) && pod.is("Ready")
}

pub(super) fn replicas(workload: &Value) -> usize {
    workload["spec"]["replicas"].as_u64().unwrap_or(1) as usize
}

pub(super) fn owned_by(owner: &Value) -> Value {
    let (kind, version) = (&owner["kind"], &owner["apiVersion"]);
    json!([{"apiVersion": version, "kind": kind, "name": owner.name(), "uid": owner.uid(), "controller": true}])
}

/// A new pod of `workload`.
pub(super) fn from_template(workload: &Value) -> Value {
    let mut pod = workload["spec"]["template"].clone();
    pod["kind"] = "Pod".into();
    pod["metadata"]["generateName"] = format!("{}-", workload.name()).into();
    pod["metadata"]["ownerReferences"] = owned_by(workload);
    pod
}

/// In thousandths.
pub(crate) fn request(pod: &Value, resource: &str) -> u64 {
    let containers = pod.items("/spec/containers").iter();
    containers.filter_map(|it| thousandths(&it["resources"]["requests"][resource])).sum()
}

pub(super) fn toleration<'a>(pod: &'a Value, taint: &Value) -> Option<&'a Value> {
    pod.items("/spec/tolerations").iter().find(|it| {
        ["", taint.text("/effect")].contains(&it.text("/effect"))
            && ["", taint.text("/key")].contains(&it.text("/key"))
            && (it["operator"] == "Exists" || it.text("/value") == taint.text("/value"))
    })
}

pub(crate) fn tolerates_all(pod: &Value, taints: &[Value]) -> bool {
    taints.iter().all(|it| it["effect"] == "PreferNoSchedule" || toleration(pod, it).is_some())
}

/// Whether the Node meets a term of `selector`, or there is no selector.
pub(crate) fn matches_terms(selector: &Value, node: &Value) -> bool {
    let matches = |term: &Value| {
        node.meets(term.items("/matchExpressions"))
            && term.items("/matchFields").iter().all(|it| it.admits(Some(node.name())))
    };
    selector.is_null() || selector.items("/nodeSelectorTerms").iter().any(matches)
}

/// Whether the Node has the labels that the pod requires.
pub(crate) fn selects(pod: &Value, node: &Value) -> bool {
    let affinity =
        pod.at("/spec/affinity/nodeAffinity/requiredDuringSchedulingIgnoredDuringExecution");
    pod.entries("/spec/nodeSelector").all(|(key, value)| node.label(key) == value.as_str())
        && matches_terms(affinity, node)
}

/// The condition of this type, or null.
pub(crate) fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    object.items("/status/conditions").iter().find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

pub(crate) fn set_condition(object: &mut Value, kind: &str, status: &str, reason: &str) {
    if condition(object, kind)["status"] != status {
        let new = json!({"type": kind, "status": status, "reason": reason, "lastTransitionTime": stamp(0)});
        let others = object.items("/status/conditions").iter().filter(|it| it["type"] != kind);
        object["status"]["conditions"] = others.cloned().chain([new]).collect();
    }
}

/// Adds or removes a taint of a Node.
pub(crate) fn set_taint(node: &mut Value, key: &str, effect: &str, is_wanted: bool) {
    let is_it = |taint: &Value| taint["key"] == key && taint["effect"] == effect;
    if node.items("/spec/taints").iter().any(is_it) != is_wanted {
        let mut new = json!({"key": key, "effect": effect});
        if effect == "NoExecute" {
            new["timeAdded"] = stamp(0);
        }
        let others = node.items("/spec/taints").iter().filter(|it| !is_it(it));
        node["spec"]["taints"] = others.cloned().chain(is_wanted.then_some(new)).collect();
    }
}
