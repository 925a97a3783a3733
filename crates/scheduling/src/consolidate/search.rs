//! Searches one group for the set of nodes whose removal is worth the most.

use std::collections::{HashMap, HashSet};

use lifecycle_api::keys;

use super::{
    Candidate, Consolidation, Fleet, Move, Stay, apart, disruption_cost,
    estimate::Estimate,
    judge::{ceiling, judge},
    member::{Member, Removed},
};
use crate::{PendingPod, Plan, Problem, binding::Binding, solve::solve_quickly};

/// A move's new nodes are stored in one annotation.
const MAX_NEW_NODES: usize = 32;
/// The most solves of all its pods that a group gets, whatever its share of the work.
const MAX_TRIALS: usize = 160;
/// With work for fewer such solves, the estimate alone chooses the target.
const TARGET_TRIALS: usize = 4;
const SPARE_ROUNDS: usize = 3;
/// Up to this many members, two at a time are changed too.
const PAIRED_MEMBERS: usize = 24;

/// The work of any solve, and what each of its pods and new nodes adds.
struct Work {
    solve: usize,
    pod: usize,
    new_node: usize,
}

struct Best {
    removed: Removed,
    score: f64,
    chosen: Move,
}

pub(super) struct Search {
    /// Its first nodes are the members'.
    problem: Problem,
    /// The fleet's index of each of those nodes.
    indices: Vec<usize>,
    members: Vec<Member>,
    estimate: Estimate,
    spot_to_spot: bool,
    pass: usize,
    work: Work,
    /// The work that each stage of the search gets, and what the present one has left.
    share: usize,
    left: usize,
    tried: HashSet<Removed>,
    /// The members that take no pods, because a later move is to remove them.
    later: Removed,
    keeps_budgets: bool,
    best: Option<Best>,
    stays: Vec<(usize, Stay)>,
}

impl Search {
    /// `share` is its work, whose unit is about what one offering or one bound pod adds to a solve.
    pub(super) fn new(
        fleet: &Fleet,
        candidates: &[Candidate],
        mut problem: Problem,
        indices: Vec<usize>,
        share: usize,
    ) -> Self {
        let members = candidates.iter().zip(&problem.nodes).map(|(it, node)| Member {
            node: it.node,
            pool: it.pool.clone(),
            policy: fleet.policy(&it.pool),
            price: it.price,
            is_spot: node.labels.get(keys::CAPACITY_TYPE) == Some("spot"),
            pods: node.pods.iter().filter(|pod| pod.is_reschedulable()).cloned().collect(),
            cost: disruption_cost(&node.pods),
            takes_pods: node.takes_pods,
        });
        let members: Vec<_> = members.collect();
        let estimate = Estimate::new(&mut problem, &members);
        let offerings: usize = problem.pools.iter().map(|it| it.catalogue.choices().count()).sum();
        let nodes: usize = problem.nodes.iter().map(|node| 4 + node.pods.len()).sum();
        let work =
            Work { solve: offerings + nodes, pod: 4 + offerings / 128, new_node: offerings / 4 };
        let share = share.min(MAX_TRIALS * (work.solve + work.pod * problem.pods.len()));
        Self {
            later: Removed::with_capacity(members.len()),
            problem,
            indices,
            members,
            estimate,
            spot_to_spot: fleet.spot_to_spot,
            pass: fleet.pass,
            work,
            share,
            left: share,
            tried: HashSet::new(),
            keeps_budgets: false,
            best: None,
            stays: Vec::new(),
        }
    }

    pub(super) fn run(mut self) -> Consolidation {
        let all = self.set_of(0..self.members.len());
        let target = if self.work_of(&all) * TARGET_TRIALS <= self.share {
            self.find_best();
            let is_too_large = |it: &mut Best| {
                !fits_budgets(&self.members, &it.removed)
                    || it.chosen.plan.new_nodes.len() > MAX_NEW_NODES
            };
            self.best.take_if(is_too_large).map(|it| it.removed)
        } else {
            // Only the part of the target that goes now is checked by a solve.
            let proposals = self.estimate.proposals(&self.members);
            Some(proposals.into_iter().find(|it| self.may_win(it)).unwrap_or(self.set_of([])))
        };
        if let Some(target) = target {
            self.begin_towards(&target);
        }
        let Some(Best { mut chosen, .. }) = self.best else {
            return Consolidation { stays: self.stays, ..Default::default() };
        };
        chosen.plan.placements.iter_mut().for_each(|it| it.node = self.indices[it.node]);
        let later = self.later.ones().map(|at| self.indices[at]).collect();
        Consolidation { moves: vec![chosen], later, stays: Vec::new() }
    }

