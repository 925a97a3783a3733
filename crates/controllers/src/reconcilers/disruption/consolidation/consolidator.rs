//! What consolidation keeps in memory between its passes.

use std::sync::{Arc, atomic::AtomicBool};

use lifecycle_api::Key;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{super::disruptor::Disruptor, choose::Timers};
use crate::hash::HashMap;

pub(in super::super) struct Consolidator<'a> {
    pub(super) disruptor: &'a Disruptor<'a>,
    /// Whether anything that a search reads has changed since the last one began.
    pub(super) is_dirty: Arc<AtomicBool>,
    /// The catalogues' revision at the last fetch.
    pub(super) revision: Mutex<u64>,
    /// Only the pass takes this lock.
    pub(super) passes: tokio::sync::Mutex<Memory>,
    /// No search begins before this.
    pub(super) paused_until: Mutex<Instant>,
}

#[derive(Default)]
pub(super) struct Memory {
    /// The timers that the last search saw; `None` if the next pass must search.
    pub(super) searched: Option<Timers>,
    pub(super) postponed_since: Option<Instant>,
    pub(super) count: usize,
    /// The values of `joiner/unconsolidatable` that are not written yet.
    pub(super) notes: HashMap<Key, Option<String>>,
}

impl<'a> Consolidator<'a> {
    pub(in super::super) fn new(disruptor: &'a Disruptor<'a>) -> Self {
        Self {
            disruptor,
            is_dirty: Arc::default(),
            revision: Mutex::default(),
            passes: Default::default(),
            paused_until: Mutex::new(Instant::now()),
        }
    }
}
