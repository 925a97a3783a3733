//! The writes that a host needs if it makes and removes machines itself.

use std::sync::Arc;

use cloudprovider::Instance;
use lifecycle_api::{Catalogue, Key, Node, Stage, keys};

use crate::{
    Error, clock,
    rules::launch,
    runtime::{ClaimUpdate, Context},
};

/// Stands in for the launch and termination controllers in a host that makes its machines
/// itself. Each call reads the claim afresh and is safe to repeat, which is what to do if it
/// fails. Like the controllers, it writes only while the operator leads.
#[derive(Clone)]
pub struct ClaimControl(Arc<Context>);

impl ClaimControl {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        Self(context)
    }

    /// Adds the finalizer. Call it before making the machine, so that the claim cannot vanish
    /// and leave the machine behind.
    pub async fn add_finalizer(&self, claim: &Key) -> Result<(), Error> {
        let mut update = ClaimUpdate::new(&self.0, self.0.api.read_claim(claim).await?);
        update.claim.meta.add_finalizer(keys::FINALIZER);
        update.save().await
    }

    /// Records that `instance` is the claim's machine. Registration takes over from there. The
    /// claim's capacity is the instance's `capacity`.
    pub async fn mark_launched(&self, claim: &Key, instance: &Instance) -> Result<(), Error> {
        let mut update = ClaimUpdate::new(&self.0, self.0.api.read_claim(claim).await?);
        if !update.claim.has_reached(Stage::Launched) {
            crate::rules::hooks::require(&mut update.claim, &self.0.hooks);
            launch::record_launch(&mut update.claim, instance, &Catalogue::default(), clock::now());
        }
        if !update.claim.meta.is_deleting() {
            update.claim.meta.add_finalizer(keys::FINALIZER);
        }
        update.save().await
    }

    /// Deletes the claim and its Nodes and takes the finalizer off them, without a drain. Call
    /// it once the machine is gone.
    pub async fn release(&self, claim: &Key) -> Result<(), Error> {
        let Context { api, cluster, .. } = &*self.0;
        let stored = match api.read_claim(claim).await {
            Err(error) if error.code() == Some(404) => return Ok(()),
            read => read?,
        };
        if !stored.meta.is_deleting() {
            api.delete_claim(&stored).await?;
        }
        self.0.refresh_nodes_of(&stored).await?;
        let names: Vec<_> =
            cluster.view().nodes_of(&stored).map(|node| node.meta.name.clone()).collect();
        for name in names {
            let current = || cluster.view().node(&name).cloned();
            if let Some(node) = current().filter(|node| !node.meta.is_deleting()) {
                api.delete_node(&node).await?;
            }
            if let Some(node) = current() {
                let mut released = Node::clone(&node);
                released.meta.remove_finalizer(keys::FINALIZER);
                api.update_node(&node, &released).await?;
            }
        }
        let current =
            cluster.view().claim(claim).filter(|held| held.meta.uid == stored.meta.uid).cloned();
        let mut update = ClaimUpdate::new(&self.0, current.unwrap_or(stored));
        update.claim.meta.remove_finalizer(keys::FINALIZER);
        update.save().await
    }
}
