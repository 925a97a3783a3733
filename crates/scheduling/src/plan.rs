//! The solver's output.

use std::{fmt, sync::Arc};

use lifecycle_api::{Key, OfferingId};
use lifecycle_core::{Labels, Requirements, Resources, Taint, text};

/// Where each pod goes. Every pod of the problem appears exactly once.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The nodes to launch.
    pub new_nodes: Vec<NewNode>,
    /// The pods that fit on existing nodes, by pod index.
    pub placements: Vec<Placement>,
    /// The pods that fit nowhere, by pod index.
    pub unplaced: Vec<Unplaced>,
    /// The placed pods in an order in which each meets its topology rules when it is bound.
    pub order: Vec<usize>,
}

impl Plan {
    /// The price per hour of all new nodes.
    pub fn price(&self) -> f64 {
        self.new_nodes.iter().fold(0.0, |sum, node| sum + node.price)
    }
}

/// A node to launch.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct NewNode {
    /// Its pool.
    pub pool: Key,
    /// The first available offering that suits its requirements and requests.
    pub offering: OfferingId,
    /// That offering's price per hour.
    pub price: f64,
    /// That offering's allocatable resources, before DaemonSet overhead.
    pub allocatable: Resources,
    /// Its claim's requirements. Every offering that they allow can run its pods.
    pub requirements: Arc<Requirements>,
    /// The claim's requests: its pods' requests plus the lowest DaemonSet overhead of its options.
    pub requests: Resources,
    /// The labels that its claim must set, besides the pool's, because no offering does.
    pub labels: Labels,
    /// Indices into [`Problem::pods`](crate::Problem::pods), in order.
    pub pods: Vec<usize>,
}

/// A pod on an existing node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// An index into [`Problem::pods`](crate::Problem::pods).
    pub pod: usize,
    /// An index into [`Problem::nodes`](crate::Problem::nodes).
    pub node: usize,
}

/// A pod that fits nowhere.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unplaced {
    /// An index into [`Problem::pods`](crate::Problem::pods).
    pub pod: usize,
    /// Why the pod fits nowhere.
    pub reason: Reason,
}

/// Why a pod fits nowhere. It prints as one short line.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reason {
    /// The pod cannot be scheduled on any node.
    Unsupported(Unsupported),
    /// No existing node fits the pod. Holds each pool's cause, highest weight first.
    NoFit(Arc<[(Key, Cause)]>),
}

impl Reason {
    /// Whether some pool could have taken the pod but for a limit or the cap on new nodes.
    pub fn is_limit_reached(&self) -> bool {
        let is_limit =
            |(_, cause): &(Key, Cause)| matches!(cause, Cause::Limit(_) | Cause::NodeCap);
        matches!(self, Self::NoFit(causes) if causes.iter().any(is_limit))
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_POOLS: usize = 8;
        const MAX_BYTES: usize = 900;
        let line = match self {
            Self::Unsupported(why) => why.to_string(),
            Self::NoFit(causes) if causes.is_empty() => "no node fits and there is no pool".into(),
            Self::NoFit(causes) => {
                let shown = causes.iter().take(MAX_POOLS);
                let mut parts: Vec<_> =
                    shown.map(|(pool, cause)| format!("pool {}: {cause}", pool.name)).collect();
                if causes.len() > MAX_POOLS {
                    parts.push(format!("and {} more", causes.len() - MAX_POOLS));
                }
                parts.join("; ")
            }
        };
        f.write_str(&text::one_line(&line, MAX_BYTES))
    }
}

/// Why a pod cannot be scheduled on any node. Volume errors hold the PersistentVolumeClaim's name.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Unsupported {
    /// The pod's manifest could not be fully decoded.
    #[error("the pod cannot be read")]
    Unreadable,
    /// It uses dynamic resource allocation.
    #[error("resource claims are not supported")]
    ResourceClaim,
    /// The claim is missing, deleting or lost.
    #[error("volume claim {0} is missing, deleting or lost")]
    MissingVolumeClaim(String),
    /// The claim's volume is missing.
    #[error("the volume of claim {0} is missing")]
    MissingVolume(String),
    /// The claim is unbound and has no storage class that exists.
    #[error("volume claim {0} is unbound and has no storage class")]
    MissingStorageClass(String),
    /// The claim must be bound before the pod can be scheduled.
    #[error("volume claim {0} is not bound yet")]
    UnboundVolumeClaim(String),
    /// The claim is `ReadWriteOncePod`, and another pod has it.
    #[error("volume claim {0} is ReadWriteOncePod, and another pod uses it")]
    VolumeClaimInUse(String),
    /// The claim has the name of the pod's generic ephemeral volume, but another owner.
    #[error("volume claim {0} was not created for this pod's ephemeral volume")]
    ForeignVolumeClaim(String),
}

/// Why one pool launches no node for a pod.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// No instance type in the catalogue meets the pool's own requirements.
    #[error("no instance type meets the pool's requirements")]
    NoInstanceTypes,
    /// The pod does not tolerate this taint of the pool or of its types.
    #[error("taint {0} is not tolerated")]
    Taint(Taint),
    /// No node would meet this requirement of the pod, such as `team=web`.
    #[error("no node would match on {0}")]
    Label(String),
    /// No node would reach the pod's volumes.
    #[error("no node would reach the pod's volumes")]
    VolumeTopology,
    /// A daemon takes one of the pod's host ports.
    #[error("a daemon takes the host port")]
    HostPort,
    /// No type has enough of these resources left after its daemons.
    #[error("no instance type has enough {}", .0.join(" and "))]
    TooLarge(Vec<String>),
    /// Every offering that fits is unavailable or in [`set_aside`](crate::Problem::set_aside).
    #[error("no suitable offering is available")]
    Unavailable,
    /// A spread constraint on this label forbids it.
    #[error("topology spread over {0} cannot be met")]
    Spread(String),
    /// A pod affinity term on this label forbids it.
    #[error("pod affinity over {0} cannot be met")]
    Affinity(String),
    /// A pod anti-affinity term on this label, the pod's or another's, forbids it.
    #[error("pod anti-affinity over {0} cannot be met")]
    AntiAffinity(String),
    /// Too few values of this label would be left.
    #[error("minValues of {0} cannot be met")]
    MinValues(String),
    /// A new node would exceed the pool's limit on this resource.
    #[error("limit reached for {0}")]
    Limit(String),
    /// A new node would exceed [`max_new_nodes`](crate::Problem::max_new_nodes).
    #[error("limit reached for nodes over all pools")]
    NodeCap,
    /// No type's capacity has an entry for this resource, although every real node has some.
    #[error("no instance type states its capacity of {0}")]
    UnstatedResource(String),
    /// No type or offering has this well-known label.
    #[error("no instance type states the label {0}")]
    UnstatedLabel(String),
    /// The pod has affinity to a DaemonSet, given first, that selects nodes by an unstated label.
    #[error("no instance type states the label {1}, which DaemonSet {0} needs")]
    DaemonNeedsLabel(String, String),
    /// The daemons need more of a resource than a type has. Holds the one that requests the most,
    /// and the resource.
    #[error("no suitable instance type has enough {1} for its daemons, such as DaemonSet {0}")]
    DaemonTooLarge(String, String),
    /// Anti-affinity between the pod and this DaemonSet's pod, on this label, forbids it.
    #[error("pod anti-affinity over {1} cannot be met, because DaemonSet {0} runs on each node")]
    DaemonAntiAffinity(String, String),
}
