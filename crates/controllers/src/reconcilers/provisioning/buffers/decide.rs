//! Decides what the buffers ask for, and turns the plan for their room into writes.

use std::sync::Arc;

use fastrand::Rng;
use lifecycle_api::{BufferStatus, CapacityBuffer, Claim, Key, Pod, Stage, keys};
use lifecycle_core::{Condition, ConditionStatus, ConditionStyle, Meta, Stamp, text::one_line};

use super::{
    super::{
        new_claim::{NewClaim, claim_of},
        writes::Records,
    },
    templates::{Known, Template, key_of},
};
use crate::{
    hash::HashMap,
    rules::{
        buffers::{id_of, outcome_pending, room_of, store_room},
        generate_name,
        launch_backoff::{Blame, Failure, LaunchBackoff},
        planned_pods,
        workloads::quota_room,
    },
    runtime::Snapshot,
    simulation::room::{BufferDemand, RoomPlan},
};

/// The most pods that one buffer may stand for.
const MAX_REPLICAS: u64 = 10_000;

type Backoffs = HashMap<Key, LaunchBackoff>;

#[derive(Default)]
pub(super) struct Changes {
    pub(super) records: Records,
    pub(super) create: Vec<NewClaim>,
    pub(super) statuses: Vec<(Arc<CapacityBuffer>, BufferStatus)>,
}

fn buffers(at: Snapshot<'_>) -> Vec<&Arc<CapacityBuffer>> {
    let mut all: Vec<_> = at.view.all::<CapacityBuffer>().collect();
    all.sort_by_key(|it| it.path());
    all
}

pub(super) fn buffer_demands(
    at: Snapshot<'_>,
    known: &Known,
    backoffs: &Backoffs,
) -> Vec<BufferDemand> {
    let buffer_demand = |buffer: &Arc<CapacityBuffer>| {
        let Template::Found { pod, scale, .. } = known.get(&key_of(buffer))? else { return None };
        let replicas = buffer.replicas(&pod.spec.requests, *scale);
        let admitted = replicas.min(quota_room(at.view, pod));
        let replicas = usize::try_from(admitted).ok().filter(|_| replicas <= MAX_REPLICAS)?;
        let mut stand_in = Pod::default();
        stand_in.meta.uid = id_of(buffer);
        let waits = backoffs
            .values()
            .filter_map(|it| Some(it.describe_pod(it.holds_pod(&stand_in, at.now)?)));
        let (path, wait) = (buffer.path(), waits.min());
        Some(BufferDemand { path, id: stand_in.meta.uid, template: pod.clone(), replicas, wait })
    };
    buffers(at).into_iter().filter_map(buffer_demand).collect()
}

pub(super) fn changes(
    at: Snapshot<'_>,
    known: &Known,
    plan: &RoomPlan,
    backoffs: &Backoffs,
    names: &mut Rng,
) -> Changes {
    let mut changes = Changes::default();
    // The room of these stays as it is. A buffer may also have been edited during the solve.
    let mut undecided = buffers(at);
    undecided.retain(|it| matches!(known.get(&key_of(it)), None | Some(Template::Unknown(_))));
    let undecided: Vec<_> = undecided.iter().map(|it| it.path()).collect();
    for (node, ((_, claim), room)) in plan.index.nodes.iter().zip(&plan.rooms).enumerate() {
        let Some(claim) = claim.as_ref().filter(|it| !it.is_leaving()) else { continue };
        let (mut room, mut meta) = (room.clone(), claim.meta.clone());
        room.extend(room_of(claim).into_iter().filter(|(path, _)| undecided.contains(path)));
        store_room(&mut meta, &room);
        if plan.replaced == Some(node) {
            meta.annotations.set(keys::ROOM_MOVED, room.values().sum::<usize>().to_string());
        }
        if room.is_empty() && outcome_pending(claim) {
            meta.annotations.remove(keys::PLANNED_PODS);
        }
        changes.records.claims.extend((meta != claim.meta).then(|| (claim.clone(), meta)));
    }
    for buffer_demand in plan.buffer_demands.iter().filter(|it| it.wait.is_none()) {
        let Some((pool, failure)) = loss(plan, buffer_demand) else { continue };
        let Some(stored) = backoffs.get(&pool) else { continue };
        let backoff = changes.records.backoffs.entry(pool).or_insert_with(|| stored.clone());
        backoff.note_failure(failure, false, at.now);
    }
    // The next round knows whether the failure makes its buffer wait.
    for (node, room) in plan.new_nodes.iter().filter(|_| changes.records.backoffs.is_empty()) {
        let Some(pool) = plan.index.pools.get(&node.pool) else { continue };
        let name = generate_name(pool, names);
        let mut claim = claim_of(pool, name, &node.requirements, node.requests.normalized());
        claim.meta.labels.overlay(&node.labels);
        store_room(&mut claim.meta, room);
        let served = plan.buffer_demands.iter().filter(|it| room.contains_key(&it.path));
        let avoid = backoffs.get(&node.pool).into_iter().flat_map(|it| &it.avoid);
        let new = NewClaim::new(claim, served.map(|it| it.id.as_str()), avoid, None);
        changes.create.push(new.because("CapacityBuffer", []));
    }
    let statuses = buffers(at).into_iter().filter_map(|buffer| {
        Some((buffer.clone(), status(at, buffer, known.get(&key_of(buffer))?, plan)))
    });
    changes.statuses = statuses.collect();
    changes
}

