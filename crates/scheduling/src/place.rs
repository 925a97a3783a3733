//! Places pods one at a time, each on the first node that takes it.

use std::collections::{BTreeMap, HashMap};

use crate::{
    amounts::{self, Amounts},
    demand::{Class, PodConstraints, Relaxation},
    mask::Mask,
    sizing::size_bonus,
    state::{Growth, PlanState},
    topology::{DomainScope, TopologyCheck},
};

/// Identifies a search for a node: pod constraints, relaxation, domain group and growth.
type Search = (usize, *const Relaxation, usize, Growth);

pub(crate) struct Placer<'a> {
    pub(crate) state: PlanState<'a>,
    /// The domain groups of existing nodes, initialized ones first.
    pub(crate) existing_groups: Vec<usize>,
    /// The domain groups of offerings, in one tier for each pool weight, highest first.
    pub(crate) tiers: Vec<Vec<usize>>,
    /// The node that each pod's hint names.
    hints: Vec<Option<usize>>,
    /// How many leading nodes a search skips because they reject every pod with its constraints.
    skipped: HashMap<Search, usize>,
    /// Like `skipped`, for the class that is being placed.
    class_skipped: (*const Class, HashMap<Search, usize>),
    targets: HashMap<(usize, Mask), Option<usize>>,
}

impl<'a> Placer<'a> {
    pub(crate) fn new(state: PlanState<'a>) -> Self {
        let (problem, table) = (state.tables.problem, state.tables.rows);
        let node_of = |group: usize| table.node_at(state.topology.groups[group].row);
        let (mut existing_groups, launchable): (Vec<_>, Vec<_>) =
            (0..state.by_group.len()).partition(|&group| node_of(group).is_some());
        existing_groups.sort_by_key(|&group| node_of(group).map(|node| node.rank()));
        let weight = |group: usize| table.pools[state.pool_of(group)].pool.weight;
        let tiers =
            launchable.chunk_by(|&a, &b| weight(a) == weight(b)).map(<[_]>::to_vec).collect();
        let ids: HashMap<_, _> = problem.nodes.iter().map(|node| &node.id).zip(0..).collect();
        let hints = problem.pods.iter().map(|pod| ids.get(pod.hint.as_ref()?).copied()).collect();
        Self {
            state,
            existing_groups,
            tiers,
            hints,
            skipped: HashMap::new(),
            class_skipped: (std::ptr::null(), HashMap::new()),
            targets: HashMap::new(),
        }
    }

    /// Clears the skipped nodes, because a topology rule may now allow them.
    pub(crate) fn start_pass(&mut self) {
        self.skipped.clear();
        self.class_skipped.1.clear();
    }

    pub(crate) fn has_hint(&self, pod: usize) -> bool {
        self.hints[pod].is_some()
    }

    /// Places pods on their hinted nodes where they still fit, and leaves the others in `pods`.
    pub(crate) fn follow_hints(&mut self, class: &Class, pods: &mut Vec<usize>) {
        let relaxed = &self.state.constraints(class).required;
        // A spread constraint allows only the emptiest domains, so queue the pods by domain group.
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        let mut rest = Vec::new();
        for pod in pods.drain(..) {
            if let Some(node) = self.hints[pod] {
                queues.entry(self.state.nodes[node].group).or_default().push((pod, node));
            } else {
                rest.push(pod);
            }
        }
        loop {
            let checks = self.state.topology.checks(&relaxed.rules);
            let topology = &self.state.topology;
            let open = queues.iter_mut().filter(|(group, queue)| {
                !queue.is_empty() && topology.admits_group(&checks, **group)
            });
            let emptiest = open.min_by_key(|(group, _)| topology.spread_count(&checks, **group));
            let Some((pod, node)) = emptiest.and_then(|(_, queue)| queue.pop()) else { break };
            if !self.state.try_add(node, (pod, class), (relaxed, &checks), Growth::None) {
                rest.push(pod);
            }
        }
        rest.extend(queues.into_values().flatten().map(|(pod, _)| pod));
        *pods = rest;
    }

    /// Places and removes pods from the end of `pods`, until one fits nowhere.
    pub(crate) fn drain(&mut self, class: &Class, pods: &mut Vec<usize>) {
        while pods.last().is_some_and(|&pod| self.place(pod, class)) {
            pods.pop();
        }
    }

    fn place(&mut self, pod: usize, class: &Class) -> bool {
        let PodConstraints { required, on_new, stays_apart, .. } = self.state.constraints(class);
        let first = on_new.iter().filter(|it| *stays_apart && it.keeps_apart());
        let mut rest = on_new.iter().filter(|it| !(*stays_apart && it.keeps_apart()));
        self.place_on_existing(pod, class)
            || first.into_iter().any(|relaxed| self.place_on_new(pod, class, relaxed))
            || *stays_apart && self.join_existing((pod, class), required)
            || rest.any(|relaxed| self.place_on_new(pod, class, relaxed))
    }

    /// kube-scheduler binds a pod as soon as any node meets its requirements, so a pending pod's
    /// preferences are all dropped before a node is launched.
    pub(crate) fn place_on_existing(&mut self, pod: usize, class: &Class) -> bool {
        let on_existing = &self.state.constraints(class).on_existing;
        on_existing.iter().any(|relaxed| self.join_existing((pod, class), relaxed))
    }

    fn join_existing(&mut self, pod: (usize, &Class), relaxed: &Relaxation) -> bool {
        let checks = self.state.topology.checks(&relaxed.rules);
        (0..self.existing_groups.len())
            .any(|at| self.join(self.existing_groups[at], pod, (relaxed, &checks), Growth::None))
    }

