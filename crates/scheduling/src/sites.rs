//! The table of places where a pod could run: first every offer, then every existing node.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap, HashSet},
};

use fixedbitset::FixedBitSet;
use lifecycle_api::{Choice, InstanceType, keys};
use lifecycle_core::{Quantity, Resources, Taint, names};

use crate::{
    ExistingNode, PoolSupply, Problem,
    amounts::{self, Amounts, Dimensions},
    matcher::Matcher,
    template::{Axis, Template},
};

/// The name of a node that does not exist yet. No selector can spell it.
const UNNAMED: &str = "\0";

/// An instance type under one template.
pub(crate) struct Kind<'a> {
    pub(crate) instance_type: &'a InstanceType,
    pub(crate) allocatable: Resources,
    /// Its capacity in each resource that the pool limits.
    pub(crate) charge: Vec<Quantity>,
    pub(crate) offers: Vec<usize>,
}

/// An offering that meets a template's requirements.
pub(crate) struct Offer<'a> {
    pub(crate) template: usize,
    pub(crate) kind: usize,
    pub(crate) choice: Choice<'a>,
    /// Its value on each of the template's axes.
    pub(crate) position: Vec<usize>,
    pub(crate) is_set_aside: bool,
    /// What is left after its daemons. All zero if they do not fit.
    pub(crate) room: Amounts,
    /// An index into [`Sites::overheads`].
    pub(crate) overhead: usize,
}

impl Offer<'_> {
    pub(crate) fn is_for_sale(&self) -> bool {
        self.choice.offering.available && !self.is_set_aside
    }

    /// Its price, made safe to divide by.
    pub(crate) fn cost(&self) -> f64 {
        let price = self.choice.offering.price;
        if price.is_nan() { 1e12 } else { price.clamp(1e-9, 1e12) }
    }
}

pub(crate) struct Sites<'a> {
    /// Heaviest first, then by name descending.
    pub(crate) pools: Vec<&'a PoolSupply>,
    pub(crate) templates: Vec<Template<'a>>,
    pub(crate) kinds: Vec<Kind<'a>>,
    /// Template by template, in the order that a launch tries them.
    pub(crate) offers: Vec<Offer<'a>>,
    pub(crate) nodes: &'a [ExistingNode],
    /// The rows that each daemon runs on.
    pub(crate) daemon_rows: Vec<FixedBitSet>,
    /// The distinct sums of daemon requests.
    pub(crate) overheads: Vec<Resources>,
}

/// The resources that `supply` limits, apart from the number of nodes, with what is left of each.
pub(crate) fn capacity_limits(supply: &PoolSupply) -> impl Iterator<Item = (&str, Quantity)> {
    let limits = supply.headroom.entries().filter(|(name, _)| *name != keys::NODES);
    limits.map(|(name, left)| (name, (*left).max(Quantity::ZERO)))
}

impl<'a> Sites<'a> {
    pub(crate) fn new(problem: &'a Problem, dimensions: &Dimensions) -> Self {
        let mut pools: Vec<_> = problem.pools.iter().collect();
        pools.sort_by_key(|&supply| Reverse((supply.pool.weight, &supply.pool.meta.name)));
        let mut sites = Self {
            pools: pools.clone(),
            templates: Vec::new(),
            kinds: Vec::new(),
            offers: Vec::new(),
            nodes: &problem.nodes,
            daemon_rows: Vec::new(),
            overheads: Vec::new(),
        };
        let set_aside = (problem.set_aside.iter())
            .map(|id| [&*id.instance_type, &*id.zone, &*id.capacity_type])
            .collect();
        for (pool, supply) in pools.into_iter().enumerate() {
            for template in Template::all_of(pool, supply, problem) {
                sites.add_template(template, &set_aside);
            }
        }
        sites.reserve_for_daemons(problem, dimensions);
        sites
    }

