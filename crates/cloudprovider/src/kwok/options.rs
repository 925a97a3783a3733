//! Where kwok's catalogue comes from.

use std::path::PathBuf;

/// Where the catalogue comes from, and how Nodes are made from it.
///
/// Three variables are read too: `INSTANCE_TYPES_FILE_PATH` when no file is named, and
/// `KWOK_PROVIDER_CONFIGMAP` and `POD_NAMESPACE` to find the config in the cluster.
#[derive(Debug, Clone, Default)]
pub struct KwokOptions {
    /// cluster-autoscaler's kwok config. Without it, a templates file is grouped by instance type.
    pub config: Option<PathBuf>,
    /// Template Nodes, in YAML or JSON.
    pub templates: Option<PathBuf>,
    /// Instance types in the format of Karpenter's kwok provider.
    pub instance_types: Option<PathBuf>,
    /// Leaves the taint `kwok-provider=true:NoSchedule` off Nodes that are made from templates.
    pub skip_taint: bool,
}
