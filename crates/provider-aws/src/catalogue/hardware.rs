//! The instance types of a region as EC2 describes them, with Karpenter's labels.

use std::{sync::Arc, time::Duration};

use lifecycle_core::{Interner, Labels, MapInterner, Quantity, Resources, names};
use serde::Deserialize;
use serde_json::json;

use crate::{
    class::{Classes, Problem, architecture, keys},
    client::{Client, Items, filter},
};

const LIFETIME: Duration = Duration::from_hours(12);

/// What is known about an instance type whatever its class.
#[derive(Debug)]
pub(crate) struct Hardware {
    pub(crate) name: String,
    pub(crate) labels: Labels,
    /// The zones that offer it.
    pub(super) zones: Vec<Arc<str>>,
    pub(super) capacity_types: Vec<&'static str>,
    pub(super) cpus: i64,
    /// In MiB, less what the firmware keeps.
    pub(super) memory: i64,
    /// The size of its instance store in GB.
    pub(super) store: Option<i64>,
    /// Its GPUs and accelerators.
    pub(super) devices: Resources,
    /// Each network card's index and its most interfaces.
    pub(super) cards: Vec<(i32, i64)>,
    pub(super) default_card: i32,
    pub(super) addresses_per_interface: i64,
    pub(super) efas: i64,
    pub(super) has_ena: bool,
    pub(super) is_nitro: bool,
    pub(super) can_nest: bool,
}

/// Sorted by name.
#[derive(Debug)]
pub(crate) struct Region(pub(super) Vec<Hardware>);

