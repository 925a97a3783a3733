//! Reads and edits the labels and taints that a bootstrap config has the kubelet register with.

use lifecycle_core::{Labels, Taint, merge};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::objects::{Reference, items, text};

/// Cluster API refuses a longer value of a kubelet argument.
const MAX_ARGUMENT: usize = 1024;
const NODE_LABELS: &str = "node-labels";
const REGISTER_WITH_TAINTS: &str = "register-with-taints";

/// The ways in which bootstrap configs hold labels and taints.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    /// kubeadm's, whose kubelet arguments are a map in v1beta1 and a list since.
    Kubeadm { has_map: bool },
    /// That of k3s and RKE2.
    AgentConfig,
}

impl Format {
    /// `None` for a kind whose format Joiner does not know.
    pub(crate) fn of(template: &Reference, api_version: &str) -> Option<Self> {
        match template.cloned_kind() {
            "KubeadmConfig" => Some(Self::Kubeadm { has_map: api_version.ends_with("/v1beta1") }),
            "KThreesConfig" | "RKE2Config" => Some(Self::AgentConfig),
            _ => None,
        }
    }

    /// The labels and taints that `spec` sets by itself. They may hold placeholders of cloud-init.
    pub(crate) fn read(self, spec: &Value) -> (Labels, Vec<Taint>) {
        let (labels, taints) = match self {
            Self::Kubeadm { .. } => {
                let node = &spec["joinConfiguration"]["nodeRegistration"];
                let labels = entries(argument(node, NODE_LABELS).unwrap_or_default()).collect();
                let listed = items(node, "/taints").iter();
                let taints = match argument(node, REGISTER_WITH_TAINTS) {
                    Some(flag) => entries(flag).filter_map(parse_taint).collect(),
                    None => listed.filter_map(|it| Taint::deserialize(it).ok()).collect(),
                };
                (labels, taints)
            }
            Self::AgentConfig => {
                let taints = strings(spec, "/agentConfig/nodeTaints").into_iter();
                (strings(spec, "/agentConfig/nodeLabels"), taints.filter_map(parse_taint).collect())
            }
        };
        (labels.into_iter().filter_map(|it| it.split_once('=')).collect(), taints)
    }

    /// Adds `labels` and `taints` to `spec`. A label replaces the template's, and a taint does not.
    pub(crate) fn add(self, spec: &mut Value, labels: &Labels, taints: &[Taint]) {
        let mut missing = taints.to_vec();
        let present = self.read(spec).1;
        missing.retain(|it| !merge::contains(&present, it));
        let written = missing.iter().map(Taint::to_string);
        let added = labels.iter().map(|(key, value)| format!("{key}={value}"));
        let is_kept = |it: &&str| !labels.contains(it.split('=').next().unwrap_or_default());
        match self {
            Self::AgentConfig => {
                let agent = child(spec, "agentConfig");
                let kept = strings(agent, "/nodeLabels").into_iter().filter(is_kept);
                agent["nodeLabels"] = kept.map(String::from).chain(added).collect();
                let kept = strings(agent, "/nodeTaints").into_iter();
                agent["nodeTaints"] = kept.map(String::from).chain(written).collect();
            }
            Self::Kubeadm { has_map } => {
                let node = child(child(spec, "joinConfiguration"), "nodeRegistration");
                let kept = entries(argument(node, NODE_LABELS).unwrap_or_default()).filter(is_kept);
                let mut flag = kept.collect::<Vec<_>>().join(",");
                // Registration sets the labels that do not fit, before it lets pods onto the Node.
                for label in added {
                    if flag.is_empty() {
                        flag = label;
                    } else if flag.len() + label.len() < MAX_ARGUMENT {
                        flag = format!("{flag},{label}");
                    }
                }
                set_argument(node, has_map, NODE_LABELS, &flag);
                if let Some(flag) = argument(node, REGISTER_WITH_TAINTS) {
                    // kubeadm ignores `taints` when it is given this argument.
                    let all: Vec<_> = entries(flag).map(String::from).chain(written).collect();
                    set_argument(node, has_map, REGISTER_WITH_TAINTS, &all.join(","));
                } else if !missing.is_empty() {
                    let kept = items(node, "/taints").iter().cloned();
                    node["taints"] = kept.chain(missing.iter().map(|it| json!(it))).collect();
                }
            }
        }
    }
}

/// The entries of a list with commas.
pub(crate) fn entries(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|it| !it.is_empty())
}

/// Reads `key=value:Effect` or `key:Effect`.
pub(crate) fn parse_taint(written: &str) -> Option<Taint> {
    let (pair, effect) = written.rsplit_once(':')?;
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    let taint = json!({"key": key.trim(), "value": value.trim(), "effect": effect.trim()});
    Taint::deserialize(taint).ok()
}

fn strings<'a>(value: &'a Value, pointer: &str) -> Vec<&'a str> {
    items(value, pointer).iter().filter_map(Value::as_str).collect()
}

/// The object under `key`, which is made if there is none.
fn child<'a>(parent: &'a mut Value, key: &str) -> &'a mut Value {
    if !parent.is_object() {
        *parent = json!({});
    }
    if !parent[key].is_object() {
        parent[key] = json!({});
    }
    &mut parent[key]
}

fn argument<'a>(node: &'a Value, name: &str) -> Option<&'a str> {
    let listed = items(node, "/kubeletExtraArgs").iter().find(|it| it["name"] == name);
    listed.and_then(|it| text(it, "/value")).or_else(|| node["kubeletExtraArgs"][name].as_str())
}

fn set_argument(node: &mut Value, has_map: bool, name: &str, value: &str) {
    if value.is_empty() {
        return;
    }
    if has_map {
        child(node, "kubeletExtraArgs")[name] = value.into();
    } else {
        // A name may occur only once.
        let others = items(node, "/kubeletExtraArgs").iter().filter(|it| it["name"] != name);
        let own = json!({"name": name, "value": value});
        node["kubeletExtraArgs"] = others.cloned().chain([own]).collect();
    }
}
