//! The manual's paths for Cluster API, from its commands to a pod on a new node.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{Component, ControlPlane, Tool};

use super::{helm, stop};
use crate::{
    harness::*,
    providers::cluster_api::fleet::{Crds, Fleet},
};

const CLASS: Class = Class("karpenter.cluster.x-k8s.io", "ClusterAPINodeClass");
/// What a reader would replace in the manual's commands.
const REPLACED: [(&str, &str); 3] =
    [("aws://", "test://"), ("AWSMachine", "TestMachine"), ("namespace joiner", "namespace nodes")];

async fn follow(page: &str, heading: &str, workload: &World, management: &Path) {
    follow_with(&REPLACED, page, heading, workload, management).await;
}

/// Runs the first `sh` block after `heading`, with `KUBECONFIG` naming the workload cluster.
pub(super) async fn follow_with(
    replaced: &[(&str, &str)],
    page: &str,
    heading: &str,
    workload: &World,
    management: &Path,
) {
    let page = fs::read_to_string(workspace().join(page)).unwrap();
    let block = page.split_once(heading).unwrap().1.split_once("```sh\n").unwrap().1;
    let script = block.split_once("```").unwrap().0.to_owned();
    let script = replaced.iter().fold(script, |script, (from, to)| script.replace(from, to));
    let (home, program) = (tempfile::tempdir().unwrap(), Tool::Helm.locate().await.unwrap());
    for folder in ["charts", "examples"] {
        symlink(workspace().join(folder), home.path().join(folder)).unwrap();
    }
    symlink(management, home.path().join("management.kubeconfig")).unwrap();
    let path = path_with([workload.plane.kubectl(), &program].map(|it| it.parent().unwrap()));
    let mut sh = Command::new("/bin/sh");
    sh.args(["-e", "-c", &script]).current_dir(home.path()).env_clear().env("HOME", home.path());
    sh.env("PATH", path).env("KUBECONFIG", workload.plane.kubeconfig());
    let printed = finish(sh).await;
    assert!(printed.is_success, "{script}\n{printed:?}");
}

/// The pod `web` and its Node, once it runs on a Machine made from `template`.
async fn runs_on(world: &World, fleet: &Fleet, template: &str) -> Value {
    let origin = "/metadata/annotations/cluster.x-k8s.io~1cloned-from-name";
    let server = fleet.wait_for("TestMachine", |it| text(it, origin) == template).await;
    world.wait_all("pods", 1, |it| is_running(it) && it["spec"]["nodeName"] == name(&server)).await;
    world.wait_all("nodeclaims", 1, |it| is_true(it, "Initialized")).await;
    world.get("nodes", name(&server)).await
}

#[tokio::test]
async fn the_readme_leads_from_a_cluster_api_cluster_to_a_pod_on_a_new_node() {
    let enforced = "--enable-admission-plugins=OwnerReferencesPermissionEnforcement";
    let plane = World::plane().scheduler().flag(Component::ApiServer, enforced);
    let fleet = Fleet::start(Crds::Upstream, plane, None).await;
    let world = &fleet.world;
    fleet.add("prod-md-0", json!({})).await;
    let _kubelet = world.spawn("joiner-kwok --disable-leader-election").await;
    follow("README.md", "## With Cluster API", world, world.plane.kubeconfig()).await;

    // Each controller gets an account of its own, so that none can use another's rights.
    world.install("--reuse-values --set mode=separate,ownerReferencesEnforced=true").await;
    let deployments = world.installed("deployments").await;
    let mut processes = join_all(deployments.iter().map(|it| world.play(it, command))).await;
    let node = runs_on(world, &fleet, "prod-md-0").await;
    assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/zone"], "rack-1");
    assert_eq!(taint_keys(&node), [] as [&str; 0]);
    let events = world.list("events").await;
    assert!(events.iter().all(|it| it["reason"] != "UnregisteredTaintMissing"), "{events:?}");
    world.wait_true("clusterapinodeclasses", "default", "DeploymentsUsable").await;

    // An edit of the class makes Joiner check for drift now, and not within five minutes.
    fleet
        .add_template("TestMachineTemplate", "newer", json!({"cpu": "2", "memory": "8Gi"}))
        .await
        .unwrap();
    let newer = json!({"spec": {"template": {"spec": {"infrastructureRef": {"name": "newer"}}}}});
    fleet.patch("MachineDeployment", "prod-md-0", newer).await.unwrap();
    let mut edits = 0;
    until("the claim to drift", async || {
        edits += 1;
        let unrelated = json!({"key": format!("edit-{edits}"), "operator": "DoesNotExist"});
        let spec = json!({"scalableResourceSelector": {"matchExpressions": [unrelated]}});
        world.patch("clusterapinodeclasses", "default", &json!({"spec": spec})).await;
        let has_drifted = async || {
            let claims = world.list("nodeclaims").await;
            let reason = "InfrastructureTemplateDrifted";
            fleet.started().len() > 1
                || claims.iter().any(|it| condition(it, "Drifted")["reason"] == reason)
        };
        testbed::eventually("drift", std::time::Duration::from_secs(10), has_drifted).await
    })
    .await;
    runs_on(world, &fleet, "newer").await;

    world.delete("nodepools", "default").await;
    world.wait_none("nodeclaims").await;
    world.wait_none("nodes").await;
    fleet.wait_empty().await;
    assert_eq!(fleet.started().len(), 2);
    stop(&mut processes).await;
}

