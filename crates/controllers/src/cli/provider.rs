//! The flags that choose and configure a built-in provider.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use clap::{ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use cloudprovider::{
    CloudProvider,
    exec::Exec,
    kwok::{Kwok, KwokError},
};
use futures::FutureExt;
use lifecycle_api::parse_duration;

use super::{
    KwokArgs,
    flag::flag,
    program::{BuiltIn, StartProvider},
};
use crate::{
    Controller,
    runtime::{ControllerDef, OnOutage},
};

/// A built-in provider.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum ProviderName {
    /// Simulated machines
    Kwok,
    /// Machines made by the script in --exec-command
    Exec,
    /// Machines of Cluster API
    #[cfg(feature = "cluster-api")]
    ClusterApi,
}

/// The flags that choose and configure a built-in provider.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Provider")]
pub struct ProviderArgs {
    /// The cloud
    #[arg(long, env)]
    provider: Option<ProviderName>,
    /// The script that the exec provider runs
    #[arg(long, env, value_name = "PATH")]
    exec_command: Option<PathBuf>,
    /// How long one run of the script may take
    #[arg(long, env, value_name = "DURATION", default_value = "2m", value_parser = parse_duration)]
    exec_timeout: Duration,
    #[command(flatten)]
    kwok: KwokArgs,
    #[cfg(feature = "cluster-api")]
    #[command(flatten)]
    cluster_api: super::cluster_api::ClusterApiArgs,
}

impl ProviderArgs {
    /// Whether a provider was chosen.
    pub fn is_set(&self) -> bool {
        self.provider.is_some()
    }

    /// The provider that was chosen, if its flags are complete.
    pub fn name(&self) -> Result<ProviderName> {
        let name = self.provider.with_context(|| {
            let all =
                ProviderName::value_variants().iter().filter_map(ValueEnum::to_possible_value);
            let flags: Vec<_> = all.map(|it| format!("--provider {}", it.get_name())).collect();
            format!("no provider is set; pass {}", flags.join(" or "))
        })?;
        match name {
            ProviderName::Kwok => {}
            ProviderName::Exec => drop(self.command()?),
            #[cfg(feature = "cluster-api")]
            ProviderName::ClusterApi => drop(self.cluster_api.options()?),
        }
        Ok(name)
    }

    /// Whether the provider makes its machines through the cluster that gets the nodes.
    pub fn needs_cluster(&self) -> Result<bool> {
        Ok(match self.name()? {
            ProviderName::Kwok => true,
            ProviderName::Exec => false,
            #[cfg(feature = "cluster-api")]
            ProviderName::ClusterApi => !self.cluster_api.is_separate(),
        })
    }

    fn command(&self) -> Result<PathBuf> {
        self.exec_command
            .clone()
            .context("the exec provider needs a script; pass --exec-command PATH")
    }

    /// Starts the provider. Without a client, kwok can only describe its catalogue.
    pub async fn start(
        &self,
        client: Option<kube::Client>,
        cluster_id: &str,
    ) -> Result<Arc<dyn CloudProvider>> {
        self.start_or(OnOutage::Fail, client, cluster_id).await
    }

    async fn start_or(
        &self,
        #[cfg_attr(not(feature = "cluster-api"), expect(unused_variables))] on_outage: OnOutage,
        client: Option<kube::Client>,
        cluster_id: &str,
    ) -> Result<Arc<dyn CloudProvider>> {
        Ok(match (self.name()?, client) {
            (ProviderName::Kwok, Some(client)) => {
                let kwok = Kwok::connect(client, self.kwok.options()).await?;
                Arc::new(kwok.with_interruptions(self.kwok.kwok_interruptions))
            }
            (ProviderName::Kwok, None) => Arc::new(Kwok::offline(self.kwok.options())?),
            (ProviderName::Exec, _) => {
                Arc::new(Exec::connect(self.command()?, self.exec_timeout, cluster_id).await?)
            }
            #[cfg(feature = "cluster-api")]
            (ProviderName::ClusterApi, client) => {
                Arc::new(self.cluster_api.start(client, on_outage).await?)
            }
        })
    }
}

pub(super) const BUILT_IN: BuiltIn = BuiltIn { add_flags, choose };

fn add_flags(command: Command, controllers: &[&ControllerDef]) -> Command {
    let kubelet = flag("kwok-kubelet")
        .default_value("builtin")
        .value_parser(["builtin", "external"])
        .help_heading("kwok")
        .help("What acts as the kubelet; external leaves it to a real kwok controller");
    let has_kubelet = controllers.iter().any(|def| def.id == Controller::Kwok);
    ProviderArgs::augment_args(command).args(has_kubelet.then_some(kubelet))
}

/// Also removes the kwok kubelet from `controllers`, unless it is needed or was named.
fn choose(
    matches: &ArgMatches,
    controllers: &mut Vec<&ControllerDef>,
    is_chosen: bool,
) -> Result<Option<StartProvider>> {
    let args = ProviderArgs::from_arg_matches(matches)?;
    if args.provider.is_none() && !controllers.iter().any(|def| def.needs_provider()) {
        return Ok(None);
    }
    let kubelet = matches.try_get_one::<String>("kwok-kubelet").ok().flatten();
    let is_external = kubelet.is_some_and(|it| it == "external");
    if (args.name()? != ProviderName::Kwok || is_external) && !is_chosen {
        controllers.retain(|def| def.id != Controller::Kwok);
    }
    Ok(Some(Box::new(|client, id| {
        async move {
            let start = || args.start_or(OnOutage::Retry, Some(client.clone()), &id);
            OnOutage::Retry.call(start, is_outage).await
        }
        .boxed_local()
    })))
}

fn is_outage(error: &anyhow::Error) -> bool {
    #[cfg(feature = "cluster-api")]
    if let Some(error) = error.downcast_ref::<cloudprovider::cluster_api::ClusterApiError>() {
        return error.is_outage();
    }
    error.downcast_ref().is_some_and(KwokError::is_outage)
}
