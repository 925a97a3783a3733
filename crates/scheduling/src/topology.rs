//! How many pods each domain holds, and which domains that leaves for the next pod.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::Hash,
    ops::RangeInclusive,
};

use fixedbitset::FixedBitSet;
use lifecycle_core::names;

use crate::{
    mask::{Mask, Masks},
    rules::{Rule, Subject, Test},
    sites::Sites,
};

/// Rows that no rule tells apart, other than by hostname: offers of one template, or existing nodes
/// that are all initialized or all not. A planned node stays in one cell however it grows.
pub(crate) struct Cell {
    /// Any one of its rows.
    pub(crate) row: usize,
    pub(crate) rows: Mask,
    /// Its value of each topology key.
    domains: Vec<Option<usize>>,
}

/// Which domains a spread constraint is measured against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Horizon {
    /// All that a pool could open. This holds whatever is launched later.
    Possible,
    /// Those that have a node, though a new hostname is always possible.
    Present,
    /// The nodes that there are. Nothing more is launched.
    Final,
}

struct Tally<'a> {
    subject: Subject<'a>,
    /// An index into [`Cell::domains`]; `None` for the hostname.
    key: Option<usize>,
    by_domain: Vec<usize>,
    total: usize,
    /// The domains that have a node or that a pool could open.
    possible: Vec<usize>,
    present: FixedBitSet,
    /// For the hostname: how many nodes count, and the least that one of them holds.
    hosts: (usize, usize),
    /// A pod relied on there being no further domain, so none may be opened.
    is_closed: bool,
}

impl Tally<'_> {
    fn covers(&self, cell: &Cell) -> bool {
        self.subject.nodes.as_ref().is_none_or(|nodes| nodes.contains(cell.row))
    }

    fn domain(&self, cell: &Cell) -> Option<usize> {
        cell.domains[self.key?].filter(|_| self.covers(cell))
    }
}

/// A rule as it stands for one pod: the counts that its domain may have.
pub(crate) struct Gate<'r> {
    pub(crate) rule: &'r Rule,
    counts: RangeInclusive<usize>,
}

pub(crate) struct Topology<'a> {
    pub(crate) cells: Vec<Cell>,
    pub(crate) cell_of_row: Vec<usize>,
    pub(crate) horizon: Horizon,
    tallies: Vec<Tally<'a>>,
    /// Each node's cell, and its count in each hostname tally.
    nodes: Vec<(usize, BTreeMap<usize, usize>)>,
    has_node: FixedBitSet,
    closed: Vec<usize>,
}

/// Numbers distinct values in the order in which they first appear.
fn numbered<T: Hash + Eq>(values: impl Iterator<Item = T>) -> Vec<usize> {
    let mut numbers = HashMap::new();
    let number = |value| {
        let next = numbers.len();
        *numbers.entry(value).or_insert(next)
    };
    values.map(number).collect()
}

