//! Evictions under PodDisruptionBudgets.

use super::*;

/// Starts a Deployment whose pods are all Ready, and returns their names.
async fn serve(world: &World, app: &str, replicas: usize) -> Vec<String> {
    add_node(world, app, "a", Value::Null).await;
    world.create(&workload_of("Deployment", app, replicas)).await;
    let pods = wait_bound(world, app, replicas).await;
    for pod in &pods {
        report(world, name(pod), "Running", true).await;
    }
    pods.iter().map(|it| name(it).to_owned()).collect()
}

async fn add_budget(world: &World, name: &str, app: &str, spec: Value) {
    let spec = with(json!({"selector": {"matchLabels": {"app": app}}}), spec);
    let (version, kind) = ("policy/v1", "PodDisruptionBudget");
    world
        .create(
            &json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}),
        )
        .await;
}

async fn wait_status(world: &World, budget: &str, [healthy, desired, allowed]: [u64; 3]) {
    let is_it = |it: &Value| {
        let status = &it["status"];
        status["observedGeneration"] == it["metadata"]["generation"]
            && status["currentHealthy"] == healthy
            && status["desiredHealthy"] == desired
            && status["disruptionsAllowed"] == allowed
            && (condition(it, "DisruptionAllowed")["status"] == "False") == (allowed == 0)
    };
    let what = format!("to have {healthy} of {desired}, and allow {allowed}");
    world.wait_for("poddisruptionbudgets", budget, &what, is_it).await;
}

pub(super) async fn a_budget_allows_so_many_evictions_and_then_refuses(world: &World) {
    let pods = serve(world, "spent", 3).await;
    // A share is rounded up.
    add_budget(world, "spent", "spent", json!({"maxUnavailable": "10%"})).await;
    wait_status(world, "spent", [3, 2, 1]).await;
    assert_eq!([evict(world, &pods[0]).await, evict(world, &pods[1]).await], [200, 429]);
    let evicted = world.get("pods", &pods[0]).await;
    assert_eq!(evicted["metadata"]["deletionGracePeriodSeconds"], 600);
    assert_eq!([evict(world, &pods[0]).await, evict(world, "spent-absent").await], [200, 404]);

    let now = wait_bound(world, "spent", 3).await;
    wait_status(world, "spent", [2, 2, 0]).await;
    let successor = now.iter().map(name).find(|it| !pods.iter().any(|old| old == it)).unwrap();
    report(world, successor, "Running", true).await;
    wait_status(world, "spent", [3, 2, 1]).await;
    assert_eq!(evict(world, &pods[1]).await, 200);
}

pub(super) async fn an_unready_pod_goes_only_from_a_whole_workload(world: &World) {
    let pods = serve(world, "unready", 4).await;
    for pod in &pods[..2] {
        report(world, pod, "Running", false).await;
    }
    add_budget(world, "unready", "unready", json!({"minAvailable": 3})).await;
    wait_status(world, "unready", [2, 3, 0]).await;
    assert_eq!(evict(world, &pods[0]).await, 429);
    for (pod, desired, policy) in [(&pods[0], 2, "IfHealthyBudget"), (&pods[1], 3, "AlwaysAllow")] {
        let spec = json!({"spec": {"minAvailable": desired, "unhealthyPodEvictionPolicy": policy}});
        world.patch("poddisruptionbudgets", "unready", &spec).await;
        wait_status(world, "unready", [2, desired, 0]).await;
        assert_eq!([evict(world, pod).await, evict(world, &pods[2]).await], [200, 429], "{policy}");
    }
}

pub(super) async fn two_budgets_refuse_and_a_pending_pod_needs_none(world: &World) {
    let pod = &serve(world, "twice", 1).await[0];
    for budget in ["twice-a", "twice-b"] {
        add_budget(world, budget, "twice", json!({"minAvailable": 0})).await;
        wait_status(world, budget, [1, 0, 1]).await;
    }
    assert_eq!(evict(world, pod).await, 500);
    world.patch("deployments", "twice", &json!({"spec": {"replicas": 2}})).await;
    let pods = wait_bound(world, "twice", 2).await;
    assert_eq!(evict(world, pods.iter().map(name).find(|it| it != pod).unwrap()).await, 200);
}
