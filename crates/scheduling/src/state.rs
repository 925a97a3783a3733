//! The existing and planned nodes, with the pods that have been placed on them so far.

use lifecycle_api::{HostPort, keys};
use lifecycle_core::Quantity;

use crate::{
    amounts::{self, Amounts, UNLIMITED},
    demand::{Class, Demand, PodConstraints, Relaxation, ports_clash},
    free_index::FreeIndex,
    mask::Mask,
    options::{InstanceTypeOptions, OptionConstraints},
    row_table::capacity_limits,
    stock::Stock,
    tables::SolverTables,
    topology::{HostCheck, Topology, TopologyCheck},
    volumes::{self, Attachment},
};

/// How far a planned node may grow to take a pod.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Growth {
    /// The node keeps its price.
    None,
    /// Up to the instance type with the best price for its pods.
    CostEffective,
    /// As far as its pool and the limits allow.
    Maximum,
}

pub(crate) struct Node<'a> {
    pub(crate) group: usize,
    /// The node's index in [`DomainNodes::nodes`]; `None` if it takes no pods.
    slot: Option<usize>,
    /// An existing node's row, or the cheapest offering that fits a planned node's pods.
    pub(crate) row: usize,
    pub(crate) used: Amounts,
    /// The resources that pods can use under each [`Growth`].
    usable: [Amounts; 3],
    ports: Vec<&'a HostPort>,
    attached: Vec<Attachment>,
    pub(crate) pods: Vec<usize>,
    pub(crate) claim: Option<PlannedClaim>,
}

impl Node<'_> {
    pub(crate) fn takes_pods(&self) -> bool {
        self.slot.is_some()
    }

    /// The resources that pods can use at its present size.
    pub(crate) fn usable(&self) -> &[i64] {
        &self.usable[Growth::None as usize]
    }
}

/// The constraints on the claim of a planned node.
pub(crate) struct PlannedClaim {
    /// The rows that all its pods accept.
    pub(crate) allowed: Mask,
    /// Whether the claim's instance type options must stay within the node's domain group.
    pub(crate) is_pinned: bool,
    /// The most expensive offering that [`Growth::CostEffective`] may reach.
    target: usize,
    pub(crate) capacity: Vec<Quantity>,
    /// The instance types that satisfy `minValues`, if the pool sets it.
    pub(crate) options: Option<InstanceTypeOptions>,
}

/// The cheapest offering that fits some requests, and what it counts against the pool's limits.
pub(crate) struct Fit {
    pub(crate) offering: usize,
    usable: Amounts,
    capacity: Vec<Quantity>,
    options: Option<InstanceTypeOptions>,
}

/// The nodes of one domain group that take pods, indexed by their free resources.
pub(crate) struct DomainNodes {
    pub(crate) nodes: Vec<usize>,
    free: [FreeIndex; 3],
}

impl DomainNodes {
    pub(crate) fn free(&self, growth: Growth) -> &FreeIndex {
        &self.free[growth as usize]
    }
}

/// The terms on which a planned node took a pod, which any other node for it must meet too.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Terms {
    pub(crate) rows: Mask,
    pub(crate) host_checks: Vec<HostCheck>,
}

/// Pods that are to share a new node in place of the nodes that they were planned on.
pub(crate) struct Repacked {
    pub(crate) group: usize,
    pub(crate) allowed: Mask,
    pub(crate) is_pinned: bool,
    pub(crate) used: Amounts,
    pub(crate) pods: Vec<usize>,
}

/// What is left of a pool's limits.
#[derive(Clone)]
pub(crate) struct Headroom {
    pub(crate) capacity: Vec<Quantity>,
    pub(crate) nodes: usize,
}

