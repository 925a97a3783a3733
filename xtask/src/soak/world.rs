//! What the soak's actors share.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use fastrand::Rng;
use jiff::Timestamp;
use joiner_checker::{Fact, Objects};
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

use super::journal::Journal;
use crate::api::Api;

pub(super) struct World {
    pub(super) api: Api,
    pub(super) journal: Mutex<Journal>,
    /// The latest copy of each watched object.
    pub(super) objects: Mutex<Objects>,
    /// Receives Joiner's actions that no watch shows, to be recorded after the changes that caused
    /// them.
    pub(super) actions: UnboundedSender<(Timestamp, Fact)>,
    counts: Mutex<BTreeMap<(&'static str, &'static str), u64>>,
    has_faults: AtomicBool,
}

impl World {
    pub(super) fn new(api: Api, actions: UnboundedSender<(Timestamp, Fact)>) -> Self {
        Self {
            api,
            journal: Mutex::default(),
            objects: Mutex::default(),
            actions,
            counts: Mutex::default(),
            has_faults: AtomicBool::new(false),
        }
    }

    /// Whether faults and churn are on.
    pub(super) fn has_faults(&self) -> bool {
        self.has_faults.load(Ordering::Relaxed)
    }

    pub(super) fn set_faults(&self, has_faults: bool) {
        self.has_faults.store(has_faults, Ordering::Relaxed);
    }

    pub(super) fn cause(&self, fact: Fact) {
        self.journal.lock().cause(fact);
    }

    pub(super) fn record_action(&self, fact: Fact) {
        // This fails only once the soak is over.
        let _ = self.actions.send((Timestamp::now(), fact));
    }

    pub(super) fn count(&self, topic: &'static str, what: &'static str) {
        self.add(topic, what, 1);
    }

    pub(super) fn add(&self, topic: &'static str, what: &'static str, times: usize) {
        *self.counts.lock().entry((topic, what)).or_default() += times as u64;
    }

    pub(super) fn total(&self, topic: &str) -> u64 {
        self.counts.lock().iter().filter(|((of, _), _)| *of == topic).map(|(_, times)| times).sum()
    }

    /// One line for each topic.
    pub(super) fn summary(&self) -> String {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for ((topic, what), times) in self.counts.lock().iter() {
            topics.entry(*topic).or_default().push(format!("{what} {times}"));
        }
        let line = |(topic, parts): (_, Vec<_>)| {
            format!("{topic}: {} ({})\n", self.total(topic), parts.join(", "))
        };
        topics.into_iter().map(line).collect()
    }
}

/// Random choices. Each actor has its own stream, forked from the seed's.
pub(super) trait RngExt {
    fn percent(&mut self, chance: u32) -> bool;
    fn millis(&mut self, range: Range<u64>) -> Duration;
}

impl RngExt for Rng {
    fn percent(&mut self, chance: u32) -> bool {
        self.u32(..100) < chance
    }

    fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.u64(range))
    }
}
