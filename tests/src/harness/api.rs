//! Plain JSON access to the API server. Namespaced objects are in `default`.

use http::{Method, Request, header::CONTENT_TYPE};
use kube::core::Status;
use serde_json::{Value, json};

use super::{World, text, until};

/// Kind, resource, API version, and whether it has a namespace.
const RESOURCES: &[(&str, &str, &str, bool)] = &[
    ("NodeClaim", "nodeclaims", "karpenter.sh/v1", false),
    ("NodePool", "nodepools", "karpenter.sh/v1", false),
    ("PoolState", "poolstates", "joiner.internal/v1", false),
    ("NodeOverlay", "nodeoverlays", "karpenter.sh/v1alpha1", false),
    ("CapacityBuffer", "capacitybuffers", "autoscaling.x-k8s.io/v1beta1", true),
    ("Machine", "machines", "karpenter.sh/v1alpha5", false),
    ("Provisioner", "provisioners", "karpenter.sh/v1alpha5", false),
    ("KWOKNodeClass", "kwoknodeclasses", "karpenter.kwok.sh/v1alpha1", false),
    ("SimNodeClass", "simnodeclasses", "example.test/v1alpha1", false),
    ("ExecNodeClass", "execnodeclasses", "joiner.internal/v1alpha1", false),
    ("ClusterAPINodeClass", "clusterapinodeclasses", "karpenter.cluster.x-k8s.io/v1alpha1", false),
    ("EC2NodeClass", "ec2nodeclasses", "karpenter.k8s.aws/v1", false),
    ("CustomResourceDefinition", "customresourcedefinitions", "apiextensions.k8s.io/v1", false),
    ("Node", "nodes", "v1", false),
    ("Namespace", "namespaces", "v1", false),
    ("Pod", "pods", "v1", true),
    ("Event", "events", "v1", true),
    ("ConfigMap", "configmaps", "v1", true),
    ("Service", "services", "v1", true),
    ("ResourceQuota", "resourcequotas", "v1", true),
    ("LimitRange", "limitranges", "v1", true),
    ("RuntimeClass", "runtimeclasses", "node.k8s.io/v1", false),
    ("PersistentVolume", "persistentvolumes", "v1", false),
    ("PersistentVolumeClaim", "persistentvolumeclaims", "v1", true),
    ("Deployment", "deployments", "apps/v1", true),
    ("ReplicaSet", "replicasets", "apps/v1", true),
    ("Job", "jobs", "batch/v1", true),
    ("DaemonSet", "daemonsets", "apps/v1", true),
    ("StatefulSet", "statefulsets", "apps/v1", true),
    ("PodDisruptionBudget", "poddisruptionbudgets", "policy/v1", true),
    ("LimitRange", "limitranges", "v1", true),
    ("Lease", "leases", "coordination.k8s.io/v1", true),
    ("StorageClass", "storageclasses", "storage.k8s.io/v1", false),
    ("CSINode", "csinodes", "storage.k8s.io/v1", false),
    ("VolumeAttachment", "volumeattachments", "storage.k8s.io/v1", false),
];

pub(super) fn describe(kind_or_resource: &str) -> (&'static str, &'static str, &'static str, bool) {
    let known = RESOURCES.iter().find(|known| [known.0, known.1].contains(&kind_or_resource));
    *known.unwrap_or_else(|| panic!("unknown: {kind_or_resource}"))
}

fn url(kind_or_resource: &str) -> String {
    let (_, resource, version, is_namespaced) = describe(kind_or_resource);
    let root = if version.contains('/') { "apis" } else { "api" };
    format!(
        "/{root}/{version}{}/{resource}",
        if is_namespaced { "/namespaces/default" } else { "" }
    )
}

