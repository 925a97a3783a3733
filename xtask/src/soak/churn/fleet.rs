//! The pools and workloads, and a user who scales and edits them.

use anyhow::Result;
use fastrand::Rng;
use joiner_checker::{
    Fact, Kind, Object,
    keys::{GENERATION, HEALTHY_POOL, POOL_LABEL, ZONE},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{CHURN, claims};
use crate::soak::{
    flaw::Flaw,
    terms::DISK,
    world::{RngExt, World},
};

/// The pools of hand-made claims, which have no policy.
pub(super) const MANUAL: &str = "manual";
pub(super) const MANUAL_LEGACY: &str = "manual-legacy";
/// Each of these pools has a Deployment of the same name.
const DYNAMIC: &str = "dynamic";
const LEGACY: &str = "legacy";
const STATIC: &str = "static";

pub(super) const STEADY_CLASS: &str = "steady";
/// A Provisioner's nodes drift only with their class.
const EDITED_CLASS: &str = "edited";

const CLASSES: &str = "/apis/joiner.internal/v1alpha1/execnodeclasses";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";

pub(super) fn class_ref(name: &str) -> Value {
    json!({"group": "joiner.internal", "kind": "ExecNodeClass", "name": name})
}

pub(super) fn legacy_class_ref(name: &str) -> Value {
    json!({"apiVersion": "joiner.internal/v1alpha1", "kind": "ExecNodeClass", "name": name})
}

fn object(version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn node_pool(name: &str, class: &str, mut spec: Value) -> Value {
    let mut labels = json!({POOL_LABEL: name});
    if name != MANUAL {
        labels[GENERATION] = "0".into();
    }
    spec["template"] = json!({
        "metadata": {"labels": labels},
        "spec": {"nodeClassRef": class_ref(class), "requirements": [], "expireAfter": "Never"},
    });
    object("karpenter.sh/v1", "NodePool", name, spec)
}

fn provisioner(name: &str, class: &str, mut spec: Value) -> Value {
    spec["labels"] = json!({POOL_LABEL: name});
    spec["providerRef"] = legacy_class_ref(class);
    object("karpenter.sh/v1alpha5", "Provisioner", name, spec)
}

fn deployment(pool: &str, cpu: &str) -> Value {
    let container =
        json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu}}});
    let pod = json!({"nodeSelector": {POOL_LABEL: pool}, "terminationGracePeriodSeconds": 1, "containers": [container]});
    let template = json!({"metadata": {"labels": {"app": pool}}, "spec": pod});
    let spec =
        json!({"replicas": 2, "selector": {"matchLabels": {"app": pool}}, "template": template});
    object("apps/v1", "Deployment", pool, spec)
}

/// The Deployment of a flawed pool. Nothing in the catalogue shows that its pod will not run.
fn flawed_deployment(flaw: Flaw) -> Value {
    let mut deployment = deployment(flaw.pool(), "1500m");
    deployment["spec"]["replicas"] = 1.into();
    let pod = &mut deployment["spec"]["template"]["spec"];
    match flaw {
        Flaw::Misplaced => pod["nodeSelector"][ZONE] = "b".into(),
        Flaw::Mislabelled => {
            let term = json!({"matchExpressions": [{"key": DISK, "operator": "NotIn", "values": ["slow"]}]});
            pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
                json!({"nodeSelectorTerms": [term]});
        }
        _ => {}
    }
    deployment
}

/// Both API versions have flawed pools, and so both must store a back-off.
fn pool_kind(pool: &str) -> Kind {
    match Flaw::of(pool) {
        Some(Flaw::Tainted | Flaw::Mislabelled) => Kind::Provisioner,
        None if pool == LEGACY => Kind::Provisioner,
        _ => Kind::NodePool,
    }
}

fn budget(app: &str, mut spec: Value) -> Value {
    spec["selector"] = json!({"matchLabels": {"app": app}});
    object("policy/v1", "PodDisruptionBudget", app, spec)
}

pub(in crate::soak) async fn create(world: &World) -> Result<()> {
    let class =
        |name| object("joiner.internal/v1alpha1", "ExecNodeClass", name, json!({"image": 0}));
    let policy = |after: &str, nodes: &str| json!({"consolidationPolicy": "WhenEmpty", "consolidateAfter": after, "budgets": [{"nodes": nodes}]});
    let mut dynamic =
        json!({"limits": {"cpu": "24", "nodes": "9"}, "disruption": policy("2s", "2")});
    dynamic["disruption"]["consolidationPolicy"] = "WhenEmptyOrUnderutilized".into();
    let fixed =
        json!({"replicas": 3, "limits": {"nodes": "6"}, "disruption": policy("Never", "1")});
    let legacy = json!({"limits": {"resources": {"cpu": "24"}}, "ttlSecondsAfterEmpty": 2});
    let (pools, provisioners) = (Kind::NodePool.url(), Kind::Provisioner.url());
    let mut objects = vec![
        (CLASSES, class(STEADY_CLASS)),
        (CLASSES, class(EDITED_CLASS)),
        (pools, node_pool(MANUAL, STEADY_CLASS, json!({"disruption": policy("Never", "100")}))),
        (pools, node_pool(DYNAMIC, STEADY_CLASS, dynamic)),
        (pools, node_pool(STATIC, STEADY_CLASS, fixed)),
        (provisioners, provisioner(MANUAL_LEGACY, STEADY_CLASS, json!({}))),
        (provisioners, provisioner(LEGACY, EDITED_CLASS, legacy)),
        (BUDGETS, budget("pinned", json!({"minAvailable": 10_000}))),
    ];
    for name in Flaw::ALL.map(Flaw::pool).into_iter().chain([HEALTHY_POOL]) {
        objects.push((CLASSES, class(name)));
        objects.push(if pool_kind(name) == Kind::NodePool {
            (pools, node_pool(name, name, json!({"disruption": policy("2s", "100")})))
        } else {
            (provisioners, provisioner(name, name, json!({"ttlSecondsAfterEmpty": 2})))
        });
    }
    objects.extend(Flaw::ALL.map(|flaw| (DEPLOYMENTS, flawed_deployment(flaw))));
    for (pool, cpu) in
        [(DYNAMIC, "1500m"), (LEGACY, "1500m"), (HEALTHY_POOL, "1500m"), (STATIC, "100m")]
    {
        objects.push((BUDGETS, budget(pool, json!({"maxUnavailable": 1}))));
        objects.push((DEPLOYMENTS, deployment(pool, cpu)));
    }
    for (url, object) in objects {
        world.api.create(url, &object).await?;
    }
    Ok(())
}

