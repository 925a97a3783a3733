//! Places pods one at a time, each on the first node that takes it.

use std::collections::{BTreeMap, HashMap};

use crate::{
    amounts::{self, Amounts},
    demand::{Class, Level},
    fleet::{Fleet, Growth},
    mask::Mask,
    sizing::size_bonus,
    topology::{Gate, Horizon},
};

/// A search through one lane: a family, one of its levels, a cell and a growth.
type Search = (usize, *const Level, usize, Growth);

pub(crate) struct Placer<'a> {
    pub(crate) fleet: Fleet<'a>,
    /// The cells of existing nodes, initialized ones first.
    pub(crate) existing_cells: Vec<usize>,
    /// The cells of offers, grouped by their pools' weight, heaviest first.
    pub(crate) tiers: Vec<Vec<usize>>,
    /// The node that each pod's hint names.
    hints: Vec<Option<usize>>,
    /// How many nodes at the head of a lane take no pod of a family.
    useless_to_family: HashMap<Search, usize>,
    /// The same for the class that is being placed.
    useless_to_class: (*const Class, HashMap<Search, usize>),
    targets: HashMap<(usize, Mask), Option<usize>>,
}

impl<'a> Placer<'a> {
    pub(crate) fn new(fleet: Fleet<'a>) -> Self {
        let (problem, sites) = (fleet.setting.problem, fleet.setting.sites);
        let node_of = |cell: usize| sites.node_at(fleet.topology.cells[cell].row);
        let (mut existing_cells, on_offer): (Vec<_>, Vec<_>) =
            (0..fleet.lanes.len()).partition(|&cell| node_of(cell).is_some());
        existing_cells.sort_by_key(|&cell| node_of(cell).map(|node| !node.is_initialized));
        let weight = |cell: usize| sites.pools[fleet.pool_of(cell)].pool.weight;
        let tiers = on_offer.chunk_by(|&a, &b| weight(a) == weight(b)).map(<[_]>::to_vec).collect();
        let ids: HashMap<_, _> = problem.nodes.iter().map(|node| &node.id).zip(0..).collect();
        let hints = problem.pods.iter().map(|pod| ids.get(pod.hint.as_ref()?).copied()).collect();
        Self {
            fleet,
            existing_cells,
            tiers,
            hints,
            useless_to_family: HashMap::new(),
            useless_to_class: (std::ptr::null(), HashMap::new()),
            targets: HashMap::new(),
        }
    }

    /// Forgets which nodes were useless, for when a rule may have eased.
    pub(crate) fn start_pass(&mut self) {
        self.useless_to_family.clear();
        self.useless_to_class.1.clear();
    }

    /// Puts those of `pods` back on their hinted nodes that still fit there.
    pub(crate) fn follow_hints(&mut self, class: &Class, pods: &mut Vec<usize>) {
        let level = &self.fleet.family(class).required;
        // A spread admits its domains in turn, so each cell's pods wait in a queue of their own.
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        let mut rest = Vec::new();
        for pod in pods.drain(..) {
            match self.hints[pod] {
                Some(node) => {
                    queues.entry(self.fleet.nodes[node].cell).or_default().push((pod, node))
                }
                None => rest.push(pod),
            }
        }
        loop {
            let gates = self.fleet.topology.gates(&level.rules);
            let topology = &self.fleet.topology;
            let open = queues
                .iter_mut()
                .filter(|(cell, queue)| !queue.is_empty() && topology.admits_cell(&gates, **cell));
            let emptiest = open.min_by_key(|(cell, _)| topology.crowding(&gates, **cell));
            let Some((pod, node)) = emptiest.and_then(|(_, queue)| queue.pop()) else { break };
            if !self.fleet.try_add(node, (pod, class), (level, &gates), Growth::None) {
                rest.push(pod);
            }
        }
        rest.extend(queues.into_values().flatten().map(|(pod, _)| pod));
        *pods = rest;
    }

    /// Takes pods off the end of `pods` for as long as `place` finds them a node.
    pub(crate) fn drain(
        &mut self,
        pods: &mut Vec<usize>,
        place: impl Fn(&mut Self, usize) -> bool,
    ) {
        while pods.last().is_some_and(|&pod| place(self, pod)) {
            pods.pop();
        }
    }

    pub(crate) fn place(&mut self, pod: usize, class: &Class) -> bool {
        self.place_on_existing(pod, class)
            || self
                .fleet
                .family(class)
                .on_new
                .iter()
                .any(|level| self.place_on_new(pod, class, level))
    }

    /// kube-scheduler binds a pod as soon as any node meets its requirements, so every preference
    /// is given up before a node is launched.
    pub(crate) fn place_on_existing(&mut self, pod: usize, class: &Class) -> bool {
        self.fleet.family(class).on_existing.iter().any(|level| {
            let gates = self.fleet.topology.gates(&level.rules);
            (0..self.existing_cells.len()).any(|at| {
                self.join(self.existing_cells[at], (pod, class), (level, &gates), Growth::None)
            })
        })
    }