pub(crate) struct PlanState<'a> {
    pub(crate) tables: &'a SolverTables<'a>,
    pub(crate) demand: &'a Demand<'a>,
    pub(crate) topology: Topology<'a>,
    /// The existing nodes in the problem's order, then the planned ones.
    pub(crate) nodes: Vec<Node<'a>>,
    /// Indexed by domain group.
    pub(crate) by_group: Vec<DomainNodes>,
    /// Indexed by pool.
    pub(crate) headroom: Vec<Headroom>,
    /// What is left of [`Problem::max_new_nodes`](crate::Problem::max_new_nodes).
    pub(crate) nodes_left: usize,
    pub(crate) stock: Stock,
    /// The pods placed so far.
    pub(crate) order: Vec<usize>,
    /// Indexed by pod; `None` unless the pod is on a planned node.
    pub(crate) terms: Vec<Option<Terms>>,
}

impl<'a> PlanState<'a> {
    pub(crate) fn new(
        tables: &'a SolverTables<'a>,
        demand: &'a Demand<'a>,
        topology: Topology<'a>,
    ) -> Self {
        let members = |_| DomainNodes {
            nodes: Vec::new(),
            free: [(); 3].map(|()| FreeIndex::new(tables.dimensions.len())),
        };
        let whole = |left: &Quantity| usize::try_from(left.millis() / 1000).unwrap_or(0);
        let headroom = tables.rows.pools.iter().map(|supply| Headroom {
            capacity: capacity_limits(supply).map(|(_, left)| left).collect(),
            nodes: supply.headroom.value(keys::NODES).map_or(usize::MAX, whole),
        });
        let mut state = Self {
            tables,
            demand,
            by_group: (0..topology.groups.len()).map(members).collect(),
            topology,
            nodes: Vec::new(),
            headroom: headroom.collect(),
            nodes_left: tables.problem.max_new_nodes.unwrap_or(usize::MAX),
            stock: Stock::new(tables.rows),
            order: Vec::new(),
            terms: vec![None; tables.problem.pods.len()],
        };
        (0..tables.problem.nodes.len()).for_each(|node| state.add_existing(node));
        // Sort the fullest nodes first, so that first fit keeps emptier nodes for large pods.
        let mut open: Vec<_> =
            (0..state.nodes.len()).filter(|&node| tables.problem.nodes[node].takes_pods).collect();
        open.sort_by_key(|&node| &state.nodes[node].usable[Growth::None as usize]);
        open.into_iter().for_each(|node| state.add_to_index(node));
        state
    }

    fn add_existing(&mut self, index: usize) {
        let &SolverTables { problem, dimensions, rows: table, storage, .. } = self.tables;
        let (existing, row) = (&problem.nodes[index], table.row_of_node(index));
        let mut usable = dimensions.usable(&existing.allocatable, Some(&existing.attach_limits));
        let mut unbound_daemons = vec![0; dimensions.len()];
        for daemon in table.daemons_on(row) {
            let need = dimensions.need(&problem.daemons[daemon].spec.requests);
            amounts::add(&mut unbound_daemons, &need);
        }
        let (mut ports, mut attached) = (Vec::new(), Vec::new());
        for pod in &self.tables.bound_pods[index] {
            let mut need = dimensions.need(&pod.spec.requests);
            volumes::inline_disks(pod, dimensions).for_each(|dimension| need[dimension] += 1);
            amounts::subtract(&mut usable, &need);
            if pod.is_daemon() {
                amounts::subtract(&mut unbound_daemons, &need);
            }
            ports.extend(&pod.spec.host_ports);
            attached.extend(storage.attachments(pod, dimensions));
        }
        attached.sort_unstable();
        attached.dedup();
        for Attachment { dimension, .. } in &attached {
            usable[*dimension] = (usable[*dimension] - 1).max(0);
        }
        amounts::subtract(&mut usable, &unbound_daemons);
        let usable = [usable.clone(), usable.clone(), usable];
        let node = self.push(row, usable, None);
        (self.nodes[node].ports, self.nodes[node].attached) = (ports, attached);
    }

