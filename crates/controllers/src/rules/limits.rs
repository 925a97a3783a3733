//! Computes what is left of the pools' limits, counting claims that are not launched yet.

use cluster_state::View;
use lifecycle_api::{Catalogue, Claim, Key, Node, Pool, Stage, keys};
use lifecycle_core::{Quantity, Resources};

use super::{controls::PoolSettings, launch::suitable_offerings};
use crate::{hash::HashMap, runtime::Scope};

/// The capacity of the claim's machine, as far as it is known.
fn capacity_of(view: &View, claim: &Claim) -> Resources {
    let mut capacity = claim.status.capacity.clone();
    view.nodes_of(claim).for_each(|node| capacity.raise_to(&node.capacity));
    capacity
}

/// Whether the pool enforces its limits, and is above one without the nodes that are leaving.
pub(crate) fn must_shrink(view: &View, pool: &Pool) -> bool {
    PoolSettings::of(pool).enforces_limits && {
        let mut totals = view.totals(&pool.key());
        totals.capacity.set(keys::NODES, Quantity::whole(totals.nodes));
        pool.limits.entries().any(|(name, limit)| totals.capacity.amount(name) > *limit)
    }
}

/// Whether the claim's node has to go for its pool to meet its limits. `is_going` names the claims
/// that go anyway.
pub(crate) fn is_surplus(
    view: &View,
    pool: &Pool,
    claim: &Claim,
    is_going: impl Fn(&Claim) -> bool,
) -> bool {
    // A machine counts as it was bought. If a Node that is larger than listed counted as such, it
    // would be removed and bought again without end.
    let share = |claim: &Claim| {
        let mut capacity = claim.status.capacity.clone();
        capacity.set(keys::NODES, Quantity::whole(1));
        capacity
    };
    let (own, others) =
        (share(claim), view.claims_in(&pool.key()).filter(|it| it.meta.uid != claim.meta.uid));
    let mut used = own.clone();
    others.filter(|it| !it.is_leaving() && !is_going(it)).for_each(|it| used.add(&share(it)));
    PoolSettings::of(pool).enforces_limits
        && pool
            .limits
            .entries()
            .any(|(name, limit)| used.amount(name) > *limit && !own.amount(name).is_zero())
}

/// The most of each limited resource that the machine of an unlaunched claim may have: its requests,
/// and an equal share with the pool's other such claims of what is left.
pub(crate) fn allowance(view: &View, pool: &Pool, claim: &Claim) -> Resources {
    let (key, mut allowed) = (pool.key(), Resources::new());
    for (name, limit) in pool.limits.entries().filter(|(name, _)| *name != keys::NODES) {
        let own = claim.spec.requests.amount(name);
        let (mut left, mut sharing) = (*limit - own, 1);
        for other in view.claims_in(&key).filter(|it| it.meta.uid != claim.meta.uid) {
            let is_launched = other.has_reached(Stage::Launched);
            let taken = if is_launched { &other.status.capacity } else { &other.spec.requests };
            (left, sharing) = (left - taken.amount(name), sharing + i64::from(!is_launched));
        }
        allowed.set(name, own + Quantity::from_millis(left.millis().max(0) / sharing));
    }
    allowed
}

/// What each pool has taken of its limits, `nodes` included.
#[derive(Clone)]
pub(crate) struct Usage {
    by_pool: HashMap<Key, Resources>,
    /// Over all pools, and claims without one.
    pub(crate) nodes: usize,
    /// The most nodes that some pools may have for now, whatever their limits are.
    most_nodes: HashMap<Key, Quantity>,
}

impl Usage {
    pub(crate) fn count(
        view: &View,
        scope: &Scope,
        catalogue_of: impl Fn(&Key) -> Option<Catalogue>,
    ) -> Self {
        let mut usage =
            Self { by_pool: HashMap::default(), nodes: 0, most_nodes: HashMap::default() };
        for claim in view.claims() {
            usage.nodes +=
                usize::from(claim.meta.unreadable.is_some() || scope.owns_claim(view, claim));
            let Some(pool) = claim.pool_key() else { continue };
            let mut capacity = capacity_of(view, claim);
            let is_limited = view.pool(&pool).is_some_and(|pool| !pool.limits.is_empty());
            if let Some(catalogue) = (is_limited && !claim.has_reached(Stage::Launched))
                .then(|| catalogue_of(&pool))
                .flatten()
            {
                for choice in suitable_offerings(claim, &catalogue) {
                    capacity.raise_to(&choice.instance_type.capacity);
                }
            }
            usage.add(pool, &capacity);
        }
        for node in view.all::<Node>().filter(|node| view.claim_of(node).is_none()) {
            // The claim of an unregistered Node may not name it yet, but is already counted.
            let is_early = node.has_taint(keys::UNREGISTERED);
            if let Some(pool) = Key::of_pool(&node.meta.labels).filter(|_| !is_early) {
                usage.nodes += usize::from(scope.owns_node(node));
                usage.add(pool, &node.capacity);
            }
        }
        usage
    }

    /// Adds one machine.
    pub(crate) fn add(&mut self, pool: Key, capacity: &Resources) {
        let used = self.by_pool.entry(pool).or_default();
        let nodes = used.amount(keys::NODES) + Quantity::whole(1);
        used.add(capacity);
        used.set(keys::NODES, nodes);
    }

    pub(crate) fn allow_only_one_more(&mut self, pool: &Key) {
        let most = self.of(pool).amount(keys::NODES) + Quantity::whole(1);
        self.most_nodes.insert(pool.clone(), most);
    }

    pub(crate) fn of(&self, pool: &Key) -> Resources {
        self.by_pool.get(pool).cloned().unwrap_or_default()
    }

    /// What is left of each of the pool's limits.
    pub(crate) fn headroom(&self, pool: &Pool) -> Resources {
        let used = self.of(&pool.key());
        let left = |(name, limit): (_, &Quantity)| {
            (name, (*limit - used.amount(name)).max(Quantity::ZERO))
        };
        let mut limits = pool.limits.clone();
        if let Some(&most) = self.most_nodes.get(&pool.key()) {
            limits.set(keys::NODES, limits.value(keys::NODES).map_or(most, |it| most.min(*it)));
        }
        limits.entries().map(left).collect()
    }
}
