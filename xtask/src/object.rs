//! Reads Kubernetes objects as plain JSON.

use serde_json::Value;

/// The kinds that the tasks watch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Node,
    Pod,
    NodeClaim,
    Machine,
    NodePool,
    Provisioner,
}

impl Kind {
    pub(crate) const ALL: [Self; 6] =
        [Self::Node, Self::Pod, Self::NodeClaim, Self::Machine, Self::NodePool, Self::Provisioner];

    pub(crate) fn url(self) -> &'static str {
        match self {
            Self::Node => "/api/v1/nodes",
            Self::Pod => "/api/v1/namespaces/default/pods",
            Self::NodeClaim => "/apis/karpenter.sh/v1/nodeclaims",
            Self::Machine => "/apis/karpenter.sh/v1alpha5/machines",
            Self::NodePool => "/apis/karpenter.sh/v1/nodepools",
            Self::Provisioner => "/apis/karpenter.sh/v1alpha5/provisioners",
        }
    }

    pub(crate) fn url_of(self, name: &str) -> String {
        format!("{}/{name}", self.url())
    }
}

/// Ways to look into an object. What is absent reads as empty.
pub(crate) trait Object {
    fn json(&self) -> &Value;

    fn text(&self, pointer: &str) -> &str {
        self.json().pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn items(&self, pointer: &str) -> &[Value] {
        self.json().pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    fn name(&self) -> &str {
        self.json()["metadata"]["name"].as_str().unwrap_or_default()
    }

    fn uid(&self) -> &str {
        self.json()["metadata"]["uid"].as_str().unwrap_or_default()
    }

    /// One etcd holds every kind, so these order the changes of all kinds.
    fn revision(&self) -> u64 {
        self.text("/metadata/resourceVersion").parse().unwrap_or_default()
    }

    fn label(&self, key: &str) -> Option<&str> {
        self.json()["metadata"]["labels"][key].as_str()
    }

    fn annotation(&self, key: &str) -> Option<&str> {
        self.json()["metadata"]["annotations"][key].as_str()
    }

    fn is_deleting(&self) -> bool {
        !self.json()["metadata"]["deletionTimestamp"].is_null()
    }

    fn has_finalizer(&self, name: &str) -> bool {
        self.items("/metadata/finalizers").iter().any(|held| held == name)
    }

    fn has_taint(&self, key: &str) -> bool {
        self.items("/spec/taints").iter().any(|taint| taint["key"] == key)
    }

    fn is(&self, condition: &str) -> bool {
        let conditions = self.items("/status/conditions");
        conditions.iter().any(|it| it["type"] == condition && it["status"] == "True")
    }

    /// The pool of a claim or a Node. No two of a task's pools share a name.
    fn pool(&self) -> Option<&str> {
        self.label("karpenter.sh/nodepool").or_else(|| self.label("karpenter.sh/provisioner-name"))
    }

    /// The Node of a pod.
    fn host(&self) -> &str {
        self.json()["spec"]["nodeName"].as_str().unwrap_or_default()
    }
}

impl Object for Value {
    fn json(&self) -> &Value {
        self
    }
}
