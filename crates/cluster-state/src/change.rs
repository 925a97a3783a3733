//! What the cache tells its listeners.

use lifecycle_api::Key;

use crate::Object;

/// One object's change.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Change {
    /// What the cache held; `None` for a new object.
    pub before: Option<Object>,
    /// What it holds now; `None` for an object that is gone.
    pub after: Option<Object>,
    /// The pools whose totals may have changed.
    pub pools: Vec<Key>,
}

impl Change {
    /// Both copies, the older first.
    pub fn objects(&self) -> impl DoubleEndedIterator<Item = &Object> {
        self.before.iter().chain(&self.after)
    }
}
