//! Packs pods that depend on no others, a node at a time, for the lowest price.

use std::collections::{HashMap, HashSet};

use crate::{
    amounts::{self, Amounts},
    demand::{Class, Level},
    fleet::Growth,
    listing::Brief,
    place::Placer,
    sizing::{NEAR_TIE, Pick},
    stock::{Item, Load, Stock},
};

/// How many of the latest planned nodes are asked to take a batch's last pods.
const MOST_HOSTS: usize = 16;

/// Groups the pods whose first choice of nodes is the same.
fn batches<'a>(
    items: Vec<Item<'a>>,
    level_of: impl Fn(&Class) -> Option<&'a Level>,
) -> Vec<(Option<&'a Level>, Vec<Item<'a>>)> {
    let (mut batches, mut ids) = (Vec::new(), HashMap::new());
    for item in items {
        let at = *ids.entry(level_of(item.1)).or_insert_with_key(|level| {
            batches.push((*level, Vec::new()));
            batches.len() - 1
        });
        batches[at].1.push(item);
    }
    batches
}

impl<'a> Placer<'a> {
    /// Returns the pods that their first choice of new nodes cannot take.
    pub(crate) fn pack(&mut self, items: Vec<Item<'a>>) -> Vec<Item<'a>> {
        let families = &self.fleet.demand.families;
        let mut homeless = Vec::new();
        for (level, mut items) in batches(items, |class| families[class.family].on_existing.first())
        {
            if let Some(level) = level {
                items = self.top_up(&self.existing_cells.clone(), level, items);
            }
            homeless.extend(
                self.each(items, |placer, (pod, class)| placer.place_on_existing(pod, class)),
            );
        }
        let mut left = Vec::new();
        for (level, mut items) in batches(homeless, |class| families[class.family].on_new.first()) {
            if let Some(level) = level {
                items = self.top_up(&self.tiers.concat(), level, items);
                for tier in 0..self.tiers.len() {
                    items = self.buy(tier, level, items);
                    items = self.each(items, |placer, item| {
                        placer.join_tier(tier, item, (level, &[]), Growth::Utmost)
                    });
                }
            }
            left.extend(items);
        }
        left
    }

    /// Tries the pods from large to small, and returns those that `place` refuses.
    fn each(
        &mut self,
        mut items: Vec<Item<'a>>,
        place: impl Fn(&mut Self, Item<'a>) -> bool,
    ) -> Vec<Item<'a>> {
        items.sort_by_key(|&(pod, class)| (std::cmp::Reverse(&class.need), class.family, pod));
        let mut refused: Option<&Class> = None;
        items.retain(|&item| {
            let stays =
                refused.is_some_and(|class| std::ptr::eq(class, item.1)) || !place(self, item);
            refused = stays.then_some(item.1);
            stays
        });
        items
    }

    /// Fills the room that is already paid for.
    fn top_up(&mut self, cells: &[usize], level: &Level, items: Vec<Item<'a>>) -> Vec<Item<'a>> {
        let width = self.fleet.setting.dimensions.len();
        let mut least = vec![i64::MAX; width];
        items.iter().for_each(|(_, class)| amounts::combine(&mut least, &class.need, i64::min));
        let mut nodes = Vec::new();
        for &cell in cells {
            let (lane, mut next) = (&self.fleet.lanes[cell], 0);
            while let Some(slot) = lane.free(Growth::None).find(next, &least) {
                next = slot + 1;
                if level.rows.contains(self.fleet.nodes[lane.nodes[slot]].row) {
                    nodes.push((cell, slot));
                }
                if nodes.len() >= items.len().saturating_mul(4) {
                    break;
                }
            }
        }
        if nodes.is_empty() {
            return items;
        }
        let mut stock = Stock::new(items, width);
        // Among booting nodes the roomy go first, as they did when they were planned.
        let is_up = |cell: usize| {
            let row = self.fleet.topology.cells[cell].row;
            self.fleet.setting.sites.node_at(row).is_some_and(|node| node.is_initialized)
        };
        let booting = nodes.partition_point(|&(cell, _)| is_up(cell));
        nodes[booting..].reverse();
        for (cell, slot) in nodes {
            let lane = &self.fleet.lanes[cell];
            let (node, load) =
                (lane.nodes[slot], stock.take(lane.free(Growth::None).get(slot), None));
            self.unload(node, level, &load, &mut stock, Growth::None);
        }
        stock.items().collect()
    }

    fn unload(
        &mut self,
        node: usize,
        level: &Level,
        load: &Load<'a>,
        stock: &mut Stock<'a>,
        growth: Growth,
    ) -> usize {
        let added =
            load.items().take_while(|&item| self.fleet.try_add(node, item, (level, &[]), growth));
        let added = added.count();
        stock.put_back(load, added);
        added
    }

    /// The tier's cheapest offer of each size that `level` and `minValues` allow.
    fn menu(&self, tier: usize, level: &Level) -> Vec<usize> {
        let sites = self.fleet.setting.sites;
        let mut menu = Vec::new();
        for &cell in &self.tiers[tier] {
            menu.extend(self.fleet.within(cell, &level.rows).offers());
        }
        menu.sort_by(|&a: &usize, &b| {
            sites.offers[a].cost().total_cmp(&sites.offers[b].cost()).then(a.cmp(&b))
        });
        let mut seen = HashSet::new();
        menu.retain(|&offer| {
            seen.insert((sites.template_of(offer).pool, &sites.offers[offer].room))
        });
        menu
    }

    /// Plans new nodes in one tier, and returns the pods that it cannot take.
    fn buy(&mut self, tier: usize, level: &Level, items: Vec<Item<'a>>) -> Vec<Item<'a>> {
        if items.is_empty() {
            return items;
        }
        let (sites, width) = (self.fleet.setting.sites, self.fleet.setting.dimensions.len());
        let mut menu = self.menu(tier, level);
        let mut scale: Amounts = vec![0; width];
        menu.iter().for_each(|&o| amounts::combine(&mut scale, &sites.offers[o].room, i64::max));
        let is_on_menu =
            |menu: &[usize], need| menu.iter().any(|&o| amounts::fits(need, &sites.offers[o].room));
        let (items, mut left): (Vec<_>, Vec<_>) =
            items.into_iter().partition(|(_, class)| amounts::fits(&class.need, &scale));
        let mut stock = Stock::new(items, width);
        let mut last: Option<Pick> = None;

        while let Some((shelf, seed)) = stock.hardest(&scale) {
            menu.retain(|&offer| {
                let pool = sites.template_of(offer).pool;
                let spendable = &self.fleet.headroom[pool].capacity;
                let brief = Brief { sites, allowed: &level.rows, used: &[], spendable };
                self.fleet.may_launch(pool) && brief.can_buy(offer)
            });
            if !is_on_menu(&menu, &seed.need) {
                left.extend(stock.discard_top(shelf));
                continue;
            }
            let repeat = last.take().filter(|pick| {
                let room = &sites.offers[pick.offer].room;
                menu.contains(&pick.offer) && amounts::fits(&seed.need, room) && {
                    let load = stock.take(room, Some(shelf));
                    let holds = pick.holds(&load.used, &stock);
                    stock.put_back(&load, 0);
                    holds
                }
            });
            last = repeat.or_else(|| Pick::new(&sites.offers, &menu, &mut stock, (shelf, seed)));
            let Some(&Pick { offer, .. }) = last.as_ref() else { break };
            let load = stock.take(&sites.offers[offer].room, Some(shelf));
            if !self.house(tier, level, offer, &load, &mut stock) {
                // Only `minValues` can refuse what is on the menu, and it does so for being large.
                let room = &sites.offers[offer].room;
                let template = sites.offers[offer].template;
                menu.retain(|&o| {
                    sites.offers[o].template != template
                        || !amounts::fits(room, &sites.offers[o].room)
                });
            }
        }
        left.extend(stock.items());
        left
    }

    /// Puts `load` on a new node, or on a planned one that takes a last load as cheaply.
    fn house(
        &mut self,
        tier: usize,
        level: &Level,
        offer: usize,
        load: &Load<'a>,
        stock: &mut Stock<'a>,
    ) -> bool {
        let (fleet, offers) = (&self.fleet, &self.fleet.setting.sites.offers);
        let pins = load.items().any(|(_, class)| fleet.family(class).pins_cell);
        let cell = fleet.topology.cell_of_row[offer];
        let Some(quote) = fleet.quote(cell, &level.rows, pins, &load.used, None) else {
            stock.put_back(load, 0);
            return false;
        };
        let hosts = fleet.nodes.iter().enumerate().rev().take(if stock.len() == 0 {
            MOST_HOSTS
        } else {
            0
        });
        let surcharges = hosts.filter_map(|(index, node)| {
            let purchase =
                node.purchase.as_ref().filter(|_| self.tiers[tier].contains(&node.cell))?;
            let allowed = fleet.setting.masks.both(&purchase.allowed, &level.rows);
            let mut used = load.used.clone();
            amounts::add(&mut used, &node.used);
            let grown =
                fleet.quote(node.cell, &allowed, pins || purchase.is_pinned, &used, Some(node))?;
            Some((offers[grown.offer].cost() - offers[node.row].cost(), index))
        });
        let cheapest = surcharges.min_by(|a, b| a.0.total_cmp(&b.0));
        if let Some((_, host)) =
            cheapest.filter(|(more, _)| *more <= offers[quote.offer].cost() * NEAR_TIE)
        {
            return self.unload(host, level, load, stock, Growth::Utmost) > 0;
        }
        let (target, ceiling) = (quote.offer, offers[quote.offer].room.clone());
        let node = self.fleet.open(quote, level.rows.clone(), pins, target, ceiling);
        self.unload(node, level, load, stock, Growth::Thrifty) > 0
    }
}
