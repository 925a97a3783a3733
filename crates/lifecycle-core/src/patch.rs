//! Minimal JSON merge patches.

use serde::Serialize;
use serde_json::{Map, Value};

use crate::{Meta, SortedMap};

/// Collects the differences between two copies of an object as a JSON merge patch.
///
/// Maps are patched key by key. A list can only be replaced whole, which would drop what
/// another writer has just added, so a patch with a list is locked to the version read.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Patch {
    body: Value,
    locked: bool,
}

impl Patch {
    /// A patch that changes nothing.
    pub fn new() -> Self {
        Self::default()
    }

    fn slot(&mut self, path: &[&str]) -> &mut Value {
        path.iter().fold(&mut self.body, |parent, key| {
            if !parent.is_object() {
                *parent = Value::Object(Map::new());
            }
            &mut parent[*key]
        })
    }

    /// Sets the field at `path` if it differs. `None` removes it.
    pub fn field<T: Serialize + PartialEq>(mut self, path: &[&str], before: &T, after: &T) -> Self {
        if before != after {
            *self.slot(path) = serde_json::json!(after);
        }
        self
    }

    /// Sets and removes those keys of the map at `path` that differ.
    pub fn map<V: Serialize + PartialEq>(
        self,
        path: &[&str],
        before: &SortedMap<V>,
        after: &SortedMap<V>,
    ) -> Self {
        before.keys().chain(after.keys()).fold(self, |patch, key| {
            let (before, after) = (before.value(key), after.value(key));
            if before == after {
                return patch;
            }
            patch.field(&[path, &[key]].concat(), &before, &after)
        })
    }

    /// Replaces the list at `path` if it differs, and then locks the patch.
    pub fn list<T: Serialize + PartialEq>(
        mut self,
        path: &[&str],
        before: &[T],
        after: &[T],
    ) -> Self {
        if before != after {
            *self.slot(path) = serde_json::json!((!after.is_empty()).then_some(after));
            self.locked = true;
        }
        self
    }

    /// Adds the differences in labels, annotations, finalizers and owners.
    pub fn metadata(self, before: &Meta, after: &Meta) -> Self {
        self.map(&["metadata", "labels"], &before.labels, &after.labels)
            .map(&["metadata", "annotations"], &before.annotations, &after.annotations)
            .list(&["metadata", "finalizers"], &before.finalizers, &after.finalizers)
            .list(&["metadata", "ownerReferences"], &before.owners, &after.owners)
    }

    /// Makes the server refuse the patch if the object has changed since it was read.
    pub fn locked(self) -> Self {
        Self { locked: true, ..self }
    }

    /// The body to send to the object read as `stored`, or `None` if nothing differs. It carries
    /// the UID, so that it cannot land on a later object of the same name.
    pub fn against(mut self, stored: &Meta) -> Option<Value> {
        if self.body.is_null() {
            return None;
        }
        if !stored.uid.is_empty() {
            *self.slot(&["metadata", "uid"]) = stored.uid.as_str().into();
        }
        if self.locked {
            *self.slot(&["metadata", "resourceVersion"]) = stored.resource_version.as_str().into();
        }
        Some(self.body)
    }
}
