//! A node of the group that is being searched.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use lifecycle_api::{Key, Pod};

use super::Policy;

/// Indices of members.
pub(super) type Removed = FixedBitSet;

pub(super) struct Member {
    /// Its index in the fleet.
    pub(super) node: usize,
    pub(super) pool: Key,
    pub(super) policy: Policy,
    pub(super) price: f64,
    pub(super) is_spot: bool,
    /// The pods that need another node if it goes.
    pub(super) pods: Vec<Arc<Pod>>,
    pub(super) cost: f64,
    pub(super) takes_pods: bool,
}
