//! Decides whether each open claim has succeeded, and what its pool must remember of that.
//!
//! A claim succeeds when a pod has started on it, or waits there for a reason of its own. Every
//! other ending backs off its pool or its pods, so that no fault buys machines in a loop.

use std::{collections::BTreeMap, sync::Arc};

use cluster_state::View;
use lifecycle_api::{Claim, Key, Pod, Stage, keys};
use lifecycle_core::{Resources, text::first_few};
use scheduling::Reason;

use super::{
    state::{RECHECK, RoundState},
    writes::Records,
};
use crate::{
    hash::{HashMap, HashSet},
    rules::{
        buffers, has_workload,
        launch::tried_offering,
        launch_backoff::{Blame, Failure, LaunchBackoff},
        planned_pods::{
            self, PODS_NOT_SCHEDULED, id_of, is_ending, is_sold_out, outcome_pending,
            undeclared_taints,
        },
        pods_of,
        replacement::CALLED_OFF,
    },
    runtime::{Decision, Event, Snapshot},
    simulation::{Demand, Solution},
    supply::{Supply, observed::ObservedTypes},
};

enum Outcome {
    Succeeded,
    /// The ending says nothing about the pool, as when the pods went elsewhere.
    Inconclusive,
    Failed(Failure),
}

pub(super) struct Outcomes<'a, A> {
    pub(super) at: Snapshot<'a>,
    pub(super) supply: &'a Supply,
    pub(super) seen: &'a RoundState,
    pub(super) decision: &'a mut Decision<A>,
}

