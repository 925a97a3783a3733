//! Karpenter's `v5` hash of a class, and the annotations that hold it.
//!
//! Karpenter hashes its Go structs, so their names and the order of their fields appear here.

use lifecycle_api::{
    Claim, Marker, NodeClass, Stage,
    hash::{duration, entries, fnv, map, number, record, text},
    parse_duration,
};
use lifecycle_core::Labels;

use super::{
    keys::{COMPUTED_HASH, HASH, HASH_VERSION},
    spec::{Disk, Interface, Kubelet, Spec, Volume},
    status::is_current,
};

pub(super) const VERSION: &str = "v5";

fn string(value: &Option<String>) -> Option<u64> {
    value.as_ref().map(|it| fnv(it.bytes()))
}

fn flag(value: Option<bool>) -> Option<u64> {
    value.map(|it| fnv([u8::from(it)]))
}

fn int32(value: Option<i32>) -> Option<u64> {
    value.map(|it| fnv(it.to_le_bytes()))
}

fn int64(value: Option<i64>) -> Option<u64> {
    value.map(|it| number(it.cast_unsigned()))
}

fn set<T>(items: &Option<Vec<T>>, hash: impl Fn(&T) -> u64) -> Option<u64> {
    items.as_ref().map(|items| items.iter().fold(0, |all, it| all ^ hash(it)))
}

fn kubelet(it: &Kubelet) -> u64 {
    let period = |text| duration(parse_duration(text).unwrap_or_default().as_nanos() as u64);
    let periods = it.eviction_soft_grace_period.as_ref();
    let periods = periods.map(|all| entries(all.iter().map(|(key, text)| (key, period(text)))));
    let fields = [
        ("ClusterDNS", set(&it.cluster_dns, |address| fnv(address.bytes()))),
        ("MaxPods", int32(it.max_pods)),
        ("PodsPerCore", int32(it.pods_per_core)),
        ("SystemReserved", it.system_reserved.as_ref().map(map)),
        ("KubeReserved", it.kube_reserved.as_ref().map(map)),
        ("EvictionHard", it.eviction_hard.as_ref().map(map)),
        ("EvictionSoft", it.eviction_soft.as_ref().map(map)),
        ("EvictionSoftGracePeriod", periods),
        ("EvictionMaxPodGracePeriod", int32(it.eviction_max_pod_grace_period)),
        ("ImageGCHighThresholdPercent", int32(it.image_gc_high_threshold_percent)),
        ("ImageGCLowThresholdPercent", int32(it.image_gc_low_threshold_percent)),
        ("CPUCFSQuota", flag(it.cpu_cfs_quota)),
    ];
    record("KubeletConfiguration", &fields)
}

fn volume(it: &Volume) -> u64 {
    let fields = [
        ("DeleteOnTermination", flag(it.delete_on_termination)),
        ("Encrypted", flag(it.encrypted)),
        ("IOPS", int64(it.iops)),
        ("KMSKeyID", string(&it.kms_key_id)),
        ("SnapshotID", string(&it.snapshot_id)),
        ("Throughput", int64(it.throughput)),
        ("VolumeInitializationRate", int32(it.volume_initialization_rate)),
        ("VolumeSize", string(&it.volume_size.map(|size| size.to_string()))),
        ("VolumeType", string(&it.volume_type)),
    ];
    record("BlockDevice", &fields)
}

fn disk(it: &Disk) -> u64 {
    let fields = [
        ("DeviceName", string(&it.device_name)),
        ("EBS", it.ebs.as_ref().map(volume)),
        ("RootVolume", flag(it.root_volume.filter(|is_root| *is_root))),
    ];
    record("BlockDeviceMapping", &fields)
}

fn interface(it: &Interface) -> u64 {
    let index = |index: i32| int32((index != 0).then_some(index));
    let fields = [
        ("NetworkCardIndex", index(it.network_card_index)),
        ("DeviceIndex", index(it.device_index)),
        ("InterfaceType", text(&it.interface_type)),
    ];
    record("NetworkInterface", &fields)
}

