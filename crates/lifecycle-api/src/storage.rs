//! The storage objects that decide where a pod can run and when a node can be deleted.

use lifecycle_core::{LabelSelector, Meta, Quantity, Resources};
use serde::{Deserialize, de::IgnoredAny};

use crate::NodeSelector;

const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// The deprecated annotation that overrides `storageClassName`.
const BETA_CLASS: &str = "volume.beta.kubernetes.io/storage-class";

/// Each in-tree provisioner whose volumes a CSI driver now attaches, with that driver.
const MIGRATED: [(&str, &str); 6] = [
    ("kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com"),
    ("kubernetes.io/portworx-volume", "pxd.portworx.com"),
];

/// The CSI driver of the first in-tree kind of disk that is set, given in the order of [`MIGRATED`].
pub(crate) fn migrated_driver(kinds: [Option<IgnoredAny>; 6]) -> Option<&'static str> {
    kinds.iter().zip(MIGRATED).find_map(|(kind, (_, driver))| kind.map(|_| driver))
}

/// The in-tree kinds of disk that a PersistentVolume can be.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct InTreeSource {
    aws_elastic_block_store: Option<IgnoredAny>,
    gce_persistent_disk: Option<IgnoredAny>,
    azure_disk: Option<IgnoredAny>,
    cinder: Option<IgnoredAny>,
    vsphere_volume: Option<IgnoredAny>,
    portworx_volume: Option<IgnoredAny>,
}