impl<A> Outcomes<'_, A> {
    /// Judges what needs no plan, and learns from the pools' Nodes.
    pub(super) fn before_solving(mut self, demand: &Demand) -> Records {
        let (Self { at, seen, .. }, mut records) = (&self, Records::default());
        let (at, seen) = (*at, *seen);
        let (pods, buffers) =
            (demand.pods.iter().map(|(it, _)| id_of(&it.pod)), buffers::waiting(at));
        let waiting: HashSet<_> = pods.chain(buffers.iter().map(String::as_str)).collect();
        let open =
            at.view.claims().filter(|it| outcome_pending(it) && at.scope.owns_claim(at.view, it));
        // The cache has the newer copy of a claim that has ended but is not gone.
        let ended = seen.ended.iter().filter(|it| at.scope.owns_claim(at.view, it));
        let claims: BTreeMap<_, _> = ended.chain(open).map(|it| (it.key(), it)).collect();
        let mut outcomes: Vec<_> = (claims.into_values())
            .filter_map(|claim| Some((claim, self.outcome(claim, &waiting)?)))
            .collect();
        // A workload's wait must outlast the moment in which its only pod is bound.
        let mut workloads: HashSet<_> =
            at.view.claims().flat_map(|it| planned_pods::workloads(it)).collect();
        workloads.extend(at.view.unbound_pods().filter_map(|it| planned_pods::workload_of(it)));
        // A success must not wipe out a failure that is found with it.
        outcomes.sort_by_key(|(_, outcome)| matches!(outcome, Outcome::Failed(_)));
        for (claim, outcome) in outcomes {
            self.record(&mut records, claim, outcome);
        }
        for pool in at.our_pools().into_iter().filter(|it| it.meta.unreadable.is_none()) {
            let backoff = self.backoff(&mut records, &pool.key());
            backoff.keep_pods(|id| waiting.contains(id) || workloads.contains(id));
            if Some(&*backoff).filter(|it| !it.is_empty())
                == LaunchBackoff::of(at.view, pool).as_ref()
                && at.view.unsaved(pool).is_none_or(|it| !it.contains_key(keys::LAUNCH_BACKOFF))
                && Some(&*backoff) == seen.backoffs.get(&pool.key())
            {
                records.backoffs.remove(&pool.key());
            }
            if let Some(listed) = seen.listed.get(&pool.key()) {
                let wanted = ObservedTypes::updated(at.view, pool, listed, at.now);
                if wanted != ObservedTypes::of(at.view, pool) {
                    records.observed_types.push((pool.key(), wanted));
                }
            }
        }
        records
    }

    fn outcome(&mut self, claim: &Claim, waiting: &HashSet<&str>) -> Option<Outcome> {
        let Snapshot { view, settings, now, .. } = self.at;
        if self.seen.closed.contains(&claim.meta.uid) {
            return Some(Outcome::Inconclusive);
        }
        let pods = planned_pods::of(claim).filter(|id| waiting.contains(id));
        let pods: Vec<_> = pods.map(String::from).collect();
        let pool = claim.pool_key().and_then(|key| view.pool(&key));
        let is_static = pool.is_some_and(|pool| pool.replicas.is_some());
        let is_gone = view.claim(&claim.key()).is_none_or(|it| it.meta.uid != claim.meta.uid);
        if is_gone || is_ending(claim) {
            let was_needed = !pods.is_empty()
                || is_static && claim.disruption().is_none()
                || planned_pods::has_only_unstarted_pods(view, claim)
                || !planned_pods::successors(view, claim).is_empty();
            return Some(
                ending(claim, pods, was_needed).map_or(Outcome::Inconclusive, Outcome::Failed),
            );
        }
        let is_used = has_workload(view, claim);
        // A static pool buys no node for a pod, and a workload shows that the taint is tolerated.
        let tainted = self.tainted(claim).filter(|_| !is_static && !is_used);
        if let Some(message) = &tainted {
            self.decision.events.push(Event::warning(claim, "UndeclaredTaint", message));
        }
        let initialized = claim.reached_at(Stage::Initialized)?;
        // No pod is expected on it. Its room is checked again when its taints begin to count.
        if buffers::outcome_pending(claim) {
            let periods = [settings.scheduling_timeout, buffers::outcome_period(settings)];
            let has_lasted =
                periods.iter().all(|it| self.decision.has_passed(initialized, *it, now));
            return has_lasted.then_some(Outcome::Succeeded);
        }
        if is_used {
            if !pods.is_empty() {
                return None;
            }
            // A pod that does not start on a Ready Node waits for something like its image.
            let bound = pods_of(view, claim).filter(|it| it.is_reschedulable());
            let since = bound.filter_map(|it| it.status.started.or(it.meta.created)).min();
            let since = since.map_or(initialized, |it| it.max(initialized));
            if planned_pods::has_started_a_pod(view, claim) {
                return Some(Outcome::Succeeded);
            }
            if self.decision.has_passed(since, settings.scheduling_timeout, now) {
                if view.nodes_of(claim).any(|node| node.is_ready()) {
                    return Some(Outcome::Succeeded);
                }
                let name = &claim.meta.name;
                let message = format!("the Node of {name} is not Ready, and has started no pod");
                return Some(failed(Blame::Machine, "NodeNotReady", message, pods));
            }
            // No round is asked for when a pod starts.
            self.decision.requeue.within(RECHECK);
            return None;
        }
        if !self.decision.has_passed(initialized, settings.scheduling_timeout, now) {
            return None;
        }
        match tainted {
            _ if is_static => Some(Outcome::Succeeded),
            // The pods that still wait may tolerate the taint, which only a plan can tell.
            _ if !pods.is_empty() => None,
            Some(message) => Some(failed(Blame::Machine, "UndeclaredTaint", message, pods)),
            None if !planned_pods::successors(view, claim).is_empty() => None,
            None => Some(Outcome::Inconclusive),
        }
    }

    /// Judges the claims whose pods `solution` gives a new node, or none. With `are_refused`, those
    /// are pods that the scheduler keeps off the nodes that they seem to fit.
    pub(super) fn after_solving(mut self, solution: &Solution, are_refused: bool) -> Records {
        let (Solution { plan, index, pods, .. }, at, seen) = (solution, self.at, self.seen);
        let unplaced = plan.unplaced.iter().filter(|it| matches!(it.reason, Reason::NoFit(_)));
        let moved = plan.new_nodes.iter().flat_map(|node| node.pods.iter().copied());
        let displaced = moved.chain(unplaced.map(|it| it.pod)).filter_map(|it| pods.get(it));
        let displaced: HashMap<_, _> = displaced.map(|(pod, _)| (id_of(pod), pod)).collect();
        let in_use: HashSet<_> = plan.placements.iter().map(|it| it.node).collect();
        let mut records = Records::default();
        for (position, (_, solved)) in index.nodes.iter().enumerate() {
            // A claim that has ended since the solve began is judged by its ending.
            let claim = solved.as_ref().and_then(|it| at.view.claim(&it.key()));
            let claim = claim.filter(|it| outcome_pending(it) && !it.meta.is_deleting());
            let is_new = |it: &&Arc<Claim>| {
                seen.recorded.as_ref().is_none_or(|all| !all.contains(&it.meta.uid))
            };
            let Some(claim) = claim.filter(is_new) else { continue };
            let is_idle = !in_use.contains(&position) && !has_workload(at.view, claim);
            let successors = is_idle.then(|| planned_pods::successors(at.view, claim));
            let ids =
                successors.iter().flatten().map(|it| id_of(it)).chain(planned_pods::of(claim));
            let lost: Vec<_> = ids.filter_map(|id| displaced.get(id)).collect();
            if lost.is_empty() {
                continue;
            }
            let names = first_few(&lost.iter().map(|pod| pod.path()).collect::<Vec<_>>(), 3);
            let (name, ids) =
                (&claim.meta.name, lost.iter().map(|pod| id_of(pod).into()).collect());
            let misfit = format!("{name} cannot run {names}, for which it was launched");
            let outcome = match self.tainted(claim) {
                _ if !are_refused && is_taken_by_others(at.view, claim, &lost) => {
                    failed(Blame::OtherPods, "PodsDoNotFit", misfit, ids)
                }
                _ if !is_idle => failed(Blame::Pods, "PodsDoNotFit", misfit, ids),
                Some(message) => failed(Blame::Machine, "UndeclaredTaint", message, ids),
                None if are_refused => {
                    let message = format!("the scheduler keeps {names} off the empty node {name}");
                    failed(Blame::Scheduler, "PodsRefused", message, ids)
                }
                None => failed(Blame::Plan, "PodsDoNotFit", misfit, ids),
            };
            self.record(&mut records, claim, outcome);
        }
        records
    }

    fn tainted(&self, claim: &Claim) -> Option<String> {
        let catalogue = claim.pool_key().and_then(|key| self.supply.catalogues.get(&key));
        let taint = undeclared_taints(self.at.view, claim, catalogue).next()?;
        Some(format!(
            "the Node of {} has the taint {taint}, which its pool lists neither in taints nor in startupTaints",
            claim.meta.name
        ))
    }

    fn backoff<'r>(&self, records: &'r mut Records, pool: &Key) -> &'r mut LaunchBackoff {
        let current = || self.seen.backoffs.get(pool).cloned().unwrap_or_default();
        records.backoffs.entry(pool.clone()).or_insert_with(current)
    }

    fn record(&mut self, records: &mut Records, claim: &Arc<Claim>, outcome: Outcome) {
        let (Snapshot { view, now, .. }, mut meta) = (self.at, claim.meta.clone());
        meta.annotations.remove(keys::PLANNED_PODS);
        if !matches!(&outcome, Outcome::Failed(it) if it.blame.leaves_node_in_use()) {
            meta.annotations.remove(keys::PLANNED_WORKLOADS);
        }
        let pool = claim.pool_key().filter(|key| self.seen.backoffs.contains_key(key));
        match (outcome, pool) {
            (Outcome::Succeeded, Some(pool)) => self.backoff(records, &pool).note_success(now),
            (Outcome::Failed(failure), Some(pool)) => {
                if failure.blame.leaves_node_in_use() {
                    let kept = planned_pods::of(claim)
                        .filter(|id| !failure.pods.iter().any(|it| it == id));
                    planned_pods::store(&mut meta, kept);
                } else if !claim.meta.is_deleting() && !meta.annotations.contains(keys::FAILURE) {
                    meta.annotations.set(keys::FAILURE, PODS_NOT_SCHEDULED);
                    let event = Event::warning(claim, failure.reason, &failure.message);
                    self.decision.events.push(event);
                }
                let has_unused = view.claims_in(&pool).any(|it| planned_pods::is_unused(view, it));
                let backoff = self.backoff(records, &pool);
                backoff.note_failure(failure, has_unused, now);
                for pod in planned_pods::successors(view, claim) {
                    backoff.note_thrown_out(pod, now);
                }
            }
            _ => {}
        }
        records.claims.push((claim.clone(), meta));
    }
}

