//! A fresh control plane, with an account of its own for the subject.

use std::{fs, ops::Range, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use joiner_checker::{Kind, Object};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use lifecycle_api::ApiVersion;
use serde_json::{Value, json};
use testbed::{Builder, Component, ControlPlane, eventually};

use super::{audit::LogPosition, manifests};
use crate::api::Api;

/// How many requests the benchmark's own clients have under way.
pub(super) const IN_FLIGHT: usize = 32;
const AUDIT_LOG: &str = "audit.log";
/// The audit policy names this account.
const ACCOUNT: &str = "
{apiVersion: v1, kind: ServiceAccount, metadata: {name: contender}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: contender}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: contender, namespace: default}]
";

pub(super) struct TestCluster {
    pub(super) plane: ControlPlane,
    /// The client that acts as the user. Its requests are not counted.
    pub(super) api: Api,
    /// The subject's kubeconfig. Its requests are counted.
    pub(super) kubeconfig: PathBuf,
    /// The file of instance types that the subjects get in place of kwok's own.
    pub(super) instance_types: Option<PathBuf>,
}

impl TestCluster {
    /// Also makes the node class and the pool.
    pub(super) async fn start(plane: Builder) -> Result<Self> {
        Self::start_with(plane, manifests::CLASS_AND_POOL).await
    }

    pub(super) async fn start_with(plane: Builder, class_and_pool: &str) -> Result<Self> {
        let policy = crate::workspace().join("xtask/testdata/audit-policy.yaml");
        let plane = plane
            .crds(
                lifecycle_api::crds(ApiVersion::V1)
                    .into_iter()
                    .chain(controllers::cli::class_crds(controllers::cli::BUILT_IN)),
            )
            .flag(Component::ApiServer, format!("--audit-policy-file={}", policy.display()))
            .flag(Component::ApiServer, format!("--audit-log-path={AUDIT_LOG}"))
            // Rotating the audit log would invalidate the saved offsets.
            .flag(Component::ApiServer, "--audit-log-maxsize=100000")
            .start()
            .await?;
        plane.apply(ACCOUNT).await?;
        plane.apply(class_and_pool).await?;

        let api = Api(plane.client());
        let url = "/api/v1/namespaces/default/serviceaccounts/contender/token";
        let grant = api.create(url, &json!({"spec": {"expirationSeconds": 86_400}})).await?;
        let mut config: Value = serde_json::from_slice(&fs::read(plane.kubeconfig())?)?;
        config["users"][0]["user"]["token"] = grant["status"]["token"].clone();
        let kubeconfig = plane.dir().join("contender.kubeconfig");
        fs::write(&kubeconfig, config.to_string())?;
        Ok(Self { plane, api, kubeconfig, instance_types: None })
    }

    /// A client for the floor, with the same account as the other subjects.
    pub(super) async fn subject_api(&self) -> Result<Api> {
        let file = Kubeconfig::read_from(&self.kubeconfig)?;
        let mut config =
            Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        (config.proxy_url, config.default_retry) = (None, false);
        Ok(Api(Client::try_from(config)?))
    }

    pub(super) fn log_position(&self) -> LogPosition {
        LogPosition::new(self.plane.dir().join(AUDIT_LOG))
    }

    pub(super) async fn pool(&self) -> Result<Value> {
        self.api.get(&Kind::NodePool.url_of(manifests::POOL)).await?.context("the pool is gone")
    }

    /// Waits until a controller has hashed the pool and found it ready.
    pub(super) async fn adopted_pool(&self) -> Result<Value> {
        let is_adopted =
            |pool: &Value| pool.is("Ready") && pool.annotation(manifests::HASH).is_some();
        let check = async || self.pool().await.ok().filter(is_adopted);
        Ok(eventually("the pool to be ready", Duration::from_mins(1), check).await?)
    }
}

/// Runs `work` for each index, [`IN_FLIGHT`] at a time.
pub(super) async fn for_each(
    indexes: Range<usize>,
    work: impl AsyncFn(usize) -> Result<()>,
) -> Result<()> {
    let work = &work;
    let one = |index| async move { work(index).await };
    stream::iter(indexes).map(Ok).try_for_each_concurrent(IN_FLIGHT, one).await
}
