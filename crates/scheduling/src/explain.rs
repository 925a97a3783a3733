//! Says why each pool has no node for a pod.

use std::{collections::HashMap, ops::Range};

use fixedbitset::FixedBitSet;
use lifecycle_api::{Pod, keys};
use lifecycle_core::{Effect, Quantity};

use crate::{
    Cause, Reason, amounts,
    demand::Class,
    fleet::Fleet,
    listing::Brief,
    matcher::{required_terms, selector_requirements},
    rules::Test,
    sites::capacity_limits,
};

pub(crate) struct Explainer<'f> {
    fleet: &'f Fleet<'f>,
    /// Each pool's rows.
    pools: Vec<Range<usize>>,
}

impl<'f> Explainer<'f> {
    pub(crate) fn new(fleet: &'f Fleet<'f>) -> Self {
        let sites = fleet.setting.sites;
        let start =
            |pool| sites.offers.partition_point(|o| sites.templates[o.template].pool < pool);
        Self {
            fleet,
            pools: (0..sites.pools.len()).map(|pool| start(pool)..start(pool + 1)).collect(),
        }
    }

    /// The reason for each of `pods`, which are of `class`.
    pub(crate) fn reasons(&self, class: &Class, pods: &[usize]) -> Vec<Reason> {
        let setting = self.fleet.setting;
        let rows = self.fleet.family(class).required.rows.rows();
        let shared: Vec<_> = (self.pools.iter().enumerate())
            .map(|(pool, range)| {
                rows.contains_any_in_range(range.clone()).then(|| self.obstacle(pool, class))
            })
            .collect();
        // Pods that are written differently share a class if they rule out the same nodes.
        let mut known = HashMap::new();
        let reason = |&index: &usize| {
            let pod = &*setting.problem.pods[index].pod;
            let cause = |(pool, shared): (usize, &Option<Cause>)| {
                let cause = shared.clone().unwrap_or_else(|| self.mismatch(pool, pod));
                (setting.sites.pools[pool].pool.key(), cause)
            };
            let causes = || shared.iter().enumerate().map(cause).collect();
            let key = (&pod.spec, setting.storage.reach(pod).ok());
            known.entry(key).or_insert_with(|| Reason::NoFit(causes())).clone()
        };
        pods.iter().map(reason).collect()
    }

    /// Why none of the pool's rows suits the pod: the first demand that leaves none.
    fn mismatch(&self, pool: usize, pod: &Pod) -> Cause {
        let (setting, range) = (self.fleet.setting, &self.pools[pool]);
        let (matcher, tolerations) = (setting.matcher, &pod.spec.tolerations);
        let is_spent = |rows: &FixedBitSet| !rows.contains_any_in_range(range.clone());
        if range.is_empty() {
            return Cause::NoInstanceTypes;
        }
        let mut rows = matcher.selected_by(&pod.spec);
        if is_spent(&rows) {
            let term = required_terms(&pod.spec).and_then(|required| required.terms.first());
            let stated = term.into_iter().flat_map(|term| term.match_expressions.iter().cloned());
            let mut rows = matcher.all();
            let culprit = selector_requirements(&pod.spec).chain(stated).find(|spec| {
                matcher.narrow(&mut rows, spec);
                is_spent(&rows)
            });
            let field = term.and_then(|term| term.match_fields.first().cloned());
            return Cause::Label(culprit.or(field).map_or("an empty term".into(), |spec| spec.key));
        }
        let selected = range.clone().find(|&row| rows[row]);
        rows &= matcher.tolerated(tolerations);
        let mut taints = selected.into_iter().flat_map(|row| setting.sites.taints(row));
        let taint = taints
            .find(|t| t.effect != Effect::PreferNoSchedule && !t.is_tolerated_by(tolerations));
        if let Some(taint) = taint.filter(|_| is_spent(&rows)) {
            return Cause::Taint(taint.clone());
        }
        for reach in setting.storage.reach(pod).unwrap_or_default() {
            rows &= matcher.any_term(reach);
        }
        if is_spent(&rows) { Cause::VolumeTopology } else { Cause::HostPort }
    }

