//! The flags that choose and configure a provider.

use std::sync::Arc;

use anyhow::{Context, Result};
use clap::{Arg, ArgMatches, builder::PossibleValue};
use cloudprovider::{
    CloudProvider,
    definition::{Connect, ProviderDef, Startup},
};
use futures::FutureExt;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;

use super::{ConnectionArgs, flag::flag};
use crate::runtime::OnOutage;

/// The providers that `--provider` can name.
pub type Providers = &'static [&'static ProviderDef];

/// The providers whose features are on.
pub static BUILT_IN: Providers = &[
    #[cfg(feature = "kwok")]
    &cloudprovider::kwok::DEF,
    #[cfg(feature = "exec")]
    &provider_exec::DEF,
    #[cfg(feature = "cluster-api")]
    &provider_cluster_api::DEF,
    #[cfg(feature = "aws")]
    &provider_aws::DEF,
];

/// The CRDs of these providers' node classes.
pub fn class_crds(providers: Providers) -> impl Iterator<Item = CustomResourceDefinition> {
    providers.iter().map(|it| (it.class_crd)())
}

const CONNECT_ONCE: Connect = |path| ConnectionArgs::reach_file(path, OnOutage::Fail).boxed();

/// The provider that a command line chose, if any, with its flags.
pub struct ProviderArgs {
    providers: Providers,
    matches: ArgMatches,
}

impl ProviderArgs {
    /// `--provider` alone.
    pub fn choice(providers: Providers) -> Arg {
        let values = providers.iter().map(|it| PossibleValue::new(it.name).help(it.about));
        let arg =
            flag("provider").value_name("PROVIDER").help("The cloud").help_heading("Provider");
        arg.value_parser(clap::builder::PossibleValuesParser::new(values))
    }

    /// `--provider`, and every provider's flags.
    pub fn flags(providers: Providers) -> impl Iterator<Item = Arg> {
        [Self::choice(providers)].into_iter().chain(providers.iter().flat_map(|it| it.flags()))
    }

    /// Takes the `matches` of a command that has those flags.
    pub fn new(providers: Providers, matches: &ArgMatches) -> Self {
        Self { providers, matches: matches.clone() }
    }

    /// Whether a provider was chosen.
    pub fn is_set(&self) -> bool {
        self.definition().is_ok()
    }

    /// The provider that was chosen.
    pub fn definition(&self) -> Result<&'static ProviderDef> {
        let name = self.matches.try_get_one::<String>("provider").ok().flatten();
        let mut all = self.providers.iter().copied();
        all.find(|it| name.is_some_and(|name| name == it.name)).with_context(|| {
            let flags = self.providers.iter().map(|it| format!("--provider {}", it.name));
            format!("no provider is set; pass {}", flags.collect::<Vec<_>>().join(" or "))
        })
    }

    /// Whether it makes its machines through the cluster that gets the nodes.
    pub fn needs_cluster(&self) -> Result<bool> {
        Ok(self.definition()?.read(&self.matches)?.needs_cluster())
    }

    /// Starts it, or fails at once. Without a client, a provider may only describe its catalogue.
    pub async fn start(
        &self,
        client: Option<kube::Client>,
        cluster_id: &str,
    ) -> Result<Arc<dyn CloudProvider>> {
        let flags = self.definition()?.read(&self.matches)?;
        flags.start(&Startup::new(client, cluster_id, CONNECT_ONCE)).await
    }

    /// Starts it only to ask for its instance types, which needs no cluster.
    pub async fn start_for_catalogue(&self, cluster_id: &str) -> Result<Arc<dyn CloudProvider>> {
        let mut startup = Startup::new(None, cluster_id, CONNECT_ONCE);
        startup.is_for_catalogue = true;
        self.definition()?.read_for_catalogue(&self.matches)?.start(&startup).await
    }

    /// Checks its flags now, and returns a start that outlasts an outage.
    pub(super) fn patient_start(
        &self,
        uses_reservations: bool,
    ) -> Result<impl AsyncFnOnce(kube::Client, String) -> Result<Arc<dyn CloudProvider>> + use<>>
    {
        let connect: Connect = |path| ConnectionArgs::reach_file(path, OnOutage::Retry).boxed();
        let flags = self.definition()?.read(&self.matches)?;
        Ok(async move |client, cluster_id: String| {
            let mut startup = Startup::new(Some(client), &cluster_id, connect);
            startup.uses_reservations = uses_reservations;
            OnOutage::Retry.call(|| flags.start(&startup), |error| flags.is_outage(error)).await
        })
    }
}
