//! Finds the nodes that should lose their room: to pending pods, or to cheaper nodes.

use std::{collections::BTreeMap, sync::Arc};

use lifecycle_api::{Claim, Key, Pod, Stage, keys};
use lifecycle_core::{Quantity, Resources};
use scheduling::{PendingPod, Plan, PoolSupply, Problem, solve};

use super::chunk::{Chunk, PACKING_TRIES};
use crate::{
    rules::{
        buffers::{holds_room, moved_room, room_of},
        consolidation::{count_pods, min_saving, node_hold, pool_hold},
        controls::is_paused,
        has_workload,
    },
    runtime::Snapshot,
    simulation::PlanIndex,
    supply::Supply,
};

/// A node that goes once it is empty, with what that frees of its pool's limits.
struct Removable {
    node: usize,
    pool: Key,
    share: Resources,
}

#[derive(Default)]
pub(super) struct Holders {
    /// Those that are going or empty already come first.
    removable: Vec<Removable>,
    /// The nodes that only their room keeps from consolidation, each with the most that its
    /// replacements may cost. The dearest comes first.
    replaceable: Vec<(usize, f64)>,
}

impl Holders {
    pub(super) fn new(at: Snapshot<'_>, supply: &Supply, index: &PlanIndex) -> Self {
        let (Snapshot { view, settings, now, .. }, mut found) = (at, Self::default());
        let claims =
            index.nodes.iter().enumerate().filter_map(|(node, it)| Some((node, it.1.as_ref()?)));
        let mut claims: Vec<_> = claims.filter(|it| it.1.has_reached(Stage::Launched)).collect();
        claims.sort_by_key(|(_, it)| (!it.is_leaving(), room_of(it).values().max().copied()));
        let pods = count_pods(view);
        for (node, claim) in claims {
            let pool = claim.pool_key().and_then(|key| index.pools.get(&key));
            let Some(pool) = pool.filter(|it| it.empty_after.is_some() && !is_paused(view, it))
            else {
                continue;
            };
            let mut share = claim.status.capacity.clone();
            share.set(keys::NODES, Quantity::whole(1));
            found.removable.push(Removable { node, pool: pool.key(), share });

            // One try for each size of its room bounds the purchases if the new nodes lose that room.
            let size = room_of(claim).into_values().fold(0, usize::saturating_add);
            let is_due = holds_room(claim)
                && !claim.is_leaving()
                && moved_room(claim).is_none_or(|it| size < it);
            let ceiling = || {
                let mut bare = Claim::clone(claim);
                bare.meta.annotations.remove(keys::BUFFER_ROOM);
                let is_spot = claim.meta.labels.get(keys::CAPACITY_TYPE) == Some("spot");
                let may_move = pool_hold(view, pool, settings, now).is_none()
                    && node_hold(view, &bare, view.nodes_of(claim).next()?, pods, now).is_none()
                    && (!is_spot
                        || settings.spot_to_spot_consolidation
                        || !has_workload(view, claim));
                let saving = min_saving(pool, settings).ok().filter(|_| may_move)?;
                Some((node, supply.price_of(claim)? * (1.0 - saving)))
            };
            found.replaceable.extend(is_due.then(ceiling).flatten());
        }
        found.replaceable.sort_by(|a, b| b.1.total_cmp(&a.1));
        found
    }

    /// The fewest nodes without real pods whose removal lets the problem's pods get new nodes.
    pub(super) fn in_the_way(
        &self,
        problem: &Problem,
        pools: &[PoolSupply],
        is_used: &[bool],
    ) -> Vec<usize> {
        let is_limited = |key: &Key| {
            let pool = pools.iter().find(|it| it.pool.key() == *key);
            problem.max_new_nodes.is_some() || pool.is_some_and(|it| !it.headroom.is_empty())
        };
        let mut idle: Vec<_> =
            self.removable.iter().filter(|it| !is_used[it.node] && is_limited(&it.pool)).collect();
        if problem.pods.is_empty() || idle.is_empty() {
            return Vec::new();
        }
        let mut problem = problem.clone();
        let most = problem.max_new_nodes;
        let mut unplaced = |gone: &[&Removable]| {
            (problem.pools, problem.max_new_nodes) =
                (pools.to_vec(), most.map(|it| it + gone.len()));
            for supply in &mut problem.pools {
                let key = supply.pool.key();
                gone.iter()
                    .filter(|it| it.pool == key)
                    .for_each(|it| supply.headroom.add(&it.share));
                supply.headroom.retain(|name, _| supply.pool.limits.contains(name));
            }
            let plan = solve(&problem);
            (plan.unplaced.len(), Vec::from_iter(plan.new_nodes.into_iter().map(|it| it.pool)))
        };
        let (fewest, needed) = unplaced(&idle);
        idle.retain(|it| most.is_some() || needed.contains(&it.pool));
        let counts: Vec<_> = (0..idle.len()).collect();
        let count = counts.partition_point(|&count| unplaced(&idle[..count]).0 > fewest);
        idle[..count].iter().map(|it| it.node).collect()
    }

    /// A node whose room and pods would cost less on new nodes, with the plan for its chunks.
    /// Consolidation moves the pods once the room has gone.
    pub(super) fn cheaper(
        &self,
        problem: &Problem,
        pools: &[PoolSupply],
        chunks: &[Chunk],
    ) -> Option<(usize, Plan)> {
        let mut held = BTreeMap::<_, Vec<_>>::new();
        chunks.iter().for_each(|it| held.entry(it.node).or_default().push(it.pod.clone()));
        let tries = self.replaceable.iter().filter(|it| held.contains_key(&Some(it.0)));
        let mut tries = tries.take(PACKING_TRIES).peekable();
        let mut problem = tries.peek().map(|_| problem.clone())?;
        problem.pools = pools.to_vec();
        for (node, it) in problem.nodes.iter_mut().enumerate() {
            it.takes_pods = false;
            it.pods.extend(held.get(&Some(node)).into_iter().flatten().cloned());
        }
        tries.find_map(|&(node, ceiling)| {
            let room = held.get(&Some(node))?;
            let bound = &problem.nodes[node].pods;
            let real = bound[..bound.len() - room.len()].iter().filter(|it| it.is_reschedulable());
            let real: Vec<_> = real.cloned().collect();
            let mut plan_for = |pods: &[Arc<Pod>]| {
                problem.pods = pods.iter().cloned().map(PendingPod::new).collect();
                Some(solve(&problem)).filter(|it| it.unplaced.is_empty())
            };
            let plan = plan_for(room).filter(|it| it.price() < ceiling)?;
            (plan.price() + plan_for(&real)?.price() < ceiling).then_some((node, plan))
        })
    }
}
