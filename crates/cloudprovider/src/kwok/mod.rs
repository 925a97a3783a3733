//! Simulated machines: the Node object is the instance.
//!
//! The catalogue comes from the files named in [`KwokOptions`], else from cluster-autoscaler's
//! ConfigMaps, else it is the 144 types of Karpenter's kwok provider. Nodes are created without
//! conditions; a simulated kubelet or a kwok controller makes them Ready.
//!
//! ```
//! use cloudprovider::{CloudProvider, LaunchContext, kwok::{Kwok, KwokOptions}};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let kwok = Kwok::offline(KwokOptions::default())?;
//! assert_eq!(kwok.instance_types(&LaunchContext::default()).await?.types().len(), 144);
//! # Ok(()) }
//! ```

mod api;
mod config;
#[cfg(feature = "cli")]
mod definition;
mod error;
mod group_sizes;
mod groups;
mod inventory;
mod lowered;
mod node;
mod node_keys;
mod options;
mod pools;
mod provider;
mod sanitize;
mod source;
mod templates;
#[cfg(test)]
mod tests;
mod types;

use std::{collections::HashMap, sync::Arc};

use lifecycle_api::ApiVersion;
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet};

#[cfg(feature = "cli")]
pub use self::definition::{DEF, KwokArgs};
use self::{api::Nodes, group_sizes::GroupSizes, inventory::Inventory, source::Source};
pub use self::{
    error::KwokError,
    node_keys::{is_silent, is_simulated},
    options::KwokOptions,
};
use crate::Error;

/// The provider of simulated machines. It also implements [`NodeGroups`](crate::NodeGroups).
pub struct Kwok {
    nodes: Option<Nodes>,
    inventory: watch::Receiver<Arc<Inventory>>,
    group_sizes: GroupSizes,
    /// Targets lowered by this process, for groups that have no Node to carry them.
    lowered: Mutex<HashMap<String, lowered::Lowered>>,
    /// Each group's target when its Nodes were last listed.
    listed_targets: Mutex<HashMap<String, usize>>,
    has_interruptions: bool,
    /// Dropping it stops the watch of the ConfigMaps.
    _reload: JoinSet<()>,
}

impl Kwok {
    /// Loads the catalogue. What comes from ConfigMaps is watched for as long as the provider
    /// lives; an edit that is not valid is logged, and the last good catalogue stays.
    pub async fn connect(client: kube::Client, options: KwokOptions) -> Result<Self, KwokError> {
        let mut source = Source::new(client.clone(), options)?;
        let (sender, inventory) = watch::channel(source.load().await?.build());
        let mut reload = JoinSet::new();
        reload.spawn(source.follow(sender));
        Ok(Self::new(Some(Nodes::new(client)), inventory, reload))
    }

    /// Loads the catalogue from files, or takes the built-in one. Without a cluster it can give
    /// instance types, groups, templates and manifests; all else is an error.
    pub fn offline(options: KwokOptions) -> Result<Self, KwokError> {
        let (_, inventory) = watch::channel(source::offline(options)?.build());
        Ok(Self::new(None, inventory, JoinSet::new()))
    }

    /// Sets whether it reports an interruption of each Node that has the label `joiner/interrupt-at`.
    pub fn with_interruptions(self, has_interruptions: bool) -> Self {
        Self { has_interruptions, ..self }
    }

    /// A node class and a pool for each group, ready to apply.
    pub fn pool_manifests(&self, version: ApiVersion) -> Vec<serde_json::Value> {
        self.inventory()
            .groups
            .values()
            .flat_map(|group| pools::manifests(group, version))
            .collect()
    }

    fn new(
        nodes: Option<Nodes>,
        inventory: watch::Receiver<Arc<Inventory>>,
        reload: JoinSet<()>,
    ) -> Self {
        Self {
            nodes,
            inventory,
            group_sizes: GroupSizes::default(),
            lowered: Mutex::default(),
            listed_targets: Mutex::default(),
            has_interruptions: false,
            _reload: reload,
        }
    }

    fn inventory(&self) -> Arc<Inventory> {
        self.inventory.borrow().clone()
    }

    fn api(&self) -> Result<&Nodes, Error> {
        self.nodes.as_ref().ok_or_else(|| Error::other("kwok needs a cluster for this"))
    }
}
