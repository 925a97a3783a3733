//! Hash maps whose order follows `fastrand`'s seed, so that a simulated run can be repeated.
#![expect(clippy::disallowed_types, reason = "these aliases are what the others use")]

use std::collections;

use lifecycle_core::SeededState;

pub(crate) type HashMap<K, V> = collections::HashMap<K, V, SeededState>;
pub(crate) type HashSet<T> = collections::HashSet<T, SeededState>;
