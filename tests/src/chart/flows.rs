//! Scenarios that together need every kind of write.

use serde_json::{Value, json};

use crate::harness::*;

/// Runs the scenarios concurrently, and leaves no claim behind.
pub(super) async fn all(world: &World) {
    tokio::join!(
        provision_replace_and_remove(world, V1),
        provision_replace_and_remove(world, V1ALPHA5),
        import_a_back_off(world, V1),
        import_a_back_off(world, V1ALPHA5),
        shrink_a_static_pool(world),
        give_up_a_launch(world),
        end_a_drain_at_its_deadline(world),
        collect_an_orphan(world),
        judge_an_overlay_and_a_buffer(world),
    );
    for version in VERSIONS {
        world.wait_none(version.claims).await;
    }
    steer_pods(world).await;
}

/// How a pod is steered depends on which other nodes start, so nothing else runs meanwhile.
async fn steer_pods(world: &World) {
    let start = async |pool: &str, class: &str| {
        let class = json!({"spec": {"template": {"spec": {"nodeClassRef": {"name": class}}}}});
        world.create(&with(V1.pool(pool, KWOK), class)).await;
        world.create(&workload(V1, pool)).await;
        claims_of(world, (V1, pool), 1, |_| true).await;
    };
    let is_running = |deployment: &Value| deployment["status"]["readyReplicas"] == 1;
    start("nominated", "default").await;
    world.wait_for("deployments", "nominated", "to run", is_running).await;
    world.create(&delayed_class("slow", "1h")).await;
    start("starting", "slow").await;
    start("restricted", "default").await;
    world.wait_for("deployments", "restricted", "to run", is_running).await;
    for pool in ["nominated", "starting", "restricted"] {
        world.delete("deployments", pool).await;
        world.delete("nodepools", pool).await;
    }
    world.wait_none("nodeclaims").await;
}

fn delayed_class(name: &str, delay: &str) -> Value {
    let spec = json!({"nodeRegistrationDelay": delay});
    json!({"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": name}, "spec": spec})
}

/// Waits until the pool has `count` claims and all pass `test`.
async fn claims_of(
    world: &World,
    (version, pool): (Version, &str),
    count: usize,
    test: impl Fn(&Value) -> bool,
) -> Vec<Value> {
    until(&format!("{count} claims of {pool}"), async || {
        let mut claims = world.list(version.claims).await;
        claims.retain(|claim| claim["metadata"]["labels"][version.pool_label] == pool);
        if claims.len() == count && claims.iter().all(&test) {
            Ok(claims)
        } else {
            Err(json!(claims))
        }
    })
    .await
}

async fn provision_replace_and_remove(world: &World, version: Version) {
    let pool = format!("web-{}", version.name);
    let on = |arch| {
        let requirements = json!({"requirements": [one_of("kubernetes.io/arch", &[arch])]});
        json!({"spec": if version == V1 { json!({"template": {"spec": requirements}}) } else { requirements }})
    };
    world.create(&with(version.pool(&pool, KWOK), on("amd64"))).await;
    world.create(&workload(version, &pool)).await;
    let is_up_on = |arch: &'static str| {
        move |claim: &Value| {
            is_true(claim, version.initialized)
                && claim["metadata"]["labels"]["kubernetes.io/arch"] == arch
        }
    };
    claims_of(world, (version, &pool), 1, is_up_on("amd64")).await;
    let is_running = |deployment: &Value| deployment["status"]["readyReplicas"] == 1;
    world.wait_for("deployments", &pool, "to run", is_running).await;

    world.patch(version.pools, &pool, &on("arm64")).await;
    claims_of(world, (version, &pool), 1, is_up_on("arm64")).await;

    world.delete("deployments", &pool).await;
    let prompt = if version == V1 {
        json!({"disruption": {"consolidateAfter": "0s"}})
    } else {
        json!({"ttlSecondsAfterEmpty": 0})
    };
    world.patch(version.pools, &pool, &json!({"spec": prompt})).await;
    claims_of(world, (version, &pool), 0, |_| true).await;
}

