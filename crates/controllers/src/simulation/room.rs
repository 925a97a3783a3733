//! Finds room for the pods that CapacityBuffers stand for, in what the real pods leave.

mod chunk;
mod holders;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lifecycle_api::{Claim, Pod};
use scheduling::{NewNode, PendingPod, Problem, solve};

use self::{
    chunk::{Chunk, PACKING_TRIES},
    holders::Holders,
};
use super::{Demand, PlanIndex, Simulation};
use crate::{
    hash::HashMap,
    rules::buffers::{Room, moved_room, room_of},
    runtime::Snapshot,
    supply::Supply,
};

/// For how many pods one round looks for new room, over all buffers. Memory thus follows the room
/// that exists, and not what is asked for.
const NEW_PODS: usize = 10_000;

/// What one buffer asks for.
pub(crate) struct BufferDemand {
    /// The buffer's `namespace/name`.
    pub(crate) path: String,
    /// Its [ID](crate::rules::buffers::id_of).
    pub(crate) id: String,
    pub(crate) template: Arc<Pod>,
    pub(crate) replicas: usize,
    /// Why it gets no new node now.
    pub(crate) wait: Option<String>,
}

pub(crate) struct RoomSimulation {
    simulation: Simulation,
    buffer_demands: Vec<BufferDemand>,
    chunks: Vec<Chunk>,
    holders: Holders,
    /// The stored room that has moved to other nodes, as a buffer and a node for each pod.
    moved: Vec<(usize, usize)>,
    is_partial: bool,
}

#[derive(Default)]
pub(crate) struct RoomPlan {
    pub(crate) index: PlanIndex,
    pub(crate) buffer_demands: Vec<BufferDemand>,
    /// The room on each node of the index.
    pub(crate) rooms: Vec<Room>,
    /// Whether each node of the index has real pods, or is about to.
    pub(crate) is_used: Vec<bool>,
    pub(crate) new_nodes: Vec<(NewNode, Room)>,
    /// Why some of a buffer's pods fit nowhere, by its path.
    pub(crate) causes: BTreeMap<String, String>,
    /// The node whose room the new nodes take over, because they are cheaper.
    pub(crate) replaced: Option<usize>,
    /// Whether room was found for some pods, and others are left to the next round.
    pub(crate) has_more: bool,
}

impl BufferDemand {
    fn pods(&self, count: usize) -> impl Iterator<Item = Arc<Pod>> {
        let mut pod = Pod::clone(&self.template);
        // Volumes are made for the real pods.
        (pod.node_name, pod.volume_claims, pod.meta.owners) = Default::default();
        let spec = Arc::make_mut(&mut pod.spec);
        spec.ephemeral_volumes.clear();
        (0..count).map(move |number| {
            let mut pod = pod.clone();
            // No real pod can have this name.
            pod.meta.name = format!("{}#{number}", self.path);
            pod.meta.uid = format!("{}-{number}", self.id);
            Arc::new(pod)
        })
    }
}

