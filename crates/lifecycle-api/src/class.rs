//! Node classes: a provider's settings for a node.

use kube::CustomResource;
use lifecycle_core::{Conditions, Meta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{DurationText, v1, v1alpha5};

/// The kind of node class that a provider takes.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct ClassKind {
    /// The API group.
    pub group: String,
    /// The kind.
    pub kind: String,
}

impl ClassKind {
    /// The kind `kind` in `group`.
    pub fn new(group: impl Into<String>, kind: impl Into<String>) -> Self {
        Self { group: group.into(), kind: kind.into() }
    }

    /// The kind of the custom resource `K`.
    pub fn of<K: kube::Resource<DynamicType = ()>>() -> Self {
        Self::new(K::group(&()), K::kind(&()))
    }

    /// The label that names a v1 claim's class.
    pub fn label(&self) -> String {
        format!("{}/{}", self.group, self.kind.to_lowercase())
    }
}

/// Names a node class. A v1alpha5 reference may leave the group and the kind empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ClassRef {
    /// Its group and kind.
    pub kind: ClassKind,
    /// Its version, which only v1alpha5 records.
    pub version: String,
    /// Its name.
    pub name: String,
}

impl From<v1::NodeClassReference> for ClassRef {
    fn from(v1::NodeClassReference { group, kind, name }: v1::NodeClassReference) -> Self {
        Self { kind: ClassKind { group, kind }, version: String::new(), name }
    }
}

impl From<v1alpha5::TemplateReference> for ClassRef {
    fn from(reference: v1alpha5::TemplateReference) -> Self {
        let api_version = reference.api_version.as_str();
        let (group, version) = api_version.split_once('/').unwrap_or((api_version, ""));
        let kind = ClassKind::new(group, reference.kind);
        Self { kind, version: version.into(), name: reference.name }
    }
}

/// A node class of any kind.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeClass {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    /// Its spec, which only the provider understands.
    pub spec: serde_json::Value,
    /// Its status.
    pub status: NodeClassStatus,
}

impl NodeClass {
    /// A class that is ready.
    pub fn new(name: impl Into<String>, spec: serde_json::Value) -> Self {
        Self { meta: Meta::named(name), spec, status: NodeClassStatus::default() }
    }
}

/// Whether a node class can be used.
#[derive(Debug, Clone, Default, PartialEq, JsonSchema, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeClassStatus {
    /// A class is usable unless it has a Ready condition that is not True.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// Its other fields, which only the provider understands.
    #[serde(flatten)]
    #[schemars(skip)]
    pub fields: serde_json::Map<String, serde_json::Value>,
}

/// Settings for simulated nodes.
#[derive(Debug, Clone, Default, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(
    group = "karpenter.kwok.sh",
    version = "v1alpha1",
    kind = "KWOKNodeClass",
    plural = "kwoknodeclasses",
    shortname = "kwoknc",
    shortname = "kwokncs",
    category = "karpenter",
    status = "NodeClassStatus",
    doc = "Settings for simulated nodes."
)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct KWOKNodeClassSpec {
    /// How long a node takes to appear.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("pattern" = v1::DURATION))]
    pub node_registration_delay: Option<DurationText>,
}
