//! What the controller's tasks share: its memory, its queues, and the calls that several of them make.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use cloudprovider::LaunchContext;
use futures::channel::oneshot;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Key, Stage, keys};
use lifecycle_core::{Patch, text::one_line};
use parking_lot::Mutex;

use super::{
    command::Command,
    conditions::{self, ClaimState, DisruptionReasons, ProviderAnswers},
    drift::TypeCheck,
    taints::Candidates,
    waiters::Waiters,
};
use crate::{
    Error, clock,
    hash::{HashMap, HashSet},
    runtime::{Backoff, ClaimUpdate, Cloud, Context, Decision, Event, Trigger},
};

/// The one key in the queue of passes.
pub(super) const PASS: &str = "cluster";
/// A pass waits this long, so that claims that become due together are chosen together.
pub(super) const BATCH_DELAY: Duration = Duration::from_millis(200);
/// Provisioning refreshes each catalogue more often than this.
const SHARED_CATALOGUE_AGE: Duration = Duration::from_secs(20);

/// What is remembered about a claim between reconciles. Losing it only delays a disruption.
#[derive(Default)]
pub(super) struct Memory {
    pub(super) last_pod_event: Option<Timestamp>,
    pub(super) last_brief_pod: Option<Timestamp>,
    pub(super) failed_replacement: Option<Arc<Claim>>,
    answers: ProviderAnswers,
    answers_for: AnswersFor,
}

/// The generation of the node class that answers are for, and whether the claim was initialized.
type AnswersFor = (Option<i64>, bool);

fn answers_for(launch: &LaunchContext, claim: &Claim) -> AnswersFor {
    (launch.class.as_ref().map(|it| it.meta.generation), claim.has_reached(Stage::Initialized))
}

/// The moves that a search has found, and where the pass replies with the IDs of those that it began.
pub(super) type Proposal = (Vec<Command>, oneshot::Sender<BTreeSet<String>>);

/// Take these locks after the cache's, never before: the cache's listeners run with that one held.
pub(super) struct Disruptor<'a> {
    pub(super) context: &'a Context,
    pub(super) cloud: Cloud,
    pub(super) claims: Trigger<Key>,
    pub(super) pools: Trigger<Key>,
    pub(super) passes: Trigger<&'static str>,
    pub(super) taints: Trigger<&'static str>,
    pub(super) candidates: tokio::sync::Mutex<Candidates>,
    /// The claims that have a reason to be disrupted, as of their last reconcile.
    pub(super) due: Mutex<HashMap<Key, DisruptionReasons>>,
    pub(super) proposal: Mutex<Option<Proposal>>,
    /// The ID of the move that the pass has stored on only some of its claims so far.
    pub(super) storing: Mutex<Option<String>>,
    pub(super) memory: Arc<Mutex<HashMap<Key, Memory>>>,
    pub(super) waiters: Arc<Waiters>,
    /// Until when each pool with an unreadable record keeps it.
    pub(super) unreadable: Backoff<Key>,
    /// The back-off of claims that the provider failed to check for drift.
    failing_checks: Backoff<Key>,
    /// Keeps `--dry-run` from logging a claim on every pass.
    pub(super) reported: Backoff<Key>,
    /// The API versions for which the cache is known to show every claim that has been chosen.
    pub(super) counted_versions: Mutex<HashSet<ApiVersion>>,
}

