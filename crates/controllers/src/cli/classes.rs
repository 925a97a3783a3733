//! Lists a provider's node classes once, for a command that changes nothing.

use std::sync::Arc;

use cluster_state::{Cluster, Kind, Timeouts, Watches};
use lifecycle_api::{ClassKind, NodeClass};

use crate::{Error, runtime::Discovery};

/// The cluster's node classes of this kind. It has none if their CRD is not installed, and none with
/// a warning if the user may not list them.
pub async fn read_classes(
    client: kube::Client,
    kind: &ClassKind,
) -> Result<Vec<Arc<NodeClass>>, Error> {
    let (cluster, timeouts) = (Cluster::new([]), Timeouts::default());
    if let Some(resource) = Discovery::new(&client, timeouts.request).class(kind).await? {
        let watches = Watches::new(client, cluster.clone(), timeouts, Some(resource));
        match watches.refresh(Kind::NodeClass).await {
            Err(error) if error.code() == Some(403) => tracing::warn!("{error}"),
            outcome => outcome?,
        }
    }
    Ok(cluster.view().all::<NodeClass>().cloned().collect())
}
