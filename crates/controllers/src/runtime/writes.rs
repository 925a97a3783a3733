//! Turns the difference between a stored and a wanted object into minimal requests, and puts each
//! reply into the cache.

use std::sync::Arc;

use cluster_state::{Kind, Object};
use json_patch::{AddOperation, PatchOperation, jsonptr::PointerBuf};
use kube::api::{DeleteParams, Patch::Merge, Preconditions};
use lifecycle_api::{
    BufferStatus, CapacityBuffer, Claim, ClaimStatus, Key, Node, NodeOverlay, Pod, Pool, PoolState,
    keys,
};
use lifecycle_core::Taint;
use lifecycle_core::{Conditions, Meta, Patch, merge};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Api, Target};
use crate::Error;

fn unreadable(kind: Kind, meta: &Meta, cause: impl ToString) -> Error {
    let object = format!("{} {}", kind.resource_type().kind, meta.name);
    Error::Unreadable { object, cause: cause.to_string() }
}

/// Deletes only the object that was read, not a later one of the same name.
fn by_uid(meta: &Meta) -> DeleteParams {
    let preconditions = Preconditions { uid: Some(meta.uid.clone()), resource_version: None };
    DeleteParams::default().preconditions(preconditions)
}

impl Api {
    fn observe(&self, kind: Kind, meta: &Meta, reply: &str) -> Result<Object, Error> {
        let object = kind.decode(reply).map_err(|cause| unreadable(kind, meta, cause))?;
        // Taking the last finalizer off a deleting object removes it.
        if object.meta().is_deleting() && object.meta().finalizers.is_empty() {
            self.cluster.observe_gone(kind, object.meta());
        } else {
            self.cluster.observe(object.clone());
        }
        Ok(object)
    }

    fn observe_claim(&self, key: &Key, reply: &str) -> Result<Arc<Claim>, Error> {
        let (kind, meta) = (Kind::Claim(key.version), Meta::named(&key.name));
        match self.observe(kind, &meta, reply)? {
            Object::Claim(claim) => Ok(claim),
            _ => Err(unreadable(kind, &meta, "the reply is not a claim")),
        }
    }

    /// Sends `patch` unless it is empty.
    async fn send_patch(
        &self,
        kind: Kind,
        stored: &Meta,
        subresource: Option<&str>,
        patch: Patch,
    ) -> Result<Option<Object>, Error> {
        let Some(body) = patch.against(stored) else { return Ok(None) };
        // Patching an unreadable object could erase a list that was not decoded. Pools are the
        // exception, because their status tells the user what is wrong.
        if let (Some(cause), false) = (&stored.unreadable, matches!(kind, Kind::Pool(_))) {
            return Err(unreadable(kind, stored, cause));
        }
        let resource = kind.resource_type();
        let is_locked = body["metadata"].get("resourceVersion").is_some();
        let target = Target::new(&resource, stored).locked(is_locked.then_some(kind));
        let reply =
            self.patch(subresource.map_or(target, |name| target.sub(name)), &Merge(body)).await?;
        self.observe(kind, stored, &reply).map(Some)
    }

    pub(crate) async fn read_claim(&self, key: &Key) -> Result<Arc<Claim>, Error> {
        let resource = Kind::Claim(key.version).resource_type();
        self.observe_claim(key, &self.get(Target::new(&resource, &Meta::named(&key.name))).await?)
    }

    pub(crate) async fn read_node(&self, name: &str) -> Result<Arc<Node>, Error> {
        let meta = Meta::named(name);
        let reply = self.get(Target::new(&Kind::Node.resource_type(), &meta)).await?;
        match self.observe(Kind::Node, &meta, &reply)? {
            Object::Node(node) => Ok(node),
            _ => Err(unreadable(Kind::Node, &meta, "the reply is not a Node")),
        }
    }

    pub(crate) async fn create_claim(&self, claim: &Claim) -> Result<Arc<Claim>, Error> {
        let resource = Kind::Claim(claim.version).resource_type();
        let reply = self.create(Target::new(&resource, &claim.meta), &claim.to_manifest()).await?;
        self.observe_claim(&claim.key(), &reply)
    }

