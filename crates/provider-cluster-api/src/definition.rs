//! Cluster API as `--provider cluster-api`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use async_trait::async_trait;
use cloudprovider::{
    Call::{Any, Create, Delete, Drift, InstanceTypes},
    CloudProvider, Grant,
    Reach::{Cluster, Management},
    definition::{ProviderDef, ProviderFlags, Startup, Timeout},
};
use lifecycle_api::class_crd;

use crate::{ClusterAPINodeClass, ClusterApi, ClusterApiError, ClusterApiOptions};

/// The provider of Cluster API's Machines.
pub static DEF: ProviderDef = ProviderDef::new::<ClusterApiArgs>(
    "cluster-api",
    "Machines of Cluster API",
    class_crd::<ClusterAPINodeClass>,
)
.with_grants(GRANTS)
// A Machine gets its provider ID only once it is provisioned.
.with_timeouts(&[
    (Timeout::Launch, Duration::from_mins(20)),
    (Timeout::Replacement, Duration::from_mins(30)),
]);

const MACHINES: &str = "machines.cluster.x-k8s.io";
const CLASS_STATUS: &str = "clusterapinodeclasses/status.karpenter.cluster.x-k8s.io";
const READ: &[&str] = &["get", "list", "watch"];
const WATCH: &[&str] = &["list", "watch"];

/// The chart replaces `CLUSTER` with the Cluster's name, and `KIND` and `GROUP` with each kind that
/// is cloned.
const GRANTS: &[Grant] = &[
    Grant::new(Any, Management, "clusters.cluster.x-k8s.io", READ).named("CLUSTER"),
    Grant::new(Any, Management, MACHINES, READ),
    Grant::new(InstanceTypes, Management, "machinedeployments.cluster.x-k8s.io", WATCH),
    Grant::new(InstanceTypes, Management, "KINDtemplates.GROUP", WATCH),
    Grant::new(InstanceTypes, Cluster, CLASS_STATUS, &["patch"]),
    Grant::new(Create, Management, MACHINES, &["create", "patch", "delete"]),
    Grant::new(Create, Management, "KINDs.GROUP", &["create"]),
    Grant::new(Drift, Management, MACHINES, &["patch"]),
    Grant::new(Delete, Management, MACHINES, &["patch", "delete"]),
];

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Cluster API")]
struct ClusterApiArgs {
    /// The Cluster object that stands for this cluster
    #[arg(long, env, value_name = "NAMESPACE/NAME")]
    cluster_api_cluster: Option<String>,
    /// What the provider IDs of its Machines start with, such as aws://
    #[arg(long, env, value_name = "PREFIX")]
    cluster_api_provider_id_prefix: Option<String>,
    /// The management cluster's kubeconfig [default: this cluster manages itself]
    #[arg(long, env, value_name = "FILE")]
    cluster_api_kubeconfig: Option<PathBuf>,
}

impl ClusterApiArgs {
    fn options(&self) -> Result<ClusterApiOptions> {
        let cluster = self.cluster_api_cluster.as_deref().and_then(|it| it.trim().split_once('/'));
        let (namespace, name) = cluster.context(
            "the cluster-api provider needs its Cluster; pass --cluster-api-cluster NAMESPACE/NAME",
        )?;
        let prefix = self.cluster_api_provider_id_prefix.as_deref().context(
            "the cluster-api provider needs the start of its Nodes' provider IDs, such as aws://; \
             pass --cluster-api-provider-id-prefix PREFIX",
        )?;
        Ok(ClusterApiOptions::new(namespace, name, prefix.trim()))
    }
}

#[async_trait]
impl ProviderFlags for ClusterApiArgs {
    fn check(&self) -> Result<()> {
        self.options().map(drop)
    }

    fn needs_cluster(&self) -> bool {
        self.cluster_api_kubeconfig.is_none()
    }

    async fn start(&self, startup: &Startup) -> Result<Arc<dyn CloudProvider>> {
        let workload = startup.client.clone();
        let management = match &self.cluster_api_kubeconfig {
            Some(path) => (startup.connect(path).await)
                .context("--cluster-api-kubeconfig gives no management cluster")?,
            None => workload.clone().context("the cluster-api provider needs a cluster")?,
        };
        Ok(Arc::new(ClusterApi::connect(management, workload, self.options()?).await?))
    }

    fn is_outage(&self, error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(ClusterApiError::is_outage)
    }
}
