//! Plans the nodes that would take the pods of the nodes that an edit replaces.

use std::collections::BTreeMap;

use lifecycle_api::{Disruption, Key, Pool, keys};
use lifecycle_core::{Quantity, Resources};
use scheduling::{PendingPod, Plan, Problem};

use super::{Due, Hold, Launch};
use crate::{
    hash::{HashMap, HashSet},
    rules::{delete_first, limits::Usage, pods_of, replacement::goes_regardless},
    runtime::Snapshot,
    simulation::{Demand, Simulation, id_of},
    supply::Supply,
};

/// How many nodes are each planned alone. The others are judged as if they all went at once.
const MAX_SOLVED_ALONE: usize = 200;
/// The most new nodes of one static pool that are listed.
const MAX_GROWTH: usize = 1_000_000;

#[derive(Clone)]
pub(super) struct Launched {
    pub(super) launch: Launch,
    pub(super) price: f64,
    pub(super) allocatable: Resources,
}

#[derive(Default)]
pub(super) struct Outcome {
    /// The claims that can get no replacement, by index.
    pub(super) stuck: BTreeMap<usize, Hold>,
    pub(super) launched: Vec<Launched>,
    pub(super) unplaced_pods: usize,
}

struct Planner<'a> {
    at: Snapshot<'a>,
    due: &'a [Due<'a>],
    usage: Usage,
    problem: Problem,
    /// Whether each of the problem's nodes takes pods while it stays.
    is_open: Vec<bool>,
}

/// Why some of a claim's pods fit nowhere, and how many lack more than room in a limit.
type Refusal = (Hold, usize);