    /// Writes the metadata of `wanted`, starting from `patch`, which may be locked.
    pub(crate) async fn update_claim_metadata(
        &self,
        stored: &Arc<Claim>,
        wanted: &Meta,
        patch: Patch,
    ) -> Result<Arc<Claim>, Error> {
        let patch = patch.metadata(&stored.meta, wanted);
        Ok(match self.send_patch(Kind::Claim(stored.version), &stored.meta, None, patch).await? {
            Some(Object::Claim(saved)) => saved,
            _ => stored.clone(),
        })
    }

    /// Repeats the change from `before` to `after` on the status of `current`.
    pub(crate) async fn update_claim_status(
        &self,
        current: &Arc<Claim>,
        before: &ClaimStatus,
        after: &ClaimStatus,
    ) -> Result<Arc<Claim>, Error> {
        let held = current.status.conditions.as_slice();
        let conditions =
            merge::replay(before.conditions.as_slice(), after.conditions.as_slice(), held);
        let patch = Patch::new()
            .field(&["status", "providerID"], &before.provider_id, &after.provider_id)
            .field(&["status", "nodeName"], &before.node_name, &after.node_name)
            .field(&["status", "imageID"], &before.image_id, &after.image_id)
            .field(
                &["status", "lastPodEventTime"],
                &before.last_pod_event_time,
                &after.last_pod_event_time,
            )
            .map(&["status", "capacity"], &before.capacity, &after.capacity)
            .map(&["status", "allocatable"], &before.allocatable, &after.allocatable)
            .list(&["status", "conditions"], held, &conditions);
        let kind = Kind::Claim(current.version);
        Ok(match self.send_patch(kind, &current.meta, Some("status"), patch).await? {
            Some(Object::Claim(saved)) => saved,
            _ => current.clone(),
        })
    }

    /// Writes the metadata of `wanted`, and then its status.
    pub(crate) async fn update_claim(
        &self,
        stored: &Arc<Claim>,
        wanted: &Claim,
    ) -> Result<Arc<Claim>, Error> {
        let current = self.update_claim_metadata(stored, &wanted.meta, Patch::new()).await?;
        self.update_claim_status(&current, &stored.status, &wanted.status).await
    }

    pub(crate) async fn update_node(
        &self,
        stored: &Arc<Node>,
        wanted: &Node,
    ) -> Result<Arc<Node>, Error> {
        let patch = Patch::new()
            .metadata(&stored.meta, &wanted.meta)
            .list(&["spec", "taints"], &stored.taints, &wanted.taints)
            .field(&["spec", "unschedulable"], &stored.unschedulable, &wanted.unschedulable);
        Ok(match self.send_patch(Kind::Node, &stored.meta, None, patch).await? {
            Some(Object::Node(saved)) => saved,
            _ => stored.clone(),
        })
    }

    /// Writes the annotations of `wanted`.
    pub(crate) async fn update_pool_metadata(
        &self,
        stored: &Pool,
        wanted: &Meta,
    ) -> Result<(), Error> {
        let patch = Patch::new().metadata(&stored.meta, wanted).locked();
        self.send_patch(Kind::Pool(stored.version), &stored.meta, None, patch).await.map(drop)
    }

    /// Patches the pool's PoolState with `body` if it `exists`, and otherwise creates it.
    pub(super) async fn write_pool_state(
        &self,
        pool: &Key,
        exists: bool,
        body: Value,
    ) -> Result<(), Error> {
        let (resource, meta) =
            (Kind::PoolState.resource_type(), Meta::named(PoolState::name_for(pool)));
        let target = Target::new(&resource, &meta);
        let reply = match exists {
            true => self.patch(target, &Merge(body)).await?,
            false => self.create(target, &body).await?,
        };
        self.observe(Kind::PoolState, &meta, &reply).map(drop)
    }

    pub(crate) async fn update_pool_status(
        &self,
        stored: &Pool,
        wanted: &Pool,
    ) -> Result<(), Error> {
        let (before, after) = (&stored.status, &wanted.status);
        let patch = Patch::new()
            .map(&["status", "resources"], &before.resources, &after.resources)
            .field(&["status", "nodes"], &before.nodes, &after.nodes)
            .field(
                &["status", "nodeClassObservedGeneration"],
                &before.node_class_observed_generation,
                &after.node_class_observed_generation,
            )
            .list(
                &["status", "conditions"],
                before.conditions.as_slice(),
                after.conditions.as_slice(),
            );
        self.send_patch(Kind::Pool(stored.version), &stored.meta, Some("status"), patch)
            .await
            .map(drop)
    }