impl<'a> Topology<'a> {
    pub(crate) fn new(subjects: &[Subject<'a>], sites: &Sites, masks: &Masks) -> Self {
        let rows = || 0..sites.len();
        let mut keys: Vec<_> = subjects.iter().map(|subject| subject.key).collect();
        keys.retain(|key| *key != names::HOSTNAME);
        keys.sort_unstable();
        keys.dedup();
        let domains: Vec<_> =
            keys.iter().map(|key| numbered(rows().map(|row| sites.label(row, key)))).collect();

        let mut cell_of_row = numbered(rows().map(|row| {
            sites
                .node_at(row)
                .map(|node| node.is_initialized)
                .ok_or_else(|| sites.offers[row].template)
        }));
        for values in &domains {
            cell_of_row = numbered(cell_of_row.iter().zip(values));
        }
        let mut seen = HashSet::new();
        for nodes in subjects.iter().filter_map(|subject| subject.nodes.as_ref()) {
            if seen.insert(nodes.rows()) {
                cell_of_row = numbered(rows().map(|row| (cell_of_row[row], nodes.contains(row))));
            }
        }
        let mut members: Vec<(usize, FixedBitSet)> = Vec::new();
        for (row, &cell) in cell_of_row.iter().enumerate() {
            if cell == members.len() {
                members.push((row, FixedBitSet::with_capacity(sites.len())));
            }
            members[cell].1.insert(row);
        }
        let cell = |(row, rows)| {
            let values = keys.iter().zip(&domains);
            let domains = values.map(|(key, of)| sites.label(row, key).map(|_| of[row])).collect();
            Cell { row, rows: masks.intern(rows), domains }
        };
        let cells: Vec<_> = members.into_iter().map(cell).collect();

        let sizes: Vec<_> = domains.iter().map(|of| of.iter().max().map_or(0, |n| n + 1)).collect();
        let is_real =
            |cell: &&Cell| sites.node_at(cell.row).is_some() || !cell.rows.offers().is_empty();
        let tally = |subject: &Subject<'a>| {
            let key = keys.binary_search(&subject.key).ok();
            let size = key.map_or(0, |key| sizes[key]);
            let mut tally = Tally {
                subject: subject.clone(),
                key,
                by_domain: vec![0; size],
                total: 0,
                possible: Vec::new(),
                present: FixedBitSet::with_capacity(size),
                hosts: (0, 0),
                is_closed: false,
            };
            tally.possible = cells.iter().filter(is_real).filter_map(|c| tally.domain(c)).collect();
            tally.possible.sort_unstable();
            tally.possible.dedup();
            tally
        };
        Self {
            tallies: subjects.iter().map(tally).collect(),
            has_node: FixedBitSet::with_capacity(cells.len()),
            cells,
            cell_of_row,
            horizon: Horizon::Possible,
            nodes: Vec::new(),
            closed: Vec::new(),
        }
    }