/// `growth` is how many claims each static pool lacks.
pub(super) fn plan(
    at: Snapshot<'_>,
    supply: &Supply,
    due: &[Due<'_>],
    growth: &[(&std::sync::Arc<Pool>, usize)],
) -> Outcome {
    let problem = Simulation::new(at, supply, Demand::default()).problem;
    let is_open = problem.nodes.iter().map(|node| node.takes_pods).collect();
    let mut planner = Planner { at, due, usage: supply.usage(at), problem, is_open };
    let mut outcome = Outcome::default();
    // A static pool's replacement takes the old node's pods, whatever they are.
    let (fixed, mut going): (Vec<_>, Vec<_>) = (0..due.len()).partition(|&index| {
        due[index].pool.replicas.is_some() && due[index].reason.is_some_and(|it| !it.only_removes())
    });
    for (index, it) in fixed.into_iter().map(|index| (index, &due[index])) {
        let is_full = planner.spare_nodes(it.pool) == 0 && planner.launches_first(index);
        let stuck = match cheapest(supply, it.pool) {
            _ if is_full => ("LimitReached", "limit reached for nodes"),
            None => ("PodsDoNotFit", "no available instance type meets its requirements"),
            Some(new) => {
                outcome.launched.push(new);
                continue;
            }
        };
        outcome
            .stuck
            .insert(index, Hold::new(stuck.0, format!("pool {}: {}", it.row.pool, stuck.1)));
    }
    for (pool, missing) in growth {
        let count = (*missing).min(planner.spare_nodes(pool)).min(MAX_GROWTH);
        let new = cheapest(supply, pool).into_iter();
        outcome.launched.extend(new.flat_map(|new| std::iter::repeat_n(new, count)));
    }

    // A replacement must fit in the limits while its old node still runs.
    let first: Vec<_> = going.iter().copied().filter(|&it| planner.launches_first(it)).collect();
    let (_, together) = planner.solve(&first, false);
    let limited = together.into_iter().filter(|(_, (_, unplaced))| *unplaced == 0);
    for (count, (index, (hold, _))) in limited.enumerate() {
        let hold = match count < MAX_SOLVED_ALONE {
            true => planner.solve(&[index], false).1.remove(&index).map(|it| it.0),
            false => Some(Hold::new(hold.reason, format!("if all go at once, {}", hold.message))),
        };
        outcome.stuck.extend(hold.map(|hold| (index, hold)));
    }
    let mut unplaced = BTreeMap::new();
    let plan = loop {
        going.retain(|index| !outcome.stuck.contains_key(index));
        let (plan, refused) = planner.solve(&going, true);
        let before = outcome.stuck.len();
        for (index, (hold, pods)) in refused {
            unplaced.insert(index, pods);
            outcome.stuck.extend((!planner.goes_regardless(index)).then_some((index, hold)));
        }
        if outcome.stuck.len() == before {
            break plan;
        }
    };
    outcome.unplaced_pods = unplaced.values().sum();
    outcome.launched.extend(plan.new_nodes.into_iter().map(|new| Launched {
        launch: Launch { pool: new.pool.name, offering: new.offering },
        price: new.price,
        allocatable: new.allocatable,
    }));
    outcome
}

/// The node that a static pool would launch.
fn cheapest(supply: &Supply, pool: &Pool) -> Option<Launched> {
    let suitable = supply.usable(pool).ok()?.suitable(&pool.requirements(), &Resources::new());
    suitable.iter().find(|it| it.offering.is_in_stock()).map(|choice| Launched {
        launch: Launch { pool: pool.meta.name.clone(), offering: choice.id() },
        price: choice.offering.price,
        allocatable: choice.instance_type.allocatable(),
    })
}

impl Planner<'_> {
    fn spare_nodes(&self, pool: &Pool) -> usize {
        let by_limit = self.usage.headroom(pool).value(keys::NODES).map(|it| it.units() as usize);
        let by_cap = self.at.settings.max_nodes.map(|most| most.saturating_sub(self.usage.nodes));
        by_limit.into_iter().chain(by_cap).min().unwrap_or(usize::MAX)
    }

    /// The claim once it has been chosen, unless it goes without a replacement.
    fn chosen(&self, index: usize) -> Option<lifecycle_api::Claim> {
        let Due { claim, reason, .. } = &self.due[index];
        let mut claim = claim.clone();
        claim.set_disruption(Some(&Disruption::new(
            reason.filter(|it| !it.only_removes())?,
            self.at.now,
        )));
        Some(claim)
    }

    fn goes_regardless(&self, index: usize) -> bool {
        self.chosen(index).is_none_or(|claim| goes_regardless(&claim))
    }

    fn launches_first(&self, index: usize) -> bool {
        let waits = |it| !goes_regardless(&it) && !delete_first::applies(self.at.view, &it);
        self.chosen(index).is_some_and(waits)
    }

    /// Plans the pods of the claims in `going`. If they `are_gone`, the limits do not count them.
    fn solve(&mut self, going: &[usize], are_gone: bool) -> (Plan, BTreeMap<usize, Refusal>) {
        let Self { at: Snapshot { view, settings, .. }, due, usage, problem, is_open } = self;
        let (mut owners, mut freed) = (Vec::new(), HashMap::<Key, Resources>::default());
        problem.pods.clear();
        for (index, Due { claim, pool, .. }) in going.iter().map(|&index| (index, &due[index])) {
            for pod in pods_of(view, claim).filter(|pod| pod.is_reschedulable()) {
                problem.pods.push(PendingPod::new(pod.clone()));
                owners.push(index);
            }
            let mut capacity = claim.status.capacity.clone();
            view.nodes_of(claim).for_each(|node| capacity.raise_to(&node.capacity));
            capacity.set(keys::NODES, Quantity::whole(1));
            freed.entry(pool.key()).or_default().add(&capacity);
        }
        let closed: HashSet<_> =
            going.iter().map(|&index| id_of(&due[index].claim.key())).collect();
        for (node, is_open) in problem.nodes.iter_mut().zip(is_open.iter()) {
            node.takes_pods = *is_open && !closed.contains(&node.id);
        }
        for supply in &mut problem.pools {
            let mut pool = Pool::clone(&supply.pool);
            let freed = freed.get(&pool.key()).filter(|_| are_gone).cloned().unwrap_or_default();
            let raised = |(name, limit): (_, &Quantity)| (name, *limit + freed.amount(name));
            pool.limits = supply.pool.limits.entries().map(raised).collect();
            supply.headroom = usage.headroom(&pool);
        }
        let staying = usage.nodes.saturating_sub(if are_gone { going.len() } else { 0 });
        problem.max_new_nodes = settings.max_nodes.map(|most| most.saturating_sub(staying));

        let (plan, mut refused) = (scheduling::solve(problem), BTreeMap::new());
        for unplaced in &plan.unplaced {
            let is_limit = unplaced.reason.is_limit_reached();
            let (_, pods) = refused.entry(owners[unplaced.pod]).or_insert_with(|| {
                let pod = problem.pods[unplaced.pod].pod.path();
                let reason = if is_limit { "LimitReached" } else { "PodsDoNotFit" };
                (Hold::new(reason, format!("pod {pod} fits nowhere: {}", unplaced.reason)), 0)
            });
            *pods += usize::from(!is_limit);
        }
        (plan, refused)
    }
}
