//! Tables for the provider's decisions, and the objects that they start from.

mod machines;
mod types;

use std::{sync::Arc, time::Duration};

use cloudprovider::{InstanceState, testing::request};
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, NodeClass, Pool};
use lifecycle_core::{Effect, Labels, Meta, Operator, RequirementSpec, Taint, names};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{
    ClusterApiOptions,
    bootstrap::Format,
    catalogue::{Blueprint, Placement, SetAside, scale_default_prices, selector},
    class_status::{Findings, conditions},
    clones, drift, keys,
    machine::check_prefix,
    metadata,
    objects::{Cluster, Deployment, Machine, Template},
    places::Places,
};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const VERSION: &str = "cluster.x-k8s.io/v1beta2";

fn merged(mut value: Value, patch: Value) -> Value {
    json_patch::merge(&mut value, &patch);
    value
}

fn read<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn in_spec(patch: Value) -> Value {
    json!({"spec": {"template": {"spec": patch}}})
}

/// Annotations, in which `~` stands for cluster-autoscaler's prefix.
fn annotated(pairs: &[(&str, &str)]) -> Value {
    let pairs = pairs.iter().map(|(key, value)| (key.replace('~', keys::CAPACITY), *value));
    json!({"metadata": {"annotations": Value::from_iter(pairs)}})
}

fn deployment(patch: Value) -> Deployment {
    let reference = |group, kind| json!({"apiGroup": group, "kind": kind, "name": "one"});
    let spec = json!({
        "version": "v1.34.1",
        "infrastructureRef": reference("infra.example", "MetalMachineTemplate"),
        "bootstrap": {"configRef": reference("boot.example", "KubeadmConfigTemplate")},
    });
    let plain =
        json!({"metadata": {"name": "small"}, "spec": {"clusterName": "prod", "replicas": 1}});
    read(merged(merged(plain, in_spec(spec)), patch))
}

fn template(spec: Value) -> Template {
    read(merged(json!({"apiVersion": "boot.example/v1beta2"}), in_spec(spec)))
}

fn registration(node: Value) -> Value {
    json!({"joinConfiguration": {"nodeRegistration": node}})
}

fn blueprint(patch: Value, bootstrap: Value) -> Blueprint {
    let deployment = deployment(patch);
    let status =
        json!({"capacity": {"cpu": "2", "memory": "8Gi"}, "nodeInfo": {"architecture": "arm64"}});
    Blueprint {
        source: deployment.source().unwrap(),
        deployment: deployment.into(),
        infrastructure: Arc::new(read(json!({"status": status}))),
        bootstrap: Some(template(bootstrap).into()),
    }
}

fn manifest(from: &Deployment) -> Value {
    let mut request = request();
    request.register_labels.set(lifecycle_api::keys::NODE_POOL, "default");
    let placement = Placement { zone: "zone-a".into(), failure_domain: Some("rack-1".into()) };
    clones::machine(VERSION, "joiner-u", from, &placement, &request).unwrap()
}

fn one_of(key: &str, values: &[&str]) -> Vec<RequirementSpec> {
    let spec = RequirementSpec::new(key, Operator::In, values.iter().copied());
    (!values.is_empty()).then_some(spec).into_iter().collect()
}

fn pool(requirements: Vec<RequirementSpec>) -> Pool {
    let mut pool = Pool::new(ApiVersion::V1, Meta::named("default"));
    pool.template.requirements = requirements;
    pool
}

fn machine(patch: Value) -> Machine {
    let stored = json!({"metadata": {"uid": "m", "creationTimestamp": NOW}});
    read(merged(merged(manifest(&deployment(json!({}))), stored), patch))
}