impl Region {
    fn position(&self, name: &str) -> Option<usize> {
        self.0.binary_search_by(|it| it.name.as_str().cmp(name)).ok()
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Hardware> {
        self.position(name).map(|at| &self.0[at])
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TypeItem {
    instance_type: String,
    supported_usage_classes: Items<String>,
    hypervisor: String,
    processor_info: Processor,
    v_cpu_info: Cpus,
    memory_info: Memory,
    instance_storage_info: Store,
    ebs_info: Ebs,
    network_info: Network,
    gpu_info: Devices,
    inference_accelerator_info: Devices,
    neuron_info: Devices,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Processor {
    supported_architectures: Items<String>,
    supported_features: Items<String>,
    sustained_clock_speed_in_ghz: f64,
    manufacturer: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Cpus {
    default_v_cpus: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Memory {
    size_in_mi_b: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Store {
    total_size_in_g_b: Option<u32>,
    nvme_support: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ebs {
    ebs_optimized_support: String,
    ebs_optimized_info: Option<EbsSpeed>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EbsSpeed {
    maximum_bandwidth_in_mbps: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Network {
    network_cards: Items<Card>,
    default_network_card_index: i32,
    ipv4_addresses_per_interface: u16,
    ena_support: String,
    efa_info: Efa,
    encryption_in_transit_supported: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Card {
    network_card_index: i32,
    maximum_network_interfaces: u16,
    baseline_bandwidth_in_gbps: f64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Efa {
    maximum_efa_interfaces: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Devices {
    #[serde(rename = "gpus", alias = "accelerators", alias = "neuronDevices")]
    all: Items<Device>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Device {
    name: String,
    manufacturer: String,
    count: u16,
    memory_info: Memory,
    core_info: Cores,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Cores {
    count: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OfferingItem {
    instance_type: String,
    location: String,
}

/// The category and the generation of a family, such as `m` and `7` of `m7i`, or `u` and `1` of
/// `u-6tb1`.
fn category_and_generation(family: &str) -> Option<(&str, &str)> {
    let (category, rest) = family.split_at(family.find(|c: char| !c.is_ascii_lowercase())?);
    let rest = match rest.strip_prefix('-') {
        Some(sized) => sized.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("tb")?,
        None => rest,
    };
    let generation = rest.split(|c: char| !c.is_ascii_digit()).next()?;
    (!category.is_empty() && !generation.is_empty()).then_some((category, generation))
}

impl TypeItem {
    fn labels(&self, arch: &str, region: &str) -> Labels {
        let (processor, network) = (&self.processor_info, &self.network_info);
        let mut all = Vec::new();
        let mut add = |suffix: &str, value: &dyn ToString| {
            let value = value.to_string().to_lowercase().replace(' ', "-");
            all.push((format!("{}{suffix}", keys::INSTANCE), value));
        };
        let (family, size) = self.instance_type.split_once('.').unwrap_or_default();
        add("family", &family);
        add("size", &size);
        if let Some((category, generation)) = category_and_generation(family) {
            add("category", &category);
            add("generation", &generation);
        }
        add("capability-flex", &family.contains("-flex"));
        add("cpu", &self.v_cpu_info.default_v_cpus);
        add("memory", &self.memory_info.size_in_mi_b);
        add("cpu-manufacturer", &processor.manufacturer);
        let megahertz = (processor.sustained_clock_speed_in_ghz * 1000.0).round();
        add("cpu-sustained-clock-speed-mhz", &megahertz);
        add("hypervisor", &self.hypervisor);
        add("encryption-in-transit-supported", &network.encryption_in_transit_supported);
        let store = &self.instance_storage_info;
        if let Some(size) = store.total_size_in_g_b.filter(|_| store.nvme_support != "unsupported")
        {
            add("local-nvme", &size);
        }
        if let Some(speed) = &self.ebs_info.ebs_optimized_info
            && self.ebs_info.ebs_optimized_support == "default"
        {
            add("ebs-bandwidth", &speed.maximum_bandwidth_in_mbps);
        }
        let gigabits: f64 =
            network.network_cards.iter().map(|it| it.baseline_bandwidth_in_gbps).sum();
        if gigabits > 0.0 {
            add("network-bandwidth", &(gigabits * 1000.0).round());
        }
        if let [gpu] = &self.gpu_info.all[..] {
            add("gpu-name", &gpu.name);
            add("gpu-manufacturer", &gpu.manufacturer);
            add("gpu-count", &gpu.count);
            add("gpu-memory", &gpu.memory_info.size_in_mi_b);
        }
        let accelerator =
            match (&self.neuron_info.all[..], &self.inference_accelerator_info.all[..]) {
                ([neuron], _) => Some((neuron, "aws")),
                ([], [other]) => Some((other, other.manufacturer.as_str())),
                _ => None,
            };
        if let Some((device, manufacturer)) = accelerator {
            add("accelerator-name", &device.name);
            add("accelerator-manufacturer", &manufacturer);
            add("accelerator-count", &device.count);
        }
        // A name that cannot be a label must not cost the whole type.
        all.retain(|(_, value)| names::is_label_value(value));
        let common = [(names::ARCH, arch), (names::OS, "linux"), (names::REGION, region)];
        all.into_iter().chain(common.map(|(key, value)| (key.into(), value.into()))).collect()
    }

    fn devices(&self) -> Resources {
        let gpus = self.gpu_info.all.iter().filter_map(|it| match it.manufacturer.as_str() {
            "NVIDIA" => Some(("nvidia.com/gpu", i64::from(it.count))),
            "AMD" => Some(("amd.com/gpu", it.count.into())),
            "Habana" => Some(("habana.ai/gaudi", it.count.into())),
            _ => None,
        });
        let neurons = self.neuron_info.all.iter().flat_map(|it| {
            let (count, cores) = (i64::from(it.count), i64::from(it.core_info.count));
            [("aws.amazon.com/neuron", count), ("aws.amazon.com/neuroncore", count * cores)]
        });
        let mut all = Resources::new();
        for (resource, count) in gpus.chain(neurons).filter(|(_, count)| *count > 0) {
            all.set(resource, all.amount(resource) + Quantity::whole(count));
        }
        all
    }

    /// `None` for a type that cannot run Linux nodes.
    fn read(self, region: &str) -> Option<Hardware> {
        let (processor, network) = (&self.processor_info, &self.network_info);
        let arch = processor.supported_architectures.iter().find_map(|it| architecture(it))?;
        let is_sold = |kind: &&str| self.supported_usage_classes.iter().any(|it| it == kind);
        let cards = network.network_cards.iter();
        let cards = cards.map(|it| (it.network_card_index, it.maximum_network_interfaces.into()));
        // Graviton keeps this much for its contiguous memory allocator.
        let firmware = if arch == "arm64" { 64 } else { 0 };
        Some(Hardware {
            labels: self.labels(arch, region),
            zones: Vec::new(),
            capacity_types: ["on-demand", "spot"].into_iter().filter(is_sold).collect(),
            cpus: self.v_cpu_info.default_v_cpus.into(),
            memory: self.memory_info.size_in_mi_b.saturating_sub(firmware).into(),
            store: self.instance_storage_info.total_size_in_g_b.map(Into::into),
            devices: self.devices(),
            cards: cards.collect(),
            default_card: network.default_network_card_index,
            addresses_per_interface: network.ipv4_addresses_per_interface.into(),
            efas: network.efa_info.maximum_efa_interfaces.into(),
            has_ena: network.ena_support != "unsupported",
            is_nitro: self.hypervisor == "nitro",
            can_nest: processor.supported_features.iter().any(|it| it == "nested-virtualization"),
            name: self.instance_type,
        })
    }
}

async fn list(client: Arc<Client>) -> Result<Region, Problem> {
    let filters = [
        filter("supported-virtualization-type", ["hvm"]),
        filter("processor-info.supported-architecture", ["x86_64", "arm64"]),
    ];
    let input = json!({"Filter": filters, "MaxResults": 100});
    let items: Vec<TypeItem> = client.list("DescribeInstanceTypes", input).await?;
    let (mut region, mut maps) = (Region(Vec::with_capacity(items.len())), MapInterner::default());
    for mut it in items.into_iter().filter_map(|it| it.read(client.region())) {
        maps.share_labels(&mut it.labels);
        region.0.push(it);
    }
    region.0.sort_by(|a, b| a.name.cmp(&b.name));
    region.0.dedup_by(|a, b| a.name == b.name);

    let input = json!({"LocationType": "availability-zone", "MaxResults": 1000});
    let offerings: Vec<OfferingItem> = client.list("DescribeInstanceTypeOfferings", input).await?;
    let mut zones = Interner::<str>::default();
    for offering in offerings {
        let Some(at) = region.position(&offering.instance_type) else { continue };
        let mut zone = offering.location.into();
        zones.share(&mut zone);
        region.0[at].zones.push(zone);
    }
    if region.0.iter().all(|it| it.zones.is_empty()) {
        return Err(Problem::Unknown("EC2 offers no instance types".into()));
    }
    Ok(region)
}

impl Classes {
    pub(crate) async fn region(&self) -> Result<Arc<Region>, Problem> {
        let client = self.client.clone();
        let load = async { Ok((Arc::new(list(client).await?), LIFETIME)) };
        self.catalogues.region.get_at_once(&(), load).await
    }
}

#[test]
fn a_family_has_its_category_and_generation() {
    for (family, expected) in [
        ("m7i-flex", Some(("m", "7"))),
        ("inf2", Some(("inf", "2"))),
        ("u-6tb1", Some(("u", "1"))),
        ("u7i-12tb", Some(("u", "7"))),
        ("mac-m4", None),
        ("", None),
    ] {
        assert_eq!(category_and_generation(family), expected, "{family}");
    }
}
