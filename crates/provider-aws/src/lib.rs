//! Launches EC2 instances from Karpenter's EC2NodeClasses.
//!
//! [`DEF`] is the provider as `--provider aws`. An operator that has no such flag makes it itself:
//!
//! ```no_run
//! use provider_aws::{Aws, Settings};
//!
//! # async fn example(client: kube::Client) -> anyhow::Result<()> {
//! let settings = Settings::parse(&["--cluster-name=prod"])?;
//! let provider = Aws::new(provider_aws::load_config().await, Some(client), &settings)?;
//! # Ok(()) }
//! ```

mod catalogue;
mod class;
mod client;
mod definition;
mod fleet;
mod instances;
mod interruptions;
mod launch_template;
mod provider;
mod settings;
mod tags;
#[cfg(test)]
mod tests;
mod user_data;

use std::sync::Arc;

pub use aws_config::SdkConfig;

use self::{
    class::Classes,
    client::Client,
    fleet::Rounds,
    instances::Instances,
    interruptions::{Queue, Statuses},
};
pub use self::{
    class::{EC2NodeClass, class_crd},
    client::load_config,
    definition::DEF,
    settings::Settings,
    user_data::node_config,
};

/// The provider of EC2 instances.
pub struct Aws {
    client: Arc<Client>,
    cluster_name: String,
    classes: Classes,
    instances: Instances,
    rounds: Rounds,
    queue: Option<Queue>,
    statuses: Statuses,
}

impl Aws {
    /// The provider for the account and the region in `config`. It makes no call yet.
    ///
    /// With `cluster`, a client of the cluster that gets the nodes, it keeps the classes' status.
    pub fn new(
        config: SdkConfig,
        cluster: Option<kube::Client>,
        settings: &Settings,
    ) -> anyhow::Result<Self> {
        let client = Arc::new(Client::new(config)?);
        Ok(Self {
            cluster_name: settings.cluster_name().into(),
            classes: Classes::new(client.clone(), cluster, settings.for_classes()),
            instances: Instances::new(client.clone(), settings.cluster_name()),
            rounds: Rounds::default(),
            queue: settings.queue().map(Queue::new),
            statuses: Statuses::default(),
            client,
        })
    }
}
