//! What the soak's actors share.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use fastrand::Rng;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedSender;

use super::{
    journal::{Fact, Journal},
    objects::Objects,
};
use crate::api::Api;

pub(super) struct World {
    pub(super) api: Api,
    pub(super) journal: Mutex<Journal>,
    /// The latest that each watch has said.
    pub(super) objects: Mutex<Objects>,
    /// Takes what Joiner does outside the watched objects, to be filed after its reasons.
    pub(super) deeds: UnboundedSender<(Timestamp, Fact)>,
    tally: Mutex<BTreeMap<(&'static str, &'static str), u64>>,
    is_stormy: AtomicBool,
}

impl World {
    pub(super) fn new(api: Api, deeds: UnboundedSender<(Timestamp, Fact)>) -> Self {
        Self {
            api,
            journal: Mutex::default(),
            objects: Mutex::default(),
            deeds,
            tally: Mutex::default(),
            is_stormy: AtomicBool::new(false),
        }
    }

    /// Whether faults and churn are on.
    pub(super) fn is_stormy(&self) -> bool {
        self.is_stormy.load(Ordering::Relaxed)
    }

    pub(super) fn set_stormy(&self, is_stormy: bool) {
        self.is_stormy.store(is_stormy, Ordering::Relaxed);
    }

    pub(super) fn cause(&self, fact: Fact) {
        self.journal.lock().cause(fact);
    }

    pub(super) fn deed(&self, fact: Fact) {
        // This fails only once the soak is over.
        let _ = self.deeds.send((Timestamp::now(), fact));
    }

    pub(super) fn count(&self, topic: &'static str, what: &'static str) {
        self.add(topic, what, 1);
    }

    pub(super) fn add(&self, topic: &'static str, what: &'static str, times: usize) {
        *self.tally.lock().entry((topic, what)).or_default() += times as u64;
    }

    pub(super) fn total(&self, topic: &str) -> u64 {
        self.tally.lock().iter().filter(|((of, _), _)| *of == topic).map(|(_, times)| times).sum()
    }

    /// One line for each topic.
    pub(super) fn summary(&self) -> String {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for ((topic, what), times) in self.tally.lock().iter() {
            topics.entry(*topic).or_default().push(format!("{what} {times}"));
        }
        let line = |(topic, parts): (_, Vec<_>)| {
            format!("{topic}: {} ({})\n", self.total(topic), parts.join(", "))
        };
        topics.into_iter().map(line).collect()
    }
}

/// Random choices. Each actor has its own stream, forked from the seed's.
pub(super) trait Dice {
    fn percent(&mut self, chance: u32) -> bool;
    fn millis(&mut self, range: Range<u64>) -> Duration;
}

impl Dice for Rng {
    fn percent(&mut self, chance: u32) -> bool {
        self.u32(..100) < chance
    }

    fn millis(&mut self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.u64(range))
    }
}
