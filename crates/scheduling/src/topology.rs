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
    row_table::RowTable,
    rules::{CounterSpec, KEPT_DOMAINS, Rule, RuleKind},
};

/// Rows that topology rules treat alike, apart from the hostname: offerings of one template, or
/// existing nodes of one rank. A planned node never changes its group.
pub(crate) struct DomainGroup {
    /// Any one of its rows.
    pub(crate) row: usize,
    pub(crate) rows: Mask,
    /// Its value of each topology key.
    domains: Vec<Option<usize>>,
    /// The counters that a new node's daemon pods add to, once for each pod.
    daemon_counters: Vec<usize>,
}

/// Which domains a spread constraint is measured against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DomainScope {
    /// Every domain that a pool could launch in. Placements stay valid whatever is launched later.
    Possible,
    /// The domains that have a node, although a new hostname is always possible.
    Present,
    /// Only the existing and planned nodes. No further node is planned.
    Final,
}

struct Counter<'a> {
    spec: CounterSpec<'a>,
    /// An index into [`DomainGroup::domains`]; `None` for the hostname.
    key: Option<usize>,
    by_domain: Vec<usize>,
    total: usize,
    /// How many domains or hosts have a pod.
    occupied: usize,
    /// The domains that have a node or that a pool could launch in.
    possible: Vec<usize>,
    present: FixedBitSet,
    /// For the hostname key: the number of eligible nodes, and the lowest count on any of them.
    hosts: (usize, usize),
    /// For the hostname key: a count that every node, existing or new, has at least.
    floor: usize,
    /// A placement is valid only for the present domains, so no node may add another domain.
    is_closed: bool,
}

impl Counter<'_> {
    fn covers(&self, group: &DomainGroup) -> bool {
        self.spec.nodes.as_ref().is_none_or(|nodes| nodes.contains(group.row))
    }

    fn domain(&self, group: &DomainGroup) -> Option<usize> {
        group.domains[self.key?].filter(|_| self.covers(group))
    }
}

/// A rule evaluated against the current counts: the range that a domain's count must be in.
pub(crate) struct TopologyCheck<'r> {
    pub(crate) rule: &'r Rule,
    counts: RangeInclusive<usize>,
}

pub(crate) struct Topology<'a> {
    pub(crate) groups: Vec<DomainGroup>,
    pub(crate) group_of_row: Vec<usize>,
    pub(crate) scope: DomainScope,
    counters: Vec<Counter<'a>>,
    /// Each node's domain group, and its count in each hostname counter.
    nodes: Vec<(usize, BTreeMap<usize, usize>)>,
    has_node: FixedBitSet,
    closed: Vec<usize>,
}

