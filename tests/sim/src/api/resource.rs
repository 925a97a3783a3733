//! The kinds that are served, and their discovery.

use joiner_checker::Object;
use serde_json::{Value, json};

#[derive(Debug)]
pub(crate) struct Resource {
    pub(crate) api_version: String,
    pub(crate) kind: String,
    pub(crate) plural: String,
    pub(super) is_namespaced: bool,
    /// A CRD's schema, which gives the defaults. It is null for a built-in kind.
    pub(super) schema: Value,
}

/// The API version, the kind, the plural, and whether objects have a namespace.
const BUILT_IN: [(&str, &str, &str, bool); 21] = [
    ("v1", "Namespace", "namespaces", false),
    ("v1", "Node", "nodes", false),
    ("v1", "Pod", "pods", true),
    ("v1", "PodTemplate", "podtemplates", true),
    ("v1", "ConfigMap", "configmaps", true),
    ("v1", "Service", "services", true),
    ("v1", "ResourceQuota", "resourcequotas", true),
    ("v1", "Event", "events", true),
    ("v1", "PersistentVolume", "persistentvolumes", false),
    ("v1", "PersistentVolumeClaim", "persistentvolumeclaims", true),
    ("apps/v1", "Deployment", "deployments", true),
    ("apps/v1", "ReplicaSet", "replicasets", true),
    ("apps/v1", "StatefulSet", "statefulsets", true),
    ("apps/v1", "DaemonSet", "daemonsets", true),
    ("batch/v1", "Job", "jobs", true),
    ("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", true),
    ("coordination.k8s.io/v1", "Lease", "leases", true),
    ("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", false),
    ("storage.k8s.io/v1", "StorageClass", "storageclasses", false),
    ("storage.k8s.io/v1", "CSINode", "csinodes", false),
    ("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments", false),
];

pub(super) fn built_in() -> impl Iterator<Item = Resource> {
    BUILT_IN.into_iter().map(|(api_version, kind, plural, is_namespaced)| Resource {
        api_version: api_version.into(),
        kind: kind.into(),
        plural: plural.into(),
        is_namespaced,
        schema: Value::Null,
    })
}

impl Resource {
    pub(super) fn of_crd(crd: &Value) -> Self {
        let version = crd.at("/spec/versions/0");
        Self {
            api_version: format!("{}/{}", crd.text("/spec/group"), version.text("/name")),
            kind: crd.text("/spec/names/kind").into(),
            plural: crd.text("/spec/names/plural").into(),
            is_namespaced: crd.text("/spec/scope") == "Namespaced",
            schema: version.at("/schema/openAPIV3Schema").clone(),
        }
    }

    pub(super) fn is_custom(&self) -> bool {
        !self.schema.is_null()
    }
}

/// The reply to `/apis`.
pub(super) fn groups<'a>(all: impl Iterator<Item = &'a Resource>) -> Value {
    let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
    for resource in all {
        let Some((group, version)) = resource.api_version.split_once('/') else { continue };
        let entry = json!({"groupVersion": resource.api_version, "version": version});
        let versions = groups.entry(group).or_default();
        versions.extend(Some(entry).filter(|it| !versions.contains(it)));
    }
    let groups = groups.iter().map(|(name, versions)| json!({"name": name, "versions": versions}));
    json!({"apiVersion": "v1", "kind": "APIGroupList", "groups": Value::from_iter(groups)})
}

/// The reply to `/apis/GROUP/VERSION`, if that is served.
pub(super) fn resources<'a>(
    all: impl Iterator<Item = &'a Resource>,
    api_version: &str,
) -> Option<Value> {
    let describe = |it: &Resource| json!({"name": it.plural, "singularName": "", "kind": it.kind, "namespaced": it.is_namespaced, "verbs": []});
    let served: Vec<_> = all.filter(|it| it.api_version == api_version).map(describe).collect();
    (!served.is_empty()).then(|| {
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": api_version, "resources": served})
    })
}
