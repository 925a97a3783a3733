//! Reads a pod as the API server sends it, and works out what it reserves on a node.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use lifecycle_core::{Labels, Meta, Quantity, Resources, Toleration};
use serde::{Deserialize, Deserializer, de::IgnoredAny};

use crate::{
    Affinity, HostPort, Phase, Pod, PodSpec, PodStatus, SpreadConstraint, keys,
    storage::migrated_driver,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    restart_policy: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resources: Amounts,
    overhead: Resources,
    node_selector: Labels,
    affinity: Option<Box<Affinity>>,
    topology_spread_constraints: Vec<SpreadConstraint>,
    tolerations: Vec<Toleration>,
    host_network: bool,
    volumes: Vec<Volume>,
    resource_claims: Vec<IgnoredAny>,
    priority: i32,
    priority_class_name: String,
    termination_grace_period_seconds: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    resources: Amounts,
    ports: Vec<Port>,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Amounts {
    requests: Resources,
    limits: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Port {
    container_port: u16,
    host_port: u16,
    #[serde(rename = "hostIP")]
    host_ip: String,
    protocol: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    name: String,
    persistent_volume_claim: Option<VolumeClaimRef>,
    ephemeral: Option<IgnoredAny>,
    // These are not a flattened `InTreeSource`, which would buffer every volume of every pod.
    aws_elastic_block_store: Option<IgnoredAny>,
    gce_persistent_disk: Option<IgnoredAny>,
    azure_disk: Option<IgnoredAny>,
    cinder: Option<IgnoredAny>,
    vsphere_volume: Option<IgnoredAny>,
    portworx_volume: Option<IgnoredAny>,
}

impl Volume {
    fn in_tree_driver(&self) -> Option<&'static str> {
        migrated_driver([
            self.aws_elastic_block_store,
            self.gce_persistent_disk,
            self.azure_disk,
            self.cinder,
            self.vsphere_volume,
            self.portworx_volume,
        ])
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeClaimRef {
    claim_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: Phase,
    conditions: Vec<PodCondition>,
    nominated_node_name: String,
    start_time: Option<Timestamp>,
    container_statuses: Vec<ContainerStatus>,
    init_container_statuses: Vec<ContainerStatus>,
    resources: Option<Amounts>,
    allocated_resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodCondition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    resources: Option<Amounts>,
    allocated_resources: Resources,
}

impl Container {
    fn is_sidecar(&self) -> bool {
        self.restart_policy == "Always"
    }

    /// A missing request defaults to the limit. The API server does that for pods, not templates.
    fn declared(&self) -> Resources {
        let mut requests = self.resources.limits.clone();
        requests.overlay(&self.resources.requests);
        requests
    }

    /// During an in-place resize, a container reserves the larger of its old and new requests.
    fn held(&self, status: &Status) -> Resources {
        let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses);
        let reported = statuses.find(|reported| reported.name == self.name);
        let Some(ContainerStatus { resources: Some(actual), allocated_resources, .. }) = reported
        else {
            return self.declared();
        };
        status.while_resizing(&self.declared(), actual, allocated_resources)
    }
}

impl Status {
    fn while_resizing(&self, asked: &Resources, actual: &Amounts, given: &Resources) -> Resources {
        let mut held = actual.requests.clone();
        held.raise_to(given);
        if !self.has_reason("PodResizePending", "Infeasible") {
            held.raise_to(asked);
        }
        held
    }

    fn has_reason(&self, kind: &str, reason: &str) -> bool {
        self.conditions.iter().any(|c| c.kind == kind && c.reason == reason)
    }
}

impl Spec {
    fn requests(&self, status: &Status) -> Resources {
        let (mut total, mut start_up_peak) = (Resources::new(), Resources::new());
        for init in &self.init_containers {
            if init.is_sidecar() {
                total.add(&init.held(status));
            } else {
                let mut running = init.declared();
                running.add(&total);
                start_up_peak.raise_to(&running);
            }
        }
        for container in &self.containers {
            total.add(&container.held(status));
        }
        total.raise_to(&start_up_peak);
        // A pod-level limit is the default request for a resource that no container requests.
        let mut pod_level = self.resources.limits.clone();
        if !pod_level.is_empty() {
            pod_level.retain(|name, _| !total.contains(name) || name.starts_with("hugepages-"));
        }
        pod_level.overlay(&self.resources.requests);
        if let Some(actual) = status.resources.as_ref().filter(|_| !pod_level.is_empty()) {
            pod_level = status.while_resizing(&pod_level, actual, &status.allocated_resources);
        }
        for (resource, amount) in pod_level.entries() {
            if matches!(resource, "cpu" | "memory") || resource.starts_with("hugepages-") {
                total.set(resource, *amount);
            }
        }
        total.add(&self.overhead);
        total.set("pods", Quantity::whole(1));
        total
    }

    fn lasting_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().chain(self.init_containers.iter().filter(|it| it.is_sidecar()))
    }

    fn host_ports(&self) -> Vec<HostPort> {
        let ports = self.lasting_containers().flat_map(|container| &container.ports);
        ports
            .map(|port| HostPort {
                address: port.host_ip.parse().ok().filter(|ip: &IpAddr| !ip.is_unspecified()),
                port: if self.host_network { port.container_port } else { port.host_port },
                protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
            })
            .filter(|taken| taken.port != 0)
            .collect()
    }
}

impl<'de> Deserialize<'de> for Pod {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Stored::deserialize(deserializer).map(Self::from)
    }
}

