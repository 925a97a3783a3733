//! The cluster-wide pass that searches for moves and proposes them.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use lifecycle_api::{Claim, Pod, Protection, Stage, keys};
use lifecycle_core::{Patch, text::one_line};
use scheduling::consolidate::{Candidate, Consolidation, Fleet, Move, Stay, consolidate};
use tokio::time::Instant;

use super::{
    choose::{self, Readiness, Timers},
    consolidator::{Consolidator, Memory},
    observe::MAX_AGE,
};
use crate::{
    Error, clock,
    hash::HashSet,
    rules::{
        has_workload,
        moves::StoredMove,
        planned_pods::outcome_pending,
        replacement::{REFUSED, awaited},
    },
    runtime::{ClaimUpdate, Event, Requeue, Snapshot, metrics, report},
    simulation::{
        fleet::{FleetSimulation, Limits, NO_PRICE},
        on_blocking_thread,
    },
    supply::Supply,
};

/// How long a search may be put off because some nodes' timers are about to end.
const MAX_POSTPONEMENT: Duration = Duration::from_secs(30);
/// Searches take at most about one part in this many of the time.
const DUTY: u32 = 20;
/// How many claims get a new `joiner/unconsolidatable` in one pass.
const MAX_NOTES: usize = 20;
/// How old the prices may be in a move's last check. Moves that are checked
/// together share one reading.
const FRESH: Duration = Duration::from_secs(2);
/// How soon a search follows one whose moves were not all begun.
const RETRY: Duration = Duration::from_secs(1);

/// The moves that need no node of `finishing`, and those of its nodes that should go once their Jobs
/// have finished. A Job counts as needing room, because more like it tend to come.
pub(super) fn search_around_jobs(
    mut fleet: Fleet,
    finishing: Vec<Candidate>,
) -> (Consolidation, Vec<usize>) {
    if finishing.is_empty() {
        return (consolidate(fleet), Vec::new());
    }
    let mut whole = fleet.clone();
    whole.candidates.extend(finishing.iter().cloned());
    whole.candidates.sort_by_key(|it| it.node);
    let found = consolidate(whole);
    let going = found.moves.iter().flat_map(|it| &it.removed).chain(&found.later).copied();
    let closed: Vec<_> = going.filter(|&node| finishing.iter().any(|it| it.node == node)).collect();
    if closed.is_empty() {
        return (found, closed);
    }
    closed.iter().for_each(|&node| fleet.problem.nodes[node].takes_pods = false);
    (consolidate(fleet), closed)
}