/// It leaves out the selectors and `ipPrefixCount`.
pub(super) fn compute(spec: &Spec, ca_bundle: &str) -> String {
    let metadata = spec.metadata_options.as_ref().map(|it| {
        let fields = [
            ("HTTPEndpoint", string(&it.http_endpoint)),
            ("HTTPProtocolIPv6", string(&it.http_protocol_ipv6)),
            ("HTTPPutResponseHopLimit", int64(it.http_put_response_hop_limit)),
            ("HTTPTokens", string(&it.http_tokens)),
        ];
        record("MetadataOptions", &fields)
    });
    let tracking = spec.connection_tracking.as_ref().map(|it| {
        let fields = [
            ("TCPEstablishedTimeout", int32(it.tcp_established_timeout)),
            ("UDPStreamTimeout", int32(it.udp_stream_timeout)),
            ("UDPTimeout", int32(it.udp_timeout)),
        ];
        record("ConnectionTracking", &fields)
    });
    let cpu = spec.cpu_options.as_ref().map(|it| {
        record("CPUOptions", &[("NestedVirtualization", string(&it.nested_virtualization))])
    });
    let fields = [
        ("AssociatePublicIPAddress", flag(spec.associate_public_ip_address)),
        ("UserData", string(&spec.user_data)),
        ("Role", spec.role.as_deref().and_then(text)),
        ("InstanceProfile", string(&spec.instance_profile)),
        ("Tags", spec.tags.as_ref().map(map)),
        ("Kubelet", spec.kubelet.as_ref().map(kubelet)),
        ("BlockDeviceMappings", set(&spec.block_device_mappings, disk)),
        ("InstanceStorePolicy", string(&spec.instance_store_policy)),
        ("NetworkInterfaces", set(&spec.network_interfaces, interface)),
        ("DetailedMonitoring", flag(spec.detailed_monitoring)),
        ("MetadataOptions", metadata),
        ("ConnectionTracking", tracking),
        ("Context", string(&spec.context)),
        ("CPUOptions", cpu),
    ];
    let rest = fnv(spec.family().name().bytes()) ^ fnv(ca_bundle.bytes());
    (record("EC2NodeClassSpec", &fields) ^ rest).to_string()
}

/// The hash in the annotations of a class or a claim, if it is of this version.
pub(super) fn stored(annotations: &Labels) -> Option<&str> {
    annotations.get(HASH).filter(|_| annotations.get(HASH_VERSION) == Some(VERSION))
}

pub(super) fn annotations(hash: &str) -> Labels {
    Labels::from_iter([(HASH, hash), (HASH_VERSION, VERSION)])
}

/// Whether Joiner has hashed this generation of the class, and what it last computed.
fn last_computed(class: &NodeClass) -> (bool, Option<&str>) {
    let last = class.meta.annotations.get(COMPUTED_HASH).and_then(|it| it.split_once('/'));
    let is_of_this_spec = last.is_some_and(|it| it.0.parse() == Ok(class.meta.generation));
    (is_of_this_spec, last.map(|it| it.1))
}

/// The class's stored hash, unless its spec may have changed since.
pub(super) fn of_current_spec(class: &NodeClass) -> Option<&str> {
    stored(&class.meta.annotations).filter(|_| last_computed(class).0 || is_current(class))
}

/// The hash that `class` should have, given the one that Joiner has `computed`.
///
/// Karpenter may have read the same certificates with other white space. The hash that it left
/// therefore stays until the spec or the certificates change, so that neither a takeover nor the way
/// back replaces a node.
pub(super) fn wanted<'a>(class: &'a NodeClass, computed: &'a str) -> &'a str {
    let (is_of_this_spec, last) = last_computed(class);
    let still_holds = last == Some(computed) || !is_of_this_spec && is_current(class);
    stored(&class.meta.annotations).filter(|_| still_holds).unwrap_or(computed)
}

/// The annotations that bring a claim from another version of the hash to this one. A claim that
/// has drifted keeps its value, and so stays drifted.
pub(super) fn restamp(claim: &Claim, hash: &str) -> Option<Labels> {
    let version = claim.meta.annotations.get(HASH_VERSION);
    if version == Some(VERSION) || version.is_none() && !claim.has_reached(Stage::Launched) {
        return None;
    }
    let mut new = annotations(hash);
    if claim.status.conditions.is_true(claim.version.marker_condition(Marker::Drifted)) {
        new.remove(HASH);
    }
    Some(new)
}
