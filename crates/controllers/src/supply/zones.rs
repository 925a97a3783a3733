//! Learns which labels the cloud and the CSI drivers give the Nodes in each zone that a provider lists.
//!
//! Azure's failure domain `1` has Nodes in the zone `eastus-1`. Hetzner's `fsn1` has them in
//! `fsn1-dc14`, and its volumes select `csi.hetzner.cloud/location: fsn1`.

use std::collections::{BTreeMap, BTreeSet};

use cluster_state::View;
use lifecycle_api::{Catalogue, Claim, Node, Pool, keys, storage::CsiNode};
use lifecycle_core::{
    Labels,
    names::{REGION, ZONE},
};
use serde::{Deserialize, Serialize};

use crate::store::Record;

pub(crate) const OBSERVED_ZONES: Record<ObservedZones> = Record::new(keys::OBSERVED_ZONES);

/// It holds for as long as a zone is listed, because a volume outlives the last Node in its zone.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedZones {
    zones: BTreeMap<String, Labels>,
}

/// A Node in a listed zone.
struct Sample<'a> {
    node: &'a Node,
    /// Its claim, if that was launched into the zone with the pool's node class.
    claim: Option<&'a Claim>,
    /// Its CSINode, once a driver has registered a topology key.
    csi: Option<&'a CsiNode>,
}

impl<'a> Sample<'a> {
    /// With its zone among `listed`. Without a claim that says so, the Node's labels must name it.
    fn new<'z>(
        view: &'a View,
        pool: &Pool,
        node: &'a Node,
        listed: &BTreeSet<&'z str>,
    ) -> Option<(&'z str, Self)> {
        let (zone, region) = (node.meta.labels.get(ZONE), node.meta.labels.get(REGION));
        // A machine that has landed in another listed zone says nothing about the one asked for.
        let is_in = |bought| {
            [zone, within_region(&node.meta.labels)].contains(&Some(bought))
                || zone.is_none_or(|it| !listed.contains(it))
        };
        let claim = view.claim_of(node).map(|it| &**it).filter(|it| {
            it.spec.class == pool.template.class && it.meta.labels.get(ZONE).is_some_and(is_in)
        });
        let names = match claim {
            Some(claim) => [claim.meta.labels.get(ZONE), None, None],
            None => [zone, within_region(&node.meta.labels), region],
        };
        let found = names.into_iter().flatten().find_map(|it| listed.get(it))?;
        let csi = view.get::<CsiNode>("", &node.meta.name).map(|it| &**it);
        let csi = csi.filter(|it| it.topology_keys().any(|key| node.meta.labels.contains(key)));
        Some((*found, Self { node, claim, csi }))
    }

    fn rank(&self) -> impl Ord + use<'a> {
        (self.claim.is_some(), self.csi.is_some(), self.node.meta.created, &self.node.meta.name)
    }

    /// Corrects what is `known` of the Nodes in `listed`.
    fn teach(&self, listed: &str, known: &mut Labels) {
        let labels = &self.node.meta.labels;
        let (zone, region) = (labels.get(ZONE), labels.get(REGION));
        let is_clouds = |region: &&str| match self.claim {
            Some(claim) => claim.meta.labels.get(REGION) != Some(region),
            // Somebody may have labelled this Node by hand, and will not label the next.
            None => zone.is_some_and(|zone| zone.starts_with(region)),
        };
        let mut fresh = Labels::new();
        zone.filter(|it| *it != listed).inspect(|it| fresh.set(ZONE, *it));
        region.filter(is_clouds).inspect(|it| fresh.set(REGION, *it));
        for key in self.csi.iter().flat_map(|it| it.topology_keys()) {
            // Any other value may name a host or a rack, which the next Node need not share.
            let value =
                labels.get(key).filter(|it| [zone, region, Some(listed)].contains(&Some(it)));
            value.filter(|_| key != ZONE && key != REGION).inspect(|it| fresh.set(key, *it));
        }
        if self.claim.is_none() {
            fresh.overlay(known);
        } else if self.csi.is_none() {
            known.retain(|key, _| key != ZONE && key != REGION);
            fresh.overlay(known);
        }
        *known = fresh;
    }
}

/// `1` for the zone `eastus-1` in the region `eastus`.
fn within_region(labels: &Labels) -> Option<&str> {
    labels.get(ZONE)?.strip_prefix(labels.get(REGION)?)?.strip_prefix('-')
}

