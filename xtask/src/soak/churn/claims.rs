//! A user who makes claims by hand, pins pods to their Nodes, and deletes them again.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use fastrand::Rng;
use futures::{StreamExt, stream::FuturesUnordered};
use joiner_checker::{
    Fact, Kind, Object,
    keys::{FINALIZER, STARTUP_TAINT, ZONE},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::{CHURN, fleet};
use crate::soak::{
    terms::ZONES,
    world::{RngExt, World},
};

/// Deleting ones count, so a slow machine gets less churn rather than a backlog.
const MAX_CLAIMS: usize = 90;
const POLL: Duration = Duration::from_millis(250);

/// Returns once the faults have stopped and its last pod is removed. Some claims stay.
pub(in crate::soak) async fn run(world: &World, mut rng: Rng) -> Result<()> {
    let (mut lifecycles, mut next, mut made) = (FuturesUnordered::new(), Instant::now(), 0);
    while world.has_faults() {
        tokio::select! {
            Some(outcome) = lifecycles.next() => outcome?,
            () = sleep_until(next) => {
                next = Instant::now() + rng.millis(50..500);
                if world.objects.lock().claims().count() < MAX_CLAIMS {
                    made += 1;
                    lifecycles.push(lifecycle(world, format!("c{made:05}"), rng.fork()));
                }
            }
        }
    }
    while let Some(outcome) = lifecycles.next().await {
        outcome?;
    }
    Ok(())
}

async fn lifecycle(world: &World, name: String, mut rng: Rng) -> Result<()> {
    let kind = if rng.bool() { Kind::NodeClaim } else { Kind::Machine };
    let claim = world.api.create(kind.url(), &manifest(kind, &name, &mut rng)).await?;
    // A short lifetime deletes the claim in the middle of launch or registration.
    let span = match rng.u32(..100) {
        0..20 => 0..1500,
        20..98 => 1500..12_000,
        _ => 12_000..40_000,
    };
    sleep_during_faults(world, rng.millis(span)).await;
    if !world.has_faults() {
        return Ok(());
    }

    let node = node_of(world, kind, &name);
    let host = node.as_ref().filter(|node| node.has_finalizer(FINALIZER) && rng.percent(20));
    if let Some(host) = host {
        world.api.create(Kind::Pod.url(), &pinned_pod(&name, host.name())).await?;
        world.count(CHURN, "pinned pods");
        sleep(rng.millis(0..500)).await;
    }
    let by_node = node.as_ref().filter(|_| rng.percent(40));
    delete(world, kind, &claim, by_node.map(|node| node.name())).await?;
    if host.is_some() {
        sleep_during_faults(world, rng.millis(1000..10_000)).await;
        world.api.delete(&Kind::Pod.url_of(&name)).await?;
    }
    Ok(())
}

/// Sleeps, but returns early once the faults stop.
async fn sleep_during_faults(world: &World, span: Duration) {
    let end = Instant::now() + span;
    while world.has_faults() && Instant::now() < end {
        sleep_until(end.min(Instant::now() + POLL)).await;
    }
}

/// The Node that a claim names, or that waits to be joined to it.
pub(super) fn node_of(world: &World, kind: Kind, claim: &str) -> Option<Arc<Value>> {
    let objects = world.objects.lock();
    let claim = objects.get(kind, claim).filter(|claim| !claim.is_deleting())?;
    let is_own = |node: &&Arc<Value>| {
        node.name() == claim.text("/status/nodeName")
            || node.label("soak.test/claim") == Some(claim.name())
    };
    objects.all(Kind::Node).find(is_own).cloned()
}

/// Deletes `node` if there is one, and otherwise the claim.
pub(super) async fn delete(
    world: &World,
    kind: Kind,
    claim: &Value,
    node: Option<&str>,
) -> Result<()> {
    world.cause(Fact::UserDeleting { claim_uid: claim.uid().into() });
    world.count(CHURN, if node.is_some() { "Nodes deleted" } else { "claims deleted" });
    world.api.delete(&node.map_or(kind.url_of(claim.name()), |it| Kind::Node.url_of(it))).await
}

pub(in crate::soak) async fn delete_all(world: &World) -> Result<()> {
    let objects = world.objects.lock().clone();
    for (kind, pool) in [(Kind::NodeClaim, fleet::MANUAL), (Kind::Machine, fleet::MANUAL_LEGACY)] {
        for claim in objects.claims_of(pool) {
            delete(world, kind, claim, None).await?;
        }
    }
    Ok(())
}

fn manifest(kind: Kind, name: &str, rng: &mut Rng) -> Value {
    let mut claim = if kind == Kind::NodeClaim {
        json!({
            "apiVersion": "karpenter.sh/v1",
            "metadata": {"labels": {"karpenter.sh/nodepool": fleet::MANUAL}},
            "spec": {
                "nodeClassRef": fleet::class_ref(fleet::STEADY_CLASS),
                "expireAfter": "Never",
                "terminationGracePeriod": rng.percent(40).then_some("5s"),
            },
        })
    } else {
        json!({
            "apiVersion": "karpenter.sh/v1alpha5",
            "metadata": {"labels": {"karpenter.sh/provisioner-name": fleet::MANUAL_LEGACY}},
            "spec": {"machineTemplateRef": fleet::legacy_class_ref(fleet::STEADY_CLASS)},
        })
    };
    claim["kind"] = format!("{kind:?}").into();
    claim["metadata"]["name"] = name.into();
    claim["metadata"]["labels"]["soak.test/claim"] = name.into();
    let spec = &mut claim["spec"];
    // Those that are tied to the zone that runs out of capacity may never launch.
    let zones = if rng.percent(30) { &ZONES[..1] } else { &ZONES };
    spec["requirements"] = json!([{"key": ZONE, "operator": "In", "values": zones}]);
    // The largest request still fits a machine that is a tenth smaller than listed.
    spec["resources"] = json!({"requests": {"cpu": format!("{}m", 900 * rng.u32(1..=4))}});
    if rng.percent(25) {
        spec["startupTaints"] = json!([{"key": STARTUP_TAINT, "effect": "NoSchedule"}]);
    }
    claim
}

/// Its budget allows no eviction.
fn pinned_pod(name: &str, node: &str) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"app": "pinned"}},
        "spec": {"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [{"name": "main", "image": "none"}]},
    })
}
