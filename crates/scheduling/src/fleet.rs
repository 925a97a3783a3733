//! The nodes, existing and planned, with what has been put on them so far.

use lifecycle_api::{HostPort, keys};
use lifecycle_core::Quantity;

use crate::{
    amounts::{self, Amounts, UNLIMITED},
    demand::{Class, Demand, Family, Level, clash},
    listing::{Brief, Listing},
    mask::Mask,
    room_index::RoomIndex,
    rules::Test,
    sites::capacity_limits,
    solve::Setting,
    topology::{Gate, Topology},
    volumes::Attachment,
};

/// How far a planned node may grow to take a pod.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Growth {
    /// Not at all.
    None,
    /// Up to the size that is good value for its pods.
    Thrifty,
    /// As far as its pool and the limits allow.
    Utmost,
}

pub(crate) struct Node<'a> {
    pub(crate) cell: usize,
    /// Its place in its cell's lane; `None` if it takes no pods.
    slot: Option<usize>,
    /// Its own row, or that of the cheapest offer that holds its pods.
    pub(crate) row: usize,
    pub(crate) used: Amounts,
    /// The most that it can hold under each [`Growth`].
    room: [Amounts; 3],
    ports: Vec<&'a HostPort>,
    attached: Vec<Attachment>,
    pub(crate) pods: Vec<usize>,
    pub(crate) purchase: Option<Purchase>,
}

/// What is still open about a planned node.
pub(crate) struct Purchase {
    /// The rows that all its pods accept.
    pub(crate) allowed: Mask,
    /// Whether its alternatives must stay within its cell.
    pub(crate) is_pinned: bool,
    /// The dearest offer that thrifty growth may reach.
    target: usize,
    pub(crate) charge: Vec<Quantity>,
    /// The types that are held in reserve for `minValues`.
    pub(crate) listing: Option<Listing>,
}

/// The cheapest way to buy a node for some load.
pub(crate) struct Quote {
    pub(crate) offer: usize,
    room: Amounts,
    charge: Vec<Quantity>,
    listing: Option<Listing>,
}

/// The nodes of one cell that take pods.
pub(crate) struct Lane {
    pub(crate) nodes: Vec<usize>,
    free: [RoomIndex; 3],
}

impl Lane {
    pub(crate) fn free(&self, growth: Growth) -> &RoomIndex {
        &self.free[growth as usize]
    }
}

/// What is left of a pool's limits.
pub(crate) struct Headroom {
    pub(crate) capacity: Vec<Quantity>,
    pub(crate) nodes: usize,
}

pub(crate) struct Fleet<'a> {
    pub(crate) setting: &'a Setting<'a>,
    pub(crate) demand: &'a Demand<'a>,
    pub(crate) topology: Topology<'a>,
    /// The existing nodes in the problem's order, then the planned ones.
    pub(crate) nodes: Vec<Node<'a>>,
    /// One for each cell.
    pub(crate) lanes: Vec<Lane>,
    /// One for each pool.
    pub(crate) headroom: Vec<Headroom>,
    /// What is left of the cap over all pools.
    pub(crate) nodes_left: usize,
    /// The pods placed so far.
    pub(crate) order: Vec<usize>,
}

