//! What the reconciles of all machines share.

use std::fmt;

use lifecycle_api::Key;

use super::evictions::Evictions;
use crate::runtime::{Backoff, Cloud, Context, Trigger};

/// A deleting object. A Node that has a claim is removed when that claim is reconciled.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Subject {
    Claim(Key),
    Node(String),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Claim(Key { name, .. }) | Self::Node(name)) = self;
        f.write_str(name)
    }
}

pub(super) struct Termination<'a> {
    pub(super) context: &'a Context,
    pub(super) cloud: Cloud,
    pub(super) evictions: Evictions<'a>,
    pub(super) trigger: Trigger<Subject>,
    /// Spaces out the get calls for each machine.
    pub(super) lookups: Backoff<Subject>,
    /// Spaces out the delete calls for each machine.
    pub(super) deletions: Backoff<Subject>,
    /// Holds back all provider calls for a machine after one was throttled.
    pub(super) throttled: Backoff<Subject>,
}
