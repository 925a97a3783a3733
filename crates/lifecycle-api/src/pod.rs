//! What decisions need to know about a pod.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use lifecycle_core::{Labels, Meta, Resources, Toleration};
use serde::Deserialize;

use crate::{Affinity, SpreadConstraint, keys, parse_duration, pod_wire};

/// A pod, reduced to what scheduling and draining look at. A pod template reads as one too.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(from = "pod_wire::Stored")]
#[non_exhaustive]
pub struct Pod {
    /// Its metadata, with only the annotations that Joiner reads.
    pub meta: Meta,
    /// The Node that it is bound to; empty while it is pending.
    pub node_name: String,
    /// Its needs. Replicas have equal ones, which a cache shares.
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
    /// Labels that its node must have.
    pub node_selector: Labels,
    /// Its affinities.
    pub affinity: Option<Box<Affinity>>,
    /// Its topology spread constraints.
    pub spread: Vec<SpreadConstraint>,
    /// The taints that it accepts.
    pub tolerations: Vec<Toleration>,
    /// The node's ports that it takes.
    pub host_ports: Vec<HostPort>,
    /// Whether it uses dynamic resource allocation.
    pub has_resource_claims: bool,
    /// Its priority.
    pub priority: i32,
    /// Whether its priority class is one of the two critical ones.
    pub is_critical: bool,
    /// How many seconds it gets to stop.
    pub grace_seconds: i64,
    /// The names of its regular containers.
    pub containers: Vec<String>,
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
    /// Whether one node cannot give out both.
    pub fn clashes_with(&self, other: &Self) -> bool {
        (self.port, &self.protocol) == (other.port, &other.protocol)
            && self.address.zip(other.address).is_none_or(|(mine, theirs)| mine == theirs)
    }
}

/// The state of a pod.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct PodStatus {
    /// Where it is in its life.
    pub phase: Phase,
    /// Whether its Ready condition is True.
    pub is_ready: bool,
    /// Whether the scheduler found no node for it.
    pub is_unschedulable: bool,
    /// Whether the scheduler is making room for it by preemption.
    pub is_preempting: bool,
    /// When its kubelet took it on.
    pub started: Option<Timestamp>,
}

/// Where a pod is in its life.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
pub enum Phase {
    /// Not all its containers have started.
    #[default]
    Pending,
    /// It runs.
    Running,
    /// It has ended well.
    Succeeded,
    /// It has ended badly.
    Failed,
    /// Nothing is known.
    #[serde(other)]
    Unknown,
}

/// What a pod's `karpenter.sh/do-not-disrupt` annotation says at some moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Protection {
    /// It has none, or it has run out.
    None,
    /// It is protected, until the given time or for as long as it runs.
    Active(Option<Timestamp>),
    /// The value is neither `true` nor a duration, and protects nothing.
    Invalid,
}

impl Pod {
    /// `namespace/name`.
    pub fn path(&self) -> String {
        format!("{}/{}", self.meta.namespace, self.meta.name)
    }

    /// Whether all its containers have ended for good.
    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether a DaemonSet owns it.
    pub fn is_daemon(&self) -> bool {
        self.meta.owner("apps/v1", "DaemonSet").is_some()
    }

    /// Whether it mirrors a file on its node.
    pub fn is_static(&self) -> bool {
        self.meta.owner("v1", "Node").is_some()
    }

    /// Whether it is a reason for its node to exist: not finished, a daemon or static.
    pub fn is_workload(&self) -> bool {
        !self.is_finished() && !self.is_daemon() && !self.is_static()
    }

    /// Whether it will need another node if its own goes. A deleting pod has been replaced
    /// already, unless its StatefulSet is waiting for the name.
    pub fn is_reschedulable(&self) -> bool {
        self.is_workload()
            && (!self.meta.is_deleting() || self.meta.owner("apps/v1", "StatefulSet").is_some())
    }

    /// Whether it is waiting for a new node.
    pub fn is_provisionable(&self) -> bool {
        self.status.is_unschedulable
            && self.node_name.is_empty()
            && !self.status.is_preempting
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

    /// How much it hurts to evict it: 1 for an ordinary pod, and between -10 and 10.
    pub fn eviction_cost(&self) -> f64 {
        let stated = self.meta.annotations.get(keys::POD_DELETION_COST);
        let stated = stated.and_then(|cost| cost.parse::<i32>().ok()).unwrap_or(0);
        let priority = f64::from(self.spec.priority) / f64::from(1 << 25);
        (1.0 + f64::from(stated) / f64::from(1 << 27) + priority).clamp(-10.0, 10.0)
    }
}
