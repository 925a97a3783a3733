//! Decides which volumes must detach before an instance may go.

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::storage::VolumeClaim;

use super::{availability::Terms, drain};
use crate::hash::HashSet;

/// The volumes attached to `node`, by name, except those of pods that stay on it.
pub(crate) fn blocking(view: &View, node: &str, terms: &Terms, now: Timestamp) -> Vec<String> {
    let staying = view.pods_on(node).filter(|pod| drain::stays(pod, terms, now));
    let in_use: HashSet<&str> = staying
        .flat_map(|pod| {
            pod.volume_claims
                .iter()
                .filter_map(|name| view.get::<VolumeClaim>(&pod.meta.namespace, name))
        })
        .filter_map(|claim| claim.volume_name())
        .collect();
    let volumes = view
        .attachments_on(node)
        .filter_map(|attachment| attachment.volume_name())
        .filter(|name| !in_use.contains(name));
    let mut volumes: Vec<_> = volumes.map(String::from).collect();
    volumes.sort();
    volumes
}
