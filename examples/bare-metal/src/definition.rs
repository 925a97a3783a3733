//! The inventory as `--provider bare-metal`.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use cloudprovider::{
    Call, CloudProvider, Grant, Reach, async_trait,
    definition::{ProviderDef, ProviderFlags, Startup, Timeout},
};
use k8s_openapi::api::core::v1::ConfigMap;
use lifecycle_api::class_crd;

use crate::{BareMetal, Metal};

/// Kubernetes keeps the cluster's certificate authority in this ConfigMap of every namespace.
const ROOT_CA: &str = "kube-root-ca.crt";

/// All that Joiner's command line needs to know about this provider.
pub static DEF: ProviderDef =
    ProviderDef::new::<Flags>("bare-metal", "Hosts of the inventory", class_crd::<Metal>)
        .with_grants(&[Grant::new(Call::Any, Reach::Home, "configmaps", &["get"]).named(ROOT_CA)])
        // A host installs itself before it joins.
        .with_timeouts(&[
            (Timeout::Registration, Duration::from_mins(40)),
            (Timeout::Replacement, Duration::from_mins(50)),
        ]);

#[derive(clap::Args)]
struct Flags {
    /// The folder that the boot server reads
    #[arg(long, env, value_name = "FOLDER", default_value = "/var/lib/bare-metal")]
    loans_dir: PathBuf,
}

#[async_trait]
impl ProviderFlags for Flags {
    async fn start(&self, startup: &Startup) -> Result<Arc<dyn CloudProvider>> {
        // A host needs the certificate to trust the cluster. `plan` and `provider check` have none.
        if let Some(client) = startup.client.clone() {
            let found = kube::Api::<ConfigMap>::default_namespaced(client).get(ROOT_CA).await?;
            let certificate = found.data.unwrap_or_default().remove("ca.crt");
            let path = self.loans_dir.join("ca.crt");
            fs::write(&path, certificate.context("the cluster publishes no certificate")?)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(Arc::new(BareMetal::new(&self.loans_dir)))
    }
}