impl<'a> Fleet<'a> {
    pub(crate) fn new(
        setting: &'a Setting<'a>,
        demand: &'a Demand<'a>,
        topology: Topology<'a>,
    ) -> Self {
        let lane = |_| Lane {
            nodes: Vec::new(),
            free: [(); 3].map(|()| RoomIndex::new(setting.dimensions.len())),
        };
        let whole = |left: &Quantity| usize::try_from(left.millis() / 1000).unwrap_or(0);
        let headroom = setting.sites.pools.iter().map(|supply| Headroom {
            capacity: capacity_limits(supply).map(|(_, left)| left).collect(),
            nodes: supply.headroom.value(keys::NODES).map_or(usize::MAX, whole),
        });
        let mut fleet = Self {
            setting,
            demand,
            lanes: (0..topology.cells.len()).map(lane).collect(),
            topology,
            nodes: Vec::new(),
            headroom: headroom.collect(),
            nodes_left: setting.problem.max_new_nodes.unwrap_or(usize::MAX),
            order: Vec::new(),
        };
        (0..setting.problem.nodes.len()).for_each(|node| fleet.add_existing(node));
        // With the tightest node first, first fit keeps the roomy ones for the pods that need them.
        let mut open: Vec<_> =
            (0..fleet.nodes.len()).filter(|&node| setting.problem.nodes[node].takes_pods).collect();
        open.sort_by_key(|&node| &fleet.nodes[node].room[Growth::None as usize]);
        open.into_iter().for_each(|node| fleet.enrol(node));
        fleet
    }

    fn add_existing(&mut self, index: usize) {
        let &Setting { problem, dimensions, sites, storage, residents, .. } = self.setting;
        let (existing, row) = (&problem.nodes[index], sites.row_of_node(index));
        let mut room = dimensions.room(&existing.allocatable, Some(&existing.attach_limits));
        let mut daemons_to_come = vec![0; dimensions.len()];
        for daemon in sites.daemons_on(row) {
            amounts::add(
                &mut daemons_to_come,
                &dimensions.need(&problem.daemons[daemon].spec.requests),
            );
        }
        let (mut ports, mut attached) = (Vec::new(), Vec::new());
        for pod in &residents[index] {
            let need = dimensions.need(&pod.spec.requests);
            amounts::subtract(&mut room, &need);
            if pod.is_daemon() {
                amounts::subtract(&mut daemons_to_come, &need);
            }
            ports.extend(&pod.spec.host_ports);
            attached.extend(storage.attachments(pod, dimensions));
        }
        attached.sort_unstable();
        attached.dedup();
        for Attachment { dimension, .. } in &attached {
            room[*dimension] = (room[*dimension] - 1).max(0);
        }
        amounts::subtract(&mut room, &daemons_to_come);
        let room = [room.clone(), room.clone(), room];
        let node = self.push(row, room, None);
        (self.nodes[node].ports, self.nodes[node].attached) = (ports, attached);
    }

    fn push(&mut self, row: usize, room: [Amounts; 3], purchase: Option<Purchase>) -> usize {
        let (node, cell) = (self.nodes.len(), self.topology.cell_of_row[row]);
        self.topology.add_node(cell);
        let used = vec![0; self.setting.dimensions.len()];
        let (ports, attached, pods) = Default::default();
        self.nodes.push(Node {
            cell,
            slot: None,
            row,
            used,
            room,
            ports,
            attached,
            pods,
            purchase,
        });
        node
    }

    /// Lets `node` take pods.
    fn enrol(&mut self, node: usize) {
        let lane = &mut self.lanes[self.nodes[node].cell];
        self.nodes[node].slot = Some(lane.nodes.len());
        lane.nodes.push(node);
        self.reindex(node);
    }

    fn reindex(&mut self, node: usize) {
        let Node { cell, slot: Some(slot), room, used, .. } = &self.nodes[node] else { return };
        for (index, room) in self.lanes[*cell].free.iter_mut().zip(room) {
            index.set(*slot, room, used);
        }
    }

    pub(crate) fn family(&self, class: &Class) -> &'a Family<'a> {
        &self.demand.families[class.family]
    }

    pub(crate) fn pool_of(&self, cell: usize) -> usize {
        self.setting.sites.template_of(self.topology.cells[cell].row).pool
    }

    pub(crate) fn may_launch(&self, pool: usize) -> bool {
        self.nodes_left > 0 && self.headroom[pool].nodes > 0
    }

    /// The rows of `allowed` in `cell`.
    pub(crate) fn within(&self, cell: usize, allowed: &Mask) -> Mask {
        self.setting.masks.both(allowed, &self.topology.cells[cell].rows)
    }

