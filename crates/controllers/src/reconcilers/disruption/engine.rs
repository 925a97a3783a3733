//! Carries out commands: performs what `step` decides, and waits for the changes that matter.

use std::sync::Arc;

use cluster_state::Kind;
use futures::future::{join_all, try_join_all};
use lifecycle_api::{Claim, Disruption, Key, Node, keys};
use lifecycle_core::{Condition, ConditionStatus, Patch, merge, text::one_line};
use tokio::time::Instant;

use super::{
    command::Command,
    consolidation::Consolidator,
    disruptor::Disruptor,
    fit::{self, Fit},
    step::{self, Action, Fresh, Observed},
    undo::{BackoffScope, Undo},
    waiters::Awaited,
};
use crate::{
    Error, clock,
    rules::{
        delete_first::{DELETIONS, Deletions},
        generations::generations,
        moves::{MOVED_WORKLOADS, MovedWorkloads, StoredMove},
        only_node,
        pause::{self, Failure, Pause},
        pods_of,
        replacement::{CALLED_OFF, REFUSED},
    },
    runtime::{ClaimUpdate, Context, Event, Requeue, Snapshot, metrics, report},
};

const CONDITION: &str = "DisruptionReason";

pub(super) struct Engine<'a> {
    context: &'a Context,
    disruptor: &'a Disruptor<'a>,
    consolidator: &'a Consolidator<'a>,
    /// The last simulation, and when it began.
    last_fit: tokio::sync::Mutex<Option<(Instant, Arc<Fit>)>>,
}

impl<'a> Engine<'a> {
    pub(super) fn new(disruptor: &'a Disruptor<'a>, consolidator: &'a Consolidator<'a>) -> Self {
        Self { context: disruptor.context, disruptor, consolidator, last_fit: Default::default() }
    }

    /// Goes on with the command of the claim `key`.
    pub(super) async fn run(&self, key: &Key, mut seen: Observed) -> Result<Requeue, Error> {
        let (context, mut requeue, mut outcome) = (self.context, Requeue::Never, Ok(()));
        while let Some(claim) = context.our_claim(key) {
            let found = context.snapshot(|at| {
                let command = Command::of(at, &claim)?;
                let decision = self.leads(at, key, &command, &seen).then(|| {
                    let cloud = &self.disruptor.cloud.info;
                    let launch = cloud.launch_context_of(at.view, &claim);
                    seen.own = self.disruptor.remembered(&launch, &claim);
                    step::decide(at, cloud, &command, &seen)
                });
                Some((decision, command))
            });
            let (action, command) = match found {
                // This also clears what Karpenter leaves when it stops in the middle of a disruption.
                None => return self.restore(claim).await.map(|()| Requeue::Never),
                Some((None, _)) => break,
                Some((Some(decision), command)) => {
                    requeue.merge(decision.requeue);
                    let Some(action) = decision.action else { break };
                    (action, command)
                }
            };
            outcome = match action {
                Action::ListClaims => {
                    let kinds = context.versions().into_iter().map(Kind::Claim);
                    try_join_all(kinds.map(|kind| context.watches.refresh(kind))).await?;
                    seen.has_listed_claims = true;
                    Ok(())
                }
                Action::Taint => self.taint(&command).await.map(|()| seen.has_tainted = true),
                Action::ReadFresh => self.read_fresh(&command, &mut seen).await,
                Action::Check(new) => {
                    let decision = self.disruptor.check(&new).await;
                    if decision.wanted.is_drift_unknown {
                        requeue.merge(decision.requeue);
                    }
                    seen.checked.insert(new.key(), decision.wanted);
                    Ok(())
                }
                Action::ReadPrices => {
                    seen.prices = Some(self.consolidator.current_supply().await);
                    Ok(())
                }
                Action::Simulate => self.simulate().await.map(|it| seen.fit = Some(it)),
                Action::RecordDeletion => {
                    self.record_deletion(&claim).await.map(|()| seen.has_recorded = true)
                }
                Action::RecordMove => {
                    self.record_move(&command).await.map(|()| seen.has_recorded = true)
                }
                Action::AskAgain(requests) => return self.ask_again(requests).await,
                Action::Delete => return self.delete(&command).await,
                Action::Undo(undo) => return self.undo(&command, undo).await,
            };
            match &outcome {
                Err(error) if error.is_outdated() => break,
                Err(error) => seen.error = Some(error.to_string()),
                Ok(()) => {}
            }
        }
        outcome.map(|()| requeue)
    }

    /// Whether the reconcile of `key` decides for the command. It also says which changes must wake
    /// that claim, under the same lock of the cache as the decision, so that none is missed.
    fn leads(&self, at: Snapshot<'_>, key: &Key, command: &Command, seen: &Observed) -> bool {
        let Disruptor { waiters, claims, storing, .. } = self.disruptor;
        let Some(last) = command.live().next_back().map(|it| it.key()) else { return false };
        if command.is_move() && storing.lock().as_deref() == command.move_id() {
            return false;
        }
        if last != *key {
            waiters.add(key, [Awaited::Claim(last.clone())]);
            claims.now(last);
            return false;
        }
        let hosts = seen.fit.iter().flat_map(|fit| fit.hosts_of(command));
        let all = command.claims.iter().map(|it| it.key()).chain(command.replacements());
        let all = all.chain(hosts).filter(|it| at.view.claim(it).is_some());
        waiters.add(key, all.map(Awaited::Claim));
        waiters.add(key, command.is_move().then_some(Awaited::PodBudgets));
        true
    }

