//! Runs a reconciler over keys: never one key twice at once, only on a synced cache, and with
//! back-off after a failure.

use std::{
    collections::{HashSet, VecDeque},
    convert::Infallible,
    fmt::Display,
    hash::Hash,
    time::Duration,
};

use cluster_state::Cluster;
use futures::{
    FutureExt, StreamExt,
    channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded},
    stream::FuturesUnordered,
};
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use lifecycle_core::text::one_line;
use tokio::time::Instant;

use super::{Pacer, metrics};
use crate::Error;

/// A timer cannot be cancelled, so a long one would outlive its object. It is set again instead.
const LONGEST_TIMER: Duration = Duration::from_mins(5);

/// When a key wants its next turn, if nothing changes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Next {
    #[default]
    Idle,
    After(Duration),
}

impl Next {
    /// Brings the turn forward to `pause` from now, unless it is sooner.
    pub(crate) fn within(&mut self, pause: Duration) {
        *self = Self::After(if let Self::After(held) = *self { held.min(pause) } else { pause });
    }
}

/// Asks a queue for turns.
pub(crate) struct Trigger<K>(UnboundedSender<ScheduleRequest<K>>);

impl<K> Clone for Trigger<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K> Trigger<K> {
    pub(crate) fn now(&self, key: K) {
        self.after(key, Duration::ZERO);
    }

    pub(crate) fn all(&self, keys: impl IntoIterator<Item = K>) {
        keys.into_iter().for_each(|key| self.now(key));
    }

    pub(crate) fn after(&self, key: K, pause: Duration) {
        let run_at = Instant::now() + pause.min(LONGEST_TIMER);
        // This fails only once the queue has stopped, when nothing is left to do.
        let _ = self.0.unbounded_send(ScheduleRequest { message: key, run_at });
    }
}

pub(crate) struct Queue<K> {
    name: &'static str,
    workers: usize,
    trigger: Trigger<K>,
    requests: UnboundedReceiver<ScheduleRequest<K>>,
}

impl<K: Eq + Hash + Clone + Display + Unpin> Queue<K> {
    pub(crate) fn new(name: &'static str, workers: usize) -> Self {
        let (sender, requests) = unbounded();
        Self { name, workers, trigger: Trigger(sender), requests }
    }

    pub(crate) fn trigger(&self) -> Trigger<K> {
        self.trigger.clone()
    }

    pub(crate) async fn run<F>(self, cluster: &Cluster, reconcile: impl Fn(K) -> F) -> Infallible
    where
        F: Future<Output = Result<Next, Error>>,
    {
        let Self { name, workers, trigger, requests } = self;
        let failing = Pacer::new(Duration::from_millis(50), Duration::from_secs(10));
        let mut scheduler = std::pin::pin!(scheduler(requests));
        let (mut running, mut line) = (FuturesUnordered::new(), Line::new());
        let mut load = metrics::Load::new(name);
        loop {
            let is_synced = cluster.is_synced();
            while is_synced
                && running.len() < workers
                && let Some(key) = line.start_next()
            {
                if let Some(pause) = failing.wait(&key) {
                    line.finish(&key);
                    trigger.after(key, pause);
                } else {
                    let pass = metrics::timed(name, reconcile(key.clone()));
                    running.push(pass.map(move |outcome| (key, outcome)));
                }
            }
            load.set(line.due.len(), running.len());
            tokio::select! {
                Some((key, outcome)) = running.next() => {
                    line.finish(&key);
                    match outcome {
                        Ok(next) => {
                            failing.forget(&key);
                            if let Next::After(pause) = next {
                                trigger.after(key, pause);
                            }
                        }
                        Err(error) => {
                            report(name, &key, &error);
                            let pause = failing.back_off(&key);
                            trigger.after(key, pause);
                        }
                    }
                }
                Some(key) = scheduler.next() => line.join(key),
                () = cluster.synced(), if !is_synced => {}
            }
        }
    }
}

/// The keys that are due, first come first served. kube's scheduler could hold them, but does
/// not tell how many there are.
struct Line<K> {
    due: HashSet<K>,
    busy: HashSet<K>,
    /// Those that are due and not busy.
    order: VecDeque<K>,
}

impl<K: Eq + Hash + Clone> Line<K> {
    fn new() -> Self {
        Self { due: HashSet::new(), busy: HashSet::new(), order: VecDeque::new() }
    }

    fn join(&mut self, key: K) {
        if self.due.insert(key.clone()) && !self.busy.contains(&key) {
            self.order.push_back(key);
        }
    }

    fn start_next(&mut self) -> Option<K> {
        let key = self.order.pop_front()?;
        self.busy.extend(self.due.take(&key));
        Some(key)
    }

    fn finish(&mut self, key: &K) {
        self.order.extend(self.busy.take(key).filter(|key| self.due.contains(key)));
    }
}

fn report(controller: &str, key: &impl Display, error: &Error) {
    let text = one_line(&error.to_string(), 1000);
    if error.is_outdated() {
        tracing::debug!(controller, object = %key, "{text}");
    } else {
        metrics::failed(controller);
        tracing::warn!(controller, object = %key, "{text}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_that_comes_due_during_its_turn_gets_one_more_afterwards() {
        let mut line = Line::new();
        "aba".chars().for_each(|key| line.join(key));
        assert_eq!(line.start_next(), Some('a'));
        "aac".chars().for_each(|key| line.join(key));
        assert_eq!(line.due.len(), 3);
        assert_eq!([(); 3].map(|()| line.start_next()), [Some('b'), Some('c'), None]);
        "ab".chars().for_each(|key| line.finish(&key));
        assert_eq!([(); 2].map(|()| line.start_next()), [Some('a'), None]);
        assert!(line.due.is_empty());
    }
}
