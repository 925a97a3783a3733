//! Reads a pool as people write it, and warns about what would not work as they expect.

use std::{cell::Cell, sync::LazyLock};

use anyhow::Result;
use cloudprovider::manifests::Object;
use lifecycle_api::{ApiVersion, Catalogue, Pool, v1alpha5::FreeForm};
use lifecycle_core::text::{first_few, one_line};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{admission::field, warning::warn};

/// The schema of each version's pool.
static SCHEMAS: LazyLock<Vec<(ApiVersion, Value)>> = LazyLock::new(|| {
    let schema = |&version: &ApiVersion| {
        let mut crds = lifecycle_api::crds(version).into_iter();
        let crd = json!(crds.find(|it| it.spec.names.kind == version.pool_kind()));
        (version, crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone())
    };
    ApiVersion::ALL.iter().map(schema).collect()
});

pub(crate) fn is_pool(object: &Object) -> bool {
    ApiVersion::ALL.iter().any(|it| it.pool_kind() == object.kind())
}

/// Prints the warnings about pools, and counts them for `--strict`.
#[derive(Default)]
pub(crate) struct PoolWarnings(Cell<usize>);

impl PoolWarnings {
    pub(crate) fn add(&self, pool: &str, problem: &str) {
        self.add_other(&format!("the pool {}: {problem}", one_line(pool, 253)));
    }

    /// A warning about anything else in the files that fails `--strict`.
    pub(crate) fn add_other(&self, message: &str) {
        self.0.set(self.0.get() + 1);
        warn(message);
    }

    pub(crate) fn count(&self) -> usize {
        self.0.get()
    }

    /// Warns if `new` is an edit of `old` that the API server refuses.
    pub(crate) fn check_edit(&self, old: &Pool, new: &Pool) {
        let fixed =
            |it: &Pool| (it.replicas.is_some(), it.template.class.clone().map(|it| it.kind));
        if old.key() == new.key() && old.version == ApiVersion::V1 && fixed(old) != fixed(new) {
            let problem = "no edit can add or remove its replicas, or change the group or kind of its nodeClassRef";
            self.add(&new.meta.name, problem);
        }
    }

    /// Without a `catalogue` that has all types, the pool's requirements are not checked.
    pub(crate) fn check(&self, pool: &Pool, catalogue: Option<&Catalogue>) {
        for mistake in controllers::inspect::pool_mistakes(pool, catalogue) {
            self.add(&pool.meta.name, &mistake);
        }
    }
}

/// A pool from a file, in a version that Joiner serves, and without unknown fields.
pub(crate) struct Manifest {
    pub(crate) stored: Value,
    /// A v1beta1 pool's kubelet settings, for which v1 has no field.
    kubelet: Option<FreeForm>,
    is_beta: bool,
}

impl Manifest {
    pub(crate) fn read(object: &Object, warnings: &PoolWarnings) -> Result<Self> {
        let mut stored: Value = object.decode()?;
        let is_beta = stored["apiVersion"] == "karpenter.sh/v1beta1";
        let kubelet = is_beta.then(|| convert_v1beta1(&mut stored)).flatten();
        let unknown = prune(&mut stored);
        if !unknown.is_empty() {
            let fields = first_few(&unknown, 10);
            warnings.add(object.name(), &format!("unknown fields do nothing: {fields}"));
        }
        Ok(Self { stored, kubelet: kubelet.map(serde_json::from_value).transpose()?, is_beta })
    }

    pub(crate) fn into_pool(self) -> Result<Pool> {
        let Self { mut stored, kubelet, is_beta } = self;
        // v1beta1 lets a reference be a bare name.
        if is_beta && let Some(class) = stored.pointer_mut(CLASS).and_then(Value::as_object_mut) {
            ["group", "kind"].iter().for_each(|key| _ = class.entry(*key).or_insert(json!("")));
        }
        let mut pool = Pool::deserialize(stored)
            .map_err(|error| anyhow::anyhow!(one_line(&error.to_string(), 500)))?;
        pool.template.kubelet = kubelet.or(pool.template.kubelet);
        Ok(pool)
    }
}

const CLASS: &str = "/spec/template/spec/nodeClassRef";

fn take(stored: &mut Value, parent: &str, key: &str) -> Option<Value> {
    stored.pointer_mut(parent)?.as_object_mut()?.remove(key)
}

/// Moves the fields to where v1 has them, and returns the kubelet settings.
fn convert_v1beta1(stored: &mut Value) -> Option<Value> {
    stored["apiVersion"] = ApiVersion::V1.group_version().into();
    if let Some(life) = take(stored, "/spec/disruption", "expireAfter") {
        *field(field(field(field(stored, "spec"), "template"), "spec"), "expireAfter") = life;
    }
    if let Some(Value::Object(disruption)) = stored.pointer_mut("/spec/disruption") {
        let policy = disruption.entry("consolidationPolicy").or_insert(json!("WhenUnderutilized"));
        if policy == "WhenUnderutilized" {
            *policy = json!("WhenEmptyOrUnderutilized");
            disruption.entry("consolidateAfter").or_insert(json!("0s"));
        }
    }
    if let Some(Value::String(version)) = take(stored, CLASS, "apiVersion")
        && let Some(class) = stored.pointer_mut(CLASS)
    {
        class["group"] = version.split('/').next().into();
    }
    take(stored, "/spec/template/spec", "resources");
    take(stored, "/spec/template/spec", "kubelet")
}

