//! Turns a MachineDeployment and its templates into an instance type.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use cloudprovider::{CreateRequest, InstanceType, Offering, OfferingId, validate};
use jiff::Timestamp;
use lifecycle_api::{
    NodeClass, Pool,
    keys::{CAPACITY_TYPE, is_ephemeral},
};
use lifecycle_core::{
    LabelSelector, Labels, Quantity, Requirements, Resources, Taint, merge, names,
};
use serde::Deserialize;

use crate::{
    bootstrap::{Format, entries, parse_taint},
    keys,
    objects::{Cluster, Deployment, Machine, Source, Template, items, text},
};

const SET_ASIDE_FOR: Duration = Duration::from_mins(10);
/// What a spot machine that states no price costs, as a share of the default price.
const SPOT_SHARE: f64 = 0.4;
/// The kubelet's default threshold for evicting pods.
const MEMORY_OVERHEAD: Quantity = Quantity::whole(100 << 20).binary();
const DEFAULT_PODS: Quantity = Quantity::whole(110);
/// Many infrastructure providers state no architecture. cluster-autoscaler assumes this one, too.
const DEFAULT_ARCH: &str = "amd64";

/// Whether `class` selects the deployment with `labels`.
pub(crate) fn selector(class: Option<&NodeClass>) -> Result<impl Fn(&Labels) -> bool, String> {
    let given = class.and_then(|it| it.spec.get("scalableResourceSelector"));
    let selector = given.map(Option::<LabelSelector>::deserialize).transpose();
    let selector = selector.map_err(|it| format!("scalableResourceSelector: {it}"))?.flatten();
    Ok(move |labels: &Labels| match &selector {
        Some(selector) => selector.matches(labels),
        None => labels.contains(keys::MEMBER),
    })
}

/// When Joiner last gave up on a Machine of each offering. Another template starts afresh.
#[derive(Default)]
pub(crate) struct SetAside(BTreeMap<(OfferingId, Source), Timestamp>);

impl SetAside {
    pub(crate) fn note(&mut self, machine: &Machine) {
        let given_up = machine.meta.annotations.get(keys::NEVER_PROVISIONED);
        let Some(at) = given_up.and_then(|it| it.parse::<Timestamp>().ok()) else { return };
        let Some(launch) = machine.launch() else { return };
        self.0.retain(|_, earlier| is_recent(*earlier, at));
        let latest = self.0.entry((launch.offering, launch.source)).or_insert(at);
        *latest = at.max(*latest);
    }

    pub(crate) fn has(&self, offering: &OfferingId, source: &Source, now: Timestamp) -> bool {
        let mut all = self.0.iter();
        // A Machine without a failure domain has failed for every zone.
        let covers = |failed: &OfferingId| {
            (failed.zone.is_empty() || failed.zone == offering.zone)
                && (&failed.instance_type, &failed.capacity_type)
                    == (&offering.instance_type, &offering.capacity_type)
        };
        all.any(|((failed, from), at)| covers(failed) && from == source && is_recent(*at, now))
    }
}

fn is_recent(at: Timestamp, now: Timestamp) -> bool {
    Duration::try_from(now.duration_since(at)).unwrap_or_default() < SET_ASIDE_FOR
}

/// A deployment with the templates that it names.
pub(crate) struct Blueprint {
    pub(crate) deployment: Arc<Deployment>,
    pub(crate) source: Source,
    pub(crate) infrastructure: Arc<Template>,
    pub(crate) bootstrap: Option<Arc<Template>>,
}

/// A zone, with the failure domain that puts a Machine there.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Placement {
    pub(crate) zone: String,
    pub(crate) failure_domain: Option<String>,
}

impl Blueprint {
    fn annotation(&self, key: &str) -> Option<&str> {
        self.deployment.meta.annotations.get(key).map(str::trim)
    }

    fn size(&self, name: &str) -> Option<&str> {
        self.annotation(&format!("{}{name}", keys::CAPACITY)).filter(|it| !it.is_empty())
    }

    /// The format of its bootstrap template with the spec of its clones, if Joiner can edit them.
    pub(crate) fn editable_bootstrap(&self) -> Option<(Format, &serde_json::Value)> {
        let (reference, template) = self.source.bootstrap.as_ref().zip(self.bootstrap.as_ref())?;
        Some((Format::of(reference, &template.api_version)?, template.cloned_spec()))
    }

