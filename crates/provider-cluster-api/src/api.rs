//! Requests for one kind in the Cluster's namespace.

use std::time::Duration;

use kube::{
    Api,
    api::{
        ApiResource, DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams,
        Preconditions,
    },
};
use lifecycle_core::Meta;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::ClusterApiError;

type Result<T> = std::result::Result<T, ClusterApiError>;

const TIMEOUT: Duration = Duration::from_secs(30);
const PAGE: u32 = 250;

/// Adds a timeout to a request, because the client sets none.
pub(crate) async fn with_timeout<T>(
    call: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    tokio::time::timeout(TIMEOUT, call).await.map_err(|late| kube::Error::Service(late.into()))?
}

#[derive(Clone)]
pub(crate) struct Kind {
    pub(crate) api: Api<DynamicObject>,
    pub(crate) resource: ApiResource,
}

impl Kind {
    pub(crate) fn new(client: &kube::Client, namespace: &str, resource: ApiResource) -> Self {
        Self { api: Api::namespaced_with(client.clone(), namespace, &resource), resource }
    }

    /// Each kind that the management cluster serves in `group`, at its most stable version.
    /// Discovery needs no rights, unlike the CRDs' contract labels, and a template and its clone
    /// may have any served version.
    pub(crate) async fn discover(
        client: &kube::Client,
        namespace: &str,
        group: &str,
    ) -> Result<Vec<Self>> {
        let found = match with_timeout(kube::discovery::group(client, group)).await {
            Ok(found) => found.resources_by_stability(),
            Err(kube::Error::Discovery(_)) => Vec::new(),
            Err(error) => {
                return Err(ClusterApiError::request(&format!("discover {group}"), &error));
            }
        };
        Ok(found.into_iter().map(|(resource, _)| Self::new(client, namespace, resource)).collect())
    }

    pub(crate) fn decode<T: DeserializeOwned>(&self, object: &DynamicObject) -> Result<T> {
        let mut value = json!(object);
        value["apiVersion"] = self.resource.api_version.as_str().into();
        serde_json::from_value(value).map_err(|error| {
            let (kind, name) = (&self.resource.kind, object.metadata.name.as_deref());
            ClusterApiError::new(format!("cannot read the {kind} {}: {error}", name.unwrap_or("")))
        })
    }

    /// `None` if the server gave the reason `tolerated`. A bare status code could be a proxy's.
    async fn call<T>(
        &self,
        (verb, name): (&str, &str),
        tolerated: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<Option<T>> {
        match with_timeout(call).await {
            Ok(reply) => Ok(Some(reply)),
            // A kind that is no longer served is "not found" too, but without the object's name.
            Err(kube::Error::Api(status))
                if status.reason == tolerated
                    && status.details.as_ref().is_some_and(|it| it.name == name) =>
            {
                Ok(None)
            }
            Err(error) => {
                let action = format!("{verb} the {} {name}", self.resource.kind);
                Err(ClusterApiError::request(&action, &error))
            }
        }
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let found = self.call(("get", name), "NotFound", self.api.get(name)).await?;
        found.map(|it| self.decode(&it)).transpose()
    }

    pub(crate) async fn list<T: DeserializeOwned>(&self, labels: &str) -> Result<Vec<T>> {
        let (mut params, mut all) = (ListParams::default().labels(labels).limit(PAGE), Vec::new());
        loop {
            let page = with_timeout(self.api.list(&params)).await.map_err(|error| {
                ClusterApiError::request(&format!("list {}", self.resource.plural), &error)
            })?;
            for object in &page.items {
                all.push(self.decode(object)?);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// `None` if the name is taken.
    pub(crate) async fn create<T: DeserializeOwned>(&self, manifest: Value) -> Result<Option<T>> {
        let object: DynamicObject =
            serde_json::from_value(manifest).map_err(ClusterApiError::new)?;
        let name = object.metadata.name.as_deref().unwrap_or("");
        let params = PostParams { field_manager: Some("joiner".into()), ..PostParams::default() };
        let made = self.call(("create", name), "AlreadyExists", self.api.create(&params, &object));
        made.await?.map(|it| self.decode(&it)).transpose()
    }

    /// `None` if the object is gone.
    pub(crate) async fn annotate<T: DeserializeOwned>(
        &self,
        meta: &Meta,
        annotations: Value,
    ) -> Result<Option<T>> {
        self.patch_metadata(meta, json!({"annotations": annotations})).await
    }

    /// `None` if the object is gone.
    pub(crate) async fn patch_metadata<T: DeserializeOwned>(
        &self,
        Meta { name, uid, .. }: &Meta,
        mut metadata: Value,
    ) -> Result<Option<T>> {
        // The UID is immutable, so the patch fails on a newer object of the same name.
        metadata["uid"] = uid.as_str().into();
        let patch = Patch::Merge(json!({"metadata": metadata}));
        let params = PatchParams::apply("joiner");
        let patched = self.call(("patch", name), "NotFound", self.api.patch(name, &params, &patch));
        patched.await?.map(|it| self.decode(&it)).transpose()
    }

    pub(crate) async fn delete(&self, Meta { name, uid, .. }: &Meta) -> Result<()> {
        let preconditions = Preconditions { uid: Some(uid.clone()), resource_version: None };
        let params = DeleteParams::default().preconditions(preconditions);
        self.call(("delete", name), "NotFound", self.api.delete(name, &params)).await.map(drop)
    }
}