impl Consolidator<'_> {
    pub(in super::super) async fn current_supply(&self) -> Supply {
        self.fetch_catalogues(FRESH).await;
        self.disruptor.context.snapshot(|at| self.supply(at))
    }

    pub(super) async fn pass(&self) -> Result<Requeue, Error> {
        let (context, memory) = (self.disruptor.context, &mut *self.passes.lock().await);
        let pause = self.paused_until.lock().saturating_duration_since(Instant::now());
        if !pause.is_zero() {
            return Ok(Requeue::After(pause));
        }
        if self.is_dirty.swap(false, Ordering::Relaxed) {
            memory.searched = None;
        }
        self.discard_orphans().await?;
        let Readiness { timers, is_early, is_moving, mut requeue } = context.snapshot(|at| {
            let known = self.disruptor.memory.lock();
            choose::readiness(at, |key| known.get(key)?.last_pod_event)
        });
        // Prices, budgets' windows and protections that end cause no watch event.
        requeue.within(MAX_AGE);
        if is_moving {
            return Ok(requeue);
        }
        if timers.budgets.values().all(|budget| *budget == 0) {
            let is_draining = |it: &Arc<Claim>| StoredMove::of(it).is_some();
            if !context.cluster.view().claims().any(is_draining) {
                self.close(HashSet::default()).await;
            }
            return Ok(requeue);
        }
        let since = *memory.postponed_since.get_or_insert_with(Instant::now);
        if is_early && since.elapsed() < MAX_POSTPONEMENT {
            return Ok(requeue);
        }
        memory.postponed_since = None;
        let has_new_prices = self.fetch_catalogues(MAX_AGE).await;
        if has_new_prices || memory.searched.as_ref() != Some(&timers) {
            memory.searched = None;
            let is_lasting = self.search(&timers, memory, &mut requeue).await?;
            memory.searched = is_lasting.then_some(timers);
        }
        self.write_notes(memory).await;
        if !memory.notes.is_empty() {
            requeue.within(Duration::from_secs(5));
        }
        Ok(requeue)
    }

    /// Returns whether a search of the same objects would find the same at any later time.
    async fn search(
        &self,
        timers: &Timers,
        memory: &mut Memory,
        requeue: &mut Requeue,
    ) -> Result<bool, Error> {
        let context = self.disruptor.context;
        let began = Instant::now();
        let mut simulation = context.snapshot(|at| {
            let limits = Limits {
                budget: &|pool| timers.budgets.get(&pool.key()).copied().unwrap_or(0),
                is_changing: &|claim| timers.changing.contains(&claim.key()),
                removes_empty: false,
            };
            let mut supply = self.supply(at);
            let paused =
                timers.paused.iter().map(|key| (key.clone(), "its moves are paused".into()));
            supply.excluded.extend(paused);
            FleetSimulation::new(at, &supply, &limits)
        });
        let prepared = began.elapsed();
        self.keep_group_minimums(&mut simulation).await?;
        memory.count += 1;
        simulation.fleet.pass = memory.count;
        let (fleet, began) = (std::mem::take(&mut simulation.fleet), Instant::now());
        let (candidates, now) = (fleet.candidates.len(), clock::now());
        let is_timed = |pod: &Arc<Pod>| matches!(pod.protection(now), Protection::Active(Some(_)));
        let is_lasting = !simulation
            .holds
            .iter()
            .any(|(node, _)| fleet.problem.nodes[*node].pods.iter().any(is_timed));
        let finishing = std::mem::take(&mut simulation.finishing);
        let (found, closed) =
            on_blocking_thread(move || search_around_jobs(fleet, finishing)).await?;
        let took = prepared + began.elapsed();
        metrics::consolidation_searched(took, candidates);
        *self.paused_until.lock() = Instant::now() + (took * DUTY).min(MAX_AGE);

        self.note(&simulation, &found, memory);
        for (node, stay) in &found.stays {
            let key = simulation.claim(*node).and_then(|claim| claim.pool_key());
            let pool = key.and_then(|key| context.cluster.view().pool(&key).cloned());
            if let (Stay::Unbalanced(score), Some(pool)) = (stay, pool) {
                metrics::move_judged(&pool, "rejected", Some(*score));
            }
        }
        let going = found.later.iter().chain(&simulation.empty).chain(&simulation.spare);
        let going = going.filter(|_| !found.moves.is_empty()).chain(&closed);
        let names = going.filter_map(|&node| simulation.node_name(node)).map(String::from);
        self.close(names.collect()).await;
        if !found.moves.is_empty() && !self.propose(&simulation, &found.moves).await {
            requeue.within(RETRY);
            return Ok(false);
        }
        Ok(is_lasting)
    }

    /// Returns false if one of the moves could not begin.
    async fn propose(&self, simulation: &FleetSimulation, moves: &[Move]) -> bool {
        let (disruptor, context) = (self.disruptor, self.disruptor.context);
        let names = &mut fastrand::Rng::new();
        let commands =
            moves.iter().filter_map(|it| Some((it, choose::command(simulation, it, names)?)));
        let mut commands: Vec<_> = commands.collect();
        // A dry run logs each claim only now and then.
        let is_news = |it: &Arc<Claim>| disruptor.reported.wait(&it.key()).is_none();
        commands.retain(|(_, (it, _))| !context.settings.dry_run || it.claims.iter().any(is_news));
        let begun =
            disruptor.propose(commands.iter().map(|(_, (it, _))| it.clone()).collect()).await;
        for (chosen, (command, summary)) in &commands {
            if !command.move_id().is_some_and(|id| begun.contains(id)) {
                continue;
            }
            if context.settings.dry_run {
                tracing::info!("would {summary}");
                continue;
            }
            tracing::info!("consolidation will {summary}");
            for claim in &command.claims {
                let message = format!("Consolidation will {summary}");
                context.events.publish(Event::normal(claim, "ConsolidationCandidate", message));
            }
            for key in command.pools() {
                let Some(pool) = context.cluster.view().pool(&key).cloned() else { continue };
                let score = chosen.scores.get(&key).copied();
                metrics::move_judged(&pool, "approved", score);
                if let Some(score) = score {
                    let message = format!("The move scores {score:.2}, and will {summary}");
                    context.events.publish(Event::normal(&pool, "ConsolidationApproved", message));
                }
            }
        }
        context.settings.dry_run || begun.len() == commands.len()
    }

    async fn close(&self, nodes: HashSet<String>) {
        let mut candidates = self.disruptor.candidates.lock().await;
        if std::mem::replace(&mut candidates.of_consolidation, nodes) != candidates.of_consolidation
        {
            drop(candidates);
            self.disruptor.close_candidates(Default::default()).await;
        }
    }

    /// Deletes a replacement that provisioning created just as its move was undone.
    async fn discard_orphans(&self) -> Result<(), Error> {
        let find = |at: Snapshot<'_>| -> Vec<_> {
            let is_new = |it: &&Arc<Claim>| {
                it.meta.annotations.contains(keys::PRICE_CEILING)
                    && outcome_pending(it)
                    && !it.has_reached(Stage::Initialized)
                    && !has_workload(at.view, it)
            };
            let mut new: Vec<_> = at.our_claims().filter(is_new).cloned().collect();
            if !new.is_empty() {
                let awaited = awaited(at.view, at.now);
                new.retain(|it| !awaited.contains(&it.key()));
            }
            new
        };
        for claim in self.disruptor.context.snapshot(find) {
            let update = &mut ClaimUpdate::new(self.disruptor.context, claim);
            self.disruptor.delete_failed(update, REFUSED).await?;
        }
        Ok(())
    }

    /// Keeps for `explain` what only a process with the catalogue knows.
    fn note(&self, simulation: &FleetSimulation, found: &Consolidation, memory: &mut Memory) {
        let priced = simulation
            .holds
            .iter()
            .map(|(node, why)| (*node, (why == NO_PRICE).then(|| why.clone())));
        let stays =
            found.stays.iter().map(|(node, why)| (*node, Some(one_line(&why.to_string(), 500))));
        let going = found.later.iter().map(|node| (*node, None));
        for (node, why) in priced.chain(stays).chain(going) {
            let Some(claim) = simulation.claim(node) else { continue };
            if claim.meta.annotations.get(keys::UNCONSOLIDATABLE) == why.as_deref() {
                memory.notes.remove(&claim.key());
            } else if !self.disruptor.context.settings.dry_run {
                memory.notes.insert(claim.key(), why);
            }
        }
    }

    async fn write_notes(&self, memory: &mut Memory) {
        let context = self.disruptor.context;
        let notes: Vec<_> = memory.notes.extract_if(|_, _| true).take(MAX_NOTES).collect();
        for (key, why) in notes {
            let Some(stored) = context.our_claim(&key).filter(|it| StoredMove::of(it).is_none())
            else {
                continue;
            };
            let mut meta = stored.meta.clone();
            meta.annotations.remove(keys::UNCONSOLIDATABLE);
            if let Some(why) = why {
                context.events.publish(Event::normal(&stored, "Unconsolidatable", &why));
                meta.annotations.set(keys::UNCONSOLIDATABLE, why);
            }
            if let Err(error) =
                context.api.update_claim_metadata(&stored, &meta, Patch::new()).await
            {
                report("disruption", &key, &error);
            }
        }
    }
}
