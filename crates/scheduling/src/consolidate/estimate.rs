//! Estimates a group's moves from sums of resources, as if no pod had a constraint.

use std::collections::HashSet;

use super::member::{Member, Removed};
use crate::{
    PendingPod, Problem,
    amounts::{self, Dimensions},
    daemons, pricing,
    row_table::RowTable,
};

/// Evicting all pods counts as this share of the least that their nodes could cost per hour. So of
/// two moves the one with fewer evictions wins, unless the other saves clearly more.
const EVICTION_WEIGHT: f64 = 0.2;

/// A node's resources: what its movable pods request, and what such pods can use.
struct Size {
    load: Vec<f64>,
    usable: Vec<f64>,
}

pub(super) struct Estimate {
    sizes: Vec<Size>,
    /// The requests of all the members' pods, and the free resources outside the group.
    load: Vec<f64>,
    outside: Vec<f64>,
    unit_prices: Vec<f64>,
    /// The lowest price of each resource on a new node; infinite if none has it.
    least_prices: Vec<f64>,
    /// What one unit of disruption cost weighs against a saving.
    pub(super) eviction_price: f64,
    /// The members, those that save the most for each eviction first.
    pub(super) ranking: Vec<usize>,
}

fn floats(amounts: &[i64]) -> Vec<f64> {
    amounts.iter().map(|&amount| amount as f64).collect()
}

fn take(from: &mut [f64], other: &[f64]) {
    amounts::combine(from, other, |mine, theirs| (mine - theirs).max(0.0));
}

impl Estimate {
    /// The first nodes of `problem` are the members'.
    pub(super) fn new(problem: &mut Problem, members: &[Member]) -> Self {
        problem.pods =
            members.iter().flat_map(|it| &it.pods).cloned().map(PendingPod::new).collect();
        let dimensions = Dimensions::new(problem);
        let (mut load, mut outside) = (vec![0.0; dimensions.len()], vec![0.0; dimensions.len()]);
        let mut sizes = Vec::new();
        for (at, node) in problem.nodes.iter().enumerate() {
            if at >= members.len() && !node.takes_pods {
                continue;
            }
            let mut usable = dimensions.usable(&node.allocatable, None);
            let mut moved = vec![0; dimensions.len()];
            for pod in node.pods.iter().filter(|pod| !pod.is_finished()) {
                let need = dimensions.need(&pod.spec.requests);
                if at < members.len() && pod.is_reschedulable() {
                    amounts::add(&mut moved, &need);
                } else {
                    amounts::subtract(&mut usable, &need);
                }
            }
            let usable = floats(if node.takes_pods { &usable } else { &moved });
            if at < members.len() {
                amounts::combine(&mut load, &floats(&moved), |sum, more| sum + more);
                sizes.push(Size { load: floats(&moved), usable });
            } else {
                amounts::combine(&mut outside, &usable, |sum, more| sum + more);
            }
        }

        let mut table = RowTable::new(problem);
        daemons::reserve_overhead(&mut table, problem, &dimensions);
        let mut seen = HashSet::new();
        let sold = table.offerings.iter().filter(|it| it.is_available() && seen.insert(it.ty));
        let mut rows: Vec<_> = sold.map(|it| (it.usable.clone(), it.cost())).collect();
        let least = |at: usize| {
            rows.iter().map(|(usable, cost)| cost / usable[at] as f64).fold(f64::INFINITY, f64::min)
        };
        let least_prices = (0..dimensions.len()).map(least).collect();
        if rows.is_empty() {
            let nodes = problem.nodes.iter().map(|it| dimensions.usable(&it.allocatable, None));
            rows.extend(nodes.zip(members.iter().map(|it| it.price)));
        }
        let unit_prices = pricing::unit_prices(&load, rows.iter().map(|it| (&*it.0, it.1)));
        let ranking = (0..members.len()).collect();
        let mut this =
            Self { sizes, load, outside, unit_prices, least_prices, eviction_price: 0.0, ranking };
        let cost: f64 = members.iter().map(|it| it.cost).sum();
        this.eviction_price = EVICTION_WEIGHT * this.value(&this.load) / cost;
        let gains: Vec<_> = (members.iter().zip(&this.sizes))
            .map(|(it, size)| (it.price - this.value(&size.load)) / it.cost)
            .collect();
        this.ranking.sort_by(|&a, &b| gains[b].total_cmp(&gains[a]));
        this
    }

    fn value(&self, amounts: &[f64]) -> f64 {
        amounts.iter().zip(&self.unit_prices).map(|(amount, price)| amount * price).sum()
    }

    /// About the least that the new nodes of a move can cost.
    pub(super) fn least_price(&self, removed: &Removed) -> f64 {
        let mut left = self.load.clone();
        take(&mut left, &self.outside);
        removed.zeroes().for_each(|at| take(&mut left, &self.sizes[at].usable));
        let each = left.iter().zip(&self.least_prices).filter(|(left, _)| **left > 0.0);
        each.map(|(left, price)| left * price).fold(self.value(&left), f64::max)
    }

    /// Sets of nodes to remove, the most promising first.
    pub(super) fn proposals(&self, members: &[Member]) -> Vec<Removed> {
        let worth = |at: usize, left: &[f64]| {
            let mut covered = self.sizes[at].usable.clone();
            amounts::combine(&mut covered, left, f64::min);
            self.value(&covered) + self.eviction_price * members[at].cost
        };
        // Pods may be unable to use the cheapest offerings, and then every node looks too dear.
        let mut ratios: Vec<_> =
            (0..members.len()).map(|at| members[at].price / worth(at, &self.load)).collect();
        ratios.sort_by(f64::total_cmp);
        let usual = ratios.get(ratios.len() / 2).map_or(1.0, |ratio| ratio * 1.1);
        let is_needed = |at: usize, left: &[f64]| {
            left.iter().zip(&self.sizes[at].usable).any(|(left, has)| *left > 0.0 && *has > 0.0)
        };
        vec![
            self.keeping(1.0, |at, left| members[at].price <= worth(at, left)),
            self.keeping(1.02, is_needed),
            self.keeping(1.02, |at, left| members[at].price <= usual * worth(at, left)),
            self.keeping(1.15, is_needed),
            self.keeping(1.5, is_needed),
        ]
    }

    /// Goes through the members from the one most worth keeping, and removes those that `keep`
    /// refuses, given the requests that have no node yet. `margin` allows for imperfect packing.
    fn keeping(&self, margin: f64, keep: impl Fn(usize, &[f64]) -> bool) -> Removed {
        let mut left: Vec<_> = self.load.iter().map(|amount| amount * margin).collect();
        take(&mut left, &self.outside);
        let mut removed = Removed::with_capacity(self.sizes.len());
        for &at in self.ranking.iter().rev() {
            if keep(at, &left) {
                take(&mut left, &self.sizes[at].usable);
            } else {
                removed.insert(at);
            }
        }
        removed
    }
}