    async fn taint(&self, command: &Command) -> Result<(), Error> {
        let (context, reason) = (self.context, format!("{:?}", command.reason));
        for claim in command.live() {
            let Some(stored) = only_node(&context.cluster.view(), claim).cloned() else { continue };
            let mut node = Node::clone(&stored);
            merge::add_missing(&mut node.taints, &[keys::disrupted_taint()]);
            context.api.update_node(&stored, &node).await?;
            let mut update = ClaimUpdate::new(context, claim.clone());
            let condition = Condition::new(CONDITION, ConditionStatus::True);
            update.claim.set_condition(condition.because(&reason, &reason), clock::now());
            update.save().await?;
        }
        Ok(())
    }

    async fn read_fresh(&self, command: &Command, seen: &mut Observed) -> Result<(), Error> {
        let (context, mut fresh) = (self.context, Vec::new());
        for claim in command.live() {
            let name = only_node(&context.cluster.view(), claim).map(|it| it.meta.name.clone());
            let name = name.unwrap_or_else(|| claim.status.node_name.clone());
            let pods = context.watches.read_pods_on(&name).await?;
            fresh.push((claim.key(), Fresh { node: context.api.read_node(&name).await?, pods }));
        }
        for key in command.replacements() {
            let cached = context.cluster.view().claim(&key).cloned();
            match (context.api.read_claim(&key).await, cached) {
                (Ok(new), _) if new.status.node_name.is_empty() => {}
                (Ok(new), _) => context.refresh_nodes_of(&new).await?,
                (Err(error), _) if error.code() != Some(404) => return Err(error),
                (_, Some(new)) => context.cluster.observe_gone(Kind::Claim(key.version), &new.meta),
                (_, None) => {}
            }
        }
        seen.fresh.extend(fresh);
        Ok(())
    }

    /// Callers that wait together share one simulation, which begins after each of them asked.
    async fn simulate(&self) -> Result<Arc<Fit>, Error> {
        let asked = Instant::now();
        let mut last = self.last_fit.lock().await;
        if let Some((_, fit)) = last.as_ref().filter(|(began, _)| *began > asked) {
            return Ok(fit.clone());
        }
        let began = Instant::now();
        let fit = Arc::new(Fit::from(self.context.snapshot(fit::simulation).run().await?));
        Ok(last.insert((began, fit)).1.clone())
    }

    async fn ask_again(&self, requests: Vec<(Arc<Claim>, Disruption)>) -> Result<Requeue, Error> {
        for (claim, disruption) in requests {
            let mut update = ClaimUpdate::new(self.context, claim);
            update.claim.set_disruption(Some(&disruption));
            update.save_metadata_if_current().await?;
        }
        Ok(Requeue::Never)
    }

    async fn record_deletion(&self, claim: &Claim) -> Result<(), Error> {
        let edited = self.context.snapshot(|Snapshot { view, now, .. }| {
            let pool = view.pool(&claim.pool_key()?)?;
            Some((pool.key(), Deletions::with(view, pool, claim, now)))
        });
        let Some((pool, deletions)) = edited else { return Ok(()) };
        self.context.store(&pool, &DELETIONS, Some(deletions)).await
    }

    async fn record_move(&self, command: &Command) -> Result<(), Error> {
        for key in command.pools() {
            let moved = self.context.snapshot(|Snapshot { view, now, .. }| {
                let own = command.live().filter(|it| it.pool_key().as_ref() == Some(&key));
                let pods = own.flat_map(|it| pods_of(view, it));
                Some(MovedWorkloads::with(view, view.pool(&key)?, pods, now))
            });
            self.context.store(&key, &MOVED_WORKLOADS, moved).await?;
        }
        self.set_validated(command, true).await
    }

    async fn set_validated(&self, command: &Command, is_validated: bool) -> Result<(), Error> {
        let leader = command.leader().filter(|(_, part)| part.is_validated != is_validated);
        let Some((claim, part)) = leader else { return Ok(()) };
        let mut update = ClaimUpdate::new(self.context, claim.clone());
        StoredMove { is_validated, ..part.clone() }.store(&mut update.claim);
        update.save_metadata_if_current().await
    }

