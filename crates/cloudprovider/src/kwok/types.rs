//! Instance types as Karpenter's kwok provider has them: the built-in ones, and its file format.

use lifecycle_api::keys;
use lifecycle_core::{Labels, Operator, Quantity, RequirementSpec, Resources, names};
use serde::Deserialize;

use crate::{InstanceType, Offering, manifests::Object, validate};

const CPUS: [i64; 12] = [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256];
/// Each family with its GiB of memory per CPU.
const FAMILIES: [(&str, i64); 3] = [("c", 2), ("s", 4), ("m", 8)];
/// Ties in price go to the earlier one.
const PLATFORMS: [(&str, &str); 4] =
    [("amd64", "linux"), ("arm64", "linux"), ("amd64", "windows"), ("arm64", "windows")];
const ZONES: [&str; 4] = ["test-zone-a", "test-zone-b", "test-zone-c", "test-zone-d"];

pub(super) fn price(capacity: &Resources, capacity_type: &str) -> f64 {
    let on_demand =
        0.025 * capacity.amount("cpu").as_f64() + 0.001 * capacity.amount("memory").as_f64() / 1e9;
    if capacity_type == "spot" { 0.7 * on_demand } else { on_demand }
}

pub(super) fn built_in() -> Vec<InstanceType> {
    let gibibytes = |count: i64| Quantity::whole(count << 30).binary();
    let mut types = Vec::new();
    for cpus in CPUS {
        for (family, memory_per_cpu) in FAMILIES {
            let capacity = Resources::from_iter([
                ("cpu", Quantity::whole(cpus)),
                ("memory", gibibytes(cpus * memory_per_cpu)),
                ("pods", Quantity::whole((cpus * 16).min(1024))),
                ("ephemeral-storage", gibibytes(20)),
            ]);
            let offer = |zone, kind| Offering::new(zone, kind, price(&capacity, kind));
            let offerings = ZONES.map(|zone| [offer(zone, "spot"), offer(zone, "on-demand")]);
            types.extend(PLATFORMS.map(|(arch, os)| {
                let name = format!("{family}-{cpus}x-{arch}-{os}");
                instance_type(name, arch, os, capacity.clone(), offerings.concat())
            }));
        }
    }
    types
}

fn instance_type(
    name: String,
    arch: &str,
    os: &str,
    mut capacity: Resources,
    offerings: Vec<Offering>,
) -> InstanceType {
    if !capacity.contains("pods") {
        capacity.set("pods", Quantity::whole(110));
    }
    let (cpu, memory) = (capacity.amount("cpu").to_string(), capacity.amount("memory").to_string());
    let first_letter = || &name[..name.ceil_char_boundary(1)];
    let family = name.split_once(['.', '-']).map_or_else(first_letter, |(family, _)| family);
    let size = name.split_once('.').map_or(cpu.as_str(), |(_, size)| size);
    let labels = Labels::from_iter([
        (names::ARCH, arch),
        (names::OS, os),
        ("karpenter.kwok.sh/instance-cpu", &cpu),
        ("karpenter.kwok.sh/instance-memory", &memory),
        ("karpenter.kwok.sh/instance-family", family),
        ("karpenter.kwok.sh/instance-size", size),
    ]);
    let mut it = InstanceType::new(name, capacity, offerings);
    it.labels = labels;
    it.overhead.set("cpu", Quantity::from_millis(100));
    it.overhead.set("memory", Quantity::whole(10 << 20).binary());
    it
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredType {
    name: String,
    architecture: Option<String>,
    #[serde(default)]
    operating_systems: Vec<String>,
    resources: Resources,
    offerings: Vec<StoredOffering>,
}

/// Go reads keys in either case, and older files have a flat zone and capacity type.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "an offering")]
struct StoredOffering {
    #[serde(alias = "Price")]
    price: f64,
    #[serde(default, alias = "Requirements")]
    requirements: Vec<RequirementSpec>,
    #[serde(default, alias = "Zone")]
    zone: String,
    #[serde(alias = "CapacityType")]
    capacity_type: Option<String>,
}

impl StoredOffering {
    /// One offering for each zone and capacity type that it lists.
    fn expand(self) -> Vec<Offering> {
        let mut zones = vec![self.zone];
        let mut kinds = vec![self.capacity_type.unwrap_or_else(|| "on-demand".into())];
        let mut labels = Labels::new();
        for wanted in self.requirements.into_iter().filter(|r| r.operator == Operator::In) {
            match (names::current_key(&wanted.key), wanted.values.as_slice()) {
                (names::ZONE, _) => zones = wanted.values,
                (keys::CAPACITY_TYPE, _) => kinds = wanted.values,
                (key, [value]) => labels.set(key, value.as_str()),
                _ => {}
            }
        }
        // There are three capacity types, so a fourth is enough to be refused.
        let pairs =
            zones.iter().flat_map(|zone| kinds.iter().take(4).map(move |kind| (zone, kind)));
        let offering = |(zone, kind): (&String, &String)| {
            let mut offering = Offering::new(zone, kind, self.price);
            offering.labels = labels.clone();
            offering
        };
        pairs.map(offering).collect()
    }
}

/// The types in a file of Karpenter's kwok provider.
pub(super) fn parse(
    objects: &[Object],
    warnings: &mut Vec<String>,
) -> Result<Vec<InstanceType>, String> {
    let mut types = Vec::new();
    for object in objects {
        let name = object.name();
        let stored: StoredType =
            object.decode().map_err(|error| format!("instance type {name:?}: {error}"))?;
        let systems = &stored.operating_systems;
        let os = systems.iter().find(|os| *os == "linux").or(systems.first());
        let os = os.map_or("linux", String::as_str);
        if systems.len() > 1 {
            warnings.push(format!("{name:?} lists several operating systems; it runs {os:?}"));
        }
        let arch = stored.architecture.as_deref().unwrap_or("amd64");
        let offerings = stored.offerings.into_iter().flat_map(StoredOffering::expand).collect();
        types.push(instance_type(stored.name, arch, os, stored.resources, offerings));
    }
    if types.is_empty() {
        return Err("holds no instance type; give an array with at least one".into());
    }
    validate::instance_types(&types).map(|()| types)
}
