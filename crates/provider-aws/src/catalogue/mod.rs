//! The instance types and offerings of a class.

mod capacity;
mod hardware;
mod prices;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use cloudprovider::{Catalogue, Error, InstanceType, LaunchContext, Offering};
use lifecycle_api::price_by_size;
use lifecycle_core::{Labels, MapInterner};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{
    hardware::{Hardware, Region},
    prices::Prices,
};
use crate::class::{
    Cached, ClassSettings, Classes, Counted, Image, Problem, Reservation, Spec, Status, check_node,
    image_for, keys,
};

/// A class's catalogue is dropped once nobody has asked for it for this long.
const UNUSED: Duration = Duration::from_hours(1);
/// A reservation is paid for already. What is left of the price orders the reservations.
const RESERVED_SHARE: f64 = 1e-7;

type Lists<T> = Cached<(), Arc<HashMap<String, T>>>;

#[derive(Default)]
pub(crate) struct Catalogues {
    region: Cached<(), Arc<Region>>,
    on_demand: Lists<f64>,
    spot: Lists<Vec<(String, f64)>>,
    /// By the class's name and the tenancy.
    built: Mutex<HashMap<(String, &'static str), Built>>,
}

struct Built {
    inputs: Inputs,
    catalogue: Catalogue,
    used: Instant,
}

/// All that a catalogue is built from.
struct Inputs {
    region: Arc<Region>,
    prices: Result<Prices, Problem>,
    class: ClassInputs,
}

/// Classes that agree in these share one catalogue.
#[derive(PartialEq)]
struct ClassInputs {
    spec: Spec,
    /// Each zone's ID. Without any zone, all zones of the region count.
    zones: BTreeMap<String, Option<String>>,
    /// Those whose subnets have no free address. Another class may have room there.
    full_zones: BTreeSet<String>,
    /// Without any image, every type counts as having one.
    images: Vec<Image>,
    stock: Vec<Counted<Reservation>>,
    tenancy: &'static str,
}

/// A pool's instances are dedicated only if it allows nothing else.
pub(crate) fn tenancy(context: &LaunchContext) -> &'static str {
    let requirements = context.pool.as_ref().map(|it| it.requirements()).unwrap_or_default();
    if requirements.allows(keys::TENANCY, "default") { "default" } else { "dedicated" }
}

impl ClassInputs {
    fn new(
        spec: Spec,
        found: Status,
        full_zones: BTreeSet<String>,
        stock: Vec<Counted<Reservation>>,
        tenancy: &'static str,
    ) -> Self {
        let spec = Spec {
            ami_family: Some(spec.family().name().into()),
            kubelet: spec.kubelet,
            block_device_mappings: spec.block_device_mappings,
            instance_store_policy: spec.instance_store_policy,
            network_interfaces: spec.network_interfaces,
            connection_tracking: spec.connection_tracking,
            cpu_options: spec.cpu_options,
            ..Spec::default()
        };
        let zones = found.subnets.into_iter().map(|it| (it.zone, it.zone_id)).collect();
        Self { spec, zones, full_zones, images: found.amis, stock, tenancy }
    }
}

impl Inputs {
    fn is_same(&self, other: &Self) -> bool {
        let has_same_prices = match (&self.prices, &other.prices) {
            (Ok(own), Ok(others)) => own.is_same(others),
            (own, others) => own.is_err() && others.is_err(),
        };
        has_same_prices && Arc::ptr_eq(&self.region, &other.region) && self.class == other.class
    }

    /// Each zone, with the labels of its offerings.
    fn zones(&self) -> BTreeMap<&str, Labels> {
        let labels = |id: Option<&str>| -> Labels {
            let id = id.map(|id| (keys::ZONE_ID, id));
            [(keys::TENANCY, self.class.tenancy)].into_iter().chain(id).collect()
        };
        if self.class.zones.is_empty() {
            let (all, labels) = (self.region.0.iter().flat_map(|it| &it.zones), labels(None));
            return all.map(|zone| (&**zone, labels.clone())).collect();
        }
        self.class.zones.iter().map(|(zone, id)| (zone.as_str(), labels(id.as_deref()))).collect()
    }

