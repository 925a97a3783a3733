//! A claim's turn: finds out whether it is due to go, and shows that in its conditions.

use std::{sync::Arc, time::Duration};

use cloudprovider::Template;
use cluster_state::Kind;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, DisruptionReason, Key, Marker, Node, Pool, Stage, keys};
use lifecycle_core::{Condition, ConditionStatus, text::one_line};
use tokio::time::Instant;

use super::{Disruptor, GATHERING, drift};
use crate::{
    Error,
    lifecycle::Draft,
    runtime::{Next, metrics, time_left},
};

/// How often the cloud is asked whether a claim has drifted.
const ASK_CLOUD_EVERY: Duration = Duration::from_mins(5);
/// A node is noted as empty only after this long, which spares a new one two writes.
const NOTE_EMPTY_AFTER: Duration = Duration::from_secs(5);

/// Why a claim is due to go, and since when; the most pressing reason first.
pub(super) type Verdict = Vec<(DisruptionReason, Timestamp)>;

/// What is remembered of a claim between turns. Losing it only delays a disruption.
#[derive(Default)]
pub(super) struct Memory {
    pub(super) last_pod_event: Option<Timestamp>,
    /// When the cloud was asked, for which generation of the class, and the drift that it found.
    cloud_drift: Option<(Instant, Option<i64>, Option<String>)>,
}

/// A claim with what it is judged against.
pub(super) struct Case<'a> {
    pub(super) draft: Draft<'a>,
    pub(super) node: Option<Arc<Node>>,
    pub(super) pool: Option<Arc<Pool>>,
    pub(super) verdict: Verdict,
    pub(super) next: Next,
    pub(super) now: Timestamp,
}

impl Case<'_> {
    /// Whether `period` has passed since `start`. If not, the next turn comes when it has.
    pub(super) fn has_passed(&mut self, start: Timestamp, period: Duration) -> bool {
        time_left(start, period, self.now).map(|left| self.next.within(left)).is_none()
    }

    /// Sets the marker with `reason`, or removes it. Returns since when it has been set.
    fn mark(&mut self, marker: Marker, reason: Option<&str>) -> Option<Timestamp> {
        let claim = &mut self.draft.claim;
        let kind = claim.version.marker_condition(marker);
        match reason {
            Some(reason) => claim.set_condition(
                Condition::new(kind, ConditionStatus::True).because(reason, reason),
                self.now,
            ),
            None => claim.status.conditions.remove(kind),
        }
        claim.status.conditions.true_since(kind)
    }
}

