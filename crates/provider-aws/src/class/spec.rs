//! The spec of an EC2NodeClass. An absent list or map differs from an empty one in the hash.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResource;
use lifecycle_core::{Labels, Quantity};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::status::Status;

/// The CRD of [`EC2NodeClass`].
pub fn class_crd() -> CustomResourceDefinition {
    let mut crd = lifecycle_api::class_crd::<EC2NodeClass>();
    let schemas = crd.spec.versions.iter_mut().filter_map(|it| it.schema.as_mut());
    let roots = schemas.filter_map(|it| it.open_api_v3_schema.as_mut()?.properties.as_mut());
    // Only the reconciler can say that a class is Ready.
    roots.filter_map(|it| it.get_mut("status")).for_each(|status| status.default = None);
    crd
}

/// How a node's EC2 instance is launched.
#[derive(Debug, Clone, Default, PartialEq, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(
    group = "karpenter.k8s.aws",
    version = "v1",
    kind = "EC2NodeClass",
    plural = "ec2nodeclasses",
    shortname = "ec2nc",
    shortname = "ec2ncs",
    category = "karpenter",
    status = "Status",
    doc = "Settings for nodes on EC2."
)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    /// The subnets that match any of these terms.
    #[schemars(length(min = 1, max = 30))]
    pub(crate) subnet_selector_terms: Vec<SubnetTerm>,
    /// The security groups that match any of these terms.
    #[schemars(length(min = 1, max = 30))]
    pub(crate) security_group_selector_terms: Vec<GroupTerm>,
    /// The images that match any of these terms. The newest for each architecture is used.
    #[schemars(length(min = 1, max = 30))]
    pub(crate) ami_selector_terms: Vec<ImageTerm>,
    /// The capacity reservations that match any of these terms.
    #[schemars(length(max = 30))]
    pub(crate) capacity_reservation_selector_terms: Option<Vec<ReservationTerm>>,
    /// Not supported. A class that has it is not Ready.
    pub(crate) placement_group_selector: Option<PlacementGroupSelector>,
    /// Decides the user data and the default disks. It is needed unless the image is an alias. Only
    /// AL2023, Bottlerocket and Custom are supported.
    #[schemars(extend("enum" = [
        "AL2", "AL2023", "Bottlerocket", "Custom", "Windows2019", "Windows2022", "Windows2025"
    ]))]
    pub(crate) ami_family: Option<String>,
    /// Is merged with the generated user data, or is all of it in the family Custom.
    pub(crate) user_data: Option<String>,
    /// The nodes' IAM role, for which an instance profile is made. Set this or instanceProfile.
    pub(crate) role: Option<String>,
    /// An instance profile that exists already. Set this or role.
    pub(crate) instance_profile: Option<String>,
    /// Tags for instances, volumes, network interfaces, launch templates and instance profiles.
    pub(crate) tags: Option<Labels>,
    /// Settings of the kubelet.
    pub(crate) kubelet: Option<Kubelet>,
    /// The disks, in place of the family's.
    #[schemars(length(max = 50))]
    pub(crate) block_device_mappings: Option<Vec<Disk>>,
    /// RAID0 makes the instance store the node's ephemeral storage.
    #[schemars(extend("enum" = ["RAID0"]))]
    pub(crate) instance_store_policy: Option<String>,
    /// The network interfaces, in place of a single one.
    #[schemars(length(max = 150))]
    pub(crate) network_interfaces: Option<Vec<Interface>>,
    /// Whether an instance gets a public address. By default its subnet decides.
    #[serde(rename = "associatePublicIPAddress")]
    pub(crate) associate_public_ip_address: Option<bool>,
    /// How many address prefixes an interface gets at launch.
    #[schemars(range(min = 0))]
    pub(crate) ip_prefix_count: Option<i32>,
    /// When the interfaces forget idle connections. This needs a Nitro instance type.
    pub(crate) connection_tracking: Option<ConnectionTracking>,
    /// Whether CloudWatch gets the instance's metrics each minute.
    pub(crate) detailed_monitoring: Option<bool>,
    /// Who can reach the instance metadata service.
    #[schemars(extend("default" = {
        "httpEndpoint": "enabled", "httpProtocolIPv6": "disabled",
        "httpPutResponseHopLimit": 1, "httpTokens": "required"
    }))]
    pub(crate) metadata_options: Option<MetadataOptions>,
    /// Is passed to CreateFleet as its Context.
    pub(crate) context: Option<String>,
    /// Settings of the processor.
    pub(crate) cpu_options: Option<CpuOptions>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, JsonSchema, Serialize, Deserialize)]
