//! Unhealthy nodes.

use std::time::Duration;

use cloudprovider::{RepairPolicy, fake::Method};
use lifecycle_core::ConditionStatus;
use serde_json::json;
use testbed::Verb;

use crate::harness::{site::*, *};

#[tokio::test(start_paused = true)]
async fn repair_needs_proof_by_default_and_stops_when_too_many_nodes_are_unhealthy() {
    simulate_both_versions(async |mut site| {
        let policy = RepairPolicy::new("Ready", ConditionStatus::False, Duration::from_hours(1));
        site.describe_cloud(|info| (info.repair_policies, info.delete_stops_machine) = (vec![policy], false));
        site.settings.repair_toleration = Some(Duration::from_secs(1));
        let joiner = site.start_all().await;
        let mut names = Vec::new();
        for name in ["a", "b", "c"] {
            names.push(site.machine(name, json!({})).await.0);
        }
        let pod = site.run_pod("web", &names[0], json!({})).await;
        site.budget("all", json!({"app": pod})).await;
        let since = now() - Duration::from_mins(1);
        let unhealthy = json!({"status": {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": since}]}});
        site.patch("nodes", &format!("{}/status", names[0]), &unhealthy).await;
        site.wait_gc_passes(5).await;
        site.assert_nothing_deleted();

        drop(joiner);
        site.patch("nodes", &format!("{}/status", names[1]), &unhealthy).await;
        site.settings.repair_without_proof = true;
        let joiner = site.start_all().await;
        site.wait_said(&names[0], "NodeRepairBlocked", "2 of 3 nodes").await;
        site.assert_nothing_deleted();

        drop(joiner);
        site.set_ready(&names[1], "True").await;
        let _joiner = site.start_all().await;
        site.wait_removed(&names[0]).await;
        assert!(!is_deleting(&site.get_claim(&names[1]).await));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn repair_keeps_a_dead_nodes_pods_until_its_machine_is_gone() {
    let site = Site::new(&simulated_world(), V1, "fenced").await;
    let policy = RepairPolicy::new("Ready", ConditionStatus::False, Duration::from_secs(1));
    site.describe_cloud(|info| info.repair_policies = vec![policy]);
    site.provider.ignore_deletes(2);
    site.cloud.set_deletion_time(NEVER);
    let _joiner = site.start_all().await;
    let (name, id) = site.machine("a", json!({})).await;
    let pod =
        site.run_pod("db", &name, json!({"spec": {"terminationGracePeriodSeconds": 30}})).await;
    let since = now() - Duration::from_mins(1);
    let unhealthy = json!({"type": "Ready", "status": "False", "lastTransitionTime": since});
    site.patch("nodes", &format!("{name}/status"), &json!({"status": {"conditions": [unhealthy]}}))
        .await;

    site.wait_calls(Method::Delete, 4).await;
    assert_eq!(site.instance_ids(), [id]);
    // Kubernetes removes the pod, and so lets its successor start, only once the Node is gone.
    assert!(is_deleting(&site.get("pods", &pod).await));
    assert!(is_held_by_joiner(&site.get("nodes", &name).await));
    site.cloud.set_deletion_time(Duration::ZERO);
    site.wait_removed(&name).await;
}

const DEADLINE: &str = "karpenter.sh/nodeclaim-termination-timestamp";

#[tokio::test]
async fn repair_gets_the_node_by_name_deletes_first_and_repeats_a_lost_deadline() {
    let site = Site::new(&bare_world().await, V1, "lost").await;
    let policy = RepairPolicy::new("Ready", ConditionStatus::False, Duration::from_secs(1));
    site.describe_cloud(|info| info.repair_policies = vec![policy]);
    let joiner = site.start().await;
    let (name, _) = site.machine("a", json!({})).await;
    drop(joiner);
    let since = now() - Duration::from_mins(1);
    let unhealthy = json!({"type": "Ready", "status": "False", "lastTransitionTime": since});
    let proxy = site.plane.proxy().await.unwrap();
    let start = async || {
        let operator = controllers::Operator::builder(proxy.client()).cluster_id(CLUSTER_ID);
        let operator = operator.provider(site.provider.clone()).settings(site.settings.clone());
        Embedded::start(operator.controllers([controllers::Controller::Disruption])).await
    };

    let (joiner, refusing) =
        (start().await, proxy.on(|it| it.is(Verb::Patch, "nodeclaims")).fail(500));
    until("the first reconcile", async || site.provider.count(Method::Drift) > 0).await;
    proxy.clear_requests();
    site.patch("nodes", &format!("{name}/status"), &json!({"status": {"conditions": [unhealthy]}}))
        .await;
    refusing.reached().await.unwrap();
    let claim = site.get_claim(&name).await;
    assert!(is_deleting(&claim) && claim["metadata"]["annotations"][DEADLINE].is_null(), "{claim}");
    assert_eq!(proxy.count(|it| it.is(Verb::List, "nodes")), 0);

    drop((joiner, refusing));
    let _joiner = start().await;
    site.wait_for("nodeclaims", &name, "to get its deadline", |it| {
        it["metadata"]["annotations"][DEADLINE] == it["metadata"]["deletionTimestamp"]
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_an_earlier_repair_left_behind_does_not_shorten_a_drain() {
    let site = Site::new(&simulated_world(), V1, "stale").await;
    let _joiner = site.start().await;
    let (name, _) = site.machine("a", json!({})).await;
    let pod = site.run_pod("web", &name, json!({})).await;
    let budget = site.budget("all", json!({"app": pod})).await;
    let created = text(&site.get_claim(&name).await, "/metadata/creationTimestamp").to_owned();
    site.patch("nodeclaims", &name, &json!({"metadata": {"annotations": {DEADLINE: created}}}))
        .await;
    let created: jiff::Timestamp = created.parse().unwrap();
    until("the next second", async || now().as_second() > created.as_second()).await;

    site.delete("nodeclaims", &name).await;
    site.wait_message(&name, "Drained", &budget).await;
    assert!(is_running(&site.get("pods", &pod).await));
    site.allow(&budget, 1).await;
    site.wait_removed(&name).await;
}
