//! The node class of machines that a script makes.

use kube::CustomResource;
use lifecycle_api::{NodeClassStatus, v1alpha5};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Whatever the script needs: image, network, user data. Editing it drifts the nodes.
#[derive(Debug, Clone, Default, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(
    group = "joiner.internal",
    version = "v1alpha1",
    kind = "ExecNodeClass",
    plural = "execnodeclasses",
    shortname = "execnc",
    category = "karpenter",
    status = "NodeClassStatus",
    doc = "Settings for nodes that a script makes."
)]
#[serde(transparent)]
pub struct ExecNodeClassSpec(pub v1alpha5::FreeForm);