pub(crate) struct SubnetTerm {
    /// A subnet's ID.
    pub(crate) id: Option<String>,
    /// Tags that must all match. The value * matches any.
    pub(crate) tags: Option<Labels>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, JsonSchema, Serialize, Deserialize)]
pub(crate) struct GroupTerm {
    /// A security group's ID.
    pub(crate) id: Option<String>,
    /// A security group's name.
    pub(crate) name: Option<String>,
    /// Tags that must all match. The value * matches any.
    pub(crate) tags: Option<Labels>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ImageTerm {
    /// A release of EKS's images, such as al2023@v20260101 or bottlerocket@latest. It must be the
    /// only term.
    pub(crate) alias: Option<String>,
    /// An image's ID.
    pub(crate) id: Option<String>,
    /// An SSM parameter that holds an image's ID.
    pub(crate) ssm_parameter: Option<String>,
    /// An image's name, in which * matches any text.
    pub(crate) name: Option<String>,
    /// The image's owner. With a name, the default is self and amazon.
    pub(crate) owner: Option<String>,
    /// Tags that must all match. The value * matches any.
    pub(crate) tags: Option<Labels>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReservationTerm {
    /// A capacity reservation's ID.
    pub(crate) id: Option<String>,
    /// The account that owns it.
    #[serde(rename = "ownerID")]
    pub(crate) owner_id: Option<String>,
    /// Which launches it accepts.
    #[schemars(extend("enum" = ["open", "targeted"]))]
    pub(crate) instance_match_criteria: Option<String>,
    /// Tags that must all match. The value * matches any.
    pub(crate) tags: Option<Labels>,
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
pub(crate) struct PlacementGroupSelector {
    /// A placement group's ID.
    id: Option<String>,
    /// A placement group's name.
    name: Option<String>,
}

/// Its fields have the names of the kubelet's own.
#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Kubelet {
    /// The pods' name servers. The default is the address of the Service kube-dns.
    #[serde(rename = "clusterDNS")]
    pub(crate) cluster_dns: Option<Vec<String>>,
    /// The most pods on a node. The default is as many as its interfaces have addresses for.
    #[schemars(range(min = 0))]
    pub(crate) max_pods: Option<i32>,
    /// The most pods for each CPU. Bottlerocket does not have this setting.
    #[schemars(range(min = 0))]
    pub(crate) pods_per_core: Option<i32>,
    /// What is kept for the operating system.
    pub(crate) system_reserved: Option<Labels>,
    /// What is kept for the kubelet and the container runtime.
    pub(crate) kube_reserved: Option<Labels>,
    /// The thresholds at which pods are evicted at once.
    pub(crate) eviction_hard: Option<Labels>,
    /// The thresholds at which pods are evicted after a grace period.
    pub(crate) eviction_soft: Option<Labels>,
    /// The grace period of each soft threshold.
    pub(crate) eviction_soft_grace_period: Option<Labels>,
    /// The most seconds that a pod gets to stop in a soft eviction.
    pub(crate) eviction_max_pod_grace_period: Option<i32>,
    /// The disk usage above which images are deleted.
    #[serde(rename = "imageGCHighThresholdPercent")]
    #[schemars(range(min = 0, max = 100))]
    pub(crate) image_gc_high_threshold_percent: Option<i32>,
    /// The disk usage down to which images are deleted.
    #[serde(rename = "imageGCLowThresholdPercent")]
    #[schemars(range(min = 0, max = 100))]
    pub(crate) image_gc_low_threshold_percent: Option<i32>,
    /// Whether CPU limits are enforced.
    #[serde(rename = "cpuCFSQuota")]
    pub(crate) cpu_cfs_quota: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Disk {
    /// Such as /dev/xvda.
    pub(crate) device_name: Option<String>,
    /// Its EBS volume.
    pub(crate) ebs: Option<Volume>,
    /// Whether it holds the kubelet's root directory, and so the ephemeral storage.
    pub(crate) root_volume: Option<bool>,
}

#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Volume {
    /// Whether it is deleted with the instance.
    pub(crate) delete_on_termination: Option<bool>,
    /// Whether it is encrypted.
    pub(crate) encrypted: Option<bool>,
    /// Its operations per second.
    pub(crate) iops: Option<i64>,
    /// The KMS key that encrypts it.
    #[serde(rename = "kmsKeyID")]
    pub(crate) kms_key_id: Option<String>,
    /// The snapshot that it starts from.
    #[serde(rename = "snapshotID")]
    pub(crate) snapshot_id: Option<String>,
    /// Its throughput in MiB per second.
    pub(crate) throughput: Option<i64>,
    /// How fast the snapshot is copied, in MiB per second.
    #[schemars(range(min = 100, max = 300))]
    pub(crate) volume_initialization_rate: Option<i32>,
    /// Its size, such as 100Gi. It is rounded up to whole GiB.
    #[schemars(with = "Option<String>", extend("pattern" = "^[0-9]*[GT]i?$"))]
    pub(crate) volume_size: Option<Quantity>,
    /// Its type.
    #[schemars(extend("enum" = ["standard", "io1", "io2", "gp2", "sc1", "st1", "gp3"]))]
    pub(crate) volume_type: Option<String>,
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Interface {
    /// Its network card.
    #[schemars(range(min = 0))]
    pub(crate) network_card_index: i32,
    /// Its place on that card.
    #[schemars(range(min = 0))]
    pub(crate) device_index: i32,
    /// An efa-only interface has no address.
    #[schemars(extend("enum" = ["interface", "efa-only"]))]
    pub(crate) interface_type: String,
}

impl Interface {
    pub(crate) fn is_efa_only(&self) -> bool {
        self.interface_type == "efa-only"
    }
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ConnectionTracking {
    /// The seconds for an established TCP connection.
    #[schemars(range(min = 60, max = 432_000))]
    pub(crate) tcp_established_timeout: Option<i32>,
    /// The seconds for a UDP flow with several requests and replies.
    #[schemars(range(min = 60, max = 180))]
    pub(crate) udp_stream_timeout: Option<i32>,
    /// The seconds for any other UDP flow.
    #[schemars(range(min = 30, max = 60))]
    pub(crate) udp_timeout: Option<i32>,
}

#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MetadataOptions {
    /// Whether the service answers.
    #[schemars(extend("enum" = ["enabled", "disabled"], "default" = "enabled"))]
    pub(crate) http_endpoint: Option<String>,
    /// Whether it answers over IPv6.
    #[serde(rename = "httpProtocolIPv6")]
    #[schemars(extend("enum" = ["enabled", "disabled"], "default" = "disabled"))]
    pub(crate) http_protocol_ipv6: Option<String>,
    /// How many hops a token travels. With one, only pods on the host's network get one.
    #[schemars(range(min = 1, max = 64), extend("default" = 1))]
    pub(crate) http_put_response_hop_limit: Option<i64>,
    /// Whether a request needs a token.
    #[schemars(extend("enum" = ["required", "optional"], "default" = "required"))]
    pub(crate) http_tokens: Option<String>,
}

#[derive(Debug, Clone, PartialEq, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CpuOptions {
    /// Whether the instance can run virtual machines. Only types that can are then used.
    #[schemars(extend("enum" = ["enabled", "disabled"]))]
    pub(crate) nested_virtualization: Option<String>,
}
