//! A pool's turn: chooses which of the claims that are due to go may start going now.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use cluster_state::{Kind, View};
use jiff::Timestamp;
use lifecycle_api::{
    ApiVersion, Claim, Disruption, DisruptionReason, Key, Node, Pool, Stage, keys,
};
use lifecycle_core::Patch;

use super::{Disruptor, budget::Spending, obstacles};
use crate::{
    Error,
    runtime::{Event, Next},
};

/// Obstacles and budget windows end without an event that names the pool.
const RECHECK: Duration = Duration::from_secs(2);

struct Candidate {
    claim: Arc<Claim>,
    node: Arc<Node>,
    reason: DisruptionReason,
}

impl Disruptor<'_> {
    fn pool(&self, key: &Key) -> Option<Arc<Pool>> {
        let view = self.context.cluster.view();
        view.pool(key)
            .filter(|pool| !pool.meta.is_deleting() && self.context.scope.owns_pool(&view, pool))
            .cloned()
    }

    fn publish(&self, event: Event<'_>) {
        if !self.context.settings.dry_run {
            self.context.events.publish(event);
        }
    }

    pub(super) async fn choose(&self, key: Key) -> Result<Next, Error> {
        let context = self.context;
        let Some(pool) = self.pool(&key) else {
            self.failing_pools.forget(&key);
            self.counted_pools.lock().remove(&key);
            self.described_pools.lock().remove(&key);
            return Ok(Next::Idle);
        };
        self.describe(&pool).await?;
        let is_anything_due = {
            let (view, verdicts) = (context.cluster.view(), self.verdicts.lock());
            view.claims_in(&key).any(|claim| verdicts.contains_key(&claim.key()))
        };
        if !is_anything_due {
            return Ok(Next::Idle);
        }
        if !self.within_budget(&pool, self.candidates(&pool).await?).is_empty() {
            // The budget, and all that counts against it, must be as they are now.
            if !context.settings.dry_run {
                context.feeds.refresh(Kind::Pool(key.version)).await?;
                if !self.counted_pools.lock().contains(&key) {
                    context.feeds.refresh(Kind::Claim(key.version)).await?;
                }
            }
            if self.pool(&key).is_some_and(|fresh| fresh.meta.generation == pool.meta.generation) {
                let chosen = self.within_budget(&pool, self.candidates(&pool).await?);
                self.start(&key, chosen).await?;
            }
        }
        Ok(Next::After(RECHECK))
    }

    /// Writes the pool's hash, and says once what Joiner will not do for it.
    async fn describe(&self, pool: &Pool) -> Result<(), Error> {
        let edition = (pool.meta.uid.clone(), pool.meta.generation);
        if self.described_pools.lock().insert(pool.key(), edition.clone()) != Some(edition) {
            if pool.wants_repacking && pool.empty_after.is_some() && pool.replicas.is_none() {
                let message =
                    "Joiner removes this pool's empty nodes, but does not repack underused ones";
                self.publish(Event::normal(pool, "Unconsolidatable", message));
            }
            if pool.version == ApiVersion::V1 && pool.hash.is_none() {
                let message = "the template's hash cannot be computed for certain, as when a taint has timeAdded, so edits of the template replace no node";
                self.publish(Event::warning(pool, "DriftUnknown", message));
            }
        }
        let Some(hash) = pool.hash.as_deref().filter(|_| !self.context.settings.dry_run) else {
            return Ok(());
        };
        let mut meta = pool.meta.clone();
        meta.annotations.set(keys::HASH, hash);
        meta.annotations.set(keys::HASH_VERSION, keys::CURRENT_HASH_VERSION);
        self.context.api.update_pool_metadata(pool, &meta).await
    }

    /// The claims that are due and that nothing protects, in the order in which they should go.
    async fn candidates(&self, pool: &Pool) -> Result<Vec<Candidate>, Error> {
        let now = Timestamp::now();
        let (mut candidates, waiting) = {
            let view = self.context.cluster.view();
            let candidates = self.unprotected(&view, pool, now);
            let has_empty = candidates.iter().any(|it| it.reason == DisruptionReason::Empty);
            (candidates, has_empty.then(|| obstacles::waiting_pods(&view, now)).flatten())
        };
        if let Some((problem, claims)) = waiting {
            let solving = tokio::task::spawn_blocking(move || scheduling::solve(&problem));
            let plan = solving
                .await
                .map_err(|_| Error::TimedOut { action: "place the pending pods".into() })?;
            let wanted: HashSet<_> =
                plan.placements.iter().filter_map(|it| claims.get(it.node)?.as_ref()).collect();
            candidates.retain(|it| {
                it.reason != DisruptionReason::Empty || !wanted.contains(&it.claim.key())
            });
        }
        self.keep_group_minimums(candidates).await
    }

    fn unprotected(&self, view: &View, pool: &Pool, now: Timestamp) -> Vec<Candidate> {
        let (verdicts, replacements) = (self.verdicts.lock(), obstacles::replacements(view));
        let is_failing = self.failing_pools.wait(&pool.key()).is_some();
        let mut ranked = Vec::new();
        for claim in view.claims_in(&pool.key()) {
            let key = claim.key();
            let is_busy = claim.is_leaving()
                || obstacles::is_nominated(claim, now)
                || replacements.contains(&key);
            let (Some(verdict), Some(node)) = (verdicts.get(&key), view.nodes_of(claim).next())
            else {
                continue;
            };
            if is_busy
                || !claim.has_reached(Stage::Initialized)
                || node.is_leaving()
                || node.meta.unreadable.is_some()
            {
                continue;
            }
            let may_replace = !is_failing && self.stuck_claims.wait(&key).is_none();
            let pods = view.pods_on(&node.meta.name);
            let has_workload = pods.clone().any(|pod| pod.is_reschedulable());
            for (reason, since) in verdict.iter().copied() {
                let is_possible =
                    if reason == DisruptionReason::Empty { !has_workload } else { may_replace };
                if !is_possible {
                    continue;
                }
                let obstacle = obstacles::protection(claim, node, pods.clone(), reason, now);
                if let Some(obstacle) =
                    obstacle.or_else(|| obstacles::pod_budget(view, claim, node, reason, now))
                {
                    self.publish(Event::normal(claim, "DisruptionBlocked", &obstacle));
                    continue;
                }
                ranked.push((
                    (reason, has_workload, since),
                    Candidate { claim: claim.clone(), node: node.clone(), reason },
                ));
            }
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, candidate)| candidate).collect()
    }

    /// Drops the empty nodes that their node groups cannot spare.
    async fn keep_group_minimums(
        &self,
        candidates: Vec<Candidate>,
    ) -> Result<Vec<Candidate>, Error> {
        let (mut spare, mut kept) = (HashMap::new(), Vec::new());
        for candidate in candidates {
            let is_empty = candidate.reason == DisruptionReason::Empty;
            let group = if is_empty { self.cloud.group_of(&candidate.node).await? } else { None };
            if let Some(group) = group.filter(|group| group.min > 0) {
                if !spare.contains_key(&group.name) {
                    let names = self.cloud.nodes_in_group(&group.name).await?;
                    let view = self.context.cluster.view();
                    let nodes = names.iter().filter_map(|name| view.node(name));
                    let staying = nodes.filter(|node| {
                        !node.is_leaving() && !view.claim_of(node).is_some_and(|c| c.is_leaving())
                    });
                    spare.insert(group.name.clone(), staying.count().saturating_sub(group.min));
                }
                match spare.get_mut(&group.name) {
                    Some(left @ 1..) => *left -= 1,
                    _ => continue,
                }
            }
            kept.push(candidate);
        }
        Ok(kept)
    }

    /// Takes candidates for as long as the budgets for their reasons allow.
    fn within_budget(&self, pool: &Pool, candidates: Vec<Candidate>) -> Vec<Candidate> {
        let (view, now) = (self.context.cluster.view(), Timestamp::now());
        let spending = Spending::of(&view, pool);
        let mut allowances = HashMap::new();
        let mut chosen: Vec<Candidate> = Vec::new();
        for candidate in candidates {
            let allowance = *allowances.entry(candidate.reason).or_insert_with(|| {
                spending.allowance(pool, candidate.reason, now).unwrap_or_else(|why| {
                    self.publish(
                        Event::warning(
                            pool,
                            "DisruptionBlocked",
                            &format!("no node is disrupted: {why}"),
                        )
                        .about("invalid"),
                    );
                    0
                })
            });
            if allowance == 0 {
                let message =
                    format!("the budgets allow no disruption of {:?} nodes now", candidate.reason);
                self.publish(Event::normal(pool, "DisruptionBlocked", &message));
            }
            if spending.spent + chosen.len() < allowance
                && chosen.iter().all(|it| it.claim.meta.uid != candidate.claim.meta.uid)
            {
                chosen.push(candidate);
            }
        }
        chosen
    }

    async fn start(&self, pool: &Key, chosen: Vec<Candidate>) -> Result<(), Error> {
        // A mark whose reply is lost may still count against the budget.
        self.counted_pools.lock().remove(pool);
        for Candidate { claim, reason, .. } in chosen {
            if self.context.settings.dry_run {
                self.report_dry_run(&claim, &format!("{reason:?}").to_lowercase());
                continue;
            }
            let mut wanted = Claim::clone(&claim);
            wanted.set_disruption(Some(&Disruption::new(reason, Timestamp::now())));
            self.context
                .api
                .update_claim_metadata(&claim, &wanted.meta, Patch::new().locked())
                .await?;
            tracing::info!(claim = claim.meta.name, ?reason, "chose a node for disruption");
        }
        self.counted_pools.lock().insert(pool.clone());
        Ok(())
    }
}