    fn push(&mut self, row: usize, usable: [Amounts; 3], claim: Option<PlannedClaim>) -> usize {
        let (node, group) = (self.nodes.len(), self.topology.group_of_row[row]);
        self.topology.add_node(group);
        let used = vec![0; self.tables.dimensions.len()];
        let (slot, ports, attached, pods) = Default::default();
        self.nodes.push(Node { group, slot, row, used, usable, ports, attached, pods, claim });
        node
    }

    /// Lets `node` take pods.
    fn add_to_index(&mut self, node: usize) {
        let members = &mut self.by_group[self.nodes[node].group];
        self.nodes[node].slot = Some(members.nodes.len());
        members.nodes.push(node);
        self.reindex(node);
    }

    fn reindex(&mut self, node: usize) {
        let Node { group, slot: Some(slot), usable, used, .. } = &self.nodes[node] else { return };
        for (index, usable) in self.by_group[*group].free.iter_mut().zip(usable) {
            index.set(*slot, usable, used);
        }
    }

    pub(crate) fn constraints(&self, class: &Class) -> &'a PodConstraints<'a> {
        &self.demand.constraints[class.constraints]
    }

    pub(crate) fn pool_of(&self, group: usize) -> usize {
        self.tables.rows.template_of(self.topology.groups[group].row).pool
    }

    pub(crate) fn may_launch(&self, pool: usize) -> bool {
        self.nodes_left > 0 && self.headroom[pool].nodes > 0
    }

    /// The rows of `allowed` in `group`.
    pub(crate) fn within(&self, group: usize, allowed: &Mask) -> Mask {
        self.tables.masks.both(allowed, &self.topology.groups[group].rows)
    }

    /// What a pod of `class` adds to a node that has attached `attached`.
    pub(crate) fn load(&self, class: &Class, attached: &[Attachment]) -> Amounts {
        let mut load = class.need.clone();
        let volumes = self.constraints(class).shared_volumes.iter();
        volumes.filter(|volume| !attached.contains(volume)).for_each(|v| load[v.dimension] += 1);
        load
    }

    /// The cheapest offering in `group` that fits `used`, for a new node or to resize `node`.
    pub(crate) fn cheapest_fit(
        &self,
        group: usize,
        allowed: &Mask,
        is_pinned: bool,
        used: &[i64],
        node: Option<&Node>,
    ) -> Option<Fit> {
        let (table, in_group) = (self.tables.rows, self.within(group, allowed));
        let limit = self.limit(group, node);
        let allowed = if is_pinned { &in_group } else { allowed };
        let bounds = OptionConstraints { table, allowed, used, limit: &limit };
        // Start at the node's offering: pods are only added, so cheaper offerings still do not fit.
        let offerings = in_group.offerings_from(node.map_or(0, |node| node.row));
        let is_in_stock = |row| self.stock.has(row) || node.is_some_and(|node| node.row == row);
        let offering =
            offerings.iter().copied().find(|&row| bounds.allows(row) && is_in_stock(row))?;
        let mut usable = table.offerings[offering].usable.clone();
        if table.template_of(offering).min_values.is_empty() {
            let capacity = table.types[table.offerings[offering].ty].capacity.clone();
            return Some(Fit { offering, usable, capacity, options: None });
        }
        let options = bounds.fewest(offering).ok()?;
        for listed in options.offerings(table) {
            amounts::combine(&mut usable, &table.offerings[listed].usable, i64::min);
        }
        Some(Fit { offering, usable, capacity: options.capacity(table), options: Some(options) })
    }

    fn limit(&self, group: usize, node: Option<&Node>) -> Vec<Quantity> {
        let mut limit = self.headroom[self.pool_of(group)].capacity.clone();
        if let Some(claim) = node.and_then(|node| node.claim.as_ref()) {
            amounts::combine(&mut limit, &claim.capacity, |left, held| left + held);
        }
        limit
    }

