//! AL2023's user data: a MIME archive with the user's parts, and then a NodeConfig for nodeadm.

use lifecycle_core::Taint;
use serde_json::{Value, json};

use super::{Node, check_size, invalid};
use crate::class::Problem;

const NODE_CONFIG: &str = "application/node.eks.aws";

pub(super) fn node_config(node: &Node<'_>) -> Value {
    let (cluster, mut config) = (node.cluster, node.kubelet());
    // A kubelet refuses a taint that has a time.
    let taints = node.taints.iter().map(|it| Taint::new(&it.key, it.effect).with_value(&it.value));
    config.insert("registerWithTaints".into(), json!(taints.collect::<Vec<_>>()));
    let labels: Vec<_> =
        node.labels().iter().map(|(key, value)| format!("{key}={value}")).collect();
    let storage = match node.spec.uses_instance_store() {
        true => json!({"strategy": "RAID0"}),
        false => json!({}),
    };
    json!({
        "apiVersion": "node.eks.aws/v1alpha1",
        "kind": "NodeConfig",
        "metadata": {},
        "spec": {
            "cluster": {
                "name": cluster.name,
                "apiServerEndpoint": cluster.endpoint,
                "certificateAuthority": cluster.ca_bundle,
                "cidr": cluster.cidr,
            },
            "containerd": {},
            "instance": {"localStorage": storage},
            "kubelet": {"config": config, "flags": [format!("--node-labels={:?}", labels.join(","))]},
        },
    })
}

fn part(content_type: &str, body: &str) -> String {
    format!("Content-Type: {content_type}\n\n{body}")
}

/// The parts of the user's data, each with its headers.
fn parts(text: &str) -> Result<Vec<String>, Problem> {
    let start = text.trim_start();
    if start.is_empty() {
        return Ok(Vec::new());
    }
    if start.starts_with("MIME-Version:") || start.starts_with("Content-Type:") {
        let archive = mailparse::parse_mail(start.as_bytes()).map_err(invalid)?;
        if archive.subparts.is_empty() {
            return Err(invalid("it is not a multipart archive that has parts"));
        }
        let parts = archive.subparts.iter().map(|it| String::from_utf8_lossy(it.raw_bytes));
        return Ok(parts.filter(|it| !it.trim().is_empty()).map(Into::into).collect());
    }
    let is_mapping = || {
        let documents = serde_saphyr::from_multiple::<Value>(text);
        documents.is_ok_and(|all| all.first().is_some_and(Value::is_object))
    };
    Ok(vec![if start.starts_with("#cloud-config") {
        part("text/cloud-config", start)
    } else if !start.starts_with("#!") && is_mapping() {
        part(NODE_CONFIG, text)
    } else {
        part("text/x-shellscript; charset=\"us-ascii\"", text)
    }])
}

/// nodeadm merges the NodeConfigs in order, so the generated one wins.
pub(super) fn merge(node: &Node<'_>, own: &str) -> Result<String, Problem> {
    // A shell takes a carriage return as part of a word.
    let own = own.replace('\r', "");
    check_size(&own)?;
    let mut parts = parts(&own)?;
    // JSON is YAML in which no text can be taken for a number or a boolean.
    parts.push(part(NODE_CONFIG, &format!("{}\n", node_config(node))));
    let mut boundary = String::from("//");
    while parts.iter().any(|it| it.contains(&format!("--{boundary}"))) {
        boundary = format!("//{}", cloudprovider::digest::digest(&format!("{boundary}{own}")));
    }
    let parts: String = parts.iter().map(|it| format!("--{boundary}\n{it}\n")).collect();
    let content_type = format!("multipart/mixed; boundary=\"{boundary}\"");
    Ok(format!("MIME-Version: 1.0\n{}--{boundary}--\n", part(&content_type, &parts)))
}
