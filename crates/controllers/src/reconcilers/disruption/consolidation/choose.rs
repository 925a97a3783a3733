//! Decides when to search for moves, and turns a move that was found into a command.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fastrand::Rng;
use jiff::Timestamp;
use lifecycle_api::{DisruptionReason, Key, Pool, keys};
use lifecycle_core::text::first_few;
use scheduling::consolidate::Move;

use super::super::command::Command;
use crate::{
    hash::HashMap,
    rules::{
        budget::BudgetUsage,
        consolidation::{delay, pool_hold},
        generate_name,
        moves::{PlannedClaim, StoredMove},
        pause::{self, Pause},
        planned_pods,
    },
    runtime::{Requeue, Snapshot, age, time_left},
    simulation::{fleet::FleetSimulation, id_of},
};

/// A search waits for nodes whose timers end this soon, so that it sees the whole of a change.
const SOON: Duration = Duration::from_secs(15);
/// A search waits this long at most for a move to end. It then plans around that move's pods.
const MOVE_PATIENCE: Duration = Duration::from_mins(1);

/// What a search depends on that changes with time alone.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Timers {
    /// How many nodes each pool that consolidates may lose now.
    pub(super) budgets: BTreeMap<Key, usize>,
    /// The pools that had a failure in a move, and so launch nothing for another yet.
    pub(super) paused: BTreeSet<Key>,
    /// The claims whose pods have changed too recently.
    pub(super) changing: BTreeSet<Key>,
    /// The claims on which pending pods are expected.
    nominated: BTreeSet<Key>,
}

#[derive(Default)]
pub(super) struct Readiness {
    pub(super) timers: Timers,
    /// Whether a search would see more if it waited a few seconds.
    pub(super) is_early: bool,
    /// Whether a move has begun too recently for the next search.
    pub(super) is_moving: bool,
    pub(super) requeue: Requeue,
}

fn budget(Snapshot { view, now, .. }: Snapshot<'_>, pool: &Pool) -> usize {
    let usage = BudgetUsage::of(view, pool, now);
    let allowance = usage.allowance(pool, DisruptionReason::Underutilized, now).unwrap_or(0);
    allowance.saturating_sub(usage.spent)
}

/// `last_pod_event` says when a workload pod last came to or left a claim's node.
pub(super) fn readiness(
    at: Snapshot<'_>,
    last_pod_event: impl Fn(&Key) -> Option<Timestamp>,
) -> Readiness {
    let (Snapshot { view, settings, now, .. }, mut found) = (at, Readiness::default());
    for pool in at.our_pools() {
        let backoff = Pause::of_pool(&pause::MOVES, view, pool).filter(|it| now < it.until);
        backoff.iter().for_each(|it| found.requeue.within(age(now, it.until)));
        found.timers.paused.extend(backoff.map(|_| pool.key()));
        let Some(delay) = delay(pool, settings) else { continue };
        if pool_hold(view, pool, settings, now).is_none() {
            found.timers.budgets.insert(pool.key(), budget(at, pool));
        }
        for claim in view.claims_in(&pool.key()).filter(|it| at.scope.owns_claim(view, it)) {
            if let Some(it) =
                claim.disruption().filter(|it| it.reason == DisruptionReason::Underutilized)
            {
                let left = time_left(it.since, MOVE_PATIENCE, now);
                left.into_iter().for_each(|left| found.requeue.within(left));
                found.is_moving |= left.is_some();
            }
            if claim.is_leaving() {
                continue;
            }
            let changing = time_left(last_pod_event(&claim.key()).unwrap_or(now), delay, now);
            let until = claim.annotated_time(keys::NOMINATED_UNTIL);
            let nominated = until.and_then(|until| time_left(until, Duration::ZERO, now));
            found.timers.changing.extend(changing.map(|_| claim.key()));
            found.timers.nominated.extend(nominated.map(|_| claim.key()));
            if let Some(left) = changing.max(nominated) {
                found.is_early |= left <= SOON;
                found.requeue.within(left);
            }
        }
    }
    found
}

/// The command for a move, and what it does in words.
pub(super) fn command(
    simulation: &FleetSimulation,
    chosen: &Move,
    names: &mut Rng,
) -> Option<(Command, String)> {
    let index = &simulation.index;
    let mut host_of: HashMap<_, _> = (chosen.plan.placements.iter())
        .filter_map(|it| Some((it.pod, index.nodes.get(it.node)?.0.clone())))
        .collect();
    let mut replacements = Vec::new();
    for (new, &price_ceiling) in chosen.plan.new_nodes.iter().zip(&chosen.ceilings) {
        let pool = index.pools.get(&new.pool)?;
        let planned = PlannedClaim {
            api_version: pool.version,
            name: generate_name(pool, names),
            pool: pool.meta.name.clone(),
            generation: pool.meta.generation,
            requirements: new.requirements.to_specs(),
            requests: new.requests.clone(),
            labels: new.labels.clone(),
            price_ceiling,
        };
        host_of.extend(new.pods.iter().map(|&pod| (pod, id_of(&planned.key()))));
        replacements.push(planned);
    }
    let (id, size) = (format!("{:016x}", names.u64(..)), chosen.removed.len());
    let (mut claims, mut parts, mut nodes) = (Vec::new(), Vec::new(), Vec::new());
    for &node in &chosen.removed {
        let is_leader = claims.len() + 1 == size;
        let mut part = StoredMove { id: id.clone(), size, is_leader, ..StoredMove::default() };
        let name = simulation.node_name(node)?;
        for (position, pod) in chosen.pods.iter().enumerate().filter(|(_, it)| it.node_name == name)
        {
            let host = host_of.get(&position)?.clone();
            part.hosts.entry(host).or_default().push(planned_pods::id_of(pod).into());
        }
        let first = chosen.first.iter().filter_map(|&pod| chosen.pods.get(pod));
        let first =
            first.filter(|it| it.node_name == name).map(|it| planned_pods::id_of(it).into());
        part.first = (!chosen.first.is_empty()).then(|| first.collect());
        nodes.push(name);
        if is_leader {
            part.replacements = std::mem::take(&mut replacements);
        }
        claims.push(simulation.claim(node)?.clone());
        parts.push(part);
    }
    let types: Vec<_> = chosen.plan.new_nodes.iter().map(|it| &it.offering.instance_type).collect();
    let launch = if types.is_empty() {
        String::new()
    } else {
        format!(" and launch {}", first_few(&types, 5))
    };
    let summary = format!(
        "remove {}{launch}, which moves {} pods and lowers the price from {:.4} to {:.4} per hour",
        first_few(&nodes, 5),
        chosen.pods.len(),
        chosen.price,
        chosen.plan.price()
    );
    Some((Command { reason: DisruptionReason::Underutilized, claims, parts }, summary))
}
