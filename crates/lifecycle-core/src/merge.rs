//! Merging lists that several writers share: taints, owner references, finalizers, conditions.

/// An entry of a list in which each key appears once.
pub trait Keyed: Clone + PartialEq {
    /// Whether both are the same entry, whatever their values.
    fn same_key(&self, other: &Self) -> bool;
}

impl Keyed for String {
    fn same_key(&self, other: &Self) -> bool {
        self == other
    }
}

/// Whether `list` has an entry with the key of `entry`.
pub fn contains<T: Keyed>(list: &[T], entry: &T) -> bool {
    list.iter().any(|held| held.same_key(entry))
}

/// Appends the entries whose key `list` lacks. Entries that it has keep their value.
pub fn add_missing<T: Keyed>(list: &mut Vec<T>, entries: &[T]) {
    for entry in entries {
        if !contains(list, entry) {
            list.push(entry.clone());
        }
    }
}

/// Repeats the change from `before` to `after` on `current`, a newer copy of the list.
/// What others did to the remaining entries stays.
pub fn replay<T: Keyed>(before: &[T], after: &[T], current: &[T]) -> Vec<T> {
    if before == current {
        return after.to_vec();
    }
    let was_removed = |entry: &T| contains(before, entry) && !contains(after, entry);
    let mut merged: Vec<T> = current.iter().filter(|entry| !was_removed(entry)).cloned().collect();
    for changed in after.iter().filter(|entry| !before.contains(entry)) {
        match merged.iter_mut().find(|held| held.same_key(changed)) {
            Some(held) => *held = changed.clone(),
            None => merged.push(changed.clone()),
        }
    }
    merged
}
