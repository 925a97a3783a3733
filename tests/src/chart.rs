//! The Helm chart, installed with Helm. No kubelet runs its pods, so the test starts each
//! Deployment's command itself, with a token of that Deployment's ServiceAccount.

mod accounts;
mod aws;
mod cluster_api;
mod crds;
mod flows;
mod takeover;
mod values;

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{Component, Tool};

use self::accounts::Audit;
use crate::{harness::*, lifecycle::run_lifecycle};

const NAMESPACE: &str = "nodes";
const TIMERS: &str = "flags.gc-interval=300ms,flags.gc-grace=1s,flags.min-drain-time=0s,\
                      flags.batch-idle-duration=100ms,flags.min-empty-time=0s,\
                      flags.leader-election-lease-duration=30s";

/// Runs Helm on the chart.
async fn helm(line: &str, world: Option<&World>) -> Printed {
    run_helm(&format!("{line} charts/joiner"), world).await
}

/// Runs Helm in the release's namespace, away from the user's settings and cluster.
async fn run_helm(line: &str, world: Option<&World>) -> Printed {
    let home = tempfile::tempdir().unwrap();
    let mut helm = Command::new(Tool::Helm.locate().await.unwrap());
    helm.args(line.split_whitespace()).args(["--namespace", NAMESPACE]).current_dir(workspace());
    let kubeconfig = world.map_or("/dev/null".as_ref(), |world| world.plane.kubeconfig());
    helm.env_clear().env("HOME", home.path()).env("KUBECONFIG", kubeconfig);
    finish(helm).await
}

impl World {
    async fn install(&self, values: &str) {
        let line = format!("upgrade --install joiner --set {TIMERS} {values}");
        let printed = helm(&line, Some(self)).await;
        assert!(printed.is_success, "{printed:?}");
    }

    /// Runs kubectl in the release's namespace.
    async fn kubectl(&self, line: &str) -> String {
        let mut kubectl = Command::new(self.plane.kubectl());
        kubectl.env_clear().env("HOME", self.plane.dir());
        kubectl.arg("--kubeconfig").arg(self.plane.kubeconfig()).args(["--namespace", NAMESPACE]);
        kubectl.args(line.split_whitespace());
        let printed = finish(kubectl).await;
        assert!(printed.is_success, "{printed:?}");
        printed.out
    }

    async fn installed(&self, resources: &str) -> Vec<Value> {
        let list = self.kubectl(&format!("get {resources} --output=json")).await;
        items(&serde_json::from_str(&list).unwrap(), "/items").to_vec()
    }

    /// Starts the command of `deployment`'s pod, as changed by `adapt`.
    async fn play(&self, deployment: &Value, adapt: impl Fn(&str) -> Command) -> Running {
        let (line, kubeconfig) = self.as_in_pod(deployment).await;
        self.spawn_command(adapt(&line), &kubeconfig).await
    }
}

async fn stop(processes: &mut [Running]) {
    for process in processes {
        assert!(process.terminate().await.unwrap().success());
        assert!(!process.log().contains("forbidden"), "{}", process.log());
    }
}

#[tokio::test]
async fn each_binary_does_its_work_with_the_permissions_that_the_chart_grants() {
    let audit = Audit::new();
    let plane = audit
        .flags()
        .into_iter()
        .chain(["--enable-admission-plugins=OwnerReferencesPermissionEnforcement".into()])
        .fold(World::plane(), |plane, flag| plane.flag(Component::ApiServer, flag));
    let world = World::on(plane.controller_manager().scheduler()).await;
    let strict =
        json!({"name": NAMESPACE, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}});
    world.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": strict})).await;

    world.plane.apply(&finish(command("joiner crds --optional")).await.out).await.unwrap();
    let values = "provider=kwok,mode=separate,ownerReferencesEnforced=true,flags.kwok-heartbeat=2s";
    world.install(&format!("--set {values}")).await;
    let deployments = world.installed("deployments").await;
    assert_eq!(deployments.len(), controllers::Controller::ALL.len());
    let mut processes = join_all(deployments.iter().map(|it| world.play(it, command))).await;
    join_all(VERSIONS.map(|version| run_lifecycle(&world, &processes, version))).await;
    flows::all(&world).await;
    // Pod Security admitted Joiner's own pods, and none went to a simulated node.
    let pods = world.installed("pods").await;
    assert_eq!(pods.len(), 2 * deployments.len());
    assert!(pods.iter().all(|pod| pod["spec"]["nodeName"].is_null()));
    stop(&mut processes).await;
    audit.assert_nothing_refused();
    audit.assert_writes_were_needed(&world).await;

    one_process_with_a_script(&world).await;
    audit.assert_nothing_refused();
    accounts::a_missing_permission_is_named(&world).await;
}

async fn one_process_with_a_script(world: &World) {
    let script = "--set-file exec.script=examples/exec/provider.sh";
    world.install(&format!("--set provider=exec,exec.envSecret=keys {script}")).await;
    let [deployment] = &world.installed("deployments").await[..] else { panic!("not one") };
    let (script, cloud) = (world.plane.dir().join("provider"), tempfile::tempdir().unwrap());
    let stored = world.kubectl("get configmap joiner-script --output=jsonpath={.data.provider}");
    fs::write(&script, stored.await).unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o555)).unwrap();
    // The script needs the first key. Joiner would not start if it read one of the others.
    let secret = [("CLOUD_DIR", cloud.path().to_str().unwrap()), ("CONTEXT", "eu"), ("API", "v2")];
    let prefix = deployment.pointer("/spec/template/spec/containers/0/envFrom/0/prefix");
    let prefix = prefix.and_then(Value::as_str).unwrap_or_default();
    let mounted = |line: &str| {
        let mut command =
            command(&line.replace("/etc/joiner/script/provider", script.to_str().unwrap()));
        command.envs(secret.map(|(key, value)| (format!("{prefix}{key}"), value)));
        command
    };
    let process = world.play(deployment, mounted).await;

    let class = json!({"apiVersion": "joiner.internal/v1alpha1", "kind": "ExecNodeClass", "metadata": {"name": "default"}});
    world.create(&with(class, json!({"spec": {"image": "any"}}))).await;
    let pool = V1.pool("scripted", Class("joiner.internal", "ExecNodeClass"));
    world.create(&with(pool, json!({"spec": {"replicas": 1}}))).await;
    let claim = &world.wait_all("nodeclaims", 1, |claim| is_true(claim, "Launched")).await[0];
    assert!(fs::read_dir(cloud.path()).unwrap().next().is_some(), "the script lacks CLOUD_DIR");
    world.create(&booted("scripted", text(claim, "/status/providerID"))).await;
    world.wait_true("nodeclaims", name(claim), "Initialized").await;
    world.patch("nodepools", "scripted", &json!({"spec": {"replicas": 0}})).await;
    world.wait_none("nodeclaims").await;
    stop(&mut [process]).await;
}
