//! The cluster-wide pass that runs the disruption methods and stores their commands. Only it spends
//! the budgets.

use std::{collections::BTreeSet, time::Duration};

use cluster_state::Kind;
use futures::future::join_all;
use lifecycle_api::{ApiVersion, DisruptionReason, Key};
use lifecycle_core::Patch;
use tokio::time::Instant;

use super::{
    candidates,
    command::{Candidate, Command},
    disruptor::{BATCH_DELAY, Disruptor, PASS},
    methods,
};
use crate::{
    Error,
    hash::HashMap,
    rules::roll::is_roll,
    runtime::{Requeue, Snapshot, report},
    simulation::{Demand, Simulation},
    supply::Supply,
};

/// No watch event marks the end of a back-off or of a budget's window, so they are polled.
const RECHECK: Duration = Duration::from_secs(2);
/// Polls that choose nothing take at most one part in this many of the time, but are no rarer than
/// [`MAX_RECHECK`].
const DUTY: u32 = 50;
const MAX_RECHECK: Duration = Duration::from_secs(10);
/// Rolls and nominations end without a watch event.
const TAINT_RECHECK: Duration = Duration::from_secs(5);

impl Disruptor<'_> {
    pub(super) async fn pass(&self) -> Result<Requeue, Error> {
        let (context, mut requeue) = (self.context, Requeue::After(RECHECK));
        let (moves, reply) = self.proposal.lock().take().unzip();
        if self.due.lock().is_empty() && moves.is_none() {
            return Ok(Requeue::Never);
        }
        let generations = |at: Snapshot<'_>| -> HashMap<_, _> {
            at.view.pools().map(|pool| (pool.key(), pool.meta.generation)).collect()
        };
        let mut seen = methods::Observed { moves: moves.unwrap_or_default(), ..Default::default() };
        let began = Instant::now();
        let (before, commands) = (context.snapshot(generations), self.commands(&mut seen).await);
        let claims = commands.iter().flat_map(|command| &command.claims);
        let versions: BTreeSet<_> = claims.map(|claim| claim.version).collect();
        if versions.is_empty() {
            return Ok(Requeue::After((began.elapsed() * DUTY).clamp(RECHECK, MAX_RECHECK)));
        }
        self.refresh_budgets(&versions).await?;
        let (commands, after) = (self.commands(&mut seen).await, context.snapshot(generations));
        // The reasons were found for the pools as they were. An edit has them checked again.
        let is_current = |command: &&Command| {
            command.claims.iter().all(|claim| versions.contains(&claim.version))
                && command.pools().iter().all(|pool| before.get(pool) == after.get(pool))
        };
        // The nodes that go later are closed before the first pod is evicted.
        let rolls = commands.iter().filter(is_current).filter(|it| is_roll(it.reason));
        let rolling: BTreeSet<_> = rolls.flat_map(Command::pools).collect();
        if !rolling.is_empty() {
            self.close_candidates(rolling).await;
        }
        let mut begun = BTreeSet::new();
        for command in commands.iter().filter(is_current) {
            *self.storing.lock() = command.move_id().map(String::from);
            let outcome = self.store(command).await;
            let id = self.storing.lock().take();
            self.claims.all(command.claims.iter().map(|it| it.key()).filter(|_| id.is_some()));
            match outcome {
                Ok(()) => begun.extend(id),
                Err((key, error)) => {
                    // The write may have been applied, and then counts against the budget.
                    self.counted_versions.lock().remove(&key.version);
                    requeue.within(if error.is_outdated() { BATCH_DELAY } else { RECHECK });
                    report("disruption", &key, &error);
                }
            }
        }
        // The search stops waiting only when this process stops leading.
        drop(reply.map(|it| it.send(begun)));
        Ok(requeue)
    }

    /// Reads the budgets afresh, and the claims that count against them.
    async fn refresh_budgets(&self, versions: &BTreeSet<ApiVersion>) -> Result<(), Error> {
        let context = self.context;
        for &version in versions.iter().filter(|_| !context.settings.dry_run) {
            context.refresh_pools(version).await?;
            if !self.counted_versions.lock().contains(&version) {
                context.watches.refresh(Kind::Claim(version)).await?;
                self.counted_versions.lock().insert(version);
            }
        }
        Ok(())
    }

    async fn commands(&self, seen: &mut methods::Observed) -> Vec<Command> {
        let decision = self.context.decide(|at| candidates::find(at, &self.due.lock()));
        self.observe(&decision.wanted, seen).await;
        self.context.decide(|at| methods::choose(at, &decision.wanted, seen)).wanted
    }

    /// Runs the simulation, and reads the node groups that this pass has not read yet. Only empty
    /// candidates need them, so a failure keeps only those.
    async fn observe(&self, candidates: &[Candidate], seen: &mut methods::Observed) {
        for Candidate { claim, node, reason, .. } in candidates {
            if *reason != DisruptionReason::Empty || seen.groups.contains_key(&node.meta.name) {
                continue;
            }
            let read = async {
                let group = self.cloud.group_of(node).await?;
                seen.groups.insert(node.meta.name.clone(), group.clone());
                let unread =
                    group.filter(|it| it.min > 0 && !seen.group_nodes.contains_key(&it.name));
                if let Some(group) = unread {
                    let nodes = seen.group_nodes.entry(group.name.clone()).or_default();
                    *nodes = self.cloud.nodes_in_group(&group.name).await?;
                }
                Ok(())
            };
            read.await.unwrap_or_else(|error| report("disruption", &claim.key(), &error));
        }
        // Nominations cover only the pods that provisioning has planned, if it runs at all.
        let simulation = self.context.snapshot(|at| {
            let demand = (!seen.groups.is_empty()).then(|| Demand::unbound(at).with_moves(at))?;
            (!demand.is_empty()).then(|| Simulation::new(at, &Supply::default(), demand))
        });
        seen.simulation = None;
        let Some(simulation) = simulation else { return };
        match simulation.run().await {
            Ok(solution) => seen.simulation = Some(solution),
            Err(error) => {
                report("disruption", &PASS, &error);
                seen.groups.clear();
            }
        }
    }

    async fn store(&self, command: &Command) -> Result<(), (Key, Error)> {
        let (context, reason) = (self.context, command.reason);
        for (stored, wanted) in context.snapshot(|at| command.marks(at)) {
            if context.settings.dry_run {
                self.report_dry_run(&stored, &format!("{reason:?}").to_lowercase());
                continue;
            }
            let write =
                context.api.update_claim_metadata(&stored, &wanted.meta, Patch::new().locked());
            write.await.map_err(|error| (stored.key(), error))?;
            tracing::info!(claim = stored.meta.name, ?reason, "chose a node for disruption");
        }
        Ok(())
    }

    /// `rolling` has the pools whose roll is about to get a command. A taint that is missing only
    /// moves a pod twice, so a failure holds nothing up.
    pub(super) async fn close_candidates(&self, rolling: BTreeSet<Key>) {
        if let Err(error) = self.taint_candidates(rolling).await {
            report("disruption", &PASS, &error);
        }
        self.taints.after(PASS, Duration::from_secs(1));
    }

    pub(super) async fn taint_candidates(&self, rolling: BTreeSet<Key>) -> Result<Requeue, Error> {
        let (context, candidates) = (self.context, &mut *self.candidates.lock().await);
        if context.settings.dry_run {
            return Ok(Requeue::Never);
        }
        let changes = context.snapshot(|at| {
            candidates.rolling.extend(rolling.into_iter().map(|it| (it, at.now)));
            candidates.changes(at)
        });
        let has_work = !candidates.rolling.is_empty() || !candidates.of_consolidation.is_empty();
        let writes = changes.iter().map(|(stored, node)| context.api.update_node(stored, node));
        join_all(writes).await.into_iter().try_for_each(|it| it.map(drop))?;
        Ok(if has_work { Requeue::After(TAINT_RECHECK) } else { Requeue::Never })
    }
}
