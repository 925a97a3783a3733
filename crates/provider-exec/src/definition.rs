//! The script as `--provider exec`.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use async_trait::async_trait;
use cloudprovider::{
    CloudProvider,
    definition::{ProviderDef, ProviderFlags, Startup},
};
use lifecycle_api::{class_crd, parse_duration};

use crate::{Exec, ExecNodeClass};

/// The provider that runs a script.
pub static DEF: ProviderDef = ProviderDef::new::<ExecArgs>(
    "exec",
    "Machines made by the script in --exec-command",
    class_crd::<ExecNodeClass>,
);

#[derive(clap::Args)]
struct ExecArgs {
    /// The script that the exec provider runs
    #[arg(long, env, value_name = "PATH")]
    exec_command: Option<PathBuf>,
    /// How long one run of the script may take
    #[arg(long, env, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    exec_timeout: Duration,
}

impl ExecArgs {
    fn command(&self) -> Result<PathBuf> {
        self.exec_command
            .clone()
            .context("the exec provider needs a script; pass --exec-command PATH")
    }
}

#[async_trait]
impl ProviderFlags for ExecArgs {
    fn check(&self) -> Result<()> {
        self.command().map(drop)
    }

    async fn start(&self, startup: &Startup) -> Result<Arc<dyn CloudProvider>> {
        Ok(Arc::new(Exec::connect(self.command()?, self.exec_timeout, &startup.cluster_id).await?))
    }
}
