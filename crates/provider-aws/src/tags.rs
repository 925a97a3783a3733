//! The tags of instances, and those that are added once the Node's name is known.

use std::{collections::HashSet, convert::Infallible, time::Duration};

use cloudprovider::{Error, Leader};
use futures::{StreamExt, stream};
use lifecycle_api::Claim;
use lifecycle_core::Labels;
use serde::de::IgnoredAny;
use serde_json::json;

pub(crate) use crate::class::keys::{CLUSTER_NAME, NODE_CLASS};
use crate::{Aws, client::tag_list, instances::NOT_FOUND};

pub(crate) const CLUSTER_ID: &str = "joiner/cluster-id";
pub(crate) const CLAIM_UID: &str = "joiner/claim-uid";
pub(crate) const POOL: &str = "karpenter.sh/nodepool";
const CLAIM: &str = "karpenter.sh/nodeclaim";
/// Karpenter's annotations of a claim whose instance has all its tags.
const TAGGED: [&str; 2] =
    ["karpenter.k8s.aws/tagged", "compatibility.karpenter.k8s.aws/cluster-name-tagged"];

const INTERVAL: Duration = Duration::from_secs(2);
const WHILE_UNSEEN: Duration = Duration::from_secs(10);
const AFTER_FAILURE: Duration = Duration::from_mins(1);
const AT_ONCE: usize = 50;

/// The key whose value is `owned` on the resources of this cluster.
pub(crate) fn owner(cluster_name: &str) -> String {
    format!("kubernetes.io/cluster/{cluster_name}")
}

fn lacks_tags(claim: &Claim) -> bool {
    !claim.status.node_name.is_empty()
        && !claim.meta.is_deleting()
        && !TAGGED.iter().all(|key| claim.meta.annotations.is_true(key))
}

impl Aws {
    pub(crate) async fn keep_tagging(&self, leader: &dyn Leader) -> Infallible {
        let mut done = Labels::new();
        TAGGED.iter().for_each(|key| done.set(key, "true"));
        // The claims whose annotations are still to be written, by UID.
        let mut tagged = HashSet::<String>::new();
        loop {
            let mut claims = leader.claims();
            claims.retain(|it| lacks_tags(it));
            tagged = claims.iter().filter_map(|it| tagged.take(&it.meta.uid)).collect();
            claims.retain(|it| !tagged.contains(&it.meta.uid));
            let calls: Vec<_> =
                claims.iter().map(|it| async move { (it, self.tag(it).await) }).collect();
            let (mut calls, mut failure) = (stream::iter(calls).buffer_unordered(AT_ONCE), None);
            let mut pause = INTERVAL;
            while let Some((claim, outcome)) = calls.next().await {
                match outcome {
                    Ok(()) => _ = tagged.insert(claim.meta.uid.clone()),
                    // EC2 may not show a new instance yet.
                    Err(Error::NotFound) => pause = pause.max(WHILE_UNSEEN),
                    Err(error) => (pause, failure) = (AFTER_FAILURE, Some(error)),
                }
            }
            for claim in leader.claims().iter().filter(|it| tagged.contains(&it.meta.uid)) {
                if let Err(error) = leader.annotate(claim, &done).await {
                    tracing::debug!(claim = claim.meta.name, "cannot mark it as tagged: {error}");
                }
            }
            if let Some(error) = &failure {
                tracing::warn!("cannot tag an instance with its Node's name: {error}");
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// A tag that the instance has, such as its class's `Name`, is kept.
    async fn tag(&self, claim: &Claim) -> Result<(), Error> {
        let (zone, id) = self.instances.locate(claim.provider_id().unwrap_or_default())?;
        let instance = self.instances.recall(zone, id).await?.ok_or(Error::NotFound)?;
        let mut tags = vec![
            ("Name", &claim.status.node_name),
            (CLAIM, &claim.meta.name),
            (CLUSTER_NAME, &self.cluster_name),
        ];
        tags.retain(|(key, _)| instance.tag_set.get(key).is_none());
        if !tags.is_empty() {
            let input = json!({ "ResourceId": [id], "Tag": tag_list(tags) });
            let reply = self.client.ec2::<IgnoredAny>("CreateTags", &input).await;
            reply.map_err(|it| if it.is(NOT_FOUND) { Error::NotFound } else { it.into() })?;
        }
        Ok(())
    }
}
