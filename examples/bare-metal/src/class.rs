//! The node class, which holds what a pool can choose about its hosts.

use kube::CustomResource;
use lifecycle_api::NodeClassStatus;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Settings for the hosts of the inventory.
#[derive(Debug, Clone, CustomResource, JsonSchema, Serialize, Deserialize)]
#[kube(group = "example.com", version = "v1", kind = "Metal", status = "NodeClassStatus")]
pub struct MetalSpec {
    /// The image that a host installs. Without it, the boot server chooses.
    pub image: Option<String>,
}
