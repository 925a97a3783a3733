//! Look-ups by something other than the name.

use std::{borrow::Borrow, collections::HashMap, hash::Hash, sync::Arc};

use lifecycle_api::{
    Claim, DisruptionBudget, Node, Pod,
    storage::{Volume, VolumeAttachment},
};
use lifecycle_core::Meta;

pub(crate) trait Indexed {
    fn meta(&self) -> &Meta;
}

macro_rules! indexed {
    ($($name:ident),*) => {$(
        impl Indexed for $name {
            fn meta(&self) -> &Meta {
                &self.meta
            }
        }
    )*};
}

indexed!(Node, Claim, Pod, DisruptionBudget, Volume, VolumeAttachment);

/// Groups of objects, each in the order of their names. Most groups have one member or a few, for
/// which a sorted vector takes much less memory than a tree.
#[derive(Debug)]
pub(crate) struct Index<K, T>(HashMap<K, Vec<Arc<T>>>);

impl<K, T> Default for Index<K, T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash, T: Indexed> Index<K, T> {
    pub(crate) fn get<'a, Q>(
        &'a self,
        key: &Q,
    ) -> impl Iterator<Item = &'a Arc<T>> + Clone + use<'a, K, T, Q>
    where
        K: Borrow<Q>,
        Q: Eq + Hash + ?Sized,
    {
        self.0.get(key).into_iter().flatten()
    }

    /// Puts `object` into the group `key`, or takes it out. Without a key it is in no group.
    pub(crate) fn set_member(&mut self, key: Option<K>, object: &Arc<T>, is_member: bool) {
        let Some(key) = key else { return };
        let find = |group: &[Arc<T>]| {
            group.binary_search_by(|it| order(it.meta()).cmp(&order(object.meta())))
        };
        if is_member {
            let group = self.0.entry(key).or_insert_with(|| Vec::with_capacity(1));
            if let Err(at) = find(group) {
                group.insert(at, object.clone());
            }
        } else if let Some(group) = self.0.get_mut(&key) {
            if let Ok(at) = find(group) {
                group.remove(at);
            }
            if group.is_empty() {
                self.0.remove(&key);
            }
        }
    }
}

fn order(meta: &Meta) -> (&str, &str, &str) {
    (&meta.name, &meta.namespace, &meta.uid)
}
