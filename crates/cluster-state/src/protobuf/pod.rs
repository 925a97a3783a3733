//! The messages of a pod.

use super::{
    message::{Label, Present, Resource, Text, Time, messages},
    meta::{LabelSelector, Meta},
    node::{NodeSelector, NodeSelectorTerm},
};

messages! {
    Pod {
        [message, required, tag = 1] metadata: Meta,
        [message, required, tag = 2] spec: Spec,
        [message, required, tag = 3] status: Status,
    }
    Spec {
        [message, repeated, tag = 1] volumes: Vec<Volume>,
        [message, repeated, tag = 2] containers: Vec<Container>,
        [bytes, tag = 3] restart_policy: Text,
        [int64, optional, tag = 4] termination_grace_period_seconds: Option<i64>,
        [message, repeated, tag = 7] node_selector: Vec<Label>,
        [bytes, tag = 10] node_name: Text,
        [bool, tag = 11] host_network: bool,
        [message, optional, tag = 18] affinity: Option<Affinity>,
        [message, repeated, tag = 20] init_containers: Vec<Container>,
        [message, repeated, tag = 22] tolerations: Vec<Toleration>,
        [bytes, tag = 24] priority_class_name: Text,
        [int32, tag = 25] priority: i32,
        [message, repeated, tag = 32] overhead: Vec<Resource>,
        [message, repeated, tag = 33] topology_spread_constraints: Vec<Spread>,
        [message, repeated, tag = 39] resource_claims: Vec<Present>,
        [message, required, tag = 40] resources: Amounts,
    }
    Container {
        [bytes, tag = 1] name: Text,
        [message, repeated, tag = 6] ports: Vec<Port>,
        [message, required, tag = 8] resources: Amounts,
        [bytes, tag = 24] restart_policy: Text,
    }
    Port {
        [int32, tag = 2] host_port: i32,
        [int32, tag = 3] container_port: i32,
        [bytes, tag = 4] protocol: Text,
        #[serde(rename = "hostIP")]
        [bytes, tag = 5] host_ip: Text,
    }
    Amounts {
        [message, repeated, tag = 1] limits: Vec<Resource>,
        [message, repeated, tag = 2] requests: Vec<Resource>,
    }
    Volume {
        [bytes, tag = 1] name: Text,
        #[serde(flatten)]
        [message, required, tag = 2] source: VolumeSource,
    }
    VolumeSource {
        [message, optional, tag = 3] gce_persistent_disk: Option<Present>,
        [message, optional, tag = 4] aws_elastic_block_store: Option<Present>,
        [message, optional, tag = 10] persistent_volume_claim: Option<ClaimSource>,
        [message, optional, tag = 13] cinder: Option<Present>,
        [message, optional, tag = 20] vsphere_volume: Option<Present>,
        [message, optional, tag = 22] azure_disk: Option<Present>,
        [message, optional, tag = 24] portworx_volume: Option<Present>,
        [message, optional, tag = 29] ephemeral: Option<Present>,
    }
    ClaimSource {
        [bytes, tag = 1] claim_name: Text,
    }
    Toleration {
        [bytes, tag = 1] key: Text,
        [bytes, tag = 2] operator: Text,
        [bytes, tag = 3] value: Text,
        [bytes, tag = 4] effect: Text,
    }
    Affinity {
        [message, required, tag = 1] node_affinity: NodeAffinity,
        [message, required, tag = 2] pod_affinity: PodAffinity,
        [message, required, tag = 3] pod_anti_affinity: PodAffinity,
    }
    NodeAffinity {
        [message, optional, tag = 1] required_during_scheduling_ignored_during_execution: Option<NodeSelector>,
        [message, repeated, tag = 2] preferred_during_scheduling_ignored_during_execution: Vec<PreferredNodeTerm>,
    }
    PreferredNodeTerm {
        [int32, tag = 1] weight: i32,
        [message, required, tag = 2] preference: NodeSelectorTerm,
    }
    PodAffinity {
        [message, repeated, tag = 1] required_during_scheduling_ignored_during_execution: Vec<PodTerm>,
        [message, repeated, tag = 2] preferred_during_scheduling_ignored_during_execution: Vec<PreferredPodTerm>,
    }
    PreferredPodTerm {
        [int32, tag = 1] weight: i32,
        [message, required, tag = 2] pod_affinity_term: PodTerm,
    }
    PodTerm {
        [message, optional, tag = 1] label_selector: Option<LabelSelector>,
        [bytes, repeated, tag = 2] namespaces: Vec<Text>,
        [bytes, tag = 3] topology_key: Text,
        [message, optional, tag = 4] namespace_selector: Option<LabelSelector>,
        [bytes, repeated, tag = 5] match_label_keys: Vec<Text>,
        [bytes, repeated, tag = 6] mismatch_label_keys: Vec<Text>,
    }
    Spread {
        [int32, tag = 1] max_skew: i32,
        [bytes, tag = 2] topology_key: Text,
        [bytes, tag = 3] when_unsatisfiable: Text,
        [message, optional, tag = 4] label_selector: Option<LabelSelector>,
        [int32, optional, tag = 5] min_domains: Option<i32>,
        [bytes, tag = 6] node_affinity_policy: Text,
        [bytes, tag = 7] node_taints_policy: Text,
        [bytes, repeated, tag = 8] match_label_keys: Vec<Text>,
    }
    Status {
        [bytes, tag = 1] phase: Text,
        [message, repeated, tag = 2] conditions: Vec<Condition>,
        [message, optional, tag = 7] start_time: Option<Time>,
        [message, repeated, tag = 8] container_statuses: Vec<ContainerStatus>,
        [message, repeated, tag = 10] init_container_statuses: Vec<ContainerStatus>,
        [bytes, tag = 11] nominated_node_name: Text,
        [message, repeated, tag = 19] allocated_resources: Vec<Resource>,
        [message, optional, tag = 20] resources: Option<Amounts>,
    }
    Condition {
        [bytes, tag = 1] r#type: Text,
        [bytes, tag = 2] status: Text,
        [bytes, tag = 5] reason: Text,
    }
    ContainerStatus {
        [bytes, tag = 1] name: Text,
        [message, repeated, tag = 10] allocated_resources: Vec<Resource>,
        [message, optional, tag = 11] resources: Option<Amounts>,
    }
}
