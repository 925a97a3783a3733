//! Finds the claims that no longer stand for a working node.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use cloudprovider::{Instance, InstanceState};
use cluster_state::{Kind, View};
use jiff::Timestamp;
use lifecycle_api::{Claim, Stage};
use tokio::time::Instant;

use super::in_batches;
use crate::{
    Error,
    runtime::{Cloud, Context, metrics, time_left},
};

fn ours<'a>(context: &'a Context, view: &'a View) -> impl Iterator<Item = &'a Arc<Claim>> {
    view.claims().filter(|claim| !claim.meta.is_deleting() && context.scope.owns_claim(view, claim))
}

/// The claims whose instances the cloud has had time to show.
pub(super) fn long_launched(context: &Context) -> Vec<Arc<Claim>> {
    let (view, now) = (context.cluster.view(), Timestamp::now());
    // Stored times are cut to whole seconds.
    let grace = context.settings.gc_grace.saturating_add(std::time::Duration::from_secs(1));
    let is_old = |since| time_left(since, grace, now).is_none();
    let is_candidate = |claim: &&Arc<Claim>| {
        claim.provider_id().is_some() && claim.reached_at(Stage::Launched).is_some_and(is_old)
    };
    ours(context, &view).filter(is_candidate).cloned().collect()
}

/// Deletes a claim only if three witnesses agree: the listing, a direct get, and its Node.
pub(super) async fn collect_without_instance(
    context: &Context,
    cloud: &Cloud,
    mut claims: Vec<Arc<Claim>>,
    instances: &[Instance],
) -> Result<(), Error> {
    let is_alive = |instance: &Instance| instance.state != InstanceState::Terminating;
    let listed: HashMap<&str, _> =
        instances.iter().filter(|it| is_alive(it)).map(|it| (&*it.provider_id, it)).collect();
    let is_listed = |claim: &Claim| {
        let instance = claim.provider_id().and_then(|id| listed.get(id));
        instance.is_some_and(|instance| cloud.instance_of(claim).matches(instance))
    };
    let is_silent =
        |claim: &Claim| !context.cluster.view().nodes_of(claim).any(|node| node.may_be_ready());
    claims.retain(|claim| !is_listed(claim) && is_silent(claim));

    let confirm = async |claim: Arc<Claim>| {
        let found = cloud.get(&cloud.instance_of(&claim)).await?;
        Ok((!found.as_ref().is_some_and(is_alive)).then_some(claim))
    };
    let mut lost: Vec<_> =
        in_batches(claims.into_iter().map(confirm).collect()).await.into_iter().flatten().collect();
    if !lost.is_empty() {
        context.feeds.refresh(Kind::Node).await?;
        lost.retain(|claim| is_silent(claim));
        collect(context, lost, "its instance is gone").await;
    }
    Ok(())
}

/// Registered claims whose Node was removed behind Joiner's back, by UID, with when that was
/// first seen. A kubelet does not register again unless it restarts, so the instance is useless.
#[derive(Default)]
pub(super) struct MissingNodes(HashMap<String, Instant>);

impl MissingNodes {
    pub(super) async fn pass(&mut self, context: &Context) -> Result<(), Error> {
        let find = || -> Vec<_> {
            let view = context.cluster.view();
            let is_bereft = |claim: &&Arc<Claim>| {
                claim.has_reached(Stage::Registered) && view.nodes_of(claim).next().is_none()
            };
            ours(context, &view).filter(is_bereft).cloned().collect()
        };
        let uids: HashSet<_> = find().iter().map(|claim| claim.meta.uid.clone()).collect();
        self.0.retain(|uid, _| uids.contains(uid));
        for uid in uids {
            self.0.entry(uid).or_insert_with(Instant::now);
        }
        let is_overdue = |since: &Instant| since.elapsed() >= context.settings.gc_grace;
        if self.0.values().any(is_overdue) {
            let mut bereft = find();
            context.feeds.refresh(Kind::Node).await?;
            bereft.retain(|claim| {
                self.0.get(&claim.meta.uid).is_some_and(is_overdue)
                    && context.cluster.view().nodes_of(claim).next().is_none()
            });
            collect(context, bereft, "its Node is gone").await;
        }
        Ok(())
    }
}

async fn collect(context: &Context, claims: Vec<Arc<Claim>>, why: &str) {
    let delete = async |claim: Arc<Claim>| {
        context.api.delete_claim(&claim).await?;
        tracing::info!(
            claim = claim.meta.name,
            provider_id = claim.provider_id(),
            "collected a claim because {why}"
        );
        metrics::claim_removed(&claim, "garbage_collected");
        Ok(())
    };
    in_batches(claims.into_iter().map(delete).collect()).await;
}
