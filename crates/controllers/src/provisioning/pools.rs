//! Keeps each pool's conditions and catalogue. Each pool has its own turns, so one whose
//! catalogue is slow or broken holds up no other.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use cloudprovider::{ProviderInfo, Template};
use cluster_state::{Object, View};
use jiff::Timestamp;
use lifecycle_api::{Catalogue, Key, Pool};
use lifecycle_core::{Condition, ConditionStatus, text::one_line};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    batch::Batcher,
    history::{History, Outcome},
};
use crate::{
    Error,
    runtime::{Cloud, Context, Event, Next, Queue},
};

const REFRESH: Duration = Duration::from_secs(15);
/// How long a round waits for catalogues that have not come yet.
const PATIENCE: Duration = Duration::from_secs(5);

/// The generations of a pool and of its class, with their UIDs.
type Edition = [Option<(String, i64)>; 2];

/// A pool's catalogue, or why it has none.
type Fetched = Result<Catalogue, String>;

fn edition(template: &Template) -> Edition {
    let metas = [
        template.pool.as_ref().map(|pool| &pool.meta),
        template.class.as_ref().map(|class| &class.meta),
    ];
    metas.map(|meta| meta.map(|meta| (meta.uid.clone(), meta.generation)))
}

pub(super) struct Pools<'a> {
    context: &'a Context,
    cloud: Cloud,
    history: &'a History,
    batcher: &'a Batcher,
    catalogues: Mutex<HashMap<Key, (Edition, Fetched)>>,
    fetched: Notify,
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
        }
    }

    fn template(&self, view: &View, key: &Key) -> Option<Template> {
        let pool = view.pool(key).filter(|pool| self.context.scope.owns_pool(view, pool))?;
        Some(self.cloud.template(view, Some(pool), pool.template.class.as_ref()))
    }

    fn current(&self, view: &View, key: &Key) -> Option<Fetched> {
        let wanted = edition(&self.template(view, key)?);
        self.catalogues
            .lock()
            .get(key)
            .filter(|(held, _)| *held == wanted)
            .map(|(_, it)| it.clone())
    }

    /// The catalogue of a pool that may launch now, or why it may not.
    pub(super) fn usable(&self, view: &View, pool: &Pool) -> Result<Catalogue, String> {
        if pool.meta.is_deleting() {
            return Err("it is being deleted".into());
        }
        let catalogue =
            self.current(view, &pool.key()).ok_or("its instance types are not known yet")??;
        if self.history.is_backing_off(&pool.key()) {
            return Err("it is backing off because its claims have failed".into());
        }
        Ok(catalogue)
    }

    /// The last catalogue that the pool had, for sizing the claims that it has already.
    pub(super) fn last_catalogue(&self, key: &Key) -> Option<Catalogue> {
        self.catalogues.lock().get(key)?.1.clone().ok()
    }

    /// Waits a little for pools that are new or edited, so that a lighter pool does not get
    /// their pods only by answering first.
    pub(super) async fn settled(&self) {
        let is_settled = || {
            let view = self.context.cluster.view();
            let ours = view.pools().filter(|pool| self.context.scope.owns_pool(&view, pool));
            ours.map(|pool| pool.key())
                .collect::<Vec<_>>()
                .iter()
                .all(|key| self.current(&view, key).is_some())
        };
        let wait = async {
            while !is_settled() {
                self.fetched.notified().await;
            }
        };
        let _ = tokio::time::timeout(PATIENCE, wait).await;
    }

    pub(super) async fn run(&self) -> Infallible {
        let (cluster, queue) = (&self.context.cluster, Queue::new("provisioning", 64));
        let trigger = queue.trigger();
        let _subscription = cluster.subscribe(move |view, change| match change.objects().last() {
            Some(Object::Pool(pool)) => trigger.now(pool.key()),
            Some(Object::NodeClass(_)) => trigger.all(view.pools().map(|pool| pool.key())),
            Some(Object::Claim(claim)) => claim
                .pool_key()
                .into_iter()
                .for_each(|pool| trigger.after(pool, Duration::from_secs(1))),
            _ => {}
        });
        queue.trigger().all(cluster.view().pools().map(|pool| pool.key()));
        queue.run(cluster, |key| self.reconcile(key)).await
    }

    async fn reconcile(&self, key: Key) -> Result<Next, Error> {
        let template = self.template(&self.context.cluster.view(), &key);
        let Some((stored, template)) = template.and_then(|it| Some((it.pool.clone()?, it))) else {
            self.catalogues.lock().remove(&key);
            return Ok(Next::Idle);
        };
        let conditions = [validity(&stored), class_readiness(&self.cloud.info, &stored, &template)];
        let fault = conditions
            .iter()
            .find(|condition| !condition.is_true())
            .and_then(|c| c.message.clone());
        if let Some(fault) = fault.as_deref().filter(|_| !conditions[0].is_true()) {
            self.context
                .events
                .publish(Event::warning(&stored, "NodePoolValidationFailed", fault).about(fault));
        }
        let (mut wanted, now) = (Pool::clone(&stored), Timestamp::now());
        conditions.into_iter().for_each(|condition| wanted.set_condition(condition, now));
        self.set_health(&mut wanted, &template, now);
        let written = self.context.api.update_pool_status(&stored, &wanted).await;

        let catalogue = match fault {
            Some(fault) => Err(fault),
            None => self.fetch(&stored, &template).await,
        };
        let entry = (edition(&template), catalogue);
        if self.catalogues.lock().insert(key, entry.clone()) != Some(entry) {
            self.batcher.open();
            self.fetched.notify_one();
        }
        written.map(|()| Next::After(REFRESH))
    }

    async fn fetch(&self, pool: &Pool, template: &Template) -> Fetched {
        let (reason, fault) = match self.cloud.catalogue(template).await {
            Ok(catalogue)
                if !catalogue.suitable(&pool.requirements(), &Default::default()).is_empty() =>
            {
                return Ok(catalogue);
            }
            Ok(_) => {
                ("NoCompatibleInstanceTypes", "no instance type meets its requirements".into())
            }
            Err(error) => ("InstanceTypesFailed", one_line(&error.to_string(), 300)),
        };
        self.context.events.publish(Event::warning(pool, reason, &fault));
        Err(fault)
    }

    fn set_health(&self, pool: &mut Pool, template: &Template, now: Timestamp) {
        let held = pool.status.conditions.get(Pool::REGISTRATION_HEALTHY);
        let mut is_outdated = held.is_none_or(|held| {
            held.observed_generation.is_some_and(|at| at != pool.meta.generation)
        });
        if pool.version == lifecycle_api::ApiVersion::V1 {
            let class = template.class.as_ref().map(|class| class.meta.generation);
            if std::mem::replace(&mut pool.status.node_class_observed_generation, class)
                .is_some_and(|old| Some(old) != class)
            {
                self.history.forget_outcomes(&pool.meta.uid);
                is_outdated = true;
            }
        }
        let health = |status| Condition::new(Pool::REGISTRATION_HEALTHY, status);
        let condition = match self.history.verdict(&pool.meta.uid) {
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

fn validity(pool: &Pool) -> Condition {
    match pool.validate() {
        Ok(()) => Condition::new(Pool::VALID, ConditionStatus::True),
        Err(invalid) => Condition::new(Pool::VALID, ConditionStatus::False)
            .because("NodePoolValidationFailed", one_line(&invalid.to_string(), 500)),
    }
}

fn class_readiness(info: &ProviderInfo, pool: &Pool, template: &Template) -> Condition {
    let ready = Condition::new(Pool::CLASS_READY, ConditionStatus::True);
    let Some(wanted) = pool.template.class.as_ref().filter(|_| info.has_class_objects) else {
        return ready;
    };
    let (reason, state) =
        match template.class.as_ref().map(|class| (class, class.status.conditions.get("Ready"))) {
            None => ("NodeClassNotFound", "does not exist"),
            Some((class, _)) if class.meta.is_deleting() => {
                ("NodeClassTerminating", "is being deleted")
            }
            Some((_, Some(it))) if it.status == ConditionStatus::Unknown => {
                ("NodeClassReadinessUnknown", "is not ready yet")
            }
            Some((_, Some(it))) if !it.is_true() => {
                (it.reason.as_deref().unwrap_or("NodeClassNotReady"), "is not ready")
            }
            Some(_) => return ready,
        };
    let message = one_line(&format!("the {} {} {state}", info.class_kind.kind, wanted.name), 500);
    Condition::new(Pool::CLASS_READY, ConditionStatus::False).because(reason, message)
}
