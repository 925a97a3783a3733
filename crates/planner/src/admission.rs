//! Gives a pod the defaults that the API server's admission plugins would give it.

use std::{collections::HashMap, sync::Arc};

use anyhow::Result;
use cloudprovider::manifests::Object;
use lifecycle_api::Pod;
use lifecycle_core::{Labels, Resources, Toleration};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::limits::Limits;

#[derive(Default)]
pub(crate) struct Admission {
    /// The requests that each namespace's LimitRanges give to containers.
    requests: HashMap<String, Resources>,
    runtimes: HashMap<String, RuntimeClass>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LimitRange {
    spec: LimitRangeSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct LimitRangeSpec {
    limits: Vec<LimitRangeItem>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LimitRangeItem {
    r#type: String,
    default_request: Resources,
    default: Resources,
    max: Resources,
    min: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RuntimeClass {
    overhead: Overhead,
    scheduling: Scheduling,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Overhead {
    pod_fixed: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scheduling {
    node_selector: Labels,
    tolerations: Vec<Toleration>,
}

/// The field `key` of `parent`, which becomes an object if it is not one.
pub(crate) fn field<'v>(parent: &'v mut Value, key: &str) -> &'v mut Value {
    if !parent.is_object() {
        *parent = json!({});
    }
    &mut parent[key]
}

impl Admission {
    pub(crate) fn add_limit_range(
        &mut self,
        namespace: &str,
        object: &Object,
        limits: &mut Limits,
    ) -> Result<()> {
        let (range, mut requests): (LimitRange, _) = (object.decode()?, Resources::new());
        for item in range.spec.limits.iter().filter(|item| item.r#type == "Container") {
            // Each of these is the default of the next.
            for amounts in [&item.min, &item.max, &item.default, &item.default_request] {
                limits.add_resources(amounts)?;
                requests.overlay(amounts);
            }
        }
        let earlier = self.requests.entry(namespace.into()).or_default();
        requests.overlay(earlier);
        *earlier = requests;
        Ok(())
    }

    pub(crate) fn add_runtime_class(&mut self, object: &Object) -> Result<()> {
        self.runtimes.insert(object.name().into(), object.decode()?);
        Ok(())
    }

    /// Applies the namespace's LimitRanges. A container's own limit comes before their defaults.
    pub(crate) fn default_requests(&self, namespace: &str, template: &mut Value) {
        let Some(defaults) = self.requests.get(namespace) else { return };
        for list in ["/spec/containers", "/spec/initContainers"] {
            let containers = template.pointer_mut(list).and_then(Value::as_array_mut);
            for resources in containers.into_iter().flatten().map(|it| field(it, "resources")) {
                for (name, amount) in defaults.entries() {
                    if resources["requests"][name].is_null() && resources["limits"][name].is_null()
                    {
                        *field(field(resources, "requests"), name) = json!(amount);
                    }
                }
            }
        }
    }

    /// Applies the RuntimeClass that `template` names to `pod`, which was read from it.
    pub(crate) fn apply_runtime_class(&self, template: &Value, pod: &mut Pod) {
        let name = template["spec"]["runtimeClassName"].as_str();
        let Some(class) = name.and_then(|name| self.runtimes.get(name)) else { return };
        let spec = Arc::make_mut(&mut pod.spec);
        // A pod that comes from a cluster has the overhead already.
        if template["spec"]["overhead"].is_null() {
            spec.requests.add(&class.overhead.pod_fixed);
        }
        spec.node_selector.overlay(&class.scheduling.node_selector);
        spec.tolerations.extend_from_slice(&class.scheduling.tolerations);
    }
}