/// Removes the fields that the CRD lacks, as the API server does, and returns their paths.
fn prune(stored: &mut Value) -> Vec<String> {
    let mut unknown = Vec::new();
    let schema = SCHEMAS.iter().find(|it| stored["apiVersion"] == it.0.group_version());
    if let Some((_, schema)) = schema {
        prune_below(stored, schema, "", &mut unknown);
    }
    unknown
}

fn prune_below(value: &mut Value, schema: &Value, path: &str, unknown: &mut Vec<String>) {
    match (value, schema["properties"].as_object()) {
        (Value::Array(items), _) => {
            for (index, item) in items.iter_mut().enumerate() {
                prune_below(item, &schema["items"], &format!("{path}[{index}]"), unknown);
            }
        }
        (Value::Object(fields), Some(known)) => fields.retain(|key, value| {
            if path.is_empty() && ["apiVersion", "kind", "metadata", "status"].contains(&&**key) {
                return true;
            }
            let path =
                format!("{path}{}{}", if path.is_empty() { "" } else { "." }, one_line(key, 60));
            if let Some(schema) = known.get(key) {
                prune_below(value, schema, &path, unknown);
                return true;
            }
            let plain = |name: &str| name.to_lowercase().trim_end_matches('s').to_owned();
            unknown.push(match known.keys().find(|it| plain(it) == plain(key)) {
                Some(meant) => format!("{path} (write {meant})"),
                None => path,
            });
            false
        }),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pool with this spec, and how many warnings it gets.
    fn read(version: &str, spec: &str) -> (Pool, usize) {
        let text = format!(
            "apiVersion: karpenter.sh/{version}\nkind: NodePool\nmetadata: {{name: a}}\nspec: {spec}"
        );
        let (objects, warnings) =
            (cloudprovider::manifests::parse(text.as_bytes()).unwrap(), PoolWarnings::default());
        (Manifest::read(&objects[0], &warnings).unwrap().into_pool().unwrap(), warnings.count())
    }

    #[test]
    fn a_v1beta1_pool_equals_its_v1_form() {
        let spec = |class, more, disruption| {
            format!(
                "{{template: {{spec: {{requirements: [], nodeClassRef: {class}, {more}}}}}, disruption: {disruption}}}"
            )
        };
        let (old, new) =
            ("{apiVersion: g/v1beta1, kind: K, name: c}", "{group: g, kind: K, name: c}");
        for (beta, v1) in [
            (spec(old, "", "null"), spec(new, "", "null")),
            (spec("{name: c}", "", "{}"), spec("{group: '', kind: '', name: c}", "", "null")),
            (
                spec(old, "", "{consolidationPolicy: WhenUnderutilized, expireAfter: Never}"),
                spec(new, "expireAfter: Never", "{consolidateAfter: 0s}"),
            ),
            (
                spec(old, "", "{consolidationPolicy: WhenEmpty, consolidateAfter: 30s}"),
                spec(new, "", "{consolidationPolicy: WhenEmpty, consolidateAfter: 30s}"),
            ),
        ] {
            assert_eq!(read("v1beta1", &beta), (read("v1", &v1).0, 0), "{beta}");
        }
    }

    #[test]
    fn only_the_fields_that_the_crd_lacks_are_pruned() {
        let template = |spec| json!({"spec": {"template": {"spec": spec}}});
        for (version, mut stored, expected) in [
            ("v1", json!({"spec": {"limit": {"cpu": 1}}}), "spec.limit (write limits)"),
            ("v1", json!({"limits": {}, "status": {"new": 1}, "metadata": {"x": 1}}), "limits"),
            ("v1", json!({"spec": {"limits": {"example.com/any": 1}}}), ""),
            ("v1", template(json!({"kubelet": {}})), "spec.template.spec.kubelet"),
            (
                "v1",
                template(json!({"requirements": [{"minValues": 2}, {"Value": []}]})),
                "spec.template.spec.requirements[1].Value (write values)",
            ),
            ("v1alpha5", json!({"spec": {"provider": {"any": 1}, "taints": [{"key": "a"}]}}), ""),
            ("v1alpha5", json!({"spec": {"limits": {"cpu": 1}}}), "spec.limits.cpu"),
        ] {
            stored["apiVersion"] = format!("karpenter.sh/{version}").into();
            assert_eq!(prune(&mut stored).join(", "), expected);
            assert_eq!(prune(&mut stored), [""; 0]);
        }
    }
}
