//! Predicts which pods of a plan kube-scheduler would leave without a node.
//!
//! New nodes are held for their own pods, but no pod can be steered among the nodes that are open.
//! There the scheduler takes the least allocated one, which can leave pieces that no pod fits.

use std::{cmp::Reverse, collections::HashSet};

use fixedbitset::FixedBitSet;

use crate::{
    amounts::{self, Amounts},
    demand::Phase,
    state::PlanState,
};

struct Host {
    row: usize,
    is_new: bool,
    allocatable: Amounts,
    free: Amounts,
}

impl Host {
    /// The scores of NodeResourcesFit and NodeResourcesBalancedAllocation add up to the lesser of
    /// the free shares of CPU and memory, and a constant.
    fn score(&self, need: &[i64]) -> Option<f64> {
        let share =
            |at: usize| (self.free[at] - need[at]) as f64 / self.allocatable[at].max(1) as f64;
        amounts::fits(need, &self.free).then(|| share(0).min(share(1)))
    }
}

/// What the scheduler would make of a plan's evicted pods.
#[derive(Default)]
pub(crate) struct Binding {
    /// The pods that would stay pending.
    pub(crate) pending: Vec<usize>,
    /// The pods that must be evicted before the others, which could take their room: those that go
    /// to open nodes while others go to new ones, or else those with less choice.
    pub(crate) first: Vec<usize>,
}

/// Binds the pods below the index `count`. The plan's later pods only keep room. A pod that depends
/// on other pods is assumed to go where it was planned.
pub(crate) fn predict(state: &PlanState, count: usize) -> Binding {
    let mut classes = vec![None; state.terms.len()];
    for class in &state.demand.classes {
        let is_free = state.constraints(class).phase == Phase::Independent;
        class.pods.iter().for_each(|&pod| classes[pod] = is_free.then_some(class));
    }
    let (mut hosts, mut pods) = (Vec::new(), Vec::new());
    for node in state.nodes.iter().filter(|node| node.takes_pods()) {
        let rows = state.tables.rows;
        let allocatable = match rows.node_at(node.row) {
            Some(existing) => &existing.allocatable,
            None => &rows.types[rows.offerings[node.row].ty].allocatable,
        };
        let allocatable = state.tables.dimensions.need(allocatable);
        let mut host = Host {
            row: node.row,
            is_new: node.claim.is_some(),
            allocatable,
            free: node.usable().into(),
        };
        amounts::subtract(&mut host.free, &node.used);
        for (pod, class) in node.pods.iter().filter_map(|&pod| Some((pod, classes[pod]?))) {
            if !host.is_new || pod >= count {
                amounts::add(&mut host.free, &class.need);
                pods.extend((pod < count).then_some((pod, class)));
            }
        }
        hosts.push(host);
    }
    let has_new = hosts.iter().any(|it| it.is_new);
    let is_narrow = narrow_constraints(state, if has_new { &[] } else { &hosts });
    let is_first = |&pod: &usize| match has_new {
        true => state.terms[pod].is_none(),
        false => classes[pod].is_none_or(|it| is_narrow[it.constraints]),
    };
    let mut first: Vec<_> = (0..count).filter(is_first).collect();
    if first.len() == count {
        first.clear();
    }
    // Within each of the two steps, a drain evicts the largest pods first.
    pods.sort_by_key(|(_, class)| Reverse((is_narrow[class.constraints], &class.need)));
    pods.retain(|(_, class)| {
        let rows = &state.constraints(class).required.rows;
        let allowed = hosts.iter_mut().filter(|it| rows.contains(it.row));
        let scored = allowed.filter_map(|it| Some((it.score(&class.need)?, it)));
        let best = scored.max_by(|a, b| b.1.is_new.cmp(&a.1.is_new).then(a.0.total_cmp(&b.0)));
        best.map(|(_, host)| amounts::subtract(&mut host.free, &class.need)).is_none()
    });
    Binding { pending: pods.into_iter().map(|(pod, _)| pod).collect(), first }
}

/// For each of the demand's constraints, whether other pods can use its hosts and further ones.
fn narrow_constraints(state: &PlanState, hosts: &[Host]) -> Vec<bool> {
    let choices = state.demand.constraints.iter().map(|it| {
        let allowed =
            hosts.iter().enumerate().filter(|(_, host)| it.required.rows.contains(host.row));
        let mut choice = FixedBitSet::with_capacity(hosts.len());
        choice.extend(allowed.map(|(at, _)| at));
        choice
    });
    let choices: Vec<_> = choices.collect();
    let distinct: HashSet<_> = choices.iter().collect();
    let is_narrow =
        |own| distinct.iter().any(|other| !other.is_disjoint(own) && !other.is_subset(own));
    choices.iter().map(is_narrow).collect()
}
