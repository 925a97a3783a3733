//! kwok as `--provider kwok`.

use std::{path::PathBuf, sync::Arc};

use async_trait::async_trait;
use lifecycle_api::{KWOKNodeClass, class_crd};

use super::{Kwok, KwokError, KwokOptions};
use crate::{
    Call, CloudProvider, Grant, Reach,
    definition::{ProviderDef, ProviderFlags, Startup, switch},
};

/// The provider of simulated machines. Each instance is a Node.
pub static DEF: ProviderDef =
    ProviderDef::new::<KwokArgs>("kwok", "Simulated machines", class_crd::<KWOKNodeClass>)
        .with_grants(&[
            Grant::new(Call::Any, Reach::Home, "configmaps", &["get", "list", "watch"]),
            Grant::new(
                Call::Create,
                Reach::Cluster,
                "nodes",
                &["get", "create", "patch", "delete"],
            ),
            Grant::new(Call::Delete, Reach::Cluster, "nodes", &["get", "patch", "delete"]),
        ]);

/// The flags that say where kwok's catalogue comes from.
#[derive(Debug, Clone, clap::Args)]
#[allow(clippy::duplicated_attributes, reason = "each mut_arg is about another flag")]
#[command(
    next_help_heading = "kwok",
    mut_arg("kwok_skip_taint", switch),
    mut_arg("kwok_interruptions", switch)
)]
pub struct KwokArgs {
    /// cluster-autoscaler's kwok configuration, which says how templates form groups
    #[arg(long, env, value_name = "FILE")]
    kwok_config: Option<PathBuf>,
    /// Nodes to use as templates, in YAML or JSON
    #[arg(long, env, value_name = "FILE")]
    kwok_templates: Option<PathBuf>,
    /// Karpenter's kwok instance types; INSTANCE_TYPES_FILE_PATH works too
    #[arg(long, env, value_name = "FILE")]
    kwok_instance_types: Option<PathBuf>,
    /// Leave the taint kwok-provider=true:NoSchedule off nodes made from templates
    #[arg(long, env)]
    kwok_skip_taint: bool,
    /// Simulate an interruption of each Node that has the label joiner/interrupt-at
    #[arg(long, env)]
    kwok_interruptions: bool,
}

impl KwokArgs {
    /// The provider's options.
    pub fn options(&self) -> KwokOptions {
        let upstream =
            || std::env::var_os("INSTANCE_TYPES_FILE_PATH").filter(|path| !path.is_empty());
        KwokOptions {
            config: self.kwok_config.clone(),
            templates: self.kwok_templates.clone(),
            instance_types: self.kwok_instance_types.clone().or_else(|| upstream().map(Into::into)),
            skip_taint: self.kwok_skip_taint,
        }
    }
}

#[async_trait]
impl ProviderFlags for KwokArgs {
    fn needs_cluster(&self) -> bool {
        true
    }

    async fn start(&self, startup: &Startup) -> anyhow::Result<Arc<dyn CloudProvider>> {
        let Some(client) = startup.client.clone() else {
            return Ok(Arc::new(Kwok::offline(self.options())?));
        };
        let kwok = Kwok::connect(client, self.options()).await?;
        Ok(Arc::new(kwok.with_interruptions(self.kwok_interruptions)))
    }

    fn is_outage(&self, error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(KwokError::is_outage)
    }
}