async fn scale(world: &World, collection: &str, name: &str, replicas: u32) -> Result<()> {
    let patch = json!({"spec": {"replicas": replicas}});
    world.api.merge(&format!("{collection}/{name}"), &patch).await.map(drop)
}

pub(super) async fn scale_workload(world: &World, pool: &str, replicas: u32) -> Result<()> {
    scale(world, DEPLOYMENTS, pool, replicas).await
}

/// Sets every Deployment and the static pool to `replicas`. A flawed pool keeps at most one pod.
pub(in crate::soak) async fn scale_all(world: &World, replicas: u32) -> Result<()> {
    for name in [DYNAMIC, LEGACY, STATIC, HEALTHY_POOL] {
        scale_workload(world, name, replicas).await?;
    }
    for flaw in Flaw::ALL {
        scale_workload(world, flaw.pool(), replicas.min(1)).await?;
    }
    scale(world, Kind::NodePool.url(), STATIC, replicas).await
}

pub(in crate::soak) async fn run(world: &World, mut rng: Rng) -> Result<()> {
    let mut generation = 0;
    while world.has_faults() {
        let pool = [DYNAMIC, LEGACY, STATIC][rng.usize(..3)];
        match rng.u32(..100) {
            0..55 if pool == STATIC => {
                scale(world, Kind::NodePool.url(), pool, rng.u32(1..=7)).await?;
                world.count(CHURN, "static pool scalings");
            }
            0..55 => {
                // The limits have room for 12 pods.
                let replicas = if rng.percent(25) { rng.u32(10..18) } else { rng.u32(0..9) };
                scale_workload(world, pool, replicas).await?;
                world.count(CHURN, "Deployment scalings");
            }
            55..75 => {
                generation += 1;
                edit(world, pool, generation).await?;
            }
            _ => delete_one(world, pool, &mut rng).await?,
        }
        let flawed = Flaw::ALL[rng.usize(..Flaw::ALL.len())].pool();
        match rng.u32(..100) {
            // An edit ends the back-off, so a long run meets the short pauses more than once.
            0..5 => {
                generation += 1;
                let weight = json!({"spec": {"weight": generation % 100 + 1}});
                world.cause(Fact::PoolEdited { pool: flawed.into() });
                world.api.merge(&pool_kind(flawed).url_of(flawed), &weight).await?;
                world.count(CHURN, "edits of a flawed pool");
            }
            5..35 => delete_one(world, flawed, &mut rng).await?,
            _ => {}
        }
        sleep(rng.millis(1000..4000)).await;
    }
    Ok(())
}

async fn edit(world: &World, pool: &str, generation: u64) -> Result<()> {
    let (url, spec) = if pool == LEGACY {
        world.cause(Fact::NewImage { class: EDITED_CLASS.into(), image: generation });
        (format!("{CLASSES}/{EDITED_CLASS}"), json!({"image": generation}))
    } else {
        let labels = json!({GENERATION: generation.to_string()});
        (Kind::NodePool.url_of(pool), json!({"template": {"metadata": {"labels": labels}}}))
    };
    world.count(CHURN, if pool == LEGACY { "class edits" } else { "template edits" });
    world.api.merge(&url, &json!({"spec": spec})).await.map(drop)
}

async fn delete_one(world: &World, pool: &str, rng: &mut Rng) -> Result<()> {
    let mut members: Vec<_> = world.objects.lock().claims_of(pool).cloned().collect();
    // The checker counts a flawed pool's pause from the launch, so the failure must come later.
    let is_launched = |claim: &Value| !claim.text("/status/providerID").is_empty();
    members
        .retain(|claim| !claim.is_deleting() && (Flaw::of(pool).is_none() || is_launched(claim)));
    let Some(claim) = rng.choice(members) else { return Ok(()) };
    let kind = if pool_kind(pool) == Kind::Provisioner { Kind::Machine } else { Kind::NodeClaim };
    let node = claims::node_of(world, kind, claim.name()).filter(|_| rng.bool());
    claims::delete(world, kind, &claim, node.as_ref().map(|node| node.name())).await
}
