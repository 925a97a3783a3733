//! When to reconcile again.

use std::time::Duration;

/// When to reconcile a key again, if nothing changes first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Requeue {
    #[default]
    Never,
    After(Duration),
}

impl Requeue {
    /// Asks for a reconcile after `pause` at the latest.
    pub(crate) fn within(&mut self, pause: Duration) {
        *self = Self::After(if let Self::After(held) = *self { held.min(pause) } else { pause });
    }

    pub(crate) fn merge(&mut self, other: Self) {
        if let Self::After(pause) = other {
            self.within(pause);
        }
    }
}
