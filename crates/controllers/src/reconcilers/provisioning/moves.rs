//! Creates the replacements that moves of consolidation have planned, if the pools still allow them.

use std::sync::Arc;

use lifecycle_api::{Claim, DisruptionReason, Key, keys};
use lifecycle_core::{Quantity, Resources};

use super::{
    new_claim::{NewClaim, claim_of},
    writes::{Answer, Writes},
};
use crate::{
    hash::HashMap,
    rules::{
        launch::suitable_offerings,
        launch_backoff::LaunchBackoff,
        limits::Usage,
        moves::{PlannedClaim, StoredMove},
    },
    runtime::Snapshot,
    supply::Supply,
};

/// The leaders of the moves that have no answer yet.
fn awaiting_plan(at: Snapshot<'_>) -> impl Iterator<Item = (&Arc<Claim>, StoredMove)> {
    let moving = at.view.claims().filter_map(|claim| Some((claim, StoredMove::of(claim)?)));
    moving.filter(move |(claim, _)| {
        let is_ours = !claim.meta.is_deleting() && at.scope.owns_claim(at.view, claim);
        is_ours && claim.disruption().is_some_and(|it| it.planned.is_none() && it.retries.is_none())
    })
}

pub(super) fn is_asked(at: Snapshot<'_>) -> bool {
    awaiting_plan(at).next().is_some()
}

/// A move gets all its replacements or none.
pub(super) fn writes(
    at: Snapshot<'_>,
    supply: &Supply,
    backoffs: &HashMap<Key, LaunchBackoff>,
) -> Writes {
    let (mut writes, mut usage) = (Writes::default(), supply.usage(at));
    let mut leaders: Vec<_> = awaiting_plan(at).collect();
    leaders.sort_by_key(|(claim, _)| claim.key());
    for (leader, stored) in leaders {
        // A provisioner that has just started answers once it has the catalogues.
        let is_unknown = |it: &PlannedClaim| {
            at.view.pool(&it.pool_key()).is_some()
                && !supply.catalogues.contains_key(&it.pool_key())
        };
        if stored.replacements.iter().any(is_unknown) {
            continue;
        }
        let (mut answer, mut after) = (Answer::default(), usage.clone());
        let missing = stored.replacements.iter().filter(|it| at.view.claim(&it.key()).is_none());
        let claims = missing.map(|it| {
            let avoid = backoffs.get(&it.pool_key()).into_iter().flat_map(|it| &it.avoid);
            let claim = admit(at, supply, &mut after, it)
                .map_err(|why| format!("pool {}: {why}", it.pool))?;
            let new = NewClaim::new(claim, [], avoid, Some(DisruptionReason::Underutilized));
            Ok(new.because("Underutilized", []))
        });
        match claims.collect::<Result<Vec<_>, String>>() {
            Ok(claims) => {
                stored.replacements.iter().for_each(|it| answer.replacement.add(&it.key()));
                writes.create.extend(claims);
                usage = after;
            }
            Err(why) => answer.replacement.blocked = Some(why),
        }
        writes.answer.push((leader.clone(), answer));
    }
    writes
}

/// The claim, if its pool may launch it. It is added to `usage`.
fn admit(
    at: Snapshot<'_>,
    supply: &Supply,
    usage: &mut Usage,
    planned: &PlannedClaim,
) -> Result<Claim, String> {
    let pool =
        at.view.pool(&planned.pool_key()).filter(|it| it.meta.generation == planned.generation);
    let pool = pool.ok_or("it has been edited or deleted")?;
    let catalogue = supply.usable(pool)?;
    let requirements = planned.requirements.iter().collect();
    let mut claim = claim_of(pool, planned.name.clone(), &requirements, planned.requests.clone());
    claim.meta.labels.overlay(&planned.labels);
    claim.meta.annotations.set(keys::PRICE_CEILING, planned.price_ceiling.to_string());

    let mut capacity = Resources::new();
    suitable_offerings(&claim, catalogue)
        .iter()
        .for_each(|it| capacity.raise_to(&it.instance_type.capacity));
    capacity.set(keys::NODES, Quantity::whole(1));
    let headroom = usage.headroom(pool);
    if let Some((name, _)) = headroom.entries().find(|(name, left)| capacity.amount(name) > **left)
    {
        return Err(format!("limit reached for {name}"));
    }
    if at.settings.max_nodes.is_some_and(|most| usage.nodes >= most) {
        return Err("limit reached for nodes over all pools".into());
    }
    usage.nodes += 1;
    usage.add(pool.key(), &capacity);
    Ok(claim)
}

#[cfg(test)]
mod tests {
    use lifecycle_api::Stage;
    use serde_json::json;

    use super::*;
    use crate::{rules::launch::is_affordable, testing::*};

    #[test]
    fn a_move_gets_all_its_replacements_with_their_ceilings_or_none() {
        let planned = |name| {
            let small = json!({"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["small"]});
            json!({
                "apiVersion": "karpenter.sh/v1", "name": name, "pool": "default", "generation": 0,
                "requirements": [small], "requests": {}, "labels": {}, "priceCeiling": 0.05,
            })
        };
        let stored = json!({"id": "m", "size": 1, "isLeader": true, "replacements": [planned("x"), planned("y")]});
        let asking = annotated(keys::DISRUPTION, json!({"reason": "Underutilized", "since": NOW}));
        let leader =
            claim_at(Stage::Initialized, "old", with(asking, annotated(keys::MOVE, stored)));
        let limited = |cpu: u32| pool("default", json!({"spec": {"limits": {"cpu": cpu}}}));
        let edited = pool("default", json!({"metadata": {"generation": 1}}));
        for (objects, created, blocked) in [
            (vec![limited(6)], 2, None),
            (vec![limited(6), claim_at(Stage::Launched, "x", json!({}))], 1, None),
            (vec![limited(5)], 0, Some("pool default: limit reached for cpu")),
            (vec![edited], 0, Some("pool default: it has been edited or deleted")),
        ] {
            let fixture = Fixture::new(objects.into_iter().chain([leader.clone()]));
            let catalogues = [(fixture.pool("default").key(), catalogue())].into_iter().collect();
            let supply = Supply { catalogues, ..Supply::default() };
            let found = fixture.snapshot(|at| writes(at, &supply, &HashMap::default()));
            let answer = &found.answer[0].1.replacement;
            assert_eq!((found.create.len(), answer.blocked.as_deref()), (created, blocked));
            assert_eq!(answer.claims().count(), if blocked.is_some() { 0 } else { 2 });
            assert!(
                found
                    .create
                    .iter()
                    .all(|it| is_affordable(&it.claim, 0.05) && !is_affordable(&it.claim, 0.051))
            );
        }
    }
}
