//! Lowers the price of a finished plan by dividing the pods of a few nodes among other nodes.
//!
//! Placing pods one at a time cannot see that a node which has just grown from 2 to 64 CPUs will
//! stay nearly empty. This step sees the result. A small plan is divided as a whole. In a large
//! one the nodes with the most unused capacity go first, within a budget of work.

mod estimate;
mod partition;
mod units;

use std::{cmp::Ordering, collections::HashSet};

use self::{
    partition::{Partition, Size},
    units::Units,
};
use crate::{
    amounts,
    sizing::{PRICE_MARGIN, sort_by_cost},
    state::PlanState,
};

/// The most steps for dividing a whole plan, which is exact for 12 different pods.
const WHOLE_STEPS: usize = 350_000;
/// A plan is divided as a whole if its pods times their classes are at most this many.
const WHOLE_SIZE: usize = 150_000;
/// The most steps for dividing some of a plan's nodes.
const PART_STEPS: usize = 20_000;
const FEW_PODS: usize = 12;
/// The passes over the underused nodes, each with the most pods that it divides at once. A node
/// with more is divided alone.
const PASSES: [usize; 3] = [0, 8, 128];
/// How many steps a pass may spend without a saving: a fixed number, and more for each pod.
const PASS_STEPS: (usize, usize) = (100_000, 20);
/// The steps for trying combinations of the most underused nodes, and how many nodes those are.
const COMBINATION_STEPS: usize = 400_000;
const COMBINED_NODES: usize = 12;
/// How many of the latest sizes are checked for making a dearer one useless.
const RIVALS: usize = 8;

struct Repacker<'r, 'a> {
    state: &'r mut PlanState<'a>,
    groups: &'r [usize],
    /// The available offerings of those groups, the cheapest first.
    offerings: Vec<usize>,
    /// Each pod's index in the classes.
    class_of: Vec<usize>,
    pins_all: bool,
    steps: usize,
}

#[derive(Default)]
struct Outcome {
    is_cheaper: bool,
    /// Whether the pods' nodes now cost at most the margin above their best possible division.
    is_optimal: bool,
}

/// Repacks the planned nodes of `groups`, which are the domain groups of one pool weight.
pub(crate) fn lower_price(state: &mut PlanState, groups: &[usize]) {
    Repacker::new(state, groups).iter_mut().for_each(Repacker::run);
}

/// Repacks the planned nodes if they have so few pods that it takes little work.
pub(crate) fn lower_price_of_few(state: &mut PlanState, groups: &[usize]) {
    let planned = state.nodes.iter().filter(|node| node.claim.is_some());
    let is_few = planned.map(|node| node.pods.len()).sum::<usize>() <= FEW_PODS;
    if is_few && let Some(mut repacker) = Repacker::new(state, groups) {
        repacker.divide(&repacker.nodes(), PART_STEPS);
    }
}

impl<'r, 'a> Repacker<'r, 'a> {
    fn new(state: &'r mut PlanState<'a>, groups: &'r [usize]) -> Option<Self> {
        let is_planned = |&group: &usize| !state.by_group[group].nodes.is_empty();
        if !groups.iter().any(is_planned) || state.topology.depends_on_node_count() {
            return None;
        }
        let rows = groups.iter().flat_map(|&group| state.topology.groups[group].rows.offerings());
        let mut offerings: Vec<_> = rows.copied().collect();
        sort_by_cost(&mut offerings, &state.tables.rows.offerings);
        let mut class_of = vec![0; state.terms.len()];
        for (at, class) in state.demand.classes.iter().enumerate() {
            class.pods.iter().for_each(|&pod| class_of[pod] = at);
        }
        let pins_all = state.topology.pins_all_nodes();
        Some(Self { state, groups, offerings, class_of, pins_all, steps: 0 })
    }

    fn run(&mut self) {
        let all = self.nodes();
        let pods = self.count_pods(&all);
        let is_small = pods.saturating_mul(self.state.demand.classes.len().min(pods)) <= WHOLE_SIZE;
        if is_small && self.divide(&all, WHOLE_STEPS).is_optimal {
            return;
        }
        for most in PASSES {
            self.pass(most, PASS_STEPS.0 + PASS_STEPS.1 * pods);
        }
        let (end, mut tried) = (self.steps + COMBINATION_STEPS, HashSet::new());
        while self.combine(end, &mut tried) {}
    }

    /// The planned nodes, those whose unused capacity costs the most first.
    fn nodes(&self) -> Vec<usize> {
        let nodes = self.state.nodes.iter().enumerate();
        let ours = nodes.filter(|(_, node)| {
            node.claim.is_some() && self.groups.binary_search(&node.group).is_ok()
        });
        let mut nodes: Vec<_> = ours.map(|(at, _)| (self.cost(at) * self.unused(at), at)).collect();
        nodes.sort_by(|a, b| b.0.total_cmp(&a.0));
        nodes.into_iter().map(|(_, node)| node).collect()
    }

    fn cost(&self, node: usize) -> f64 {
        self.state.tables.rows.offerings[self.state.nodes[node].row].cost()
    }

