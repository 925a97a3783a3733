//! Performs what `step` decides for a move.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cluster_state::Kind;
use futures::future::{join_all, try_join_all};
use lifecycle_api::{Claim, DisruptionReason};
use lifecycle_core::{Condition, ConditionStatus, Patch, text::one_line};

use super::{
    super::{fit, only_node, perform::REFUSED, replacement::CONDITION},
    Consolidator,
    step::{self, Action, Members, Observed},
};
use crate::{
    Error, clock,
    hash::HashMap,
    rules::{
        moves::{MOVED_WORKLOADS, MovedWorkloads},
        pause::{self, Failure, Pause},
        pods_of,
        replacement::CALLED_OFF,
    },
    runtime::{ClaimUpdate, Event, Requeue, Snapshot, metrics, report},
    simulation::Demand,
};

/// How old the prices and the unwatched kinds may be in the last check. Moves that are checked
/// together share one reading.
const FRESH: Duration = Duration::from_secs(2);

impl Consolidator<'_> {
    pub(super) async fn reconcile_move(&self, id: String) -> Result<Requeue, Error> {
        let (disruptor, context) = (self.disruptor, self.disruptor.context);
        // The pass holds this lock until it has marked every claim of a move.
        drop(disruptor.choosing.lock().await);
        let (mut seen, mut outcome) = (Observed::default(), Ok(()));
        loop {
            let (members, decision) = context.snapshot(|at| {
                let members = Members::of(at, &id);
                let decision = step::decide(at, &members, &seen);
                (members, decision)
            });
            let Some(action) = decision.action else { return outcome.map(|()| decision.requeue) };
            outcome = match action {
                Action::ListClaims => {
                    let kinds = context.versions().into_iter().map(Kind::Claim);
                    try_join_all(kinds.map(|kind| context.watches.refresh(kind))).await?;
                    seen.has_listed_claims = true;
                    Ok(())
                }
                Action::Taint(claim, node) => {
                    let update = &mut ClaimUpdate::new(context, claim);
                    let condition = Condition::new(CONDITION, ConditionStatus::True);
                    let condition = condition.because("Underutilized", "Underutilized");
                    update.claim.set_condition(condition, clock::now());
                    disruptor.taint(update, &node).await
                }
                Action::ReadFresh => self.read_fresh(&members, &mut seen).await,
                Action::Check(new) => {
                    seen.checked.insert(new.key(), disruptor.check(&new).await.wanted);
                    Ok(())
                }
                Action::Simulate => self.simulate(&mut seen).await,
                Action::Commit => match self.commit(&members).await {
                    Ok(()) => return self.finish(&id).await,
                    failed => failed,
                },
                Action::Finish => return self.finish(&id).await,
                Action::Undo { why, backs_off, discard } => {
                    return self.undo(&members, &why, backs_off, discard).await;
                }
            };
            match outcome {
                Err(error) if error.is_outdated() => return Err(error),
                Err(ref error) => seen.error = Some(error.to_string()),
                Ok(()) => {}
            }
        }
    }

    async fn read_fresh(&self, members: &Members, seen: &mut Observed) -> Result<(), Error> {
        let (mut fresh, mut replacements) = (HashMap::default(), members.replacements());
        for claim in members.live() {
            let view = || self.disruptor.context.cluster.view();
            let name = only_node(&view(), claim).map(|it| it.meta.name.clone());
            let name = name.unwrap_or_else(|| claim.status.node_name.clone());
            let read = self.disruptor.read_fresh(&name, std::mem::take(&mut replacements));
            fresh.insert(claim.key(), read.await?);
        }
        seen.fresh = Some(fresh);
        Ok(())
    }

    async fn simulate(&self, seen: &mut Observed) -> Result<(), Error> {
        self.list_further_kinds(FRESH).await?;
        self.fetch_catalogues(FRESH).await;
        let (supply, simulation) = self.disruptor.context.snapshot(|at| {
            let mut simulation = fit::simulation_of(at, Demand::all(at));
            simulation.problem.nodes.iter_mut().for_each(|node| {
                let stored = node.name.as_ref().and_then(|name| at.view.node(name));
                node.takes_pods &= !node.is_initialized || stored.is_some_and(|it| it.is_ready());
            });
            (self.supply(at), simulation)
        });
        seen.fit = Some((supply, simulation.run().await?.into()));
        Ok(())
    }

    async fn commit(&self, members: &Members) -> Result<(), Error> {
        let (is_replaced, context) = (!members.replacements().is_empty(), self.disruptor.context);
        for key in members.live().filter_map(|it| it.pool_key()).collect::<BTreeSet<_>>() {
            let found = context.snapshot(|Snapshot { view, now, .. }| {
                let (pool, own) = (
                    view.pool(&key)?,
                    members.live().filter(|it| it.pool_key().as_ref() == Some(&key)),
                );
                let moved =
                    MovedWorkloads::with(view, pool, own.flat_map(|it| pods_of(view, it)), now);
                Some((moved, Pause::of_pool(&pause::MOVES, view, pool)))
            });
            let Some((moved, pause)) = found else { continue };
            context.store(&key, &MOVED_WORKLOADS, Some(moved)).await?;
            // A move that bought nothing does not show that replacements work again.
            if is_replaced || pause.is_none_or(|it| !it.reason.is_lasting()) {
                self.disruptor.set_pause(&key, &pause::MOVES, None).await;
            }
        }
        let Some((stored, part)) = members.0.last() else { return Ok(()) };
        let (mut wanted, mut part) = (Claim::clone(stored), part.clone());
        part.is_validated = true;
        part.store(&mut wanted);
        let api = &self.disruptor.context.api;
        api.update_claim_metadata(stored, &wanted.meta, Patch::new().locked()).await.map(drop)
    }

    /// Deletes the leader last, because it holds the record that the others may be deleted.
    async fn finish(&self, id: &str) -> Result<Requeue, Error> {
        let (disruptor, context) = (self.disruptor, self.disruptor.context);
        let members = context.snapshot(|at| Members::of(at, id));
        let (is_replaced, mut claims) = (!members.replacements().is_empty(), members.live());
        let Some(leader) = claims.next_back() else { return Ok(Requeue::Never) };
        let delete = async |claim: &Arc<Claim>| {
            let reason = DisruptionReason::Underutilized;
            let update = &mut ClaimUpdate::new(context, claim.clone());
            disruptor
                .delete(update, metrics::disruption_reason(claim, reason, is_replaced))
                .await?;
            let node = only_node(&context.cluster.view(), claim).cloned();
            disruptor.report_terminating(claim, node.as_deref(), reason);
            Ok::<_, Error>(())
        };
        join_all(claims.map(&delete)).await.into_iter().collect::<Result<(), _>>()?;
        delete(leader).await?;
        metrics::move_decided(leader, members.size(), is_replaced);
        Ok(Requeue::Never)
    }

    /// The back-off is stored first, so that a crash at any later point buys no further machine.
    async fn undo(
        &self,
        members: &Members,
        why: &str,
        backs_off: bool,
        discard: Vec<Arc<Claim>>,
    ) -> Result<Requeue, Error> {
        let (disruptor, context) = (self.disruptor, self.disruptor.context);
        let is_replaced = !members.replacements().is_empty();
        let failure =
            if is_replaced { Failure::MoveReplacementsUnused } else { Failure::MoveUndone };
        for key in members.live().filter_map(|it| it.pool_key()).filter(|_| backs_off) {
            disruptor.set_pause(&key, &pause::MOVES, Some((failure, why))).await;
        }
        // A validated move that lacks a claim would be finished.
        if let Some((stored, part)) = members.0.last().filter(|(_, it)| it.is_validated) {
            let (mut wanted, mut part) = (Claim::clone(stored), part.clone());
            part.is_validated = false;
            part.store(&mut wanted);
            context.api.update_claim_metadata(stored, &wanted.meta, Patch::new().locked()).await?;
        }
        for new in discard {
            match disruptor.discard(new.clone(), if backs_off { REFUSED } else { CALLED_OFF }).await
            {
                Err(error) if error.is_outdated() => return Err(error),
                // The old nodes must not stay tainted because of this.
                Err(error) => report("disruption", &new.key(), &error),
                Ok(()) => {}
            }
        }
        let message =
            format!("the node stays, because its move was undone: {}", one_line(why, 900));
        for claim in members.live() {
            let Some(current) = context.our_claim(&claim.key()) else { continue };
            disruptor.restore(&mut ClaimUpdate::new(context, current)).await?;
            context.events.publish(Event::normal(claim, "ConsolidationRejected", &message));
            tracing::info!(claim = claim.meta.name, "{message}");
        }
        metrics::move_undone(members.size(), is_replaced);
        Ok(Requeue::Never)
    }
}