    fn capacity(&self) -> Result<Resources, String> {
        let reported = self.infrastructure.status.get("capacity").map(Resources::deserialize);
        let unreadable = |it| format!("status.capacity of {}: {it}", self.source.infrastructure);
        let mut capacity = reported.transpose().map_err(unreadable)?.unwrap_or_default();
        for (annotation, resource) in [
            ("cpu", "cpu"),
            ("memory", "memory"),
            ("ephemeral-disk", "ephemeral-storage"),
            ("maxPods", "pods"),
            ("gpu-count", self.size("gpu-type").unwrap_or("nvidia.com/gpu")),
        ] {
            let Some(amount) = self.size(annotation) else { continue };
            let unreadable = |it| format!("the annotation {}{annotation}: {it}", keys::CAPACITY);
            capacity.set(resource, amount.parse::<Quantity>().map_err(unreadable)?);
        }
        capacity.drop_zeros();
        if let Some(missing) = ["cpu", "memory"].into_iter().find(|it| !capacity.contains(it)) {
            return Err(format!(
                "its {missing} is unknown, because {} reports none; annotate it with {}{missing}",
                self.source.infrastructure,
                keys::CAPACITY
            ));
        }
        if !capacity.contains("pods") {
            capacity.set("pods", DEFAULT_PODS);
        }
        Ok(capacity)
    }

    /// The labels that its Nodes get without Joiner. Each source overrides those before it.
    fn labels(&self) -> Result<Labels, String> {
        let status = &self.infrastructure.status;
        let mut labels = Labels::new();
        labels.set(names::OS, text(status, "/nodeInfo/operatingSystem").unwrap_or("linux"));
        if let Some(architecture) = text(status, "/nodeInfo/architecture") {
            labels.set(names::ARCH, architecture);
        }
        let own = self.editable_bootstrap().map(|(format, spec)| format.read(spec).0);
        let mut own = own.unwrap_or_default();
        own.retain(|key, value| validate::pair("", key, value).is_ok());
        labels.overlay(&own);
        let mut synced = self.deployment.spec.template.meta.labels.clone();
        synced.retain(|key, _| {
            key.starts_with("node-role.kubernetes.io/")
                || names::is_in_domain(key, "node-restriction.kubernetes.io")
                || names::is_in_domain(key, "node.cluster.x-k8s.io")
        });
        labels.overlay(&synced);
        for entry in entries(self.size("labels").unwrap_or_default()) {
            let (key, value) = entry.split_once('=').ok_or_else(|| {
                format!("the annotation {}labels has {entry:?}; write key=value", keys::CAPACITY)
            })?;
            labels.set(names::current_key(key.trim()), value.trim());
        }
        Ok(labels)
    }

    /// The taints that its Nodes keep, which those in `startup` are not.
    fn taints(&self, startup: &[Taint]) -> Result<Vec<Taint>, String> {
        let stated = entries(self.size("taints").unwrap_or_default()).map(|entry| {
            parse_taint(entry).ok_or_else(|| {
                let key = keys::CAPACITY;
                format!("the annotation {key}taints has {entry:?}; write key=value:NoSchedule")
            })
        });
        let mut taints = stated.collect::<Result<Vec<_>, _>>()?;
        let own = self.editable_bootstrap().map(|(format, spec)| format.read(spec).1);
        let propagated = items(&self.deployment.spec.template.spec, "/taints").iter();
        let propagated = propagated.filter_map(|it| Taint::deserialize(it).ok());
        let mut others: Vec<_> = own.into_iter().flatten().chain(propagated).collect();
        others.retain(|it| validate::pair("", &it.key, &it.value).is_ok());
        merge::add_missing(&mut taints, &others);
        taints.retain(|it| !is_ephemeral(it) && !merge::contains(startup, it));
        Ok(taints)
    }

    pub(crate) fn placements(&self, cluster: &Cluster) -> Result<Vec<Placement>, String> {
        let place = |zone: &str, domain: Option<&str>| Placement {
            zone: zone.trim().into(),
            failure_domain: domain.map(|it| it.trim().into()),
        };
        let pinned = text(&self.deployment.spec.template.spec, "/failureDomain");
        let labels = self.labels()?;
        let listed = self.annotation(keys::FAILURE_DOMAINS);
        let domains = match (listed, labels.get(names::ZONE), pinned) {
            (Some(listed), ..) => entries(listed).collect(),
            (None, Some(zone), _) => return Ok(vec![place(zone, pinned)]),
            (None, None, Some(pinned)) => vec![pinned],
            (None, None, None) => cluster.failure_domains(),
        };
        if domains.is_empty() {
            return Ok(vec![place(labels.get(names::ZONE).unwrap_or_default(), pinned)]);
        }
        let split = domains.into_iter().map(|it| it.split_once('=').unwrap_or((it, it)));
        Ok(split.map(|(domain, zone)| place(zone, Some(domain))).collect())
    }

