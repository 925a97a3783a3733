//! Remembers when something may next be tried.

use std::{hash::Hash, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::hash::HashMap;

/// Exponential back-off with jitter for each key. A restart forgets it, which only causes an earlier try.
pub(crate) struct Backoff<K> {
    first: Duration,
    longest: Duration,
    entries: Mutex<HashMap<K, Entry>>,
}

struct Entry {
    failures: u32,
    not_before: Instant,
}

impl<K: Eq + Hash + Clone> Backoff<K> {
    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, entries: Mutex::default() }
    }

    /// How long `key` must still wait.
    pub(crate) fn wait(&self, key: &K) -> Option<Duration> {
        let not_before = self.entries.lock().get(key)?.not_before;
        not_before.checked_duration_since(Instant::now()).filter(|wait| !wait.is_zero())
    }

    /// How long until the next key that is waiting may go.
    pub(crate) fn shortest_wait(&self) -> Option<Duration> {
        let (entries, now) = (self.entries.lock(), Instant::now());
        entries.values().filter_map(|entry| entry.not_before.checked_duration_since(now)).min()
    }

    /// Whether `key` has been held back since it was last forgotten.
    pub(crate) fn contains(&self, key: &K) -> bool {
        self.entries.lock().contains_key(key)
    }

    /// Holds `key` back for twice as long as the last time, and returns how long.
    pub(crate) fn back_off(&self, key: &K) -> Duration {
        let failures = self.entries.lock().get(key).map_or(0, |entry| entry.failures);
        let pause = self.first.saturating_mul(1 << failures.min(20)).min(self.longest);
        self.set(key, failures.saturating_add(1), pause.mul_f64(1.0 - fastrand::f64() / 5.0))
    }

    /// Holds `key` back for `pause`, and returns it.
    pub(crate) fn hold(&self, key: &K, pause: Duration) -> Duration {
        self.set(key, 0, pause.min(Duration::from_hours(24)))
    }

    /// Holds `key` back for `pause` if there is one, and otherwise backs it off.
    pub(crate) fn hold_or_back_off(&self, key: &K, pause: Option<Duration>) -> Duration {
        pause.map_or_else(|| self.back_off(key), |pause| self.hold(key, pause))
    }

    fn set(&self, key: &K, failures: u32, pause: Duration) -> Duration {
        self.entries
            .lock()
            .insert(key.clone(), Entry { failures, not_before: Instant::now() + pause });
        pause
    }

    pub(crate) fn forget(&self, key: &K) {
        self.entries.lock().remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn pauses_double_up_to_the_limit_with_jitter() {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5));
        for most in [1.0, 2.0, 4.0, 5.0, 5.0] {
            let pause = backoff.back_off(&"a");
            assert!((0.8 * most..=most).contains(&pause.as_secs_f64()), "{pause:?}");
            assert_eq!((backoff.wait(&"a"), backoff.wait(&"b")), (Some(pause), None));
            tokio::time::advance(pause).await;
            assert_eq!(backoff.wait(&"a"), None);
        }
        backoff.forget(&"a");
        assert!(backoff.back_off(&"a") <= Duration::from_secs(1));
    }
}
