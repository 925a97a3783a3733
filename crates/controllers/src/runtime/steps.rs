//! Runs the controllers that bring a claim up as steps of one reconcile, so that a process with
//! several of them writes the claim once for all.

use std::convert::Infallible;

use async_trait::async_trait;
use cluster_state::{Change, Object, View};
use futures::future::{join, join_all};
use lifecycle_api::{Key, Stage};

use super::{ClaimUpdate, Context, Queue, Requeue};
use crate::Error;

/// A launch may wait minutes for its cloud, and must not hold up other claims meanwhile.
const WORKERS: usize = 1000;

#[async_trait]
pub(crate) trait ClaimStep: Send + Sync {
    /// Changes `update`, which is saved after the last step.
    async fn run(&self, update: &mut ClaimUpdate<'_>) -> Result<(), Error>;

    /// Acts on the claim as it is stored, even after the `failure` of a step or of the save.
    async fn after_save(
        &self,
        _update: &mut ClaimUpdate<'_>,
        _failure: Option<&Error>,
    ) -> Result<(), Error> {
        Ok(())
    }

    /// Work of its own, which runs beside the reconciles.
    async fn run_beside(&self, _context: &Context) {}

    /// Drops what the step remembers about a claim that is deleted or out of scope.
    fn forget(&self, key: &Key);
}

pub(crate) async fn run(context: &Context, steps: Vec<Box<dyn ClaimStep>>) -> Infallible {
    let queue = Queue::new("lifecycle", WORKERS);
    let trigger = queue.trigger();
    let _subscription =
        context.cluster.subscribe(move |view, change| trigger.all(affected(view, change)));
    queue.trigger().all(context.cluster.view().claims().map(|claim| claim.key()));
    let beside = join_all(steps.iter().map(|step| step.run_beside(context)));
    join(queue.run(context, |key| reconcile(context, &steps, key)), beside).await.0
}

fn affected(view: &View, change: &Change) -> Vec<Key> {
    let mut keys = Vec::new();
    for object in change.objects() {
        match object {
            Object::Claim(claim) => keys.push(claim.key()),
            Object::Node(node) => {
                keys.extend(view.claims_with_id(&node.provider_id).map(|c| c.key()))
            }
            Object::NodeClass(_) => {
                keys.extend(
                    view.claims().filter(|c| !c.has_reached(Stage::Launched)).map(|c| c.key()),
                );
            }
            _ => {}
        }
    }
    keys.dedup();
    keys
}

async fn reconcile(
    context: &Context,
    steps: &[Box<dyn ClaimStep>],
    key: Key,
) -> Result<Requeue, Error> {
    let Some(stored) = context.our_claim(&key) else {
        steps.iter().for_each(|step| step.forget(&key));
        return Ok(Requeue::Never);
    };
    let (mut update, mut outcome) = (ClaimUpdate::new(context, stored), Ok(()));
    for step in steps {
        if outcome.is_ok() && !update.is_deleted() {
            outcome = step.run(&mut update).await;
        }
    }
    // What the earlier steps achieved is saved even if a later one failed.
    match update.save().await {
        Ok(()) => {}
        Err(error) if error.is_outdated() => return Err(error),
        Err(error) => {
            update.discard();
            outcome = Err(error);
        }
    }
    for step in steps {
        if !update.is_deleted() {
            step.after_save(&mut update, outcome.as_ref().err()).await?;
        }
    }
    outcome.map(|()| update.requeue)
}
