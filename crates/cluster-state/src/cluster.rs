//! The shared handle through which the cache is read, updated and listened to.

use std::{
    collections::{BTreeSet, HashSet},
    ops::Deref,
    sync::{Arc, Weak},
};

use lifecycle_core::Meta;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::{
    Change, Kind, Object, UnsavedRecords, View,
    table::{self, NameHash},
};

type Listener = dyn Fn(&View, &Change) + Send + Sync;

/// Keeps a listener registered until it is dropped.
#[must_use = "dropping it ends the subscription"]
pub struct Subscription {
    _listener: Arc<Listener>,
}

/// The cache. Clones share it.
#[derive(Clone)]
pub struct Cluster(Arc<Shared>);

struct Shared {
    view: RwLock<View>,
    listeners: Mutex<Vec<Weak<Listener>>>,
    /// The kinds that have not been listed yet, or whose watch is broken.
    stale: Mutex<BTreeSet<Kind>>,
    /// Unlike a `watch` channel, this wakes its waiters in a repeatable order.
    stale_changed: Notify,
}

impl Cluster {
    /// An empty cache, which is synced once each of `kinds` has been listed.
    pub fn new(kinds: impl IntoIterator<Item = Kind>) -> Self {
        let stale = Mutex::new(kinds.into_iter().collect());
        Self(Arc::new(Shared {
            view: RwLock::default(),
            listeners: Mutex::default(),
            stale,
            stale_changed: Notify::new(),
        }))
    }

