//! The unit in which room is packed.

use std::sync::Arc;

use lifecycle_api::Pod;

/// How many nodes one packing tries to free. Each try is a solve.
pub(super) const PACKING_TRIES: usize = 8;

/// One pod of a buffer.
#[derive(Clone)]
pub(super) struct Chunk {
    pub(super) buffer_demand: usize,
    pub(super) pod: Arc<Pod>,
    /// An index into the problem's nodes.
    pub(super) node: Option<usize>,
}
