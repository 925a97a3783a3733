//! Keeps each pool's `status.resources` equal to the capacity that it has.

mod conditions;
mod gauges;

use std::{convert::Infallible, time::Duration};

use cluster_state::{Kind, Object, Totals};
use futures::FutureExt;
use lifecycle_api::{ApiVersion, Key, Pool, Stage, keys};
use lifecycle_core::Quantity;

use crate::{
    Controller, Error,
    runtime::{Backoff, Context, Queue, Requeue, definition::*, run_all},
};

pub(crate) static DEF: ControllerDef = ControllerDef {
    id: Controller::Counter,
    watches: &[CLAIMS, POOLS, Kind::Node],
    keys: Some(KEYS),
    rbac: &[("pools/status", &["patch"]), ("nodes", &["get"])],
    calls: &[],
    flags: &[METRICS_PER_NODE],
    gauges: gauges::write,
    run: Run::Task(|context| run(context).boxed()),
};

/// What gives a machine's pool and stage, joins a Node to its claim, and puts a claim in scope.
const KEYS: &[&str] = &[
    keys::NODE_POOL,
    keys::PROVISIONER,
    keys::REGISTERED,
    keys::INITIALIZED,
    keys::PROVIDER_ID,
    keys::LINKED,
    keys::LAUNCHED_FOR,
    keys::INLINE_PROVIDER,
];

/// Changes that come faster than this share a write.
const WRITE_INTERVAL: Duration = Duration::from_millis(500);

async fn run(context: &Context) -> Infallible {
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
    let backoff = Backoff::new(WRITE_INTERVAL, WRITE_INTERVAL);
    run_all!(
        queue.run(context, |key| reconcile(context, &backoff, key)),
        conditions::record_transitions(context)
    )
}

async fn reconcile(context: &Context, backoff: &Backoff<Key>, key: Key) -> Result<Requeue, Error> {
    if let Some(pause) = backoff.wait(&key) {
        return Ok(Requeue::After(pause));
    }
    backoff.forget(&key);
    let outdated = || {
        let view = context.cluster.view();
        let stored = view.pool(&key).filter(|pool| context.scope.owns_pool(&view, pool))?;
        let totals = view.totals(&key);
        let wanted = counted(stored, &totals);
        (wanted.status != stored.status).then(|| (stored.clone(), wanted, totals))
    };
    // The claims' watch can be ahead of the Nodes', so read the Nodes before lowering a total.
    if outdated().is_some_and(|(.., totals)| totals.missing_nodes > 0) {
        let claims: Vec<_> = context.snapshot(|at| {
            let claims = at.view.claims_in(&key).filter(|claim| !claim.meta.is_deleting());
            let registered = claims.filter(|claim| claim.has_reached(Stage::Registered));
            registered.filter(|claim| at.view.nodes_of(claim).next().is_none()).cloned().collect()
        });
        context.refresh_nodes_of_all(&claims).await?;
    }
    let Some((stored, wanted, _)) = outdated() else { return Ok(Requeue::Never) };
    context.api.update_pool_status(&stored, &wanted).await?;
    Ok(Requeue::After(backoff.hold(&key, WRITE_INTERVAL)))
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn its_own_keys_give_the_same_totals_as_all_keys() {
        let labelled = json!({"metadata": {"labels": {"team": "a"}}});
        let larger = with(labelled, json!({"status": {"capacity": {"cpu": "3"}}}));
        let objects = [
            claim_at(Stage::Initialized, "a", json!({})),
            node("a", larger),
            claim_at(Stage::Launched, "b", json!({})),
        ];
        let (whole, trimmed) = (Fixture::new(objects.clone()), Fixture::new([]));
        trimmed.cluster.keep_only(KEYS);
        objects.into_iter().for_each(|it| trimmed.put(it));
        let totals = |it: &Fixture| it.cluster.view().totals(&Key::new(ApiVersion::V1, "default"));
        assert_eq!((totals(&trimmed), totals(&whole).nodes), (totals(&whole), 2));
        assert_eq!(
            [&whole, &trimmed].map(|it| it.node("a").meta.labels.contains("team")),
            [true, false]
        );
    }
}
