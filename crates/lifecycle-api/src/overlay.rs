//! NodeOverlays, which correct a catalogue's prices and add resources to its instance types.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use lifecycle_core::{Conditions, Labels, Meta, Operator, Quantity, RequirementSpec, Resources};
use serde::Deserialize;

use crate::{Catalogue, Choice, InstanceType, Pool, validate_requirement};

/// What the kubelet measures itself.
const STANDARD_RESOURCES: [&str; 4] = ["cpu", "memory", "ephemeral-storage", "pods"];
/// Sums of prices must stay finite.
const MAX_NUMBER: f64 = 1e12;

/// A NodeOverlay of `karpenter.sh/v1alpha1`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeOverlay {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: Spec,
    /// Its status.
    pub status: OverlayStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    requirements: Option<Vec<RequirementSpec>>,
    price: Option<String>,
    price_adjustment: Option<String>,
    capacity: Resources,
    weight: i32,
}

/// Whether a [`NodeOverlay`] is applied.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OverlayStatus {
    /// `ValidationSucceeded` and `Ready`.
    pub conditions: Conditions,
}

/// Why a [`NodeOverlay`] is not applied.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct OverlayRejection {
    /// The reason of its condition: `RuntimeValidation` or `Conflict`.
    pub reason: &'static str,
    /// What is wrong.
    pub message: String,
}

#[derive(Clone, Copy)]
enum PriceChange {
    Set(f64),
    Add(f64),
    AddPercent(f64),
}

impl PriceChange {
    fn applied_to(self, price: f64) -> f64 {
        match self {
            Self::Set(new) => new,
            Self::Add(amount) => (price + amount).max(0.0),
            Self::AddPercent(percent) => (price * (1.0 + percent / 100.0)).max(0.0),
        }
    }
}

fn unsigned(text: &str) -> Option<f64> {
    let is_plain = text.bytes().all(|it| it.is_ascii_digit() || it == b'.');
    text.parse().ok().filter(|number| is_plain && *number <= MAX_NUMBER)
}

fn adjustment(text: &str) -> Option<PriceChange> {
    let signed = |text: &str| match text.split_at_checked(1)? {
        ("+", digits) => unsigned(digits),
        ("-", digits) => unsigned(digits).map(|it| -it),
        _ => None,
    };
    match text.strip_suffix('%') {
        Some(percent) => signed(percent).filter(|it| *it >= -100.0).map(PriceChange::AddPercent),
        None => signed(text).map(PriceChange::Add),
    }
}

/// The part of an instance type that only one overlay of each weight may set.
#[derive(PartialEq, Eq, Hash)]
enum Part<'a> {
    PriceOfOffering(usize),
    Resource(&'a str),
}

impl NodeOverlay {
    /// The condition that says whether it is applied.
    pub const VALID: &str = "ValidationSucceeded";
    /// That condition's reason if another overlay of its weight sets the same thing.
    pub const CONFLICT: &str = "Conflict";

    /// What selects its offerings.
    pub fn requirements(&self) -> &[RequirementSpec] {
        self.spec.requirements.as_deref().unwrap_or_default()
    }

    /// The resources that it sets.
    pub fn capacity(&self) -> &Resources {
        &self.spec.capacity
    }

    fn price_change(&self) -> Result<Option<PriceChange>, String> {
        match (&self.spec.price, &self.spec.price_adjustment) {
            (None, None) => Ok(None),
            (Some(_), Some(_)) => Err("spec: set price or priceAdjustment, but not both".into()),
            (Some(text), None) => unsigned(text)
                .map(|it| Some(PriceChange::Set(it)))
                .ok_or_else(|| format!("spec.price: {text:?} is not a price such as \"0.25\"")),
            (None, Some(text)) => adjustment(text).map(Some).ok_or_else(|| {
                format!("spec.priceAdjustment: {text:?} is not like \"+0.1\" or \"-15%\"")
            }),
        }
    }

    fn validate(&self) -> Result<(), String> {
        if let Some(cause) = &self.meta.unreadable {
            return Err(format!("the object cannot be read: {cause}"));
        }
        let requirements = self.spec.requirements.as_ref();
        let requirements = requirements.ok_or("spec.requirements: is missing; [] selects all")?;
        for (index, it) in requirements.iter().enumerate() {
            let checked = match it.operator {
                Operator::NotIn if it.values.is_empty() => {
                    Err(format!("{} NotIn needs a value", it.key))
                }
                _ => validate_requirement(it),
            };
            checked.map_err(|why| format!("spec.requirements[{index}]: {why}"))?;
        }
        for (name, amount) in self.spec.capacity.entries() {
            if STANDARD_RESOURCES.contains(&name) {
                return Err(format!("spec.capacity: {name} is not an extended resource"));
            }
            if *amount < Quantity::ZERO {
                return Err(format!("spec.capacity: {name} is negative"));
            }
        }
        self.price_change().map(drop)
    }