/// The back-off has ended, so disruption imports it and then drops it.
async fn import_a_back_off(world: &World, version: Version) {
    let (pool, key) = (format!("old-{}", version.name), "joiner/replacement-backoff");
    let ended = json!({"reason": "ReplacementFailed", "message": "", "until": "2026-01-01T00:00:00Z", "seconds": 10, "generations": [1, null]});
    let old = json!({"metadata": {"annotations": {key: ended.to_string()}}});
    world.create(&with(version.pool(&pool, KWOK), old)).await;
    let is_clean = |it: &Value| it["metadata"]["annotations"][key].is_null();
    world.wait_for(version.pools, &pool, "to lose its record", is_clean).await;
    let state = version.state_of(&pool);
    until("the back-off to go", async || world.record_in(&state, key).await.is_null()).await;
    world.delete(version.pools, &pool).await;
}

async fn shrink_a_static_pool(world: &World) {
    world.create(&with(V1.pool("fixed", KWOK), json!({"spec": {"replicas": 1}}))).await;
    claims_of(world, (V1, "fixed"), 1, |claim| is_true(claim, "Initialized")).await;
    world.patch("nodepools", "fixed", &json!({"spec": {"replicas": 0}})).await;
    claims_of(world, (V1, "fixed"), 0, |_| true).await;
}

async fn give_up_a_launch(world: &World) {
    world.create(&delayed_class("broken", "99999999999999999999h")).await;
    let broken = json!({"spec": {"nodeClassRef": {"name": "broken"}}});
    world.create(&with(V1.claim("hopeless", KWOK), broken)).await;
    world.wait_gone("nodeclaims", "hopeless").await;
}

async fn end_a_drain_at_its_deadline(world: &World) {
    let impatient = json!({"spec": {"terminationGracePeriod": "1s"}});
    world.create(&with(V1.claim("impatient", KWOK), impatient)).await;
    let claim = world.wait_true("nodeclaims", "impatient", "Initialized").await;
    let protected = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    world.create(&with(pod("stubborn", text(&claim, "/status/nodeName")), protected)).await;
    world.wait_true("pods", "stubborn", "Ready").await;
    world.delete("nodeclaims", "impatient").await;
    world.wait_event("stubborn", "Disrupted").await;
}

async fn collect_an_orphan(world: &World) {
    let cluster = world.get("namespaces", "kube-system").await;
    let annotations =
        json!({"joiner/cluster-id": cluster["metadata"]["uid"], "joiner/claim-uid": "gone"});
    let orphan =
        with(booted("orphan", "kwok:orphan"), json!({"metadata": {"annotations": annotations}}));
    world.create(&with(orphan, json!({"spec": {"taints": [taint("orphan")]}}))).await;
    world.wait_gone("nodes", "orphan").await;
}

async fn judge_an_overlay_and_a_buffer(world: &World) {
    world.create(&overlay("none", &[one_of("no", &["node"])], json!({"price": "1"}))).await;
    world.wait_true("nodeoverlays", "none", "Ready").await;
    let of_kind = |kind| json!({"scalableRef": {"kind": kind}});
    let of_template = json!({"scalableRef": null, "podTemplateRef": {"name": "missing"}});
    world.create(&buffer("spare", "missing", 1)).await;
    for spec in
        ["Deployment", "StatefulSet", "ReplicaSet"].map(of_kind).into_iter().chain([of_template])
    {
        let edited = world.patch("capacitybuffers", "spare", &json!({"spec": spec})).await;
        let is_read = |it: &Value| {
            let resolved = condition(it, "ReadyForProvisioning");
            resolved["observedGeneration"] == edited["metadata"]["generation"]
                && text(resolved, "/reason").ends_with("NotFound")
        };
        world.wait_for("capacitybuffers", "spare", "to be read", is_read).await;
    }
    world.delete("capacitybuffers", "spare").await;
}
