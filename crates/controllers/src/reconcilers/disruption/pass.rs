//! The cluster-wide pass that runs the disruption methods and starts their commands.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cluster_state::Kind;
use lifecycle_api::{ApiVersion, Claim, Disruption, DisruptionReason};
use lifecycle_core::Patch;
use tokio::time::Instant;

use super::{
    BATCH_DELAY, Disruptor, PASS,
    candidates::{self, Candidate},
    methods::{self, Command},
};
use crate::{
    Error, clock,
    hash::HashMap,
    rules::generations,
    runtime::{Requeue, Snapshot, report},
    simulation::{Demand, Simulation, Supply},
};

/// No watch event marks the end of a back-off or of a budget's window, so they are polled.
const RECHECK: Duration = Duration::from_secs(2);
/// Polls that choose nothing take at most one part in this many of the time, but are no rarer than
/// [`MAX_RECHECK`].
const DUTY: u32 = 50;
const MAX_RECHECK: Duration = Duration::from_secs(10);

impl Disruptor<'_> {
    pub(super) async fn pass(&self) -> Result<Requeue, Error> {
        let (context, mut requeue) = (self.context, Requeue::After(RECHECK));
        if self.due.lock().is_empty() {
            return Ok(Requeue::Never);
        }
        let generations = |at: Snapshot<'_>| -> HashMap<_, _> {
            at.view.pools().map(|pool| (pool.key(), pool.meta.generation)).collect()
        };
        let (mut seen, began) = (methods::Observed::default(), Instant::now());
        let (before, commands) = (context.snapshot(generations), self.commands(&mut seen).await);
        let claims = commands.iter().flat_map(|command| &command.claims);
        let versions: BTreeSet<_> = claims.map(|claim| claim.version).collect();
        if versions.is_empty() {
            return Ok(Requeue::After((began.elapsed() * DUTY).clamp(RECHECK, MAX_RECHECK)));
        }
        let _choosing = self.choosing.lock().await;
        self.refresh_budgets(&versions).await?;
        let (commands, after) = (self.commands(&mut seen).await, context.snapshot(generations));
        for Command { reason, claims } in commands {
            for claim in claims.iter().filter(|claim| versions.contains(&claim.version)) {
                // The reasons were found for the pool as it was. An edit has them checked again.
                if claim.pool_key().is_some_and(|pool| before.get(&pool) == after.get(&pool))
                    && let Err(error) = self.start(claim, reason).await
                {
                    // The write may have been applied, and then counts against the budget.
                    self.counted_versions.lock().remove(&claim.version);
                    requeue.within(if error.is_outdated() { BATCH_DELAY } else { RECHECK });
                    report("disruption", &claim.key(), &error);
                }
            }
        }
        Ok(requeue)
    }

    /// Reads the budgets afresh, and the claims that count against them.
    pub(super) async fn refresh_budgets(
        &self,
        versions: &BTreeSet<ApiVersion>,
    ) -> Result<(), Error> {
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

    async fn start(&self, claim: &Arc<Claim>, reason: DisruptionReason) -> Result<(), Error> {
        if self.context.settings.dry_run {
            self.report_dry_run(claim, &format!("{reason:?}").to_lowercase());
            return Ok(());
        }
        let mut wanted = Claim::clone(claim);
        let mut disruption = Disruption::new(reason, clock::now());
        disruption.generations = self.context.snapshot(|at| {
            Some(generations::generations(at.view, at.view.pool(&claim.pool_key()?)?))
        });
        wanted.set_disruption(Some(&disruption));
        self.context.api.update_claim_metadata(claim, &wanted.meta, Patch::new().locked()).await?;
        tracing::info!(claim = claim.meta.name, ?reason, "chose a node for disruption");
        Ok(())
    }
}
