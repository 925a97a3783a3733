//! An operator that makes its own machines, and embeds Joiner to register and count them.
//!
//! It handles the NodeClaims whose class is of kind `Rack`. Its machines are simulated: launching
//! one creates a Node, as the machine's kubelet would.

mod racks;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use cloudprovider::{HookOutcome, RegistrationHook, async_trait};
use controllers::{Controller, NodeControl, Operator};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, reflector, watcher},
};
use lifecycle_api::{Claim, ClassKind};
use tokio::sync::watch;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt::init();
    #[allow(deprecated, reason = "ring is the provider that kube is built with")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let config = kube::Config::infer().await?;
    // A real operator would set this from its own leader election.
    let (_election, is_leader) = watch::channel(true);
    run(config.try_into()?, is_leader, async { drop(tokio::signal::ctrl_c().await) }).await
}

async fn run(
    client: Client,
    is_leader: watch::Receiver<bool>,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    // One Node watch fills this operator's own store and Joiner's cache.
    let (nodes, writer) = reflector::store();
    let events =
        watcher(Api::<Node>::all(client.clone()), watcher::Config::default()).default_backoff();

    let joiner = Operator::builder(client.clone())
        .controllers([Controller::Registration, Controller::Counter])
        .node_class(ClassKind::new(racks::GROUP, racks::KIND))
        .node_watch(events.reflect(writer).boxed())
        .leadership(is_leader)
        .registration_hook(Arc::new(AssetTag))
        .build()
        .await?;
    let racks = racks::Racks {
        claims: joiner.claim_control(),
        nodes: NodeControl::new(client.clone()).with_cache(nodes),
        client,
    };
    tokio::select! {
        outcome = joiner.run(shutdown) => Ok(outcome?),
        () = racks.run() => Ok(()),
    }
}

/// No Node is registered without its asset tag.
struct AssetTag;

#[async_trait]
impl RegistrationHook for AssetTag {
    fn name(&self) -> &str {
        "asset-tag"
    }

    async fn run(
        &self,
        claim: &mut Claim,
        node: &lifecycle_api::Node,
    ) -> Result<HookOutcome, cloudprovider::Error> {
        claim.meta.annotations.set("example.com/asset-tag", node.meta.name.to_uppercase());
        Ok(HookOutcome::Done)
    }
}
