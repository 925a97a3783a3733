//! Kubernetes objects as plain JSON. The keys are spelled out here, not taken from Joiner's crates,
//! so that a mistake there cannot hide itself.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

pub(super) const FINALIZER: &str = "karpenter.sh/termination";
pub(super) const DISRUPTED_TAINT: &str = "karpenter.sh/disrupted";
pub(super) const DISRUPTION_MARK: &str = "joiner/disruption";
pub(super) const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
/// A label in a pool's template, whose value grows with each edit.
pub(super) const EDITION: &str = "soak.test/edition";
/// The instance types, with their CPUs. Each has as many GiB of memory.
pub(super) const SIZES: [(&str, u64); 2] = [("small", 2), ("large", 4)];

/// The kinds that the soak watches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Node,
    Pod,
    NodeClaim,
    Machine,
    NodePool,
    Provisioner,
}

impl Kind {
    pub(super) const ALL: [Self; 6] =
        [Self::Node, Self::Pod, Self::NodeClaim, Self::Machine, Self::NodePool, Self::Provisioner];

    pub(super) fn url(self) -> &'static str {
        match self {
            Self::Node => "/api/v1/nodes",
            Self::Pod => "/api/v1/namespaces/default/pods",
            Self::NodeClaim => "/apis/karpenter.sh/v1/nodeclaims",
            Self::Machine => "/apis/karpenter.sh/v1alpha5/machines",
            Self::NodePool => "/apis/karpenter.sh/v1/nodepools",
            Self::Provisioner => "/apis/karpenter.sh/v1alpha5/provisioners",
        }
    }

    pub(super) fn url_of(self, name: &str) -> String {
        format!("{}/{name}", self.url())
    }
}

/// Ways to look into an object. What is absent reads as empty.
pub(super) trait Object {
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

    /// The pool of a claim or a Node. No two of the soak's pools share a name.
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

/// A quantity that is a whole number, with a binary suffix or none. Zero if it is absent.
pub(super) fn amount(quantity: &Value) -> Option<u64> {
    let Some(text) = quantity.as_str() else {
        return if quantity.is_null() { Some(0) } else { quantity.as_u64() };
    };
    let units = [("Ki", 10), ("Mi", 20), ("Gi", 30), ("Ti", 40), ("", 0)];
    units
        .into_iter()
        .find_map(|(unit, shift)| Some(text.strip_suffix(unit)?.parse::<u64>().ok()? << shift))
}

pub(super) fn cpus_of(instance_type: &str) -> Option<u64> {
    SIZES.iter().find(|(name, _)| *name == instance_type).map(|(_, cpus)| *cpus)
}

/// The objects that exist at one moment.
#[derive(Debug, Clone, Default)]
pub(super) struct Objects([BTreeMap<String, Arc<Value>>; Kind::ALL.len()]);

impl Objects {
    /// Returns the version that was held before.
    pub(super) fn apply(
        &mut self,
        kind: Kind,
        object: &Arc<Value>,
        is_gone: bool,
    ) -> Option<Arc<Value>> {
        let held = &mut self.0[kind as usize];
        if is_gone {
            held.remove(object.name())
        } else {
            held.insert(object.name().into(), object.clone())
        }
    }

    pub(super) fn get(&self, kind: Kind, name: &str) -> Option<&Arc<Value>> {
        self.0[kind as usize].get(name)
    }

    pub(super) fn all(&self, kind: Kind) -> impl Iterator<Item = &Arc<Value>> {
        self.0[kind as usize].values()
    }

    pub(super) fn claims(&self) -> impl Iterator<Item = &Arc<Value>> {
        self.all(Kind::NodeClaim).chain(self.all(Kind::Machine))
    }

    pub(super) fn claims_of(&self, pool: &str) -> impl Iterator<Item = &Arc<Value>> {
        self.claims().filter(move |claim| claim.pool() == Some(pool))
    }

    pub(super) fn pools(&self) -> impl Iterator<Item = &Arc<Value>> {
        self.all(Kind::NodePool).chain(self.all(Kind::Provisioner))
    }

    pub(super) fn pool_of(&self, claim: &Value) -> Option<&Arc<Value>> {
        self.pools().find(|pool| claim.pool() == Some(pool.name()))
    }

    /// The pods on a Node that have not been told to stop.
    pub(super) fn pods_on(&self, node: &str) -> impl Iterator<Item = &Arc<Value>> {
        self.all(Kind::Pod).filter(move |pod| pod.host() == node && !pod.is_deleting())
    }
}