impl ObservedZones {
    pub(crate) fn of(view: &View, pool: &Pool) -> Self {
        OBSERVED_ZONES.of_pool(view, pool).ok().unwrap_or_default()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.zones.is_empty()
    }

    /// What the pool should store now, given the catalogue as its provider lists it.
    pub(crate) fn updated(view: &View, pool: &Pool, catalogue: &Catalogue) -> Self {
        let listed = catalogue.choices().map(|it| it.offering.zone.as_str());
        let listed: BTreeSet<_> = listed.filter(|it| !it.is_empty()).collect();
        let labelled = view.all::<Node>().filter(|it| !it.has_taint(keys::CLOUD_UNINITIALIZED));
        let mut best = BTreeMap::<_, Sample<'_>>::new();
        for (zone, sample) in labelled.filter_map(|it| Sample::new(view, pool, it, &listed)) {
            if best.get(zone).is_none_or(|it| it.rank() < sample.rank()) {
                best.insert(zone, sample);
            }
        }
        let stored = Self::of(view, pool);
        let mut zones = stored.zones.clone();
        for (zone, sample) in best {
            // A new Node's drivers register after it is Ready, and are expected until then.
            let awaits_drivers = sample.claim.is_some() && sample.csi.is_none();
            let expected = || if awaits_drivers { stored.labels_in(zone) } else { Labels::new() };
            sample.teach(zone, zones.entry(zone.into()).or_insert_with(expected));
        }
        zones.retain(|zone, labels| listed.contains(zone.as_str()) && !labels.is_empty());
        Self { zones }
    }

    /// A zone that has had no Node is expected to name its labels as the others do.
    fn labels_in(&self, zone: &str) -> Labels {
        if let Some(known) = self.zones.get(zone) {
            return known.clone();
        }
        let mut expected = Labels::new();
        for (other, labels) in self.zones.iter().filter(|_| !zone.is_empty()) {
            let region = labels.get(REGION).filter(|it| it != other);
            let is_numbered = within_region(labels) == Some(other) && zone.parse::<u8>().is_ok();
            for (key, value) in labels.iter() {
                match region {
                    _ if value == other => expected.set(key, zone),
                    Some(region) if is_numbered && labels.get(ZONE) == Some(value) => {
                        expected.set(key, format!("{region}-{zone}"));
                    }
                    Some(region)
                        if value == region && (is_numbered || zone.starts_with(region)) =>
                    {
                        expected.set(key, region);
                    }
                    _ => {}
                }
            }
        }
        expected
    }

