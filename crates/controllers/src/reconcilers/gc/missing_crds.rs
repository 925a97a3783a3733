//! Decides which instances may belong to a claim whose CRD is missing. Such a claim cannot be
//! listed, which is no evidence that it was deleted.

use cloudprovider::Instance;
use cluster_state::{Change, Kind, Object, View};
use lifecycle_api::{ApiVersion, Key, Node};

use crate::hash::{HashMap, HashSet};

/// The API version of each claim that has left the cache, by the claim UID that its instance carries.
#[derive(Default)]
pub(super) struct FormerClaims(HashMap<String, ApiVersion>);

impl FormerClaims {
    pub(super) fn observe(&mut self, change: &Change) {
        if let (Some(Object::Claim(claim)), None) = (&change.before, &change.after) {
            self.0.insert(claim.instance_uid().to_owned(), claim.version);
        }
    }

    /// Forgets the claims that have left no instance behind, unless their CRD is missing.
    pub(super) fn prune(&mut self, view: &View, instances: &[Instance]) {
        let uids: HashSet<_> = instances.iter().filter_map(|it| it.claim_uid.as_ref()).collect();
        self.0.retain(|uid, version| uids.contains(uid) || !view.is_served(Kind::Claim(*version)));
    }

    /// Which of the `missing` API versions the claim of `orphan` may have had.
    pub(super) fn possible_version(
        &self,
        view: &View,
        orphan: &Instance,
        missing: &[ApiVersion],
    ) -> Option<ApiVersion> {
        let remembered = orphan.claim_uid.as_ref().and_then(|uid| self.0.get(uid)).copied();
        let by_node =
            || view.nodes_with_id(&orphan.provider_id).find_map(|node| node.claim_version());
        let by_label = || Key::of_pool(&orphan.labels).map(|pool| pool.version);
        if let Some(version) = remembered.or_else(by_node).or_else(by_label) {
            return missing.contains(&version).then_some(version);
        }
        // Most clusters never had one of the versions. A Node shows that this cluster has used it.
        let is_in_use = |version: &ApiVersion| {
            view.all::<Node>().any(|node| node.claim_version() == Some(*version))
        };
        let are_all_missing = missing.len() == ApiVersion::ALL.len();
        missing.iter().copied().find(|version| are_all_missing || is_in_use(version))
    }
}

#[cfg(test)]
mod tests {
    use cluster_state::Cluster;
    use lifecycle_api::ApiVersion::{V1, V1Alpha5};
    use serde_json::json;

    use super::*;

    #[test]
    fn an_instance_is_kept_unless_it_cannot_be_of_a_missing_version() {
        let label = |version: ApiVersion| json!({"labels": {version.pool_label(): "pool"}});
        let owner =
            json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "name": "a", "uid": "a"});
        let adopted = json!({"ownerReferences": [owner], "labels": label(V1Alpha5)["labels"]});
        // The one Node's provider ID and metadata, the remembered version, and whether it is kept.
        for (id, mut metadata, remembered, is_kept) in [
            ("orphan", label(V1Alpha5), None, true),
            ("orphan", label(V1), None, false),
            ("orphan", adopted, None, false),
            ("orphan", json!({}), Some(V1Alpha5), true),
            ("other", label(V1), Some(V1Alpha5), true),
            ("other", label(V1), None, false),
            ("other", label(V1Alpha5), None, true),
            ("other", label(V1Alpha5), Some(V1), false),
        ] {
            metadata["name"] = "node".into();
            let node = json!({"metadata": metadata, "spec": {"providerID": id}});
            let cluster = Cluster::new([]);
            cluster.observe(Kind::Node.decode(&node.to_string()).unwrap());
            let mut orphan = Instance::default();
            (orphan.provider_id, orphan.claim_uid) = ("orphan".into(), Some("uid".into()));
            let former =
                FormerClaims(remembered.map(|it| ("uid".into(), it)).into_iter().collect());
            let version = |missing| former.possible_version(&cluster.view(), &orphan, missing);
            assert_eq!(version(&[V1Alpha5]).is_some(), is_kept, "{node} {remembered:?}");
            assert_eq!((version(&[]), version(ApiVersion::ALL).is_some()), (None, true));
        }
    }
}