/// The range that a hostname counter had to be in on the node that took a pod.
pub(crate) type HostCheck = (usize, RangeInclusive<usize>);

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
    pub(crate) fn new(
        specs: &[CounterSpec<'a>],
        daemon_counters: &[Vec<usize>],
        table: &RowTable,
        masks: &Masks,
    ) -> Self {
        let rows = || 0..table.len();
        let mut keys: Vec<_> = specs.iter().map(|spec| spec.key).collect();
        keys.retain(|key| *key != names::HOSTNAME);
        keys.sort_unstable();
        keys.dedup();
        let domains: Vec<_> =
            keys.iter().map(|key| numbered(rows().map(|row| table.label(row, key)))).collect();

        let mut group_of_row = numbered(rows().map(|row| {
            table.node_at(row).map(|node| node.rank()).ok_or_else(|| table.offerings[row].template)
        }));
        for values in &domains {
            group_of_row = numbered(group_of_row.iter().zip(values));
        }
        let mut seen = HashSet::new();
        let counted = table.daemon_rows.iter().zip(daemon_counters).filter(|it| !it.1.is_empty());
        let covered = specs.iter().filter_map(|spec| spec.nodes.as_ref()).map(Mask::rows);
        for nodes in covered.chain(counted.map(|(rows, _)| rows)) {
            if seen.insert(nodes) {
                group_of_row = numbered(rows().map(|row| (group_of_row[row], nodes.contains(row))));
            }
        }
        let mut members: Vec<(usize, FixedBitSet)> = Vec::new();
        for (row, &group) in group_of_row.iter().enumerate() {
            if group == members.len() {
                members.push((row, FixedBitSet::with_capacity(table.len())));
            }
            members[group].1.insert(row);
        }
        let group = |(row, rows)| {
            let values = keys.iter().zip(&domains);
            let domains = values.map(|(key, of)| table.label(row, key).map(|_| of[row])).collect();
            let daemons = table.daemons_on(row).filter(|_| table.node_at(row).is_none());
            let daemon_counters = daemons.flat_map(|at| &daemon_counters[at]).copied().collect();
            DomainGroup { row, rows: masks.intern(rows), domains, daemon_counters }
        };
        let groups: Vec<_> = members.into_iter().map(group).collect();

        let sizes: Vec<_> = domains.iter().map(|of| of.iter().max().map_or(0, |n| n + 1)).collect();
        let is_real = |group: &&DomainGroup| {
            table.node_at(group.row).is_some() || !group.rows.offerings().is_empty()
        };
        let counter = |spec: &CounterSpec<'a>| {
            let key = keys.binary_search(&spec.key).ok();
            let size = key.map_or(0, |key| sizes[key]);
            let mut counter = Counter {
                spec: spec.clone(),
                key,
                by_domain: vec![0; size],
                total: 0,
                occupied: 0,
                possible: Vec::new(),
                present: FixedBitSet::with_capacity(size),
                hosts: (0, 0),
                floor: 0,
                is_closed: false,
            };
            counter.possible =
                groups.iter().filter(is_real).filter_map(|g| counter.domain(g)).collect();
            counter.possible.sort_unstable();
            counter.possible.dedup();
            counter
        };
        Self {
            counters: specs.iter().map(counter).collect(),
            has_node: FixedBitSet::with_capacity(groups.len()),
            groups,
            group_of_row,
            scope: DomainScope::Possible,
            nodes: Vec::new(),
            closed: Vec::new(),
        }
    }

    pub(crate) fn key(&self, rule: &Rule) -> &'a str {
        self.counters[rule.counter].spec.key
    }

    /// The counters by zone, or by another label, that new nodes' daemon pods add to.
    fn domain_counters_of_daemons(&self) -> impl Iterator<Item = &Counter<'a>> {
        let counters = self.groups.iter().flat_map(|group| &group.daemon_counters);
        counters.map(|&counter| &self.counters[counter]).filter(|counter| counter.key.is_some())
    }

    /// Whether some placement would become invalid if any node were launched in another domain.
    pub(crate) fn pins_all_nodes(&self) -> bool {
        !self.closed.is_empty() || self.domain_counters_of_daemons().next().is_some()
    }

    /// Whether some spread constraint could be broken by planning more or fewer nodes.
    pub(crate) fn depends_on_node_count(&self) -> bool {
        self.closed.iter().any(|&counter| self.counters[counter].key.is_none())
            || self.domain_counters_of_daemons().any(|counter| counter.spec.nodes.is_some())
    }

    /// How many daemon pods `counter` counts on a new node in `group`.
    pub(crate) fn daemons_in(&self, group: usize, counter: usize) -> usize {
        self.groups[group].daemon_counters.iter().filter(|&&id| id == counter).count()
    }

    /// Records how many pods each hostname spread finds on every node because of daemons. The pods
    /// of the existing nodes must have been counted.
    pub(crate) fn find_floors(&mut self) {
        let ids: HashSet<_> = self.groups.iter().flat_map(|g| g.daemon_counters.clone()).collect();
        for id in ids {
            let covers = |group: usize| self.counters[id].covers(&self.groups[group]);
            let existing = self.nodes.iter().filter(|node| covers(node.0));
            let existing = existing.map(|node| node.1.get(&id).copied().unwrap_or(0));
            let launchable = (0..self.groups.len())
                .filter(|&group| covers(group) && !self.groups[group].rows.offerings().is_empty());
            let floor = launchable.map(|group| self.daemons_in(group, id)).chain(existing).min();
            self.counters[id].floor = floor.unwrap_or(0);
        }
    }

    /// Adds a node. A planned one comes with its daemon pods.
    pub(crate) fn add_node(&mut self, group: usize) {
        self.nodes.push((group, BTreeMap::new()));
        self.count(self.nodes.len() - 1, &self.groups[group].daemon_counters.clone());
        if !self.has_node.put(group) {
            for counter in &mut self.counters {
                counter.present.extend(counter.domain(&self.groups[group]));
            }
        }
    }

    pub(crate) fn count(&mut self, node: usize, counters: &[usize]) {
        let (group, on_host) = &mut self.nodes[node];
        for &id in counters {
            let counter = &mut self.counters[id];
            let count = match (counter.key, counter.domain(&self.groups[*group])) {
                (None, _) => on_host.entry(id).or_default(),
                (_, Some(domain)) => &mut counter.by_domain[domain],
                (_, None) => continue,
            };
            counter.occupied += usize::from(*count == 0);
            *count += 1;
            counter.total += 1;
        }
    }

    /// Records the lowest count of each hostname spread. Counts only rise, so a stale one is safe.
    pub(crate) fn count_hosts<'r>(&mut self, rules: impl Iterator<Item = &'r Rule>) {
        let mut seen = FixedBitSet::with_capacity(self.counters.len());
        for rule in rules.filter(|rule| rule.is_spread()) {
            let counter = &mut self.counters[rule.counter];
            if counter.key.is_none() && !seen.put(rule.counter) {
                let nodes = self.nodes.iter().filter(|node| counter.covers(&self.groups[node.0]));
                let counts = nodes.map(|node| node.1.get(&rule.counter).copied().unwrap_or(0));
                counter.hosts = (counts.clone().count(), counts.min().unwrap_or(0));
            }
        }
    }

    fn emptiest(&self, counter: &Counter, min_domains: usize, scope: DomainScope) -> usize {
        let is_seen = |&&domain: &&usize| scope == DomainScope::Possible || counter.present[domain];
        let counts = counter.possible.iter().filter(is_seen).map(|&d| counter.by_domain[d]);
        let (domains, least) = match counter.key {
            None if scope == DomainScope::Final => counter.hosts,
            None => (1, counter.floor),
            Some(_) => (counts.clone().count(), counts.min().unwrap_or(0)),
        };
        if domains < min_domains { 0 } else { least }
    }

    pub(crate) fn checks<'r>(&self, rules: &'r [Rule]) -> Vec<TopologyCheck<'r>> {
        let is_zero = |&counter: &usize| self.counters[counter].total == 0;
        let counts = |rule: &Rule| match &rule.kind {
            RuleKind::Spread { slack, min_domains } => {
                let least = self.emptiest(&self.counters[rule.counter], *min_domains, self.scope);
                0..=least.saturating_add(*slack)
            }
            RuleKind::Affinity { first_of: Some(ids) } if ids.iter().all(is_zero) => 0..=usize::MAX,
            RuleKind::Affinity { .. } => 1..=usize::MAX,
            RuleKind::AntiAffinity => 0..=0,
            RuleKind::Apart { is_even } => {
                let Counter { key, possible, occupied, total, .. } = &self.counters[rule.counter];
                match *occupied < key.map_or(KEPT_DOMAINS, |_| possible.len().min(KEPT_DOMAINS)) {
                    true => 0..=0,
                    false => {
                        0..=total.checked_div(*occupied).filter(|_| *is_even).unwrap_or(usize::MAX)
                    }
                }
            }
        };
        rules.iter().map(|rule| TopologyCheck { rule, counts: counts(rule) }).collect()
    }

    /// Closes each spread in `rules` that allows more in this scope than over all possible domains.
    pub(crate) fn close_spreads(&mut self, rules: &[Rule]) {
        if self.scope == DomainScope::Possible {
            return;
        }
        for rule in rules {
            let RuleKind::Spread { min_domains, .. } = &rule.kind else { continue };
            let counter = &self.counters[rule.counter];
            let emptiest = |scope| self.emptiest(counter, *min_domains, scope);
            if !counter.is_closed && emptiest(self.scope) > emptiest(DomainScope::Possible) {
                self.counters[rule.counter].is_closed = true;
                self.closed.push(rule.counter);
            }
        }
    }

    fn blocks_group(&self, check: &TopologyCheck, group: usize) -> bool {
        let counter = &self.counters[check.rule.counter];
        counter.key.is_some()
            && match counter.domain(&self.groups[group]) {
                Some(domain) => !check.counts.contains(&counter.by_domain[domain]),
                None => check.rule.kind != RuleKind::AntiAffinity,
            }
    }

    pub(crate) fn admits_group(&self, checks: &[TopologyCheck], group: usize) -> bool {
        !checks.iter().any(|check| self.blocks_group(check, group))
    }

    /// Whether a hostname rule keeps the pod off `node`.
    pub(crate) fn blocks_host(&self, check: &TopologyCheck, node: usize) -> bool {
        self.counters[check.rule.counter].key.is_none()
            && !check.counts.contains(self.nodes[node].1.get(&check.rule.counter).unwrap_or(&0))
    }

    pub(crate) fn host_checks(&self, checks: &[TopologyCheck]) -> Vec<HostCheck> {
        let on_host = checks.iter().filter(|check| self.counters[check.rule.counter].key.is_none());
        on_host.map(|check| (check.rule.counter, check.counts.clone())).collect()
    }

    /// Whether `check` fails on a new node in `group`, once that node runs its daemon pods.
    fn blocks_new(&self, check: &TopologyCheck, group: usize) -> bool {
        let counter = &self.counters[check.rule.counter];
        let daemons = self.daemons_in(group, check.rule.counter);
        if counter.key.is_none() {
            return !check.counts.contains(&daemons);
        }
        let Some(domain) = counter.domain(&self.groups[group]).filter(|_| daemons > 0) else {
            return self.blocks_group(check, group);
        };
        let count = counter.by_domain[domain] + daemons;
        let RuleKind::Spread { slack, min_domains } = check.rule.kind else {
            return !check.counts.contains(&count);
        };
        // The daemon pods may also raise the count of the emptiest domain.
        let is_seen = |other: usize| self.scope == DomainScope::Possible || counter.present[other];
        let others = counter.possible.iter().filter(|&&other| other != domain && is_seen(other));
        let counts = others.map(|&other| counter.by_domain[other]).chain([count]);
        let least = if counts.clone().count() < min_domains { None } else { counts.min() };
        count > least.unwrap_or(0).saturating_add(slack)
    }

    /// A rule that keeps the pod off a new node in `group`.
    pub(crate) fn against_new<'r>(
        &self,
        checks: &[TopologyCheck<'r>],
        group: usize,
    ) -> Option<&'r Rule> {
        Some(checks.iter().find(|check| self.blocks_new(check, group))?.rule)
    }

    /// The key of a closed spread to which a node in `group` would add a domain.
    pub(crate) fn closed_against(&self, group: usize) -> Option<&'a str> {
        let mut closed = self.closed.iter().map(|&counter| &self.counters[counter]);
        let gains = |c: &&Counter| c.domain(&self.groups[group]).is_some_and(|d| !c.present[d]);
        closed.find(gains).map(|counter| counter.spec.key)
    }

    /// How many pods the spread constraints in `checks` count in the group's domains.
    pub(crate) fn spread_count(&self, checks: &[TopologyCheck], group: usize) -> usize {
        let spread = checks.iter().filter(|check| check.rule.is_spread());
        let counters = spread.map(|check| &self.counters[check.rule.counter]);
        counters.filter_map(|c| Some(c.by_domain[c.domain(&self.groups[group])?])).sum()
    }
}
