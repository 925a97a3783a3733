//! Works out what `kubectl apply` would store for a pool. A server-side dry run would need the right
//! to write.

use anyhow::{Context, Result};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use lifecycle_api::{ApiVersion, Pool};
use serde::Deserialize;
use serde_json::{Value, json};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The cluster's pools, as they are stored.
pub(crate) struct StoredPools(Vec<Value>);

impl StoredPools {
    pub(crate) async fn read(client: &Client) -> Result<Self> {
        let mut all = Vec::new();
        for version in ApiVersion::ALL {
            let kind =
                GroupVersionKind::gvk("karpenter.sh", &version.to_string(), version.pool_kind());
            let resource = ApiResource::from_gvk_with_plural(&kind, version.pool_plural());
            let api = Api::<DynamicObject>::all_with(client.clone(), &resource);
            match api.list(&ListParams::default()).await {
                Ok(list) => all.extend(list.iter().map(|pool| json!(pool))),
                // The cluster lacks this version's CRD, and a role for it names no such resource.
                Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {}
                Err(error) => return Err(error).context("cannot list the pools"),
            }
        }
        Ok(Self(all))
    }

    /// Those that decode.
    pub(crate) fn decoded(&self) -> impl Iterator<Item = Pool> {
        self.0.iter().filter_map(|pool| Pool::deserialize(pool).ok())
    }

    /// Makes `written` what applying it would store.
    pub(crate) fn apply(&self, written: &mut Value) {
        let is_same = |it: &&Value| {
            ["/apiVersion", "/metadata/name"].iter().all(|at| it.pointer(at) == written.pointer(at))
        };
        if let Some(stored) = self.0.iter().find(is_same) {
            *written = applied(stored, written);
        }
    }
}

/// The parts of a pool that its author sets.
fn authored(pool: &Value) -> Value {
    let map = |key| pool["metadata"].get(key).cloned().unwrap_or(json!({}));
    let metadata = json!({"labels": map("labels"), "annotations": map("annotations")});
    json!({"metadata": metadata, "spec": pool["spec"]})
}

fn applied(stored: &Value, written: &Value) -> Value {
    let last = stored["metadata"]["annotations"][LAST_APPLIED].as_str();
    let last = last.and_then(|text| serde_json::from_str(text).ok()).map(|it| authored(&it));
    // Helm and server-side apply keep no such record, but remove what a file no longer has.
    let last = last.unwrap_or_else(|| json!({"spec": stored["spec"]}));
    let mut pool = stored.clone();
    merge(&mut pool, &last, &authored(written));
    // The field is required, and an earlier default may be all that sets it.
    if let Some(Value::Object(disruption)) = pool.pointer_mut("/spec/disruption")
        && let Some(after) = stored.pointer("/spec/disruption/consolidateAfter")
    {
        disruption.entry("consolidateAfter").or_insert_with(|| after.clone());
    }
    pool
}

/// Removes from `stored` what only `last` has, and sets what `written` has. Lists are replaced whole.
fn merge(stored: &mut Value, last: &Value, written: &Value) {
    let (Value::Object(stored), Value::Object(written)) = (&mut *stored, written) else {
        return stored.clone_from(written);
    };
    stored.retain(|key, _| written.contains_key(key) || last.get(key).is_none());
    for (key, value) in written {
        merge(stored.entry(key).or_insert(Value::Null), &last[key], value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_changes_only_what_it_sets_or_once_set() {
        let spec = json!({"weight": 1, "limits": {"cpu": 1, "nodes": 2}, "taints": [1, 2]});
        let written = json!({"spec": {"limits": {"cpu": 3}, "taints": [2]}});
        let last = json!({"metadata": {"annotations": {"old": ""}}, "spec": {"weight": 1, "limits": {"cpu": 1}}});
        for (last, limits, annotations) in [
            (json!(last.to_string()), json!({"cpu": 3, "nodes": 2}), 2),
            (Value::Null, json!({"cpu": 3}), 3),
        ] {
            let held = json!({LAST_APPLIED: last, "old": "", "joiner/paused": "true"});
            let pool = applied(&json!({"metadata": {"annotations": held}, "spec": spec}), &written);
            assert_eq!(pool["spec"], json!({"limits": limits, "taints": [2]}));
            assert_eq!(pool["metadata"]["annotations"].as_object().unwrap().len(), annotations);
            assert_eq!(pool["metadata"]["annotations"]["joiner/paused"], "true");
        }
    }
}