    /// What cannot be launched is still listed, or the nodes that run on it would be replaced.
    fn offerings(&self, it: &Hardware, zones: &BTreeMap<&str, Labels>, size: f64) -> Vec<Offering> {
        let ClassInputs { spec, full_zones, images, stock, .. } = &self.class;
        let suits =
            it.suits(spec) && (images.is_empty() || image_for(images, &it.labels).is_some());
        let offering = |zone: &str, capacity_type: &str, labels: &Labels| {
            let price = match &self.prices {
                Ok(prices) => prices.of(&it.name, zone, capacity_type),
                Err(_) => Some(size),
            };
            let mut offering = Offering::new(zone, capacity_type, price.unwrap_or(size));
            offering.available = suits
                && !full_zones.contains(zone)
                && it.zones.iter().any(|offered| **offered == *zone)
                && (price.is_some() || capacity_type == "reserved");
            offering.labels = labels.clone();
            offering
        };
        let mut all = Vec::with_capacity(zones.len() * it.capacity_types.len());
        for (zone, labels) in zones {
            all.extend(it.capacity_types.iter().map(|kind| offering(zone, kind, labels)));
        }
        for Counted { it: held, free } in
            stock.iter().filter(|held| held.it.instance_type == it.name)
        {
            let Some(labels) = zones.get(held.availability_zone.as_str()) else { continue };
            let mut reserved = offering(&held.availability_zone, "reserved", labels);
            reserved.price *= RESERVED_SHARE;
            reserved.available &= held.state == "active";
            reserved.remaining = Some(u32::try_from(*free).unwrap_or(0));
            reserved.reservation_id = Some(held.id.clone());
            reserved.labels.set(keys::RESERVATION_ID, held.id.as_str());
            reserved.labels.set(keys::RESERVATION_TYPE, held.reservation_type.as_str());
            reserved.labels.set(keys::RESERVATION_INTERRUPTIBLE, held.interruptible.to_string());
            all.push(reserved);
        }
        all
    }

    fn build(&self, settings: &ClassSettings) -> Catalogue {
        let (spec, zones, mut maps) = (&self.class.spec, self.zones(), MapInterner::default());
        let disk = capacity::disk_size(spec);
        let types = self.region.0.iter().map(|hardware| {
            let capacity = hardware.capacity(spec, disk, settings);
            let offerings = self.offerings(hardware, &zones, price_by_size(&capacity));
            let mut it = InstanceType::new(&hardware.name, capacity, offerings);
            it.overhead = hardware.overhead(spec, &it.capacity);
            it.labels = hardware.labels.clone();
            maps.share_resources(&mut it.capacity);
            maps.share_resources(&mut it.overhead);
            it
        });
        let catalogue = Catalogue::new(types.filter(|it| !it.offerings.is_empty()).collect());
        match &self.prices {
            Ok(_) => catalogue,
            Err(problem) => catalogue.without_prices(&problem.to_string()),
        }
    }
}

impl Classes {
    /// Without a class, this is the catalogue of AL2023 with its defaults, in every zone.
    pub(crate) async fn catalogue(&self, context: &LaunchContext) -> Result<Catalogue, Error> {
        context.pool.iter().try_for_each(|it| check_node(&it.template))?;
        let (name, spec, found) = match &context.class {
            Some(class) => {
                let spec = Spec::read(&class.spec)?;
                let found = self.found(class, &spec).await?;
                (class.meta.name.clone(), spec, found)
            }
            None => Default::default(),
        };
        let (stock, tenancy) = (self.stock(&spec).await?, tenancy(context));
        let full_zones = self.full_zones(&found.subnets);
        let class = ClassInputs::new(spec, found, full_zones, stock, tenancy);
        let (region, prices) = tokio::join!(self.region(), self.prices());
        let inputs = Inputs { region: region?, prices, class };

        let mut built = self.catalogues.built.lock();
        let same = built.values().find(|it| it.inputs.is_same(&inputs));
        let catalogue =
            same.map_or_else(|| inputs.build(&self.settings), |it| it.catalogue.clone());
        built.retain(|_, it| it.used.elapsed() < UNUSED);
        let entry = Built { inputs, catalogue: catalogue.clone(), used: Instant::now() };
        built.insert((name, tenancy), entry);
        Ok(catalogue)
    }
}
