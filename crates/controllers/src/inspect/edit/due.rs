//! A node that an edit makes go, and what would keep it.

use std::sync::Arc;

use lifecycle_api::{Claim, DisruptionReason, Pool};
use lifecycle_core::text::one_line;
use serde::Serialize;

/// A node that would be replaced or removed.
#[derive(Debug, Serialize)]
pub struct Replaced {
    /// Its name, or that of its claim if it has no Node yet.
    pub node: String,
    /// Its claim.
    pub claim: String,
    /// Its pool.
    pub pool: String,
    /// How many pods would be evicted.
    pub pods: usize,
    /// Why it would go, as a word for programs.
    pub reason: String,
    /// Why it would go, for people.
    pub message: String,
    /// What would keep it for now.
    pub holds: Vec<Hold>,
}

/// Something that would keep a node.
#[derive(Debug, Clone, Serialize)]
pub struct Hold {
    /// A word for programs.
    pub reason: &'static str,
    /// What keeps the node, for people.
    pub message: String,
}

impl Hold {
    pub(super) fn new(reason: &'static str, message: impl AsRef<str>) -> Self {
        Self { reason, message: one_line(message.as_ref(), 1000) }
    }
}

/// A claim that the edit makes go.
pub(super) struct Due<'a> {
    pub(super) claim: Claim,
    pub(super) pool: &'a Arc<Pool>,
    /// `None` for a claim beyond a static pool's replicas, which is simply deleted.
    pub(super) reason: Option<DisruptionReason>,
    pub(super) row: Replaced,
}
