//! An API server in memory, below `kube::Client`.
//!
//! It has watches, resource versions, merge patches, preconditions, finalizers, defaults and
//! eviction. It neither validates nor prunes by schema, has no roles, speaks only JSON, and refuses
//! every request that it does not model.

mod admission;
mod connection;
mod eviction;
mod reads;
mod request;
mod resource;
mod store;
mod writes;

use std::sync::Arc;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use parking_lot::{Mutex, MutexGuard};
use serde_json::json;

pub(crate) use self::{
    connection::{ApiFault, Connection},
    reads::Notice,
    request::{Refusal, Request, Verb},
    store::{Change, Observer, Store},
    writes::{DeleteOptions, Part},
};

/// The server. Clones share it.
#[derive(Clone)]
pub struct ApiServer(Arc<Mutex<Store>>);

impl ApiServer {
    /// A server with the built-in kinds that Joiner reads, and with these custom ones.
    pub fn new(crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Self {
        let custom = crds.into_iter().map(|crd| resource::Resource::of_crd(&json!(crd)));
        let mut store = Store::new(resource::built_in().chain(custom));
        for name in ["default", "kube-system"] {
            store.add("apiserver", json!({"kind": "Namespace", "metadata": {"name": name}}));
        }
        Self(Arc::new(Mutex::new(store)))
    }

    /// A client without faults.
    pub fn client(&self) -> kube::Client {
        Connection::new(self, "client").client()
    }

    /// Direct access, for the stand-ins and the user.
    pub(crate) fn store(&self) -> MutexGuard<'_, Store> {
        self.0.lock()
    }
}