    /// Plans an empty node. Cost-effective growth stops at the offering `target` or at `ceiling`.
    pub(crate) fn open(
        &mut self,
        fit: Fit,
        allowed: Mask,
        is_pinned: bool,
        target: usize,
        ceiling: Amounts,
    ) -> usize {
        let pool = self.tables.rows.template_of(fit.offering).pool;
        self.stock.take(fit.offering);
        self.nodes_left -= 1;
        self.headroom[pool].nodes -= 1;
        let capacity = vec![Quantity::ZERO; fit.capacity.len()];
        let claim = PlannedClaim { allowed, is_pinned, target, capacity, options: None };
        let maximum = vec![UNLIMITED; ceiling.len()];
        let node = self.push(fit.offering, [fit.usable.clone(), ceiling, maximum], Some(claim));
        self.accept(node, fit);
        self.add_to_index(node);
        node
    }

    /// Each pool's headroom if the planned nodes `old` were not launched.
    pub(crate) fn headroom_without(&self, old: &[usize]) -> Vec<Headroom> {
        let mut headroom = self.headroom.clone();
        for node in old.iter().map(|&node| &self.nodes[node]) {
            let Some(claim) = &node.claim else { continue };
            let left = &mut headroom[self.pool_of(node.group)];
            left.nodes = left.nodes.saturating_add(1);
            amounts::combine(&mut left.capacity, &claim.capacity, |left, held| left + held);
        }
        headroom
    }

    /// Plans `new` in place of the planned nodes `old`, if the limits allow it and it costs less
    /// than `max_cost`. Topology counts are not updated, so no pod may be placed afterwards.
    pub(crate) fn replace(&mut self, old: &[usize], new: Vec<Repacked>, max_cost: f64) -> bool {
        let headroom = self.headroom_without(old);
        let before =
            (std::mem::replace(&mut self.headroom, headroom), self.nodes_left, self.stock.clone());
        old.iter().for_each(|&node| self.stock.put_back(self.nodes[node].row));
        self.nodes_left = self.nodes_left.saturating_add(old.len());
        let (first, mut cost) = (self.nodes.len(), 0.0);
        let is_allowed =
            new.into_iter().all(|Repacked { group, allowed, is_pinned, used, pods }| {
                let fit = self.cheapest_fit(group, &allowed, is_pinned, &used, None);
                let Some(fit) = fit.filter(|_| self.may_launch(self.pool_of(group))) else {
                    return false;
                };
                cost += self.tables.rows.offerings[fit.offering].cost();
                let node = self.open(fit, allowed, is_pinned, 0, used.clone());
                (self.nodes[node].used, self.nodes[node].pods) = (used, pods);
                true
            });
        let is_replaced = is_allowed && cost < max_cost;
        let dropped = if is_replaced {
            old.to_vec()
        } else {
            (self.headroom, self.nodes_left, self.stock) = before;
            (first..self.nodes.len()).collect()
        };
        for node in dropped {
            (self.nodes[node].claim, self.nodes[node].pods) = (None, Vec::new());
        }
        is_replaced
    }

    fn accept(&mut self, node: usize, fit: Fit) {
        let pool = self.pool_of(self.nodes[node].group);
        let Node { row, usable: [current, effective, _], claim, .. } = &mut self.nodes[node];
        let Some(claim) = claim else { return };
        let left = &mut self.headroom[pool].capacity;
        amounts::combine(left, &claim.capacity, |left, old| left + old);
        amounts::combine(left, &fit.capacity, |left, capacity| left - capacity);
        amounts::combine(effective, &fit.usable, i64::max);
        self.stock.put_back(*row);
        self.stock.take(fit.offering);
        (*row, *current) = (fit.offering, fit.usable);
        (claim.capacity, claim.options) = (fit.capacity, fit.options);
    }

    /// Whether `node` rejects these constraints for any pod size and whatever is placed later.
    pub(crate) fn rejects(
        &self,
        node: usize,
        constraints: &PodConstraints,
        relaxed: &Relaxation,
        checks: &[TopologyCheck],
    ) -> bool {
        let Node { row, ports, claim, .. } = &self.nodes[node];
        let mut lasting = checks.iter().filter(|it| !it.rule.is_affinity() && !it.rule.is_apart());
        claim.is_none() && !relaxed.rows.contains(*row)
            || ports_clash(ports.iter().copied(), constraints.ports)
            || lasting.any(|check| self.topology.blocks_host(check, node))
    }

