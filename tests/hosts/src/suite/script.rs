//! The SSH provider without Joiner: calls that overlap, are killed, or meet a bad host.

use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt, path::Path, slice};

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};
use hosts::{Host, output};
use serde_json::{Value, json};

use super::site::{Site, refused, until};

const NOT_FOUND: &str = r#"{"error": "NotFound"}"#;
const NO_CAPACITY: &str = r#"{"error": "InsufficientCapacity"}"#;

/// An input that serves every verb.
pub(super) fn claim(uid: &str, kind: &str) -> Value {
    json!({
        "clusterID": "test", "claimUID": uid, "claimName": uid,
        "instanceType": kind, "zone": "", "capacityType": "on-demand",
    })
}

/// How many hosts of a type the catalogue says are left.
pub(super) async fn remaining(site: &Site, kind: &str) -> Result<Value> {
    let types = site.call("instance-types", &json!({})).await?;
    let found = types.as_array().into_iter().flatten().find(|it| it["name"] == kind);
    Ok(found.map(|it| it["offerings"][0]["remaining"].clone()).unwrap_or_default())
}

/// Replaces a program, or a link to one, with a shell script.
pub(super) fn wrap(program: &Path, script: &str) -> Result<()> {
    fs::remove_file(program).ok();
    fs::write(program, format!("#!/bin/sh\n{script}\n"))?;
    Ok(fs::set_permissions(program, fs::Permissions::from_mode(0o755))?)
}

async fn appears(file: &Path) -> Result<()> {
    until(&file.display().to_string(), async || Ok(fs::metadata(file).map(drop)?)).await
}

