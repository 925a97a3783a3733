//! Runs the provider's own work, such as a reconciler of its node classes, while launch leads.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use cloudprovider::{Error as CloudError, Leader};
use cluster_state::Object;
use lifecycle_api::{Claim, NodeClass};
use lifecycle_core::{Labels, Patch};
use tokio::sync::Notify;

use crate::runtime::{Backoff, Cloud, Context, report};

struct Leading<'a> {
    context: &'a Context,
    cluster_id: &'a str,
    changed: Arc<Notify>,
}

/// Returns once the provider has nothing more to do.
pub(super) async fn run(context: &Context, cloud: &Cloud) {
    if context.settings.dry_run {
        return;
    }
    let changed = Arc::<Notify>::default();
    let leader = Leading { context, cluster_id: &cloud.info.cluster_id, changed: changed.clone() };
    let _subscription = context.cluster.subscribe(move |_, change| {
        if let (Some(Object::NodeClass(_)), _) | (Some(Object::Claim(_)), None) =
            (change.objects().last(), &change.after)
        {
            changed.notify_one();
        }
    });
    let backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));
    while let Err(error) = cloud.run_on_leader(&leader).await {
        report("launch", &"the provider's background work", &error);
        tokio::time::sleep(backoff.back_off(&())).await;
    }
}

#[async_trait]
impl Leader for Leading<'_> {
    fn cluster_id(&self) -> &str {
        self.cluster_id
    }

    fn classes(&self) -> Vec<Arc<NodeClass>> {
        self.context.cluster.view().all::<NodeClass>().cloned().collect()
    }

    fn claims(&self) -> Vec<Arc<Claim>> {
        self.context.snapshot(|at| {
            at.view.claims().filter(|it| at.scope.owns_claim(at.view, it)).cloned().collect()
        })
    }

    async fn changed(&self) {
        self.changed.notified().await;
    }

    async fn annotate(&self, claim: &Arc<Claim>, annotations: &Labels) -> Result<(), CloudError> {
        let mut meta = claim.meta.clone();
        meta.annotations.overlay(annotations);
        if meta != claim.meta {
            let write = self.context.api.update_claim_metadata(claim, &meta, Patch::new().locked());
            write.await.map_err(CloudError::other)?;
        }
        Ok(())
    }
}
