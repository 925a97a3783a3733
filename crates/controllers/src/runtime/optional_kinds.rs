//! Watches the kinds that Joiner can do without: their CRDs or the right to read them may be missing.

use std::{convert::Infallible, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use cluster_state::{Cluster, Kind, Watches};
use tokio::time::sleep;

use super::Discovery;
use crate::Settings;

/// PoolStates are optional only in a process that writes none.
pub(crate) const KINDS: [Kind; 3] = [Kind::NodeOverlay, Kind::CapacityBuffer, Kind::PoolState];

pub(crate) fn is_switched_off(kind: Kind, settings: &Settings) -> bool {
    match kind {
        Kind::NodeOverlay => !settings.node_overlay,
        Kind::CapacityBuffer => !settings.capacity_buffer,
        _ => false,
    }
}

/// Keeps `kind` in the cache whenever it can be read. It counts as empty only while its CRD is
/// missing, or until the right to read it is first granted. Any other error makes it stale.
pub(crate) async fn follow(
    kind: Kind,
    cluster: &Cluster,
    watches: &Watches,
    discovery: &Discovery,
) -> Infallible {
    let pauses = ExponentialBuilder::new().with_max_delay(Duration::from_secs(30));
    let (mut pauses, mut was_refused) = (pauses.without_max_times().build(), false);
    loop {
        let is_served = discovery.serves(&kind.resource_type()).await;
        if let Ok(true) = is_served {
            if !was_refused && !cluster.view().is_served(kind) {
                tracing::info!("found {}", kind.resource_type());
            }
            cluster.set_served(kind, true);
            let error = watches.follow_optional(kind).await;
            let is_refused = error.code() == Some(403);
            if !(is_refused && was_refused) {
                tracing::warn!("going on without {}: {error}", kind.resource_type());
            }
            was_refused = is_refused;
        }
        match is_served {
            Ok(_) => {
                cluster.set_served(kind, false);
                cluster.set_synced(kind, true);
            }
            Err(error) => tracing::warn!("{error}"),
        }
        sleep(pauses.next().unwrap_or_default()).await;
    }
}
