//! Keeps each pool's `status.resources` equal to the capacity that it has.

use std::{convert::Infallible, time::Duration};

use cluster_state::{Kind, Object, Totals};
use lifecycle_api::{ApiVersion, Key, Pool, keys};
use lifecycle_core::Quantity;

use crate::{
    Error,
    runtime::{Context, Next, Pacer, Queue},
};

/// Changes that come faster than this share a write.
const WRITE_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) async fn run(context: &Context) -> Infallible {
    let queue = Queue::new("counter", 16);
    let trigger = queue.trigger();
    let _subscription = context.cluster.subscribe(move |view, change| {
        trigger.all(change.pools.iter().cloned());
        match change.objects().last() {
            Some(Object::Pool(pool)) => trigger.now(pool.key()),
            // A new class can make a Provisioner ours.
            Some(Object::NodeClass(_)) => trigger.all(view.pools().map(|pool| pool.key())),
            _ => {}
        }
    });
    queue.trigger().all(context.cluster.view().pools().map(|pool| pool.key()));
    let pacer = Pacer::new(WRITE_INTERVAL, WRITE_INTERVAL);
    queue.run(&context.cluster, |key| reconcile(context, &pacer, key)).await
}

async fn reconcile(context: &Context, pacer: &Pacer<Key>, key: Key) -> Result<Next, Error> {
    if let Some(pause) = pacer.wait(&key) {
        return Ok(Next::After(pause));
    }
    pacer.forget(&key);
    let outdated = || {
        let view = context.cluster.view();
        let stored = view.pool(&key).filter(|pool| context.scope.owns_pool(&view, pool))?;
        let totals = view.totals(&key);
        let wanted = counted(stored, &totals);
        (wanted.status != stored.status).then(|| (stored.clone(), wanted, totals))
    };
    // The claims' watch can be ahead of the Nodes', which must not show as a dip.
    if outdated().is_some_and(|(.., totals)| totals.missing_nodes > 0) {
        context.feeds.refresh(Kind::Node).await?;
    }
    let Some((stored, wanted, _)) = outdated() else { return Ok(Next::Idle) };
    context.api.update_pool_status(&stored, &wanted).await?;
    Ok(Next::After(pacer.hold(&key, WRITE_INTERVAL)))
}

/// `pool` with a status that states `totals`.
fn counted(pool: &Pool, totals: &Totals) -> Pool {
    let mut wanted = pool.clone();
    let mut resources = totals.capacity.clone();
    if pool.version == ApiVersion::V1 {
        for always in ["cpu", "memory", "pods", "ephemeral-storage"] {
            resources.set(always, resources.amount(always));
        }
        resources.set(keys::NODES, Quantity::whole(totals.nodes));
        wanted.status.nodes = totals.nodes;
    }
    wanted.status.resources = resources.normalized();
    wanted
}
