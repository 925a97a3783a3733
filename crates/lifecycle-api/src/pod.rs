//! The fields of a pod that the controllers read.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use lifecycle_core::{Labels, Meta, Resources, Toleration};
use serde::Deserialize;

use crate::{Affinity, SpreadConstraint, keys, parse_duration};

/// A pod, reduced to what scheduling and draining look at. A pod template reads as one too.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Pod {
    /// Its metadata, with only the annotations that Joiner reads.
    pub meta: Meta,
    /// The Node that it is bound to; empty while it is pending.
    pub node_name: String,
    /// Its scheduling constraints. The cache shares one copy among replicas.
    pub spec: Arc<PodSpec>,
    /// The names of its PersistentVolumeClaims, generic ephemeral ones included.
    pub volume_claims: Vec<String>,
    /// Its state.
    pub status: PodStatus,
}

/// What a pod needs from a node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct PodSpec {
    /// What the scheduler reserves for it, `pods: 1` included.
    pub requests: Resources,
    /// The sum of its containers' limits, which a ResourceQuota may count.
    pub limits: Resources,
    /// Labels that its node must have.
    pub node_selector: Labels,
    /// Its affinities.
    pub affinity: Option<Box<Affinity>>,
    /// Its topology spread constraints.
    pub spread: Vec<SpreadConstraint>,
    /// The taints that it accepts.
    pub tolerations: Vec<Toleration>,
    /// Its host ports.
    pub host_ports: Vec<HostPort>,
    /// Whether it uses the node's network.
    pub host_network: bool,
    /// Whether it uses dynamic resource allocation.
    pub has_resource_claims: bool,
    /// Its priority.
    pub priority: i32,
    /// The name of its priority class.
    pub priority_class: String,
    /// Whether it ends by itself, as a Job's pod does.
    pub runs_to_completion: bool,
    /// Whether its priority class is one of the two critical ones.
    pub is_critical: bool,
    /// Its termination grace period in seconds.
    pub grace_seconds: i64,
    /// The names of its regular containers.
    pub containers: Vec<String>,
    /// The names of its generic ephemeral volumes.
    pub ephemeral_volumes: Vec<String>,
    /// The CSI driver of each in-tree disk that it names without a PersistentVolumeClaim.
    pub inline_disks: Vec<&'static str>,
}

/// A port on the node.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct HostPort {
    /// The address; `None` for all.
    pub address: Option<IpAddr>,
    /// The number.
    pub port: u16,
    /// `TCP`, `UDP` or `SCTP`.
    pub protocol: String,
}

impl HostPort {
    /// Whether the two ports conflict on one node.
    pub fn clashes_with(&self, other: &Self) -> bool {
        (self.port, &self.protocol) == (other.port, &other.protocol)
            && self.address.zip(other.address).is_none_or(|(mine, theirs)| mine == theirs)
    }
}

/// The state of a pod.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct PodStatus {
    /// Its phase.
    pub phase: Phase,
    /// Whether its Ready condition is True.
    pub is_ready: bool,
    /// Whether the scheduler found no node for it.
    pub is_unschedulable: bool,
    /// The Node that the scheduler tries first for it.
    pub nominated_node: Option<Box<str>>,
    /// When the kubelet started the pod.
    pub started: Option<Timestamp>,
}

/// A pod's `status.phase`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub enum Phase {
    /// Not all its containers have started.
    #[default]
    Pending,
    /// At least one container is running or restarting.
    Running,
    /// All its containers have exited successfully.
    Succeeded,
    /// All its containers have exited, and at least one failed.
    Failed,
    /// The pod's state could not be obtained.
    #[serde(other)]
    Unknown,
}

/// What a pod's `karpenter.sh/do-not-disrupt` annotation says at some moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protection {
    /// The pod has no such annotation, or its duration has passed.
    None,
    /// It is protected, until the given time or for as long as it runs.
    Active(Option<Timestamp>),
    /// The value is neither `true` nor a duration, and protects nothing.
    Invalid,
}

/// What controls a pod. The pods of all of a Deployment's ReplicaSets have the same one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Workload<'a> {
    /// Its kind, such as `Deployment`.
    pub kind: &'a str,
    /// Its namespace.
    pub namespace: &'a str,
    /// Its name.
    pub name: &'a str,
}

