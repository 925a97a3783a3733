//! The capacity and the overhead of an instance type in a class, as Karpenter estimates them.

use lifecycle_core::{Labels, Quantity, Resources};

use super::hardware::Hardware;
use crate::class::{
    ClassSettings, DISK_SIZE, Family, Spec, keys,
    spec::{Disk, Interface},
    threshold,
};

const STORAGE: &str = "ephemeral-storage";

fn mebibytes(count: i64) -> Quantity {
    Quantity::whole(count << 20).binary()
}

/// 6% of the first CPU, 1% of the second, 0.5% of the next two, and 0.25% of the others.
fn reserved_cpu(cpus: i64) -> Quantity {
    let first: i64 = [60, 10, 5, 5].into_iter().zip(0..cpus).map(|(millis, _)| millis).sum();
    Quantity::from_millis(first + (cpus - 4).max(0) * 5 / 2)
}

/// The size of the disk that holds the ephemeral storage.
pub(super) fn disk_size(spec: &Spec) -> Quantity {
    let (disks, size) = (spec.disks(), |disk: &Disk| disk.ebs.as_ref()?.volume_size);
    let root = disks.iter().find(|it| it.root_volume == Some(true));
    let usual = match spec.family().data_device() {
        Some(device) => disks.iter().find(|it| it.device_name.as_deref() == Some(device)),
        None => disks.last(),
    };
    root.and_then(size).or(usual.and_then(size)).unwrap_or(DISK_SIZE)
}

fn efa_only(spec: &Spec) -> impl Iterator<Item = &Interface> {
    spec.network_interfaces.iter().flatten().filter(|it| it.is_efa_only())
}

impl Hardware {
    fn interfaces_on(&self, card: i32) -> i64 {
        self.cards.iter().find(|(index, _)| *index == card).map_or(0, |(_, most)| *most)
    }

    /// One pod for each secondary address, and the two daemons that use the host's network.
    fn addressable_pods(&self, spec: &Spec, reserved_enis: u32) -> i64 {
        let taken = efa_only(spec).filter(|it| it.network_card_index == 0).count() as i64;
        match self.interfaces_on(self.default_card) - taken - i64::from(reserved_enis) {
            ..=0 => 0,
            interfaces => interfaces * (self.addresses_per_interface - 1).max(0) + 2,
        }
    }

    pub(crate) fn pods(&self, spec: &Spec, reserved_enis: u32) -> i64 {
        let kubelet = spec.kubelet.as_ref();
        let stated = kubelet.and_then(|it| it.max_pods).map(|it| it.max(0).into());
        let most = stated.unwrap_or_else(|| self.addressable_pods(spec, reserved_enis));
        let per_core = kubelet.and_then(|it| it.pods_per_core);
        let per_core = per_core.filter(|it| *it > 0 && spec.family() != Family::Bottlerocket);
        per_core.map_or(most, |it| most.min(i64::from(it) * self.cpus))
    }

    pub(crate) fn efas(&self, spec: &Spec) -> i64 {
        if spec.network_interfaces.is_some() { efa_only(spec).count() as i64 } else { self.efas }
    }

    /// Whether it has all that the class asks for.
    pub(super) fn suits(&self, spec: &Spec) -> bool {
        let has_place = |it: &Interface| {
            self.has_ena && i64::from(it.device_index) < self.interfaces_on(it.network_card_index)
        };
        let nested = spec.cpu_options.as_ref().and_then(|it| it.nested_virtualization.as_deref());
        spec.network_interfaces.iter().flatten().all(has_place)
            && self.efas(spec) <= self.efas
            && (self.can_nest || nested != Some("enabled"))
            && (self.is_nitro || spec.connection_tracking.is_none())
            // AL2023 does not boot on the first Graviton.
            && !(spec.family() == Family::Al2023 && self.name.starts_with("a1."))
    }

    pub(super) fn capacity(
        &self,
        spec: &Spec,
        disk: Quantity,
        settings: &ClassSettings,
    ) -> Resources {
        let lost = (self.memory as f64 * settings.vm_memory_overhead_percent).ceil() as i64;
        let store = self.store.filter(|_| spec.uses_instance_store());
        let mut capacity = self.devices.clone();
        capacity.set("cpu", Quantity::whole(self.cpus));
        capacity.set("memory", mebibytes(self.memory - lost.clamp(0, self.memory)));
        capacity.set("pods", Quantity::whole(self.pods(spec, settings.reserved_enis)));
        capacity.set(STORAGE, store.map_or(disk, |size| Quantity::whole(size * 1_000_000_000)));
        if self.efas(spec) > 0 {
            capacity.set(keys::EFA, Quantity::whole(self.efas(spec)));
        }
        capacity
    }

    /// What the kubelet keeps back of `capacity`.
    pub(super) fn overhead(&self, spec: &Spec, capacity: &Resources) -> Resources {
        // Only Bottlerocket reserves memory for the pods that the node really takes.
        let pods = match spec.family() {
            Family::Bottlerocket => capacity.amount("pods").units(),
            _ => self.addressable_pods(spec, 0),
        };
        let defaults = [
            ("cpu", reserved_cpu(self.cpus), "", "0"),
            ("memory", mebibytes(255 + 11 * pods), "memory.available", "100Mi"),
            (STORAGE, mebibytes(1024), "nodefs.available", "10%"),
        ];
        let kubelet = spec.kubelet.clone().unwrap_or_default();
        let all = defaults.map(|(resource, for_kubelet, signal, eviction)| {
            let whole = capacity.amount(resource);
            let stated = |map: &Option<Labels>, key| threshold(map.as_ref()?.get(key)?, whole);
            let eviction = stated(&kubelet.eviction_hard, signal).or(threshold(eviction, whole));
            let kept = stated(&kubelet.kube_reserved, resource).unwrap_or(for_kubelet)
                + stated(&kubelet.system_reserved, resource).unwrap_or_default()
                + eviction.unwrap_or_default();
            (resource, kept.min(whole))
        });
        all.into_iter().collect()
    }
}
