//! Reads Kubernetes objects as plain JSON.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

/// The kinds that the rules are about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "they have Kubernetes' and Karpenter's names")]
pub enum Kind {
    Node,
    Pod,
    NodeClaim,
    Machine,
    NodePool,
    Provisioner,
    PodDisruptionBudget,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 7] = [
        Self::Node,
        Self::Pod,
        Self::NodeClaim,
        Self::Machine,
        Self::NodePool,
        Self::Provisioner,
        Self::PodDisruptionBudget,
    ];

    /// Where its objects are. Namespaced ones are in `default`.
    pub fn url(self) -> &'static str {
        match self {
            Self::Node => "/api/v1/nodes",
            Self::Pod => "/api/v1/namespaces/default/pods",
            Self::NodeClaim => "/apis/karpenter.sh/v1/nodeclaims",
            Self::Machine => "/apis/karpenter.sh/v1alpha5/machines",
            Self::NodePool => "/apis/karpenter.sh/v1/nodepools",
            Self::Provisioner => "/apis/karpenter.sh/v1alpha5/provisioners",
            Self::PodDisruptionBudget => "/apis/policy/v1/namespaces/default/poddisruptionbudgets",
        }
    }

    /// Where one object is.
    pub fn url_of(self, name: &str) -> String {
        format!("{}/{name}", self.url())
    }

    /// The name of its resource.
    pub fn plural(self) -> &'static str {
        self.url().rsplit('/').next().unwrap_or_default()
    }
}

/// Ways to look into an object. What is absent reads as empty.
pub trait Object {
    /// The object itself.
    fn json(&self) -> &Value;

    /// The value at a path such as `/spec/taints`. Unlike `Value::pointer` it allocates nothing.
    fn at(&self, path: &str) -> &Value {
        path.split('/').skip(1).fold(self.json(), |parent, key| match parent {
            Value::Array(items) => {
                key.parse().ok().and_then(|at: usize| items.get(at)).unwrap_or(&Value::Null)
            }
            _ => &parent[key],
        })
    }

    /// The text at `path`.
    fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    /// The list at `path`.
    fn items(&self, path: &str) -> &[Value] {
        self.at(path).as_array().map_or(&[], Vec::as_slice)
    }

    /// The entries of the map at `path`.
    fn entries(&self, path: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.at(path).as_object().into_iter().flatten()
    }

    /// The time at `path`.
    fn time(&self, path: &str) -> Option<Timestamp> {
        self.at(path).as_str()?.parse().ok()
    }

    /// The duration at `path`, which is text such as `720h` or a number of seconds.
    fn duration(&self, path: &str) -> Option<SignedDuration> {
        let value = self.at(path);
        value.as_i64().map(SignedDuration::from_secs).or_else(|| value.as_str()?.parse().ok())
    }

    /// Its name.
    fn name(&self) -> &str {
        self.json()["metadata"]["name"].as_str().unwrap_or_default()
    }

    /// Its UID.
    fn uid(&self) -> &str {
        self.json()["metadata"]["uid"].as_str().unwrap_or_default()
    }

    /// One etcd holds every kind, so these order the changes of all kinds.
    fn revision(&self) -> u64 {
        self.text("/metadata/resourceVersion").parse().unwrap_or_default()
    }

    /// The value of a label.
    fn label(&self, key: &str) -> Option<&str> {
        self.json()["metadata"]["labels"][key].as_str()
    }

    /// The value of an annotation.
    fn annotation(&self, key: &str) -> Option<&str> {
        self.json()["metadata"]["annotations"][key].as_str()
    }

    /// Whether its deletion has begun.
    fn is_deleting(&self) -> bool {
        !self.json()["metadata"]["deletionTimestamp"].is_null()
    }

    /// Whether it has this finalizer.
    fn has_finalizer(&self, name: &str) -> bool {
        self.items("/metadata/finalizers").iter().any(|held| held == name)
    }

    /// Whether a Node has a taint with this key.
    fn has_taint(&self, key: &str) -> bool {
        self.items("/spec/taints").iter().any(|taint| taint["key"] == key)
    }

    /// Whether this condition is True.
    fn is(&self, condition: &str) -> bool {
        let conditions = self.items("/status/conditions");
        conditions.iter().any(|it| it["type"] == condition && it["status"] == "True")
    }

    /// The pool of a claim or a Node. No two pools share a name.
    fn pool(&self) -> Option<&str> {
        self.label("karpenter.sh/nodepool").or_else(|| self.label("karpenter.sh/provisioner-name"))
    }

    /// The Node of a pod.
    fn host(&self) -> &str {
        self.json()["spec"]["nodeName"].as_str().unwrap_or_default()
    }

    /// The reference to the owner that controls it, or null.
    fn controller(&self) -> &Value {
        let mut owners = self.items("/metadata/ownerReferences").iter();
        owners.find(|it| it["controller"] == true).unwrap_or(&Value::Null)
    }

    /// Whether a pod has ended for good.
    fn is_finished(&self) -> bool {
        matches!(self.json()["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
    }

    /// Whether a pod is one that a machine is kept for: neither finished nor a daemon.
    fn is_workload(&self) -> bool {
        !self.is_finished() && self.controller()["kind"] != "DaemonSet"
    }

    /// Whether this label selector selects `object`.
    fn selects(&self, object: &Value) -> bool {
        self.entries("/matchLabels").all(|(key, value)| object.label(key) == value.as_str())
            && object.meets(self.items("/matchExpressions"))
    }

    /// Whether its labels meet all of these requirements.
    fn meets(&self, requirements: &[Value]) -> bool {
        requirements.iter().all(|it| it.admits(self.label(it.text("/key"))))
    }

    /// Whether this requirement is met by `value`.
    fn admits(&self, value: Option<&str>) -> bool {
        let is_listed = self.items("/values").iter().any(|it| it.as_str() == value);
        match self.text("/operator") {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "DoesNotExist" => value.is_none(),
            _ => value.is_some(),
        }
    }
}

impl Object for Value {
    fn json(&self) -> &Value {
        self
    }
}

/// A quantity in thousandths, if it is a whole number with a common suffix. Zero if it is absent.
pub fn thousandths(quantity: &Value) -> Option<u64> {
    let Some(text) = quantity.as_str() else {
        return if quantity.is_null() { Some(0) } else { Some(quantity.as_u64()? * 1000) };
    };
    let (digits, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let unit = match suffix {
        "m" => 1,
        "" => 1000,
        "k" => 1_000_000,
        "Ki" => 1000 << 10,
        "Mi" => 1000 << 20,
        "Gi" => 1000 << 30,
        "Ti" => 1000 << 40,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(unit)
}

/// A quantity that is a whole number. Zero if it is absent.
pub fn amount(quantity: &Value) -> Option<u64> {
    thousandths(quantity).filter(|it| it % 1000 == 0).map(|it| it / 1000)
}

/// A count, or a percentage of `total` that is rounded up.
pub fn count_or_share(value: &Value, total: u64) -> Option<u64> {
    match value.as_str().and_then(|it| it.strip_suffix('%')) {
        Some(percent) => Some((percent.parse::<u64>().ok()? * total).div_ceil(100)),
        None => amount(value).filter(|_| !value.is_null()),
    }
}
