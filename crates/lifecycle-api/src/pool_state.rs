//! The object in which Joiner keeps its records of a pool, so that the pool itself is the user's.

use kube::CustomResource;
use lifecycle_core::{Labels, Meta, OwnerRef};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{ApiVersion, Key};

/// What Joiner remembers about one pool. It is created when needed, and deleted with the pool.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(group = "joiner.internal", version = "v1", kind = "PoolState", root = "Resource")]
#[kube(doc = "Joiner's records of one NodePool or Provisioner. Keep it out of Git.")]
#[non_exhaustive]
pub struct PoolStateSpec {
    /// Whether `joiner pause` has paused the pool.
    #[serde(default)]
    pub paused: bool,
    /// Each record as JSON. It is absent until the pool's annotations have been imported.
    pub records: Option<Labels>,
}

/// A PoolState of `joiner.internal/v1`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PoolState {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    /// What it holds.
    pub spec: PoolStateSpec,
}

impl PoolState {
    /// The name of the state of `pool`, such as `nodepool.default`.
    pub fn name_for(pool: &Key) -> String {
        format!("{}.{}", pool.version.pick("nodepool", "provisioner"), pool.name)
    }

    /// The pool that its name refers to.
    pub fn pool_key(&self) -> Option<Key> {
        let (_, name) = self.meta.name.split_once('.')?;
        let mut keys = ApiVersion::ALL.iter().map(|version| Key::new(*version, name));
        keys.find(|key| Self::name_for(key) == self.meta.name)
    }

    /// False if it is left over from an earlier pool of that name. A restored one has no owner.
    pub fn belongs_to(&self, pool_uid: &str) -> bool {
        self.meta.owners.iter().all(|owner| owner.uid == pool_uid)
    }

    /// The body that writes `spec`: a new object, or a merge patch of `stored`.
    pub fn request(stored: Option<&Self>, pool: &Key, pool_uid: &str, mut spec: Value) -> Value {
        let mut owner = OwnerRef::default();
        (owner.api_version, owner.kind) =
            (pool.version.group_version().into(), pool.version.pool_kind().into());
        (owner.name, owner.uid) = (pool.name.clone(), pool_uid.into());
        let mut meta = json!({"name": Self::name_for(pool), "ownerReferences": [owner]});
        if let Some(old) = stored.filter(|it| !it.belongs_to(pool_uid)) {
            // The earlier pool's pause and records go, but only once.
            meta["resourceVersion"] = old.meta.resource_version.as_str().into();
            spec["paused"] = spec["paused"].take();
            for key in old.spec.records.iter().flat_map(|it| it.keys()) {
                spec["records"][key] = spec["records"][key].take();
            }
        }
        json!({"apiVersion": "joiner.internal/v1", "kind": "PoolState", "metadata": meta, "spec": spec})
    }
}
