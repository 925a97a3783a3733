//! Underutilized nodes.

use std::{collections::HashSet, time::Duration};

use cloudprovider::fake::Method;
use serde_json::{Value, json};

use crate::harness::{site::*, *};

const SWIFT: &str = "--min-consolidate-after=1s --min-empty-time=1s --batch-max-duration=1s";

/// Four nodes of four CPUs, each with three pods, in a pool that does not consolidate yet.
async fn full_fleet(world: &World) {
    let one_type = [one_of("node.kubernetes.io/instance-type", &["c-4x-amd64-linux"])];
    let disruption = json!({"budgets": [{"nodes": "1"}]});
    let spec = json!({"template": {"spec": {"requirements": one_type}}, "disruption": disruption});
    world.create(&with(V1.pool("default", KWOK), json!({"spec": spec}))).await;
    world.create(&deployment("web", 12, "1200m", json!({}))).await;
    world.wait_all("pods", 12, is_running).await;
    world.wait_all("nodeclaims", 4, |claim| is_true(claim, "Initialized")).await;
}

/// Leaves one pod on each of three nodes, and two on the fourth.
async fn thin_out(world: &World) -> Vec<Value> {
    let mut hosts = HashSet::new();
    for pod in world.list("pods").await {
        if hosts.insert(text(&pod, "/spec/nodeName").to_owned()) {
            let costly = json!({"controller.kubernetes.io/pod-deletion-cost": "1"});
            world.patch("pods", name(&pod), &json!({"metadata": {"annotations": costly}})).await;
        }
    }
    world.patch("deployments", "web", &json!({"spec": {"replicas": 5}})).await;
    world.wait_all("pods", 5, is_running).await
}

#[tokio::test]
async fn separate_binaries_shrink_a_fleet_as_plan_and_dry_run_say_and_move_each_pod_once() {
    let world = World::with_scheduler().await;
    let others = "--controllers=provisioning,launch,registration,termination,kwok";
    let _others = world.spawn(&format!("joiner run --provider=kwok {QUICK} {others}")).await;
    full_fleet(&world).await;
    let before = thin_out(&world).await;
    world
        .patch("nodepools", "default", &json!({"spec": {"disruption": {"consolidateAfter": "2s"}}}))
        .await;

    let plan = world.run("joiner plan --cluster --provider=kwok -o json").await;
    let plan: Value = serde_json::from_str(&plan.out).unwrap();
    let price = |it: &Value| it["pricePerHour"].as_f64().unwrap();
    assert!((price(&plan["current"]) - 2.0 * price(&plan)).abs() < 1e-9, "{plan}");
    assert_eq!((items(&plan, "/moves/0/remove").len(), &plan["moves"][0]["pods"]), (2, &json!(2)));

    let line = "joiner-disruption --provider=kwok --min-consolidate-after=1s";
    let dry = world.spawn(&format!("{line} --dry-run")).await;
    until("the dry run's move", async || dry.log().contains("would remove kwok-default-")).await;
    assert!(world.list("nodes").await.iter().all(|node| taint_keys(node).is_empty()));
    drop(dry);

    let (leaving, claims) =
        (world.extremes("nodes", is_leaving).await, world.extremes("nodeclaims", |_| true).await);
    let avoided = |node: &Value| taint_keys(node).contains(&"joiner/disruption-candidate");
    let avoided = world.extremes("nodes", avoided).await;
    let _disruption = world.spawn(line).await;
    let is_noted =
        |claim: &Value| claim["metadata"]["annotations"]["joiner/unconsolidatable"].is_string();
    let left = world.wait_all("nodeclaims", 2, is_noted).await;
    let after = world.wait_all("pods", 5, is_running).await;
    assert_eq!((leaving.most(), claims.most(), avoided.most()), (1, 4, 1));
    assert_eq!(after.iter().filter(|it| before.iter().all(|old| name(old) != name(it))).count(), 2);
    world.wait_all("nodes", 2, |node| taint_keys(node).is_empty()).await;

    let why =
        world.run(&format!("joiner explain {}", text(&left[0], "/status/nodeName"))).await.out;
    assert!(why.contains("pods fit on no other node, such as default/web-"), "{why}");
    assert!(why.contains("from 0.0760 to 0.0760 per hour, and must bring it to 0.0684"), "{why}");
}

