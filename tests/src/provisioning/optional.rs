//! NodeOverlays and CapacityBuffers, whose CRDs may be missing.

use std::{fs, path::Path};

use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{Request, Verb};

use crate::{
    harness::{site::*, *},
    inspection::explains,
};

const TYPE: &str = "node.kubernetes.io/instance-type";
const ROOM: &str = "joiner/buffer-room";
const SMALL: &str = "c-2x-amd64-linux";
const LARGE: &str = "c-4x-amd64-linux";

macro_rules! under_both_crds {
    ($($scenario:ident),*) => {$(
        mod $scenario {
            use super::*;

            #[tokio::test]
            async fn under_joiners_crds() {
                $scenario(&finish(command("joiner crds --optional")).await.out).await;
            }

            #[tokio::test]
            #[cfg_attr(not(upstream_optional_crds), ignore = "set UPSTREAM_OPTIONAL_CRDS to a folder")]
            async fn under_karpenters_crds() {
                $scenario(&upstream_optional_crds().unwrap()).await;
            }
        }
    )*};
}

under_both_crds!(
    separate_binaries_and_plan_follow_overlays_whose_crd_comes_later,
    a_buffer_keeps_its_room_and_gets_it_back_within_the_limits
);

async fn start_separately(world: &World, kubeconfig: &Path) -> Vec<Running> {
    let lines = [
        "joiner-provisioning --batch-max-duration=200ms --scheduling-timeout=10s",
        "joiner-disruption --min-consolidate-after=0s --min-empty-time=0s",
        "joiner run --controllers=launch,registration,termination,kwok --min-drain-time=0s",
    ];
    let commands =
        lines.map(|it| command(&format!("{it} --provider=kwok --disable-leader-election")));
    join_all(commands.map(|it| world.spawn_command(it, kubeconfig))).await
}

fn pool_of(types: &[&str], spec: Value) -> Value {
    let template = json!({"spec": {"requirements": [one_of(TYPE, types)]}});
    with(V1.pool("default", KWOK), json!({"spec": with(json!({"template": template}), spec)}))
}

fn type_of(claim: &Value) -> &Value {
    &claim["metadata"]["labels"][TYPE]
}

async fn separate_binaries_and_plan_follow_overlays_whose_crd_comes_later(crds: &str) {
    let world = World::with_scheduler().await;
    let processes = start_separately(&world, world.plane.kubeconfig()).await;
    world.plane.apply(crds).await.unwrap();
    for process in &processes {
        process.wait_log("found nodeoverlays").await;
    }
    let (pool, web) = (pool_of(&[SMALL, LARGE], json!({})), deployment("web", 1, "1", json!({})));
    world.create(&pool).await;
    world.create(&web).await;
    world.wait_all("pods", 1, is_running).await;
    world.wait_all("nodeclaims", 1, |it| type_of(it) == SMALL).await;

    let cheap = overlay("cheap", &[one_of(TYPE, &[LARGE])], json!({"price": "0.01"}));
    let rival = overlay("another", &[], json!({"priceAdjustment": "+50%"}));
    world.create(&cheap).await;
    world.create(&rival).await;
    world.wait_true("nodeoverlays", "cheap", "Ready").await;
    world.wait_reason("nodeoverlays", "another", "ValidationSucceeded", "Conflict").await;
    let status = world.run("joiner status").await.out;
    assert!(status.contains("1 of 2 applied") && status.contains("overlay/another"), "{status}");
    let why = world.run("joiner explain overlay/another").await.out;
    assert!(why.contains("the overlay cheap has the same weight"), "{why}");

    let repacks = json!({"spec": {"disruption": {"consolidateAfter": "0s"}}});
    let spot = overlay(
        "spot",
        &[one_of("karpenter.sh/capacity-type", &["spot"])],
        json!({"price": "5", "weight": 9}),
    );
    let file = world.plane.dir().join("plan.json");
    let items = [&pool, &web, &cheap, &rival];
    fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string())
        .unwrap();
    let planned =
        world.run(&format!("joiner plan --provider=kwok -o json -f {}", file.display())).await;
    assert!(planned.err.contains("the NodeOverlay another is not applied"), "{planned:?}");
    assert_eq!(serde_json::from_str::<Value>(&planned.out).unwrap()["pricePerHour"], 0.01);

    // The heavier overlay makes the running spot node dear, so consolidation replaces it.
    world.create(&spot).await;
    let planned = world.run("joiner plan --cluster --provider=kwok -o json").await;
    assert_eq!(
        serde_json::from_str::<Value>(&planned.out).unwrap()["current"]["pricePerHour"],
        5.0
    );
    world.patch("nodepools", "default", &repacks).await;
    world
        .wait_all("nodeclaims", 1, |it| {
            let bought = &it["metadata"]["labels"]["karpenter.sh/capacity-type"];
            type_of(it) == LARGE && *bought == "on-demand"
        })
        .await;
    world.delete("nodeoverlays", "cheap").await;
    world.wait_true("nodeoverlays", "another", "Ready").await;
}

