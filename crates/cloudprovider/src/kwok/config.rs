//! cluster-autoscaler's config for its kwok provider.

use std::fmt;

use lifecycle_api::Node;
use lifecycle_core::names;
use serde::Deserialize;
use serde_json::Value;

use crate::manifests;

#[derive(Debug, Clone)]
pub(super) struct Config {
    pub(super) from_cluster: bool,
    pub(super) group_by: GroupBy,
    pub(super) skip_taint: bool,
    /// The ConfigMap that holds the templates.
    pub(super) map_name: String,
    pub(super) map_key: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            from_cluster: false,
            group_by: GroupBy::Label(names::INSTANCE_TYPE.into()),
            skip_taint: false,
            map_name: "kwok-provider-templates".into(),
            map_key: None,
        }
    }
}

#[derive(Debug, Clone)]
pub(super) enum GroupBy {
    Label(String),
    Annotation(String),
}

impl GroupBy {
    pub(super) fn value<'a>(&self, node: &'a Node) -> Option<&'a str> {
        let value = match self {
            Self::Label(key) => node.meta.labels.get(key),
            Self::Annotation(key) => node.meta.annotations.get(key),
        };
        value.filter(|value| !value.is_empty())
    }
}

impl fmt::Display for GroupBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Label(key) => write!(f, "the label {key:?}"),
            Self::Annotation(key) => write!(f, "the annotation {key:?}"),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Stored {
    read_nodes_from: Option<String>,
    nodegroups: Grouping,
    nodes: NodeSettings,
    configmap: MapRef,
    #[serde(rename = "apiVersion")]
    _version: Option<String>,
    /// Which kwok release to install. Joiner installs none, so it ignores this.
    #[serde(rename = "kwok")]
    _kwok: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a map")]
struct Grouping {
    from_node_label_key: String,
    #[serde(alias = "fromNodeLabelAnnotation", alias = "fromNodeAnnotation")]
    from_node_annotation_key: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", expecting = "a map")]
struct NodeSettings {
    skip_taint: bool,
    /// Joiner sees GPUs in a template's capacity, so it needs no label to find them by.
    #[serde(rename = "gpuConfig")]
    _gpus: std::collections::BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a map")]
struct MapRef {
    name: Option<String>,
    key: Option<String>,
}

/// A [`Stored`] config and the paths of its unknown keys.
struct WithUnknownKeys(Stored, Vec<String>);

impl<'de> Deserialize<'de> for WithUnknownKeys {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut unknown = Vec::new();
        let stored = serde_ignored::deserialize(deserializer, |key| unknown.push(key.to_string()))?;
        Ok(Self(stored, unknown))
    }
}

/// The text under `key` in each ConfigMap among `objects`.
pub(super) fn embedded(objects: &[manifests::Object], key: &str) -> impl Iterator<Item = String> {
    let maps = objects.iter().filter(|object| object.kind() == "ConfigMap");
    maps.filter_map(move |map| {
        Some(map.decode::<serde_json::Value>().ok()?["data"][key].as_str()?.into())
    })
}

impl Config {
    /// Reads the config, bare or inside the manifest of its ConfigMap.
    pub(super) fn parse(text: &[u8], warnings: &mut Vec<String>) -> Result<Self, String> {
        let objects = manifests::parse(text).map_err(|error| error.to_string())?;
        let embedded = embedded(&objects, "config").next();
        let objects = match embedded {
            Some(text) => manifests::parse(text.as_bytes()).map_err(|error| error.to_string())?,
            None => objects,
        };
        let [object] = objects.as_slice() else {
            return Err(format!("holds {} documents, but a config is one", objects.len()));
        };
        let WithUnknownKeys(stored, unknown) =
            object.decode().map_err(|error| error.to_string())?;
        let config = Self::check(stored).map_err(|problem| match unknown.first() {
            Some(key) => format!("{problem} (the key {key:?} is not known)"),
            None => problem,
        })?;
        warnings.extend(unknown.iter().map(|key| format!("the unknown key {key:?} is ignored")));
        Ok(config)
    }

    fn check(stored: Stored) -> Result<Self, String> {
        let from_cluster = match stored.read_nodes_from.as_deref() {
            Some("cluster") => true,
            Some("configmap") | None => false,
            Some(other) => {
                return Err(format!("readNodesFrom is {other:?}; use configmap or cluster"));
            }
        };
        let Grouping { from_node_label_key: label, from_node_annotation_key: annotation } =
            stored.nodegroups;
        let group_by = match (label.trim(), annotation.trim()) {
            (key, "") if !key.is_empty() => GroupBy::Label(key.into()),
            ("", key) if !key.is_empty() => GroupBy::Annotation(key.into()),
            _ => {
                return Err("set exactly one of nodegroups.fromNodeLabelKey and \
                            nodegroups.fromNodeAnnotationKey"
                    .into());
            }
        };
        let map_name = stored.configmap.name.unwrap_or(Self::default().map_name);
        if !from_cluster && !names::is_object_name(&map_name) {
            return Err(format!(
                "configmap.name is {map_name:?}, which no ConfigMap can be called"
            ));
        }
        let (skip_taint, map_key) = (stored.nodes.skip_taint, stored.configmap.key);
        Ok(Self { from_cluster, group_by, skip_taint, map_name, map_key })
    }
}
