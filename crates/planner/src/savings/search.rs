//! Runs consolidation to its end, under terms that say what may change.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use controllers::inspect::{Protection, Survey};
use lifecycle_api::{ApiVersion, Key};
use lifecycle_core::names;
use scheduling::{
    ExistingNode, PoolSupply,
    consolidate::{Candidate, Fleet, Move, Stay, consolidate, disruption_cost},
};

use super::groups::Group;

const MAX_PASSES: usize = 50;
/// Bounds the groups' copies of the catalogue to about 1 GB. An amount or a label counts 1.
const MAX_VALUES: usize = 30_000_000;
const VALUES_OF_OFFERING: usize = 8;
pub(super) const TOO_LARGE: &str = "The catalogue has too many types for so many node groups.";
/// The label by which a group's pods select its nodes in a search.
const PIN: &str = "joiner/node-group";

/// What may change for the nodes that no pool describes. The default is like for like.
#[derive(Clone, Copy, Default)]
pub(super) struct Terms {
    pub(super) other_families: bool,
    pub(super) arm: bool,
    pub(super) spot: bool,
    /// Whether a pod may go to any zone of its group.
    pub(super) any_zone: bool,
    /// Whether their pods may go anywhere, and only the cluster's own pools launch nodes.
    pub(super) uses_pools: bool,
    /// A protection that keeps no node, in a pool or not.
    pub(super) lifted: Option<Protection>,
}

pub(super) struct Search<'a> {
    survey: &'a Survey,
    /// After [`Search::run`] it is the fleet that remains. Its new nodes are in the moves' order.
    pub(super) fleet: Fleet,
    /// The pools that stand for groups, and the name of each one's group.
    pools: Vec<PoolSupply>,
    pub(super) group_of: BTreeMap<Key, &'a str>,
    pub(super) moves: Vec<Move>,
    pub(super) stays: BTreeMap<usize, Stay>,
}

impl<'a> Search<'a> {
    /// `None` if it would be [too large](TOO_LARGE).
    pub(super) fn new(survey: &'a Survey, groups: &'a [Group], terms: Terms) -> Option<Self> {
        let mut fleet = survey.fleet.clone();
        for (position, it) in survey.nodes.iter().enumerate() {
            let is_freed = terms.lifted.is_some_and(|lifted| it.protections == [lifted]);
            let freed = it.pool.clone().zip(it.price).filter(|_| is_freed);
            fleet
                .candidates
                .extend(freed.map(|(pool, price)| Candidate::new(position, pool, price)));
        }
        let (pools, group_of, moves, stays) = Default::default();
        let mut this = Self { survey, fleet, pools, group_of, moves, stays };
        let (mut values_left, mut pool_of) = (MAX_VALUES, HashMap::new());
        for group in groups.iter().filter(|_| !terms.uses_pools) {
            // With a pool for each zone, the search estimates each zone's room by itself.
            let parts = match terms.any_zone {
                true => vec![("", group.zones.values().flatten().copied().collect())],
                false => group.zones.iter().map(|(zone, it)| (&**zone, it.clone())).collect(),
            };
            for (zone, positions) in parts {
                let supply = this.add_pool(group, zone, &positions, terms);
                for it in supply.catalogue.types() {
                    let values = it.capacity.len()
                        + it.labels.len()
                        + VALUES_OF_OFFERING * it.offerings.len();
                    values_left = values_left.checked_sub(values)?;
                }
                pool_of.extend(positions.into_iter().map(|it| (it, supply.pool.key())));
                this.pools.push(supply);
            }
        }
        for it in &mut this.fleet.candidates {
            it.pool = pool_of.remove(&it.node).unwrap_or_else(|| it.pool.clone());
        }
        Some(this)
    }