    fn place_on_new(&mut self, pod: usize, class: &Class, level: &Level) -> bool {
        let gates = self.fleet.topology.gates(&level.rules);
        let (pod, wish, tiers) = ((pod, class), (level, &gates[..]), 0..self.tiers.len());
        tiers.clone().any(|tier| self.join_tier(tier, pod, wish, Growth::Thrifty))
            || tiers.into_iter().any(|tier| {
                self.launch(tier, pod, wish) || self.join_tier(tier, pod, wish, Growth::Utmost)
            })
    }

    pub(crate) fn join_tier(
        &mut self,
        tier: usize,
        pod: (usize, &Class),
        wish: (&Level, &[Gate]),
        growth: Growth,
    ) -> bool {
        (0..self.tiers[tier].len()).any(|at| self.join(self.tiers[tier][at], pod, wish, growth))
    }

    fn join(
        &mut self,
        cell: usize,
        (pod, class): (usize, &Class),
        (level, gates): (&Level, &[Gate]),
        growth: Growth,
    ) -> bool {
        let (fleet, lane) = (&self.fleet, &self.fleet.lanes[cell]);
        if lane.nodes.is_empty() || !fleet.topology.admits_cell(gates, cell) {
            return false;
        }
        if growth != Growth::None && fleet.within(cell, &level.rows).offers().is_empty() {
            return false;
        }
        let (last_class, useless_to_class) = &mut self.useless_to_class;
        if !std::ptr::eq(std::mem::replace(last_class, class), class) {
            useless_to_class.clear();
        }
        let search = (class.family, std::ptr::from_ref(level), cell, growth);
        let next = useless_to_class.entry(search).or_insert_with(|| {
            let (family, least) = (fleet.family(class), &fleet.demand.sizes[class.family].0);
            let next = self.useless_to_family.entry(search).or_default();
            loop {
                *next = lane.free(growth).find(*next, least).unwrap_or(lane.nodes.len());
                match lane.nodes.get(*next) {
                    Some(&node) if fleet.bars(node, family, level, gates) => *next += 1,
                    _ => break *next,
                }
            }
        });
        while let Some(slot) = self.fleet.lanes[cell].free(growth).find(*next, &class.need) {
            *next = slot;
            let node = self.fleet.lanes[cell].nodes[slot];
            if self.fleet.try_add(node, (pod, class), (level, gates), growth) {
                return true;
            }
            *next += 1;
        }
        *next = self.fleet.lanes[cell].nodes.len();
        false
    }

    /// Plans a node for the pod in the tier's cheapest cell.
    fn launch(
        &mut self,
        tier: usize,
        (pod, class): (usize, &Class),
        (level, gates): (&Level, &[Gate]),
    ) -> bool {
        let (fleet, topology) = (&self.fleet, &self.fleet.topology);
        let (family, load) = (fleet.family(class), fleet.load(class, &[]));
        let is_open = |&cell: &usize| {
            topology.horizon != Horizon::Final
                && fleet.may_launch(fleet.pool_of(cell))
                && topology.against_new(gates, cell).is_none()
                && topology.closed_against(cell).is_none()
        };
        let quotes = self.tiers[tier].iter().copied().filter(is_open).filter_map(|cell| {
            let quote = fleet.quote(cell, &level.rows, family.pins_cell, &load, None)?;
            let cost = fleet.setting.sites.offers[quote.offer].cost();
            Some((cost, (topology.crowding(gates, cell), quote.offer), cell, quote))
        });
        let cheapest = quotes.min_by(|a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let Some((.., cell, quote)) = cheapest else { return false };
        let (target, ceiling) =
            self.target(class, cell, level, &load).unwrap_or((quote.offer, load));
        let node = self.fleet.open(quote, level.rows.clone(), family.pins_cell, target, ceiling);
        self.fleet.try_add(node, (pod, class), (level, gates), Growth::Thrifty)
    }

    /// The offer that holds the most of the family's average pod for its price, and how full the
    /// node may get.
    fn target(
        &mut self,
        class: &Class,
        cell: usize,
        level: &Level,
        load: &[i64],
    ) -> Option<(usize, Amounts)> {
        let (fleet, offers) = (&self.fleet, &self.fleet.setting.sites.offers);
        let (home, (least, mean)) =
            (fleet.within(cell, &level.rows), &fleet.demand.sizes[class.family]);
        let best_for = |need: &[i64]| {
            let fitting =
                home.offers().iter().filter(|&&offer| amounts::fits(need, &offers[offer].room));
            let scored = fitting.map(|&offer| {
                let pods = amounts::copies(mean.iter().copied(), &offers[offer].room);
                (pods * size_bonus(pods) / offers[offer].cost(), offer)
            });
            scored.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|best| best.1)
        };
        let usual =
            *self.targets.entry((class.family, home.clone())).or_insert_with(|| best_for(least));
        let target = usual
            .filter(|&offer| amounts::fits(load, &offers[offer].room))
            .or_else(|| best_for(load))?;
        let mut ceiling = offers[target].room.clone();
        if fleet.family(class).expects_guests {
            // Pods that must share its node come later, and cannot if it is full.
            ceiling.iter_mut().for_each(|amount| *amount /= 2);
        }
        Some((target, ceiling))
    }
}