    /// What a pod of `class` adds to a node that has attached `attached`.
    pub(crate) fn load(&self, class: &Class, attached: &[Attachment]) -> Amounts {
        let mut load = class.need.clone();
        let volumes = self.family(class).shared_volumes.iter();
        volumes.filter(|volume| !attached.contains(volume)).for_each(|v| load[v.dimension] += 1);
        load
    }

    /// The cheapest offer in `cell` that holds `used`, for a new node or to replace that of `node`.
    pub(crate) fn quote(
        &self,
        cell: usize,
        allowed: &Mask,
        is_pinned: bool,
        used: &[i64],
        node: Option<&Node>,
    ) -> Option<Quote> {
        let (sites, home) = (self.setting.sites, self.within(cell, allowed));
        let spendable = self.spendable(cell, node);
        let allowed = if is_pinned { &home } else { allowed };
        let brief = Brief { sites, allowed, used, spendable: &spendable };
        // Loads only grow and choices only narrow, so what was too small or barred still is.
        let offers = home.offers_from(node.map_or(0, |node| node.row));
        let offer = offers.iter().copied().find(|&offer| brief.can_buy(offer))?;
        let mut room = sites.offers[offer].room.clone();
        if sites.template_of(offer).min_values.is_empty() {
            let charge = sites.kinds[sites.offers[offer].kind].charge.clone();
            return Some(Quote { offer, room, charge, listing: None });
        }
        let listing = brief.shortest(offer).ok()?;
        for listed in listing.offers(sites) {
            amounts::combine(&mut room, &sites.offers[listed].room, i64::min);
        }
        Some(Quote { offer, room, charge: listing.charge(sites), listing: Some(listing) })
    }

    fn spendable(&self, cell: usize, node: Option<&Node>) -> Vec<Quantity> {
        let mut spendable = self.headroom[self.pool_of(cell)].capacity.clone();
        if let Some(purchase) = node.and_then(|node| node.purchase.as_ref()) {
            amounts::combine(&mut spendable, &purchase.charge, |left, held| left + held);
        }
        spendable
    }

    /// Plans an empty node that may grow thriftily up to the offer `target`, or to `ceiling`.
    pub(crate) fn open(
        &mut self,
        quote: Quote,
        allowed: Mask,
        is_pinned: bool,
        target: usize,
        ceiling: Amounts,
    ) -> usize {
        let pool = self.setting.sites.template_of(quote.offer).pool;
        self.nodes_left -= 1;
        self.headroom[pool].nodes -= 1;
        let charge = vec![Quantity::ZERO; quote.charge.len()];
        let purchase = Purchase { allowed, is_pinned, target, charge, listing: None };
        let utmost = vec![UNLIMITED; ceiling.len()];
        let node = self.push(quote.offer, [quote.room.clone(), ceiling, utmost], Some(purchase));
        self.accept(node, quote);
        self.enrol(node);
        node
    }

    fn accept(&mut self, node: usize, quote: Quote) {
        let pool = self.pool_of(self.nodes[node].cell);
        let Node { row, room: [paid, thrifty, _], purchase: Some(purchase), .. } =
            &mut self.nodes[node]
        else {
            return;
        };
        let left = &mut self.headroom[pool].capacity;
        amounts::combine(left, &purchase.charge, |left, refund| left + refund);
        amounts::combine(left, &quote.charge, |left, charge| left - charge);
        amounts::combine(thrifty, &quote.room, i64::max);
        (*row, *paid) = (quote.offer, quote.room);
        (purchase.charge, purchase.listing) = (quote.charge, quote.listing);
    }