    /// Deletes the leader last, because it holds the record that the others may be deleted.
    async fn delete(&self, command: &Command) -> Result<Requeue, Error> {
        let (context, reason, mut claims) = (self.context, command.reason, command.live());
        let is_replaced = !command.replacements().is_empty();
        let Some(leader) = claims.next_back() else { return Ok(Requeue::Never) };
        let delete = async |claim: &Arc<Claim>| {
            let node = only_node(&context.cluster.view(), claim).cloned();
            let label = metrics::disruption_reason(claim, reason, is_replaced);
            self.disruptor.delete(&mut ClaimUpdate::new(context, claim.clone()), label).await?;
            let event = claim.version.pick("DisruptionTerminating", "DeprovisioningTerminating");
            let message = format!("Disrupting Node: {reason:?}");
            context.events.publish(Event::normal(claim, event, &message));
            node.inspect(|it| context.events.publish(Event::normal(it, event, &message)));
            Ok::<_, Error>(())
        };
        join_all(claims.map(&delete)).await.into_iter().collect::<Result<(), _>>()?;
        delete(leader).await?;
        metrics::disruption_decided(leader, reason, command.size(), is_replaced);

        let mut pools = command.pools();
        pools.extend(command.planned_claims().map(|it| it.pool_key()));
        // A command that bought nothing does not show that replacements work again.
        pools.retain(|key| {
            let view = context.cluster.view();
            let pause = view.pool(key).and_then(|it| Pause::of_pool(&pause::MOVES, &view, it));
            is_replaced || pause.is_some_and(|it| command.is_move() && !it.reason.is_lasting())
        });
        for key in pools {
            self.disruptor.set_pause(&key, pause::after(reason), None).await;
        }
        Ok(Requeue::Never)
    }

    /// The back-off is stored first, so that a crash at any later point buys no further machine.
    async fn undo(&self, command: &Command, undo: Undo) -> Result<Requeue, Error> {
        let (context, reason) = (self.context, command.reason);
        let Some(last) = command.live().next_back() else { return Ok(Requeue::Never) };
        self.back_off(command, last, &undo).await?;
        // A validated move that lacks a claim would be finished.
        self.set_validated(command, false).await?;
        let failure = if undo.scope == BackoffScope::Nothing { CALLED_OFF } else { REFUSED };
        for new in undo.discard {
            let update = &mut ClaimUpdate::new(context, new);
            match self.disruptor.delete_failed(update, failure).await {
                Err(error) if error.is_outdated() => return Err(error),
                // The old nodes must not stay tainted because of this.
                Err(error) => report("disruption", &update.claim.key(), &error),
                Ok(()) => {}
            }
        }
        let why = one_line(&undo.why, 900);
        for claim in command.live().filter_map(|it| context.our_claim(&it.key())) {
            let (event, message) = match command.is_move() {
                true => ("ConsolidationRejected", "the node stays, because its move was undone"),
                false => (
                    claim.version.pick("DisruptionBlocked", "DeprovisioningBlocked"),
                    "the node stays",
                ),
            };
            tracing::info!(claim = claim.meta.name, "{message}: {why}");
            let event = Event::normal(&claim, event, format!("{message}: {why}"));
            context.events.publish(event.about("undone"));
            self.restore(claim).await?;
        }
        let is_replaced = !command.replacements().is_empty();
        metrics::disruption_undone(last, reason, command.size(), is_replaced);
        Ok(Requeue::Never)
    }

    async fn back_off(
        &self,
        command: &Command,
        last: &Arc<Claim>,
        undo: &Undo,
    ) -> Result<(), Error> {
        let Undo { scope, pools, why, .. } = undo;
        let mut update = ClaimUpdate::new(self.context, last.clone());
        match *scope {
            BackoffScope::Nothing => {}
            BackoffScope::Claim => self.context.snapshot(|Snapshot { view, now, .. }| {
                let Some(pool) = last.pool_key().and_then(|key| view.pool(&key)) else { return };
                let (held, failure) =
                    (Pause::of_claim(view, pool, last), Failure::ReplacementBlocked);
                let next = Pause::after(held, failure, why, generations(view, pool), now);
                pause::REPLACEMENTS.set(&mut update.claim.meta, Some(&next));
            }),
            BackoffScope::Pool(failure) => {
                let why = match command.is_move() {
                    true => why.clone(),
                    false => format!("the node of {} stays: {why}", last.meta.name),
                };
                for key in pools {
                    let record = pause::after(command.reason);
                    self.disruptor.set_pause(key, record, Some((failure, &why))).await;
                }
            }
        }
        update.save().await
    }

    /// Removes the taint, the condition and the annotations, where they are present.
    async fn restore(&self, claim: Arc<Claim>) -> Result<(), Error> {
        let context = self.context;
        let mut nodes: Vec<_> = context.cluster.view().nodes_of(&claim).cloned().collect();
        nodes.retain(|node| node.has_taint(keys::DISRUPTED) && !node.meta.is_deleting());
        for stored in nodes {
            // Termination sets the same taint, and the cache may not show the claim's deletion yet.
            if context.api.read_claim(&claim.key()).await?.meta.is_deleting() {
                return Ok(());
            }
            let mut node = Node::clone(&stored);
            node.taints.retain(|taint| taint.key != keys::DISRUPTED);
            context.api.update_node(&stored, &node).await?;
        }
        let mut update = ClaimUpdate::new(context, claim);
        update.claim.status.conditions.remove(CONDITION);
        update.save().await?;
        update.claim.set_disruption(None);
        update.claim.meta.annotations.remove(keys::MOVE);
        update.save_metadata(Patch::new().locked()).await
    }
}
