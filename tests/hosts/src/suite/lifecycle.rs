//! A node's life, with Joiner in the chart's pods and real processes in the workload's.

use std::slice;

use anyhow::{Result, ensure};
use hosts::{Host, output};
use serde_json::{Value, json};

use super::{
    manual,
    pool::{CLAIMS, Pool, condition, host_of, notes, processes, until_running},
    script::{remaining, wrap},
    site::{Site, refused, until},
};

const GRACEFUL_LIFE: [&str; 3] = ["started", "stopping", "stopped"];

/// Creates a pool and a pending pod of the same name, and waits until the pod's process runs.
async fn one_pod<'a>(
    site: &'a Site,
    name: &'static str,
    hosts: &[Host],
) -> Result<(Pool<'a>, Value)> {
    let pool = Pool::create(site, name).await?;
    pool.deploy(name, 1, "500m").await?;
    let claim = pool.only_claim(&Value::Null).await?;
    until_running(&hosts[host_of(&claim, hosts)?], name, 1).await?;
    Ok((pool, claim))
}

pub(super) async fn drift(site: &Site, hosts: &[Host]) -> Result<()> {
    let (pool, old) = one_pod(site, "drift", hosts).await?;
    pool.drift().await?;
    let new = pool.only_claim(&old).await?;
    let (from, to) = (&hosts[host_of(&old, hosts)?], &hosts[host_of(&new, hosts)?]);
    until_running(to, "drift", 1).await?;
    site.until_free(slice::from_ref(from)).await?;

    let node = site.cluster.get(&format!("/api/v1/nodes/{}", to.name())).await?;
    ensure!(node["metadata"]["labels"]["release"] == "2", "the new Node is {}", node["metadata"]);
    let (life, times) = notes(from, "drift");
    ensure!(life == GRACEFUL_LIFE, "the old process noted {life:?}");
    let ready = &condition(&new, "Initialized")["lastTransitionTime"];
    let ready: u64 = site.sh(&format!("date -d {ready} +%s")).await?.trim().parse()?;
    ensure!(ready <= times[1], "the pod was stopped before its new node was initialized");
    Ok(())
}

/// Goes on from [`drift`].
pub(super) async fn drain(site: &Site, hosts: &[Host]) -> Result<()> {
    let pool = Pool::named(site, "drift");
    let old = pool.only_claim(&Value::Null).await?;
    let (name, host) = (&old["metadata"]["name"], &hosts[host_of(&old, hosts)?]);
    site.sh(&format!(
        "kubectl create pdb keep-drift --selector app=drift --max-unavailable 0
         kubectl wait pdb/keep-drift --for 'jsonpath={{.status.currentHealthy}}=1' --timeout 3m
         kubectl delete nodeclaim {name} --wait=false"
    ))
    .await?;
    until("the drain to report the budget", async || {
        let events = site.items("/api/v1/events?fieldSelector=reason=FailedDraining").await?;
        let is_named = |event: &Value| event["message"].to_string().contains("keep-drift");
        ensure!(events.iter().any(is_named), "the events are {events:?}");
        Ok(())
    })
    .await?;
    let explained = site.sh(&format!("joiner explain {name}")).await?;
    ensure!(explained.contains("keep-drift"), "explain says:\n{explained}");
    let life = notes(host, "drift").0;
    ensure!(life == ["started"] && processes(host, "drift").await? == 1, "it noted {life:?}");

    site.sh("kubectl delete pdb keep-drift").await?;
    let new = pool.only_claim(&old).await?;
    let life = notes(host, "drift").0;
    ensure!(life == GRACEFUL_LIFE, "the evicted process noted {life:?}");
    until_running(&hosts[host_of(&new, hosts)?], "drift", 1).await
}

pub(super) async fn delete_first(site: &Site, host: &Host) -> Result<()> {
    let (pool, old) = one_pod(site, "solo", slice::from_ref(host)).await?;
    pool.patch(json!({"metadata": {"annotations": {"joiner/replacement": "delete-first"}}}))
        .await?;
    pool.drift().await?;
    let new = pool.only_claim(&old).await?;
    until_running(host, "solo", 1).await?;

    let node = site.cluster.get(&format!("/api/v1/nodes/{}", host.name())).await?;
    let is_new = node["spec"]["providerID"] == new["status"]["providerID"];
    ensure!(is_new && node["metadata"]["labels"]["release"] == "2", "the Node is {node}");
    let life = notes(host, "solo").0;
    ensure!(life == [&GRACEFUL_LIFE[..], &["started"]].concat(), "the processes noted {life:?}");
    Ok(())
}

