//! The objects of a namespace that decide whether it can take one more pod, and keep an old one.

use lifecycle_core::{Labels, Meta, Quantity, Resources};
use serde::Deserialize;

use crate::PodSpec;

/// A Service.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Service {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: ServiceSpec,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ServiceSpec {
    selector: Labels,
}

impl Service {
    /// The value that its pods must have for the label `key`.
    pub fn selects_by(&self, key: &str) -> Option<&str> {
        self.spec.selector.get(key)
    }
}

/// A ResourceQuota.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ResourceQuota {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: QuotaSpec,
    status: QuotaStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct QuotaSpec {
    hard: Resources,
    scopes: Vec<String>,
    scope_selector: ScopeSelector,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ScopeSelector {
    match_expressions: Vec<Scope>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scope {
    scope_name: String,
    operator: String,
    values: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct QuotaStatus {
    used: Resources,
}

impl ResourceQuota {
    /// How many more pods with this spec it admits.
    pub fn room_for(&self, pod: &PodSpec) -> u64 {
        let need = |name: &str| match name.split_once('.') {
            _ if name == "count/pods" => Quantity::whole(1),
            Some(("limits", name)) => pod.limits.amount(name),
            Some(("requests", name)) => pod.requests.amount(name),
            _ => pod.requests.amount(name),
        };
        let each = self.spec.hard.entries().filter_map(|(name, hard)| {
            let left = (*hard - self.status.used.amount(name)).millis().max(0);
            u64::try_from(left.checked_div(need(name).millis())?).ok()
        });
        each.min().filter(|_| self.applies_to(pod)).unwrap_or(u64::MAX)
    }

    /// Only a Deployment's pods and a buffer's are asked about, and those have no deadline.
    fn applies_to(&self, pod: &PodSpec) -> bool {
        let is_best_effort = ["cpu", "memory"].iter().all(|it| pod.requests.amount(it).is_zero());
        let covers = |scope: &str, operator: &str, values: &[String]| match (scope, operator) {
            ("Terminating" | "VolumeAttributesClass", _) => false,
            ("BestEffort", _) => is_best_effort,
            ("NotBestEffort", _) => !is_best_effort,
            ("PriorityClass", "In") => values.contains(&pod.priority_class),
            ("PriorityClass", "NotIn") => !values.contains(&pod.priority_class),
            ("PriorityClass", _) => pod.priority_class.is_empty() == (operator == "DoesNotExist"),
            _ => true,
        };
        let mut selected = self.spec.scope_selector.match_expressions.iter();
        self.spec.scopes.iter().all(|it| covers(it, "Exists", &[]))
            && selected.all(|it| covers(&it.scope_name, &it.operator, &it.values))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::Pod;

    #[test]
    fn a_quota_admits_what_its_scarcest_resource_allows() {
        let resources = json!({"requests": {"cpu": "500m"}, "limits": {"cpu": "2"}});
        let pod: Pod =
            from_value(json!({"spec": {"containers": [{"resources": resources}]}})).unwrap();
        let high = json!({"scopeName": "PriorityClass", "operator": "In", "values": ["high"]});
        for (spec, room) in [
            (json!({"hard": {"pods": "3"}}), 2),
            (json!({"hard": {"count/pods": "3", "requests.cpu": "1"}}), 1),
            (json!({"hard": {"cpu": "2"}}), 4),
            (json!({"hard": {"limits.cpu": "3"}}), 0),
            (json!({"hard": {"services": "0", "requests.storage": "0"}}), u64::MAX),
            (json!({"hard": {"pods": "0"}, "scopes": ["BestEffort"]}), u64::MAX),
            (
                json!({"hard": {"pods": "0"}, "scopeSelector": {"matchExpressions": [high]}}),
                u64::MAX,
            ),
        ] {
            let used = json!({"pods": "1", "requests.cpu": "500m", "limits.cpu": "2"});
            let quota: ResourceQuota =
                from_value(json!({"spec": spec, "status": {"used": used}})).unwrap();
            assert_eq!(quota.room_for(&pod.spec), room, "{spec}");
        }
    }
}
