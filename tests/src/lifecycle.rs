//! A claim's whole lifecycle, in both API versions.

use std::time::Duration;

use cloudprovider::{
    Error, Instance,
    fake::{Fake, Method},
};
use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{ControlPlane, Verb};

use crate::harness::*;

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

async fn total(processes: &[Running], name: &str, label: &str) -> f64 {
    join_all(processes.iter().map(|process| process.metric(name, label))).await.iter().sum()
}

/// Brings three claims up, and removes each in a different way.
pub(crate) async fn run_lifecycle(world: &World, processes: &[Running], version: Version) {
    let Version { claims, pools, .. } = version;
    let names = ["by-claim", "by-node", "lost"].map(|end| format!("{}-{end}", version.name));
    world.create(&version.pool("default", KWOK)).await;
    let extra = json!({
        "metadata": {"labels": {"team": "web"}, "annotations": {"owner": "ops"}},
        "spec": {
            "requirements": [one_of(INSTANCE_TYPE, &["s-8x-arm64-linux", "c-4x-amd64-linux"]), one_of("tier", &["gold"])],
            "taints": [taint("dedicated")],
            "startupTaints": [taint("agent")],
        },
    });
    for name in &names {
        world.create(&with(version.claim(name, KWOK), extra.clone())).await;
    }

    let mut nodes = Vec::new();
    for name in &names {
        let blocked =
            world.wait_reason(claims, name, version.initialized, "StartupTaintsExist").await;
        assert!(text(&blocked, "/message").contains("agent:NoSchedule"), "{blocked}");
        let node = text(&world.get(claims, name).await, "/status/nodeName").to_owned();
        world.remove_taint(&node, "agent").await;
        let claim = world.wait_true(claims, name, "Ready").await;
        let stored = world.get("nodes", &node).await;
        let labels = &stored["metadata"]["labels"];
        for (key, value) in [
            ("team", "web"),
            ("tier", "gold"),
            (INSTANCE_TYPE, "c-4x-amd64-linux"),
            ("karpenter.sh/capacity-type", "spot"),
            ("karpenter.sh/registered", "true"),
            ("karpenter.sh/initialized", "true"),
            (version.pool_label, "default"),
        ] {
            assert_eq!(labels[key], value, "{key}");
        }
        assert_eq!(stored["metadata"]["annotations"]["owner"], "ops");
        assert_eq!(taint_keys(&stored), ["dedicated"]);
        assert_eq!(stored["metadata"]["finalizers"], json!([FINALIZER]));
        let owner = json!({"apiVersion": claim["apiVersion"], "kind": claim["kind"], "name": name,
                           "uid": claim["metadata"]["uid"], "blockOwnerDeletion": true});
        assert_eq!(stored["metadata"]["ownerReferences"], json!([owner]));
        assert_eq!(claim["status"]["providerID"], stored["spec"]["providerID"]);
        assert_eq!(claim["status"]["allocatable"]["cpu"], "3900m");
        nodes.push(node);
    }
    let totals = json!({"cpu": "12", "memory": "24Gi", "pods": "192", "ephemeral-storage": "60Gi"});
    let totals = with(totals, json!({"nodes": (version == V1).then_some("3")}));
    world
        .wait_for(pools, "default", "to count three", |pool| pool["status"]["resources"] == totals)
        .await;

    world
        .patch(
            "nodes",
            &nodes[0],
            &json!({"metadata": {"labels": {"karpenter.sh/registered": null}}}),
        )
        .await;
    let is_labelled =
        |node: &Value| node["metadata"]["labels"]["karpenter.sh/registered"] == "true";
    world.wait_for("nodes", &nodes[0], "to get its label back", is_labelled).await;

    // The pool does not give this label, so no node is launched to take the evicted pod.
    let pinned = json!({"spec": {"nodeSelector": {"team": "web"}}});
    world.create(&with(pod(&names[0], &nodes[0]), pinned)).await;
    world.wait_true("pods", &names[0], "Ready").await;
    world.delete(claims, &names[0]).await;
    world.delete("nodes", &nodes[1]).await;
    world
        .patch(
            "nodes",
            &nodes[2],
            &json!({"metadata": {"annotations": {"joiner/instance-state": "lost"}}}),
        )
        .await;
    // The controller manager would set this after a minute without heartbeats.
    until("the lost Node to be not Ready", async || {
        let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
        world.try_patch("nodes", &format!("{}/status", nodes[2]), &silent).await.is_err()
            || world.try_get(claims, &names[2]).await.is_none_or(|claim| is_deleting(&claim))
    })
    .await;
    world.wait_none(claims).await;
    for node in &nodes {
        world.wait_gone("nodes", node).await;
    }
    world.wait_event(&names[0], "Evicted").await;
    assert_eq!(world.try_get("pods", &names[0]).await, None);
    let zeros =
        json!({"cpu": "0", "memory": "0", "pods": "0", "ephemeral-storage": "0", "nodes": "0"});
    let is_empty = |pool: &Value| match &pool["status"]["resources"] {
        resources if version == V1 => *resources == zeros && pool["status"]["nodes"] == 0,
        resources => resources.as_object().is_none_or(serde_json::Map::is_empty),
    };
    world.wait_for(pools, "default", "to count nothing", is_empty).await;

    let (collected, pool) = (r#"reason="garbage_collected""#, r#"="default""#);
    let expected: &[_] = if version == V1 {
        &[
            ("karpenter_nodes_created_total", pool, 3.0),
            ("karpenter_nodes_terminated_total", pool, 3.0),
            ("karpenter_nodeclaims_terminated_total", pool, 3.0),
            ("karpenter_nodeclaims_disrupted_total", collected, 1.0),
        ]
    } else {
        &[
            ("karpenter_machines_launched", pool, 3.0),
            ("karpenter_machines_registered", pool, 3.0),
            ("karpenter_machines_initialized", pool, 3.0),
            ("karpenter_nodes_created", pool, 3.0),
            ("karpenter_nodes_terminated", pool, 3.0),
            ("karpenter_machines_terminated", collected, 1.0),
        ]
    };
    for (name, label, count) in expected {
        until(&format!("{name} to be {count}"), async || {
            total(processes, name, label).await == *count
        })
        .await;
    }
}

async fn run_lifecycle_in_both_versions(world: &World, lines: &[String]) {
    let mut processes = join_all(lines.iter().map(|line| world.spawn(line))).await;
    join_all(VERSIONS.map(|version| run_lifecycle(world, &processes, version))).await;
    for process in &mut processes {
        assert!(process.is_healthy().await);
        assert!(process.terminate().await.unwrap().success());
    }
}

#[tokio::test]
async fn the_lifecycle_runs_in_one_process() {
    let line = "joiner run --provider kwok --gc-interval=300ms --gc-grace=1s --min-drain-time=0s";
    run_lifecycle_in_both_versions(&World::start().await, &[line.into()]).await;
}

#[tokio::test]
async fn the_lifecycle_runs_across_separate_binaries() {
    let lines = [
        "joiner-launch --provider kwok",
        "joiner-registration",
        "joiner-counter --node-class karpenter.kwok.sh/KWOKNodeClass",
        "joiner-gc --provider kwok --gc-interval=300ms --gc-grace=1s",
        "joiner-termination --provider kwok --min-drain-time=0s",
        "joiner-kwok",
    ];
    run_lifecycle_in_both_versions(&World::start().await, &lines.map(String::from)).await;
}

#[tokio::test]
#[cfg_attr(not(upstream_crds), ignore = "set UPSTREAM_CRDS to a folder with Karpenter's CRDs")]
async fn the_lifecycle_runs_under_karpenters_crds() {
    let world = World::on(ControlPlane::builder().controller_manager()).await;
    for manifest in upstream_crds().unwrap() {
        world.plane.apply(&manifest).await.unwrap();
    }
    let refusal =
        world.run("joiner run --provider kwok --metrics-port=0 --health-probe-port=0").await;
    assert!(!refusal.is_success && refusal.err.contains("joiner crds --own"), "{refusal:?}");
    world.plane.apply(&finish(command("joiner crds --own")).await.out).await.unwrap();
    world.plane.apply("{apiVersion: karpenter.kwok.sh/v1alpha1, kind: KWOKNodeClass, metadata: {name: default}}").await.unwrap();
    run_lifecycle_in_both_versions(&world, &[format!("joiner run --provider kwok {QUICK}")]).await;
}

#[tokio::test(start_paused = true)]
async fn two_hundred_claims_of_each_version_come_and_go() {
    let world = World::in_memory_with_scheduler();
    let start = world.add_cloud().await;
    let _joiner = start().await;
    let small = json!({"spec": {"requirements": [one_of(INSTANCE_TYPE, &["c2"])]}});
    for version in VERSIONS {
        world.create(&version.pool("default", SIM)).await;
        for index in 0..200 {
            world
                .create(&with(
                    version.claim(&format!("{}-{index}", version.name), SIM),
                    small.clone(),
                ))
                .await;
        }
    }
    for version in VERSIONS {
        world.wait_all(version.claims, 200, |claim| is_true(claim, version.initialized)).await;
        let is_counted = |pool: &Value| {
            let resources = &pool["status"]["resources"];
            resources["cpu"] == "400"
                && resources["memory"] == "1600Gi"
                && resources["pods"] == "6k"
        };
        world.wait_for(version.pools, "default", "to count 200", is_counted).await;
    }
    assert_eq!(world.list("nodes").await.len(), 400);
    join_all(VERSIONS.map(|version| world.delete_all(version.claims))).await;
    for resource in ["nodes", "nodeclaims", "machines"] {
        world.wait_none(resource).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_linked_machine_adopts_its_node_as_it_is() {
    let (world, cloud) = (World::in_memory(), Fake::new());
    let mut old = Instance::default();
    (old.provider_id, old.instance_type) = ("fake://old".into(), "large".into());
    cloud.insert(old);
    let owner = json!({"apiVersion": "karpenter.sh/v1alpha5", "kind": "Provisioner", "name": "default", "uid": "p"});
    let at_work = json!({"metadata": {"labels": {"team": "node"}, "ownerReferences": [owner]}});
    world.create(&with(booted("old", "fake://old"), at_work)).await;
    let _joiner = Embedded::start(operator(world.plane.client(), &cloud)).await;
    for (name, link) in
        [("linked", "fake://old"), ("dangling", "fake://none"), ("foreign", "other://1")]
    {
        let linked = json!({
            "metadata": {"labels": {"team": "claim"}, "annotations": {"karpenter.sh/linked": link}},
            "spec": {"taints": [taint("dedicated")]},
        });
        world.create(&with(V1ALPHA5.claim(name, FAKE), linked)).await;
    }

    let machine = world.wait_true("machines", "linked", "MachineInitialized").await;
    assert_eq!(
        (text(&machine, "/status/providerID"), text(&machine, "/status/capacity/cpu")),
        ("fake://old", "16")
    );
    let node = world.get("nodes", "old").await;
    assert_eq!(
        node["metadata"]["labels"],
        json!({"team": "node", "karpenter.sh/registered": "true", "karpenter.sh/initialized": "true"})
    );
    assert!(!taint_keys(&node).contains(&"dedicated"));
    let owners: Vec<_> = items(&node, "/metadata/ownerReferences")
        .iter()
        .map(|owner| text(owner, "/kind"))
        .collect();
    assert_eq!(owners, ["Machine"]);
    world.wait_gone("machines", "dangling").await;

    world.delete("machines", "linked").await;
    world.wait_gone("machines", "linked").await;
    assert_eq!((cloud.instances(), world.try_get("nodes", "old").await), (vec![], None));
    assert!(cloud.calls().iter().all(|call| call.method != Method::Create));
    let foreign = world.get("machines", "foreign").await;
    assert!(
        foreign["status"].is_null() && foreign["metadata"]["finalizers"].is_null(),
        "{foreign}"
    );
}

#[tokio::test(start_paused = true)]
async fn registration_says_what_is_missing_and_recovers() {
    let (world, cloud) = (World::in_memory(), Fake::new());
    for version @ Version { claims, name, registered, .. } in VERSIONS {
        let joiner = Embedded::start(operator(world.plane.client(), &cloud)).await;
        world.create(&version.pool("default", FAKE)).await;
        // A claim that cannot launch holds up neither the other nor the count.
        let impossible = json!({"spec": {"resources": {"requests": {"cpu": 1000}}}});
        world.create(&with(version.claim("impossible", FAKE), impossible)).await;
        let failed =
            world.wait_reason(claims, "impossible", version.launched, "LaunchFailed").await;
        assert!(text(&failed, "/message").contains("no instance type"), "{failed}");
        let unlaunched = if version == V1 { "NodeNotFound" } else { "MachineNotLaunched" };
        world.wait_reason(claims, "impossible", registered, unlaunched).await;

        let duplicates = [format!("{name}-a"), format!("{name}-b")];
        world.create(&version.claim(name, FAKE)).await;
        let claim = world.wait_true(claims, name, version.launched).await;
        world.wait_reason(claims, name, registered, "NodeNotFound").await;
        world
            .wait_for(version.pools, "default", "to count it", |pool| {
                pool["status"]["resources"]["cpu"] == "2"
            })
            .await;

        // Registration must not see the first of the two Nodes alone.
        drop(joiner);
        for duplicate in &duplicates {
            world.create(&booted(duplicate, text(&claim, "/status/providerID"))).await;
        }
        let _joiner = Embedded::start(operator(world.plane.client(), &cloud)).await;
        world.wait_reason(claims, name, registered, "MultipleNodesFound").await;
        world.delete("nodes", &duplicates[0]).await;
        assert_eq!(
            text(&world.wait_true(claims, name, registered).await, "/status/nodeName"),
            duplicates[1]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn launch_tries_the_next_offering_and_gives_up_when_none_is_left() {
    let (world, cloud) = (World::in_memory(), Fake::new());
    let _joiner = Embedded::start(operator(world.plane.client(), &cloud)).await;
    let sold_out = |count| {
        (0..count).for_each(|_| {
            cloud.fail(Method::Create, Error::InsufficientCapacity("sold out".into()))
        })
    };
    for version @ Version { claims, name, .. } in VERSIONS {
        let small = json!({"spec": {"requirements": [one_of(INSTANCE_TYPE, &["small"])]}});
        sold_out(2);
        world.create(&with(version.claim(name, FAKE), small.clone())).await;
        let claim = world.wait_true(claims, name, version.launched).await;
        assert_eq!(claim["metadata"]["labels"]["karpenter.sh/capacity-type"], "on-demand");
        assert!(
            world
                .wait_event(name, "InsufficientCapacityError")
                .await
                .contains("spot small in zone-a: sold out")
        );

        sold_out(4);
        world.create(&with(version.claim("hopeless", FAKE), small)).await;
        world.wait_gone(claims, "hopeless").await;
        cloud.fail(Method::Create, Error::ClassNotReady("no image".into()));
        world.create(&version.claim("classless", FAKE)).await;
        world.wait_gone(claims, "classless").await;
    }
    assert_eq!(cloud.instances().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn timeouts_remove_a_claim_unless_its_node_is_ready() {
    let (world, cloud) = (World::in_memory(), Fake::new());
    let mut settings = quick_settings();
    (settings.launch_timeout, settings.registration_timeout) =
        (Duration::from_secs(3), Duration::from_secs(1));
    // With the registration controller off, only a Ready Node keeps a claim from timing out.
    let controllers = [controllers::Controller::Launch, controllers::Controller::Termination];
    let builder = controllers::Operator::builder(world.plane.client())
        .controllers(controllers)
        .settings(settings);
    for version in VERSIONS {
        let impossible = json!({"spec": {"requirements": [one_of(INSTANCE_TYPE, &["unknown"])]}});
        world.create(&with(version.claim("unlaunched", FAKE), impossible)).await;
        world.create(&version.claim("unregistered", FAKE)).await;
        let claim = world.create(&version.claim(version.name, FAKE)).await;
        let mut instance = Instance::default();
        instance.provider_id = format!("fake://{}", version.name);
        instance.claim_uid = Some(text(&claim, "/metadata/uid").into());
        world.create(&booted(version.name, &instance.provider_id)).await;
        cloud.insert(instance);
    }
    let _joiner = Embedded::start(builder.provider(std::sync::Arc::new(cloud.clone()))).await;
    for version in VERSIONS {
        assert!(world.wait_event(version.name, "RegistrationTimeout").await.contains("kept"));
        world
            .wait_all(version.claims, 1, |claim| name(claim) == version.name && !is_deleting(claim))
            .await;
    }
    assert!(world.wait_event("unlaunched", "LaunchTimeout").await.contains("no instance type"));
    assert_eq!(cloud.instances().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn the_counter_writes_nothing_until_it_has_seen_every_node() {
    let world = World::in_memory();
    world.create(&V1.pool("default", KWOK)).await;
    for name in ["a", "b"] {
        world
            .create(&with(
                booted(name, name),
                json!({"metadata": {"labels": {V1.pool_label: "default"}}}),
            ))
            .await;
    }
    let proxy = world.plane.proxy().await.unwrap();
    let slow_list = proxy.on(|request| request.is(Verb::List, "nodes")).hold();
    let operator = controllers::Operator::builder(proxy.client())
        .controllers([controllers::Controller::Counter]);
    let operator = operator.build().await.unwrap();
    let cluster = operator.cluster();
    let _joiner = Embedded::run(operator);
    until("the pool to be cached", async || cluster.view().pools().count() == 1).await;
    slow_list.reached().await.unwrap();
    slow_list.release();
    world
        .wait_for("nodepools", "default", "to count two", |pool| pool["status"]["nodes"] == 2)
        .await;
    assert_eq!(proxy.count(testbed::Request::is_write), 1);
}