    /// About what a solve for the pods of these members costs.
    fn work_of(&self, removed: &Removed) -> usize {
        let pods: usize = removed.ones().map(|at| self.members[at].pods.len()).sum();
        self.work.solve + self.work.pod * pods
    }

    fn find_best(&mut self) {
        // Some work is kept for single nodes, so that failing proposals starve no node.
        let kept = self.left / 3;
        for proposal in self.estimate.proposals(&self.members) {
            let mut next = Some(proposal);
            while let Some(removed) = next.filter(|it| self.left > kept && self.may_win(it)) {
                next = self.attempt(removed);
            }
        }
        self.improve(kept);
        if self.best.is_some() {
            return self.improve(0);
        }
        let mut order = self.estimate.ranking.clone();
        let start = self.pass.wrapping_mul((kept / self.work.solve).max(1)) % order.len();
        order.rotate_left(start);
        for (tried, at) in order.into_iter().enumerate() {
            if self.best.is_none() && (self.left > 0 || tried == 0) {
                self.attempt(self.set_of([at]));
            }
        }
        self.improve(0);
    }

    /// Finds the part of `target` to remove first. If no part saves enough by itself, it looks for
    /// any move that the budgets allow.
    fn begin_towards(&mut self, target: &Removed) {
        self.keeps_budgets = true;
        let ranked = self.estimate.ranking.iter().copied().filter(|&at| target.contains(at));
        let (ranked, mut first): (Vec<_>, _) = (ranked.collect(), self.set_of([]));
        for &at in &ranked {
            first.insert(at);
            let fits = fits_budgets(&self.members, &first);
            first.set(at, fits);
        }
        let parts: Vec<_> = ranked.iter().map(|&at| self.set_of([at])).collect();
        self.left = self.share;
        self.tried.clear();
        for part in [first].into_iter().chain(parts) {
            let mut next = Some(part).filter(|_| self.left > 0);
            while let Some(part) = next.filter(|it| self.best.is_none() && self.may_win(it)) {
                self.later = target ^ &part;
                next = self.attempt(part);
            }
        }
        if self.best.is_none() {
            self.later.clear();
            self.tried.clear();
            self.left = self.left.max(self.share / 2);
            self.find_best();
        }
    }

    fn set_of(&self, members: impl IntoIterator<Item = usize>) -> Removed {
        let mut set = Removed::with_capacity(self.members.len());
        set.extend(members);
        set
    }

    /// Changes one or two members of the best set at a time, until only `kept` work is left.
    fn improve(&mut self, kept: usize) {
        while self.left > kept {
            let count = self.members.len();
            let best = self.best.as_ref().map_or(self.set_of([]), |it| it.removed.clone());
            let paired = if count <= PAIRED_MEMBERS { count } else { 0 };
            let pairs = (0..paired).flat_map(|a| (0..a).map(move |b| (a, b)));
            let changes = (0..count).map(|at| (at, at)).chain(pairs);
            let mut near: Vec<_> = (changes.map(|(a, b)| &best ^ &self.set_of([a, b])))
                .chain([self.set_of(0..count)])
                .filter_map(|removed| Some((self.promise(&removed)?, removed)))
                .collect();
            near.sort_by(|a, b| b.0.total_cmp(&a.0));
            let has_improved = near.into_iter().any(|(_, removed)| {
                self.left > kept && {
                    self.attempt(removed.clone());
                    self.best.as_ref().is_some_and(|it| it.removed == removed)
                }
            });
            if !has_improved {
                return;
            }
        }
    }

    fn score(&self, removed: &Removed, after: f64) -> f64 {
        let members = removed.ones().map(|at| &self.members[at]);
        members.map(|it| it.price - self.estimate.eviction_price * it.cost).sum::<f64>() - after
    }

    /// The most that the replacements of these members may cost.
    fn ceiling(&self, removed: &Removed) -> f64 {
        ceiling(removed.ones().map(|at| &self.members[at]))
    }

    /// The highest score that removing these members could have, if they are worth a solve.
    fn promise(&self, removed: &Removed) -> Option<f64> {
        let least = self.estimate.least_price(removed);
        let is_open = !removed.is_clear()
            && least <= self.ceiling(removed)
            && !self.tried.contains(removed)
            && (!self.keeps_budgets || fits_budgets(&self.members, removed));
        let score = self.score(removed, least);
        (is_open && self.best.as_ref().is_none_or(|best| score > best.score)).then_some(score)
    }

    fn may_win(&self, removed: &Removed) -> bool {
        self.promise(removed).is_some()
    }