    pub(crate) async fn update_overlay_status(
        &self,
        stored: &NodeOverlay,
        wanted: &Conditions,
    ) -> Result<(), Error> {
        let held = stored.status.conditions.as_slice();
        let patch = Patch::new().list(&["status", "conditions"], held, wanted.as_slice());
        self.send_patch(Kind::NodeOverlay, &stored.meta, Some("status"), patch).await.map(drop)
    }

    pub(crate) async fn update_buffer_status(
        &self,
        stored: &CapacityBuffer,
        after: &BufferStatus,
    ) -> Result<(), Error> {
        let (before, at) = (&stored.status, |field| ["status", field]);
        let patch = Patch::new()
            .field(&at("replicas"), &before.replicas, &after.replicas)
            .field(&at("podTemplateRef"), &before.pod_template_ref, &after.pod_template_ref)
            .field(
                &at("podTemplateGeneration"),
                &before.pod_template_generation,
                &after.pod_template_generation,
            )
            .field(
                &at("provisioningStrategy"),
                &before.provisioning_strategy,
                &after.provisioning_strategy,
            )
            .list(&at("conditions"), before.conditions.as_slice(), after.conditions.as_slice());
        self.send_patch(Kind::CapacityBuffer, &stored.meta, Some("status"), patch).await.map(drop)
    }