    pub(crate) fn key(&self, rule: &Rule) -> &'a str {
        self.tallies[rule.tally].subject.key
    }

    /// Whether some pod relies on no node turning up in an unplanned domain.
    pub(crate) fn has_closed_tallies(&self) -> bool {
        !self.closed.is_empty()
    }

    pub(crate) fn add_node(&mut self, cell: usize) {
        self.nodes.push((cell, BTreeMap::new()));
        if !self.has_node.put(cell) {
            for tally in &mut self.tallies {
                tally.present.extend(tally.domain(&self.cells[cell]));
            }
        }
    }

    pub(crate) fn count(&mut self, node: usize, tallies: &[usize]) {
        let (cell, on_host) = &mut self.nodes[node];
        for &id in tallies {
            let tally = &mut self.tallies[id];
            match (tally.key, tally.domain(&self.cells[*cell])) {
                (None, _) => *on_host.entry(id).or_default() += 1,
                (_, Some(domain)) => tally.by_domain[domain] += 1,
                (_, None) => continue,
            }
            tally.total += 1;
        }
    }

    /// Notes the emptiest node of each hostname spread. Counts only rise, so a stale figure is safe.
    pub(crate) fn survey_hosts<'r>(&mut self, rules: impl Iterator<Item = &'r Rule>) {
        let mut seen = FixedBitSet::with_capacity(self.tallies.len());
        for rule in rules.filter(|rule| matches!(rule.test, Test::Spread { .. })) {
            let tally = &mut self.tallies[rule.tally];
            if tally.key.is_none() && !seen.put(rule.tally) {
                let nodes = self.nodes.iter().filter(|(cell, _)| tally.covers(&self.cells[*cell]));
                let counts = nodes.map(|(_, counts)| counts.get(&rule.tally).copied().unwrap_or(0));
                tally.hosts = (counts.clone().count(), counts.min().unwrap_or(0));
            }
        }
    }

    fn emptiest(&self, tally: &Tally, min_domains: usize, horizon: Horizon) -> usize {
        let is_seen = |&&domain: &&usize| horizon == Horizon::Possible || tally.present[domain];
        let counts = tally.possible.iter().filter(is_seen).map(|&domain| tally.by_domain[domain]);
        let (domains, least) = match tally.key {
            None if horizon == Horizon::Final => tally.hosts,
            None => (0, 0),
            Some(_) => (counts.clone().count(), counts.min().unwrap_or(0)),
        };
        if domains < min_domains { 0 } else { least }
    }

    pub(crate) fn gates<'r>(&self, rules: &'r [Rule]) -> Vec<Gate<'r>> {
        let is_empty = |&tally: &usize| self.tallies[tally].total == 0;
        let counts = |rule: &Rule| match &rule.test {
            Test::Spread { slack, min_domains } => {
                let least = self.emptiest(&self.tallies[rule.tally], *min_domains, self.horizon);
                0..=least.saturating_add(*slack)
            }
            Test::Near { first_of: Some(all) } if all.iter().all(is_empty) => 0..=usize::MAX,
            Test::Near { .. } => 1..=usize::MAX,
            Test::Away => 0..=0,
        };
        rules.iter().map(|rule| Gate { rule, counts: counts(rule) }).collect()
    }

    /// Records that a pod is being placed under `rules` at the current horizon.
    pub(crate) fn rely_on(&mut self, rules: &[Rule]) {
        if self.horizon == Horizon::Possible {
            return;
        }
        for rule in rules {
            let (tally, Test::Spread { min_domains, .. }) = (&self.tallies[rule.tally], &rule.test)
            else {
                continue;
            };
            let emptiest = |horizon| self.emptiest(tally, *min_domains, horizon);
            if !tally.is_closed && emptiest(self.horizon) > emptiest(Horizon::Possible) {
                self.tallies[rule.tally].is_closed = true;
                self.closed.push(rule.tally);
            }
        }
    }

    fn shuts_cell(&self, gate: &Gate, cell: usize) -> bool {
        let tally = &self.tallies[gate.rule.tally];
        tally.key.is_some()
            && match tally.domain(&self.cells[cell]) {
                Some(domain) => !gate.counts.contains(&tally.by_domain[domain]),
                None => gate.rule.test != Test::Away,
            }
    }

    pub(crate) fn admits_cell(&self, gates: &[Gate], cell: usize) -> bool {
        !gates.iter().any(|gate| self.shuts_cell(gate, cell))
    }

    /// Whether a hostname rule keeps the pod off `node`.
    pub(crate) fn shuts_host(&self, gate: &Gate, node: usize) -> bool {
        self.tallies[gate.rule.tally].key.is_none()
            && !gate.counts.contains(self.nodes[node].1.get(&gate.rule.tally).unwrap_or(&0))
    }

    /// A rule that keeps the pod off a new node in `cell`.
    pub(crate) fn against_new<'r>(&self, gates: &[Gate<'r>], cell: usize) -> Option<&'r Rule> {
        let needs_company =
            |gate: &Gate| self.tallies[gate.rule.tally].key.is_none() && !gate.counts.contains(&0);
        let shut = gates.iter().find(|gate| needs_company(gate) || self.shuts_cell(gate, cell));
        shut.map(|gate| gate.rule)
    }

    /// The key of a closed spread to which a node in `cell` would add a domain.
    pub(crate) fn closed_against(&self, cell: usize) -> Option<&'a str> {
        let mut closed = self.closed.iter().map(|&tally| &self.tallies[tally]);
        let gains =
            |tally: &&Tally| tally.domain(&self.cells[cell]).is_some_and(|d| !tally.present[d]);
        closed.find(gains).map(|tally| tally.subject.key)
    }

    /// How many pods the cell's domains hold of those that `gates` spread.
    pub(crate) fn crowding(&self, gates: &[Gate], cell: usize) -> usize {
        let spread = gates.iter().filter(|gate| matches!(gate.rule.test, Test::Spread { .. }));
        let tallies = spread.map(|gate| &self.tallies[gate.rule.tally]);
        tallies.filter_map(|tally| Some(tally.by_domain[tally.domain(&self.cells[cell])?])).sum()
    }
}
