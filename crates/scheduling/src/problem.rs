//! The solver's input.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lifecycle_api::{
    Catalogue, Namespace, OfferingId, Pod, Pool,
    storage::{StorageClass, Volume, VolumeClaim},
};
use lifecycle_core::{Labels, Resources, Taint};

/// How many volumes each CSI driver can attach to a node. A driver that is absent has no limit.
pub type AttachLimits = BTreeMap<String, u32>;

/// Pods to place, and all that decides where they can go.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Problem {
    /// The pods to place. A [`Plan`](crate::Plan) refers to them by index.
    pub pods: Vec<PendingPod>,
    /// Every existing or launching node. A [`Plan`](crate::Plan) refers to them by index.
    pub nodes: Vec<ExistingNode>,
    /// The pools that may launch nodes, in any order.
    pub pools: Vec<PoolSupply>,
    /// Offerings that must not be launched now, for example after a capacity error.
    pub set_aside: BTreeSet<OfferingId>,
    /// The maximum number of new nodes over all pools.
    pub max_new_nodes: Option<usize>,
    /// The pod of each DaemonSet.
    pub daemons: Vec<Arc<Pod>>,
    /// The namespaces, for pod affinity terms that select them by label.
    pub namespaces: Vec<Arc<Namespace>>,
    /// The PersistentVolumeClaims of pending and bound pods.
    pub volume_claims: Vec<Arc<VolumeClaim>>,
    /// The PersistentVolumes that those claims name.
    pub volumes: Vec<Arc<Volume>>,
    /// The StorageClasses.
    pub storage_classes: Vec<Arc<StorageClass>>,
    /// Whether preferred affinities and `ScheduleAnyway` spread constraints count for nothing.
    pub ignores_preferences: bool,
    /// Whether [`solve`](crate::solve) lowers a pool's `minValues` where a pod cannot meet it.
    pub relaxes_min_values: bool,
}

/// A pod that needs a node.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PendingPod {
    /// The pod. If it is also among a node's bound pods, it is taken to have left that node.
    pub pod: Arc<Pod>,
    /// The [`ExistingNode::id`] that an earlier plan chose for it, which is tried first.
    pub hint: Option<String>,
}

impl PendingPod {
    /// A pod without a hint.
    pub fn new(pod: Arc<Pod>) -> Self {
        Self { pod, hint: None }
    }
}

/// A Node, or a claim that will become one.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ExistingNode {
    /// The ID that [`PendingPod::hint`] refers to. It must not change when a claim gets its Node.
    pub id: String,
    /// The Node's name, for `matchFields`. Defaults to `id`.
    pub name: Option<String>,
    /// Its labels, or those expected. The hostname may be missing.
    pub labels: Labels,
    /// Its taints, without those that it will lose as it starts.
    pub taints: Vec<Taint>,
    /// Its allocatable resources, before DaemonSet overhead.
    pub allocatable: Resources,
    /// The pods bound to it.
    pub pods: Vec<Arc<Pod>>,
    /// The limits that its CSINode states.
    pub attach_limits: AttachLimits,
    /// Whether it has finished starting. Such nodes are used first.
    pub is_initialized: bool,
    /// Whether it may take more pods. One that may not still counts for topology.
    pub takes_pods: bool,
    /// Whether it takes only the pods that fit on no other initialized node.
    pub is_last_resort: bool,
    /// Whether it takes no pod that still runs on another node, because that would move twice.
    pub is_leaving_soon: bool,
}

impl ExistingNode {
    /// An empty, initialized node without taints that takes pods.
    pub fn new(id: impl Into<String>, labels: Labels, allocatable: Resources) -> Self {
        Self {
            id: id.into(),
            name: None,
            labels,
            taints: Vec::new(),
            allocatable,
            pods: Vec::new(),
            attach_limits: AttachLimits::new(),
            is_initialized: true,
            takes_pods: true,
            is_last_resort: false,
            is_leaving_soon: false,
        }
    }

    /// Nodes with a lower rank are used first.
    pub(crate) fn rank(&self) -> (bool, bool) {
        (!self.is_initialized, self.is_last_resort)
    }
}

/// A pool with its instance types and remaining limits.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PoolSupply {
    /// The pool. The caller decides whether it is valid, ready and dynamic.
    pub pool: Arc<Pool>,
    /// Its instance types.
    pub catalogue: Catalogue,
    /// What is left of each limit, `nodes` included. A resource that is absent has no limit.
    pub headroom: Resources,
    /// The attach limits of new nodes by instance type, where they are known.
    pub attach_limits: BTreeMap<String, AttachLimits>,
}

impl PoolSupply {
    /// A pool that has used none of its limits.
    pub fn new(pool: Arc<Pool>, catalogue: Catalogue) -> Self {
        Self { headroom: pool.limits.clone(), pool, catalogue, attach_limits: BTreeMap::new() }
    }
}
