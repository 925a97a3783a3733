//! Decides which object counts a pod, so that the output of `kubectl get` counts each pod once.

use std::collections::HashSet;

use lifecycle_core::Meta;

/// A kind, a namespace and a name.
pub(crate) type Identity = (String, String, String);

/// The kinds whose pods a plan can make.
pub(crate) const WORKLOADS: [&str; 7] = [
    "Deployment",
    "ReplicaSet",
    "ReplicationController",
    "StatefulSet",
    "DaemonSet",
    "Job",
    "CronJob",
];

pub(crate) fn identity(kind: &str, namespace: &str, name: &str) -> Identity {
    (kind.into(), namespace.into(), name.into())
}

#[derive(Debug, PartialEq)]
pub(crate) enum Counted {
    Itself,
    /// Its controller is in the input, or it needs no new node.
    Not,
    /// It stands for this DaemonSet, which is not in the input.
    AsDaemonSet(String),
}

/// `given` has every object of the input.
pub(crate) fn counted(meta: &Meta, given: &HashSet<Identity>) -> Counted {
    let Some(owner) = meta.owners.iter().find(|owner| owner.controller == Some(true)) else {
        return Counted::Itself;
    };
    let is_given = |kind, name| given.contains(&identity(kind, &meta.namespace, name));
    // `kubectl get deployments,pods` lacks the ReplicaSet between the two.
    let hash = meta.labels.get("pod-template-hash").filter(|_| owner.kind == "ReplicaSet");
    let deployment = hash.and_then(|hash| owner.name.strip_suffix(hash)?.strip_suffix('-'));
    match owner.kind.as_str() {
        kind if WORKLOADS.contains(&kind) && is_given(kind, &owner.name) => Counted::Not,
        _ if deployment.is_some_and(|name| is_given("Deployment", name)) => Counted::Not,
        // A static pod belongs to its Node, and a pod that is being deleted has a successor.
        kind if kind == "Node" || meta.is_deleting() => Counted::Not,
        "DaemonSet" => Counted::AsDaemonSet(owner.name.clone()),
        _ => Counted::Itself,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_skipped_only_if_something_else_counts_it() {
        let given = [("Deployment", "web"), ("DaemonSet", "agent"), ("Rollout", "canary")];
        let given = given.map(|(kind, name)| identity(kind, "a", name)).into();
        for (namespace, kind, name, expected) in [
            ("a", "ReplicaSet", "web-5d4", Counted::Not),
            ("b", "ReplicaSet", "web-5d4", Counted::Itself),
            ("a", "ReplicaSet", "web-api-5d4", Counted::Itself),
            ("a", "StatefulSet", "web", Counted::Itself),
            ("a", "Rollout", "canary", Counted::Itself),
            ("a", "DaemonSet", "agent", Counted::Not),
            ("a", "DaemonSet", "logs", Counted::AsDaemonSet("logs".into())),
            ("a", "Node", "master", Counted::Not),
        ] {
            let owners = json!([{"kind": kind, "name": name, "controller": true}]);
            let labels = json!({"pod-template-hash": "5d4"});
            let meta = json!({"namespace": namespace, "labels": labels, "ownerReferences": owners});
            assert_eq!(counted(&serde_json::from_value(meta).unwrap(), &given), expected, "{name}");
        }
    }
}
