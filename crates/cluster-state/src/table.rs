//! The objects of one kind, and the rules that order updates from several sources.
//!
//! Updates come from the watch, from listings and from replies to writes, in any order. Resource
//! versions are compared as integers, which Kubernetes allows within one resource.

use std::{
    collections::{HashMap, HashSet},
    hash::BuildHasher,
};

use hashbrown::HashTable;
use lifecycle_core::{Meta, SeededState};

use crate::Object;

/// The hash of an object's namespace and name. Where it stands for them, a collision could only
/// keep a deleted object in the cache until the next listing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct NameHash(u64);

impl NameHash {
    fn new(hasher: SeededState, namespace: &str, name: &str) -> Self {
        Self(hasher.hash_one((namespace, name)))
    }
}

/// Parses a resource version. Zero stands for an object that was never stored, and always counts as
/// newer.
pub(crate) fn version(text: &str) -> u64 {
    text.parse().unwrap_or(0)
}

pub(crate) type Removals = HashMap<NameHash, String>;

#[derive(Debug, Default)]
pub(crate) struct Table {
    /// It has no keys, because the objects hold their names.
    entries: HashTable<Entry>,
    hasher: SeededState,
    /// The UIDs of the objects that this process removed, until the watch says so too.
    pub(crate) removed: Removals,
    /// The table reflects everything up to this version.
    pub(crate) synced_version: u64,
    /// The newest version that was stored. A reply puts it ahead of `synced_version`.
    stored_version: u64,
}

#[derive(Debug)]
struct Entry {
    version: u64,
    object: Object,
}

impl Entry {
    fn is(&self, namespace: &str, name: &str) -> bool {
        let meta = self.object.meta();
        meta.name == name && meta.namespace == namespace
    }
}

impl Table {
    pub(crate) fn hash(&self, meta: &Meta) -> NameHash {
        NameHash::new(self.hasher, &meta.namespace, &meta.name)
    }

    fn entry(&self, namespace: &str, name: &str) -> Option<&Entry> {
        self.entries
            .find(NameHash::new(self.hasher, namespace, name).0, |entry| entry.is(namespace, name))
    }

    pub(crate) fn get(&self, namespace: &str, name: &str) -> Option<&Object> {
        self.entry(namespace, name).map(|entry| &entry.object)
    }

    pub(crate) fn objects(&self) -> impl Iterator<Item = &Object> {
        self.entries.iter().map(|entry| &entry.object)
    }

    /// A version that the API server is known to have reached.
    pub(crate) fn newest_version(&self) -> u64 {
        self.synced_version.max(self.stored_version)
    }

    fn was_removed(&self, meta: &Meta) -> bool {
        !self.removed.is_empty() && self.removed.get(&self.hash(meta)) == Some(&meta.uid)
    }

    /// Whether a listing taken at `listed_at` is as recent as all that the table knows of `object`,
    /// and disagrees with it. After a restore of etcd the listed copy may have the lower version.
    pub(crate) fn is_corrected_by(&self, object: &Object, listed_at: u64) -> bool {
        let meta = object.meta();
        let differs = |held: &Entry| held.version <= listed_at && held.object != *object;
        self.synced_version <= listed_at
            && self.entry(&meta.namespace, &meta.name).is_none_or(differs)
            && !self.was_removed(meta)
    }

    /// Whether this copy is newer than all that the table knows of its object.
    pub(crate) fn is_newer(&self, meta: &Meta) -> bool {
        let version = version(&meta.resource_version);
        let held = self.entry(&meta.namespace, &meta.name).map_or(0, |entry| entry.version);
        (version == 0 || version > held.max(self.synced_version)) && !self.was_removed(meta)
    }

    /// Adds an object whose name the table does not have.
    pub(crate) fn put(&mut self, object: Object) {
        let version = version(&object.meta().resource_version);
        self.stored_version = self.stored_version.max(version);
        let (entry, hasher) = (Entry { version, object }, self.hasher);
        let hash = |it: &Entry| {
            let Meta { namespace, name, .. } = it.object.meta();
            NameHash::new(hasher, namespace, name).0
        };
        self.entries.insert_unique(hash(&entry), entry, hash);
    }

    pub(crate) fn take(&mut self, meta: &Meta) {
        let is_it = |entry: &Entry| entry.is(&meta.namespace, &meta.name);
        if let Ok(entry) = self.entries.find_entry(self.hash(meta).0, is_it) {
            entry.remove();
        }
    }

    /// Records a `DELETED` watch event. Returns whether the entry must be removed.
    pub(crate) fn record_deleted(&mut self, meta: &Meta) -> bool {
        if self.was_removed(meta) {
            self.removed.remove(&self.hash(meta));
        }
        let version = version(&meta.resource_version);
        self.entry(&meta.namespace, &meta.name)
            .is_some_and(|entry| entry.version <= version || entry.object.meta().uid == meta.uid)
    }

    /// Records that this process removed an object. Returns whether the entry must be removed.
    pub(crate) fn record_removed(&mut self, meta: &Meta) -> bool {
        let held = self.get(&meta.namespace, &meta.name);
        let is_held = held.is_some_and(|held| held.meta().uid == meta.uid);
        if is_held {
            self.removed.insert(self.hash(meta), meta.uid.clone());
        }
        is_held
    }

    /// Ends a listing taken at `version`. Returns the objects that it shows to be gone.
    pub(crate) fn record_listed(&mut self, seen: &HashSet<NameHash>, version: u64) -> Vec<Object> {
        self.synced_version = self.synced_version.max(version);
        let old = self.entries.iter().filter(|it| it.version <= version).map(|it| &it.object);
        old.filter(|object| !seen.contains(&self.hash(object.meta()))).cloned().collect()
    }

    /// Forgets the removals whose watch events were skipped by a relist.
    pub(crate) fn forget_removals_except(&mut self, seen: &HashSet<NameHash>) {
        self.removed.retain(|name, _| seen.contains(name));
    }

    /// Resets all versions, because after a restore of etcd they start again from an earlier point.
    pub(crate) fn forget_versions(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.version = 0);
        self.removed.clear();
        (self.synced_version, self.stored_version) = (0, 0);
    }
}
