//! What a provider's background work is given on the leader.

use std::sync::Arc;

use async_trait::async_trait;
use lifecycle_api::{Claim, NodeClass};
use lifecycle_core::Labels;

use crate::Error;

/// The leader's view of the cluster, for [`run_on_leader`](crate::CloudProvider::run_on_leader).
///
/// For other requests, such as a write of a class's status, a provider keeps the client that it was
/// started with.
#[async_trait]
pub trait Leader: Send + Sync {
    /// The ID that this cluster's instances carry.
    fn cluster_id(&self) -> &str;

    /// The provider's node classes, also those that are not ready or are being deleted.
    fn classes(&self) -> Vec<Arc<NodeClass>>;

    /// The provider's claims, also those that are being deleted.
    fn claims(&self) -> Vec<Arc<Claim>>;

    /// Waits until a class has changed or a claim has gone since this last returned. Only one task
    /// may wait at a time.
    async fn changed(&self);

    /// Sets annotations of a claim, such as a class's hash in a newer form. It fails if the claim
    /// has changed since it was read.
    async fn annotate(&self, claim: &Arc<Claim>, annotations: &Labels) -> Result<(), Error>;
}