#[tokio::test]
async fn a_refusal_stops_nothing_and_a_resource_that_never_comes_costs_one_machine() {
    let site = Site::new(&bare_world().await, V1, "fpga").await;
    site.plane.apply(&finish(command("joiner crds --optional")).await.out).await.unwrap();
    site.create(&overlay("fpga", &[], json!({"capacity": {"example.com/fpga": 1}}))).await;
    let is_optional = |it: &Request| ["nodeoverlays", "capacitybuffers"].contains(&&*it.resource);
    let old_role = site.proxy.on(is_optional).fail(403);
    let _joiner = site.start_all().await;
    let wanted = json!({"resources": {"limits": {"example.com/fpga": 1}}});
    let spec = json!({"containers": [with(container("1"), wanted)]});
    let pod = site.pending_pod_with("fpga", spec).await;
    site.wait_said(&pod, "FailedScheduling", "example.com/fpga").await;

    drop(old_role);
    let claim = site.wait_new_claim(&[]).await;
    site.create(&booted(&claim, &site.launched(&claim).await)).await;
    explains(&site, &claim, &["the Node has no example.com/fpga allocatable yet"]).await;
    for marker in ["one", "two"] {
        site.wait_event(&site.pending_pod(marker, "1000").await, "FailedScheduling").await;
    }
    assert_eq!((site.claims().await.len(), site.cloud.instances().len()), (1, 1));
}

async fn a_buffer_keeps_its_room_and_gets_it_back_within_the_limits(crds: &str) {
    let world = World::with_scheduler().await;
    world.plane.apply(crds).await.unwrap();
    let proxy = world.plane.proxy().await.unwrap();
    let _processes = start_separately(&world, proxy.kubeconfig()).await;
    let disruption = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
    world.create(&pool_of(&[SMALL], json!({"limits": {"cpu": 6}, "disruption": disruption}))).await;
    world.create(&buffer("spare", "web", 2)).await;
    let buffers = "capacitybuffers";
    world.wait_reason(buffers, "spare", "ReadyForProvisioning", "ScalableRefNotFound").await;
    world.create(&deployment("web", 0, "1500m", json!({}))).await;
    world.patch(buffers, "spare", &json!({"spec": {"percentage": 1}})).await;
    assert_eq!(world.wait_true(buffers, "spare", "Provisioning").await["status"]["replicas"], 2);

    // Emptiness would have removed these long before they count as successes.
    let is_judged = |it: &Value| it["metadata"]["annotations"]["joiner/planned-pods"].is_null();
    let claims = world.wait_all("nodeclaims", 2, is_judged).await;
    let is_work = |it: &Request| it.is_write() && it.resource != "leases";
    let reads = || proxy.count(|it| it.is(Verb::Get, "deployments"));
    until("a time without writes", async || {
        let (writes, before) = (proxy.count(is_work), reads());
        until("a reading", async || reads() > before).await;
        proxy.count(is_work) == writes
    })
    .await;
    assert_eq!(world.record_in("nodepool.default", "joiner/launch-backoff").await, Value::Null);
    let status = world.run("joiner status").await.out;
    assert!(status.contains("default/spare has room for 2 of 2"), "{status}");
    let why = world.run(&format!("joiner explain {}", name(&claims[0]))).await.out;
    assert!(why.contains("it keeps room for the CapacityBuffer default/spare"), "{why}");

    world.patch("deployments", "web", &json!({"spec": {"replicas": 2}})).await;
    let hosts: Vec<_> = claims.iter().map(|it| &it["status"]["nodeName"]).collect();
    world.wait_all("pods", 2, |it| hosts.contains(&&it["spec"]["nodeName"])).await;
    let is_short = |it: &Value| {
        let said = text(condition(it, "Provisioning"), "/message");
        said.contains("room for 1 of 2") && said.contains("limit reached for cpu")
    };
    world.wait_for(buffers, "spare", "to reach the limit", is_short).await;
    let why = world.run("joiner explain buffer/spare").await.out;
    assert!(why.contains("limit reached for cpu"), "{why}");
    assert_eq!(proxy.count(|it| it.is(Verb::Create, "nodeclaims")), 3);
    assert_eq!(proxy.count(|it| it.is(Verb::Delete, "nodeclaims")), 0);

    world.delete(buffers, "spare").await;
    world.wait_all("nodeclaims", 2, |it| it["metadata"]["annotations"][ROOM].is_null()).await;
}