    /// Solves for the pods of `removed`, and keeps the move if it is the best so far. Returns a
    /// smaller set that the plan suggests.
    fn attempt(&mut self, removed: Removed) -> Option<Removed> {
        let is_barred = self.keeps_budgets && !fits_budgets(&self.members, &removed);
        if is_barred || !self.tried.insert(removed.clone()) {
            return None;
        }
        for (at, (member, node)) in self.members.iter().zip(&mut self.problem.nodes).enumerate() {
            node.takes_pods =
                member.takes_pods && !removed.contains(at) && !self.later.contains(at);
        }
        let pods = removed.ones().flat_map(|at| &self.members[at].pods);
        self.problem.pods = pods.cloned().map(PendingPod::new).collect();
        let (plan, binding) = self.solve(&removed);
        let smaller = self.without_useless(&removed, &plan);
        let (plan, Binding { first, .. }) = self.with_spare_room(&removed, plan, binding);
        let (score, new_nodes) = (self.score(&removed, plan.price()), plan.new_nodes.len());
        let members: Vec<_> = removed.ones().map(|at| &self.members[at]).collect();
        let judged = match members.len() {
            1 if new_nodes > MAX_NEW_NODES => Err(Stay::ManyNodes(new_nodes)),
            all if new_nodes > MAX_NEW_NODES && self.keeps_budgets => {
                let count = all * (MAX_NEW_NODES * 3 / 4) / new_nodes;
                let ranked =
                    self.estimate.ranking.iter().copied().filter(|&at| removed.contains(at));
                return Some(self.set_of(ranked.take(count.max(1))));
            }
            _ => judge(&self.problem, &members, plan, first, self.spot_to_spot).and_then(|it| {
                apart::check(&self.problem, &removed, &it.plan, it.pods.len()).map(|()| it)
            }),
        };
        match judged {
            Ok(chosen) if self.best.as_ref().is_none_or(|best| score > best.score) => {
                self.best = Some(Best { removed, score, chosen });
            }
            Err(stay) if members.len() == 1 && self.later.is_clear() => {
                self.stays.retain(|(node, _)| *node != members[0].node);
                self.stays.push((members[0].node, stay));
            }
            _ => {}
        }
        Some(smaller).filter(|_| self.left > 0)
    }

    fn solve(&mut self, removed: &Removed) -> (Plan, Binding) {
        let count = removed.ones().map(|at| self.members[at].pods.len()).sum();
        let (plan, binding) = solve_quickly(&self.problem, count);
        let work = self.work_of(removed) + self.work.new_node * plan.new_nodes.len();
        self.left = self.left.saturating_sub(work);
        (plan, binding)
    }

    /// Plans again with a copy of each pod that would stay pending. A node that is bought for such
    /// a pod later would make it wait, and would take away some of the saving unseen.
    fn with_spare_room(
        &mut self,
        removed: &Removed,
        mut plan: Plan,
        mut binding: Binding,
    ) -> (Plan, Binding) {
        for _ in 0..SPARE_ROUNDS {
            let score = self.score(removed, plan.price());
            let is_hopeless = !plan.unplaced.is_empty()
                || plan.price() > self.ceiling(removed)
                || plan.new_nodes.len() > MAX_NEW_NODES
                || self.best.as_ref().is_some_and(|best| score <= best.score);
            if binding.pending.is_empty() || is_hopeless {
                break;
            }
            for &pod in &binding.pending {
                self.problem.pods.push(self.problem.pods[pod].clone());
            }
            (plan, binding) = self.solve(removed);
        }
        (plan, binding)
    }

    /// `removed` without the members that have a pod with no place, and without those for which
    /// `plan` launches a node of about the same price.
    fn without_useless(&self, removed: &Removed, plan: &Plan) -> Removed {
        let sources = removed.ones().flat_map(|at| self.members[at].pods.iter().map(move |_| at));
        let (sources, mut smaller): (Vec<_>, _) = (sources.collect(), removed.clone());
        plan.unplaced.iter().for_each(|it| smaller.remove(sources[it.pod]));
        for new in &plan.new_nodes {
            let is_alike = |&at: &usize| {
                let Member { price, policy, .. } = &self.members[at];
                smaller.contains(at) && (price - new.price).abs() <= price * policy.min_saving
            };
            let own = new.pods.iter().map(|&pod| sources[pod]);
            let alike = own.chain(self.estimate.ranking.iter().rev().copied()).find(is_alike);
            alike.into_iter().for_each(|at| smaller.remove(at));
        }
        smaller
    }
}

fn fits_budgets(members: &[Member], removed: &Removed) -> bool {
    let mut counts = HashMap::new();
    removed.ones().map(|at| &members[at]).all(|it| {
        let count = counts.entry(&it.pool).or_insert(0);
        *count += 1;
        *count <= it.policy.budget
    })
}