pub(super) async fn consolidation(site: &Site, hosts: &[Host]) -> Result<()> {
    // A host has room for one large pod and one small one.
    let pool = Pool::create(site, "pack").await?;
    for (app, cpu) in [("large", "1200m"), ("small", "500m")] {
        pool.deploy(app, 3, cpu).await?;
        for host in hosts {
            until_running(host, app, 1).await?;
        }
    }
    site.sh("kubectl delete deployment large").await?;
    pool.patch(json!({"spec": {"disruption": {"consolidateAfter": "0s"}}})).await?;
    let kept = host_of(&pool.only_claim(&Value::Null).await?, hosts)?;
    until_running(&hosts[kept], "small", 3).await?;
    site.until_free(&hosts[..kept]).await?;
    site.until_free(&hosts[kept + 1..]).await
}

pub(super) async fn repair(site: &Site, hosts: &mut [Host]) -> Result<()> {
    let (pool, old) = one_pod(site, "repair", hosts).await?;
    let dead = host_of(&old, hosts)?;
    hosts[dead].kill();
    let new = pool.only_claim(&old).await?;
    until_running(&hosts[host_of(&new, hosts)?], "repair", 1).await?;

    let host = &mut hosts[dead];
    let record = site.record(host).await?;
    ensure!(record["state"] == "held" && record["reason"] == "Unhealthy, NotReset", "{record}");
    let release = || output(site.provider(&["release", record["name"].as_str().unwrap_or("")]), "");
    refused(release().await, "stays held")?;
    // Its kubelet comes back with its old credentials, and registers again.
    host.power_on().await?;
    let path = format!("/api/v1/nodes/{}", host.name());
    let node = until("the old Node to return", async || site.cluster.get(&path).await).await?;
    let taints = node["spec"]["taints"].to_string();
    ensure!(taints.contains("karpenter.sh/unregistered"), "pods may land on it: {taints}");
    release().await?;
    site.until_free(slice::from_ref(host)).await
}

pub(super) async fn never_joined(site: &Site, host: &Host) -> Result<()> {
    let kubelet = host.path("/opt/local/bin/kubelet");
    wrap(&kubelet, r#"exec /opt/node/kubelet "$@" --register-node=false"#)?;
    let pool = Pool::create(site, "mute").await?;
    pool.deploy("mute", 1, "500m").await?;
    let reaches = async |field: &str, value: &str| {
        until(&format!("the host's {field} to be {value}"), async || {
            let record = site.record(host).await?;
            ensure!(record[field] == value, "its record is {record}");
            Ok(())
        })
        .await
    };
    reaches("reason", "NotRegistered").await?;
    // Otherwise the host would be tried again, as the only one.
    site.sh("kubectl delete deployment/mute nodepool/mute").await?;
    reaches("state", "failed").await?;
    ensure!(remaining(site, "mute").await? == 1, "the catalogue lacks it");
    site.is_reset(host).await?;

    wrap(&kubelet, r#"exec /opt/node/kubelet "$@""#)?;
    manual::release(site, host).await
}

pub(super) async fn delete_pools(site: &Site, hosts: &[Host]) -> Result<()> {
    ensure!(!site.items(CLAIMS).await?.is_empty(), "there is nothing to delete");
    site.sh("kubectl delete nodepools --all --wait=false").await?;
    until("the claims to be gone", async || {
        let left = site.items(CLAIMS).await?.len();
        ensure!(left == 0, "{left} are left");
        Ok(())
    })
    .await?;
    site.until_free(hosts).await?;
    let log = site.sh("kubectl logs -n joiner -l app.kubernetes.io/name=joiner --tail=-1").await?;
    let refusals: Vec<_> = log.lines().filter(|line| line.contains("forbidden")).collect();
    ensure!(!log.is_empty() && refusals.is_empty(), "Joiner lacked a right: {refusals:?}");
    Ok(())
}