    /// Makes the cache keep only these labels and annotations, and no finalizers, of the Nodes and
    /// claims that it stores from now on. It is for a process that writes neither kind.
    pub fn keep_only(&self, keys: &'static [&'static str]) {
        self.0.view.write().compactor.kept_keys = Some(keys);
    }

    /// The objects as they are now.
    pub fn view(&self) -> impl Deref<Target = View> {
        // A caller may hold one view while it asks for another.
        self.0.view.read_recursive()
    }

    /// Calls `listener` after each change. It runs with the cache locked, so it must be quick
    /// and use only the view that it is given.
    pub fn subscribe(
        &self,
        listener: impl Fn(&View, &Change) + Send + Sync + 'static,
    ) -> Subscription {
        let listener: Arc<Listener> = Arc::new(listener);
        self.0.listeners.lock().push(Arc::downgrade(&listener));
        Subscription { _listener: listener }
    }

    /// Whether every kind has been listed and no watch is known to be broken.
    pub fn is_synced(&self) -> bool {
        self.0.stale.lock().is_empty()
    }

    /// Waits until it [is synced](Self::is_synced).
    pub async fn synced(&self) {
        self.wait_for_stale(BTreeSet::is_empty).await;
    }

    /// Whether each of `kinds` has been listed and none of their watches is known to be broken.
    pub fn is_synced_for(&self, kinds: &[Kind]) -> bool {
        none_stale(&self.0.stale.lock(), kinds)
    }

    /// Waits until the cache [is synced for](Self::is_synced_for) `kinds`.
    pub async fn synced_for(&self, kinds: &[Kind]) {
        self.wait_for_stale(|stale| none_stale(stale, kinds)).await;
    }

    /// Waits until the cache is no longer [synced for](Self::is_synced_for) `kinds`.
    pub async fn stale_for(&self, kinds: &[Kind]) {
        self.wait_for_stale(|stale| !none_stale(stale, kinds)).await;
    }

    async fn wait_for_stale(&self, is_done: impl Fn(&BTreeSet<Kind>) -> bool) {
        loop {
            let changed = self.0.stale_changed.notified();
            if is_done(&self.0.stale.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// Records whether `kind` [is served](View::is_served). If it is not, its objects are removed.
    pub fn set_served(&self, kind: Kind, is_served: bool) {
        let view = &mut self.0.view.write();
        if is_served {
            view.unserved.remove(&kind);
            return;
        }
        view.unserved.insert(kind);
        let table = view.table(kind);
        table.forget_versions();
        let objects: Vec<_> = table.objects().cloned().collect();
        objects.iter().for_each(|object| self.remove(view, kind, object.meta()));
    }

    /// A resource version of `kind` that the API server is known to have reached.
    pub(crate) fn newest_version(&self, kind: Kind) -> u64 {
        self.0.view.write().table(kind).newest_version()
    }

    /// Records whether the watch of `kind` is working.
    pub fn set_synced(&self, kind: Kind, is_synced: bool) {
        let mut stale = self.0.stale.lock();
        let has_changed = if is_synced { stale.remove(&kind) } else { stale.insert(kind) };
        if has_changed {
            self.0.stale_changed.notify_waiters();
        }
    }

    /// Edits the unsaved records of the pool with this UID. No listener is called.
    pub fn edit_unsaved(&self, pool_uid: &str, edit: impl FnOnce(&mut UnsavedRecords)) {
        let unsaved = &mut self.0.view.write().unsaved;
        edit(unsaved.entry(pool_uid.into()).or_default());
        unsaved.retain(|_, records| !records.is_empty());
    }

    /// Drops every pool's unsaved records.
    pub fn forget_unsaved(&self) {
        self.0.view.write().unsaved.clear();
    }

    /// Stores an object from a reply, unless the cache has a newer version.
    pub fn observe(&self, object: Object) {
        self.put(&mut self.0.view.write(), object);
    }

    /// Removes an object that a reply showed to be gone.
    pub fn observe_gone(&self, kind: Kind, meta: &Meta) {
        let view = &mut self.0.view.write();
        if view.table(kind).record_removed(meta) {
            self.remove(view, kind, meta);
        }
    }

    /// Applies an `ADDED` or `MODIFIED` watch event.
    pub fn watched(&self, object: Object) {
        let view = &mut self.0.view.write();
        let (kind, version) = (object.kind(), table::version(&object.meta().resource_version));
        self.put(view, object);
        advance(view, kind, version);
    }

    /// Applies a `DELETED` watch event.
    pub fn watched_deletion(&self, object: &Object) {
        let (view, kind, meta) = (&mut self.0.view.write(), object.kind(), object.meta());
        if view.table(kind).record_deleted(meta) {
            self.remove(view, kind, meta);
        }
        advance(view, kind, table::version(&meta.resource_version));
    }

    /// Starts to apply a complete listing of `kind`. Call it before sending the request.
    pub fn begin_listing(&self, kind: Kind) -> Listing {
        let view = &mut self.0.view.write();
        let table = view.table(kind);
        Listing {
            cluster: self.clone(),
            kind,
            synced_version: table.synced_version,
            newest_version: table.newest_version(),
            removed: table.removed.clone(),
            version: 0,
            has_own_version: false,
            seen: HashSet::new(),
        }
    }

    fn put(&self, view: &mut View, object: Object) {
        if view.table(object.kind()).is_newer(object.meta()) {
            self.store(view, object);
        }
    }

    fn store(&self, view: &mut View, object: Object) {
        let Meta { namespace, name, .. } = object.meta();
        let before = view.object(object.kind(), namespace, name).cloned();
        self.replace(view, before, Some(object));
    }

    fn remove(&self, view: &mut View, kind: Kind, meta: &Meta) {
        let before = view.object(kind, &meta.namespace, &meta.name).cloned();
        self.replace(view, before, None);
    }

    fn replace(&self, view: &mut View, before: Option<Object>, after: Option<Object>) {
        let change = view.replace(before, after);
        self.0
            .listeners
            .lock()
            .retain(|weak| weak.upgrade().map(|listen| listen(view, &change)).is_some());
    }
}

fn none_stale(stale: &BTreeSet<Kind>, kinds: &[Kind]) -> bool {
    !kinds.iter().any(|kind| stale.contains(kind))
}

fn advance(view: &mut View, kind: Kind, version: u64) {
    let synced_version = &mut view.table(kind).synced_version;
    *synced_version = version.max(*synced_version);
}

/// A listing that is being applied to the cache. Objects are replaced one by one, so there is never
/// a second copy of the cache. Objects that the listing lacks are removed only when it is complete.
#[must_use = "nothing is removed until it is finished"]
pub struct Listing {
    cluster: Cluster,
    kind: Kind,
    /// This field and the next two are the table's, as of when the listing began.
    synced_version: u64,
    newest_version: u64,
    removed: table::Removals,
    version: u64,
    has_own_version: bool,
    seen: HashSet<NameHash>,
}

impl Listing {
    /// Sets the version at which the listing was taken. Without it, the newest object's is used.
    pub fn taken_at(&mut self, resource_version: &str) {
        (self.version, self.has_own_version) = (table::version(resource_version), true);
        self.synced_version = 0;
        if self.version < std::mem::take(&mut self.newest_version) {
            tracing::warn!(kind = ?self.kind, "resource versions went backwards, as after a restore of etcd");
            self.cluster.0.view.write().table(self.kind).forget_versions();
        }
    }

    /// Stores one listed object.
    pub fn add(&mut self, object: Object) {
        let (view, meta) = (&mut self.cluster.0.view.write(), object.meta());
        let table = view.table(self.kind);
        let name = table.hash(meta);
        self.version = self.version.max(table::version(&meta.resource_version));
        // An object that was removed before the listing began has been restored since.
        if self.has_own_version && self.removed.get(&name) == Some(&meta.uid) {
            table.removed.remove(&name);
        }
        if self.has_own_version && table.is_corrected_by(&object, self.version) {
            self.cluster.store(view, object);
        } else {
            self.cluster.put(view, object);
        }
        self.seen.insert(name);
    }

    /// Removes the objects that the listing lacks. `restarts_watch` says that the watch goes on
    /// from this listing, and so will not report what went before it.
    pub fn finish(self, restarts_watch: bool) {
        let view = &mut self.cluster.0.view.write();
        let table = view.table(self.kind);
        if restarts_watch {
            table.forget_removals_except(&self.seen);
        }
        for gone in table.record_listed(&self.seen, self.version.max(self.synced_version)) {
            self.cluster.remove(view, self.kind, gone.meta());
        }
    }
}
