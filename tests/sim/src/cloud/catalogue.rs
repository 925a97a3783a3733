//! What the cloud sells.

use cloudprovider::{Catalogue, InstanceType, Offering, OfferingId};
use lifecycle_core::Quantity;

/// The instance types, with their CPUs. Each has 4 GiB of memory for a CPU.
pub(crate) const TYPES: [(&str, u64); 4] = [("c2", 2), ("c4", 4), ("c8", 8), ("c16", 16)];
pub(crate) const ZONES: [&str; 3] = ["a", "b", "c"];
pub(super) const MAX_PODS: u64 = 30;
/// How many machines a reservation has.
pub(crate) const RESERVED: u32 = 4;

pub(crate) fn cpus_of(instance_type: &str) -> u64 {
    TYPES.iter().find(|(name, _)| *name == instance_type).map_or(0, |(_, cpus)| *cpus)
}

/// On demand and spot. A larger machine costs a little less for each CPU.
pub(crate) fn prices(cpus: u64) -> [f64; 2] {
    let on_demand = 0.05 * cpus as f64 + 0.004;
    [on_demand, on_demand * 0.35]
}

pub(super) fn reservation() -> OfferingId {
    OfferingId::new("c4", "a", "reserved")
}

/// `factors` scales each type's prices, and `reserved` is what is left of a reservation.
pub(super) fn catalogue(factors: [f64; TYPES.len()], reserved: Option<u32>) -> Catalogue {
    let instance_type = |((name, cpus), factor): ((&str, u64), f64)| {
        let in_zone = |zone| {
            let kinds = ["on-demand", "spot"].into_iter().zip(prices(cpus));
            kinds.map(move |(kind, price)| Offering::new(zone, kind, price * factor))
        };
        let mut offerings: Vec<_> = ZONES.into_iter().flat_map(in_zone).collect();
        let id = reservation();
        if reserved.is_some() && id.instance_type == name {
            let mut offering = Offering::new(id.zone, id.capacity_type, 0.01);
            offering.remaining = reserved;
            offerings.push(offering);
        }
        let whole = |amount: u64| Quantity::whole(amount as i64);
        let capacity = [
            ("cpu", whole(cpus)),
            ("memory", whole(cpus << 32).binary()),
            ("pods", whole(MAX_PODS)),
        ];
        let mut it = InstanceType::new(name, capacity.into_iter().collect(), offerings);
        it.labels =
            [("kubernetes.io/arch", "amd64"), ("kubernetes.io/os", "linux")].into_iter().collect();
        it
    };
    Catalogue::new(TYPES.into_iter().zip(factors).map(instance_type).collect())
}
