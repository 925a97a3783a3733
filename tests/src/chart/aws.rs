//! The README's paths for EKS, from its commands to a pod on a new node.

use futures::future::join_all;
use serde_json::json;
use testbed::aws::CLUSTER;

use super::{cluster_api::follow_with, run_helm, stop};
use crate::{aws::Eks, harness::*};

/// What a reader would replace in the manual's commands.
const REPLACED: [(&str, &str); 3] =
    [("prod", CLUSTER), ("kube-system", "nodes"), ("namespace joiner", "namespace nodes")];

#[tokio::test]
async fn the_readme_leads_from_eks_to_a_pod_on_a_new_node_with_or_without_karpenter() {
    let eks = Eks::start().await;
    let world = &eks.world;
    let follow = async |heading| {
        follow_with(&REPLACED, "README.md", heading, world, world.plane.kubeconfig()).await;
    };
    let play_all = async || {
        let deployments =
            world.installed("deployments --selector=app.kubernetes.io/name=joiner").await;
        join_all(deployments.iter().map(|it| world.play(it, |line| eks.command(line)))).await
    };
    let is_tagged = |it: &serde_json::Value| {
        it["metadata"]["annotations"]["karpenter.k8s.aws/tagged"] == "true"
    };
    follow("### Without Karpenter").await;
    // Each controller gets an account of its own, so that none can use another's rights.
    world.install("--reuse-values --set mode=separate").await;
    let mut processes = play_all().await;
    world.wait_all("pods", 1, is_running).await;
    world.wait_all("nodeclaims", 1, is_tagged).await;
    stop(&mut processes).await;
    assert!(run_helm("uninstall joiner", Some(world)).await.is_success);

    world.kubectl("create serviceaccount karpenter").await;
    world.kubectl("create deployment karpenter --image=none --replicas=0").await;
    follow("### With Karpenter").await;
    world.install("--reuse-values").await;
    let mut processes = play_all().await;
    world.create(&deployment("large", 1, "3", json!({}))).await;
    world.wait_all("pods", 2, is_running).await;
    world.delete("nodepools", "default").await;
    world.delete("ec2nodeclasses", "default").await;
    world.wait_none("nodeclaims").await;
    world.wait_none("ec2nodeclasses").await;
    assert_eq!(eks.aws.instances(), []);
    stop(&mut processes).await;
}