impl std::fmt::Display for Workload<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

impl Pod {
    /// `namespace/name`.
    pub fn path(&self) -> String {
        format!("{}/{}", self.meta.namespace, self.meta.name)
    }

    /// Whether the pod has Succeeded or Failed.
    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether a DaemonSet owns it, of any API group.
    pub fn is_daemon(&self) -> bool {
        self.meta.owners.iter().any(|it| it.kind.contains("DaemonSet"))
    }

    /// The Node that a daemon pod is meant for.
    pub fn daemon_target(&self) -> Option<&str> {
        let affinity = self.spec.affinity.as_ref().filter(|_| self.is_daemon())?;
        let field =
            affinity.node_affinity.required.as_ref()?.terms.first()?.match_fields.first()?;
        field.values.first().map(|it| &**it)
    }

    /// Whether its ReplicaSet has given it up, and so has made its successor.
    pub fn is_released(&self) -> bool {
        self.meta.annotations.contains(keys::RELEASED_FROM)
            && !self.meta.labels.contains(keys::POD_TEMPLATE_HASH)
    }

    /// What controls it, or did until it was [released](Self::is_released).
    pub fn workload(&self) -> Option<Workload<'_>> {
        let named = |kind, name| Workload { kind, namespace: &self.meta.namespace, name };
        if self.is_released() {
            return Some(named("Deployment", self.meta.annotations.get(keys::RELEASED_FROM)?));
        }
        let owner = self.meta.owners.iter().find(|it| it.controller == Some(true))?;
        // A Deployment names each of its ReplicaSets after itself and the template's hash.
        let hash = self.meta.labels.get(keys::POD_TEMPLATE_HASH);
        let hash = hash.filter(|_| owner.kind == "ReplicaSet");
        Some(match hash.and_then(|it| owner.name.strip_suffix(it)?.strip_suffix('-')) {
            Some(deployment) => named("Deployment", deployment),
            None => named(&owner.kind, &owner.name),
        })
    }

    /// Whether it is the mirror of a static pod.
    pub fn is_static(&self) -> bool {
        self.meta.owner("v1", "Node").is_some()
    }

    /// Whether it keeps its node from being empty: not finished, a DaemonSet pod or a static pod.
    pub fn is_workload(&self) -> bool {
        !self.is_finished() && !self.is_daemon() && !self.is_static()
    }

    /// Whether the pod needs another node if its own is deleted. A terminating pod has been
    /// replaced already, unless it is in a StatefulSet, which waits to reuse the pod's name.
    pub fn is_reschedulable(&self) -> bool {
        self.is_workload()
            && !self.is_released()
            && (!self.meta.is_deleting() || self.meta.owner("apps/v1", "StatefulSet").is_some())
    }

    /// Whether the scheduler has found no node for it, and a new one could run it.
    pub fn is_provisionable(&self) -> bool {
        self.status.is_unschedulable
            && self.node_name.is_empty()
            && !self.meta.is_deleting()
            && self.is_workload()
    }

    /// Its protection against eviction at `now`.
    pub fn protection(&self, now: Timestamp) -> Protection {
        let period = match self.meta.annotations.get(keys::DO_NOT_DISRUPT) {
            None | Some("false") => return Protection::None,
            Some("true") => return Protection::Active(None),
            Some(text) => parse_duration(text).ok().filter(|period| !period.is_zero()),
        };
        let Some(period) = period else { return Protection::Invalid };
        match self.status.started.and_then(|started| started.checked_add(period).ok()) {
            Some(end) if end <= now => Protection::None,
            end => Protection::Active(end),
        }
    }

    /// The cost of evicting the pod: 1 for an ordinary pod, and between -10 and 10.
    pub fn eviction_cost(&self) -> f64 {
        let stated = self.meta.annotations.get(keys::POD_DELETION_COST);
        let stated = stated.and_then(|cost| cost.parse::<i32>().ok()).unwrap_or(0);
        let priority = f64::from(self.spec.priority) / f64::from(1 << 25);
        (1.0 + f64::from(stated) / f64::from(1 << 27) + priority).clamp(-10.0, 10.0)
    }
}
