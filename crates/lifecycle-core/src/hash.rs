//! A hasher whose key a simulation can choose.

use std::hash::{BuildHasher, DefaultHasher, Hasher};

/// Like std's `RandomState`, but its key comes from this thread's `fastrand` generator. A thread
/// that seeds the generator gets the same order of iteration in every run.
#[derive(Debug, Clone, Copy)]
pub struct SeededState(u64);

impl Default for SeededState {
    fn default() -> Self {
        Self(fastrand::u64(..))
    }
}

impl BuildHasher for SeededState {
    type Hasher = DefaultHasher;

    fn build_hasher(&self) -> DefaultHasher {
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(self.0);
        hasher
    }
}