    /// The positions of the type's offerings that it selects in a pool with these labels.
    fn selected(&self, of_pool: &Labels, instance_type: &InstanceType) -> Vec<usize> {
        let offerings = instance_type.offerings.iter().enumerate();
        let selected = offerings.filter(|(_, offering)| {
            let choice = Choice { instance_type, offering };
            let mut requirements = self.spec.requirements.iter().flatten();
            requirements.all(|it| it.matches(choice.label(&it.key).or(of_pool.get(&it.key))))
        });
        selected.map(|(position, _)| position).collect()
    }

    /// Whether it selects an offering of the pool's catalogue.
    pub fn selects_any(&self, pool: &Pool, catalogue: &Catalogue) -> bool {
        let labels = pool.claim_labels();
        catalogue.types().iter().any(|it| !self.selected(&labels, it).is_empty())
    }

    /// The strongest first. Of two that conflict, the later name wins, as in Karpenter.
    fn in_order<'a>(overlays: &[&'a Self]) -> Vec<&'a Self> {
        let mut ordered = overlays.to_vec();
        ordered.sort_by_key(|it| Reverse((it.spec.weight, &it.meta.name)));
        ordered
    }

    /// Those of `overlays` that are invalid, or that conflict in one of these pools, by name.
    pub fn rejections(
        overlays: &[&Self],
        pools: &[(&Pool, &Catalogue)],
    ) -> BTreeMap<String, OverlayRejection> {
        let ordered = Self::in_order(overlays);
        let by_weight = ordered.chunk_by(|a, b| a.spec.weight == b.spec.weight);
        by_weight.flat_map(|overlays| Self::rejections_of_one_weight(overlays, pools)).collect()
    }

    fn rejections_of_one_weight(
        overlays: &[&Self],
        pools: &[(&Pool, &Catalogue)],
    ) -> BTreeMap<String, OverlayRejection> {
        let (mut rejections, mut owners) = (BTreeMap::new(), HashMap::new());
        let pools = if overlays.len() > 1 { pools } else { &[] };
        for overlay in overlays {
            let (name, spec) = (&overlay.meta.name, &overlay.spec);
            if let Err(message) = overlay.validate() {
                let rejection = OverlayRejection { reason: "RuntimeValidation", message };
                rejections.insert(name.clone(), rejection);
                continue;
            }
            let sets_price = spec.price.is_some() || spec.price_adjustment.is_some();
            let mut parts = Vec::new();
            for (position, (pool, catalogue)) in pools.iter().enumerate() {
                let labels = pool.claim_labels();
                for it in catalogue.types() {
                    let offerings = overlay.selected(&labels, it);
                    let resources = spec.capacity.keys().filter(|_| !offerings.is_empty());
                    let prices = offerings.iter().copied().filter(|_| sets_price);
                    let set =
                        prices.map(Part::PriceOfOffering).chain(resources.map(Part::Resource));
                    parts.extend(set.map(|part| (position, &it.name, part)));
                }
            }
            let Some((taken, other)) = parts.iter().find_map(|it| Some((it, owners.get(it)?)))
            else {
                owners.extend(parts.into_iter().map(|part| (part, name)));
                continue;
            };
            let (position, instance_type, part) = taken;
            let what = if let Part::Resource(name) = part { name } else { "price" };
            let pool = &pools[*position].0.meta.name;
            let message = format!(
                "the overlay {other} has the same weight, and also sets the {what} of {instance_type} in pool {pool}"
            );
            rejections.insert(name.clone(), OverlayRejection { reason: Self::CONFLICT, message });
        }
        rejections
    }

    /// The pool's catalogue with those of `overlays` that are not [rejected](Self::rejections) in
    /// it. The strongest overlay decides each price and each resource, so changes do not add up.
    pub fn apply(overlays: &[&Self], pool: &Pool, catalogue: &Catalogue) -> Catalogue {
        if overlays.is_empty() {
            return catalogue.clone();
        }
        let rejections = Self::rejections(overlays, &[(pool, catalogue)]);
        let accepted = Self::in_order(overlays).into_iter().rev();
        let accepted = accepted.filter(|it| !rejections.contains_key(&it.meta.name));
        let weakest_first: Vec<_> =
            accepted.map(|it| (it, it.price_change().ok().flatten())).collect();
        let labels = pool.claim_labels();
        catalogue.map_types(|it| {
            let listed: Vec<_> = it.offerings.iter().map(|offering| offering.price).collect();
            for (overlay, change) in &weakest_first {
                let selected = overlay.selected(&labels, it);
                if !selected.is_empty() {
                    it.capacity.overlay(&overlay.spec.capacity);
                }
                let Some(change) = change else { continue };
                for position in selected {
                    it.offerings[position].price = change.applied_to(listed[position]);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use lifecycle_core::names;
    use serde_json::{Value, json};

    use super::*;
    use crate::{Offering, keys};

    fn overlay(name: &str, selects: &[(&str, &str)], mut spec: Value) -> NodeOverlay {
        let one_of = |&(key, value)| json!({"key": key, "operator": "In", "values": [value]});
        spec["requirements"] = selects.iter().map(one_of).collect();
        NodeOverlay::deserialize(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    /// Each type's spot and on-demand price and its FPGAs, and then the rejections.
    fn outcome(overlays: &[NodeOverlay]) -> String {
        let offerings = vec![Offering::new("a", "spot", 1.0), Offering::new("a", "on-demand", 2.0)];
        let of = |name| InstanceType::new(name, Resources::new(), offerings.clone());
        let listed = Catalogue::new(vec![of("s"), of("l")]);
        let class =
            json!({"nodeClassRef": {"group": "g", "kind": "K", "name": "n"}, "requirements": []});
        let spec = json!({"template": {"metadata": {"labels": {"team": "web"}}, "spec": class}});
        let pool =
            json!({"apiVersion": "karpenter.sh/v1", "metadata": {"name": "p"}, "spec": spec});
        let (pool, overlays) = (Pool::deserialize(pool).unwrap(), Vec::from_iter(overlays));
        let applied = NodeOverlay::apply(&overlays, &pool, &listed);
        let types = applied.types().iter().map(|it| {
            let [spot, on_demand] = [0, 1].map(|at| it.offerings[at].price);
            format!("{spot} {on_demand} {}", it.capacity.amount("x/fpga"))
        });
        let rejections = NodeOverlay::rejections(&overlays, &[(&pool, &listed)]).into_iter();
        let rejections = rejections.map(|(name, it)| format!("{name}: {}", it.reason));
        types.chain(rejections).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn an_overlay_changes_what_it_selects() {
        let (small, spot) = ((names::INSTANCE_TYPE, "s"), (keys::CAPACITY_TYPE, "spot"));
        let fpgas = json!({"capacity": {"x/fpga": 2}});
        for (selects, spec, expected) in [
            (vec![], json!({"price": "0.5"}), "0.5 0.5 0, 0.5 0.5 0"),
            (vec![small], json!({"priceAdjustment": "-50%"}), "0.5 1 0, 1 2 0"),
            (vec![spot], json!({"priceAdjustment": "+.5"}), "1.5 2 0, 1.5 2 0"),
            (vec![small], json!({"priceAdjustment": "-1.5"}), "0 0.5 0, 1 2 0"),
            (vec![small, spot], fpgas.clone(), "1 2 2, 1 2 0"),
            (vec![("team", "web"), (keys::NODE_POOL, "p")], fpgas.clone(), "1 2 2, 1 2 2"),
            (vec![(keys::NODE_POOL, "other")], fpgas.clone(), "1 2 0, 1 2 0"),
            (vec![("unknown", "x")], fpgas, "1 2 0, 1 2 0"),
        ] {
            assert_eq!(outcome(&[overlay("a", &selects, spec)]), expected, "{selects:?}");
        }
    }

    #[test]
    fn weights_decide_and_an_overlay_in_conflict_is_left_out_whole() {
        let (small, large) = ([(names::INSTANCE_TYPE, "s")], [(names::INSTANCE_TYPE, "l")]);
        let b = overlay("b", &small, json!({"weight": 5, "priceAdjustment": "+1"}));
        let both = |weight| json!({"weight": weight, "price": "9", "capacity": {"x/fpga": 1}});
        let fpgas = |name, count| overlay(name, &[], json!({"capacity": {"x/fpga": count}}));
        for (others, expected) in [
            (vec![overlay("a", &[], both(4))], "2 3 1, 9 9 1"),
            (vec![overlay("a", &[], both(6))], "9 9 1, 9 9 1"),
            (vec![overlay("a", &large, both(5))], "2 3 0, 9 9 1"),
            (vec![overlay("a", &[], both(5))], "2 3 0, 1 2 0, a: Conflict"),
            (vec![overlay("c", &[], both(5))], "9 9 1, 9 9 1, b: Conflict"),
            (vec![fpgas("x", 1), fpgas("y", 2)], "2 3 2, 1 2 2, x: Conflict"),
        ] {
            assert_eq!(outcome(&[others, vec![b.clone()]].concat()), expected);
        }
    }

    #[test]
    fn an_invalid_overlay_changes_nothing() {
        for spec in [
            json!({"price": "-1"}),
            json!({"price": "NaN"}),
            json!({"price": "9".repeat(400)}),
            json!({"priceAdjustment": "10%"}),
            json!({"priceAdjustment": "-101%"}),
            json!({"priceAdjustment": "é"}),
            json!({"price": "1", "priceAdjustment": "+1"}),
            json!({"price": "7", "capacity": {"cpu": 1}}),
            json!({"capacity": {"x/fpga": -1}}),
        ] {
            let found = outcome(&[overlay("a", &[], spec.clone())]);
            assert_eq!(found, "1 2 0, 1 2 0, a: RuntimeValidation", "{spec}");
        }
    }
}
