//! Keeps each pool's conditions and catalogue. Each pool is reconciled separately, so a slow or
//! broken catalogue delays no other pool.

use std::{convert::Infallible, sync::Arc, time::Duration};

use cloudprovider::LaunchContext;
use cluster_state::{Object, View};
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Key, Pool};
use lifecycle_core::{Condition, ConditionStatus};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    batch::Batcher,
    billing::Billing,
    conditions::{self, Problem, class_readiness, validity},
    history::{History, Outcome},
    round::Observed,
};
use crate::{
    Error, clock,
    hash::HashMap,
    rules::{
        catalogue::corrected, launch_backoff::LaunchBackoff, planned_pods, pool_conditions::*,
        stock::less_launches,
    },
    runtime::{Cloud, Context, Event, Queue, Requeue, Snapshot},
    simulation::Supply,
};

const REFRESH: Duration = Duration::from_secs(15);
/// How long a round waits for catalogues that have not come yet.
const CATALOGUE_WAIT: Duration = Duration::from_secs(5);

/// The pods of an unconfirmed claim wait for so many tries, and may then go to another pool.
const PATIENT_TRIES: u32 = 5;

/// The generations of a pool and of its class, with their UIDs.
type Generations = [Option<(String, i64)>; 2];

/// What is known of one pool's catalogue.
#[derive(Clone)]
struct Fetched {
    generations: Generations,
    /// The last good answer, which sizes the pool's claims even while the provider fails.
    listed: Option<Catalogue>,
    /// When the call for that answer began.
    listed_at: Timestamp,
    /// Why the pool can launch nothing.
    problem: Option<String>,
}

impl Fetched {
    fn says_the_same(&self, other: &Self) -> bool {
        (&self.generations, &self.listed, &self.problem)
            == (&other.generations, &other.listed, &other.problem)
    }
}

fn generations(launch: &LaunchContext) -> Generations {
    let metas = [
        launch.pool.as_ref().map(|pool| &pool.meta),
        launch.class.as_ref().map(|class| &class.meta),
    ];
    metas.map(|meta| meta.map(|meta| (meta.uid.clone(), meta.generation)))
}

pub(super) struct Pools<'a> {
    context: &'a Context,
    cloud: Cloud,
    history: &'a History,
    batcher: &'a Batcher,
    catalogues: Mutex<HashMap<Key, Fetched>>,
    fetched: Notify,
    billing: Arc<Billing>,
}

impl<'a> Pools<'a> {
    pub(super) fn new(
        context: &'a Context,
        cloud: Cloud,
        history: &'a History,
        batcher: &'a Batcher,
    ) -> Self {
        Self {
            context,
            cloud,
            history,
            batcher,
            catalogues: Mutex::default(),
            fetched: Notify::new(),
            billing: Arc::default(),
        }
    }

    fn launch_context(&self, view: &View, key: &Key) -> Option<LaunchContext> {
        let pool = view.pool(key).filter(|pool| self.context.scope.owns_pool(view, pool))?;
        Some(self.cloud.info.launch_context(view, Some(pool), pool.template.class.as_ref()))
    }

    fn current(&self, view: &View, key: &Key) -> Option<Fetched> {
        let wanted = generations(&self.launch_context(view, key)?);
        self.catalogues.lock().get(key).filter(|it| it.generations == wanted).cloned()
    }

