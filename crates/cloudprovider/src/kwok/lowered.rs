//! A group's lowered target, as one of its Nodes stores it.

use lifecycle_api::Node;

use super::node_keys;

/// A target below the templates' desired count. It is ignored once that count changes.
#[derive(Clone, Copy)]
pub(super) struct Lowered {
    pub(super) to: usize,
    pub(super) from: usize,
}

impl Lowered {
    pub(super) fn on(node: &Node) -> Option<Self> {
        let (to, from) =
            node.meta.annotations.get(node_keys::TARGET)?.split_once(" instead of ")?;
        Some(Self { to: to.parse().ok()?, from: from.parse().ok()? })
    }
}
