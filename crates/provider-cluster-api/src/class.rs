//! The node class of Cluster API's Machines.

use kube::CustomResource;
use lifecycle_api::NodeClassStatus;
use lifecycle_core::Labels;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which MachineDeployments of Cluster API a node may be cloned from.
#[derive(Debug, Clone, Default, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(
    group = "karpenter.cluster.x-k8s.io",
    version = "v1alpha1",
    kind = "ClusterAPINodeClass",
    plural = "clusterapinodeclasses",
    shortname = "capinc",
    shortname = "capincs",
    category = "karpenter",
    status = "NodeClassStatus",
    doc = "Settings for nodes that Cluster API makes."
)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct ClusterAPINodeClassSpec {
    /// Selects MachineDeployments by their labels. Without it, the class selects those that have
    /// the label node.cluster.x-k8s.io/karpenter-member.
    #[serde(skip_serializing_if = "Option::is_none")]
    scalable_resource_selector: Option<Selector>,
}

#[derive(Debug, Clone, JsonSchema, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Selector {
    /// Labels that must have exactly these values.
    match_labels: Option<Labels>,
    /// Further requirements, all of which must be met.
    match_expressions: Option<Vec<Expression>>,
}

#[derive(Debug, Clone, JsonSchema, Serialize, Deserialize)]
struct Expression {
    /// The label.
    key: String,
    /// How it is compared.
    #[schemars(extend("enum" = ["In", "NotIn", "Exists", "DoesNotExist"]))]
    operator: String,
    /// What it is compared with.
    values: Option<Vec<String>>,
}
