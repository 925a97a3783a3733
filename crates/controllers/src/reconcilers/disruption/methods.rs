//! The disruption methods. They are tried in order, over one simulation, and share the budgets.

use std::convert::Infallible;

use cloudprovider::NodeGroup;
use cluster_state::View;
use lifecycle_api::DisruptionReason::{Drifted, Empty, Expired, Interrupted, OverLimit};

use super::{
    budgets::Budgets,
    command::{Candidate, Command},
};
use crate::{
    hash::{HashMap, HashSet},
    rules::{consolidation::pool_hold, only_node},
    runtime::{Decision, Snapshot},
    simulation::Solution,
};

/// What a pass has found out for its methods.
#[derive(Default)]
pub(super) struct Observed {
    /// Where the unbound pods fit, if there are any and a candidate is empty.
    pub(super) simulation: Option<Solution>,
    /// The node group of each empty candidate's Node, by name. A Node whose lookup failed is absent.
    pub(super) groups: HashMap<String, Option<NodeGroup>>,
    /// The Nodes of each group that has a minimum. A group whose lookup failed has none.
    pub(super) group_nodes: HashMap<String, Vec<String>>,
    /// What the last search of consolidation proposes.
    pub(super) moves: Vec<Command>,
}

/// How many of a node group's Nodes are not leaving.
pub(super) fn staying(view: &View, nodes: &[String]) -> usize {
    let nodes = nodes.iter().filter_map(|name| view.node(name)).filter(|it| !it.is_leaving());
    nodes.filter(|node| !view.claim_of(node).is_some_and(|it| it.is_leaving())).count()
}

pub(super) fn choose(
    at: Snapshot<'_>,
    candidates: &[Candidate],
    seen: &Observed,
) -> Decision<Infallible, Vec<Command>> {
    Decision::<_, Vec<_>>::new(Vec::new(), |decision| {
        let (budgets, commands) =
            (&mut Budgets::new(at, &mut decision.events), &mut decision.wanted);
        let due = |reason| candidates.iter().filter(move |it| it.reason == reason);
        commands.extend(due(Interrupted).filter_map(|it| budgets.take(it)));
        commands.extend(remove_empty(due(Empty), budgets, seen));
        commands.extend(shrink(due(OverLimit).collect(), budgets));
        commands.extend(due(Expired).chain(due(Drifted)).filter_map(|it| budgets.take(it)));
        commands.extend(seen.moves.iter().filter_map(|it| consolidate(it, budgets)));
        None
    })
}

/// Deletes empty nodes that no unbound pod fits and that their node groups can do without.
fn remove_empty<'a>(
    candidates: impl Iterator<Item = &'a Candidate>,
    budgets: &mut Budgets<'_>,
    seen: &Observed,
) -> Vec<Command> {
    let placed = seen.simulation.iter().flat_map(|Solution { plan, index, .. }| {
        plan.placements.iter().filter_map(|it| index.nodes.get(it.node)?.1.as_ref())
    });
    let (needed, view): (HashSet<_>, _) = (placed.map(|it| it.key()).collect(), budgets.at.view);
    let mut sizes: HashMap<_, _> =
        seen.group_nodes.iter().map(|(name, it)| (name, staying(view, it))).collect();
    let mut commands = Vec::new();
    for candidate in candidates.filter(|it| !needed.contains(&it.claim.key())) {
        let Some(group) = seen.groups.get(&candidate.node.meta.name) else { continue };
        match group.as_ref().filter(|it| it.min > 0).map(|it| (it.min, sizes.get_mut(&it.name))) {
            None => commands.extend(budgets.take(candidate)),
            Some((min, Some(size))) if *size > min => {
                commands.extend(budgets.take(candidate).inspect(|_| *size -= 1))
            }
            Some(_) => {}
        }
    }
    commands
}

/// Deletes the nodes of pools that are above a limit, those with the fewest pods first.
fn shrink(mut candidates: Vec<&Candidate>, budgets: &mut Budgets<'_>) -> Vec<Command> {
    candidates.sort_by_cached_key(|it| {
        budgets.at.view.pods_on(&it.node.meta.name).filter(|pod| pod.is_reschedulable()).count()
    });
    let (mut commands, mut within_limits) = (Vec::new(), HashSet::default());
    for it in candidates {
        // Adding up a pool takes a while, so it is not repeated for machines of the same size.
        let size = (it.pool.key(), &it.node.capacity);
        if within_limits.contains(&size) || !budgets.has_room(it) || budgets.is_blocked(it) {
            continue;
        }
        match budgets.is_surplus(it) {
            true => commands.extend(budgets.take(it)),
            false => drop(within_limits.insert(size)),
        }
    }
    commands
}

/// The move with its claims as they are now, if they may all still go.
fn consolidate(proposed: &Command, budgets: &mut Budgets<'_>) -> Option<Command> {
    let Snapshot { view, settings, now, .. } = budgets.at;
    let claims = proposed.claims.iter().map(|old| {
        let claim = view.claim(&old.key()).filter(|it| it.meta.uid == old.meta.uid)?;
        let (node, pool) = (only_node(view, claim)?, view.pool(&claim.pool_key()?)?);
        if claim.is_leaving() || pool_hold(view, pool, settings, now).is_some() {
            return None;
        }
        let (claim, node, pool) = (claim.clone(), node.clone(), pool.clone());
        budgets.take(&Candidate { claim, node, pool, reason: proposed.reason })?.claims.pop()
    });
    Some(Command { claims: claims.collect::<Option<_>>()?, ..proposed.clone() })
}
