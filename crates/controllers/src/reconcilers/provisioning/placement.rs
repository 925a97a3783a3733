//! Turns a plan into claims, nominations, answers to disruption, and events about the pods.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use jiff::Timestamp;
use lifecycle_api::{Key, Stage, keys};

use super::{
    new_claim::{NewClaim, claim_of},
    state::{Pods, Progress, RECHECK, RoundState},
    writes::{Answer, Writes},
};
use crate::{
    Settings,
    hash::{HashMap, HashSet},
    rules::{
        consolidation, generate_name,
        moves::{MovedWorkloads, StoredMove},
        planned_pods,
    },
    runtime::{Event, Snapshot, time_left},
    simulation::{Solution, id_of},
};

#[derive(Default)]
pub(super) struct Placement {
    pub(super) writes: Writes,
    /// The node that each pod is planned for, by the pod's UID.
    pub(super) hints: HashMap<String, String>,
    /// The UIDs of the pending pods that have room on an initialized node.
    pub(super) schedulable: HashSet<String>,
}

/// A claim's nomination lasts until after the next round.
pub(super) fn nomination_period(settings: &Settings) -> Duration {
    settings.batch_max.saturating_add(RECHECK + Duration::from_secs(5))
}

pub(super) fn place(
    at: Snapshot<'_>,
    Solution { plan, index, pods, awaiting_plan, blocked }: &Solution,
    seen: &RoundState,
    names: &mut Rng,
    events: &mut Vec<Event>,
) -> Placement {
    // In a cluster without pools, pending pods are not Joiner's concern.
    let has_pools = !index.pools.is_empty() || !index.excluded.is_empty();
    for unplaced in plan.unplaced.iter().filter(|_| has_pools) {
        if let Some((pod, None)) = pods.get(unplaced.pod) {
            events.push(Event::warning(pod, "FailedScheduling", index.describe(&unplaced.reason)));
        }
    }

    let Placement { mut writes, mut hints, mut schedulable } = Placement::default();
    let mut answers: BTreeMap<Key, Answer> = BTreeMap::new();
    let mut assign = |pod: usize, id: String, claim: Option<Key>, is_initialized: bool| {
        let Some((pod, leaves)) = pods.get(pod) else { return };
        match (leaves, claim) {
            (Some(old), Some(new)) => {
                let answer = answers.entry(old.clone()).or_default();
                if is_initialized { answer.hosts.push(new) } else { answer.replacement.add(&new) }
            }
            (None, _) if seen.hints.get(&pod.meta.uid) != Some(&id) => {
                let name = id.rsplit('/').next().unwrap_or_default();
                let message = format!("Pod should schedule on: {name}");
                events.push(Event::normal(pod, "Nominated", message));
            }
            _ => {}
        }
        schedulable.extend((leaves.is_none() && is_initialized).then(|| pod.meta.uid.clone()));
        hints.insert(pod.meta.uid.clone(), id);
    };
    let was_moved = MovedWorkloads::matcher(at.view, at.now);
    for node in &plan.new_nodes {
        let Some(pool) = index.pools.get(&node.pool) else { continue };
        let name = generate_name(pool, names);
        let mut claim = claim_of(pool, name, &node.requirements, node.requests.normalized());
        claim.meta.labels.overlay(&node.labels);
        let planned = node.pods.iter().filter_map(|pod| pods.get(*pod));
        planned_pods::store_workloads(&mut claim.meta, planned.clone().map(|(pod, _)| &**pod));
        let is_moving = |key| at.view.claim(key).is_some_and(|it| StoredMove::of(it).is_some());
        if planned
            .clone()
            .any(|(pod, leaves)| leaves.as_ref().map_or_else(|| was_moved(pod), is_moving))
        {
            let count = consolidation::count_pods(at.view);
            claim.meta.annotations.set(keys::BOUGHT_AFTER_MOVE, count.to_string());
        }
        let leaves = planned.clone().find_map(|(_, leaves)| leaves.as_ref());
        let old = leaves.and_then(|key| awaiting_plan.iter().find(|claim| claim.key() == *key));
        let key = claim.key();
        node.pods.iter().for_each(|pod| assign(*pod, id_of(&key), Some(key.clone()), false));
        let new = NewClaim::new(
            claim,
            planned.clone().map(|(pod, _)| planned_pods::id_of(pod)),
            seen.backoffs.get(&node.pool).into_iter().flat_map(|it| &it.avoid),
            old.and_then(|it| Some(it.disruption()?.reason)),
        );
        writes.create.push(new.because("PendingPods", planned.map(|(pod, _)| &**pod)));
    }
    let mut nominated = BTreeMap::new();
    for placement in &plan.placements {
        let Some((id, claim)) = index.nodes.get(placement.node) else { continue };
        let is_initialized = claim.iter().all(|claim| claim.has_reached(Stage::Initialized));
        assign(placement.pod, id.clone(), claim.as_ref().map(|it| it.key()), is_initialized);
        nominated.extend(claim.clone().filter(|_| is_initialized).map(|it| (placement.node, it)));
    }

    // A nomination is renewed once it has aged a little.
    writes.nominate_for = nomination_period(at.settings);
    writes.nominate = nominated.into_values().collect();
    writes.nominate.retain(|claim| {
        let until = claim.annotated_time(keys::NOMINATED_UNTIL);
        let left = until.and_then(|until| time_left(until, Duration::ZERO, at.now));
        at.scope.owns_claim(at.view, claim)
            && left.is_none_or(|left| left <= writes.nominate_for - RECHECK / 2)
    });
    for claim in awaiting_plan {
        let mut answer = answers.remove(&claim.key()).unwrap_or_default();
        answer.replacement.blocked = blocked.get(&claim.key()).cloned();
        writes.answer.push((claim.clone(), answer));
    }
    Placement { writes, hints, schedulable }
}

impl RoundState {
    /// Remembers where the solved pods go, and returns how many have no place.
    pub(super) fn remember(&mut self, placement: &Placement, now: Timestamp) -> usize {
        let Some((pods, solution)) = self.solution.take() else { return 0 };
        for uid in solution.pods.iter().map(|(pod, _)| &pod.meta.uid) {
            if placement.schedulable.contains(uid) {
                self.fits_since.entry(uid.clone()).or_insert(now);
            } else if pods == Pods::Others || placement.hints.contains_key(uid) {
                // A refused pod stays refused until it has a new claim.
                self.fits_since.remove(uid);
            }
        }
        match pods {
            Pods::Refused => self.progress = Progress::PlacedRefused,
            Pods::Others => {
                (self.progress, self.hints) = (Progress::PlacedOthers, HashMap::default())
            }
        }
        self.hints.extend(placement.hints.clone());
        solution.plan.unplaced.len()
    }
}
