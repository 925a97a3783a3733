//! Changing Nodes without overwriting what others wrote.

use std::{fmt, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use k8s_openapi::api::core::v1::Node;
use kube::{
    Resource, ResourceExt,
    api::PatchParams,
    runtime::reflector::{ObjectRef, Store},
};
use lifecycle_core::{Patch, merge};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Error, Settings, runtime::within};

/// The object on whose behalf a Node is changed, for the log.
#[derive(Debug, Clone)]
pub struct Requester(String);

impl Requester {
    /// A requester that is no Kubernetes object, such as a command.
    pub fn named(name: impl Into<String>) -> Self {
        Self(name.into())
    }

    /// The kind, namespace and name of `object`.
    pub fn of<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        let namespace = object.namespace().map(|namespace| namespace + "/").unwrap_or_default();
        Self(format!("{} {namespace}{}", K::kind(&()), object.name_any()))
    }
}

impl fmt::Display for Requester {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Reads and updates whole Nodes. An update applies only the caller's changes.
#[derive(Clone)]
pub struct NodeControl {
    api: kube::Api<Node>,
    cache: Option<Store<Node>>,
    timeout: Duration,
}

impl NodeControl {
    /// A control that reads from the API server.
    pub fn new(client: kube::Client) -> Self {
        Self {
            api: kube::Api::all(client),
            cache: None,
            timeout: Settings::default().request_timeout,
        }
    }

    /// Reads from the host's reflector instead.
    #[must_use]
    pub fn with_cache(self, cache: Store<Node>) -> Self {
        Self { cache: Some(cache), ..self }
    }

    /// The Node called `name`: from the cache if it is there, else from the API server.
    pub async fn get(&self, name: &str) -> Result<Node, Error> {
        match self.cache.as_ref().and_then(|cache| cache.get(&ObjectRef::new(name))) {
            Some(node) => Ok(Node::clone(&node)),
            None => self.read(name).await,
        }
    }

    async fn read(&self, name: &str) -> Result<Node, Error> {
        within(self.timeout, || format!("get nodes {name}"), self.api.get(name)).await
    }

    /// Applies what differs between `before` and `after` in labels, annotations, finalizers,
    /// owners and the spec, and returns the Node as it then is. After a conflict the same
    /// changes are applied to a fresh copy. If nothing differs, nothing is sent.
    pub async fn update(
        &self,
        requester: &Requester,
        before: &Node,
        after: &Node,
    ) -> Result<Node, Error> {
        let name = before.name_any();
        let (old, new) = (Parts::of(before)?, Parts::of(after)?);
        let pauses =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(5)).with_jitter();
        let mut pauses =
            pauses.with_max_delay(Duration::from_millis(200)).with_max_times(20).build();
        let mut current = before.clone();
        loop {
            let Some(patch) = old.changes_to(&new, &Parts::of(&current)?) else {
                tracing::debug!(node = name, %requester, "the Node is already as wanted");
                return Ok(current);
            };
            let (params, patch) = (PatchParams::apply("joiner"), kube::api::Patch::Merge(patch));
            let call = self.api.patch(&name, &params, &patch);
            match (
                within(self.timeout, || format!("patch nodes {name}"), call).await,
                pauses.next(),
            ) {
                (Ok(updated), _) => {
                    tracing::info!(node = name, %requester, "updated the Node");
                    return Ok(updated);
                }
                (Err(error), Some(pause)) if error.code() == Some(409) => {
                    tokio::time::sleep(pause).await
                }
                (Err(error), _) => return Err(error),
            }
            current = self.read(&name).await?;
        }
    }

    /// Sets and removes annotations. An empty value is a value.
    pub async fn update_annotations(
        &self,
        requester: &Requester,
        node: &Node,
        set: &[(&str, &str)],
        remove: &[&str],
    ) -> Result<Node, Error> {
        let mut wanted = node.clone();
        let annotations = wanted.annotations_mut();
        annotations.extend(set.iter().map(|(key, value)| ((*key).into(), (*value).into())));
        annotations.retain(|key, _| !remove.contains(&key.as_str()));
        self.update(requester, node, &wanted).await
    }
}

/// What an update can change.
struct Parts {
    node: lifecycle_api::Node,
    spec: Value,
}

impl Parts {
    fn of(node: &Node) -> Result<Self, Error> {
        let mut parts =
            json!({"metadata": node.metadata, "spec": node.spec.clone().unwrap_or_default()});
        let slim = lifecycle_api::Node::deserialize(&parts);
        let unreadable = |cause: serde_json::Error| Error::Unreadable {
            object: format!("Node {}", node.name_any()),
            cause: cause.to_string(),
        };
        Ok(Self { node: slim.map_err(unreadable)?, spec: parts["spec"].take() })
    }

    /// The patch that repeats on `current` the change from `self` to `new`.
    fn changes_to(&self, new: &Self, current: &Self) -> Option<Value> {
        let (before, after, now) = (&self.node, &new.node, &current.node);
        let finalizers =
            merge::replay(&before.meta.finalizers, &after.meta.finalizers, &now.meta.finalizers);
        let owners = merge::replay(&before.meta.owners, &after.meta.owners, &now.meta.owners);
        let patch = Patch::new()
            .map(&["metadata", "labels"], &before.meta.labels, &after.meta.labels)
            .map(&["metadata", "annotations"], &before.meta.annotations, &after.meta.annotations)
            .list(&["metadata", "finalizers"], &now.meta.finalizers, &finalizers)
            .list(&["metadata", "ownerReferences"], &now.meta.owners, &owners)
            .list(
                &["spec", "taints"],
                &now.taints,
                &merge::replay(&before.taints, &after.taints, &now.taints),
            );
        let fields = [&self.spec, &new.spec]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|spec| spec.keys());
        let patch = fields.filter(|field| *field != "taints").fold(patch, |patch, field| {
            patch.field(&["spec", field], &self.spec[field], &new.spec[field])
        });
        // The UID stays the caller's, so that the changes cannot reach a new Node of the same name.
        let mut stored = now.meta.clone();
        stored.uid.clone_from(&before.meta.uid);
        patch.against(&stored)
    }
}
