//! Creates claims: for pending pods, for the pods of nodes that are leaving, and for static
//! pools. All of that happens in rounds, one at a time, which is what keeps limits exact.

mod batch;
mod demand;
mod fixed;
pub(crate) mod fleet;
mod history;
pub(crate) mod limits;
mod orders;
mod pools;
mod round;

use std::{convert::Infallible, sync::Arc, time::Duration};

use cluster_state::{Change, Object, View};
use lifecycle_api::Claim;
use lifecycle_core::text::one_line;

pub(crate) use self::demand::goes_regardless;
use self::{batch::Batcher, history::History, pools::Pools, round::Rounds};
use crate::runtime::{Cloud, Context, metrics};

/// How soon a round follows one that left pods without a node.
const RECHECK: Duration = Duration::from_secs(10);
/// How soon a round follows one that failed.
const RETRY: Duration = Duration::from_secs(1);

pub(crate) async fn run(context: &Context, cloud: Cloud) -> Infallible {
    let (batcher, history) = (Arc::new(Batcher::default()), Arc::new(History::default()));
    let pools = Pools::new(context, cloud, &history, &batcher);
    let _subscription = context.cluster.subscribe({
        let (batcher, history) = (batcher.clone(), history.clone());
        move |view, change| {
            history.observe(change);
            notice(&batcher, view, change);
        }
    });
    let rounds = async {
        let mut rounds = Rounds::new(context, &pools, &history);
        let mut pause = Some(Duration::ZERO);
        loop {
            batcher.next(pause, &context.settings).await;
            pools.settled().await;
            context.cluster.synced().await;
            pause = match metrics::timed("provisioning", rounds.run()).await {
                Ok(has_loose_ends) => has_loose_ends
                    .then(|| history.next_release().map_or(RECHECK, |at| at.min(RECHECK))),
                Err(error) => {
                    if !error.is_outdated() {
                        metrics::failed("provisioning");
                        tracing::warn!(
                            controller = "provisioning",
                            "{}",
                            one_line(&error.to_string(), 1000)
                        );
                    }
                    Some(RETRY)
                }
            };
        }
    };
    tokio::select! {
        never = rounds => never,
        never = pools.run() => never,
    }
}

/// Asks for a round if `change` may call for one.
fn notice(batcher: &Batcher, view: &View, change: &Change) {
    let state = |claim: &Claim| (claim.meta.is_deleting(), claim.disruption().map(|it| it.since));
    let is_static = |claim: &Claim| {
        claim.pool_key().and_then(|key| view.pool(&key)).is_some_and(|pool| pool.replicas.is_some())
    };
    match (&change.before, &change.after) {
        (Some(Object::Pod(old)), _) if old.is_provisionable() => {}
        (_, Some(Object::Pod(new))) if new.is_provisionable() => batcher.extend(),
        (Some(Object::Claim(old)), Some(Object::Claim(new))) if state(old) == state(new) => {}
        (Some(Object::Claim(_)), _) => batcher.open(),
        (None, Some(Object::Claim(new))) if is_static(new) => batcher.open(),
        _ => {}
    }
}
