//! The floor: only the requests that each job needs, with no watch, cache or decision.

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use joiner_checker::{Kind, Object};
use prost::Message;
use serde_json::{Value, json};

use super::manifests::{self, FINALIZER};
use crate::api::Api;

async fn merge(api: &Api, url: &str, patch: Value) -> Result<()> {
    api.merge(url, &patch).await?.map(drop).with_context(|| format!("{url} is gone"))
}

async fn report(api: &Api, claim: &Value, reached: &[&str]) -> Result<()> {
    let url = format!("{}/status", Kind::NodeClaim.url_of(claim.name()));
    merge(api, &url, json!({"status": manifests::claim_status(claim, reached)})).await
}

/// Eight writes: finalizer, Node, labels and status, then Node and status twice.
pub(super) async fn launch(api: &Api, claim: &Value) -> Result<()> {
    let name = manifests::node_name(claim.name());
    let (claim_url, node_url) = (Kind::NodeClaim.url_of(claim.name()), Kind::Node.url_of(&name));
    let (labels, capacity) = (manifests::launch_labels(), manifests::capacity());
    let unregistered = json!({"key": "karpenter.sh/unregistered", "effect": "NoExecute"});
    let node = json!({
        "metadata": {"name": name, "labels": labels, "annotations": {"kwok.x-k8s.io/node": "fake"}},
        "spec": {"providerID": manifests::provider_id(claim), "taints": [unregistered]},
        "status": {"capacity": capacity, "allocatable": capacity},
    });
    // Unlike a merge patch, a JSON Patch keeps the controller manager's taints without a
    // `resourceVersion`.
    let registration = json!([
        {"op": "test", "path": "/spec/taints/0", "value": unregistered},
        {"op": "remove", "path": "/spec/taints/0"},
        {"op": "add", "path": "/metadata/finalizers", "value": [FINALIZER]},
        {"op": "add", "path": "/metadata/ownerReferences", "value": manifests::owners(claim)},
        {"op": "add", "path": "/metadata/labels/karpenter.sh~1registered", "value": "true"},
    ]);
    let initialization = json!({"metadata": {"labels": {"karpenter.sh/initialized": "true"}}});

    merge(api, &claim_url, json!({"metadata": {"finalizers": [FINALIZER]}})).await?;
    api.create(Kind::Node.url(), &node).await?;
    merge(api, &claim_url, json!({"metadata": {"labels": labels}})).await?;
    report(api, claim, &["Launched"]).await?;
    api.edit(&node_url, &registration).await?.context("a Node is gone")?;
    report(api, claim, &["Launched", "Registered"]).await?;
    merge(api, &node_url, initialization).await?;
    report(api, claim, &["Launched", "Registered", "Initialized", "Ready"]).await
}

/// Six writes: taint the Node, delete it, terminate the instance, set the condition, and remove the
/// finalizers of Node and claim.
pub(super) async fn terminate(api: &Api, claim: &Value) -> Result<()> {
    let node_url = Kind::Node.url_of(&manifests::node_name(claim.name()));
    let closing = json!({
        "metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": "karpenter"}},
        "spec": {"taints": [{"key": "karpenter.sh/disrupted", "effect": "NoSchedule"}]},
    });
    let ending = json!({"metadata": {"annotations": {"joiner/instance-state": "terminated"}}});
    let reached =
        ["Launched", "Registered", "Initialized", "Ready", "Drained", "InstanceTerminating"];
    let release = json!({"metadata": {"finalizers": null}});

    merge(api, &node_url, closing).await?;
    api.delete(&node_url).await?;
    merge(api, &node_url, ending).await?;
    report(api, claim, &reached).await?;
    merge(api, &node_url, release.clone()).await?;
    merge(api, &Kind::NodeClaim.url_of(claim.name()), release).await
}

/// Pages through Nodes, claims and pods side by side, in Joiner's encodings, and decodes no object.
pub(super) async fn list(api: &Api) -> Result<()> {
    let urls = [Kind::Node.url(), Kind::NodeClaim.url(), "/api/v1/pods"];
    try_join_all(urls.map(|url| read_pages(api, url))).await.map(drop)
}

async fn read_pages(api: &Api, url: &str) -> Result<()> {
    let mut token = String::new();
    loop {
        let request = http::Request::get(format!("{url}?limit=500&continue={token}"))
            .header(http::header::ACCEPT, "application/vnd.kubernetes.protobuf,application/json");
        let reply = api.0.send(request.body(kube::client::Body::empty())?).await?;
        ensure!(reply.status().is_success(), "{url} answered with {}", reply.status());
        token = continue_token(&reply.into_body().collect_bytes().await?)?;
        if token.is_empty() {
            return Ok(());
        }
    }
}

fn continue_token(page: &[u8]) -> Result<String> {
    #[derive(Message)]
    struct Envelope {
        #[prost(message, required, tag = 2)]
        list: List,
    }
    #[derive(Message)]
    struct List {
        #[prost(message, required, tag = 1)]
        metadata: ListMeta,
    }
    #[derive(Message)]
    struct ListMeta {
        #[prost(string, tag = 3)]
        token: String,
    }
    if let Some(envelope) = page.strip_prefix(b"k8s\0") {
        return Ok(Envelope::decode(envelope)?.list.metadata.token);
    }
    let rest = str::from_utf8(page)?.split_once(r#""continue":""#).unwrap_or_default().1;
    Ok(rest.split('"').next().unwrap_or_default().into())
}
