//! Says on each NodeOverlay whether it is applied. Only provisioning has every pool's catalogue, so
//! only it sees every conflict.

use std::sync::Arc;

use lifecycle_api::{Catalogue, NodeOverlay, Pool};
use lifecycle_core::{
    Condition, ConditionStatus, ConditionStyle, Conditions, Stamp, text::one_line,
};

use super::super::writes::retry_after;
use crate::{
    Error,
    runtime::{Context, Requeue, Snapshot, report},
};

/// A write that fails holds up no other.
pub(super) async fn write_conditions(context: &Context) -> Result<Requeue, Error> {
    let all = context.snapshot(|at| {
        conditions(at, |pool| Some(context.catalogues.listing(at.view, pool)?.listed))
    });
    let mut requeue = Requeue::Never;
    for (stored, wanted) in all {
        if let Err(error) = context.api.update_overlay_status(&stored, &wanted).await {
            report("provisioning", &stored.meta.name, &error);
            requeue.within(retry_after(&error));
        }
    }
    Ok(requeue)
}

/// Each overlay with the conditions that it should have.
fn conditions(
    at: Snapshot<'_>,
    listed: impl Fn(&Pool) -> Option<Catalogue>,
) -> Vec<(Arc<NodeOverlay>, Conditions)> {
    let overlays: Vec<&NodeOverlay> = at.view.all::<NodeOverlay>().map(|it| &**it).collect();
    if overlays.is_empty() {
        return Vec::new();
    }
    let pools = at.our_pools().into_iter().filter_map(|it| Some((it, listed(it)?)));
    let pools: Vec<_> = pools.collect();
    let pools: Vec<_> = pools.iter().map(|(pool, catalogue)| (&***pool, catalogue)).collect();
    let rejections = NodeOverlay::rejections(&overlays, &pools);
    let readable = at.view.all::<NodeOverlay>().filter(|it| it.meta.unreadable.is_none());
    let with_conditions = readable.map(|overlay| {
        let condition = match rejections.get(&overlay.meta.name) {
            None => Condition::new(NodeOverlay::VALID, ConditionStatus::True),
            Some(it) => Condition::new(NodeOverlay::VALID, ConditionStatus::False)
                .because(it.reason, one_line(&it.message, 600)),
        };
        let stamp =
            Stamp::new(ConditionStyle::Standard, &[NodeOverlay::VALID], &overlay.meta, at.now);
        let mut conditions = overlay.status.conditions.clone();
        conditions.set(condition, &stamp);
        (overlay.clone(), conditions)
    });
    with_conditions.collect()
}

#[cfg(test)]
mod tests {
    use lifecycle_api::keys;
    use serde_json::{Value, json};

    use super::*;
    use crate::{supply::corrections::Corrected, testing::*};

    fn overlay(name: &str, price: &str, requirements: Value) -> Value {
        let (meta, spec) =
            (json!({"name": name}), json!({"price": price, "requirements": requirements}));
        json!({"kind": "NodeOverlay", "metadata": meta, "spec": spec})
    }

    #[test]
    fn a_conflict_in_one_pool_reaches_the_others_through_the_status() {
        let in_x = json!([{"key": keys::NODE_POOL, "operator": "In", "values": ["x"]}]);
        let loser = overlay("a", "1", json!([]));
        let pools = ["x", "y"].map(|name| pool(name, json!({})));
        let fixture =
            Fixture::new(pools.into_iter().chain([loser.clone(), overlay("b", "2", in_x)]));
        let prices = || {
            ["x", "y"].map(|name| {
                let found =
                    Corrected::new(&fixture.cluster.view(), &fixture.pool(name), &catalogue()).real;
                found.choices().map(|it| it.offering.price).fold(0.0, f64::max)
            })
        };
        assert_eq!(prices(), [2.0, 1.0]);

        let found = fixture.snapshot(|at| conditions(at, |_| Some(catalogue())));
        assert!(found.iter().all(|(it, all)| all.is_true("Ready") == (it.meta.name == "b")));
        let (_, of_loser) = found.iter().find(|(it, _)| it.meta.name == "a").unwrap();
        let judged = with(loser, json!({"status": {"conditions": of_loser}}));
        fixture.put(judged.clone());
        assert_eq!(prices(), [2.0, 0.8]);
        fixture.put(with(judged, json!({"metadata": {"generation": 1}, "spec": {"weight": 1}})));
        assert_eq!(prices(), [1.0, 1.0], "an edit is applied before it is judged");
    }
}