    /// Puts `pod` on `node` if it fits. The caller has applied `checks` to the node's domain group.
    pub(crate) fn try_add(
        &mut self,
        node: usize,
        (pod, class): (usize, &Class),
        (relaxed, checks): (&Relaxation, &[TopologyCheck]),
        growth: Growth,
    ) -> bool {
        let constraints = self.constraints(class);
        if self.nodes[node].slot.is_none()
            || self.rejects(node, constraints, relaxed, checks)
            || checks.iter().any(|check| self.topology.blocks_host(check, node))
        {
            return false;
        }
        let mut used = self.load(class, &self.nodes[node].attached);
        amounts::add(&mut used, &self.nodes[node].used);
        if !amounts::fits(&used, &self.nodes[node].usable[growth as usize])
            || !self.resize(node, &used, &relaxed.rows, constraints.pins_group, growth)
        {
            return false;
        }
        self.topology.close_spreads(&relaxed.rules);
        self.topology.count(node, &constraints.counted_in);
        self.order.push(pod);
        if self.nodes[node].claim.is_some() {
            let host_checks = self.topology.host_checks(checks);
            self.terms[pod] = Some(Terms { rows: relaxed.rows.clone(), host_checks });
        }
        let target = &mut self.nodes[node];
        target.used = used;
        target.pods.push(pod);
        target.ports.extend(constraints.ports);
        for volume in &constraints.shared_volumes {
            if !target.attached.contains(volume) {
                target.attached.push(*volume);
            }
        }
        self.reindex(node);
        true
    }

    /// Restricts a planned node to `rows` and moves it to an offering that fits `used`, if any.
    fn resize(
        &mut self,
        index: usize,
        used: &[i64],
        rows: &Mask,
        pins: bool,
        growth: Growth,
    ) -> bool {
        let node = &self.nodes[index];
        let Some(claim) = &node.claim else { return true };
        let allowed = self.tables.masks.both(&claim.allowed, rows);
        let is_pinned = claim.is_pinned || pins;
        let is_narrower = allowed != claim.allowed || is_pinned != claim.is_pinned;
        let still_suits = allowed.contains(node.row)
            && amounts::fits(used, &node.usable[Growth::None as usize])
            && !(is_narrower && claim.options.is_some());
        if !still_suits {
            let last_allowed = match growth {
                Growth::None => node.row,
                Growth::CostEffective => claim.target.max(node.row),
                Growth::Maximum => usize::MAX,
            };
            let fit = self.cheapest_fit(node.group, &allowed, is_pinned, used, Some(node));
            let Some(fit) = fit.filter(|fit| fit.offering <= last_allowed) else {
                if growth == Growth::Maximum {
                    self.record_maximum(index);
                }
                return false;
            };
            self.accept(index, fit);
        }
        if let Some(claim) = &mut self.nodes[index].claim {
            (claim.allowed, claim.is_pinned) = (allowed, is_pinned);
        }
        true
    }

    /// Records the largest size that the node can reach, so that searches for larger pods skip it.
    fn record_maximum(&mut self, index: usize) {
        let (node, table) = (&self.nodes[index], self.tables.rows);
        let Some(PlannedClaim { allowed, .. }) = &node.claim else { return };
        let limit = self.limit(node.group, Some(node));
        let bounds = OptionConstraints { table, allowed, used: &node.used, limit: &limit };
        let mut maximum = node.usable[Growth::None as usize].clone();
        for &offering in self.within(node.group, allowed).offerings_from(node.row) {
            if bounds.allows(offering) {
                amounts::combine(&mut maximum, &table.offerings[offering].usable, i64::max);
            }
        }
        let [_, effective, known] = &mut self.nodes[index].usable;
        amounts::combine(effective, &maximum, i64::min);
        *known = maximum;
        self.reindex(index);
    }
}