impl From<Stored> for Pod {
    fn from(Stored { metadata: mut meta, spec, status }: Stored) -> Self {
        let read = [
            keys::DO_NOT_DISRUPT,
            keys::DO_NOT_EVICT,
            keys::POD_DELETION_COST,
            keys::RELEASED_FROM,
            keys::SAFE_TO_EVICT,
            keys::VPA_UPDATES,
        ];
        let mut limits = Resources::new();
        spec.lasting_containers().for_each(|it| limits.add(&it.resources.limits));
        limits.overlay(&spec.resources.limits);
        meta.annotations = meta.annotations.iter().filter(|(key, _)| read.contains(key)).collect();
        let (requests, host_ports) = (spec.requests(&status), spec.host_ports());
        let ephemeral = spec.volumes.iter().filter(|volume| volume.ephemeral.is_some());
        let ephemeral_volumes = ephemeral.map(|volume| volume.name.clone()).collect();
        let inline_disks = spec.volumes.iter().filter_map(Volume::in_tree_driver).collect();
        let volume_claims = spec.volumes.into_iter().filter_map(|volume| {
            let generated = || volume.ephemeral.map(|_| format!("{}-{}", meta.name, volume.name));
            volume.persistent_volume_claim.map(|claim| claim.claim_name).or_else(generated)
        });
        // This one would make a workload's pods differ by their node.
        let tolerations =
            spec.tolerations.into_iter().filter(|it| it.key != crate::keys::PLANNED_PODS_ONLY);
        Self {
            volume_claims: volume_claims.collect(),
            meta,
            node_name: spec.node_name,
            spec: Arc::new(PodSpec {
                requests,
                limits,
                node_selector: spec.node_selector,
                affinity: spec.affinity,
                spread: spec.topology_spread_constraints,
                tolerations: tolerations.collect(),
                host_ports,
                host_network: spec.host_network,
                has_resource_claims: !spec.resource_claims.is_empty(),
                priority: spec.priority,
                is_critical: ["system-cluster-critical", "system-node-critical"]
                    .contains(&spec.priority_class_name.as_str()),
                priority_class: spec.priority_class_name,
                runs_to_completion: matches!(&*spec.restart_policy, "Never" | "OnFailure"),
                grace_seconds: spec.termination_grace_period_seconds.unwrap_or(30),
                containers: spec.containers.into_iter().map(|container| container.name).collect(),
                ephemeral_volumes,
                inline_disks,
            }),
            status: PodStatus {
                phase: status.phase,
                is_ready: status.conditions.iter().any(|c| c.kind == "Ready" && c.status == "True"),
                is_unschedulable: status.has_reason("PodScheduled", "Unschedulable"),
                nominated_node: (!status.nominated_node_name.is_empty())
                    .then(|| status.nominated_node_name.into()),
                started: status.start_time,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn requests_are_what_the_scheduler_reserves() {
        let cpu = |cpu: u32| json!({"name": "c", "resources": {"requests": {"cpu": cpu}}});
        let sidecar = json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": 2}}});
        let resized = json!([{"name": "c", "resources": {"requests": {"cpu": 3}}}]);
        let infeasible = json!([{"type": "PodResizePending", "reason": "Infeasible"}]);
        let whole = |cpu: u32| json!({"resources": {"requests": {"cpu": cpu}}});
        let refused = json!({"resources": {"requests": {"cpu": 3}}, "conditions": infeasible});
        for (spec, status, expected) in [
            (whole(1), whole(3), 3),
            (whole(9), whole(3), 9),
            (whole(9), refused, 3),
            (whole(1), json!({"resources": {}, "allocatedResources": {"cpu": 4}}), 4),
            (json!({"containers": [cpu(1)]}), whole(3), 1),
            (json!({"containers": [cpu(1), cpu(2)]}), json!({}), 3),
            (json!({"containers": [{"resources": {"limits": {"cpu": 4}}}]}), json!({}), 4),
            (json!({"containers": [cpu(1)], "initContainers": [cpu(5)]}), json!({}), 5),
            (json!({"containers": [cpu(1)], "initContainers": [sidecar, cpu(5)]}), json!({}), 7),
            (json!({"containers": [cpu(4)], "initContainers": [cpu(5), sidecar]}), json!({}), 6),
            (
                json!({"containers": [cpu(1)], "overhead": {"cpu": 1}, "resources": {"requests": {"cpu": 8}}}),
                json!({}),
                9,
            ),
            (json!({"containers": [{}], "resources": {"limits": {"cpu": 8}}}), json!({}), 8),
            (json!({"containers": [cpu(1)], "resources": {"limits": {"cpu": 8}}}), json!({}), 1),
            (json!({"containers": [cpu(1)]}), json!({"containerStatuses": resized}), 3),
            (json!({"containers": [cpu(9)]}), json!({"containerStatuses": resized}), 9),
            (
                json!({"containers": [cpu(9)]}),
                json!({"containerStatuses": resized, "conditions": infeasible}),
                3,
            ),
        ] {
            let pod = Pod::deserialize(json!({"spec": spec, "status": status})).unwrap();
            assert_eq!(pod.spec.requests.amount("cpu"), Quantity::whole(expected), "{spec}");
            assert_eq!(pod.spec.requests.amount("pods"), Quantity::whole(1));
        }
    }
}
