//! Bottlerocket's user data: the user's TOML, with the cluster's and the class's settings on top.

use serde_json::{Value, json};
use toml::Table;

use super::{Node, invalid};
use crate::class::Problem;

/// The keys of `settings.kubernetes` that Karpenter passes on. A node does not boot with a key that
/// Bottlerocket does not know, so a class that works under Karpenter may rely on losing the others.
const KNOWN: &str = "allowed-unsafe-sysctls api-server cloud-provider cluster-certificate \
    cluster-dns-ip cluster-domain cluster-name container-log-max-files container-log-max-size \
    container-log-max-workers container-log-monitor-interval cpu-cfs-quota-enforced \
    cpu-manager-policy cpu-manager-policy-options cpu-manager-reconcile-period \
    credential-providers device-ownership-from-security-context event-burst event-qps \
    eviction-hard eviction-max-pod-grace-period eviction-soft eviction-soft-grace-period \
    hostname-override-source ids-per-pod image-gc-high-threshold-percent \
    image-gc-low-threshold-percent kube-api-burst kube-api-qps kube-reserved log-level max-pods \
    memory-manager-policy node-labels node-taints pod-pids-limit registry-burst registry-qps \
    seccomp-default server-tls-bootstrap shutdown-grace-period \
    shutdown-grace-period-for-critical-pods single-process-oom-kill static-pods system-reserved \
    topology-manager-policy topology-manager-policy-options topology-manager-scope";

/// Bottlerocket's key and value for a setting of the kubelet, if it has one.
fn setting(name: &str, value: &Value) -> Option<(&'static str, Value)> {
    let key = match name {
        "clusterDNS" => return Some(("cluster-dns-ip", value.get(0)?.clone())),
        "imageGCHighThresholdPercent" => "image-gc-high-threshold-percent",
        "imageGCLowThresholdPercent" => "image-gc-low-threshold-percent",
        "maxPods" => "max-pods",
        "systemReserved" => "system-reserved",
        "kubeReserved" => "kube-reserved",
        "evictionHard" => "eviction-hard",
        "evictionSoft" => "eviction-soft",
        "evictionSoftGracePeriod" => "eviction-soft-grace-period",
        "evictionMaxPodGracePeriod" => "eviction-max-pod-grace-period",
        "cpuCFSQuota" => "cpu-cfs-quota-enforced",
        _ => return None,
    };
    Some((key, if key.ends_with("-percent") { value.to_string().into() } else { value.clone() }))
}

fn table<'a>(parent: &'a mut Table, key: &str) -> Result<&'a mut Table, Problem> {
    let child = parent.entry(key).or_insert_with(|| Table::new().into());
    child.as_table_mut().ok_or_else(|| invalid(format_args!("{key} is not a table")))
}

fn set(table: &mut Table, key: &str, value: Value) -> Result<(), Problem> {
    table.insert(key.into(), toml::Value::try_from(value).map_err(invalid)?);
    Ok(())
}

/// From 1.46, Bottlerocket knows by itself which directories belong on the instance store.
fn knows_directories(node: &Node<'_>) -> bool {
    let named = node.image_name.split('-').find(|it| it.starts_with('v') && it.contains('.'));
    let release = node.spec.alias().map(|it| it.1).or(named).unwrap_or_default();
    let mut numbers = release.trim_start_matches('v').split('.').map(|it| it.parse::<u32>().ok());
    release == "latest" || numbers.next().flatten().zip(numbers.next().flatten()) >= Some((1, 46))
}

pub(super) fn merge(
    node: &Node<'_>,
    own: &str,
    dropped: &mut Vec<String>,
) -> Result<String, Problem> {
    let mut root: Table = own.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| own.get(..span.start)).unwrap_or_default();
        // The error's own text quotes the line, which may hold a secret.
        invalid(format_args!("line {}: {}", before.split('\n').count(), error.message()))
    })?;
    dropped.extend(root.keys().filter(|key| *key != "settings").cloned());
    root.retain(|key, _| key == "settings");
    let settings = table(&mut root, "settings")?;
    let kubernetes = table(settings, "kubernetes")?;
    kubernetes.retain(|key, _| {
        let is_known = KNOWN.split(' ').any(|it| it == key);
        dropped.extend((!is_known).then(|| format!("settings.kubernetes.{key}")));
        is_known
    });

    set(kubernetes, "cluster-name", json!(node.cluster.name))?;
    set(kubernetes, "api-server", json!(node.cluster.endpoint))?;
    set(kubernetes, "cluster-certificate", json!(node.cluster.ca_bundle))?;
    for (name, value) in &node.kubelet() {
        match setting(name, value) {
            Some((key, value)) => set(kubernetes, key, value)?,
            None => dropped.push(format!("kubelet.{name}")),
        }
    }
    let labels = table(kubernetes, "node-labels")?;
    node.labels().iter().try_for_each(|(key, value)| set(labels, key, value.into()))?;
    let mut taints = std::collections::BTreeMap::<_, Vec<_>>::new();
    for it in node.taints {
        taints.entry(&it.key).or_default().push(format!("{}:{}", it.value, it.effect.as_str()));
    }
    set(kubernetes, "node-taints", json!(taints))?;

    if node.spec.uses_instance_store() {
        let mut bind = vec!["apiclient", "ephemeral-storage", "bind"];
        if !knows_directories(node) {
            bind.extend(["--dirs", "/var/lib/containerd", "/var/lib/kubelet", "/var/log/pods"]);
        }
        let commands = json!([["apiclient", "ephemeral-storage", "init"], bind]);
        let command = json!({"commands": commands, "essential": true, "mode": "always"});
        set(table(settings, "bootstrap-commands")?, "000-mount-instance-storage", command)?;
    }
    toml::to_string(&root).map_err(invalid)
}