    fn place_on_new(&mut self, pod: usize, class: &Class, relaxed: &Relaxation) -> bool {
        let all = relaxed.free.iter().chain([relaxed]);
        let all: Vec<_> = all.map(|it| (it, self.state.topology.checks(&it.rules))).collect();
        let (pod, tiers) = ((pod, class), 0..self.tiers.len());
        let each = || all.iter().map(|(relaxed, checks)| (*relaxed, &checks[..]));
        each().any(|rules| {
            tiers.clone().any(|tier| self.join_tier(tier, pod, rules, Growth::CostEffective))
        }) || tiers.into_iter().any(|tier| {
            each().any(|rules| self.launch(tier, pod, rules))
                || each().any(|rules| self.join_tier(tier, pod, rules, Growth::Maximum))
        })
    }

    pub(crate) fn join_tier(
        &mut self,
        tier: usize,
        pod: (usize, &Class),
        rules: (&Relaxation, &[TopologyCheck]),
        growth: Growth,
    ) -> bool {
        (0..self.tiers[tier].len()).any(|at| self.join(self.tiers[tier][at], pod, rules, growth))
    }

    fn join(
        &mut self,
        group: usize,
        (pod, class): (usize, &Class),
        (relaxed, checks): (&Relaxation, &[TopologyCheck]),
        growth: Growth,
    ) -> bool {
        let (state, members) = (&self.state, &self.state.by_group[group]);
        if members.nodes.is_empty() || !state.topology.admits_group(checks, group) {
            return false;
        }
        if growth != Growth::None && state.within(group, &relaxed.rows).offerings().is_empty() {
            return false;
        }
        let (last_class, class_skipped) = &mut self.class_skipped;
        // A node that such a rule refuses may be allowed for the very next pod.
        if !std::ptr::eq(std::mem::replace(last_class, class), class) || relaxed.keeps_apart() {
            class_skipped.clear();
        }
        let search = (class.constraints, std::ptr::from_ref(relaxed), group, growth);
        let next = class_skipped.entry(search).or_insert_with(|| {
            let (constraints, least) =
                (state.constraints(class), &state.demand.sizes[class.constraints].0);
            let next = self.skipped.entry(search).or_default();
            loop {
                *next = members.free(growth).find(*next, least).unwrap_or(members.nodes.len());
                match members.nodes.get(*next) {
                    Some(&node) if state.rejects(node, constraints, relaxed, checks) => *next += 1,
                    _ => break *next,
                }
            }
        });
        while let Some(slot) = self.state.by_group[group].free(growth).find(*next, &class.need) {
            *next = slot;
            let node = self.state.by_group[group].nodes[slot];
            if self.state.try_add(node, (pod, class), (relaxed, checks), growth) {
                return true;
            }
            *next += 1;
        }
        *next = self.state.by_group[group].nodes.len();
        false
    }

    /// Plans a new node for the pod in the tier's cheapest domain group.
    fn launch(
        &mut self,
        tier: usize,
        (pod, class): (usize, &Class),
        (relaxed, checks): (&Relaxation, &[TopologyCheck]),
    ) -> bool {
        let (state, topology) = (&self.state, &self.state.topology);
        let (pins, load) = (state.constraints(class).pins_group, state.load(class, &[]));
        let is_open = |&group: &usize| {
            topology.scope != DomainScope::Final
                && state.may_launch(state.pool_of(group))
                && topology.against_new(checks, group).is_none()
                && topology.closed_against(group).is_none()
        };
        let fits = self.tiers[tier].iter().copied().filter(is_open).filter_map(|group| {
            let fit = state.cheapest_fit(group, &relaxed.rows, pins, &load, None)?;
            let cost = state.tables.rows.offerings[fit.offering].cost();
            Some((cost, (topology.spread_count(checks, group), fit.offering), group, fit))
        });
        let cheapest = fits.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let Some((.., group, fit)) = cheapest else { return false };
        let (target, ceiling) =
            self.target(class, group, relaxed, &load).unwrap_or((fit.offering, load));
        let node = self.state.open(fit, relaxed.rows.clone(), pins, target, ceiling);
        self.state.try_add(node, (pod, class), (relaxed, checks), Growth::CostEffective)
    }

    /// The offering that fits the most average pods with the class's constraints for its price, and
    /// how full the node may get.
    fn target(
        &mut self,
        class: &Class,
        group: usize,
        relaxed: &Relaxation,
        load: &[i64],
    ) -> Option<(usize, Amounts)> {
        let (state, offerings) = (&self.state, &self.state.tables.rows.offerings);
        let (in_group, (least, mean)) =
            (state.within(group, &relaxed.rows), &state.demand.sizes[class.constraints]);
        let fits = |need: &[i64], offering: usize| amounts::fits(need, &offerings[offering].usable);
        let best_for = |need: &[i64]| {
            let fitting = in_group.offerings().iter().filter(|&&offering| fits(need, offering));
            let scored = fitting.map(|&offering| {
                let pods = amounts::copies(mean.iter().copied(), &offerings[offering].usable);
                (pods * size_bonus(pods) / offerings[offering].cost(), offering)
            });
            scored.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|best| best.1)
        };
        let key = (class.constraints, in_group.clone());
        let usual = *self.targets.entry(key).or_insert_with(|| best_for(least));
        let target = usual.filter(|&offering| fits(load, offering)).or_else(|| best_for(load))?;
        let mut ceiling = offerings[target].usable.clone();
        if state.constraints(class).is_host_target {
            // Keep half of the node free for the pods with affinity to this one, which come later.
            ceiling.iter_mut().for_each(|amount| *amount /= 2);
        }
        Some((target, ceiling))
    }
}
