//! Starts a real kubelet from the settings that the AWS provider puts into AL2023's user data.
//!
//! kubeadm stands in for nodeadm. It brings the credentials, and the settings are laid over its own.

use anyhow::{Context, Result, ensure};
use lifecycle_core::{Effect, Labels, Taint};
use serde_json::{Value, json};

use super::{
    manual::join_by_hand,
    site::{Site, until},
};

const NAME: &str = "al2023";
const DROP_INS: &str = "/etc/kubernetes/kubelet.d";

fn kubelet_settings() -> Value {
    json!({
        "clusterDNS": ["203.0.113.53"],
        "cpuCFSQuota": false,
        "evictionHard": {"memory.available": "10Mi"},
        "evictionMaxPodGracePeriod": 45,
        "evictionSoft": {"memory.available": "20Mi"},
        "evictionSoftGracePeriod": {"memory.available": "1m30s"},
        "imageGCHighThresholdPercent": 100,
        "imageGCLowThresholdPercent": 70,
        "kubeReserved": {"cpu": "70m", "memory": "574Mi"},
        "maxPods": 17,
        "podsPerCore": 40,
        "systemReserved": {"cpu": "30m"},
    })
}

/// Whether `whole` has every field of `part`.
fn has(whole: &Value, part: &Value) -> bool {
    match part.as_object() {
        Some(fields) => fields.iter().all(|(key, value)| has(&whole[key], value)),
        None => whole == part,
    }
}

pub(super) async fn kubelet(site: &Site) -> Result<()> {
    let class = json!({
        "amiSelectorTerms": [{"alias": "al2023@latest"}],
        "subnetSelectorTerms": [{"id": "subnet-0a"}],
        "securityGroupSelectorTerms": [{"id": "sg-0a"}],
        "role": "node",
        "kubelet": kubelet_settings(),
    });
    let labels: Labels =
        [("karpenter.sh/capacity-type", "spot"), ("team", "a")].into_iter().collect();
    let mut dedicated = Taint::new("example.com/dedicated", Effect::NoSchedule);
    dedicated.value = "web".into();
    let taints = [Taint::new("karpenter.sh/unregistered", Effect::NoExecute), dedicated];
    let generated = provider_aws::node_config(&class, &labels, &taints, 17, None)?;
    let generated = &generated["spec"]["kubelet"];

    let mut drop_in = generated["config"].clone();
    drop_in["apiVersion"] = "kubelet.config.k8s.io/v1beta1".into();
    drop_in["kind"] = "KubeletConfiguration".into();
    let mut flags = vec![json!({"name": "config-dir", "value": DROP_INS})];
    for flag in generated["flags"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        let (name, value) = flag.trim_start_matches('-').split_once('=').context("a bare flag")?;
        // On AL2023, systemd takes the quotes off.
        flags.push(json!({"name": name, "value": value.trim_matches('"')}));
    }
    let host = site.cluster.boot(NAME).await?;
    let write = format!("mkdir {DROP_INS}; cat >{DROP_INS}/40-nodeadm.conf");
    host.run_with(&write, &drop_in.to_string()).await?;
    join_by_hand(site, &host, json!({"kubeletExtraArgs": flags})).await?;

    let path = format!("/api/v1/nodes/{NAME}");
    let (node, running) = until("the kubelet to be Ready", async || {
        let node = site.cluster.get(&path).await?;
        let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        ensure!(
            conditions.any(|it| has(it, &json!({"type": "Ready", "status": "True"}))),
            "{node}"
        );
        Ok((node, site.cluster.get(&format!("{path}/proxy/configz")).await?))
    })
    .await?;
    // A kubelet only logs a field that it does not know, and leaves it out of this answer.
    for wanted in [&generated["config"], &kubelet_settings()] {
        ensure!(has(&running["kubeletconfig"], wanted), "it runs with {running}, not {wanted}");
    }
    ensure!(has(&node["metadata"]["labels"], &json!(labels)), "labels are missing from {node}");
    let held: Vec<Taint> = serde_json::from_value(node["spec"]["taints"].clone())?;
    ensure!(taints.iter().all(|it| held.contains(it)), "taints are missing from {node}");
    let cpus: u64 = node["status"]["capacity"]["cpu"].as_str().unwrap_or_default().parse()?;
    let allocatable = json!({"cpu": format!("{}m", cpus * 1000 - 100), "pods": "17"});
    ensure!(has(&node["status"]["allocatable"], &allocatable), "{node} lacks {allocatable}");

    drop(host);
    site.cluster.kubectl(&["delete", "node", NAME], "").await.map(drop)
}