    async fn delete_object(
        &self,
        kind: Kind,
        meta: &Meta,
        params: &DeleteParams,
    ) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct Reply {
            metadata: Meta,
        }
        let reply = self.delete(Target::new(&kind.resource_type(), meta), params).await?;
        // The reply is the object if finalizers hold it, and otherwise a Status.
        match serde_json::from_str(&reply) {
            Ok(Reply { metadata }) if metadata.is_deleting() => {
                drop(self.observe(kind, meta, &reply)?)
            }
            _ => self.cluster.observe_gone(kind, meta),
        }
        Ok(())
    }

    /// Deletes a claim, unless it has changed since the copy on which that was decided.
    pub(crate) async fn delete_claim(&self, claim: &Claim) -> Result<(), Error> {
        let (uid, version) = (claim.meta.uid.clone(), claim.meta.resource_version.clone());
        let unchanged = Preconditions { uid: Some(uid), resource_version: Some(version) };
        let params = DeleteParams::default().preconditions(unchanged);
        self.delete_object(Kind::Claim(claim.version), &claim.meta, &params).await
    }

    pub(crate) async fn delete_node(&self, node: &Node) -> Result<(), Error> {
        self.delete_object(Kind::Node, &node.meta, &by_uid(&node.meta)).await
    }

    /// Deletes a pod whatever its disruption budget says. A pod that is gone counts as deleted.
    pub(crate) async fn delete_pod(&self, pod: &Pod, grace_seconds: u32) -> Result<(), Error> {
        let params = by_uid(&pod.meta).grace_period(grace_seconds);
        match self.delete(Target::new(&Kind::Pod.resource_type(), &pod.meta), &params).await {
            Err(error) if !error.is_outdated() => Err(error),
            _ => Ok(()),
        }
    }

    async fn patch_pod(
        &self,
        pod: &Pod,
        subresource: Option<&str>,
        patch: Patch,
    ) -> Result<(), Error> {
        self.send_patch(Kind::Pod, &pod.meta, subresource, patch).await.map(drop)
    }

    /// Has the scheduler try `node` first for a pending pod.
    pub(crate) async fn nominate(&self, pod: &Pod, node: &str) -> Result<(), Error> {
        let (path, before) =
            (["status", "nominatedNodeName"], pod.status.nominated_node.as_deref());
        self.patch_pod(pod, Some("status"), Patch::new().field(&path, &before, &Some(node))).await
    }

    /// Adds a toleration, which is one of the few changes that a pod's spec allows.
    pub(crate) async fn tolerate(&self, pod: &Pod, taint: &Taint) -> Result<(), Error> {
        let value = json!({"key": taint.key, "value": taint.value, "effect": taint.effect});
        let (path, value) = match pod.spec.tolerations.is_empty() {
            true => (["spec", "tolerations"].as_slice(), json!([value])),
            false => (["spec", "tolerations", "-"].as_slice(), value),
        };
        let add = AddOperation { path: PointerBuf::from_tokens(path.iter().copied()), value };
        let (resource, patch) = (Kind::Pod.resource_type(), vec![PatchOperation::Add(add)]);
        let patch = kube::api::Patch::Json(json_patch::Patch(patch));
        self.patch(Target::new(&resource, &pod.meta), &patch).await.map(drop)
    }

    /// Takes a Deployment's pod out of its ReplicaSet, and notes that in the same write.
    pub(crate) async fn release(&self, pod: &Pod) -> Result<(), Error> {
        let mut meta = pod.meta.clone();
        meta.labels.remove(keys::POD_TEMPLATE_HASH);
        meta.annotations.set(keys::RELEASED_FROM, pod.workload().map_or("", |it| it.name));
        self.patch_pod(pod, None, Patch::new().metadata(&pod.meta, &meta)).await
    }

    /// Whether the API server shows this very pod Ready, and not being deleted.
    pub(crate) async fn is_ready(&self, pod: &Pod) -> Result<bool, Error> {
        match self.get(Target::new(&Kind::Pod.resource_type(), &pod.meta)).await {
            Err(error) if error.code() == Some(404) => Ok(false),
            reply => Ok(matches!(Kind::Pod.decode(&reply?), Ok(Object::Pod(it))
                if it.meta.uid == pod.meta.uid && it.status.is_ready && !it.meta.is_deleting())),
        }
    }

    /// Leaves the Node no room for a further pod, until its kubelet next reports.
    pub(crate) async fn withdraw_room(&self, node: &Node) -> Result<(), Error> {
        let patch = Patch::new().field(&["status", "allocatable", "pods"], &"", &"0");
        self.send_patch(Kind::Node, &node.meta, Some("status"), patch).await.map(drop)
    }

    pub(crate) async fn evict(&self, pod: &Pod) -> Result<(), Error> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.meta.name, "namespace": pod.meta.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.meta.uid}},
        });
        let resource = Kind::Pod.resource_type();
        self.create(Target::new(&resource, &pod.meta).sub("eviction"), &eviction).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use cluster_state::Timeouts;

    use super::*;
    use crate::{runtime::Leadership, testing::*};

    #[tokio::test]
    async fn a_locked_patch_is_not_sent_once_the_cache_has_a_newer_version() {
        let at = |version: &str| node("a", json!({"metadata": {"resourceVersion": version}}));
        for (cached, is_locked, is_sent) in
            [("5", true, true), ("6", true, false), ("6", false, true)]
        {
            let (fixture, requests) = (Fixture::new([]), Arc::new(AtomicUsize::new(0)));
            let observe = |version| Kind::Node.decode(&at(version).to_string()).unwrap();
            fixture.cluster.observe(observe("5"));
            let stored = fixture.node("a");
            fixture.cluster.observe(observe(cached));
            let counter = requests.clone();
            let server = tower::service_fn(move |_: http::Request<kube::client::Body>| {
                counter.fetch_add(1, Ordering::Relaxed);
                let reply = kube::client::Body::from(at("7").to_string().into_bytes());
                async { Ok::<_, std::convert::Infallible>(http::Response::new(reply)) }
            });
            let client = kube::Client::new(server, "default");
            let api =
                Api::new(client, fixture.cluster.clone(), Leadership::Always, Timeouts::default());
            let mut wanted = Node::clone(&stored);
            wanted.meta.labels.set("a", "b");
            wanted.taints.extend(is_locked.then(lifecycle_api::keys::disrupted_taint));
            let code = api.update_node(&stored, &wanted).await.err().and_then(|it| it.code());
            let expected = if is_sent { (1, None) } else { (0, Some(409)) };
            assert_eq!((requests.load(Ordering::Relaxed), code), expected, "{cached} {is_locked}");
        }
    }
}