impl InTreeSource {
    fn driver(&self) -> Option<&'static str> {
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

/// A PersistentVolumeClaim.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeClaim {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: VolumeClaimSpec,
    status: Status,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeClaimSpec {
    volume_name: String,
    storage_class_name: String,
    access_modes: Vec<String>,
    volume_mode: String,
    selector: Option<Box<LabelSelector>>,
    resources: VolumeResources,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct VolumeResources {
    requests: Resources,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
}

fn unless_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

impl VolumeClaim {
    /// The PersistentVolume that it names.
    pub fn volume_name(&self) -> Option<&str> {
        unless_empty(&self.spec.volume_name)
    }

    /// Its StorageClass.
    pub fn class_name(&self) -> Option<&str> {
        unless_empty(self.meta.annotations.get(BETA_CLASS).unwrap_or(&self.spec.storage_class_name))
    }

    /// The Node for which the scheduler has already asked that its volume be made.
    pub fn selected_node(&self) -> Option<&str> {
        self.meta.annotations.get(SELECTED_NODE)
    }

    /// Whether its access mode is `ReadWriteOncePod`.
    pub fn is_for_one_pod(&self) -> bool {
        self.spec.access_modes.iter().any(|mode| mode == "ReadWriteOncePod")
    }

    /// Whether several nodes can mount it at once.
    pub fn is_for_many_nodes(&self) -> bool {
        self.spec.access_modes.iter().any(|mode| mode.ends_with("Many"))
    }

    /// Whether the same volumes [satisfy](Volume::satisfies) it and `other`.
    pub fn asks_for_the_same(&self, other: &Self) -> bool {
        let (a, b) = (&self.spec, &other.spec);
        (&a.resources, &a.access_modes, &a.volume_mode, &a.selector)
            == (&b.resources, &b.access_modes, &b.volume_mode, &b.selector)
    }

    /// Whether its binding is complete.
    pub fn is_bound(&self) -> bool {
        self.meta.annotations.contains(BIND_COMPLETED)
    }

    /// Marks the claim as bound to the volume that it names, as the PV controller soon would.
    pub fn assume_bound(&mut self) {
        self.meta.annotations.set(BIND_COMPLETED, "yes");
    }

    /// Whether its phase is `Lost`, which means that its volume no longer exists.
    pub fn is_lost(&self) -> bool {
        self.status.phase == "Lost"
    }
}

/// A PersistentVolume.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Volume {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: VolumeSpec,
    status: Status,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSpec {
    node_affinity: VolumeAffinity,
    csi: CsiSource,
    local: Option<IgnoredAny>,
    host_path: Option<IgnoredAny>,
    storage_class_name: String,
    access_modes: Vec<String>,
    volume_mode: String,
    capacity: Resources,
    claim_ref: Option<IgnoredAny>,
    #[serde(flatten)]
    in_tree: InTreeSource,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct VolumeAffinity {
    required: Option<NodeSelector>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct CsiSource {
    driver: String,
}

impl Volume {
    /// The nodes that can reach it; all if `None`.
    pub fn reachable_from(&self) -> Option<&NodeSelector> {
        self.spec.node_affinity.required.as_ref()
    }

    /// Its CSI driver. For an in-tree disk that is the driver to which it has been migrated.
    pub fn driver(&self) -> Option<&str> {
        unless_empty(&self.spec.csi.driver).or(self.spec.in_tree.driver())
    }

    /// Whether it is an in-tree disk, which the scheduler translates into a CSI volume.
    pub fn is_migrated(&self) -> bool {
        self.spec.in_tree.driver().is_some()
    }

    /// Its StorageClass.
    pub fn class_name(&self) -> Option<&str> {
        unless_empty(self.meta.annotations.get(BETA_CLASS).unwrap_or(&self.spec.storage_class_name))
    }

    /// Whether no claim has it or has reserved it.
    pub fn is_available(&self) -> bool {
        let is_unused = matches!(&*self.status.phase, "" | "Available");
        is_unused && self.spec.claim_ref.is_none() && !self.meta.is_deleting()
    }

    /// Its capacity.
    pub fn size(&self) -> Quantity {
        self.spec.capacity.amount("storage")
    }

    /// Whether it has the size, modes and labels that `claim` asks for.
    pub fn satisfies(&self, claim: &VolumeClaim) -> bool {
        let (own, wanted) = (&self.spec, &claim.spec);
        wanted.resources.requests.fits_in(&own.capacity)
            && (own.volume_mode == "Block") == (wanted.volume_mode == "Block")
            && wanted.access_modes.iter().all(|mode| own.access_modes.contains(mode))
            && wanted.selector.as_ref().is_none_or(|selector| selector.matches(&self.meta.labels))
    }

    /// The one node that has its data, by name or hostname, if a claim is bound to it.
    pub fn bound_host(&self) -> Option<&str> {
        let is_bound =
            self.spec.claim_ref.is_some() && !matches!(&*self.status.phase, "Released" | "Failed");
        let [term] = &self.reachable_from().filter(|_| is_bound)?.terms[..] else { return None };
        // Drivers of local disks have their own keys, such as `topology.topolvm.io/node`.
        let mut all = term.match_expressions.iter().chain(&term.match_fields);
        let host = all.find(|it| ["name", "node"].iter().any(|end| it.key.ends_with(end)))?;
        match &host.values[..] {
            [only] if host.operator == lifecycle_core::Operator::In => Some(only),
            _ => None,
        }
    }

    /// Whether it is a `local` or `hostPath` volume, which exists on only one node.
    pub fn is_node_local(&self) -> bool {
        self.spec.local.is_some() || self.spec.host_path.is_some()
    }
}

/// A StorageClass.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageClass {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    /// The driver that makes its volumes.
    pub provisioner: String,
    volume_binding_mode: String,
    allowed_topologies: Vec<TopologyTerm>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TopologyTerm {
    match_label_expressions: Vec<TopologyLabel>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct TopologyLabel {
    key: String,
    values: Vec<String>,
}

impl StorageClass {
    /// Whether its volumes are made only once their pod has a node.
    pub fn waits_for_pod(&self) -> bool {
        self.volume_binding_mode == "WaitForFirstConsumer"
    }

    /// Whether it makes volumes on demand. Otherwise a claim must find one that exists.
    pub fn provisions(&self) -> bool {
        self.provisioner != "kubernetes.io/no-provisioner"
    }

    /// The CSI driver that attaches its volumes.
    pub fn driver(&self) -> &str {
        let migrated = MIGRATED.iter().find(|(in_tree, _)| *in_tree == self.provisioner);
        migrated.map_or(self.provisioner.as_str(), |(_, driver)| driver)
    }

    /// The nodes for which it can make volumes; all if `None`.
    pub fn reachable_from(&self) -> Option<NodeSelector> {
        use lifecycle_core::{Operator, RequirementSpec};
        let terms = self.allowed_topologies.iter().map(|term| crate::NodeSelectorTerm {
            match_expressions: (term.match_label_expressions.iter())
                .map(|label| RequirementSpec::new(&label.key, Operator::In, &label.values))
                .collect(),
            match_fields: Vec::new(),
        });
        Some(NodeSelector { terms: terms.collect() }).filter(|selector| !selector.terms.is_empty())
    }
}

/// A CSINode: the storage drivers on the Node of the same name.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct CsiNode {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: CsiNodeSpec,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct CsiNodeSpec {
    drivers: Option<Vec<CsiDriver>>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct CsiDriver {
    name: String,
    allocatable: CsiAllocatable,
    #[serde(rename = "topologyKeys")]
    topology_keys: Option<Vec<String>>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct CsiAllocatable {
    count: Option<u32>,
}

impl CsiNode {
    /// Each driver that has a limit, with how many volumes it can attach.
    pub fn attach_limits(&self) -> impl Iterator<Item = (&str, u32)> {
        let drivers = self.spec.drivers.iter().flatten();
        drivers.filter_map(|driver| Some((driver.name.as_str(), driver.allocatable.count?)))
    }

    /// The Node's labels by which its drivers say where a volume can be used.
    pub fn topology_keys(&self) -> impl Iterator<Item = &str> {
        let drivers = self.spec.drivers.iter().flatten();
        drivers.flat_map(|driver| driver.topology_keys.iter().flatten()).map(String::as_str)
    }
}

/// A VolumeAttachment.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeAttachment {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: AttachmentSpec,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachmentSpec {
    node_name: String,
    source: AttachmentSource,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AttachmentSource {
    persistent_volume_name: String,
}

impl VolumeAttachment {
    /// The Node that it attaches to.
    pub fn node_name(&self) -> &str {
        &self.spec.node_name
    }

    /// The PersistentVolume that it attaches.
    pub fn volume_name(&self) -> Option<&str> {
        unless_empty(&self.spec.source.persistent_volume_name)
    }
}