    /// What the pools can launch now. It also brings what `seen` says of them up to date.
    pub(super) fn supply(&self, at: Snapshot<'_>, seen: &mut Observed) -> Supply {
        let (set_aside, unconfirmed) = (self.history.set_aside(), self.history.unconfirmed());
        let mut supply = Supply { set_aside, unconfirmed: unconfirmed.len(), ..Supply::default() };
        let patient = unconfirmed.iter().filter(|it| it.tries < PATIENT_TRIES);
        seen.unconfirmed_pods =
            patient.flat_map(|it| planned_pods::of(&it.new.claim)).map(String::from).collect();
        for pool in at.our_pools() {
            let (key, backoff) = (pool.key(), LaunchBackoff::current(at.view, pool, at.now));
            // The limits cannot count an unconfirmed claim, so its pool creates no other.
            let unconfirmed =
                unconfirmed.iter().find(|it| it.new.claim.pool_key() == Some(pool.key()));
            let why = match self.current(at.view, &key) {
                None => Some("its instance types are not known yet".into()),
                Some(fetched) => (fetched.problem)
                    .or_else(|| unconfirmed.map(|it| conditions::unconfirmed(it).1))
                    .or_else(|| backoff.holds_pool(at.now).then(|| backoff.describe())),
            };
            supply.excluded.extend(why.map(|why| (key.clone(), why)));
            if let Some((listed, listed_at)) = self.listed(&key) {
                let catalogue = less_launches(at, corrected(at.view, &key, &listed), listed_at);
                supply.catalogues.insert(key.clone(), catalogue);
                seen.listed.insert(key.clone(), listed);
            }
            seen.backoffs.insert(key, backoff);
        }
        supply
    }

    pub(super) fn listed(&self, key: &Key) -> Option<(Catalogue, Timestamp)> {
        self.catalogues.lock().get(key).and_then(|it| Some((it.listed.clone()?, it.listed_at)))
    }