    fn add_template(&mut self, mut template: Template<'a>, set_aside: &HashSet<[&str; 3]>) {
        let supply = template.supply;
        let choices = supply.catalogue.suitable(&template.requirements, &Resources::new());
        let stated = choices.iter().flat_map(|choice| choice.offering.labels.keys());
        let always = [names::ZONE, keys::CAPACITY_TYPE];
        let further: BTreeSet<_> = stated
            .filter(|key| !supply.pool.version.is_restricted(key) && !always.contains(key))
            .filter(|key| names::current_key(key) == *key)
            .collect();
        let axis_keys = always.into_iter().chain(further);
        template.axes = axis_keys.map(|key| Axis { key, values: Vec::new() }).collect();

        let mut kinds = HashMap::new();
        for choice in choices {
            let Choice { instance_type, offering } = choice;
            let kind = *kinds.entry(std::ptr::from_ref(instance_type)).or_insert_with(|| {
                let limited = capacity_limits(supply);
                self.kinds.push(Kind {
                    instance_type,
                    allocatable: instance_type.allocatable(),
                    charge: limited.map(|(name, _)| instance_type.capacity.amount(name)).collect(),
                    offers: Vec::new(),
                });
                self.kinds.len() - 1
            });
            self.kinds[kind].offers.push(self.offers.len());
            let position = template.axes.iter_mut().map(|axis| {
                let value = choice.label(axis.key);
                axis.values.iter().position(|known| *known == value).unwrap_or_else(|| {
                    axis.values.push(value);
                    axis.values.len() - 1
                })
            });
            let id = [&*instance_type.name, &*offering.zone, &*offering.capacity_type];
            self.offers.push(Offer {
                template: self.templates.len(),
                kind,
                choice,
                position: position.collect(),
                is_set_aside: set_aside.contains(&id),
                room: Amounts::new(),
                overhead: 0,
            });
        }
        self.templates.push(template);
    }

    fn reserve_for_daemons(&mut self, problem: &Problem, dimensions: &Dimensions) {
        let matcher = Matcher::new(self);
        let rows = problem.daemons.iter().map(|daemon| {
            &matcher.selected_by(&daemon.spec) & &matcher.tolerated(&daemon.spec.tolerations)
        });
        self.daemon_rows = rows.collect();

        let mut known = HashMap::new();
        for row in 0..self.offers.len() {
            let daemons: Vec<_> = self.daemons_on(row).collect();
            let overhead = *known.entry(daemons).or_insert_with_key(|daemons| {
                let mut sum = Resources::new();
                daemons.iter().for_each(|&daemon| sum.add(&problem.daemons[daemon].spec.requests));
                self.overheads.push(sum);
                self.overheads.len() - 1
            });
            let offer = &mut self.offers[row];
            let (kind, taken) = (&self.kinds[offer.kind], &self.overheads[overhead]);
            let limits = &self.templates[offer.template].supply.attach_limits;
            offer.overhead = overhead;
            offer.room = dimensions.room(&kind.allocatable, limits.get(&kind.instance_type.name));
            amounts::subtract(&mut offer.room, &dimensions.need(taken));
            if !taken.fits_in(&kind.allocatable) {
                offer.room.fill(0);
            }
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.offers.len() + self.nodes.len()
    }

    pub(crate) fn row_of_node(&self, node: usize) -> usize {
        self.offers.len() + node
    }

    pub(crate) fn node_at(&self, row: usize) -> Option<&'a ExistingNode> {
        self.nodes.get(row.checked_sub(self.offers.len())?)
    }

    pub(crate) fn template_of(&self, offer: usize) -> &Template<'a> {
        &self.templates[self.offers[offer].template]
    }

    pub(crate) fn daemons_on(&self, row: usize) -> impl Iterator<Item = usize> {
        (0..self.daemon_rows.len()).filter(move |&daemon| self.daemon_rows[daemon].contains(row))
    }

    pub(crate) fn rows_where(&self, holds: impl Fn(usize) -> bool) -> FixedBitSet {
        let mut rows = FixedBitSet::with_capacity(self.len());
        rows.extend((0..self.len()).filter(|&row| holds(row)));
        rows
    }

    pub(crate) fn name(&self, row: usize) -> &'a str {
        self.node_at(row).map_or(UNNAMED, |node| node.name.as_ref().unwrap_or(&node.id))
    }

    /// A label as it will be once the node is up. A deprecated key stands for its successor.
    pub(crate) fn label(&self, row: usize, key: &str) -> Option<&str> {
        let node = self.node_at(row);
        let stated = |key| match node {
            Some(node) => node.labels.get(key),
            None => {
                self.offers[row].choice.label(key).or_else(|| self.template_of(row).labels.get(key))
            }
        };
        match key {
            names::HOSTNAME => node.and_then(|node| node.labels.get(key)).or(Some(self.name(row))),
            keys::REGISTERED | keys::INITIALIZED if node.is_none_or(|n| !n.is_initialized) => {
                Some("true")
            }
            _ => {
                stated(key).or_else(|| stated(Some(names::current_key(key)).filter(|k| *k != key)?))
            }
        }
    }

    pub(crate) fn taints(&self, row: usize) -> impl Iterator<Item = &'a Taint> + use<'a> {
        let (first, second): (&'a [Taint], &'a [Taint]) = match self.node_at(row) {
            Some(node) => (&node.taints, &[]),
            None => (
                &self.template_of(row).supply.pool.template.taints,
                &self.offers[row].choice.instance_type.taints,
            ),
        };
        first.iter().chain(second)
    }
}
