//! Finds moves that lower a running fleet's price. A move replaces some nodes by cheaper ones, or
//! by none.
//!
//! The candidates are divided into groups of a bounded size, so that the work grows linearly and
//! every pool is looked at. In each group a cheap estimate proposes the nodes that should remain,
//! and [`solve`] checks each proposal. The best one is the target, and as much of it as the budgets
//! allow becomes a move. A move leaves the room that kube-scheduler is expected to waste.

mod apart;
mod estimate;
mod fleet;
mod groups;
mod judge;
mod member;
mod outcome;
mod related;
mod search;
mod shortlist;

pub use self::{
    fleet::{Candidate, Fleet, Policy, disruption_cost},
    outcome::{Consolidation, Move, Stay},
};
use self::{groups::Grouper, search::Search};
use crate::solve;

/// The work of a pass, in the units of [`Search`]: at least the first, or the second for each node.
const WORK: (usize, usize) = (600_000, 120);

/// The moves that should begin now. They can be made together, and no pod is in two of them.
pub fn consolidate(mut fleet: Fleet) -> Consolidation {
    let mut outcome = Consolidation::default();
    reserve_room(&mut fleet, &mut outcome);
    let (mut grouper, groups) = Grouper::new(&fleet);
    let work = WORK.0.max(WORK.1 * fleet.candidates.len());
    for group in groups {
        let share = work / fleet.candidates.len() * group.members.len();
        let (mut problem, nodes) = grouper.problem_of(&fleet, &group);
        // The rule for spot nodes counts all the cheaper types.
        if !fleet.spot_to_spot {
            shortlist::cut_catalogues(&mut problem, group.members.len());
        }
        let found = Search::new(&fleet, &group.members, problem, nodes, share).run();
        for chosen in &found.moves {
            grouper.note_move(&fleet, chosen);
            fleet.begin(chosen);
        }
        found.later.iter().for_each(|&node| fleet.problem.nodes[node].takes_pods = false);
        outcome.moves.extend(found.moves);
        outcome.later.extend(found.later);
        outcome.stays.extend(found.stays);
    }
    outcome
}

/// Gives the pods that already need a node their room first, and keeps the nodes that take them.
fn reserve_room(fleet: &mut Fleet, outcome: &mut Consolidation) {
    let pools = std::mem::take(&mut fleet.problem.pools);
    let plan = solve(&fleet.problem);
    fleet.problem.pools = pools;
    let pods = std::mem::take(&mut fleet.problem.pods);
    let mut expected = vec![None; fleet.problem.nodes.len()];
    for placement in plan.placements {
        let pod = &pods[placement.pod].pod;
        fleet.problem.nodes[placement.node].pods.push(pod.clone());
        expected[placement.node] = Some(pod);
    }
    fleet.candidates.retain(|it| {
        let pod = expected.get(it.node).copied().flatten();
        outcome.stays.extend(pod.map(|pod| (it.node, Stay::Expects(pod.path()))));
        pod.is_none() && it.node < expected.len()
    });
}
