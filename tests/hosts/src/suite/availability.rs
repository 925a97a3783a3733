//! A Deployment's only replica, asked without a pause while its host is replaced.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, ensure};
use hosts::BUSYBOX;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    pool::Pool,
    site::{Site, until},
};

/// It takes five seconds to start. As any server must, it goes on for a moment after it is told to
/// stop, because its clients learn of that later.
const SERVER: &str = r#"sleep 5; busybox mkdir /www; echo "$POD" >/www/index.html
trap 'sleep 3; exit' TERM
busybox httpd -f -p 8080 -h /www & wait"#;
const ENDPOINTS: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices?labelSelector=kubernetes.io/service-name=single";

/// Sends one request to a ready endpoint of the Service, as kube-proxy would, and returns the reply.
async fn ask(site: &Site) -> Result<String> {
    let slices = site.items(ENDPOINTS).await?;
    let mut all = slices.iter().flat_map(|it| it["endpoints"].as_array().into_iter().flatten());
    let ready = all.find(|it| it["conditions"]["ready"] == true).context("no endpoint is ready")?;
    let address = ready["addresses"][0].as_str().unwrap_or_default();
    let request = format!(
        r#"exec 3<>/dev/tcp/{address}/8080; printf "GET / HTTP/1.0\r\n\r\n" >&3; tail -n 1 <&3"#
    );
    let reply = site.sh(&format!("timeout 20 bash -ec '{request}'")).await?;
    ensure!(reply.starts_with("single-"), "the reply is {reply:?}");
    Ok(reply)
}

/// Goes on in the pool `drift`, which has a spare host.
pub(super) async fn single_replica(site: &Site) -> Result<()> {
    let (pool, labels) = (Pool::named(site, "drift"), json!({"app": "single"}));
    let container = json!({
        "name": "app", "image": BUSYBOX, "command": ["sh", "-c", SERVER],
        "env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5},
    });
    // The hosts route to no other host's pods.
    let pod = json!({"nodeSelector": {"node.kubernetes.io/instance-type": "drift"}, "hostNetwork": true, "containers": [container]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let named = |api_version: &str, kind: &str, spec: Value| json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "single"}, "spec": spec});
    site.apply(named("apps/v1", "Deployment", spec)).await?;
    site.apply(named("v1", "Service", json!({"selector": labels, "ports": [{"port": 8080}]})))
        .await?;
    let old = pool.only_claim(&Value::Null).await?;
    let mut servers = BTreeSet::from([until("the first reply", async || ask(site).await).await?]);

    site.sh(&format!("kubectl annotate nodeclaim {} joiner/replace=true", old["metadata"]["name"]))
        .await?;
    let mut count = 0;
    let requests = async {
        loop {
            servers.insert(ask(site).await.with_context(|| format!("request {count} failed"))?);
            count += 1;
            sleep(Duration::from_millis(100)).await;
        }
    };
    tokio::select! {
        outcome = requests => return outcome,
        outcome = pool.only_claim(&old) => drop(outcome?),
    }
    servers.insert(ask(site).await?);
    ensure!(servers.len() == 2, "{count} requests were answered by {servers:?}");
    println!("{count} requests were answered while the host was replaced");
    Ok(())
}
