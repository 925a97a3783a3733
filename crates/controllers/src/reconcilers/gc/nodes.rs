//! Finds the Nodes that a kubelet registered again just before its machine went.

use std::sync::Arc;

use cloudprovider::Instance;
use lifecycle_api::{Key, Node, keys};

use crate::{
    hash::HashSet,
    runtime::{Snapshot, stored_time_left},
};

/// The silent Nodes of Joiner's pools that have no claim, and no instance in the listing.
pub(super) fn left_behind(at: Snapshot<'_>, instances: &[Instance]) -> Vec<Arc<Node>> {
    let listed: HashSet<_> = instances.iter().map(|it| &*it.provider_id).collect();
    let is_old = |since| stored_time_left(since, at.settings.gc_grace, at.now).is_none();
    let is_left = |node: &&Arc<Node>| {
        !node.may_be_ready()
            && !listed.contains(&*node.provider_id)
            && at.view.claims_with_id(&node.provider_id).next().is_none()
            && Key::of_pool(&node.meta.labels).is_some()
            && node.meta.created.is_some_and(is_old)
            && !node.meta.is_deleting()
            // A Node that registration has seen goes with its claim.
            && !node.meta.has_finalizer(keys::FINALIZER)
    };
    at.view.all::<Node>().filter(is_left).cloned().collect()
}

#[cfg(test)]
mod tests {
    use lifecycle_api::Stage;
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn only_a_silent_node_of_a_pool_without_a_claim_or_an_instance_is_left_behind() {
        let silent = || json!({"status": {"conditions": [condition("Ready", "Unknown", 0)]}});
        let pooled = || json!({"metadata": {"labels": {keys::NODE_POOL: "default"}}});
        let left = || new_node("a", with(silent(), pooled()));
        for (objects, listed, expected) in [
            (vec![left()], None, 1),
            (vec![left()], Some(instance("a")), 0),
            (vec![left(), claim_at(Stage::Launched, "a", json!({}))], None, 0),
            (vec![new_node("a", pooled())], None, 0),
            (vec![new_node("a", silent())], None, 0),
            (vec![node("a", silent())], None, 0),
        ] {
            let found =
                Fixture::new(objects.clone()).snapshot(|at| left_behind(at, listed.as_slice()));
            assert_eq!(found.len(), expected, "{objects:?}");
        }
    }
}