impl Disruptor<'_> {
    pub(super) async fn judge(&self, key: Key) -> Result<Next, Error> {
        let context = self.context;
        let opened = {
            let view = context.cluster.view();
            let claim = view
                .claim(&key)
                .filter(|c| !c.meta.is_deleting() && context.scope.owns_claim(&view, c));
            claim.map(|claim| {
                let template = self.cloud.template_of(&view, claim);
                let nodes: Vec<_> = view.nodes_of(claim).collect();
                let node = if let [only] = nodes[..] { Some(only.clone()) } else { None };
                let has_workload = nodes
                    .iter()
                    .flat_map(|n| view.pods_on(&n.meta.name))
                    .any(|pod| pod.is_reschedulable());
                let pool =
                    template.pool.clone().filter(|pool| context.scope.owns_pool(&view, pool));
                let draft = Draft::new(context, claim.clone());
                (
                    Case {
                        draft,
                        node,
                        pool,
                        verdict: Vec::new(),
                        next: Next::Idle,
                        now: Timestamp::now(),
                    },
                    template,
                    has_workload,
                )
            })
        };
        let Some((mut case, template, has_workload)) = opened else {
            self.verdicts.lock().remove(&key);
            self.memory.lock().remove(&key);
            self.stuck_claims.forget(&key);
            self.reported.forget(&key);
            return Ok(Next::Idle);
        };
        if self.expire_by_force(&mut case).await? || self.repair(&mut case).await? {
            return Ok(Next::Idle);
        }
        // What an invalid pool asks for is not known, so its claims stay as they are.
        if let Some(pool) = case.pool.clone().filter(|pool| pool.validate().is_ok()) {
            self.judge_emptiness(&mut case, &pool, has_workload);
            judge_age(&mut case, &pool);
            self.judge_drift(&mut case, &pool, &template).await;
        }
        match case.pool.as_ref().filter(|_| !case.verdict.is_empty()) {
            Some(pool) => {
                self.verdicts.lock().insert(key, case.verdict.clone());
                self.pools.after(pool.key(), GATHERING);
            }
            None => drop(self.verdicts.lock().remove(&key)),
        }
        if !context.settings.dry_run {
            case.draft.save().await?;
            self.progress(&mut case).await?;
        }
        Ok(case.next)
    }

    /// A NodeClaim past its `expireAfter` goes at once, unless its pool asks for grace.
    async fn expire_by_force(&self, case: &mut Case<'_>) -> Result<bool, Error> {
        let (context, claim) = (self.context, &case.draft.claim);
        let life = claim.spec.expire_after.as_ref().and_then(|life| life.get());
        let (Some(born), Some(life), pool) = (claim.meta.created, life, claim.pool_key()) else {
            return Ok(false);
        };
        let is_spared = || {
            pool.as_ref()
                .and_then(|key| context.cluster.view().pool(key).cloned())
                .is_some_and(|pool| expires_gracefully(&pool))
        };
        if is_spared() || !case.has_passed(born, life) {
            return Ok(false);
        }
        context.feeds.refresh(Kind::Pool(ApiVersion::V1)).await?;
        Ok(!is_spared() && self.delete(&case.draft.claim, "expired").await?)
    }

    /// Returns whether it was deleted, which under `--dry-run` it is not.
    pub(super) async fn delete(&self, claim: &Claim, reason: &'static str) -> Result<bool, Error> {
        if self.context.settings.dry_run {
            self.report_dry_run(claim, reason);
            return Ok(false);
        }
        self.context.api.delete_claim(claim).await?;
        tracing::info!(
            claim = claim.meta.name,
            node = claim.status.node_name,
            reason,
            "disrupted a node"
        );
        metrics::claim_removed(claim, reason);
        Ok(true)
    }

    /// Each claim is reported now and then, not on every turn.
    pub(super) fn report_dry_run(&self, claim: &Claim, reason: &str) {
        if self.reported.wait(&claim.key()).is_none() {
            self.reported.hold(&claim.key(), Duration::from_mins(10));
            tracing::info!(
                claim = claim.meta.name,
                node = claim.status.node_name,
                reason,
                "would disrupt a node"
            );
        }
    }

    fn judge_emptiness(&self, case: &mut Case<'_>, pool: &Pool, has_workload: bool) {
        let (claim, now) = (&mut case.draft.claim, case.now);
        let is_empty =
            !has_workload && case.node.is_some() && claim.has_reached(Stage::Initialized);
        let Some(patience) = pool.empty_after.filter(|_| is_empty && pool.replicas.is_none())
        else {
            claim.meta.annotations.remove(keys::EMPTY_SINCE);
            case.mark(Marker::Idle, None);
            return;
        };
        let stored = claim.annotated_time(keys::EMPTY_SINCE);
        let since = {
            let mut memory = self.memory.lock();
            let seen = &mut memory.entry(claim.key()).or_default().last_pod_event;
            // Pods may have left while Joiner was down, so without a record the wait starts now.
            let since = stored
                .max(*seen)
                .unwrap_or(now)
                .max(claim.reached_at(Stage::Initialized).unwrap_or(now));
            *seen = Some(since);
            since
        };
        let version = claim.version;
        let is_due = case.has_passed(since, patience.max(self.context.settings.min_empty_time));
        let is_noted = is_due || stored.is_some() || case.has_passed(since, NOTE_EMPTY_AFTER);
        if is_noted {
            let claim = &mut case.draft.claim;
            claim.meta.annotations.set(keys::EMPTY_SINCE, since.to_string());
            if version == ApiVersion::V1 {
                claim.status.last_pod_event_time = Timestamp::from_second(since.as_second()).ok();
            }
        }
        let is_marked = version.pick(is_due, is_noted);
        case.mark(Marker::Idle, is_marked.then_some(version.marker_condition(Marker::Idle)));
        case.verdict.extend(is_due.then_some((DisruptionReason::Empty, since)));
    }

    async fn judge_drift(&self, case: &mut Case<'_>, pool: &Pool, template: &Template) {
        let claim = &mut case.draft.claim;
        if !claim.has_reached(Stage::Launched) {
            return;
        }
        let held = claim
            .status
            .conditions
            .get(claim.version.marker_condition(Marker::Drifted))
            .filter(|it| it.is_true())
            .cloned();
        drift::restamp(claim, pool, held.is_some());
        let reason = match drift::from_pool(claim, case.node.as_deref(), pool) {
            Some(reason) => Some(reason.to_owned()),
            None => match self.cloud_drift(claim, template).await {
                Ok(reason) => reason,
                // The condition stays as it is, but nothing is replaced on it.
                Err(error) => {
                    tracing::warn!(
                        claim = claim.meta.name,
                        "cannot check for drift: {}",
                        one_line(&error.to_string(), 500)
                    );
                    return case.next.within(Duration::from_mins(1));
                }
            },
        };
        case.next.within(ASK_CLOUD_EVERY);
        let since = case.mark(Marker::Drifted, reason.as_deref());
        case.verdict.extend(since.map(|since| (DisruptionReason::Drifted, since)));
    }

    async fn cloud_drift(
        &self,
        claim: &Claim,
        template: &Template,
    ) -> Result<Option<String>, Error> {
        let generation = template.class.as_ref().map(|class| class.meta.generation);
        if self.cloud.info.has_class_objects && claim.spec.class.is_some() && generation.is_none() {
            return Err(cloudprovider::Error::other("its node class does not exist").into());
        }
        let known =
            self.memory.lock().get(&claim.key()).and_then(|memory| memory.cloud_drift.clone());
        if let Some((_, _, reason)) =
            known.filter(|(at, of, _)| at.elapsed() < ASK_CLOUD_EVERY && *of == generation)
        {
            return Ok(reason);
        }
        // A new type may be missing from some of the cloud's answers for a while.
        let settled = self.context.settings.instance_type_grace;
        let is_old = claim
            .meta
            .created
            .is_some_and(|born| time_left(born, settled, Timestamp::now()).is_none());
        let reason =
            if is_old && drift::has_lost_its_type(claim, &self.cloud.catalogue(template).await?) {
                Some("InstanceTypeNotFound".into())
            } else {
                self.cloud.drift(template, claim).await?
            };
        self.memory.lock().entry(claim.key()).or_default().cloud_drift =
            Some((Instant::now(), generation, reason.clone()));
        Ok(reason)
    }
}

fn expires_gracefully(pool: &Pool) -> bool {
    pool.meta.annotations.get(keys::EXPIRY) == Some("graceful")
}

/// Expiry with replacements first: a Provisioner's, and that of a NodePool that asks for it.
fn judge_age(case: &mut Case<'_>, pool: &Pool) {
    let claim = &case.draft.claim;
    let own = claim
        .spec
        .expire_after
        .as_ref()
        .and_then(|life| life.get())
        .filter(|_| expires_gracefully(pool));
    // A linked Machine is younger than its Node.
    let node_born = case
        .node
        .as_ref()
        .and_then(|node| node.meta.created)
        .filter(|_| claim.version == ApiVersion::V1Alpha5);
    let born = claim.meta.created.into_iter().chain(node_born).min();
    let is_expired =
        born.zip(own.or(pool.expire_after)).is_some_and(|(born, life)| case.has_passed(born, life));
    let since = case.mark(Marker::Expired, is_expired.then_some("Expired"));
    case.verdict.extend(since.map(|since| (DisruptionReason::Expired, since)));
}
