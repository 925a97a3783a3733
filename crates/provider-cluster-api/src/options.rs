//! Which Cluster gets the Machines.

use lifecycle_core::names;

use crate::ClusterApiError;

/// Which Cluster gets the Machines.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ClusterApiOptions {
    /// The Cluster's namespace in the management cluster.
    pub namespace: String,
    /// The Cluster's name.
    pub cluster: String,
    /// What the infrastructure provider's provider IDs start with, such as `aws://`.
    pub provider_id_prefix: String,
}

impl ClusterApiOptions {
    /// The options for the Cluster `namespace`/`cluster`.
    pub fn new(namespace: &str, cluster: &str, provider_id_prefix: &str) -> Self {
        Self {
            namespace: namespace.into(),
            cluster: cluster.into(),
            provider_id_prefix: provider_id_prefix.into(),
        }
    }

    pub(crate) fn validate(&self) -> Result<(), ClusterApiError> {
        let Self { namespace, cluster, provider_id_prefix } = self;
        let is_name = |it: &str| names::is_object_name(it) && names::is_label_value(it);
        if !is_name(namespace) || !is_name(cluster) {
            return Err(ClusterApiError::new(format!(
                "no Cluster can have the name {cluster:?} in the namespace {namespace:?}"
            )));
        }
        if provider_id_prefix.is_empty() {
            return Err(ClusterApiError::new("the prefix of the provider IDs is empty"));
        }
        Ok(())
    }
}
