//! The messages of the storage kinds.

use super::{
    message::{Present, Resource, Text, messages},
    meta::{LabelSelector, Meta},
    node::NodeSelector,
    pod::Amounts,
};

messages! {
    VolumeClaim {
        [message, required, tag = 1] metadata: Meta,
        [message, required, tag = 2] spec: VolumeClaimSpec,
        [message, required, tag = 3] status: Status,
    }
    VolumeClaimSpec {
        [bytes, repeated, tag = 1] access_modes: Vec<Text>,
        [message, required, tag = 2] resources: Amounts,
        [bytes, tag = 3] volume_name: Text,
        [message, optional, tag = 4] selector: Option<LabelSelector>,
        [bytes, tag = 5] storage_class_name: Text,
        [bytes, tag = 6] volume_mode: Text,
    }
    Status {
        [bytes, tag = 1] phase: Text,
    }
    Volume {
        [message, required, tag = 1] metadata: Meta,
        [message, required, tag = 2] spec: VolumeSpec,
        [message, required, tag = 3] status: Status,
    }
    VolumeSpec {
        [message, repeated, tag = 1] capacity: Vec<Resource>,
        #[serde(flatten)]
        [message, required, tag = 2] source: VolumeSource,
        [bytes, repeated, tag = 3] access_modes: Vec<Text>,
        [message, optional, tag = 4] claim_ref: Option<Present>,
        [bytes, tag = 6] storage_class_name: Text,
        [bytes, tag = 8] volume_mode: Text,
        [message, required, tag = 9] node_affinity: VolumeAffinity,
    }
    VolumeSource {
        [message, optional, tag = 1] gce_persistent_disk: Option<Present>,
        [message, optional, tag = 2] aws_elastic_block_store: Option<Present>,
        [message, optional, tag = 3] host_path: Option<Present>,
        [message, optional, tag = 8] cinder: Option<Present>,
        [message, optional, tag = 14] vsphere_volume: Option<Present>,
        [message, optional, tag = 16] azure_disk: Option<Present>,
        [message, optional, tag = 18] portworx_volume: Option<Present>,
        [message, optional, tag = 20] local: Option<Present>,
        [message, required, tag = 22] csi: CsiSource,
    }
    CsiSource {
        [bytes, tag = 1] driver: Text,
    }
    VolumeAffinity {
        [message, optional, tag = 1] required: Option<NodeSelector>,
    }
    StorageClass {
        [message, required, tag = 1] metadata: Meta,
        [bytes, tag = 2] provisioner: Text,
        [bytes, tag = 7] volume_binding_mode: Text,
        [message, repeated, tag = 8] allowed_topologies: Vec<TopologyTerm>,
    }
    TopologyTerm {
        [message, repeated, tag = 1] match_label_expressions: Vec<TopologyLabel>,
    }
    TopologyLabel {
        [bytes, tag = 1] key: Text,
        [bytes, repeated, tag = 2] values: Vec<Text>,
    }
    CsiNode {
        [message, required, tag = 1] metadata: Meta,
        [message, required, tag = 2] spec: CsiNodeSpec,
    }
    CsiNodeSpec {
        [message, repeated, tag = 1] drivers: Vec<CsiDriver>,
    }
    CsiDriver {
        [bytes, tag = 1] name: Text,
        [bytes, repeated, tag = 3] topology_keys: Vec<Text>,
        [message, required, tag = 4] allocatable: CsiAllocatable,
    }
    CsiAllocatable {
        [int32, optional, tag = 1] count: Option<i32>,
    }
    VolumeAttachment {
        [message, required, tag = 1] metadata: Meta,
        [message, required, tag = 2] spec: AttachmentSpec,
    }
    AttachmentSpec {
        [message, required, tag = 2] source: AttachmentSource,
        [bytes, tag = 3] node_name: Text,
    }
    AttachmentSource {
        [bytes, tag = 1] persistent_volume_name: Text,
    }
}
