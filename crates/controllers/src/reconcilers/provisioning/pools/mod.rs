//! Keeps each pool's catalogue, conditions and bill, and the overlays' status, beside the rounds.
//! Each pool is reconciled separately, so a slow or broken catalogue delays no other pool.

mod billing;
mod conditions;
mod overlays;

use std::{convert::Infallible, sync::Arc, time::Duration};

use cluster_state::Object;
use lifecycle_api::{ApiVersion, Key, Pool};
use lifecycle_core::{Condition, ConditionStatus};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::billing::Billing;
use super::{
    batch::Batcher,
    history::{History, Outcome},
};
use crate::{
    Error,
    rules::{generations::generations, launch_backoff::LaunchBackoff, pool_conditions::*},
    runtime::{Cloud, Context, Event, Queue, Requeue, Snapshot, Trigger, run_all},
    supply::{
        Purpose,
        problems::{self, Problem},
        zones::{OBSERVED_ZONES, ObservedZones},
    },
};

const REFRESH: Duration = Duration::from_secs(15);
/// How long a round waits for catalogues that have not come yet.
const CATALOGUE_WAIT: Duration = Duration::from_secs(5);
/// The one key of the queue that judges all overlays together.
const OVERLAYS: &str = "overlays";
/// Overlays that are applied together are judged together.
const OVERLAY_DELAY: Duration = Duration::from_millis(250);

pub(super) struct Pools<'a> {
    context: &'a Context,
    cloud: Cloud,
    history: &'a History,
    batcher: &'a Batcher,
    /// The revision of the catalogues that the rounds have been told of.
    revision: Mutex<u64>,
    changed: Notify,
    billing: Arc<Billing>,
}

impl<'a> Pools<'a> {
    pub(super) fn new(
        context: &'a Context,
        cloud: Cloud,
        history: &'a History,
        batcher: &'a Batcher,
    ) -> Self {
        let (revision, changed, billing) = Default::default();
        Self { context, cloud, history, batcher, revision, changed, billing }
    }