#[tokio::test]
async fn a_separate_cluster_api_management_cluster_needs_only_the_charts_role() {
    let world = World::start().await;
    let tokens = [
        "--controllers=serviceaccount-token-controller",
        "--service-account-private-key-file=server.key",
    ];
    let plane = (tokens.into_iter())
        .fold(ControlPlane::builder(), |it, flag| it.flag(Component::ControllerManager, flag));
    let fleet = Fleet::start(Crds::Own("v1beta2"), plane, Some(&world)).await;
    fleet.add("cheap", json!({"stuck": "the quota is used up"})).await;
    fleet
        .add_template("TestMachineTemplate", "plain", json!({"cpu": "4", "memory": "8Gi"}))
        .await
        .unwrap();
    fleet.add_template("PlainConfigTemplate", "plain", json!({})).await.unwrap();
    fleet.add_deployment("plain", "PlainConfigTemplate").await.unwrap();
    let management = fleet.world.plane.kubeconfig();
    follow("docs/cluster-api.md", "## A separate management cluster", &world, management).await;

    let [deployment] = &world.installed("deployments").await[..] else { panic!("not one") };
    let secret = text(deployment, "/spec/template/spec/volumes/0/secret/secretName");
    let decoded = "--output=go-template={{.data.value|base64decode}}";
    let mounted = world.plane.dir().join("mounted");
    fs::write(&mounted, world.kubectl(&format!("get secret {secret} {decoded}")).await).unwrap();
    let play = async |flags: &str| {
        let path = mounted.to_str().unwrap();
        let adapt = |line: &str| {
            let line = line.replace("/etc/joiner/management/value", path);
            command(&format!("{line} --min-drain-time=0s {flags}"))
        };
        world.play(deployment, adapt).await
    };
    let mut joiner = play("").await;
    let class = json!({"metadata": {"name": "default"}, "spec": {"scalableResourceSelector": {}}});
    world
        .create(&with(
            class,
            json!({"apiVersion": format!("{}/v1alpha1", CLASS.0), "kind": CLASS.1}),
        ))
        .await;
    let says = async |resource, name, kind, words: &str| {
        let has = |it: &Value| {
            condition(it, kind)["message"].as_str().is_some_and(|it| it.contains(words))
        };
        world.wait_for(resource, name, words, has).await;
    };
    world.create(&V1.claim("stuck", CLASS)).await;
    says("nodeclaims", "stuck", "Launched", "InfrastructureReady is False: the quota is used up")
        .await;
    // The role covers only the kinds that the chart was told of.
    says(
        "clusterapinodeclasses",
        "default",
        "DeploymentsUsable",
        "plain: cannot watch plainconfigtemplates",
    )
    .await;
    assert!(joiner.terminate().await.unwrap().success());

    let values = "provider=cluster-api,clusterAPI.cluster=default/prod,clusterAPI.providerIDPrefix=test://,\
                  clusterAPI.managementAccount=true,clusterAPI.infrastructureKinds={TestMachine},\
                  clusterAPI.bootstrapKinds={KubeadmConfig,PlainConfig}";
    let line = format!("template joiner --show-only templates/management.yaml --set {values}");
    fleet.world.plane.apply(&helm(&line, None).await.out).await.unwrap();

    let mut joiner = play("").await;
    let _kubelet = world.spawn("joiner-kwok --disable-leader-election").await;
    let plain = [one_of("node.kubernetes.io/instance-type", &["plain"])];
    let spec = json!({"spec": {"taints": [taint("team")], "requirements": plain}});
    world.create(&with(V1.claim("plain", CLASS), spec)).await;
    let claim = world.wait_true("nodeclaims", "plain", "Initialized").await;
    assert_eq!(taint_keys(&world.get("nodes", text(&claim, "/status/nodeName")).await), ["team"]);
    says("clusterapinodeclasses", "default", "KubeletConfigured", "bootstrap config of plain")
        .await;
    assert!(joiner.terminate().await.unwrap().success());

    // The Machine that never provisions is deleted, and the next claim takes the dearer type.
    let _joiner = play("--launch-timeout=20s").await;
    world.wait_gone("nodeclaims", "stuck").await;
    world.create(&V1.claim("next", CLASS)).await;
    let offering = "/metadata/annotations/joiner~1offering";
    let next =
        world.wait_for("nodeclaims", "next", "to launch", |it| it.pointer(offering).is_some());
    let next = next.await;
    assert!(text(&next, offering).contains("plain"), "{next}");
    world.delete_all("nodeclaims").await;
    world.wait_none("nodeclaims").await;
    fleet.wait_empty().await;
}