    /// Why none of the pool's rows that suit the class can be bought for it.
    fn obstacle(&self, pool: usize, class: &Class) -> Cause {
        let (fleet, sites, topology) = (self.fleet, self.fleet.setting.sites, &self.fleet.topology);
        let (family, load) = (fleet.family(class), fleet.load(class, &[]));
        let suiting = || self.pools[pool].clone().filter(|&row| family.required.rows.contains(row));
        let mut large =
            suiting().filter(|&row| amounts::fits(&load, &sites.offers[row].room)).peekable();
        if large.peek().is_none() {
            let lacks = |row: usize, at: usize| sites.offers[row].room[at] < load[at];
            let mut short: Vec<_> =
                (0..load.len()).filter(|&at| suiting().all(|row| lacks(row, at))).collect();
            if short.is_empty() {
                short.extend((0..load.len()).filter(|&at| suiting().any(|row| lacks(row, at))));
            }
            return Cause::TooLarge(
                short.into_iter().map(|at| fleet.setting.dimensions.name(at)).collect(),
            );
        }

        let gates = topology.gates(&family.required.rules);
        let mut cause = Cause::Unavailable;
        let mut seen = FixedBitSet::with_capacity(topology.cells.len());
        for row in large.filter(|&row| sites.offers[row].is_for_sale()) {
            let cell = topology.cell_of_row[row];
            if seen.put(cell) {
                continue;
            }
            cause = match (topology.against_new(&gates, cell), topology.closed_against(cell)) {
                (Some(rule), _) => match rule.test {
                    Test::Spread { .. } => Cause::Spread(topology.key(rule).into()),
                    Test::Near { .. } => Cause::Affinity(topology.key(rule).into()),
                    Test::Away => Cause::AntiAffinity(topology.key(rule).into()),
                },
                (None, Some(key)) => Cause::Spread(key.into()),
                (None, None) => return self.restriction(pool, class, row),
            };
        }
        cause
    }

    /// Why `offer` is not bought although it would do.
    fn restriction(&self, pool: usize, class: &Class, offer: usize) -> Cause {
        let (fleet, sites) = (self.fleet, self.fleet.setting.sites);
        let (family, headroom) = (fleet.family(class), &fleet.headroom[pool]);
        let mut allowed = family.required.rows.clone();
        if family.pins_cell {
            allowed = fleet.within(fleet.topology.cell_of_row[offer], &allowed);
        }
        let spendable = vec![Quantity::whole(i64::MAX); headroom.capacity.len()];
        let brief = Brief {
            sites,
            allowed: &allowed,
            used: &fleet.load(class, &[]),
            spendable: &spendable,
        };
        let charge = match brief.shortest(offer) {
            Ok(listing) => listing.charge(sites),
            Err(key) => return Cause::MinValues(key.into()),
        };
        let mut limits =
            capacity_limits(sites.pools[pool]).zip(charge.iter().zip(&headroom.capacity));
        let exceeded = limits.find(|(_, (charge, left))| charge > left).map(|((name, _), _)| name);
        match (exceeded, sites.template_of(offer).min_values.first()) {
            (Some(resource), _) => Cause::Limit(resource.into()),
            _ if headroom.nodes == 0 => Cause::Limit(keys::NODES.into()),
            _ if fleet.nodes_left == 0 => Cause::NodeCap,
            (_, Some((key, _))) => Cause::MinValues(key.clone()),
            // Its domain opened only once the last node had been planned.
            _ => {
                family.required.rules.first().map_or(Cause::Unavailable, |rule| {
                    Cause::Spread(fleet.topology.key(rule).into())
                })
            }
        }
    }
}
