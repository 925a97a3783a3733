//! The controller manager.

use super::*;

pub(super) async fn an_object_goes_with_its_last_owner(world: &World) {
    let mut owners = Vec::new();
    for name in ["owner-a", "owner-b"] {
        let uid = &world.create(&V1.pool(name, FAKE)).await["metadata"]["uid"];
        owners.push(
            json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "name": name, "uid": uid}),
        );
    }
    let owned = |name, owners: &[Value]| {
        with(V1.claim(name, FAKE), json!({"metadata": {"ownerReferences": owners}}))
    };
    world.create(&owned("of-both", &owners)).await;
    // An owner is known by its UID, and not by its name.
    world.create(&owned("of-earlier", &[with(owners[0].clone(), json!({"uid": "earlier"}))])).await;
    world.wait_gone("nodeclaims", "of-earlier").await;

    world.delete("nodepools", "owner-a").await;
    let has_one = |it: &Value| items(it, "/metadata/ownerReferences") == &owners[1..];
    world.wait_for("nodeclaims", "of-both", "to lose an owner", has_one).await;
    world.delete("nodepools", "owner-b").await;
    world.wait_gone("nodeclaims", "of-both").await;
}

pub(super) async fn a_node_is_tainted_by_its_state(world: &World) {
    // A cluster in which no Node is Ready gets no `NoExecute` taints.
    add_node(world, "state", "healthy", Value::Null).await;
    let new = world.create(&booted("state", "test://state")).await;
    assert_eq!(new["spec"]["taints"], json!([taint("node.kubernetes.io/not-ready")]));
    for (ready, is_cordoned, expected) in [
        ("True", true, &["unschedulable NoSchedule"][..]),
        ("False", false, &["not-ready NoExecute", "not-ready NoSchedule"]),
        ("Unknown", false, &["unreachable NoExecute", "unreachable NoSchedule"]),
        ("True", false, &[]),
    ] {
        world.patch("nodes", "state", &json!({"spec": {"unschedulable": is_cordoned}})).await;
        let condition = json!({"type": "Ready", "status": ready, "lastHeartbeatTime": now()});
        world.patch("nodes", "state/status", &json!({"status": {"conditions": [condition]}})).await;
        let has_taints = |node: &Value| {
            let brief = |it| format!("{} {}", text(it, "/key"), text(it, "/effect"));
            let taints = items(node, "/spec/taints").iter().map(brief);
            let mut taints: Vec<_> =
                taints.map(|it| it.replace("node.kubernetes.io/", "")).collect();
            taints.sort();
            taints == expected
        };
        world.wait_for("nodes", "state", &format!("to have {expected:?}"), has_taints).await;
    }
}

