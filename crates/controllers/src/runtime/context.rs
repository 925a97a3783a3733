//! What a controller is given to work with.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc};

use cloudprovider::RegistrationHook;
use cluster_state::{Cluster, Kind, Object, Watches};
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, Key};
use parking_lot::Mutex;

use super::{Api, Cloud, Decision, Event, Events, Scope, Snapshot, whole_versions};
use crate::{Controller, Settings, clock, hash::HashMap, supply::Catalogues};

#[derive(Clone)]
pub(crate) struct Context {
    pub(crate) cluster: Cluster,
    pub(crate) watches: Watches,
    pub(crate) api: Api,
    pub(crate) events: Events,
    pub(crate) settings: Settings,
    pub(crate) scope: Arc<Scope>,
    pub(crate) hooks: Vec<Arc<dyn RegistrationHook>>,
    pub(crate) rivals: Arc<Rivals>,
    pub(crate) cloud: Option<Cloud>,
    pub(crate) catalogues: Arc<Catalogues>,
    /// The kinds that its controllers read, whether or not their CRDs are installed.
    pub(crate) kinds: Vec<Kind>,
    /// When its controllers last began to reconcile, at their start or after the cache was stale.
    pub(crate) resumed: Arc<Mutex<Timestamp>>,
    /// One lock for each pool whose records are being written, so that the writes arrive in order.
    pub(crate) record_locks: Arc<Mutex<HashMap<Key, Arc<tokio::sync::Mutex<()>>>>>,
}

/// The controllers that another process runs for every class.
#[derive(Default)]
pub(crate) struct Rivals {
    pub(super) taken: Mutex<BTreeSet<Controller>>,
    pub(super) changed: tokio::sync::Notify,
}

impl Context {
    /// The API versions that are served now. A listener of the cache must not call this.
    pub(crate) fn versions(&self) -> Vec<ApiVersion> {
        let view = self.cluster.view();
        whole_versions(|kind| view.is_served(kind))
    }

    pub(crate) fn is_synced(&self) -> bool {
        self.cluster.is_synced_for(&self.kinds)
    }

    pub(crate) async fn synced(&self) {
        self.cluster.synced_for(&self.kinds).await;
    }

    pub(crate) async fn stale(&self) {
        self.cluster.stale_for(&self.kinds).await;
    }

    pub(crate) fn resumed(&self) -> Timestamp {
        *self.resumed.lock()
    }

    /// Calls `read` with the cache and the time as they are now.
    pub(crate) fn snapshot<T>(&self, read: impl FnOnce(Snapshot<'_>) -> T) -> T {
        let (view, now) = (&*self.cluster.view(), clock::now());
        read(Snapshot { view, settings: &self.settings, scope: &self.scope, now })
    }

    /// Makes a decision on the current snapshot, and publishes its events.
    pub(crate) fn decide<A, T>(
        &self,
        decide: impl FnOnce(Snapshot<'_>) -> Decision<A, T>,
    ) -> Decision<A, T> {
        let mut decision = self.snapshot(decide);
        decision.events.drain(..).for_each(|event| self.events.publish(event));
        decision
    }

    /// The cached claim, if it is in scope and is not being deleted.
    pub(crate) fn our_claim(&self, key: &Key) -> Option<Arc<Claim>> {
        let view = self.cluster.view();
        let claim = view.claim(key).filter(|claim| !claim.meta.is_deleting())?;
        self.scope.owns_claim(&view, claim).then(|| claim.clone())
    }

    /// Sends the controllers' events, and reports each object that does not decode.
    pub(crate) async fn send_events(&self) -> Infallible {
        let events = self.events.clone();
        let report = move |object: &Object| {
            if let Some(cause) = &object.meta().unreadable {
                let message =
                    format!("Joiner cannot read this object and leaves it as it is: {cause}");
                events.publish(Event::warning(object, "Unreadable", message));
            }
        };
        let on_change = report.clone();
        let _subscription =
            self.cluster.subscribe(move |_, change| change.after.iter().for_each(&on_change));
        self.cluster.view().unreadable().for_each(report);
        self.events.send(&self.api).await
    }
}
