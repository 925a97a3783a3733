//! Removes instances that Joiner made for this cluster and that no claim wants.

use std::collections::HashSet;

use cloudprovider::{Instance, InstanceRef, InstanceState};
use cluster_state::{Kind, View};
use lifecycle_api::ApiVersion;

use super::in_batches;
use crate::{
    Error,
    runtime::{Cloud, Context, Deletion, Event, metrics},
};

/// The instances that had no claim on the last pass, by provider ID and claim UID.
#[derive(Default)]
pub(super) struct Sweep(HashSet<(String, Option<String>)>);

impl Sweep {
    pub(super) async fn pass(
        &mut self,
        context: &Context,
        cloud: &Cloud,
        instances: &[Instance],
    ) -> Result<(), Error> {
        let earlier = std::mem::take(&mut self.0);
        let is_ours = |instance: &&Instance| {
            instance.cluster_id.as_ref() == Some(&cloud.cluster_id)
                && instance.claim_uid.as_ref().is_some_and(|uid| !uid.is_empty())
                && instance.state != InstanceState::Terminating
        };
        let mut orphans: Vec<_> = instances.iter().filter(is_ours).collect();
        keep_unclaimed(&mut orphans, &context.cluster.view());
        if orphans.is_empty() {
            return Ok(());
        }

        // A version that this process does not serve may still have claims.
        let (fresh, feeds) = context.api.scratch_cache();
        for version in ApiVersion::ALL {
            match feeds.refresh(Kind::Claim(*version)).await {
                Err(error) if error.code() == Some(404) && !context.versions.contains(version) => {}
                outcome => outcome?,
            }
        }
        keep_unclaimed(&mut orphans, &fresh.view());
        let identity =
            |instance: &Instance| (instance.provider_id.clone(), instance.claim_uid.clone());
        self.0 = orphans.iter().map(|instance| identity(instance)).collect();
        orphans.retain(|instance| earlier.contains(&identity(instance)));
        if !orphans.is_empty() {
            context.feeds.refresh(Kind::Node).await?;
            in_batches(orphans.into_iter().map(|orphan| remove(context, cloud, orphan)).collect())
                .await;
        }
        Ok(())
    }
}

fn keep_unclaimed(instances: &mut Vec<&Instance>, view: &View) {
    let launching = view.claims().filter(|claim| claim.provider_id().is_none());
    let launching: HashSet<&str> = launching.map(|claim| claim.meta.uid.as_str()).collect();
    instances.retain(|instance| {
        view.claims_with_id(&instance.provider_id).next().is_none()
            && !instance.claim_uid.as_deref().is_some_and(|uid| launching.contains(uid))
    });
}

async fn remove(context: &Context, cloud: &Cloud, orphan: &Instance) -> Result<(), Error> {
    let nodes: Vec<_> =
        context.cluster.view().nodes_with_id(&orphan.provider_id).cloned().collect();
    for node in &nodes {
        // Termination is draining it, and deletes the instance afterwards.
        if node.meta.is_deleting() && node.meta.has_finalizer(lifecycle_api::keys::FINALIZER) {
            return Ok(());
        }
        if let Some(pod) =
            context.feeds.read_pods_on(&node.meta.name).await?.iter().find(|pod| pod.is_workload())
        {
            let message = format!(
                "the instance {} has no claim, but is kept because it runs {}; drain the Node to have it removed",
                orphan.provider_id,
                pod.path()
            );
            context.events.publish(Event::warning(node, "InstanceWithoutClaim", &message));
            return Ok(());
        }
    }
    let wanted =
        InstanceRef::new(&cloud.cluster_id, Some(&orphan.provider_id), orphan.claim_uid.as_deref());
    // The ID may have passed to another machine since the listing, and the Nodes be that one's.
    if !nodes.is_empty() && cloud.get(&wanted).await?.is_none() {
        return Ok(());
    }
    // Nodes go first: only the instance would lead a later pass back to them.
    for node in &nodes {
        context.api.delete_node(node).await?;
    }
    // Where the Node is the instance, that has removed it already.
    if cloud.delete(&wanted).await? == Deletion::UnderWay || !nodes.is_empty() {
        tracing::info!(provider_id = orphan.provider_id, "deleted an instance without a claim");
        metrics::instance_swept();
    }
    Ok(())
}
