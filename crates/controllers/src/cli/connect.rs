//! Finds the cluster and makes clients for it.

use std::{num::NonZeroU32, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use governor::{Quota, RateLimiter};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::proxy;
use crate::{
    Error,
    runtime::{OnOutage, within},
};

const FIRST_CONTACT: Duration = Duration::from_secs(10);

/// The flags that say which cluster to use.
#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ConnectionArgs {
    /// The kubeconfig [default: $KUBECONFIG, else ~/.kube/config, else the pod's account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, env, value_name = "NAME")]
    context: Option<String>,
}

impl ConnectionArgs {
    /// A client for the current context of the kubeconfig at `path`.
    pub(super) async fn reach_file(path: PathBuf, on_outage: OnOutage) -> Result<Client> {
        Self { kubeconfig: Some(path), context: None }.reach(on_outage).await
    }

    async fn config(&self) -> Result<Config> {
        let options =
            KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        // A kubeconfig that was named and is wrong must not lead to some other cluster.
        let is_named =
            self.context.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|v| !v.is_empty());
        match &self.kubeconfig {
            Some(path) => {
                let read = async {
                    Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await
                };
                read.await.map_err(|cause| {
                    anyhow!("cannot use the kubeconfig {}: {cause}", path.display())
                })
            }
            None if is_named => Config::from_kubeconfig(&options).await.map_err(|cause| {
                anyhow!("cannot use the kubeconfig: {cause}; check KUBECONFIG and --context")
            }),
            None => Config::infer()
                .await
                .map_err(|cause| anyhow!("found no cluster; pass --kubeconfig ({cause})")),
        }
    }

    /// A client without retries, once the cluster has answered it.
    pub async fn connect(&self) -> Result<Client> {
        self.reach(OnOutage::Fail).await
    }

    pub(super) async fn reach(&self, on_outage: OnOutage) -> Result<Client> {
        // Another crate may have enabled a second provider, and rustls then needs to be told.
        #[allow(deprecated, reason = "ring is the provider that kube is built with")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut config = self.config().await?;
        config.default_retry = false;
        let url = config.cluster_url.clone();
        let (client, route) = match proxy::take(&mut config)? {
            Some(it) => (proxy::client(&config, &it), format!(" through the proxy {}", it.uri())),
            None => (Client::try_from(config), String::new()),
        };
        let client = client.context("cannot make a client from the kubeconfig")?;
        let action = || format!("reach the cluster at {url}{route}");
        let contact = || within(FIRST_CONTACT, action, client.apiserver_version());
        let answer = on_outage.call(contact, Error::is_outage).await;
        match answer {
            Ok(_) => Ok(client),
            Err(error) if error.code().is_some() => Err(error.into()),
            Err(error) => {
                Err(anyhow!("{error}; check that it is up, and --kubeconfig and --context"))
            }
        }
    }
}

/// `client`, held to `per_second` requests with bursts of up to `burst`.
pub(super) fn rate_limited(
    client: Client,
    per_second: NonZeroU32,
    burst: Option<NonZeroU32>,
) -> Client {
    let quota = Quota::per_second(per_second).allow_burst(burst.unwrap_or(per_second));
    let (limiter, namespace) =
        (Arc::new(RateLimiter::direct(quota)), client.default_namespace().to_owned());
    let service = tower::service_fn(move |request| {
        let (client, limiter) = (client.clone(), limiter.clone());
        async move {
            limiter.until_ready().await;
            client.send(request).await
        }
    });
    Client::new(service, namespace)
}
