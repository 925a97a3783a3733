//! Where pods land on new nodes, and in a roll.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::harness::{site::*, *};

const CANDIDATE: &str = "joiner/disruption-candidate";

async fn pool_of(instance_type: &str) -> (World, Embedded) {
    let world = World::in_memory_with_scheduler();
    let requirements = [one_of("node.kubernetes.io/instance-type", &[instance_type])];
    world
        .create(&with(
            V1.pool("default", SIM),
            json!({"spec": {"template": {"spec": {"requirements": requirements}}}}),
        ))
        .await;
    let joiner = (world.add_cloud().await)().await;
    (world, joiner)
}

fn daemon_set(cpu: &str) -> Value {
    with(
        deployment("agent", 0, cpu, json!({})),
        json!({"kind": "DaemonSet", "spec": {"replicas": null}}),
    )
}

async fn roll(world: &World) {
    let edit = json!({"spec": {"template": {"metadata": {"labels": {"edition": "2"}}}}});
    world.patch("nodepools", "default", &edit).await;
}

#[tokio::test(start_paused = true)]
async fn daemons_and_planned_pods_get_their_room_on_new_nodes_in_every_zone() {
    let (world, _joiner) = pool_of("c4").await;
    let claims = world.extremes("nodeclaims", |_| true).await;
    // The older, small pods would fill the first nodes that come up.
    world.create(&daemon_set("500m")).await;
    world.create(&deployment("small", 18, "250m", json!({}))).await;
    world.create(&deployment("large", 9, "3", json!({}))).await;
    world.wait_all("pods", 18 + 9 + 9, is_running).await;
    let nodes = world.wait_all("nodes", 9, is_open).await;
    let in_zone = |zone| {
        nodes
            .iter()
            .filter(|it| it["metadata"]["labels"]["topology.kubernetes.io/zone"] == zone)
            .count()
    };
    assert_eq!((claims.most(), ["a", "b", "c"].map(in_zone)), (9, [3, 3, 3]));
    for pod in world.list("pods").await {
        let host =
            nodes.iter().find(|it| it["metadata"]["name"] == pod["spec"]["nodeName"]).unwrap();
        let added = items(&pod, "/spec/tolerations")
            .iter()
            .filter(|it| it["key"] == "joiner/planned-pods-only");
        assert!(added.into_iter().all(|it| it["value"] == host["metadata"]["uid"]), "{pod}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_node_is_replaced_for_a_new_daemon() {
    let (world, _joiner) = pool_of("c2").await;
    world.create(&deployment("web", 4, "500m", json!({}))).await;
    world.wait_all("pods", 4, is_running).await;
    world.create(&daemon_set("500m")).await;
    let old = world.wait_all("nodeclaims", 1, is_drifted).await.remove(0);
    assert_eq!(condition(&old, "Drifted")["reason"], "DaemonPodUnschedulable");
    world.wait_all("pods", 4 + 2, is_running).await;
}

#[tokio::test(start_paused = true)]
async fn a_roll_evicts_each_pod_once_although_the_old_nodes_have_room() {
    let (world, _joiner) = pool_of("c4").await;
    world.create(&deployment("web", 40, "1", json!({}))).await;
    world.wait_all("pods", 40, is_running).await;
    let ids = async || {
        world.list("pods").await.into_iter().map(|it| text(&it, "/metadata/uid").to_owned())
    };
    // Each node keeps some of its pods.
    world
        .patch(
            "deployments",
            "web",
            &json!({"spec": {"template": {"spec": {"containers": [container("500m")]}}}}),
        )
        .await;
    world
        .wait_all("pods", 40, |it| {
            is_running(it) && it["spec"]["containers"][0] == container("500m")
        })
        .await;
    let mut seen: BTreeSet<_> = ids().await.collect();
    roll(&world).await;
    let began = Instant::now();
    while world.list("nodes").await.iter().any(|it| it["metadata"]["labels"]["edition"] != "2") {
        assert!(began.elapsed() < Duration::from_hours(1));
        seen.extend(ids().await);
        sleep(Duration::from_secs(1)).await;
    }
    seen.extend(ids().await);
    assert_eq!(seen.len(), 80);
}

#[tokio::test(start_paused = true)]
async fn a_closed_node_opens_within_a_second_for_a_pod_that_has_no_other() {
    let (world, _joiner) = pool_of("c4").await;
    world.create(&deployment("web", 4, "3", json!({}))).await;
    world.wait_all("pods", 4, is_running).await;
    roll(&world).await;
    let is_closed = |it: &&Value| taint_keys(it).contains(&CANDIDATE) && !is_leaving(it);
    until("the other nodes to close", async || {
        world.list("nodes").await.iter().filter(is_closed).count() == 3
    })
    .await;
    let began = Instant::now();
    world.create(&with(pod("new", ""), json!({"spec": {"containers": [container("500m")]}}))).await;
    world.wait_true("pods", "new", "PodScheduled").await;
    assert!(began.elapsed() <= Duration::from_secs(1), "{:?} of virtual time", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn replicas_that_prefer_to_be_apart_get_three_hosts_and_keep_them() {
    let (world, _joiner) = pool_of("c2").await;
    let rule = json!({"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": {"app": "web"}}});
    let claims = world.extremes("nodeclaims", |_| true).await;
    world
        .create(&deployment("web", 10, "100m", json!({"topologySpreadConstraints": [rule]})))
        .await;
    world.wait_all("nodeclaims", 3, |it| is_true(it, "Initialized")).await;
    assert_eq!(claims.most(), 3);
}

/// A Node that was bought for a pending pod, and has booted while provisioning was stopped.
async fn held_node(site: &Site) -> String {
    let joiner = site.start_all().await;
    site.pending_pod("web", "1").await;
    let claim = site.wait_new_claim(&[]).await;
    site.launched(&claim).await;
    drop(joiner);
    let _registration = site.start().await;
    site.boot(&claim).await;
    assert!(!is_open(&site.get("nodes", &claim).await));
    claim
}

fn is_open(node: &Value) -> bool {
    taint_keys(node).is_empty() && node["spec"]["unschedulable"] != true
}

#[tokio::test(start_paused = true)]
async fn a_successor_opens_a_held_node_even_if_it_may_not_patch_pods() {
    let site = Site::new(&simulated_world(), V1, "refused").await;
    let node = held_node(&site).await;
    let refusal = site.proxy.on(|it| it.is_write() && it.resource == "pods").fail(403);
    let (_joiner, began) = (site.start_all().await, Instant::now());
    site.wait_for("nodes", &node, "to open", is_open).await;
    refusal.reached().await.unwrap();
    assert!(began.elapsed() < Duration::from_secs(30), "{:?} of virtual time", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn registration_opens_a_held_node_if_provisioning_never_comes_back() {
    let site = Site::new(&simulated_world(), V1, "alone").await;
    let node = held_node(&site).await;
    let _joiner = site.start().await;
    sleep(Duration::from_mins(5)).await;
    site.wait_for("nodes", &node, "to open", is_open).await;
}
