//! What undoing a command does besides restoring its nodes.

use std::{collections::BTreeSet, sync::Arc};

use lifecycle_api::{Claim, Key};

use super::command::Command;
use crate::{
    rules::{blockers, has_workload, pause::Failure},
    runtime::Snapshot,
};

pub(super) struct Undo {
    pub(super) scope: BackoffScope,
    /// The pools that had the failure.
    pub(super) pools: BTreeSet<Key>,
    pub(super) why: String,
    /// The replacements to delete.
    pub(super) discard: Vec<Arc<Claim>>,
}

/// What waits before it is disrupted again.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum BackoffScope {
    /// The command was called off, which says nothing about the next one.
    Nothing,
    /// Only this claim, so that the pool's others are tried.
    Claim,
    Pool(Failure),
}

impl Undo {
    /// Adds what follows from the kind of `command`, whichever check has failed.
    pub(super) fn completed(mut self, at: Snapshot<'_>, command: &Command) -> Self {
        // Provisioning would buy from a failing pool again, so only a move can leave one out.
        if self.pools.is_empty() || !command.is_move() {
            self.pools = command.pools();
        }
        if !command.is_move() {
            return self;
        }
        let replacements = command.replacements();
        if self.scope != BackoffScope::Nothing {
            self.scope = BackoffScope::Pool(match replacements.is_empty() {
                true => Failure::MoveUndone,
                false => Failure::MoveReplacementsUnused,
            });
        }
        // A node that was bought for other pods is left to emptiness.
        let is_unused = |it: &&Arc<Claim>| {
            (command.leader().is_none()
                || command.planned_claims().any(|new| new.key() == it.key()))
                && !it.meta.is_deleting()
                && !has_workload(at.view, it)
                && !blockers::is_nominated(it, at.now)
        };
        let new = replacements.iter().filter_map(|key| at.view.claim(key));
        self.discard.extend(new.filter(is_unused).cloned());
        self.discard.sort_by_key(|it| it.key());
        self.discard.dedup_by_key(|it| it.key());
        self
    }
}