    pub(super) fn apply(mut self, catalogue: Catalogue) -> Catalogue {
        // A catalogue that was not learnt from, as that of `plan`, may name its zones in another way.
        self.zones.retain(|zone, _| catalogue.choices().any(|it| it.offering.zone == *zone));
        if self.is_empty() {
            return catalogue;
        }
        let mut by_zone = BTreeMap::new();
        catalogue.map_types(|it| {
            for offering in &mut it.offerings {
                let labels = by_zone.entry(offering.zone.clone());
                offering.node_labels = labels.or_insert_with_key(|it| self.labels_in(it)).clone();
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use lifecycle_api::{InstanceType, Offering, Stage};
    use serde_json::{Value, json};

    use super::*;
    use crate::{supply::corrections::Corrected, testing::*};

    const CSI: &str = "csi.example.com/place";

    fn listing(zones: [&str; 2]) -> Catalogue {
        let offerings = zones.map(|zone| Offering::new(zone, "spot", 1.0));
        Catalogue::new(vec![InstanceType::new("small", Default::default(), offerings.into())])
    }

    /// A Node with this zone, region and topology key. It is Joiner's if it was `bought` in a zone.
    fn machine(name: &str, bought: Option<&str>, [zone, region, place]: [&str; 3]) -> Vec<Value> {
        let labelled = json!({"metadata": {"labels": {ZONE: zone, REGION: region, CSI: place}}});
        let drivers = json!([{"name": "disks", "topologyKeys": [CSI]}]);
        let csi =
            json!({"kind": "CSINode", "metadata": {"name": name}, "spec": {"drivers": drivers}});
        let Some(bought) = bought else { return vec![new_node(name, labelled), csi] };
        let claim =
            claim_at(Stage::Initialized, name, json!({"metadata": {"labels": {ZONE: bought}}}));
        vec![claim, node(name, labelled), csi]
    }

    /// Stores what the pool has learnt, and returns the labels that it expects in each zone.
    fn learn(fixture: &Fixture, listed: &Catalogue) -> Vec<String> {
        let pool = fixture.pool("default");
        let learnt = ObservedZones::updated(&fixture.cluster.view(), &pool, listed);
        fixture.put(state(recorded(keys::OBSERVED_ZONES, json!(learnt))));
        let real = Corrected::new(&fixture.cluster.view(), &pool, listed).real;
        let labels = real.choices().map(|it| [ZONE, REGION, CSI].map(|key| it.node_label(key)));
        labels.map(|it| it.map(|it| it.unwrap_or("?")).join(" ")).collect()
    }

    #[test]
    fn one_node_teaches_its_zone_and_how_the_others_are_named() {
        for (listed, labels, expected) in [
            (
                ["1", "2"],
                ["eastus-1", "eastus", "eastus-1"],
                ["eastus-1 eastus eastus-1", "eastus-2 eastus eastus-2"],
            ),
            (
                ["fsn1", "nbg1"],
                ["fsn1-dc14", "fsn1", "fsn1"],
                ["fsn1-dc14 fsn1 fsn1", "nbg1 nbg1 nbg1"],
            ),
            (
                ["eu-1a", "eu-1b"],
                ["eu-1a", "eu-1", "eu-1a"],
                ["eu-1a eu-1 eu-1a", "eu-1b eu-1 eu-1b"],
            ),
            (["eu-1a", "us-1a"], ["eu-1a", "eu-1", "host-7"], ["eu-1a eu-1 ?", "us-1a ? ?"]),
        ] {
            for bought in [Some(listed[0]), None] {
                let fixture = Fixture::new(machine("a", bought, labels));
                fixture.put(pool("default", json!({})));
                assert_eq!(learn(&fixture, &listing(listed)), expected, "{bought:?}");
            }
        }
    }

    #[test]
    fn only_a_claim_links_a_zone_to_a_name_that_is_unlike_it() {
        let listed = listing(["a", "b"]);
        for (bought, labels, expected) in [
            (Some("a"), ["hall-9", "paris", "hall-9"], "hall-9 paris hall-9"),
            (None, ["hall-9", "paris", "hall-9"], "a ? ?"),
            (None, ["a", "paris", "a"], "a ? a"),
            (Some("a"), ["b", "paris", "b"], "a ? a"),
        ] {
            let fixture = Fixture::new(machine("a", bought, labels));
            fixture.put(pool("default", json!({})));
            assert_eq!(learn(&fixture, &listed)[0], expected);
        }
    }

    #[test]
    fn what_is_learnt_outlives_its_node_but_not_its_zone() {
        let (listed, expected) = (listing(["1", "2"]), "eastus-1 eastus eastus-1");
        let first = Fixture::new(machine("a", Some("1"), ["eastus-1", "eastus", "eastus-1"]));
        first.put(pool("default", json!({})));
        let learnt = ObservedZones::updated(&first.cluster.view(), &first.pool("default"), &listed);

        let stored = state(recorded(keys::OBSERVED_ZONES, json!(learnt)));
        let later = Fixture::new([pool("default", json!({})), stored]);
        assert_eq!(learn(&later, &listed)[0], expected);
        let taint = json!({"key": keys::CLOUD_UNINITIALIZED, "effect": "NoSchedule"});
        let in_one = || json!({"metadata": {"labels": {ZONE: "1"}}});
        later.put(claim_at(Stage::Registered, "b", in_one()));
        later.put(node("b", with(in_one(), json!({"spec": {"taints": [taint]}}))));
        assert_eq!(learn(&later, &listed)[0], expected, "the cloud has not labelled it");
        later.put(node("b", json!({"metadata": {"labels": {ZONE: "eastus-1", REGION: "eastus"}}})));
        assert_eq!(learn(&later, &listed)[0], expected, "its driver has not started");
        let mixed = learn(&later, &listing(["1", "eastus-2"]));
        assert_eq!(mixed[1], "eastus-2 eastus ?");
        assert_eq!(learn(&later, &listing(["x", "y"])), ["x ? ?", "y ? ?"]);
    }
}