impl RoomSimulation {
    /// `hints` says where the round has put each real pod, by UID.
    pub(crate) fn new(
        at: Snapshot<'_>,
        supply: &Supply,
        hints: &HashMap<String, String>,
        buffer_demands: Vec<BufferDemand>,
    ) -> Self {
        let mut demand = Demand::all(at);
        for (it, _) in &mut demand.pods {
            it.hint = hints.get(&it.pod.meta.uid).cloned().or(it.hint.take());
        }
        let mut simulation = Simulation::new(at, supply, demand);
        simulation.overlook_new_taints(at, supply);
        let mut stored = HashMap::<String, Vec<(usize, usize)>>::default();
        for (node, (_, claim)) in simulation.index.nodes.iter_mut().enumerate() {
            // Room can only be kept where it can be recorded.
            claim.take_if(|it| !at.scope.owns_claim(at.view, it) || it.meta.unreadable.is_some());
            for (path, count) in claim.iter().flat_map(|it| room_of(it)) {
                stored.entry(path).or_default().push((node, count));
            }
        }
        let holders = Holders::new(at, supply, &simulation.index);
        let has_moved =
            |node: usize| simulation.index.nodes[node].1.iter().any(|it| moved_room(it).is_some());
        let total =
            |held: &[(usize, usize)]| held.iter().fold(0, |sum, it| it.1.saturating_add(sum));
        let lacks =
            |it: &&BufferDemand| stored.get(&it.path).map_or(0, |it| total(it)) < it.replicas;
        let share = NEW_PODS.div_ceil(buffer_demands.iter().filter(lacks).count().max(1));
        let (mut chunks, mut moved, mut is_partial) = (Vec::new(), Vec::new(), false);
        for (buffer_demand, it) in buffer_demands.iter().enumerate() {
            let mut held = stored.remove(&it.path).unwrap_or_default();
            held.sort_by_key(|&(node, _)| has_moved(node));
            let count = it.replicas.min(total(&held).saturating_add(share));
            is_partial |= count < it.replicas;
            let mut nodes =
                held.into_iter().flat_map(|(node, count)| std::iter::repeat_n(node, count));
            chunks.extend(it.pods(count).map(|pod| Chunk {
                buffer_demand,
                pod,
                node: nodes.next(),
            }));
            moved.extend(
                nodes.take(count).filter(|&node| has_moved(node)).map(|node| (buffer_demand, node)),
            );
        }
        Self { simulation, buffer_demands, chunks, holders, moved, is_partial }
    }

    /// Room stays where it is for as long as it fits there, unless `packs` can free a node.
    pub(crate) fn solve(self, packs: bool) -> RoomPlan {
        let Self {
            simulation: Simulation { mut problem, index, demand, .. },
            mut buffer_demands,
            chunks,
            holders,
            moved,
            is_partial,
        } = self;
        let had_room = chunks.iter().filter(|it| it.node.is_some()).count();
        let pools = std::mem::take(&mut problem.pools);
        problem.pods = demand.pods.into_iter().map(|(pod, _)| pod).collect();
        let real = solve(&problem);
        for it in real.placements {
            problem.nodes[it.node].pods.push(problem.pods[it.pod].pod.clone());
        }
        let mut is_used = Vec::new();
        for (node, (_, claim)) in problem.nodes.iter_mut().zip(&index.nodes) {
            node.takes_pods &= claim.is_some();
            is_used.push(node.pods.iter().any(|pod| pod.is_reschedulable()));
        }
        problem.pods = real.unplaced.iter().map(|it| problem.pods[it.pod].clone()).collect();
        for node in holders.in_the_way(&problem, &pools, &is_used) {
            problem.nodes[node].takes_pods = false;
            let why = "pending pods need what is left of the limits";
            buffer_demands.iter_mut().for_each(|it| it.wait = Some(why.into()));
        }
        let mut chunks = place(&mut problem, chunks);
        let is_starting =
            |it: &Chunk| it.node.is_some_and(|node| !problem.nodes[node].is_initialized);
        let starting: BTreeSet<_> =
            chunks.iter().filter(|it| is_starting(it)).map(|it| it.buffer_demand).collect();
        let mut cheaper = None;
        if packs && starting.is_empty() && chunks.iter().all(|it| it.node.is_some()) {
            let had_moved = |(_, claim): &(_, Option<Arc<Claim>>)| {
                claim.iter().any(|it| moved_room(it).is_some())
            };
            let had_moved: Vec<_> = index.nodes.iter().map(had_moved).collect();
            chunks = pack(&mut problem, chunks, &is_used, &had_moved);
            if buffer_demands.iter().all(|it| it.wait.is_none()) {
                cheaper = holders.cheaper(&problem, &pools, &chunks);
            }
        }

        let (mut rooms, mut causes) = (vec![Room::new(); is_used.len()], BTreeMap::new());
        // A node keeps the room that has moved until the cheaper nodes are up.
        for (buffer_demand, node) in moved.into_iter().filter(|it| starting.contains(&it.0)) {
            let path = &buffer_demands[buffer_demand].path;
            *rooms[node].entry(path.clone()).or_default() += 1;
        }
        let mut missing = Vec::new();
        let replaced = cheaper.as_ref().map(|it| it.0);
        let mut has_room = 0;
        for Chunk { buffer_demand, pod, node } in chunks {
            let BufferDemand { path, wait, .. } = &buffer_demands[buffer_demand];
            match (node, wait) {
                (Some(node), _) => {
                    has_room += 1;
                    missing.extend(
                        (replaced == Some(node)).then(|| (path, PendingPod::new(pod.clone()))),
                    );
                    problem.nodes[node].pods.push(pod);
                    *rooms[node].entry(path.clone()).or_default() += 1;
                }
                (None, Some(why)) => drop(causes.insert(path.clone(), why.clone())),
                (None, None) => missing.push((path, PendingPod::new(pod))),
            }
        }
        (problem.pools, problem.pods) = (pools, missing.iter().map(|it| it.1.clone()).collect());
        let plan = cheaper.map_or_else(|| solve(&problem), |it| it.1);
        let has_more = is_partial && has_room + missing.len() - plan.unplaced.len() > had_room;
        // Pods that must spread may fit on an old node once a new one is there.
        for it in &plan.placements {
            *rooms[it.node].entry(missing[it.pod].0.clone()).or_default() += 1;
        }
        for it in &plan.unplaced {
            causes.entry(missing[it.pod].0.clone()).or_insert_with(|| index.describe(&it.reason));
        }
        let with_room = |node: NewNode| {
            let mut room = Room::new();
            node.pods.iter().for_each(|&pod| *room.entry(missing[pod].0.clone()).or_default() += 1);
            (node, room)
        };
        let new_nodes = plan.new_nodes.into_iter().map(with_room).collect();
        RoomPlan { index, buffer_demands, rooms, is_used, new_nodes, causes, replaced, has_more }
    }
}

