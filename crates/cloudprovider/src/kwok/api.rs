//! Requests for Nodes, decoded straight into their slim form.

use std::time::Duration;

use kube::{
    api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
    core::{Request, request},
};
use lifecycle_api::Node;
use lifecycle_core::Meta;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::{Value, json};

use super::{KwokError, node_keys};

/// A Node is about 10 kB, and the client holds three copies of a reply.
const PAGE: u32 = 100;
const TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Clone)]
pub(super) struct Nodes {
    client: kube::Client,
    path: Request,
}

/// Adds a timeout to a request, because the client sets none.
pub(super) async fn with_timeout<T>(
    call: impl Future<Output = kube::Result<T>>,
) -> kube::Result<T> {
    tokio::time::timeout(TIMEOUT, call).await.map_err(|late| kube::Error::Service(late.into()))?
}

/// `None` if the server gave one of `reasons`. A bare status code could be a proxy's.
fn unless<T>(reasons: &[&str], result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if reasons.contains(&status.reason.as_str()) => Ok(None),
        other => other.map(Some),
    }
}

impl Nodes {
    pub(super) fn new(client: kube::Client) -> Self {
        Self { client, path: Request::new("/api/v1/nodes") }
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: Result<http::Request<Vec<u8>>, request::Error>,
    ) -> kube::Result<T> {
        with_timeout(self.client.request(request.map_err(kube::Error::BuildRequest)?)).await
    }

    pub(super) async fn get(&self, name: &str) -> Result<Option<Node>, KwokError> {
        unless(&["NotFound"], self.send(self.path.get(name, &GetParams::default())).await)
            .map_err(|error| KwokError::request(format!("get the Node {name}"), &error))
    }

    /// The Nodes that the label selector and `keep` both accept.
    pub(super) async fn list(
        &self,
        selector: Option<String>,
        keep: impl Fn(&Node) -> bool,
    ) -> Result<Vec<Node>, KwokError> {
        self.list_as(selector, |node| keep(&node).then_some(node)).await
    }

    /// Lists the Nodes that match the label selector, and maps each through `pick`.
    pub(super) async fn list_as<T>(
        &self,
        selector: Option<String>,
        pick: impl Fn(Node) -> Option<T>,
    ) -> Result<Vec<T>, KwokError> {
        #[derive(Deserialize)]
        struct Page {
            metadata: kube::core::ListMeta,
            items: Vec<Node>,
        }
        let mut params = ListParams { label_selector: selector, ..Default::default() }.limit(PAGE);
        let mut picked = Vec::new();
        loop {
            let page: Page = (self.send(self.path.list(&params)).await)
                .map_err(|error| KwokError::request("list the Nodes", &error))?;
            picked.extend(page.items.into_iter().filter_map(&pick));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(picked);
            }
        }
    }

    /// `None` if the name is taken.
    pub(super) async fn create(&self, manifest: &Value) -> Result<Option<Node>, KwokError> {
        let params = PostParams { field_manager: Some("joiner".into()), ..PostParams::default() };
        let request = self.path.create(&params, manifest.to_string().into_bytes());
        unless(&["AlreadyExists"], self.send(request).await)
            .map_err(|error| KwokError::request("create a Node", &error))
    }

    pub(super) async fn annotate(
        &self,
        node: &Node,
        key: &str,
        value: &str,
    ) -> Result<(), KwokError> {
        let Meta { name, uid, .. } = &node.meta;
        // The UID is immutable, so the patch fails on a newer Node of the same name.
        let patch = Patch::Merge(json!({"metadata": {"uid": uid, "annotations": {key: value}}}));
        let request = self.path.patch(name, &PatchParams::apply("joiner"), &patch);
        unless(&["NotFound"], self.send::<IgnoredAny>(request).await)
            .map(drop)
            .map_err(|error| KwokError::request(format!("annotate the Node {name}"), &error))
    }

    /// Deletes the Node, and marks it terminated if a finalizer keeps it. In the other order, a
    /// crash would leave a Node that is no instance and that nothing deletes.
    pub(super) async fn terminate(&self, node: &Node) -> Result<(), KwokError> {
        #[derive(Deserialize)]
        struct NodeOrStatus {
            #[serde(default)]
            metadata: Meta,
        }
        let Meta { name, uid, .. } = &node.meta;
        if !node.meta.is_deleting() {
            let preconditions = Preconditions { uid: Some(uid.clone()), resource_version: None };
            let request =
                self.path.delete(name, &DeleteParams::default().preconditions(preconditions));
            let left = unless(&["NotFound", "Conflict"], self.send::<NodeOrStatus>(request).await)
                .map_err(|error| KwokError::request(format!("delete the Node {name}"), &error))?;
            if left.is_none_or(|left| left.metadata.finalizers.is_empty()) {
                return Ok(());
            }
        }
        self.annotate(node, node_keys::STATE, "terminated").await
    }
}