    /// The share that is left of the node's scarcest resource.
    fn unused(&self, node: usize) -> f64 {
        let node = &self.state.nodes[node];
        let usable = &self.state.tables.rows.offerings[node.row].usable;
        1.0 - 1.0 / amounts::copies(node.used.iter().map(|&used| used as f64), usable)
    }

    fn count_pods(&self, nodes: &[usize]) -> usize {
        nodes.iter().map(|&node| self.state.nodes[node].pods.len()).sum()
    }

    /// Divides the underused nodes of each domain group, in runs of up to `most` pods.
    fn pass(&mut self, most: usize, mut steps_left: usize) {
        let mut nodes = self.nodes();
        nodes.retain(|&node| self.unused(node) > PRICE_MARGIN - 1.0);
        if most > 0 {
            nodes.sort_by_key(|&node| self.state.nodes[node].group);
        }
        let mut rest = &nodes[..];
        while let Some(&first) = rest.first().filter(|_| steps_left > 0) {
            let mut pods = 0;
            let joins = rest.iter().map(|&node| &self.state.nodes[node]).take_while(|node| {
                pods += node.pods.len();
                pods <= most && node.group == self.state.nodes[first].group
            });
            let (run, later) = rest.split_at(joins.count().max(1));
            let (before, is_new) = (self.steps, run.len() > 1 || most == 0);
            if is_new && self.count_pods(run) > 1 && !self.divide(run, PART_STEPS).is_cheaper {
                steps_left = steps_left.saturating_sub(self.steps - before);
            }
            rest = later;
        }
    }

    /// Divides two, three or four of the most underused nodes, until that saves something.
    fn combine(&mut self, end: usize, tried: &mut HashSet<Vec<usize>>) -> bool {
        let mut nodes = self.nodes();
        self.steps += self.state.nodes.len() * 10;
        nodes.truncate(COMBINED_NODES);
        for count in 2..=4 {
            for chosen in (0..1_u32 << nodes.len()).filter(|bits| bits.count_ones() == count) {
                if self.steps > end {
                    return false;
                }
                let some = nodes.iter().enumerate().filter(|(at, _)| chosen >> at & 1 == 1);
                let some: Vec<_> = some.map(|(_, &node)| node).collect();
                if tried.insert(some.clone()) && self.divide(&some, PART_STEPS).is_cheaper {
                    return true;
                }
            }
        }
        false
    }

    /// Replaces `nodes` by the cheapest division of their pods that it finds in about `max_steps`.
    fn divide(&mut self, nodes: &[usize], max_steps: usize) -> Outcome {
        let cost: f64 = nodes.iter().map(|&node| self.cost(node)).sum();
        self.steps += 200 + 20 * self.count_pods(nodes);
        let Some(units) = Units::of(self.state, nodes, &self.class_of, self.pins_all) else {
            return Outcome::default();
        };
        let (sizes, kinds) = (self.sizes(nodes, &units, cost), units.kinds());
        let mut partition = Partition { sizes: &sizes, kinds: &kinds, steps: 0 };
        let exact = partition.exact(max_steps);
        let is_exact = exact.is_some();
        let shares = exact.or_else(|| partition.estimate(max_steps));
        self.steps += partition.steps;
        let Some(mut shares) = shares else { return Outcome::default() };
        // Fewer nodes win at an equal price, because the scheduler wastes some room on each.
        let max_cost = match shares.len().cmp(&nodes.len()) {
            Ordering::Less => cost * (1.0 + 1e-9),
            Ordering::Equal => cost / (1.0 + 1e-6),
            Ordering::Greater => cost / PRICE_MARGIN,
        };
        if partition.cost(&shares) >= max_cost {
            return Outcome { is_cheaper: false, is_optimal: is_exact };
        }
        shares.sort_by_key(|share| std::cmp::Reverse((share.size, share.kinds.len())));
        let new = units.into_nodes(self.state, &shares, &sizes);
        let is_cheaper = self.state.replace(nodes, new, max_cost);
        Outcome { is_cheaper, is_optimal: is_exact && is_cheaper }
    }

    /// The offerings that some unit accepts, that cost at most `cost` and that the limits allow.
    fn sizes(&mut self, nodes: &[usize], units: &Units, cost: f64) -> Vec<Size<'a>> {
        let (table, headroom) = (self.state.tables.rows, self.state.headroom_without(nodes));
        let mut sizes: Vec<Size> = Vec::new();
        for &row in self.offerings.iter().take_while(|&&row| table.offerings[row].cost() <= cost) {
            self.steps += 4;
            let (offering, sets) = (&table.offerings[row], units.sets_with(row));
            let left = &headroom[table.template_of(row).pool];
            let is_better = |rival: &Size| {
                rival.sets & sets == sets && amounts::fits(&offering.usable, rival.usable)
            };
            let is_held = || nodes.iter().any(|&node| self.state.nodes[node].row == row);
            if sets != 0
                && (self.state.stock.has(row) || is_held())
                && left.nodes > 0
                && amounts::fits(&table.types[offering.ty].capacity, &left.capacity)
                && !sizes.iter().rev().take(RIVALS).any(is_better)
            {
                sizes.push(Size { row, usable: &offering.usable, cost: offering.cost(), sets });
            }
        }
        sizes
    }
}