impl<'a> Disruptor<'a> {
    pub(super) fn new(
        context: &'a Context,
        cloud: Cloud,
        [claims, pools]: [Trigger<Key>; 2],
        [passes, taints]: [Trigger<&'static str>; 2],
    ) -> Self {
        Self {
            context,
            cloud,
            claims,
            pools,
            passes,
            taints,
            candidates: Default::default(),
            due: Mutex::default(),
            proposal: Mutex::default(),
            storing: Mutex::default(),
            memory: Arc::default(),
            waiters: Arc::default(),
            unreadable: Backoff::new(Duration::ZERO, Duration::ZERO),
            failing_checks: Backoff::new(Duration::from_secs(1), Duration::from_mins(1)),
            reported: Backoff::new(Duration::ZERO, Duration::ZERO),
            counted_versions: Mutex::default(),
        }
    }

    pub(super) fn forget(&self, claim: &Key) {
        self.due.lock().remove(claim);
        self.memory.lock().remove(claim);
        self.waiters.forget(claim);
        self.failing_checks.forget(claim);
        self.reported.forget(claim);
    }

    /// Offers `moves` to the next pass, and returns the IDs of those that it begins.
    pub(super) async fn propose(&self, moves: Vec<Command>) -> BTreeSet<String> {
        let (reply, begun) = oneshot::channel();
        *self.proposal.lock() = Some((moves, reply));
        self.passes.now(PASS);
        begun.await.unwrap_or_default()
    }

    /// Logs each claim at most once in ten minutes.
    pub(super) fn report_dry_run(&self, claim: &Claim, reason: &str) {
        if self.reported.wait(&claim.key()).is_none() {
            self.reported.hold(&claim.key(), Duration::from_mins(10));
            let node = &claim.status.node_name;
            tracing::info!(claim = claim.meta.name, node, reason, "would disrupt a node");
        }
    }

    /// Under `--dry-run` the claim is only reported.
    pub(super) async fn delete(
        &self,
        update: &mut ClaimUpdate<'_>,
        reason: &'static str,
    ) -> Result<(), Error> {
        if self.context.settings.dry_run {
            self.report_dry_run(&update.claim, reason);
            return Ok(());
        }
        update.delete(reason).await?;
        let Claim { meta, status, .. } = &update.claim;
        tracing::info!(claim = meta.name, node = status.node_name, reason, "disrupted a node");
        Ok(())
    }

    /// Deletes a claim that was bought in vain. `joiner/failure` makes provisioning back off.
    pub(super) async fn delete_failed(
        &self,
        update: &mut ClaimUpdate<'_>,
        reason: &'static str,
    ) -> Result<(), Error> {
        if !self.context.settings.dry_run {
            update.claim.meta.annotations.set(keys::FAILURE, reason);
            update.save_metadata(Patch::new()).await?;
        }
        self.delete(update, reason).await
    }

    /// The claim's last pod events, and those of the provider's answers that still apply to it.
    pub(super) fn remembered(&self, launch: &LaunchContext, claim: &Claim) -> conditions::Observed {
        let (key, answers_for) = (claim.key(), answers_for(launch, claim));
        let call_backoff = self.failing_checks.wait(&key);
        let memory = self.memory.lock();
        let memory = memory.get(&key);
        let current = memory.filter(|it| it.answers_for == answers_for);
        conditions::Observed {
            last_pod_event: memory.and_then(|it| it.last_pod_event),
            last_brief_pod: memory.and_then(|it| it.last_brief_pod),
            answers: current.map(|it| it.answers.clone()).unwrap_or_default(),
            call_backoff,
        }
    }

    /// Finds out whether the claim is empty, expired or drifted, and asks the provider if it must.
    pub(super) async fn check(&self, claim: &Claim) -> Decision<conditions::Action, ClaimState> {
        let (context, cloud, key) = (self.context, &self.cloud, claim.key());
        let launch = cloud.info.launch_context_of(&context.cluster.view(), claim);
        let mut seen = self.remembered(&launch, claim);
        let decision = loop {
            let decision = context.decide(|at| {
                let events =
                    self.memory.lock().get(&key).map(|it| (it.last_pod_event, it.last_brief_pod));
                (seen.last_pod_event, seen.last_brief_pod) = events.unwrap_or_default();
                conditions::decide(at, &cloud.info, claim, &seen)
            });
            let answers = &mut seen.answers;
            let outcome = match decision.action {
                None => break decision,
                Some(conditions::Action::GetCatalogue) => {
                    let check = |it| TypeCheck::after(answers.catalogue, claim, &it, clock::now());
                    // Only fresh answers count towards a missing offering.
                    let shared = context.catalogues.recent(&launch, SHARED_CATALOGUE_AGE);
                    let shared =
                        shared.filter(|_| answers.catalogue.is_none_or(|it| it.is_listed()));
                    let checked = match shared.map(check).filter(TypeCheck::is_listed) {
                        Some(listed) => Ok(listed),
                        None => cloud.catalogue(&launch).await.map(check),
                    };
                    checked.map(|it| answers.catalogue = Some(it))
                }
                Some(conditions::Action::GetDrift) => {
                    let mut launch = launch.clone();
                    launch.may_update = !context.settings.dry_run;
                    let answer = cloud.drift(&launch, claim).await;
                    answer.map(|it| answers.drift = Some((clock::now(), it)))
                }
            };
            if let Err(error) = outcome {
                let cause = one_line(&error.to_string(), 500);
                let message = format!("the provider failed to check for drift: {cause}");
                context.events.publish(Event::warning(claim, "DriftUnknown", message));
                seen.call_backoff = Some(self.failing_checks.back_off(&key));
            }
        };
        if !decision.wanted.is_drift_unknown {
            self.failing_checks.forget(&key);
        }
        let mut memory = self.memory.lock();
        let memory = memory.entry(key).or_default();
        memory.last_pod_event = memory.last_pod_event.max(decision.wanted.unchanged_since);
        (memory.answers, memory.answers_for) = (seen.answers, answers_for(&launch, claim));
        decision
    }
}