    /// Waits a little for the catalogues of new and edited pools. Otherwise a pool with a lower
    /// weight could get their pods only because its catalogue came first.
    pub(super) async fn await_catalogues(&self) {
        let has_all = |at: Snapshot<'_>| {
            at.our_pools().iter().all(|pool| self.current(at.view, &pool.key()).is_some())
        };
        let wait = async {
            while !self.context.snapshot(has_all) {
                self.fetched.notified().await;
            }
        };
        let _ = tokio::time::timeout(CATALOGUE_WAIT, wait).await;
    }

    pub(super) async fn run(&self) -> Infallible {
        let (cluster, queue) = (&self.context.cluster, Queue::new("provisioning", 64));
        let (billing, scope) = (self.billing.clone(), self.context.scope.clone());
        let policies = self.cloud.info.repair_policies.clone();
        let _counting =
            cluster.subscribe(move |view, change| billing.observe(view, &scope, &policies, change));
        let trigger = queue.trigger();
        let _subscription = cluster.subscribe(move |view, change| match change.objects().last() {
            Some(Object::Pool(pool)) => trigger.now(pool.key()),
            Some(Object::PoolState(state)) => trigger.all(state.pool_key()),
            Some(Object::NodeClass(_)) => trigger.all(view.pools().map(|pool| pool.key())),
            Some(Object::Claim(claim)) => claim
                .pool_key()
                .into_iter()
                .for_each(|pool| trigger.after(pool, Duration::from_secs(1))),
            _ => {}
        });
        queue.trigger().all(cluster.view().pools().map(|pool| pool.key()));
        queue.run(self.context, |key| self.reconcile(key)).await
    }

    async fn reconcile(&self, key: Key) -> Result<Requeue, Error> {
        let launch = self.launch_context(&self.context.cluster.view(), &key);
        let Some((stored, launch)) = launch.and_then(|it| Some((it.pool.clone()?, it))) else {
            self.catalogues.lock().remove(&key);
            self.billing.forget(&key);
            return Ok(Requeue::Never);
        };
        let basics = [validity(&stored), class_readiness(&self.cloud.info, &stored, &launch)];
        let problem =
            basics.iter().find(|condition| !condition.is_true()).and_then(|c| c.message.clone());
        if let Some(problem) = problem.as_deref().filter(|_| !basics[0].is_true()) {
            self.context.events.publish(
                Event::warning(&stored, "NodePoolValidationFailed", problem).about(problem),
            );
        }
        let (mut wanted, now) = (Pool::clone(&stored), clock::now());
        basics.into_iter().for_each(|condition| wanted.set_condition(condition, now));
        self.set_health(&mut wanted, &launch, now);
        self.context.snapshot(|at| {
            let backoff = LaunchBackoff::current(at.view, &stored, at.now);
            let unconfirmed = self.history.unconfirmed_of(&key).filter(|it| it.tries > 1);
            let problem = unconfirmed.as_ref().map(conditions::unconfirmed);
            let problem = problem.or_else(|| conditions::failing(at, &stored, &backoff));
            report(&mut wanted, LAUNCHES_SUCCEEDING, problem, now);
        });
        // This is written first, so that a provider that hangs does not hide an invalid pool.
        let written = self.context.api.update_pool_status(&stored, &wanted).await;

        let (listed, listed_at) = self.listed(&key).unzip();
        let listed_at = listed_at.unwrap_or(now);
        let mut fetched = Fetched { generations: generations(&launch), listed, listed_at, problem };
        let unusable = match fetched.problem {
            Some(_) => None,
            None => self.fetch(&stored, &launch, &mut fetched).await,
        };
        let last = self.catalogues.lock().insert(key.clone(), fetched.clone());
        if !last.is_some_and(|it| it.says_the_same(&fetched)) {
            self.batcher.open();
            self.fetched.notify_one();
        }
        written?;
        self.report_catalogue(&key, &fetched, unusable).await?;
        let prices =
            self.context.snapshot(|at| Some(corrected(at.view, &key, fetched.listed.as_ref()?)));
        self.billing.store(self.context, &key, prices.as_ref()).await?;
        Ok(Requeue::After(REFRESH))
    }

    /// Asks the provider, and returns why its answer is of no use.
    async fn fetch(
        &self,
        pool: &Pool,
        launch: &LaunchContext,
        fetched: &mut Fetched,
    ) -> Option<Problem<'static>> {
        let began = clock::now();
        let answer = self.cloud.catalogue(launch).await;
        let real =
            answer.as_ref().map(|it| corrected(&self.context.cluster.view(), &pool.key(), it));
        let unusable = conditions::unusable(pool, real.as_ref().map_err(ToString::to_string));
        match &unusable {
            None => (fetched.listed, fetched.listed_at) = (answer.ok(), began),
            Some((reason, problem)) => {
                self.context.events.publish(Event::warning(pool, reason, problem));
                fetched.problem = Some(problem.clone());
            }
        }
        unusable
    }

    async fn report_catalogue(
        &self,
        key: &Key,
        Fetched { listed, problem, .. }: &Fetched,
        unusable: Option<Problem<'static>>,
    ) -> Result<(), Error> {
        let Some(stored) = self.context.cluster.view().pool(key).cloned() else { return Ok(()) };
        let (mut wanted, now) = (Pool::clone(&stored), clock::now());
        let usable = listed.as_ref().filter(|_| problem.is_none());
        let sold_out = || conditions::sold_out(&stored, usable?, &self.history.set_aside());
        report(&mut wanted, TYPES_AVAILABLE, unusable.or_else(sold_out), now);
        if let Some(listed) = listed {
            let mismatch = conditions::mismatch(&self.context.cluster.view(), &stored, listed);
            for (kind, problem) in [
                (TYPES_MATCH_NODES, mismatch),
                (REQUIREMENTS_DEFINED, conditions::undefined_labels(&stored, listed)),
            ] {
                if let Some((reason, message)) = &problem
                    && failed(&stored, kind).is_none_or(|it| it.message.as_ref() != Some(message))
                {
                    let event = Event::warning(&stored, reason, message).about(message);
                    self.context.events.publish(event);
                }
                report(&mut wanted, kind, problem, now);
            }
        }
        self.context.api.update_pool_status(&stored, &wanted).await
    }

    fn set_health(&self, pool: &mut Pool, launch: &LaunchContext, now: Timestamp) {
        let held = pool.status.conditions.get(Pool::REGISTRATION_HEALTHY);
        let mut is_outdated = held.is_none_or(|held| {
            held.observed_generation.is_some_and(|at| at != pool.meta.generation)
        });
        if pool.version == lifecycle_api::ApiVersion::V1 {
            let class = launch.class.as_ref().map(|class| class.meta.generation);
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
        pool.set_condition(condition, now);
    }
}