/// Ends with the record in place.
pub(super) async fn missing_record(site: &Site, hosts: &[Host]) -> Result<()> {
    site.list(&[("any", hosts)])?;
    for verb in ["get", "list", "delete", "create"] {
        let said = refused(site.call(verb, &claim("a", "any")).await, "setup.yaml creates")?;
        ensure!(!said.contains(r#""error""#), "{verb} gave a typed error: {said}");
    }
    site.sh("kubectl apply -f providers/ssh/setup.yaml").await.map(drop)
}

pub(super) async fn conformance(site: &Site, hosts: &[Host]) -> Result<()> {
    site.list(&[("any", hosts)])?;
    site.sh("HOSTS_DIR=hosts joiner provider check --yes --provider exec \
             --exec-command providers/ssh/provider.sh")
        .await?;
    site.until_free(hosts).await
}

/// Two replicas each ask for three claims, and there are two hosts.
pub(super) async fn contention(site: &Site, hosts: &[Host]) -> Result<()> {
    site.list(&[("any", &hosts[..2])])?;
    let claims = ["b1", "b2", "b3", "b1", "b2", "b3"].map(|uid| claim(uid, "any"));
    let mut lent = BTreeSet::new();
    for reply in join_all(claims.iter().map(|it| site.call("create", it))).await {
        match reply {
            Ok(made) => drop(lent.insert(made["providerID"].as_str().unwrap_or("").to_owned())),
            refusal => drop(refused(refusal, NO_CAPACITY)?),
        }
    }
    let nodes = until("two Nodes", async || {
        let nodes = site.items("/api/v1/nodes").await?;
        ensure!(nodes.len() == 2, "there are {}", nodes.len());
        Ok(nodes)
    });
    let ids = |node: &Value| node["spec"]["providerID"].as_str().unwrap_or("").to_owned();
    let registered: BTreeSet<_> = nodes.await?.iter().map(ids).collect();
    let uids: BTreeSet<_> = lent.iter().filter_map(|id| id.rsplit('/').next()).collect();
    ensure!(lent == registered && uids.len() == 2, "{lent:?} were lent, {registered:?} joined");
    ensure!(remaining(site, "any").await? == 0, "the catalogue has hosts left");

    let winners: Vec<_> = uids.iter().map(|uid| claim(uid, "any")).collect();
    try_join_all(winners.iter().map(|it| site.call("delete", it))).await?;
    ensure!(remaining(site, "any").await? == 2, "the catalogue lacks a freed host");
    site.until_free(hosts).await
}

/// The script and its ssh are killed while kubeadm runs.
pub(super) async fn crash(site: &Site, host: &Host) -> Result<()> {
    site.list(&[("any", slice::from_ref(host))])?;
    wrap(
        &host.path("/opt/local/bin/kubeadm"),
        r#"echo "$1" >>/tmp/calls; until [ -e /tmp/go ]; do sleep 0.1; done
           exec /opt/node/kubeadm "$@""#,
    )?;
    let input = claim("c", "any");
    let script = format!("echo '{input}' | HOSTS_DIR=hosts providers/ssh/provider.sh create");
    let first = site.spawn("killed-create", &script)?;
    appears(&host.path("/tmp/calls")).await?;
    drop(first);

    let found = site.call("get", &input).await?;
    ensure!(found["state"] == "creating" && found["providerID"].is_null(), "get gave {found}");
    fs::write(host.path("/tmp/go"), "")?;
    let made = site.call("create", &input).await?;
    let calls = fs::read_to_string(host.path("/tmp/calls"))?;
    ensure!(made["state"] == "running" && calls == "join\n", "{made} after {calls:?}");
    site.call("delete", &input).await?;
    site.until_free(slice::from_ref(host)).await
}

/// A join that fails is cleaned up and tried again, until Joiner gives up and the host is tried last.
pub(super) async fn failed_join(site: &Site, host: &Host) -> Result<()> {
    site.list(&[("any", slice::from_ref(host))])?;
    let kubeadm = host.path("/opt/local/bin/kubeadm");
    let pass_on = r#"exec /opt/node/kubeadm "$@""#;
    let fail = r#"echo "$1" >>/tmp/tries; [ "$1" != join ] || { echo "swap is on"; exit 1; }"#;
    wrap(&kubeadm, &format!("{fail}\n{pass_on}"))?;
    let mut input = claim("j", "any");
    for _ in 0..2 {
        refused(site.call("create", &input).await, "kubeadm join failed: swap is on")?;
    }
    input["reason"] = json!("NotLaunched");
    site.call("delete", &input).await?;
    let tries = fs::read_to_string(host.path("/tmp/tries"))?;
    ensure!(tries == "join\nreset\njoin\nreset\n", "kubeadm was asked to {tries:?}");
    ensure!(!host.path("/var/lib/joiner/join.json").exists(), "the token is still on the host");
    refused(site.call("get", &input).await, NOT_FOUND)?;
    let record = site.record(host).await?;
    ensure!(record["state"] == "failed" && remaining(site, "any").await? == 1, "{record}");

    wrap(&kubeadm, pass_on)?;
    output(site.provider(&["release", host.name()]), "").await?;
    site.until_free(slice::from_ref(host)).await
}

/// One replica has written the record and is about to log in, when another deletes the claim.
pub(super) async fn late_create(site: &Site, host: &Host) -> Result<()> {
    site.list(&[("any", slice::from_ref(host))])?;
    let kubectl = site.home.join("bin/kubectl");
    wrap(
        &kubectl,
        r#"if [ "$1" = create ]; then touch ~/paused; until [ -e ~/go ]; do sleep 0.1; done; fi
           PATH=${PATH#*:} exec kubectl "$@""#,
    )?;
    let input = claim("d", "any");
    let (created, deleted) = tokio::join!(site.call("create", &input), async {
        appears(&site.home.join("paused")).await?;
        let deleted = site.call("delete", &input).await;
        fs::write(site.home.join("go"), "")?;
        deleted
    });
    fs::remove_file(kubectl)?;
    deleted?;
    refused(created, "the claim has ended")?;
    site.is_reset(host).await?;
    refused(site.call("get", &input).await, NOT_FOUND).map(drop)
}

pub(super) async fn host_key(site: &Site, hosts: &[Host]) -> Result<()> {
    site.list(&[("any", &hosts[..2])])?;
    // The first host is known with the second one's key, and the second is not known.
    let [first, second] = [0, 1].map(|at| hosts[at].address().to_string());
    fs::write(
        site.home.join("hosts/known_hosts"),
        hosts[1].known_host()?.replace(&second, &first),
    )?;
    let said = refused(site.call("create", &claim("e", "any")).await, NO_CAPACITY)?;
    ensure!(said.matches("Host key verification failed").count() == 2, "it said: {said}");
    site.until_free(hosts).await
}

pub(super) async fn text(site: &Site, host: &Host) -> Result<()> {
    site.list(&[("any", slice::from_ref(host))])?;
    let text = "'\"$(touch evaluated)`touch evaluated`\ntouch evaluated \\(1) #";
    let with = |fields: &[(&str, Value)]| {
        let mut input = claim("f", "any");
        fields.iter().for_each(|(key, value)| input[key] = value.clone());
        input
    };
    for (field, value, words) in [
        ("claimUID", json!(text), "is not a UID"),
        ("registerLabels", json!({"a": text}), "neither a label nor a taint"),
        ("registerTaints", json!([{"key": text, "effect": "NoSchedule"}]), "neither a label"),
        ("instanceType", json!(text), NO_CAPACITY),
    ] {
        refused(site.call("create", &with(&[(field, value)])).await, words)?;
    }
    let class = json!({"spec": {"ignorePreflightErrors": [text]}});
    let input =
        with(&[("claimName", json!(text)), ("clusterID", json!(text)), ("nodeClass", class)]);
    let made = site.call("create", &input).await?;
    ensure!(made["clusterID"] == text, "create gave {made}");
    output(site.provider(&["status"]), "").await?;
    site.call("delete", &input).await?;
    let found = site.sh("find /run/sandbox -name evaluated 2>/dev/null || :").await?;
    ensure!(found.is_empty(), "a shell made {found}");
    site.until_free(slice::from_ref(host)).await
}

/// A lent host that does not answer keeps its claim for as long as its Node is Ready.
pub(super) async fn unreachable(site: &Site, host: &mut Host) -> Result<()> {
    site.list(&[("any", slice::from_ref(host))])?;
    let input = claim("g", "any");
    site.call("create", &input).await?;
    let node = format!("node/{}", host.name());
    site.sh(&format!(
        "kubectl wait {node} --for create --timeout 3m
                      kubectl wait {node} --for condition=Ready --timeout 3m"
    ))
    .await?;
    host.run("mv /root/.ssh /root/.ssh-away").await?;
    let mut hasty = site.provider(&["delete"]);
    hasty.env("HOSTS_GIVE_UP_SECONDS", "0");
    refused(output(hasty, &input.to_string()).await, "whose Node is Ready")?;
    host.run("mv /root/.ssh-away /root/.ssh").await?;

    host.kill();
    site.sh(&format!("kubectl delete {node}")).await?;
    refused(site.call("delete", &input).await, "will give up after 300 seconds")?;
    let found = site.call("get", &input).await?;
    ensure!(found["state"] == "terminating", "get gave {found}");
    host.power_on().await?;
    site.call("delete", &input).await?;
    site.until_free(slice::from_ref(host)).await
}