/// Whether the scheduler has given at least half the room of the `lost` pods to other pods.
fn is_taken_by_others(view: &View, claim: &Claim, lost: &[&&Arc<Pod>]) -> bool {
    let planned: HashSet<_> = planned_pods::of(claim).collect();
    let (mut taken, mut wanted) = (Resources::new(), Resources::new());
    let others =
        pods_of(view, claim).filter(|it| it.is_reschedulable() && !planned.contains(id_of(it)));
    others.for_each(|pod| taken.add(&pod.spec.requests));
    lost.iter().for_each(|pod| wanted.add(&pod.spec.requests));
    ["cpu", "memory"].iter().any(|name| {
        let wanted = wanted.amount(name).as_f64();
        wanted > 0.0 && 2.0 * taken.amount(name).as_f64() >= wanted
    })
}

fn failed(blame: Blame, reason: &'static str, message: String, pods: Vec<String>) -> Outcome {
    Outcome::Failed(Failure { blame, reason, message, pods, offering: None })
}

/// The failure of a claim that launch gave up, or that anyone deleted while it `was_needed`.
fn ending(claim: &Claim, pods: Vec<String>, was_needed: bool) -> Option<Failure> {
    let given_up = claim.meta.annotations.get(keys::FAILURE);
    if is_sold_out(claim) || given_up == Some(CALLED_OFF) || given_up.is_none() && !was_needed {
        return None;
    }
    let stages = [Stage::Launched, Stage::Registered, Stage::Initialized];
    let missed = stages.into_iter().find(|stage| !claim.has_reached(*stage));
    let (reason, what) = match missed.filter(|_| given_up.is_some()) {
        Some(Stage::Launched) => ("LaunchFailed", "did not launch"),
        Some(Stage::Registered) => ("RegistrationFailed", "did not register"),
        Some(Stage::Initialized) => ("InitializationFailed", "did not initialize"),
        None => ("ClaimDeleted", "was deleted before it was of use"),
    };
    let id = claim.provider_id().map(|id| format!(" ({id})")).unwrap_or_default();
    let cause = missed.and_then(|stage| claim.stage(stage)?.message.as_deref()).or(given_up);
    let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
    let message = format!("{}{id} {what}{cause}", claim.meta.name);
    let offering = tried_offering(claim).filter(|_| given_up.and(missed).is_some());
    Some(Failure { blame: Blame::Machine, reason, message, pods, offering })
}