    /// Makes the nodes at `positions` a pool, which their pods may not leave.
    fn add_pool(
        &mut self,
        group: &'a Group,
        zone: &str,
        positions: &[usize],
        terms: Terms,
    ) -> PoolSupply {
        let members: Vec<_> = positions.iter().map(|&it| &self.survey.nodes[it]).collect();
        let nodes: Vec<_> = members.iter().map(|it| &*it.node).collect();
        // The space keeps the name apart from those of the cluster's pools.
        let name = format!("{} in {}", group.name, if zone.is_empty() { "any zone" } else { zone });
        let key = Key::new(ApiVersion::V1Alpha5, &name);
        let (mut pool, catalogue) = group.pool(name, &nodes, &self.survey.catalogue, terms);
        let pin = self.pools.len().to_string();
        pool.template_labels.set(PIN, pin.as_str());

        let (mut specs, mut cost) = (HashMap::new(), 0.0);
        for &position in positions {
            let ExistingNode { labels, pods, .. } = &mut self.fleet.problem.nodes[position];
            labels.set(PIN, pin.as_str());
            cost += disruption_cost(&*pods);
            for pod in pods.iter_mut().filter(|it| it.is_reschedulable()) {
                // The search tells replicas by their shared spec.
                let pinned = specs.entry(Arc::as_ptr(&pod.spec)).or_insert_with(|| {
                    let mut spec = (*pod.spec).clone();
                    spec.node_selector.set(PIN, pin.as_str());
                    spec.spread.retain(|it| terms.any_zone || it.topology_key != names::ZONE);
                    Arc::new(spec)
                });
                Arc::make_mut(pod).spec = pinned.clone();
            }
        }
        let held_by = members.iter().find_map(|it| self.fleet.policies.get(it.pool.as_ref()?));
        let mut policy = held_by.copied().unwrap_or_default();
        policy.totals = Some((members.iter().filter_map(|it| it.price).sum(), cost));
        self.fleet.policies.insert(key.clone(), policy);
        self.group_of.insert(key, &group.name);
        PoolSupply::new(Arc::new(pool), catalogue)
    }

    /// How many offerings the groups may launch.
    pub(super) fn offerings(&self) -> usize {
        self.pools.iter().map(|it| it.catalogue.choices().count()).sum()
    }

    /// The groups go first and by themselves, so that none launches a node for a pool's pods.
    pub(super) fn run(mut self) -> Self {
        let candidates = std::mem::take(&mut self.fleet.candidates);
        let (of_groups, others) =
            candidates.into_iter().partition(|it| self.group_of.contains_key(&it.pool));
        let mut own =
            std::mem::replace(&mut self.fleet.problem.pools, std::mem::take(&mut self.pools));
        self.consolidate(of_groups);
        for new in self.moves.iter().flat_map(|it| &it.plan.new_nodes) {
            own.iter_mut().for_each(|it| it.catalogue.take_stock(&new.offering));
        }
        self.fleet.problem.pools = own;
        self.consolidate(others);
        self
    }

    fn consolidate(&mut self, candidates: Vec<Candidate>) {
        self.fleet.candidates = candidates;
        for pass in 0..MAX_PASSES {
            if self.fleet.candidates.is_empty() {
                return;
            }
            self.fleet.pass = pass;
            let found = consolidate(self.fleet.clone());
            self.stays.extend(found.stays);
            let removed: BTreeSet<_> = found.moves.iter().flat_map(|it| &it.removed).collect();
            let changed = self.fleet.candidates.iter().filter(|it| removed.contains(&it.node));
            let changed: BTreeSet<_> = changed.map(|it| it.pool.clone()).collect();
            found.moves.iter().for_each(|it| self.fleet.apply(it));
            self.fleet.candidates.retain(|it| {
                // No other pool's move makes room in a group.
                let is_group = self.group_of.contains_key(&it.pool);
                let may_change =
                    if is_group { changed.contains(&it.pool) } else { !changed.is_empty() };
                // The nodes of one move are not replaced by the next, so each move names real Nodes.
                may_change && it.node < self.survey.nodes.len()
            });
            self.moves.extend(found.moves);
        }
    }

    pub(super) fn saving(&self) -> f64 {
        self.moves.iter().fold(0.0, |sum, it| sum + it.saving())
    }
}