    /// Waits a little for the catalogues of new and edited pools. Otherwise a pool with a lower
    /// weight could get their pods only because its catalogue came first.
    pub(super) async fn await_catalogues(&self) {
        let has_all = |at: Snapshot<'_>| {
            at.our_pools().iter().all(|pool| self.context.catalogues.is_known(at, pool))
        };
        let wait = async {
            while !self.context.snapshot(has_all) {
                self.changed.notified().await;
            }
        };
        let _ = tokio::time::timeout(CATALOGUE_WAIT, wait).await;
    }

    pub(super) async fn run(&self) -> Infallible {
        let (context, cluster) = (self.context, &self.context.cluster);
        let (pools, overlays) = (Queue::new("provisioning", 64), Queue::new("provisioning", 1));
        let (billing, scope) = (self.billing.clone(), context.scope.clone());
        let policies = self.cloud.info.repair_policies.clone();
        let _counting =
            cluster.subscribe(move |view, change| billing.observe(view, &scope, &policies, change));
        let (trigger, judge) = (pools.trigger(), overlays.trigger());
        let _subscription = cluster.subscribe(move |view, change| match change.objects().last() {
            Some(Object::Pool(pool)) => trigger.now(pool.key()),
            Some(Object::PoolState(state)) => trigger.all(state.pool_key()),
            Some(Object::NodeClass(_)) => trigger.all(view.pools().map(|pool| pool.key())),
            Some(Object::NodeOverlay(_)) => judge.after(OVERLAYS, OVERLAY_DELAY),
            Some(Object::Claim(claim)) => claim
                .pool_key()
                .into_iter()
                .for_each(|pool| trigger.after(pool, Duration::from_secs(1))),
            _ => {}
        });
        pools.trigger().all(cluster.view().pools().map(|pool| pool.key()));
        let judge = &overlays.trigger();
        judge.after(OVERLAYS, OVERLAY_DELAY);
        run_all!(
            pools.run(context, |key| self.reconcile(key, judge)),
            overlays.run(context, |_| overlays::write_conditions(context))
        )
    }

    async fn reconcile(&self, key: Key, judge: &Trigger<&'static str>) -> Result<Requeue, Error> {
        let Context { api, catalogues, events, .. } = self.context;
        let found = self.context.snapshot(|at| {
            let stored = at.view.pool(&key).filter(|pool| at.scope.owns_pool(at.view, pool))?;
            Some((stored.clone(), self.with_readiness(at, stored), problems::not_ready(at, stored)))
        });
        let Some((stored, wanted, not_ready)) = found else {
            self.billing.forget(&key);
            judge.after(OVERLAYS, OVERLAY_DELAY);
            return Ok(Requeue::Never);
        };
        // This is written first, so that a provider that hangs does not hide an invalid pool.
        let written = api.update_pool_status(&stored, &wanted).await;
        let unusable = match not_ready {
            Some(_) => None,
            None => catalogues.refresh(&self.cloud, &key).await,
        };
        if let Some((reason, problem)) = &unusable {
            events.publish(Event::warning(&stored, reason, problem));
        }
        let learnt = self.learn_zones(&stored).await;
        let revision = catalogues.revision();
        let is_ready = |it: &Pool| {
            [Pool::VALID, Pool::CLASS_READY].map(|kind| it.status.conditions.is_true(kind))
        };
        if std::mem::replace(&mut *self.revision.lock(), revision) != revision
            || is_ready(&stored) != is_ready(&wanted)
        {
            self.batcher.open();
            self.changed.notify_one();
            judge.after(OVERLAYS, OVERLAY_DELAY);
        }
        written?;
        let found = self.context.snapshot(|at| {
            let stored = at.view.pool(&key)?;
            Some((stored.clone(), self.with_catalogue_conditions(at, stored, unusable)))
        });
        if let Some((stored, wanted)) = found {
            api.update_pool_status(&stored, &wanted).await?;
        }
        self.billing.store(self.context, &self.cloud.info.repair_policies, &key).await?;
        learnt.map(|()| Requeue::After(REFRESH))
    }

    async fn learn_zones(&self, pool: &Pool) -> Result<(), Error> {
        let changed = self.context.snapshot(|at| {
            let listed = self.context.catalogues.listing(at.view, pool)?.listed;
            let wanted = ObservedZones::updated(at.view, pool, &listed);
            (wanted != ObservedZones::of(at.view, pool)).then_some(wanted)
        });
        let Some(wanted) = changed else { return Ok(()) };
        let wanted = Some(wanted).filter(|it| !it.is_empty());
        let stored = self.context.store(&pool.key(), &OBSERVED_ZONES, wanted).await;
        self.batcher.open();
        stored
    }

    /// The pool with the conditions that need no answer of the provider.
    fn with_readiness(&self, at: Snapshot<'_>, stored: &Arc<Pool>) -> Pool {
        let (mut wanted, validity) = (Pool::clone(stored), problems::validity(stored));
        if let Some(problem) = &validity.message {
            let event = Event::warning(stored, "NodePoolValidationFailed", problem);
            self.context.events.publish(event.about(problem));
        }
        wanted.set_condition(validity, at.now);
        wanted.set_condition(problems::class_readiness(at, stored), at.now);
        self.set_health(at, &mut wanted);
        let backoff = LaunchBackoff::current(at.view, stored, at.now);
        let unconfirmed = self.history.unconfirmed_of(&stored.key()).filter(|it| it.tries > 1);
        let problem = unconfirmed.map(|it| ("ClaimUnconfirmed", it.describe()));
        let problem = problem.or_else(|| conditions::failing(at, stored, &backoff));
        report(&mut wanted, LAUNCHES_SUCCEEDING, problem, at.now);
        wanted
    }

    fn with_catalogue_conditions(
        &self,
        at: Snapshot<'_>,
        stored: &Arc<Pool>,
        unusable: Option<Problem<'static>>,
    ) -> Pool {
        let (mut wanted, catalogues) = (Pool::clone(stored), &self.context.catalogues);
        let listing = catalogues.listing(at.view, stored);
        let sold_out = || {
            let usable = listing.as_ref().filter(|_| problems::not_ready(at, stored).is_none())?;
            let set_aside = catalogues.unavailable.offerings(Purpose::Capacity);
            problems::sold_out(stored, &usable.listed, &set_aside)
        };
        let undefined = unusable.clone().filter(|it| it.0 == problems::UNDEFINED_LABEL);
        report(&mut wanted, REQUIREMENTS_DEFINED, undefined, at.now);
        report(&mut wanted, TYPES_AVAILABLE, unusable.or_else(sold_out), at.now);
        let Some(listing) = listing else { return wanted };
        let skew = listing.listed.version_skew().map(|it| ("KubeletsTooOld", it.to_owned()));
        for (kind, problem) in [
            (PRICES_KNOWN, conditions::priced_by_size(&listing.listed)),
            (VERSIONS_SUPPORTED, skew),
            (TYPES_MATCH_NODES, conditions::mismatch(at.view, stored, &listing.corrected.expected)),
        ] {
            if let Some((reason, message)) = &problem
                && failed(stored, kind).is_none_or(|it| it.message.as_ref() != Some(message))
            {
                self.context.events.publish(Event::warning(stored, reason, message).about(message));
            }
            report(&mut wanted, kind, problem, at.now);
        }
        wanted
    }

    fn set_health(&self, at: Snapshot<'_>, pool: &mut Pool) {
        let held = pool.status.conditions.get(Pool::REGISTRATION_HEALTHY);
        let mut is_outdated = held.is_none_or(|held| {
            held.observed_generation.is_some_and(|at| at != pool.meta.generation)
        });
        if pool.version == ApiVersion::V1 {
            let (_, class) = generations(at.view, pool);
            if std::mem::replace(&mut pool.status.node_class_observed_generation, class)
                .is_some_and(|old| Some(old) != class)
            {
                self.history.forget_outcomes(&pool.meta.uid);
                is_outdated = true;
            }
        }
        let health = |status| Condition::new(Pool::REGISTRATION_HEALTHY, status);
        let condition = match self.history.health(&pool.meta.uid) {
            Some(Outcome::Registered) => health(ConditionStatus::True),
            Some(Outcome::Failed(reason)) => {
                health(ConditionStatus::False).because(reason, "recent claims did not register")
            }
            None if is_outdated => health(ConditionStatus::Unknown)
                .because("AwaitingReconciliation", "no claim has registered or failed yet"),
            None => return,
        };
        pool.set_condition(condition, at.now);
    }
}
