//! Says why each pool has no node for a pod.

use std::{collections::HashMap, ops::Range};

use fixedbitset::FixedBitSet;
use lifecycle_api::{PodSpec, keys};
use lifecycle_core::{Effect, Operator, Quantity, RequirementSpec, names};

use crate::{
    Cause, Reason, amounts,
    demand::Class,
    matcher::{required_terms, selector_requirements},
    options::OptionConstraints,
    row_table::capacity_limits,
    rules::{Rule, RuleKind},
    state::PlanState,
    tables::SolverTables,
};

pub(crate) struct Explainer<'f> {
    state: &'f PlanState<'f>,
    /// Each pool's rows.
    pools: Vec<Range<usize>>,
}

impl<'f> Explainer<'f> {
    pub(crate) fn new(state: &'f PlanState<'f>) -> Self {
        let table = state.tables.rows;
        let start =
            |pool| table.offerings.partition_point(|o| table.templates[o.template].pool < pool);
        let pools = (0..table.pools.len()).map(|pool| start(pool)..start(pool + 1)).collect();
        Self { state, pools }
    }

    /// The reason for each of `pods`, which are of `class`.
    pub(crate) fn reasons(&self, class: &Class, pods: &[usize]) -> Vec<Reason> {
        let tables = self.state.tables;
        let rows = self.state.constraints(class).required.rows.rows();
        let shared: Vec<_> = (self.pools.iter().enumerate())
            .map(|(pool, range)| {
                rows.contains_any_in_range(range.clone()).then(|| self.blocker(pool, class))
            })
            .collect();
        // Pods in one class can have different specs, so each distinct spec gets its own reason.
        #[expect(
            clippy::mutable_key_type,
            reason = "a mask is hashed and compared by its ID alone"
        )]
        let mut known = HashMap::new();
        let reason = |&index: &usize| {
            let pod = &*tables.problem.pods[index].pod;
            let cause = |(pool, shared): (usize, &Option<Cause>)| {
                let cause = shared.clone().unwrap_or_else(|| self.mismatch(pool, index));
                (tables.rows.pools[pool].pool.key(), cause)
            };
            let causes = || shared.iter().enumerate().map(cause).collect();
            let key = (&pod.spec, tables.reach[index].as_ref().ok());
            known.entry(key).or_insert_with(|| Reason::NoFit(causes())).clone()
        };
        pods.iter().map(reason).collect()
    }

    /// Why the pod matches none of the pool's rows: the first constraint that excludes them all.
    fn mismatch(&self, pool: usize, index: usize) -> Cause {
        let (tables, range) = (self.state.tables, &self.pools[pool]);
        let pod = &tables.problem.pods[index].pod;
        let (matcher, tolerations) = (tables.matcher, &pod.spec.tolerations);
        let is_empty = |rows: &FixedBitSet| !rows.contains_any_in_range(range.clone());
        if range.is_empty() {
            return Cause::NoInstanceTypes;
        }
        let mut rows = matcher.selected_by(&pod.spec);
        if is_empty(&rows) {
            return match self.failing_requirement(pool, &pod.spec) {
                Some(it) if self.is_unstated(pool, &it.key) => Cause::UnstatedLabel(it.key),
                Some(it) if it.operator == Operator::In && it.values.len() == 1 => {
                    Cause::Label(format!("{}={}", it.key, it.values[0]))
                }
                other => Cause::Label(other.map_or("an empty term".into(), |it| it.to_string())),
            };
        }
        let selected = range.clone().find(|&row| rows[row]);
        rows &= matcher.tolerated(tolerations);
        let mut taints = selected.into_iter().flat_map(|row| tables.rows.taints(row));
        let taint = taints
            .find(|t| t.effect != Effect::PreferNoSchedule && !t.is_tolerated_by(tolerations));
        if let Some(taint) = taint.filter(|_| is_empty(&rows)) {
            return Cause::Taint(taint.clone());
        }
        tables.reach[index].iter().flatten().for_each(|reach| rows &= reach.rows());
        if is_empty(&rows) { Cause::VolumeTopology } else { Cause::HostPort }
    }

    /// The first requirement on a label or a field by which `spec` excludes all the pool's rows.
    fn failing_requirement(&self, pool: usize, spec: &PodSpec) -> Option<RequirementSpec> {
        let matcher = self.state.tables.matcher;
        let term = required_terms(spec).and_then(|required| required.terms.first());
        let stated = term.into_iter().flat_map(|term| term.match_expressions.iter().cloned());
        let mut rows = matcher.all();
        let failing = selector_requirements(spec).chain(stated).find(|spec| {
            matcher.narrow(&mut rows, spec);
            !rows.contains_any_in_range(self.pools[pool].clone())
        });
        failing.or_else(|| term?.match_fields.first().cloned())
    }

    /// Whether `key` is a fact about the machine that the pool's catalogue leaves out.
    fn is_unstated(&self, pool: usize, key: &str) -> bool {
        let table = self.state.tables.rows;
        [names::ARCH, names::OS, names::ZONE, names::REGION].contains(&table.well_known_key(key))
            && self.pools[pool].clone().all(|row| table.label(row, key).is_none())
    }

    /// Why none of `rows` has room for `load`.
    fn shortage(&self, rows: &[usize], load: &[i64]) -> Cause {
        let SolverTables { rows: table, dimensions, .. } = self.state.tables;
        let type_of = |row: usize| &table.types[table.offerings[row].ty];
        // A type that lists no extended resource or huge pages has none, so those are not gaps.
        let is_unstated = |name: &String| {
            ["cpu", "memory", "pods", "ephemeral-storage"].contains(&name.as_str())
                && rows.iter().all(|&row| !type_of(row).allocatable.contains(name))
        };
        let asked = (0..load.len()).filter(|&at| load[at] > 0);
        if let Some(name) = asked.map(|at| dimensions.name(at)).find(is_unstated) {
            return Cause::UnstatedResource(name);
        }
        let room = |row: usize| dimensions.usable(&type_of(row).allocatable, None);
        let mut large = rows.iter().filter(|&&row| amounts::fits(load, &room(row)));
        if let Some(cause) = large.find_map(|&row| self.oversized_daemon(row)) {
            return cause;
        }
        let left = |row: usize| match self.oversized_daemon(row) {
            Some(_) => room(row),
            None => table.offerings[row].usable.clone(),
        };
        let left: Vec<_> = rows.iter().map(|&row| left(row)).collect();
        let lacking = |at: usize| left.iter().filter(|left| left[at] < load[at]).count();
        let mut short: Vec<_> = (0..load.len()).filter(|&at| lacking(at) == rows.len()).collect();
        if short.is_empty() {
            short.extend((0..load.len()).filter(|&at| lacking(at) > 0));
        }
        Cause::TooLarge(short.into_iter().map(|at| dimensions.name(at)).collect())
    }

    /// The cause to give if the offering's daemons alone need more than it has.
    fn oversized_daemon(&self, row: usize) -> Option<Cause> {
        let SolverTables { problem, rows: table, .. } = self.state.tables;
        let offering = &table.offerings[row];
        let allocatable = &table.types[offering.ty].allocatable;
        let mut taken = table.overheads[offering.overhead].entries();
        let (name, _) = taken.find(|(name, amount)| **amount > allocatable.amount(name))?;
        let daemons = table.daemons_on(row).map(|daemon| &problem.daemons[daemon]);
        let largest = daemons.max_by_key(|daemon| daemon.spec.requests.amount(name))?;
        Some(Cause::DaemonTooLarge(largest.path(), name.into()))
    }

    /// The cause to give if `rule` keeps a pod off the offering `row`.
    fn broken_rule(&self, pool: usize, row: usize, rule: &Rule) -> Cause {
        let (state, key) = (self.state, self.state.topology.key(rule).to_owned());
        let mut counted = (state.tables.problem.daemons.iter())
            .zip(&state.tables.rows.daemon_rows)
            .zip(&state.demand.daemon_counters)
            .filter_map(|(daemon, counters)| counters.contains(&rule.counter).then_some(daemon));
        match rule.kind {
            RuleKind::Spread { .. } | RuleKind::Apart { .. } => Cause::Spread(key),
            RuleKind::Affinity { .. } => {
                let unstated = counted.find_map(|(daemon, _)| {
                    let label = self.failing_requirement(pool, &daemon.spec)?.key;
                    let is_unstated = self.is_unstated(pool, &label);
                    is_unstated.then(|| Cause::DaemonNeedsLabel(daemon.path(), label))
                });
                unstated.unwrap_or(Cause::Affinity(key))
            }
            RuleKind::AntiAffinity => match counted.find(|(_, rows)| rows.contains(row)) {
                Some((daemon, _)) => Cause::DaemonAntiAffinity(daemon.path(), key),
                None => Cause::AntiAffinity(key),
            },
        }
    }

    /// Why the pool launches none of the offerings that match the class's labels and tolerations.
    fn blocker(&self, pool: usize, class: &Class) -> Cause {
        let (state, table, topology) = (self.state, self.state.tables.rows, &self.state.topology);
        let (constraints, load) = (state.constraints(class), state.load(class, &[]));
        let suiting =
            || self.pools[pool].clone().filter(|&row| constraints.required.rows.contains(row));
        let mut large =
            suiting().filter(|&row| amounts::fits(&load, &table.offerings[row].usable)).peekable();
        if large.peek().is_none() {
            return self.shortage(&suiting().collect::<Vec<_>>(), &load);
        }

        let checks = topology.checks(&constraints.required.rules);
        let mut cause = Cause::Unavailable;
        let mut seen = FixedBitSet::with_capacity(topology.groups.len());
        for row in large.filter(|&row| table.offerings[row].is_available() && state.stock.has(row))
        {
            let group = topology.group_of_row[row];
            if seen.put(group) {
                continue;
            }
            cause = match (topology.against_new(&checks, group), topology.closed_against(group)) {
                (Some(rule), _) => self.broken_rule(pool, row, rule),
                (None, Some(key)) => Cause::Spread(key.into()),
                (None, None) => return self.restriction(pool, class, row),
            };
        }
        cause
    }

    /// Which limit or `minValues` prevents the launch of an offering that fits the class.
    fn restriction(&self, pool: usize, class: &Class, offering: usize) -> Cause {
        let (state, table) = (self.state, self.state.tables.rows);
        let (constraints, headroom) = (state.constraints(class), &state.headroom[pool]);
        let mut allowed = constraints.required.rows.clone();
        if constraints.pins_group {
            allowed = state.within(state.topology.group_of_row[offering], &allowed);
        }
        let limit = vec![Quantity::whole(i64::MAX); headroom.capacity.len()];
        let used = &state.load(class, &[]);
        let bounds = OptionConstraints { table, allowed: &allowed, used, limit: &limit };
        let capacity = match bounds.fewest(offering) {
            Ok(options) => options.capacity(table),
            Err(key) => return Cause::MinValues(key.into()),
        };
        let mut limits =
            capacity_limits(table.pools[pool]).zip(capacity.iter().zip(&headroom.capacity));
        let exceeded = limits.find(|(_, (need, left))| need > left).map(|((name, _), _)| name);
        match (exceeded, table.template_of(offering).min_values.first()) {
            (Some(resource), _) => Cause::Limit(resource.into()),
            _ if headroom.nodes == 0 => Cause::Limit(keys::NODES.into()),
            _ if state.nodes_left == 0 => Cause::NodeCap,
            (_, Some((key, _))) => Cause::MinValues(key.clone()),
            // The spread constraint allowed this domain only after the last node was planned.
            _ => match constraints.required.rules.first() {
                Some(rule) => Cause::Spread(state.topology.key(rule).into()),
                None => Cause::Unavailable,
            },
        }
    }
}
