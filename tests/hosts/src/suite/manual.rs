//! Runs the commands that the README and docs/hosts.md show for real hosts.

use std::{env, fs, process::Command, slice};

use anyhow::{Context, Result, ensure};
use hosts::{Cluster, Host, output};
use serde_json::{Value, json};

use super::{
    pool::{Pool, host_of, notes, until_running},
    script::{claim, remaining},
    site::{Site, refused, until},
    workspace,
};

const PAGE: &str = "docs/hosts.md";
const IMAGE: &str = "registry.example.com/joiner:0.1.0-ssh";

/// The `sh` block whose comment leaves it to this suite under `name`.
fn block(page: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(workspace().join(page))?;
    let start = format!("<!-- test: skip, cargo xtask hosts runs it as {name} -->\n```sh\n");
    let block = text.split_once(&start).and_then(|(_, rest)| rest.split_once("\n```"));
    Ok(block.with_context(|| format!("{page} has no block {name}"))?.0.into())
}

/// From a list of hosts to a pod on a new node, with Joiner outside the cluster.
pub(super) async fn readme(site: &Site, hosts: &[Host]) -> Result<()> {
    site.sh("rm -rf hosts").await?;
    let mut terminal = site.spawn("readme", &block("README.md", "start")?)?;
    let status = until("the commands to end", async || terminal.try_wait()?.context("they run"));
    ensure!(status.await?.success(), "{}", terminal.log());

    let pods = site.items("/api/v1/namespaces/default/pods?labelSelector=app=web").await?;
    let node = pods.first().map(|pod| &pod["spec"]["nodeName"]).context("there is no pod")?;
    let host = hosts.iter().find(|it| node == it.name()).context("it is on none of the hosts")?;
    host.run("busybox ps -o args | grep -x 'sleep 86400'").await?;

    site.sh("kubectl delete deployment web --cascade=orphan
             kubectl delete replicaset -l app=web --cascade=orphan
             kubectl delete pod -l app=web --now
             kubectl delete nodepool hosts")
        .await?;
    site.until_free(hosts).await?;
    let claims = Pool::named(site, "hosts");
    until("the claim to be gone", async || {
        claims.claims().await?.is_empty().then_some(()).context("no")
    })
    .await
}

/// Joins a host as its owner would without Joiner. `registration` is kubeadm's `nodeRegistration`.
pub(super) async fn join_by_hand(site: &Site, host: &Host, registration: Value) -> Result<()> {
    let token = site.sh(r#"kubeadm token create --kubeconfig "$KUBECONFIG""#).await?;
    let config = json!({
        "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "JoinConfiguration",
        "discovery": {"bootstrapToken": {
            "apiServerEndpoint": Cluster::ENDPOINT, "token": token.trim(), "unsafeSkipCAVerification": true,
        }},
        "nodeRegistration": registration,
    });
    let join = "cat >/tmp/join.json; kubeadm join --config /tmp/join.json";
    host.run_with(join, &config.to_string()).await.map(drop)
}

/// Installs the chart on `system`, which stands for a node of the control plane.
pub(super) async fn chart(site: &Site, system: &Host, types: &[(&str, &[Host])]) -> Result<()> {
    let taint = json!({"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"});
    join_by_hand(site, system, json!({"taints": [taint]})).await?;
    let archive = site.home.join("joiner.tar");
    let mut assemble = Command::new(env::current_exe()?);
    assemble.args(["image", "--ssh", "--name", IMAGE, "--binaries=bin", "--output"]).arg(&archive);
    assemble.current_dir(&site.home);
    output(assemble, "").await?;
    system.import(&archive).await?;
    fs::remove_file(archive)?;

    site.list(types)?;
    let timers = json!({
        "flags": {"node-repair": true, "repair-toleration": "5s", "registration-timeout": "30s", "min-consolidate-after": "2s"},
        "env": [{"name": "HOSTS_GIVE_UP_SECONDS", "value": "5"}],
    });
    fs::write(site.home.join("timers.json"), timers.to_string())?;
    site.sh(&format!("{} --values timers.json", block(PAGE, "install")?)).await?;
    // The scenarios bring their own pools.
    site.sh("kubectl rollout status -n joiner deployment/joiner --timeout 3m
             kubectl delete nodepool hosts")
        .await?;
    let running = system.run("busybox pidof joiner").await?;
    ensure!(running.split_whitespace().count() == 2, "Joiner's processes are {running:?}");
    Ok(())
}

/// A listed host that is already a Node is left alone, until its owner hands it over.
pub(super) async fn move_over(site: &Site, host: &Host) -> Result<()> {
    let label = json!({"name": "node-labels", "value": "node.kubernetes.io/instance-type=old"});
    join_by_hand(site, host, json!({"kubeletExtraArgs": [label]})).await?;
    Pool::named(site, "old").deploy("old", 1, "500m").await?;
    until_running(host, "old", 1).await?;
    let pool = Pool::create(site, "old").await?;
    ensure!(remaining(site, "old").await? == 0, "the catalogue offers a Node that is in use");
    refused(site.call("create", &claim("i", "old")).await, "InsufficientCapacity")?;

    // ssh finds its files through /etc/passwd, whatever HOME is.
    let ssh = r#"ssh() { command ssh -F /dev/null -i ~/.ssh/id_ed25519 \
        -o "UserKnownHostsFile=$HOME/.ssh/known_hosts" "$@"; }"#;
    site.sh(&format!("{ssh}\n{}", block(PAGE, "move")?)).await?;
    let claim = pool.only_claim(&Value::Null).await?;
    host_of(&claim, slice::from_ref(host))?;
    until_running(host, "old", 1).await?;
    let life = notes(host, "old").0;
    ensure!(life == ["started", "stopping", "stopped", "started"], "the processes noted {life:?}");
    Ok(())
}

pub(super) async fn release(site: &Site, host: &Host) -> Result<()> {
    let printed = site.sh(&block(PAGE, "release")?).await?;
    let is_shown =
        |line: &str| line.starts_with(host.name()) && line.ends_with("failed: NotRegistered");
    ensure!(printed.lines().any(is_shown), "status printed:\n{printed}");
    site.until_free(slice::from_ref(host)).await
}