#[tokio::test]
async fn a_node_that_had_to_be_bought_after_a_move_is_not_moved_again() {
    let world = World::with_scheduler().await;
    let _joiner = world.spawn(&format!("joiner run --provider=kwok {QUICK} {SWIFT}")).await;
    let one_type = [one_of("node.kubernetes.io/instance-type", &["c-4x-amd64-linux"])];
    let spec = json!({"template": {"spec": {"requirements": one_type}}});
    world.create(&with(V1.pool("default", KWOK), json!({"spec": spec}))).await;
    world.create(&deployment("big", 1, "3", json!({}))).await;
    let limits = json!({"limits": [{"type": "Container", "defaultRequest": {"cpu": "3"}}]});
    let metadata = json!({"name": "default"});
    world.create(&json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": limits})).await;
    let no_requests = json!({"containers": [{"name": "main", "image": "none"}]});
    world.create(&deployment("other", 1, "3", no_requests)).await;
    world.wait_all("pods", 2, is_running).await;
    world.create(&deployment("small", 2, "100m", json!({}))).await;
    world.wait_all("pods", 4, is_running).await;
    // The running pod of `other` and its template look small, but admission makes a successor large.
    let pods = world.list("pods").await;
    let other = pods.iter().find(|pod| name(pod).starts_with("other")).unwrap();
    // The API server resizes a pod only if its kubelet reports the containers' resources.
    let reported = with(other["status"]["containerStatuses"][0].clone(), json!({"resources": {}}));
    let status = json!({"status": {"containerStatuses": [reported]}});
    world.patch("pods", &format!("{}/status", name(other)), &status).await;
    let resized = json!({"spec": {"containers": [with(other["spec"]["containers"][0].clone(), container("100m"))]}});
    world.patch("pods", &format!("{}/resize", name(other)), &resized).await;
    let big = pods.iter().find(|pod| name(pod).starts_with("big")).unwrap();
    let keep = json!({"metadata": {"annotations": {"karpenter.sh/do-not-consolidate": "true"}}});
    world.patch("nodes", text(big, "/spec/nodeName"), &keep).await;
    world
        .patch("nodepools", "default", &json!({"spec": {"disruption": {"consolidateAfter": "0s"}}}))
        .await;

    let bought = until("a claim that is marked as bought after a move", async || {
        let is_marked =
            |it: &Value| it["metadata"]["annotations"]["joiner/bought-after-move"].is_string();
        world
            .list("nodeclaims")
            .await
            .into_iter()
            .find(|it| is_marked(it) && is_true(it, "Consolidatable"))
    })
    .await;
    world.wait_all("pods", 4, is_running).await;
    until("explain to name the earlier move", async || {
        let why = world.run(&format!("joiner explain {}", name(&bought))).await.out;
        if why.contains("pods that an earlier move evicted") { Ok(()) } else { Err(why) }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_replacement_is_not_launched_above_its_ceiling_and_its_move_is_undone() {
    simulate_both_versions(async |mut site| {
        site.settings.min_consolidate_after = Duration::ZERO;
        let _joiner = site.start_all().await;
        let old = site.on_demand_machine("old", "1").await;
        let sold_out = || cloudprovider::Error::InsufficientCapacity("none".into());
        (0..2).for_each(|_| site.cloud.fail(Method::Create, sold_out()));
        let ids = site.instance_ids();
        site.consolidate().await;

        site.wait_said(&old, "ConsolidationRejected", "its replacement").await;
        assert_eq!(site.record("joiner/consolidation-backoff").await["seconds"], 300);
        assert_eq!(site.instance_ids(), ids);
        assert!(
            !is_leaving(&site.get("nodes", &old).await)
                && !is_deleting(&site.get_claim(&old).await)
        );
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_arrives_during_a_move_gets_a_node_and_does_not_undo_it() {
    for takes_the_room in [false, true] {
        simulate_both_versions(async |mut site| {
            site.settings.min_consolidate_after = Duration::ZERO;
            let _joiner = site.start_all().await;
            let old = site.on_demand_machine("old", "1").await;
            site.consolidate().await;
            let new = site.wait_new_claim(&[&old]).await;
            if takes_the_room {
                site.run_pod("web", &new, json!({"spec": {"containers": [container("1500m")]}}))
                    .await;
                site.boot(&new).await;
                let second = site.wait_new_claim(&[&old, &new]).await;
                site.launched(&second).await;
                assert!(!is_deleting(&site.get_claim(&old).await));
                let second = site.boot(&second).await;
                assert!(second["metadata"]["annotations"]["joiner/bought-after-move"].is_string());
            } else {
                site.pending_pod("web", "1500m").await;
                site.wait_new_claim(&[&old, &new]).await;
                site.boot(&new).await;
            }
            site.wait_removed(&old).await;
            assert_eq!(site.claims().await.len(), 2);
            assert_eq!(site.record("joiner/consolidation-backoff").await, Value::Null);
            let events = site.list("events").await;
            assert!(events.iter().all(|it| it["reason"] != "ConsolidationRejected"));
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_move_reads_nothing_and_goes_on_as_soon_as_it_may() {
    let mut site = Site::new(&simulated_world(), V1, "waiting").await;
    site.settings.min_consolidate_after = Duration::ZERO;
    let _joiner = site.start_all().await;
    let old = site.on_demand_machine("old", "1").await;
    site.patch("pods", &site.named("old"), &json!({"metadata": {"labels": {"app": "web"}}})).await;
    let budget = site.budget("web", json!({"app": "web"})).await;
    site.allow(&budget, 1).await;
    site.consolidate().await;
    let new = site.wait_new_claim(&[&old]).await;
    site.allow(&budget, 0).await;
    site.boot(&new).await;
    site.set_ready(&new, "False").await;

    // Both waits end before the claim's next check for drift, which reconciles it too.
    let assert_waits = async || {
        let reads =
            || site.proxy.count(|it| it.name == old || it.resource == "nodes" && it.name == new);
        tokio::time::sleep(Duration::from_secs(5)).await;
        let before = reads();
        tokio::time::sleep(Duration::from_mins(1)).await;
        assert_eq!(reads(), before);
        assert!(
            is_leaving(&site.get("nodes", &old).await) && !is_deleting(&site.get_claim(&old).await)
        );
    };
    assert_waits().await;
    site.allow(&budget, 1).await;
    assert_waits().await;
    site.set_ready(&new, "True").await;
    tokio::time::sleep(Duration::from_millis(300)).await;
    assert!(site.try_get("nodeclaims", &old).await.is_none_or(|it| is_deleting(&it)));
}
