//! The offerings that had no capacity, or that the cloud is reclaiming.
//!
//! They are read from changes of the claims, so every process knows them, wherever launch runs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use cloudprovider::ProviderInfo;
use cluster_state::{Change, Cluster, Object, Subscription};
use lifecycle_api::{OfferingId, Stage, keys};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::rules::{interruption::reclaimed_offering, launch::suspected_scopes};

/// What a machine would be bought for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Capacity,
    /// A saving can wait, and a move onto an offering that fails again evicts pods for nothing.
    Saving,
}

impl Purpose {
    fn avoids_for(self) -> Duration {
        Duration::from_mins(match self {
            Self::Capacity => 3,
            Self::Saving => 30,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    SoldOut,
    Reclaimed,
}

/// When each offering, or each scope of offerings, last failed.
type Table = Mutex<BTreeMap<(OfferingId, Cause), Instant>>;

pub(crate) struct Unavailable {
    table: Arc<Table>,
    _subscription: Subscription,
}

impl Unavailable {
    pub(crate) fn follow(cluster: &Cluster) -> Self {
        let table = Arc::<Table>::default();
        let shared = table.clone();
        Self { table, _subscription: cluster.subscribe(move |_, change| observe(&shared, change)) }
    }

    /// The offerings and scopes that had no capacity.
    pub(crate) fn offerings(&self, purpose: Purpose) -> BTreeSet<OfferingId> {
        self.recent(Cause::SoldOut, purpose)
    }

    /// The offerings and scopes that are tried last, because they are only likely to fail.
    pub(crate) fn avoided(
        &self,
        cloud: Option<&ProviderInfo>,
        purpose: Purpose,
    ) -> BTreeSet<OfferingId> {
        &self.recent(Cause::Reclaimed, purpose) | &suspected_scopes(cloud, &self.offerings(purpose))
    }

    fn recent(&self, cause: Cause, purpose: Purpose) -> BTreeSet<OfferingId> {
        let table = self.table.lock();
        let recent = table.iter().filter(|(_, since)| since.elapsed() < purpose.avoids_for());
        recent.filter(|(key, _)| key.1 == cause).map(|(key, _)| key.0.clone()).collect()
    }
}

fn observe(table: &Table, change: &Change) {
    match (&change.before, &change.after) {
        // Its machine is free for another claim.
        (Some(Object::Claim(gone)), None) if reclaimed_offering(gone).is_none() => {
            for id in gone.offering().into_iter().flat_map(|id| id.scopes().into_iter().chain([id]))
            {
                table.lock().remove(&(id, Cause::SoldOut));
            }
        }
        (old, Some(Object::Claim(new))) => {
            let is_new = |key| {
                let before = old.as_ref().and_then(|it| it.meta().annotations.get(key));
                new.meta.annotations.get(key).is_some_and(|value| before != Some(value))
            };
            // A first listing also has the claims that were launched long ago.
            let is_recent = old.is_some() || !new.has_reached(Stage::Launched);
            let sold_out =
                (is_new(keys::UNAVAILABLE) && is_recent).then(|| new.unavailable_offerings());
            let reclaimed = is_new(keys::INTERRUPTION).then(|| reclaimed_offering(new));
            let sold_out = sold_out.into_iter().flatten().map(|id| (id, Cause::SoldOut));
            for key in sold_out.chain(reclaimed.flatten().map(|id| (id, Cause::Reclaimed))) {
                let mut table = table.lock();
                table.retain(|_, since| since.elapsed() < Purpose::Saving.avoids_for());
                table.insert(key, Instant::now());
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use cluster_state::Kind;
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[tokio::test(start_paused = true)]
    async fn an_offering_is_avoided_for_a_while_or_until_one_of_its_machines_is_gone() {
        let fixture = Fixture::new([claim_at(Stage::Launched, "running", json!({}))]);
        let table = Unavailable::follow(&fixture.cluster);
        let counts = || [Purpose::Capacity, Purpose::Saving].map(|it| table.offerings(it).len());
        let failed =
            || annotated(keys::UNAVAILABLE, json!([OfferingId::new("small", "zone-a", "spot")]));
        fixture.put(claim_at(Stage::Launched, "old", failed()));
        assert_eq!(counts(), [0, 0]);
        fixture.put(claim("a", failed()));
        for (minutes, expected) in [(2, [1, 1]), (1, [0, 1]), (26, [0, 1]), (1, [0, 0])] {
            tokio::time::advance(Duration::from_mins(minutes)).await;
            fixture.put(claim("a", failed()));
            assert_eq!(counts(), expected);
        }
        fixture.put(claim("b", failed()));
        assert_eq!(counts(), [1, 1]);
        let running = fixture.claim("running");
        fixture.cluster.observe_gone(Kind::Claim(running.version), &running.meta);
        assert_eq!(counts(), [0, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reclaimed_offering_is_only_tried_last() {
        let fixture = Fixture::new([]);
        let table = Unavailable::follow(&fixture.cluster);
        let notice = json!({"kind": "Spot", "deadline": NOW, "since": NOW});
        fixture.put(claim_at(Stage::Initialized, "a", annotated(keys::INTERRUPTION, notice)));
        let found = [table.offerings(Purpose::Capacity), table.avoided(None, Purpose::Capacity)];
        assert_eq!(found.map(|it| it.len()), [0, 1]);
    }
}
