//! Decides whether a plan for some nodes' pods is a move that may be made.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lifecycle_api::Key;
use lifecycle_core::{Requirement, names};

use super::{Move, Stay, member::Member};
use crate::{NewNode, Plan, Problem};

/// With fewer types to choose from, each replacement would be the next to be interrupted.
const SPOT_TYPES: usize = 15;
const BALANCED_SCORE: f64 = 0.5;
/// Prices that are sums of the same terms may differ in their last bits.
const ROUNDING: f64 = 1e-9;

/// The most that the replacements of these nodes may cost.
pub(super) fn ceiling<'a>(removed: impl Iterator<Item = &'a Member>) -> f64 {
    removed.map(|it| it.price * (1.0 - it.policy.min_saving)).sum()
}

/// The move in which the pods of `problem` leave the nodes `removed` as `plan` says.
pub(super) fn judge(
    problem: &Problem,
    removed: &[&Member],
    mut plan: Plan,
    first: Vec<usize>,
    spot_to_spot: bool,
) -> Result<Move, Stay> {
    let path = |pod: usize| problem.pods[pod].pod.path();
    if let Some(unplaced) = plan.unplaced.first() {
        return Err(Stay::NoRoom { pod: path(unplaced.pod), reason: unplaced.reason.clone() });
    }
    let (price, after) = (removed.iter().map(|it| it.price).sum::<f64>(), plan.price());
    let ceiling = ceiling(removed.iter().copied());
    // A move that only removes nodes frees them, even if they cost nothing.
    let is_dear = after > ceiling * (1.0 + ROUNDING) || after >= price * (1.0 - ROUNDING);
    if is_dear && !plan.new_nodes.is_empty() {
        let pod = plan.new_nodes.iter().flat_map(|it| &it.pods).next().map(|&pod| path(pod));
        return Err(Stay::SmallSaving { pod, price, after, ceiling });
    }
    let mut scores = balance_scores(removed, (price - after) / price);
    let is_short = |it: &&Member| {
        scores.get(&it.pool).is_some_and(|score| *score < it.policy.min_saving * (1.0 - ROUNDING))
    };
    if removed.iter().filter(|it| !it.policy.is_balanced).any(is_short) {
        return Err(Stay::NotWorthEvictions(price - after));
    }
    scores.retain(|pool, _| removed.iter().any(|it| it.pool == *pool && it.policy.is_balanced));
    if let Some(&score) = scores.values().find(|score| **score < BALANCED_SCORE) {
        return Err(Stay::Unbalanced(score));
    }

    // One on-demand node in a move does not excuse the replacement of any number of spot nodes.
    let new_spot = plan.new_nodes.iter().filter(|it| it.offering.capacity_type == "spot");
    let old_others: f64 = removed.iter().filter(|it| !it.is_spot).map(|it| it.price).sum();
    let is_spot_to_spot = new_spot.map(|it| it.price).sum::<f64>() > old_others;
    if is_spot_to_spot && !spot_to_spot {
        return Err(Stay::SpotToSpot(price - after));
    }
    let slack = if after > 0.0 { (ceiling / after).max(1.0) } else { 1.0 };
    let ceilings: Vec<_> = plan.new_nodes.iter().map(|it| it.price * slack).collect();
    for (new, &ceiling) in plan.new_nodes.iter_mut().zip(&ceilings) {
        narrow(problem, new, ceiling, is_spot_to_spot && removed.len() == 1)?;
    }
    let mut pods: Vec<_> = problem.pods.iter().map(|it| it.pod.clone()).collect();
    let spare = pods.split_off(removed.iter().map(|it| it.pods.len()).sum());
    let removed = removed.iter().map(|it| it.node).collect();
    Ok(Move { removed, price, pods, first, spare, plan, ceilings, scores })
}

/// Each pool is credited with the same `share` of the price of its nodes in the move.
fn balance_scores(removed: &[&Member], share: f64) -> BTreeMap<Key, f64> {
    let mut pools = BTreeMap::new();
    for it in removed {
        let Some((price, cost)) = it.policy.totals else { continue };
        let (saved, disrupted) = pools.entry(&it.pool).or_insert((0.0, 0.0));
        *saved += share * it.price / price;
        *disrupted += it.cost / cost;
    }
    pools.into_iter().map(|(pool, (saved, disrupted))| (pool.clone(), saved / disrupted)).collect()
}

/// Leaves `new` only the instance types that are sold at `ceiling` or less.
fn narrow(problem: &Problem, new: &mut NewNode, ceiling: f64, is_spot: bool) -> Result<(), Stay> {
    let Some(supply) = problem.pools.iter().find(|it| it.pool.key() == new.pool) else {
        return Ok(());
    };
    let mut choices = supply.catalogue.suitable(&new.requirements, &new.requests);
    choices.retain(|it| it.offering.is_in_stock() && it.offering.price <= ceiling);
    let is_spot = is_spot && new.offering.capacity_type == "spot";
    choices.retain(|it| !is_spot || it.offering.capacity_type == "spot");
    let mut seen = BTreeSet::new();
    let names = choices.iter().map(|it| &*it.instance_type.name);
    let types: Vec<_> = names.filter(|name| seen.insert(*name)).collect();
    if is_spot && types.len() < SPOT_TYPES {
        return Err(Stay::FewSpotTypes(types.len()));
    }
    let unmet = |types: &[&str]| {
        let kept = || choices.iter().filter(|it| types.contains(&&*it.instance_type.name));
        let mut wanted = new.requirements.iter().filter(|(key, _)| supply.catalogue.defines(key));
        let unmet = wanted.find(|(key, it)| {
            let values = || kept().filter_map(|it| it.label(key)).collect::<BTreeSet<_>>().len();
            it.min_values().is_some_and(|least| values() < least as usize)
        });
        unmet.map(|(key, _)| Stay::MinValues(key.into()))
    };
    unmet(&types).map_or(Ok(()), Err)?;
    // A launch that picks among the 15 cheapest leaves no 15 cheaper ones for the next move.
    let first = if is_spot { SPOT_TYPES } else { types.len() };
    let count = (first..types.len()).find(|&count| unmet(&types[..count]).is_none());
    let kept = Requirement::one_of(types[..count.unwrap_or(types.len())].iter().copied());
    Arc::make_mut(&mut new.requirements).add(names::INSTANCE_TYPE, kept);
    Ok(())
}