    /// Whether the family stays barred from `node` whatever is placed later, and whatever its size.
    pub(crate) fn bars(&self, node: usize, family: &Family, level: &Level, gates: &[Gate]) -> bool {
        let Node { row, ports, purchase, .. } = &self.nodes[node];
        let mut lasting = gates.iter().filter(|gate| !matches!(gate.rule.test, Test::Near { .. }));
        purchase.is_none() && !level.rows.contains(*row)
            || clash(ports.iter().copied(), family.ports)
            || lasting.any(|gate| self.topology.shuts_host(gate, node))
    }

    /// Puts `pod` on `node` if it fits. The caller has checked `gates` against the node's cell.
    pub(crate) fn try_add(
        &mut self,
        node: usize,
        (pod, class): (usize, &Class),
        (level, gates): (&Level, &[Gate]),
        growth: Growth,
    ) -> bool {
        let family = self.family(class);
        if self.nodes[node].slot.is_none()
            || self.bars(node, family, level, gates)
            || gates.iter().any(|gate| self.topology.shuts_host(gate, node))
        {
            return false;
        }
        let mut used = self.load(class, &self.nodes[node].attached);
        amounts::add(&mut used, &self.nodes[node].used);
        if !amounts::fits(&used, &self.nodes[node].room[growth as usize])
            || !self.make_room(node, &used, &level.rows, family.pins_cell, growth)
        {
            return false;
        }
        self.topology.rely_on(&level.rules);
        self.topology.count(node, &family.counted_in);
        self.order.push(pod);
        let taker = &mut self.nodes[node];
        taker.used = used;
        taker.pods.push(pod);
        taker.ports.extend(family.ports);
        for volume in &family.shared_volumes {
            if !taker.attached.contains(volume) {
                taker.attached.push(*volume);
            }
        }
        self.reindex(node);
        true
    }

    /// Narrows a planned node to `rows` and moves it to an offer that holds `used`, if it can.
    fn make_room(
        &mut self,
        index: usize,
        used: &[i64],
        rows: &Mask,
        pins: bool,
        growth: Growth,
    ) -> bool {
        let node = &self.nodes[index];
        let Some(purchase) = &node.purchase else { return true };
        let allowed = self.setting.masks.both(&purchase.allowed, rows);
        let is_pinned = purchase.is_pinned || pins;
        let is_narrower = allowed != purchase.allowed || is_pinned != purchase.is_pinned;
        let still_suits = allowed.contains(node.row)
            && amounts::fits(used, &node.room[Growth::None as usize])
            && !(is_narrower && purchase.listing.is_some());
        if !still_suits {
            let dearest = match growth {
                Growth::None => node.row,
                Growth::Thrifty => purchase.target.max(node.row),
                Growth::Utmost => usize::MAX,
            };
            let quote = self.quote(node.cell, &allowed, is_pinned, used, Some(node));
            let Some(quote) = quote.filter(|quote| quote.offer <= dearest) else {
                if growth == Growth::Utmost {
                    self.learn_utmost(index);
                }
                return false;
            };
            self.accept(index, quote);
        }
        if let Some(purchase) = &mut self.nodes[index].purchase {
            (purchase.allowed, purchase.is_pinned) = (allowed, is_pinned);
        }
        true
    }

    /// Notes how large the node could still get, so that hopeless pods pass it by.
    fn learn_utmost(&mut self, index: usize) {
        let (node, sites) = (&self.nodes[index], self.setting.sites);
        let Some(Purchase { allowed, .. }) = &node.purchase else { return };
        let spendable = self.spendable(node.cell, Some(node));
        let brief = Brief { sites, allowed, used: &node.used, spendable: &spendable };
        let mut utmost = node.room[Growth::None as usize].clone();
        for &offer in self.within(node.cell, allowed).offers_from(node.row) {
            if brief.can_buy(offer) {
                amounts::combine(&mut utmost, &sites.offers[offer].room, i64::max);
            }
        }
        let [_, thrifty, known] = &mut self.nodes[index].room;
        amounts::combine(thrifty, &utmost, i64::min);
        *known = utmost;
        self.reindex(index);
    }
}
