//! A whole fleet, with a scheduler and a controller manager.

use serde_json::{Value, json};

use crate::harness::*;

const NODES: usize = 50;

fn is_new(claim: &Value) -> bool {
    claim["metadata"]["labels"]["edition"] == "2"
}

#[tokio::test(start_paused = true)]
async fn an_edit_replaces_fifty_nodes_within_every_budget_through_two_kills() {
    let world = World::in_memory_with_scheduler();
    let one_type = [one_of("node.kubernetes.io/instance-type", &["c2"])];
    let budgets = json!([{"nodes": "10%", "reasons": ["Drifted"]}]);
    let spec = json!({"template": {"spec": {"requirements": one_type}}, "disruption": {"budgets": budgets}});
    world.create(&with(V1.pool("default", SIM), json!({"spec": spec}))).await;
    world.create(&deployment("web", NODES, "1500m", json!({}))).await;
    world
        .create(&json!({
            "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"},
            "spec": {"minAvailable": NODES - 3, "selector": {"matchLabels": {"app": "web"}}},
        }))
        .await;
    let start = world.add_cloud().await;
    let mut joiner = start().await;
    world.wait_all("pods", NODES, is_running).await;
    world.wait_all("nodeclaims", NODES, |claim| is_true(claim, "Initialized")).await;

    let leaving = world.extremes("nodes", is_leaving).await;
    let claims = world.extremes("nodeclaims", |_| true).await;
    let replacements = world.extremes("nodeclaims", is_new).await;
    let serving = world.extremes("pods", is_running).await;
    let edit = json!({"spec": {"template": {"metadata": {"labels": {"edition": "2"}}}}});
    world.patch("nodepools", "default", &edit).await;
    for (goal, is_killed) in (1..=NODES).map(|it| (it, [3, 25].contains(&it))) {
        until(&format!("{goal} replacements"), async || replacements.most() >= goal).await;
        if is_killed {
            drop(joiner);
            joiner = start().await;
        }
    }
    world.wait_all("nodeclaims", NODES, is_new).await;
    world.wait_all("nodes", NODES, |node| taint_keys(node).is_empty()).await;
    world.wait_all("pods", NODES, is_running).await;
    assert_eq!(leaving.most(), 5);
    assert!(claims.most() <= NODES + 5, "{} claims", claims.most());
    assert!(serving.fewest() >= NODES - 3, "only {} pods ran", serving.fewest());

    let prompt = json!({"spec": {"disruption": {"consolidateAfter": "0s"}}});
    world.patch("nodepools", "default", &prompt).await;
    world.patch("deployments", "web", &json!({"spec": {"replicas": 0}})).await;
    world.wait_none("nodeclaims").await;
    world.wait_none("nodes").await;
}