impl World {
    async fn send(&self, method: Method, url: &str, body: &Value) -> Result<Value, Box<Status>> {
        let content_type = if method == Method::PATCH {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = Request::builder().method(method).uri(url).header(CONTENT_TYPE, content_type);
        match self.client.request(request.body(body).unwrap()).await {
            Ok(reply) => Ok(reply),
            Err(kube::Error::Api(status)) => Err(status),
            Err(error) => panic!("{url}: {error}"),
        }
    }

    /// Any request. `rest` follows the resource in the URL.
    pub(crate) async fn request(
        &self,
        method: Method,
        resource: &str,
        rest: &str,
        body: &Value,
    ) -> Result<Value, Box<Status>> {
        self.send(method, &format!("{}{rest}", url(resource)), body).await
    }

    pub(crate) async fn try_create(&self, object: &Value) -> Result<Value, Box<Status>> {
        self.send(Method::POST, &url(object["kind"].as_str().unwrap()), object).await
    }

    pub(crate) async fn create(&self, object: &Value) -> Value {
        self.try_create(object).await.unwrap()
    }

    pub(crate) async fn try_get(&self, resource: &str, name: &str) -> Option<Value> {
        match self.send(Method::GET, &format!("{}/{name}", url(resource)), &Value::Null).await {
            Err(refusal) if refusal.code == 404 => None,
            reply => Some(reply.unwrap()),
        }
    }

    pub(crate) async fn get(&self, resource: &str, name: &str) -> Value {
        self.try_get(resource, name)
            .await
            .unwrap_or_else(|| panic!("{resource} {name} does not exist"))
    }

    /// One record of the PoolState `state`, or null.
    pub(crate) async fn record_in(&self, state: &str, key: &str) -> Value {
        let state = self.try_get("poolstates", state).await.unwrap_or_default();
        serde_json::from_str(state["spec"]["records"][key].as_str().unwrap_or("null")).unwrap()
    }

    pub(crate) async fn list(&self, resource: &str) -> Vec<Value> {
        let mut list = self.send(Method::GET, &url(resource), &Value::Null).await.unwrap();
        serde_json::from_value(list["items"].take()).unwrap()
    }

    /// A merge patch. `name` may end in a subresource, as in `a/status`.
    pub(crate) async fn try_patch(
        &self,
        resource: &str,
        name: &str,
        patch: &Value,
    ) -> Result<Value, Box<Status>> {
        self.send(Method::PATCH, &format!("{}/{name}", url(resource)), patch).await
    }

    pub(crate) async fn patch(&self, resource: &str, name: &str, patch: &Value) -> Value {
        self.try_patch(resource, name, patch).await.unwrap()
    }

    /// Reads, changes and replaces an object, again after each conflict. `name` may end in a
    /// subresource.
    pub(crate) async fn edit(
        &self,
        resource: &str,
        name: &str,
        change: impl Fn(&mut Value),
    ) -> Value {
        until(&format!("an edit of {resource} {name}"), async || {
            let mut object = self.get(resource, name).await;
            change(&mut object);
            match self.send(Method::PUT, &format!("{}/{name}", url(resource)), &object).await {
                Err(refusal) if refusal.code == 409 => None,
                reply => Some(reply.unwrap()),
            }
        })
        .await
    }

    pub(crate) async fn remove_taint(&self, node: &str, key: &str) {
        self.edit("nodes", node, |node| {
            node["spec"]["taints"]
                .as_array_mut()
                .into_iter()
                .for_each(|taints| taints.retain(|t| t["key"] != key));
        })
        .await;
    }

    pub(crate) async fn delete(&self, resource: &str, name: &str) {
        self.send(Method::DELETE, &format!("{}/{name}", url(resource)), &json!({})).await.unwrap();
    }

    /// Removes a pod as its kubelet would once it has stopped.
    pub(crate) async fn stop_pod(&self, name: &str) {
        let at_once = json!({"gracePeriodSeconds": 0});
        self.request(Method::DELETE, "pods", &format!("/{name}"), &at_once).await.unwrap();
    }

    /// One request for each object, because the API server ends a request after a minute.
    pub(crate) async fn delete_all(&self, resource: &str) {
        for object in self.list(resource).await {
            let url = format!("{}/{}", url(resource), text(&object, "/metadata/name"));
            if let Err(refusal) = self.send(Method::DELETE, &url, &json!({})).await {
                assert_eq!(refusal.code, 404, "{refusal:?}");
            }
        }
    }
}