/// The failure of a new node that was bought for the buffer, if it lacks the room and another would
/// be bought. It delays only this buffer, and counts once however many nodes it concerns.
fn loss(plan: &RoomPlan, buffer_demand: &BufferDemand) -> Option<(Key, Failure)> {
    let count =
        |room: &crate::rules::buffers::Room| room.get(&buffer_demand.path).copied().unwrap_or(0);
    // At a limit, the other node is bought as soon as emptiness has removed this one.
    let would_buy = plan.new_nodes.iter().any(|(_, room)| count(room) > 0);
    (would_buy || plan.causes.contains_key(&buffer_demand.path)).then_some(())?;
    let mut nodes = plan.index.nodes.iter().zip(&plan.rooms).zip(&plan.is_used);
    nodes.find_map(|(((_, claim), room), &is_used)| {
        let claim: &Claim = claim.as_ref().filter(|it| !it.is_leaving())?;
        planned_pods::of(claim)
            .find(|id| *id == buffer_demand.id && count(room) < count(&room_of(claim)))?;
        let (name, path) = (&claim.meta.name, &buffer_demand.path);
        let (blame, message) = match is_used {
            true => (Blame::OtherPods, format!("pods took the room of {path} on the new {name}")),
            false => {
                (Blame::Pods, format!("{name} lacks the room for {path} that it was launched for"))
            }
        };
        let pods = vec![buffer_demand.id.clone()];
        let failure = Failure { blame, reason: "BufferDoesNotFit", message, pods, offering: None };
        Some((claim.pool_key()?, failure))
    })
}

fn status(
    at: Snapshot<'_>,
    buffer: &CapacityBuffer,
    template: &Template,
    plan: &RoomPlan,
) -> BufferStatus {
    let mut status = buffer.status.clone();
    status.provisioning_strategy.clone_from(&buffer.spec.provisioning_strategy);
    let mut admitted = u64::MAX;
    let resolved = match template {
        Template::Found { pod, generation, scale } => {
            admitted = quota_room(at.view, pod);
            status.pod_template_ref.clone_from(&buffer.spec.pod_template_ref);
            status.pod_template_generation = scale.is_none().then_some(*generation);
            let replicas = buffer.replicas(&pod.spec.requests, *scale);
            status.replicas = Some(replicas).filter(|it| *it <= MAX_REPLICAS);
            let why =
                format!("it asks for {replicas} pods, and at most {MAX_REPLICAS} are allowed");
            status.replicas.ok_or(("ResolutionFailed", why))
        }
        Template::Unusable(reason, why) => {
            (status.replicas, status.pod_template_ref, status.pod_template_generation) =
                (None, None, None);
            Err((*reason, why.clone()))
        }
        Template::Unknown(why) => Err(("ResolutionFailed", why.clone())),
    };
    let provisioned = match resolved {
        Err(_) => Err(("NotReadyForProvisioning", "its pods are not known".into())),
        Ok(0) => Err(("BufferEmpty", "it asks for no pods".into())),
        Ok(replicas) => progress(&buffer.path(), replicas, admitted, plan),
    };
    let resolved = resolved.map(|_| ("Resolved", "its template has been read".into()));
    for (kind, verdict) in
        [(CapacityBuffer::RESOLVED, resolved), (CapacityBuffer::PROVISIONED, provisioned)]
    {
        set_condition(&mut status, kind, verdict, &buffer.meta, at);
    }
    status
}

/// The reason and the message of a condition that is True, or of one that is False.
type Verdict = Result<(&'static str, String), (&'static str, String)>;

fn progress(path: &str, replicas: u64, admitted: u64, plan: &RoomPlan) -> Verdict {
    let nodes = plan.index.nodes.iter().zip(&plan.rooms);
    let up = nodes.filter(|((_, it), _)| it.iter().any(|it| it.has_reached(Stage::Initialized)));
    let ready: usize = up.filter_map(|(_, room)| room.get(path)).sum();
    let message = format!("there is room for {ready} of {replicas} pods");
    if ready as u64 >= replicas {
        return Ok(("FitsExistingCapacity", message));
    }
    if ready as u64 >= admitted {
        let cause = "the ResourceQuota of its namespace admits no more";
        return Err(("RequiresNewCapacity", format!("{message}; {cause}")));
    }
    let cause = plan.causes.get(path).map_or("new nodes are starting", String::as_str);
    Err(("RequiresNewCapacity", format!("{message}; {cause}")))
}

fn set_condition(
    status: &mut BufferStatus,
    kind: &str,
    it: Verdict,
    meta: &Meta,
    at: Snapshot<'_>,
) {
    let holds = if it.is_ok() { ConditionStatus::True } else { ConditionStatus::False };
    let (Ok((reason, message)) | Err((reason, message))) = it;
    let condition = Condition::new(kind, holds).because(reason, one_line(&message, 1000));
    status.conditions.set(condition, &Stamp::new(ConditionStyle::Standard, &[], meta, at.now));
    // Unlike Karpenter's own kinds, a buffer has no such summary.
    status.conditions.remove("Ready");
}
