//! Brings claims up. Launch, registration, initialization and liveness are steps of one pass, so
//! that they share its writes; a process runs the steps of the controllers that it was given.

mod draft;
pub(crate) mod initialization;
pub(crate) mod launch;
pub(crate) mod liveness;
mod registration;

use std::{convert::Infallible, time::Duration};

use cluster_state::{Change, Object, View};
use lifecycle_api::{Key, Stage};

pub(crate) use self::draft::Draft;
use crate::{
    Controller, Error,
    runtime::{Cloud, Context, Next, Pacer, Queue},
};

/// A launch may wait minutes for its cloud, and must not hold up other claims meanwhile.
const WORKERS: usize = 1000;

struct Lifecycle<'a> {
    context: &'a Context,
    /// Present if this process launches.
    cloud: Option<Cloud>,
    /// Paces the cloud calls of a launch, and after that the registration hooks.
    pacer: Pacer<Key>,
}

pub(crate) async fn run(context: &Context) -> Infallible {
    let lifecycle = Lifecycle {
        context,
        cloud: context.cloud_for(Controller::Launch),
        pacer: Pacer::new(Duration::from_secs(1), Duration::from_mins(1)),
    };
    let queue = Queue::new("lifecycle", WORKERS);
    let trigger = queue.trigger();
    let _subscription =
        context.cluster.subscribe(move |view, change| trigger.all(affected(view, change)));
    queue.trigger().all(context.cluster.view().claims().map(|claim| claim.key()));
    queue.run(&context.cluster, |key| lifecycle.reconcile(key)).await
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

impl Lifecycle<'_> {
    async fn reconcile(&self, key: Key) -> Result<Next, Error> {
        let context = self.context;
        let stored = {
            let view = context.cluster.view();
            view.claim(&key)
                .filter(|c| !c.meta.is_deleting() && context.scope.owns_claim(&view, c))
                .cloned()
        };
        let Some(stored) = stored else {
            self.pacer.forget(&key);
            return Ok(Next::Idle);
        };
        let (mut draft, mut next) = (Draft::new(context, stored), Next::Idle);
        let stepped = self.step(&mut draft, &mut next).await;
        if draft.is_deleted() {
            return stepped.map(|()| Next::Idle);
        }
        // What the earlier steps achieved is saved even if a later one failed.
        draft.save().await?;
        stepped?;
        if self.cloud.is_some() && !draft.claim.meta.is_deleting() {
            liveness::step(&mut draft, &mut next).await?;
        }
        Ok(next)
    }

    async fn step(&self, draft: &mut Draft<'_>, next: &mut Next) -> Result<(), Error> {
        if let Some(cloud) = &self.cloud {
            launch::step(draft, cloud, &self.pacer, next).await?;
        }
        if self.context.runs(Controller::Registration)
            && !draft.is_deleted()
            && !draft.claim.meta.is_deleting()
        {
            registration::step(draft, &self.pacer, next).await?;
        }
        Ok(())
    }
}
