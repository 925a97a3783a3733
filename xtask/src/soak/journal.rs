//! Puts what happened into one order, so that no check depends on which watch was faster.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use joiner_checker::{Entry, Fact, Kind, Object};
use serde_json::Value;

#[derive(Default)]
pub(super) struct Journal {
    /// By revision, then by arrival, with a revision's own change first.
    waiting: BTreeMap<(u64, u64), Entry>,
    arrivals: u64,
    /// How far each kind's watch has come.
    progress: [u64; Kind::ALL.len()],
}

impl Journal {
    pub(super) fn advance(&mut self, kind: Kind, revision: u64) {
        let progress = &mut self.progress[kind as usize];
        *progress = revision.max(*progress);
    }

    pub(super) fn change(&mut self, kind: Kind, object: Arc<Value>, is_gone: bool) {
        let (revision, fact) = (object.revision(), Fact::Changed { kind, object, is_gone });
        self.waiting.insert((revision, 0), Entry { revision, at: Timestamp::now(), fact });
        self.advance(kind, revision);
    }

    /// Records `fact` before every change that it can cause.
    pub(super) fn cause(&mut self, fact: Fact) {
        let revision = self.progress.into_iter().max().unwrap_or_default();
        self.file(Entry { revision, at: Timestamp::now(), fact });
    }

    /// Records `entry` after the changes up to its revision.
    pub(super) fn file(&mut self, entry: Entry) {
        self.arrivals += 1;
        self.waiting.insert((entry.revision, self.arrivals), entry);
    }

    /// Takes the entries that every watch has passed, whose order is therefore final.
    pub(super) fn take_final(&mut self) -> impl Iterator<Item = Entry> + use<> {
        let slowest = self.progress.into_iter().min().unwrap_or_default();
        let later = self.waiting.split_off(&(slowest + 1, 0));
        std::mem::replace(&mut self.waiting, later).into_values()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn entries_wait_for_the_slowest_watch_and_leave_in_order() {
        let at = |revision: &str| Arc::new(json!({"metadata": {"resourceVersion": revision}}));
        let mut journal = Journal::default();
        journal.change(Kind::Node, at("7"), false);
        journal.cause(Fact::Released { node: "n".into() });
        journal.change(Kind::Node, at("9"), false);
        assert_eq!(journal.take_final().count(), 0);

        journal.change(Kind::Pod, at("5"), false);
        Kind::ALL[1..].iter().for_each(|kind| journal.advance(*kind, 8));
        let is_change = |entry: &Entry| matches!(entry.fact, Fact::Changed { .. });
        let taken: Vec<_> = journal.take_final().map(|it| (it.revision, is_change(&it))).collect();
        assert_eq!(taken, [(5, true), (7, true), (7, false)]);
    }
}
