//! Cluster API's objects, cut down to what the provider reads, in v1beta2 and v1beta1 alike.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use lifecycle_core::{LabelSelector, Labels, Meta};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::Value;

use crate::keys;

/// The text at `pointer`, unless it is empty.
pub(crate) fn text<'a>(value: &'a Value, pointer: &str) -> Option<&'a str> {
    value.pointer(pointer)?.as_str().filter(|it| !it.is_empty())
}

/// The entries of the list at `pointer`.
pub(crate) fn items<'a>(value: &'a Value, pointer: &str) -> &'a [Value] {
    value.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The labels or annotations at `pointer`.
pub(crate) fn pairs(value: &Value, pointer: &str) -> Labels {
    value.pointer(pointer).and_then(|it| Labels::deserialize(it).ok()).unwrap_or_default()
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Cluster {
    #[serde(rename = "metadata")]
    pub(crate) meta: Meta,
    spec: ClusterSpec,
    status: ClusterStatus,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct ClusterSpec {
    paused: bool,
    topology: Topology,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Topology {
    version: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClusterStatus {
    failure_domains: Option<FailureDomains>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(untagged)]
enum FailureDomains {
    List(Vec<Value>),
    Map(BTreeMap<String, IgnoredAny>),
}

impl Cluster {
    pub(crate) fn is_paused(&self) -> bool {
        self.spec.paused || self.meta.annotations.contains(keys::PAUSED)
    }

    /// The version that its ClusterClass runs or is upgrading to; empty without one.
    pub(crate) fn version(&self) -> &str {
        &self.spec.topology.version
    }

    pub(crate) fn failure_domains(&self) -> Vec<&str> {
        match &self.status.failure_domains {
            Some(FailureDomains::List(all)) => {
                all.iter().filter_map(|it| text(it, "/name")).collect()
            }
            Some(FailureDomains::Map(all)) => all.keys().map(String::as_str).collect(),
            None => Vec::new(),
        }
    }
}

/// Names a template in the Cluster's namespace.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Reference {
    pub(crate) group: String,
    pub(crate) kind: String,
    pub(crate) name: String,
}

impl Reference {
    fn at(spec: &Value, pointer: &str) -> Option<Self> {
        let it = spec.pointer(pointer)?;
        let group = text(it, "/apiGroup").or_else(|| text(it, "/apiVersion")?.split('/').next())?;
        let (kind, name) = (text(it, "/kind")?.into(), text(it, "/name")?.into());
        Some(Self { group: group.into(), kind, name })
    }

    /// The kind of the template's clones.
    pub(crate) fn cloned_kind(&self) -> &str {
        self.kind.strip_suffix("Template").unwrap_or(&self.kind)
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

pub(crate) const INFRASTRUCTURE_REF: &str = "/infrastructureRef";
pub(crate) const BOOTSTRAP_REF: &str = "/bootstrap/configRef";

/// What a Machine is made from. A Machine whose deployment has another source has drifted.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Source {
    pub(crate) infrastructure: Reference,
    pub(crate) bootstrap: Option<Reference>,
    /// The Secret with the bootstrap data, where there is no template for it.
    pub(crate) data_secret: Option<String>,
    pub(crate) version: Option<String>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Deployment {
    #[serde(rename = "metadata")]
    pub(crate) meta: Meta,
    pub(crate) spec: DeploymentSpec,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DeploymentSpec {
    pub(crate) cluster_name: String,
    pub(crate) replicas: u32,
    pub(crate) paused: bool,
    pub(crate) selector: LabelSelector,
    pub(crate) template: MachineTemplate,
    rollout: Rollout,
    rollout_after: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Rollout {
    after: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct MachineTemplate {
    #[serde(rename = "metadata")]
    pub(crate) meta: Meta,
    /// Kept whole, because the Machine copies it.
    pub(crate) spec: Value,
}

impl Deployment {
    pub(crate) fn source(&self) -> Result<Source, String> {
        let spec = &self.spec.template.spec;
        let infrastructure = Reference::at(spec, INFRASTRUCTURE_REF);
        let bootstrap = Reference::at(spec, BOOTSTRAP_REF);
        let data_secret = text(spec, "/bootstrap/dataSecretName").filter(|_| bootstrap.is_none());
        Ok(Source {
            infrastructure: infrastructure.ok_or("it has no infrastructureRef")?,
            data_secret: data_secret.map(Into::into),
            bootstrap,
            version: text(spec, "/version").map(Into::into),
        })
    }

    /// The time that `clusterctl alpha rollout restart` sets.
    pub(crate) fn rollout_after(&self) -> Option<Timestamp> {
        self.spec.rollout.after.or(self.spec.rollout_after)
    }
}

/// An infrastructure or bootstrap template, of any kind.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Template {
    pub(crate) api_version: String,
    pub(crate) spec: Value,
    pub(crate) status: Value,
}

impl Template {
    /// The spec of its clones.
    pub(crate) fn cloned_spec(&self) -> &Value {
        self.spec.pointer("/template/spec").unwrap_or(&Value::Null)
    }
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Machine {
    #[serde(rename = "metadata")]
    pub(crate) meta: Meta,
    pub(crate) spec: MachineSpec,
    status: MachineStatus,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct MachineSpec {
    pub(crate) cluster_name: String,
    #[serde(rename = "providerID")]
    pub(crate) provider_id: String,
    pub(crate) version: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct MachineStatus {
    conditions: Vec<MachineCondition>,
    failure_reason: Option<String>,
    failure_message: Option<String>,
    deprecated: Deprecated,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct Deprecated {
    v1beta1: Option<Box<MachineStatus>>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
struct MachineCondition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
    message: String,
}

impl Machine {
    /// The failure that its infrastructure or bootstrap provider has declared final. Few do.
    pub(crate) fn failure(&self) -> Option<&str> {
        let status = self.status.deprecated.v1beta1.as_deref().unwrap_or(&self.status);
        status.failure_message.as_deref().or(status.failure_reason.as_deref())
    }

    /// The first step of provisioning that Cluster API reports as not done.
    pub(crate) fn waits_for(&self) -> Option<String> {
        let steps = ["BootstrapConfigReady", "BootstrapReady", "InfrastructureReady"];
        let is_open = |it: &&MachineCondition| it.status != "True";
        let open = |step| self.status.conditions.iter().filter(is_open).find(|it| it.kind == step);
        let MachineCondition { kind, status, reason, message } =
            steps.into_iter().find_map(open)?;
        let cause = if message.is_empty() { reason } else { message };
        Some(format!("{kind} is {status}: {cause}"))
    }
}
