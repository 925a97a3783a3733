//! The disruption methods. They are tried in order, over one simulation, and share the budgets.

use std::{convert::Infallible, sync::Arc};

use cloudprovider::NodeGroup;
use cluster_state::View;
use lifecycle_api::{Claim, DisruptionReason};

use super::{budgets::Budgets, candidates::Candidate};
use crate::{
    hash::{HashMap, HashSet},
    runtime::{Decision, Snapshot},
    simulation::Solution,
};

const METHODS: &[&dyn Method] = &[
    &Replace(DisruptionReason::Interrupted),
    &Emptiness,
    &Shrink,
    &Replace(DisruptionReason::Expired),
    &Replace(DisruptionReason::Drifted),
];

/// Claims to disrupt together.
pub(super) struct Command {
    pub(super) reason: DisruptionReason,
    pub(super) claims: Vec<Arc<Claim>>,
}

/// What a pass has found out for its methods.
#[derive(Default)]
pub(super) struct Observed {
    /// Where the unbound pods fit, if there are any and a candidate is empty.
    pub(super) simulation: Option<Solution>,
    /// The node group of each empty candidate's Node, by name. A Node whose lookup failed is absent.
    pub(super) groups: HashMap<String, Option<NodeGroup>>,
    /// The Nodes of each group that has a minimum. A group whose lookup failed has none.
    pub(super) group_nodes: HashMap<String, Vec<String>>,
}

trait Method: Sync {
    fn reason(&self) -> DisruptionReason;

    /// `candidates` all have this method's reason.
    fn commands(
        &self,
        candidates: &[&Candidate],
        budgets: &mut Budgets<'_>,
        seen: &Observed,
    ) -> Vec<Command>;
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
        let mut budgets = Budgets::new(at, &mut decision.events);
        for method in METHODS {
            let own: Vec<_> = candidates.iter().filter(|it| it.reason == method.reason()).collect();
            decision.wanted.extend(method.commands(&own, &mut budgets, seen));
        }
        None
    })
}

/// Deletes empty nodes that no unbound pod fits and that their node groups can do without.
struct Emptiness;

impl Method for Emptiness {
    fn reason(&self) -> DisruptionReason {
        DisruptionReason::Empty
    }

    fn commands(
        &self,
        candidates: &[&Candidate],
        budgets: &mut Budgets<'_>,
        seen: &Observed,
    ) -> Vec<Command> {
        let placed = seen.simulation.iter().flat_map(|Solution { plan, index, .. }| {
            plan.placements.iter().filter_map(|it| index.nodes.get(it.node)?.1.as_ref())
        });
        let (needed, view): (HashSet<_>, _) =
            (placed.map(|it| it.key()).collect(), budgets.at.view);
        let mut sizes: HashMap<_, _> =
            seen.group_nodes.iter().map(|(name, it)| (name, staying(view, it))).collect();
        let mut commands = Vec::new();
        for candidate in candidates.iter().filter(|it| !needed.contains(&it.claim.key())) {
            let Some(group) = seen.groups.get(&candidate.node.meta.name) else { continue };
            match group.as_ref().filter(|it| it.min > 0).map(|it| (it.min, sizes.get_mut(&it.name)))
            {
                None => commands.extend(budgets.take(candidate)),
                Some((min, Some(size))) if *size > min => {
                    commands.extend(budgets.take(candidate).inspect(|_| *size -= 1))
                }
                Some(_) => {}
            }
        }
        commands
    }
}

/// Deletes the nodes of pools that are above a limit, those with the fewest pods first.
struct Shrink;

impl Method for Shrink {
    fn reason(&self) -> DisruptionReason {
        DisruptionReason::OverLimit
    }

    fn commands(
        &self,
        candidates: &[&Candidate],
        budgets: &mut Budgets<'_>,
        _: &Observed,
    ) -> Vec<Command> {
        let (mut candidates, view) = (candidates.to_vec(), budgets.at.view);
        candidates.sort_by_cached_key(|it| {
            view.pods_on(&it.node.meta.name).filter(|pod| pod.is_reschedulable()).count()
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
}

/// Replaces nodes one by one. Provisioning plans the replacements.
struct Replace(DisruptionReason);

impl Method for Replace {
    fn reason(&self) -> DisruptionReason {
        self.0
    }

    fn commands(
        &self,
        candidates: &[&Candidate],
        budgets: &mut Budgets<'_>,
        _: &Observed,
    ) -> Vec<Command> {
        candidates.iter().filter_map(|candidate| budgets.take(candidate)).collect()
    }
}
