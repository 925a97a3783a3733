//! Nodes that work, but should go.

mod emptiness;
mod fleet;
mod repair;
mod replacement;