    /// Where the Machine of `request` goes, unless its zone is no longer listed.
    ///
    /// A template may rule out some of the Cluster's failure domains, as one that names a subnet
    /// does. So the infrastructure provider chooses, unless the user or a pod has asked for a zone.
    pub(crate) fn placement_for(
        &self,
        cluster: &Cluster,
        request: &CreateRequest,
    ) -> Result<Option<Placement>, String> {
        let (all, claim) = (self.placements(cluster)?, &request.claim);
        let mut wanted: Requirements = claim.spec.requirements.iter().collect();
        wanted.add_labels(&claim.meta.labels);
        // Provisioning gives a claim every zone that its pods can run in.
        let written = request.template.pool.as_ref().map(|it| it.requirements());
        let is_asked_for = self.annotation(keys::FAILURE_DOMAINS).is_some()
            || written.as_ref().unwrap_or(&wanted).get(names::ZONE).is_some()
            || all.iter().any(|it| !wanted.allows(names::ZONE, &it.zone));
        if all.len() > 1 && !is_asked_for {
            return Ok(Some(Placement::default()));
        }
        Ok(all.into_iter().find(|it| it.zone == request.offering.zone))
    }

    fn price(&self, capacity: &Resources, capacity_type: &str) -> Result<f64, String> {
        if let Some(stated) = self.annotation(keys::PRICE) {
            let price = stated.parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
            return price.ok_or_else(|| {
                format!("the annotation {} is {stated:?}; write a number such as 0.25", keys::PRICE)
            });
        }
        Ok(price_by_size(capacity, capacity_type))
    }

    pub(crate) fn max_size(&self) -> Result<Option<u32>, String> {
        let Some(stated) = self.annotation(keys::MAX_SIZE) else { return Ok(None) };
        let unreadable =
            |_| format!("the annotation {} is {stated:?}; write a whole number", keys::MAX_SIZE);
        stated.parse().map(Some).map_err(unreadable)
    }

    /// Those of `machines` that Joiner has made from it.
    pub(crate) fn own<'a>(
        &self,
        machines: impl IntoIterator<Item = &'a Machine>,
    ) -> impl Iterator<Item = &'a Machine> {
        let name = Some(self.deployment.meta.name.as_str());
        machines.into_iter().filter(move |it| it.meta.labels.get(keys::DEPLOYMENT) == name)
    }

    /// How many more Machines its maximum allows, beside its replicas and Joiner's in `machines`.
    pub(crate) fn room<'a>(
        &self,
        machines: impl IntoIterator<Item = &'a Machine>,
    ) -> Result<Option<u32>, String> {
        let Some(max) = self.max_size()? else { return Ok(None) };
        let own = u32::try_from(self.own(machines).count()).unwrap_or(u32::MAX);
        Ok(Some(max.saturating_sub(self.deployment.spec.replicas).saturating_sub(own)))
    }

    /// Its type, with every offering available.
    pub(crate) fn instance_type(
        &self,
        cluster: &Cluster,
        pool: Option<&Pool>,
    ) -> Result<InstanceType, String> {
        let (capacity, mut labels) = (self.capacity()?, self.labels()?);
        let capacity_type = labels.remove(CAPACITY_TYPE).unwrap_or_else(|| "on-demand".into());
        labels
            .retain(|key, _| ![names::ZONE, names::INSTANCE_TYPE, names::HOSTNAME].contains(&key));
        let price = self.price(&capacity, &capacity_type)?;
        let placements = self.placements(cluster)?.into_iter();
        let offerings = placements.map(|it| Offering::new(it.zone, &*capacity_type, price));
        let mut it = InstanceType::new(&self.deployment.meta.name, capacity, offerings.collect());
        it.overhead.set("memory", MEMORY_OVERHEAD);
        // A pool that requires another architecture says that its deployments have that one.
        it.is_arch_assumed = !labels.contains(names::ARCH)
            && pool.is_none_or(|it| it.requirements().allows(names::ARCH, DEFAULT_ARCH));
        if it.is_arch_assumed {
            labels.set(names::ARCH, DEFAULT_ARCH);
        }
        let startup = pool.map_or(&[][..], |it| &it.template.startup_taints);
        (it.labels, it.taints) = (labels, self.taints(startup)?);
        validate::instance_type(&it)?;
        Ok(it)
    }
}

fn price_by_size(capacity: &Resources, capacity_type: &str) -> f64 {
    let by_size = lifecycle_api::price_by_size(capacity);
    if capacity_type == "spot" { by_size * SPOT_SHARE } else { by_size }
}

/// Brings the default prices to the level of those that are stated, so that the two compare.
pub(crate) fn scale_default_prices(types: &mut [InstanceType], is_stated: impl Fn(&str) -> bool) {
    let (mut stated, mut by_size) = (0.0, 0.0);
    for it in types.iter().filter(|it| is_stated(&it.name)) {
        // A machine that is already paid for says nothing about the others.
        let Some(offering) = it.offerings.first().filter(|it| it.price > 0.0) else { continue };
        stated += offering.price;
        by_size += price_by_size(&it.capacity, &offering.capacity_type);
    }
    let others = types.iter_mut().filter(|it| by_size > 0.0 && !is_stated(&it.name));
    others.flat_map(|it| &mut it.offerings).for_each(|it| it.price *= stated / by_size);
}
