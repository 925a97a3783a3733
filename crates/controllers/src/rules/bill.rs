//! What a pool costs, how much of it pods request, and why its nodes were removed.

use std::collections::BTreeMap;

use cluster_state::View;
use lifecycle_api::{Catalogue, Claim, Node, OfferingId, Pool, keys};
use lifecycle_core::Resources;
use serde::{Deserialize, Serialize};

use super::consolidation;
use crate::store::Record;

pub(crate) const BILL: Record<StoredBill> = Record::new(keys::BILL);
/// Bounds the record's size.
const MAX_PRICES: usize = 1000;

/// How many nodes were removed, by reason.
pub(crate) type Removals = BTreeMap<String, u64>;

/// A pool's prices and removals. It lets a process without the provider show prices.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StoredBill {
    /// The price per hour of each offering that the pool's nodes use.
    prices: BTreeMap<String, f64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    removed: Removals,
}

impl StoredBill {
    pub(crate) fn of(view: &View, pool: &Pool) -> Self {
        BILL.of_pool(view, pool).ok().unwrap_or_default()
    }

    pub(crate) fn price(&self, offering: &OfferingId) -> Option<f64> {
        self.prices.get(&offering.to_string()).copied()
    }

    /// An offering that `catalogue` does not list keeps its last price.
    pub(crate) fn updated(
        view: &View,
        pool: &Pool,
        catalogue: Option<&Catalogue>,
        more: &Removals,
    ) -> Self {
        let Self { prices: known, mut removed } = Self::of(view, pool);
        let used: BTreeMap<_, _> =
            view.claims_in(&pool.key()).filter_map(|it| Some((offering_of(it)?, it))).collect();
        let prices = used.into_iter().filter_map(|(offering, claim)| {
            let listed = catalogue.and_then(|it| consolidation::price(it, &claim.meta.labels));
            let price = listed.map(rounded).or(known.get(&offering).copied());
            Some((offering, price?))
        });
        for (reason, count) in more {
            let sum = removed.entry(reason.clone()).or_default();
            *sum = sum.saturating_add(*count);
        }
        Self { prices: prices.take(MAX_PRICES).collect(), removed }
    }
}

/// JSON keeps this many digits exactly, so an unchanged price is never written again.
pub(crate) fn rounded(price: f64) -> f64 {
    (price * 1e9).round() / 1e9
}

/// The share of the Nodes' allocatable CPU and memory that pods request, from 0 to 1.
pub(crate) fn requested<'a>(
    view: &View,
    nodes: impl IntoIterator<Item = &'a Node>,
) -> BTreeMap<&'static str, f64> {
    let (mut allocatable, mut requests) = (Resources::new(), Resources::new());
    for node in nodes {
        allocatable.add(&node.allocatable);
        let running = view.pods_on(&node.meta.name).filter(|pod| !pod.is_finished());
        running.for_each(|pod| requests.add(&pod.spec.requests));
    }
    let names = ["cpu", "memory"].into_iter().filter(|it| !allocatable.amount(it).is_zero());
    names.map(|it| (it, requests.amount(it).as_f64() / allocatable.amount(it).as_f64())).collect()
}

fn offering_of(claim: &Claim) -> Option<String> {
    Some(claim.offering()?.to_string())
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Bill {
    /// The sum over its launched claims, including those that are leaving.
    pub(crate) price_per_hour: f64,
    /// How many of those have no known price.
    pub(crate) unpriced_nodes: usize,
    /// As [`requested`] gives it for its Nodes.
    pub(crate) requested: BTreeMap<&'static str, f64>,
    pub(crate) removed: Removals,
}

impl Bill {
    pub(crate) fn of(view: &View, pool: &Pool) -> Self {
        let StoredBill { prices, removed } = StoredBill::of(view, pool);
        let mut bill = Self { removed, ..Self::default() };
        for claim in view.claims_in(&pool.key()) {
            match offering_of(claim).map(|it| prices.get(&it)) {
                Some(Some(price)) => bill.price_per_hour += price,
                Some(None) => bill.unpriced_nodes += 1,
                None => {}
            }
        }
        let nodes = view.claims_in(&pool.key()).flat_map(|it| view.nodes_of(it));
        bill.requested = requested(view, nodes.map(|it| &**it));
        bill
    }
}

#[cfg(test)]
mod tests {
    use lifecycle_api::Stage;
    use lifecycle_core::names;
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn a_bill_follows_the_catalogue_and_keeps_the_price_of_an_offering_that_is_gone() {
        let typed = |name| json!({"metadata": {"labels": {names::INSTANCE_TYPE: name}}});
        let prices = json!({"spot small in zone-a": 9, "spot retired in zone-a": 1, "spot unused in zone-a": 5});
        let fixture = Fixture::new([
            pool(
                "default",
                annotated(keys::BILL, json!({"prices": prices, "removed": {"Empty": 2}})),
            ),
            claim_at(Stage::Initialized, "a", json!({})),
            node("a", json!({})),
            pod("web", "a", json!({})),
            pod("done", "a", json!({"status": {"phase": "Succeeded"}})),
            claim_at(Stage::Launched, "b", deleted(1)),
            claim_at(Stage::Launched, "c", typed("retired")),
            claim_at(Stage::Launched, "d", typed("unknown")),
            claim("unlaunched", json!({})),
        ]);
        let more = [("Empty".into(), 1), ("Drifted".into(), 1)].into();
        let stored = StoredBill::updated(
            &fixture.cluster.view(),
            &fixture.pool("default"),
            Some(&catalogue()),
            &more,
        );
        assert_eq!(
            json!(stored.prices),
            json!({"spot small in zone-a": 0.04, "spot retired in zone-a": 1.0})
        );
        fixture.put(state(recorded(keys::BILL, json!(stored))));
        let expected = json!({
            "pricePerHour": 1.08, "unpricedNodes": 1, "requested": {"cpu": 0.5, "memory": 0.0},
            "removed": {"Drifted": 1, "Empty": 3},
        });
        assert_eq!(json!(Bill::of(&fixture.cluster.view(), &fixture.pool("default"))), expected);
    }
}