/// Puts the chunks on existing nodes, each on the one that it names if it can.
fn place(problem: &mut Problem, mut chunks: Vec<Chunk>) -> Vec<Chunk> {
    let pending = chunks.iter_mut().map(|it| {
        let mut pending = PendingPod::new(it.pod.clone());
        pending.hint = it.node.take().map(|node| problem.nodes[node].id.clone());
        pending
    });
    problem.pods = pending.collect();
    solve(problem).placements.iter().for_each(|it| chunks[it.pod].node = Some(it.node));
    chunks
}

/// Frees nodes whose room fits on the others that hold some. An empty node's may also go to any node
/// that is in use. Each step leaves fewer empty holders or fewer holders, so room never moves back.
fn pack(
    problem: &mut Problem,
    mut chunks: Vec<Chunk>,
    is_used: &[bool],
    had_moved: &[bool],
) -> Vec<Chunk> {
    let count = |chunks: &[Chunk]| {
        let mut counts = vec![0_usize; is_used.len()];
        chunks.iter().filter_map(|it| it.node).for_each(|node| counts[node] += 1);
        counts
    };
    let is_open: Vec<_> = problem.nodes.iter().map(|it| it.takes_pods).collect();
    let mut counts = count(&chunks);
    let mut holders: Vec<_> = (0..counts.len()).filter(|&node| counts[node] > 0).collect();
    holders.sort_by_key(|&node| (counts[node], is_used[node]));
    for freed in holders.into_iter().take(PACKING_TRIES) {
        for (at, node) in problem.nodes.iter_mut().enumerate() {
            let is_host = counts[at] > 0
                || is_used[at] && !is_used[freed] && node.is_initialized && !had_moved[at];
            node.takes_pods = is_open[at] && is_host && at != freed;
        }
        let tried = place(problem, chunks.clone());
        if tried.iter().all(|it| it.node.is_some()) {
            (counts, chunks) = (count(&tried), tried);
        }
    }
    problem.nodes.iter_mut().zip(is_open).for_each(|(node, is_open)| node.takes_pods = is_open);
    chunks
}
