//! Stand-ins for kube-controller-manager and kube-scheduler. They serve the namespace `default`.

mod budgets;
mod collector;
mod daemon_sets;
mod deployments;
mod jobs;
mod node_lifecycle;
pub(crate) mod pod;
mod scheduler;
mod stateful_sets;
mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use joiner_checker::Object;
use tokio::{
    sync::mpsc::unbounded_channel,
    time::{Instant, timeout_at},
};

pub(crate) use self::volumes::affinities_of;
use crate::api::{ApiServer, Change, Notice, Store};

const MANAGER: &str = "controller-manager";

impl ApiServer {
    /// Starts the controllers for owners, Nodes, workloads and PodDisruptionBudgets.
    pub fn start_controller_manager(&self) {
        self.store().taints_new_nodes = true;
        collector::start(self);
        node_lifecycle::start(self);
        deployments::start(self);
        stateful_sets::start(self);
        daemon_sets::start(self);
        jobs::start(self);
        budgets::start(self);
    }

    /// Starts the scheduler.
    pub fn start_scheduler(&self) {
        scheduler::start(self);
    }

    /// Starts a CSI driver, which makes zonal volumes and attaches them.
    pub(crate) fn start_storage(&self) {
        volumes::start(self);
    }

    /// Starts a controller. `keys` says what a change of `plurals` makes due, a moment later.
    /// `reconcile` returns when its key is due again.
    pub(crate) fn control(
        &self,
        plurals: &[impl AsRef<str>],
        keys: impl Fn(&Store, &Change) -> Vec<String> + Send + 'static,
        mut reconcile: impl FnMut(&mut Store, &str) -> Option<Duration> + Send + 'static,
    ) {
        let (server, (sender, mut changes)) = (self.clone(), unbounded_channel());
        plurals.iter().for_each(|it| server.store().subscribe(it.as_ref(), sender.clone()));
        tokio::spawn(async move {
            let mut queue = Queue::default();
            loop {
                let notice = match queue.by_time.first() {
                    Some((due, _)) => timeout_at(*due, changes.recv()).await.ok().flatten(),
                    None => changes.recv().await,
                };
                let store = &mut *server.store();
                if let Some(Notice::Changed(change)) = notice {
                    let lag = Duration::from_millis(fastrand::u64(5..60));
                    keys(store, &change).into_iter().for_each(|key| queue.add(key, lag));
                } else if let Some(key) = queue.pop()
                    && let Some(pause) = reconcile(store, &key)
                {
                    queue.add(key, pause);
                }
            }
        });
    }

    /// Starts the controller of a kind of workload, which its own changes and its pods' make due.
    fn control_workload(
        &self,
        (kind, plural): (&'static str, &'static str),
        dependents: &str,
        reconcile: fn(&mut Store, &serde_json::Value) -> Option<Duration>,
    ) {
        let keys = move |_: &Store, change: &Change| {
            let owner = change.object.controller();
            let name = (owner["kind"] == kind).then(|| owner.text("/name"));
            name.or(change.is(plural).then(|| change.object.name()))
                .map(String::from)
                .into_iter()
                .collect()
        };
        self.control(&[plural, dependents], keys, move |store, name| {
            reconcile(store, &*store.get(plural, name).filter(|it| !it.is_deleting())?)
        });
    }
}

/// Each key is due once, at the earliest time that was asked for.
#[derive(Default)]
struct Queue {
    by_time: BTreeSet<(Instant, String)>,
    by_key: BTreeMap<String, Instant>,
}

impl Queue {
    fn add(&mut self, key: String, pause: Duration) {
        let due = Instant::now() + pause;
        if self.by_key.get(&key).is_none_or(|held| due < *held) {
            if let Some(held) = self.by_key.insert(key.clone(), due) {
                self.by_time.remove(&(held, key.clone()));
            }
            self.by_time.insert((due, key));
        }
    }

    fn pop(&mut self) -> Option<String> {
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some(key)
    }
}

/// The names of `objects`.
pub(crate) fn names<T: AsRef<serde_json::Value>>(
    objects: impl IntoIterator<Item = T>,
) -> Vec<String> {
    objects.into_iter().map(|it| it.as_ref().name().to_owned()).collect()
}
