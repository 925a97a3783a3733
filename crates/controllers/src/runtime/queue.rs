//! Runs a reconciler over keys: never one key twice at once, only on a synced cache, and with
//! back-off after a failure.

use std::{collections::VecDeque, convert::Infallible, fmt::Display, hash::Hash, time::Duration};

use futures::{
    FutureExt, StreamExt,
    channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded},
    stream::FuturesUnordered,
};
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use lifecycle_core::text::one_line;
use tokio::time::Instant;

use super::{Backoff, Context, Requeue, metrics};
use crate::{Error, clock, hash::HashSet};

/// Timers cannot be cancelled, so long ones are cut to this and set again, to bound memory.
const MAX_TIMER: Duration = Duration::from_mins(5);

/// Adds keys to a queue.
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
        let run_at = Instant::now() + pause.min(MAX_TIMER);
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

    pub(crate) async fn run<F>(self, context: &Context, reconcile: impl Fn(K) -> F) -> Infallible
    where
        F: Future<Output = Result<Requeue, Error>>,
    {
        let Self { name, workers, trigger, requests } = self;
        let failing = Backoff::new(Duration::from_millis(50), Duration::from_secs(10));
        let mut scheduler = std::pin::pin!(scheduler(requests));
        let (mut running, mut keys) = (FuturesUnordered::new(), DueKeys::new());
        let mut load = metrics::Load::new(name);
        let mut was_synced = false;
        loop {
            let is_synced = context.is_synced();
            if is_synced && !was_synced {
                *context.resumed.lock() = clock::now();
            }
            was_synced = is_synced;
            while is_synced
                && running.len() < workers
                && let Some(key) = keys.start_next()
            {
                if let Some(pause) = failing.wait(&key) {
                    keys.finish(&key);
                    trigger.after(key, pause);
                } else {
                    let timed = metrics::timed(name, reconcile(key.clone()));
                    running.push(timed.map(move |outcome| (key, outcome)));
                }
            }
            load.set(keys.due.len(), running.len());
            tokio::select! {
                biased;
                Some((key, outcome)) = running.next() => {
                    keys.finish(&key);
                    match outcome {
                        Ok(requeue) => {
                            failing.forget(&key);
                            if let Requeue::After(pause) = requeue {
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
                Some(key) = scheduler.next() => keys.add(key),
                () = context.synced(), if !is_synced => {}
            }
        }
    }
}

/// The keys that are due, in order of arrival. kube's scheduler could hold them, but does
/// not tell how many there are.
struct DueKeys<K> {
    due: HashSet<K>,
    busy: HashSet<K>,
    /// Those that are due and not busy.
    order: VecDeque<K>,
}

impl<K: Eq + Hash + Clone> DueKeys<K> {
    fn new() -> Self {
        Self { due: HashSet::default(), busy: HashSet::default(), order: VecDeque::new() }
    }

    fn add(&mut self, key: K) {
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

/// Logs and counts a failed reconcile. A conflict is routine, so it is only logged for debugging.
pub(crate) fn report(controller: &str, key: &impl Display, error: &Error) {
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
    fn a_key_that_comes_due_during_its_reconcile_gets_one_more_afterwards() {
        let mut keys = DueKeys::new();
        "aba".chars().for_each(|key| keys.add(key));
        assert_eq!(keys.start_next(), Some('a'));
        "aac".chars().for_each(|key| keys.add(key));
        assert_eq!(keys.due.len(), 3);
        assert_eq!([(); 3].map(|()| keys.start_next()), [Some('b'), Some('c'), None]);
        "ab".chars().for_each(|key| keys.finish(&key));
        assert_eq!([(); 2].map(|()| keys.start_next()), [Some('a'), None]);
        assert!(keys.due.is_empty());
    }
}