pub(super) async fn a_no_execute_taint_deletes_the_pods_that_do_not_tolerate_it(world: &World) {
    let node = add_node(world, "execute", "a", Value::Null).await;
    let tolerating = |name, seconds: Option<u64>| {
        let toleration = json!({"key": "a", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": seconds});
        with(pod(name, &node), json!({"spec": {"tolerations": [toleration]}}))
    };
    for pod in [
        pod("execute-now", &node),
        tolerating("execute-later", Some(3)),
        tolerating("execute-never", None),
    ] {
        world.create(&pod).await;
    }
    let taint = json!({"key": "a", "effect": "NoExecute", "timeAdded": now()});
    world.patch("nodes", &node, &json!({"spec": {"taints": [taint]}})).await;
    for pod in ["execute-now", "execute-later"] {
        world.wait_for("pods", pod, "to stop", is_deleting).await;
    }
    assert!(!is_deleting(&world.get("pods", "execute-never").await));
}

pub(super) async fn a_deployment_replaces_a_stopping_pod_at_once(world: &World) {
    add_node(world, "scaled", "a", Value::Null).await;
    world.create(&workload_of("Deployment", "scaled", 2)).await;
    let first = wait_bound(world, "scaled", 2).await;
    assert_eq!(first[0]["metadata"]["ownerReferences"][0]["kind"], "ReplicaSet");
    world.delete("pods", name(&first[0])).await;
    wait_bound(world, "scaled", 2).await;
    assert_eq!(pods_of(world, "scaled").await.len(), 3);

    // A pod that is Ready outlasts one that is not.
    report(world, name(&first[1]), "Running", true).await;
    let set = text(&first[1], "/metadata/ownerReferences/0/name");
    world
        .wait_for("replicasets", set, "to count it", |it| it["status"]["readyReplicas"] == 1)
        .await;
    world.patch("deployments", "scaled", &json!({"spec": {"replicas": 1}})).await;
    assert_eq!(name(&wait_bound(world, "scaled", 1).await[0]), name(&first[1]));
    world.delete("deployments", "scaled").await;
    wait_bound(world, "scaled", 0).await;
}

pub(super) async fn a_rollout_keeps_the_only_replica_until_its_successor_is_ready(world: &World) {
    add_node(world, "rolled", "a", Value::Null).await;
    world.create(&workload_of("Deployment", "rolled", 1)).await;
    let old = &wait_bound(world, "rolled", 1).await[0];
    report(world, name(old), "Running", true).await;
    let edit = json!({"spec": {"template": {"metadata": {"labels": {"edition": "2"}}}}});
    world.patch("deployments", "rolled", &edit).await;
    let both = wait_bound(world, "rolled", 2).await;
    let new = both.iter().find(|it| it["metadata"]["labels"]["edition"] == "2").unwrap();
    assert!(!is_deleting(&world.get("pods", name(old)).await));
    report(world, name(new), "Running", true).await;
    assert_eq!(name(&wait_bound(world, "rolled", 1).await[0]), name(new));
}

pub(super) async fn a_stateful_set_starts_in_order_and_waits_for_a_stopping_pod(world: &World) {
    add_node(world, "ordered", "a", Value::Null).await;
    world.create(&workload_of("StatefulSet", "ordered", 2)).await;
    for (count, pod) in [(1, "ordered-0"), (2, "ordered-1")] {
        assert_eq!(wait_bound(world, "ordered", count).await.last().map(name), Some(pod));
        report(world, pod, "Running", true).await;
    }
    world.delete("pods", "ordered-0").await;
    let stopping = world.get("pods", "ordered-0").await;
    assert_eq!(name(&wait_bound(world, "ordered", 1).await[0]), "ordered-1");
    world.stop_pod("ordered-0").await;
    let successor = &wait_bound(world, "ordered", 2).await[0];
    assert_eq!(name(successor), "ordered-0");
    assert_ne!(successor["metadata"]["uid"], stopping["metadata"]["uid"]);

    report(world, "ordered-0", "Running", true).await;
    world.patch("statefulsets", "ordered", &json!({"spec": {"replicas": 1}})).await;
    assert_eq!(name(&wait_bound(world, "ordered", 1).await[0]), "ordered-0");
}

pub(super) async fn a_daemon_set_covers_each_node_whose_taints_it_tolerates(world: &World) {
    let cordoned = add_node(world, "daemon", "cordoned", Value::Null).await;
    world.patch("nodes", &cordoned, &json!({"spec": {"unschedulable": true}})).await;
    let tainted = add_node(world, "daemon", "tainted", json!([taint("a")])).await;
    let set = with(workload_of("DaemonSet", "daemon", 0), json!({"spec": {"replicas": null}}));
    world.create(&set).await;
    let pod = &wait_bound(world, "daemon", 1).await[0];
    assert_eq!(pod["spec"]["nodeName"], cordoned);
    world.remove_taint(&tainted, "a").await;
    wait_bound(world, "daemon", 2).await;
    world.stop_pod(name(pod)).await;
    let pods = wait_bound(world, "daemon", 2).await;
    assert!(pods.iter().any(|it| it["spec"]["nodeName"] == cordoned), "{pods:?}");
}

pub(super) async fn a_job_fails_on_an_eviction_and_completes_on_success(world: &World) {
    for (job, ending) in [("evicted", "Failed"), ("finished", "Complete")] {
        add_node(world, job, "a", Value::Null).await;
        let pod = json!({"spec": {"restartPolicy": "Never"}});
        let spec = json!({"replicas": null, "selector": null, "backoffLimit": 0, "template": pod});
        let patch = json!({"apiVersion": "batch/v1", "spec": spec});
        world.create(&with(workload_of("Job", job, 1), patch)).await;
        let pod = &wait_bound(world, job, 1).await[0];
        report(world, name(pod), "Running", true).await;
        if ending == "Failed" {
            assert_eq!(evict(world, name(pod)).await, 200);
        }
        report(world, name(pod), if ending == "Failed" { "Failed" } else { "Succeeded" }, false)
            .await;
        world.wait_true("jobs", job, ending).await;
        assert!(pods_of(world, job).await.iter().all(|it| name(it) == name(pod)));
    }
}

pub(super) async fn a_pod_without_its_hash_is_given_up_and_replaced(world: &World) {
    add_node(world, "release", "a", Value::Null).await;
    world.create(&workload_of("Deployment", "release", 1)).await;
    let old = wait_bound(world, "release", 1).await.remove(0);
    world
        .patch("pods", name(&old), &json!({"metadata": {"labels": {"pod-template-hash": null}}}))
        .await;
    wait_bound(world, "release", 2).await;
    let is_ownerless =
        |it: &Value| items(it, "/metadata/ownerReferences").is_empty() && !is_deleting(it);
    world.wait_for("pods", name(&old), "to have no owner", is_ownerless).await;
}
