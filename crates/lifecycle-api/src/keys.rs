//! The labels, annotations, taints and finalizer that Karpenter and Joiner write.

use lifecycle_core::{Effect, Taint, names};

/// The finalizer on claims and their Nodes.
pub const FINALIZER: &str = "karpenter.sh/termination";

/// Node label: the Node has been matched to its claim.
pub const REGISTERED: &str = "karpenter.sh/registered";
/// Node label: the Node is ready for workloads.
pub const INITIALIZED: &str = "karpenter.sh/initialized";
/// Label: `spot`, `on-demand` or `reserved`.
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
/// Label: the NodePool.
pub const NODE_POOL: &str = "karpenter.sh/nodepool";
/// Label: the Provisioner.
pub const PROVISIONER: &str = "karpenter.sh/provisioner-name";
/// Node label: registration leaves the claim's taints off this Node.
pub const DO_NOT_SYNC_TAINTS: &str = "karpenter.sh/do-not-sync-taints";
/// Node label: load balancers send nothing here.
pub const EXCLUDE_FROM_LOAD_BALANCERS: &str =
    "node.kubernetes.io/exclude-from-external-load-balancers";

/// Machine annotation: the provider ID of an existing instance to adopt.
pub const LINKED: &str = "karpenter.sh/linked";
/// Machine annotation: its Provisioner's inline provider settings.
pub const INLINE_PROVIDER: &str = "compatibility.karpenter.sh/provider";
/// Pod or Node annotation: do not disrupt.
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// Pod annotation: do not choose this pod's node for disruption.
pub const DO_NOT_EVICT: &str = "karpenter.sh/do-not-evict";
/// Node annotation: do not remove this node for being empty or underused.
pub const DO_NOT_CONSOLIDATE: &str = "karpenter.sh/do-not-consolidate";
/// Pod annotation: `false` keeps its node, and `true` consents to an eviction that costs an outage.
pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
/// Node annotation: cluster-autoscaler's form of [`DO_NOT_DISRUPT`].
pub const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
/// Pod label: which of a Deployment's ReplicaSets it belongs to.
pub const POD_TEMPLATE_HASH: &str = "pod-template-hash";
/// Pod annotation: the VerticalPodAutoscaler has set its requests, and will set its successor's.
pub const VPA_UPDATES: &str = "vpaUpdates";
/// Pod annotation: how much its removal costs.
pub(crate) const POD_DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";
/// Pool and claim annotation: the hash of the pool's template.
pub const HASH: &str = "karpenter.sh/nodepool-hash";
/// Pool and claim annotation: the algorithm behind [`HASH`].
pub const HASH_VERSION: &str = "karpenter.sh/nodepool-hash-version";
/// The value of [`HASH_VERSION`] for the hash that Joiner computes.
pub const CURRENT_HASH_VERSION: &str = "v3";
/// Claim annotation: the drain's deadline, by which the remaining pods are deleted.
pub const TERMINATION_DEADLINE: &str = "karpenter.sh/nodeclaim-termination-timestamp";

/// What the keys of Joiner's own annotations start with.
pub const OWN_PREFIX: &str = "joiner/";
/// Claim annotation: when the last create call whose outcome is not recorded began, or when the
/// cloud first failed to show a recorded instance of a claim that is not yet Launched.
pub const LAUNCH_ATTEMPT: &str = "joiner/launch-attempt";
/// Claim annotation: a copy of the provider ID that survives a backup.
pub const PROVIDER_ID: &str = "joiner/provider-id";
/// Claim annotation: the cluster ID that its instance was launched under.
pub const CLUSTER_ID: &str = "joiner/cluster-id";
/// Claim and Node annotation: `<name>/<UID>` of the claim that the instance was made for.
pub const LAUNCHED_FOR: &str = "joiner/launched-for";
/// Claim annotation: the instance that Karpenter launched for it, as JSON that survives a backup.
pub const TAKEN_OVER: &str = "joiner/taken-over";
/// Claim annotation: the offerings that had no capacity, as a JSON array.
pub const UNAVAILABLE: &str = "joiner/unavailable-offerings";
/// Claim annotation: the offering of the last create call, as JSON.
pub const OFFERING: &str = "joiner/offering";
/// Claim annotation: the capacity reservation that its instance runs in.
pub const RESERVATION_ID: &str = "joiner/reservation-id";
/// Claim annotation: its type's capacity in the catalogue, as JSON, if its instance reported another.
pub const LISTED_CAPACITY: &str = "joiner/listed-capacity";
/// Claim annotation: the offerings to try only after all others, as a JSON array.
pub const AVOID_OFFERINGS: &str = "joiner/avoid-offerings";
/// Claim annotation: the pods that it was made for, until it is known whether they can run on it.
pub const PLANNED_PODS: &str = "joiner/planned-pods";
/// Claim annotation: the workloads of its planned pods.
pub const PLANNED_WORKLOADS: &str = "joiner/planned-workloads";
/// On a claim: how many pods of each CapacityBuffer its node keeps room for, as JSON.
pub const BUFFER_ROOM: &str = "joiner/buffer-room";
/// Pool record: how long it and the pods of its failed claims must wait, as JSON.
pub const LAUNCH_BACKOFF: &str = "joiner/launch-backoff";
/// Pool record: what its Nodes report where that differs from the catalogue, as JSON.
pub const OBSERVED_TYPES: &str = "joiner/observed-types";
/// Pool record: the labels that the cloud and CSI drivers give Nodes in each listed zone, as JSON.
pub const OBSERVED_ZONES: &str = "joiner/observed-zones";
/// Claim annotation: why the claim failed to launch, register, initialize or run its pods.
pub const FAILURE: &str = "joiner/failure";
/// Claim annotation: until when a pending pod is expected on its node.
pub const NOMINATED_UNTIL: &str = "joiner/nominated-until";
/// Claim annotation: the voluntary disruption in progress, as JSON.
pub const DISRUPTION: &str = "joiner/disruption";
/// Pool record or claim annotation: why its last replacement was undone, and until when the next waits, as JSON.
pub const REPLACEMENT_BACKOFF: &str = "joiner/replacement-backoff";
/// Claim annotation: since when its node has had no workload.
pub const EMPTY_SINCE: &str = "joiner/empty-since";
/// NodePool annotation: `graceful` makes its nodes expire within budgets, replacements first.
pub const EXPIRY: &str = "joiner/expiry";
/// Pool annotation: none of its nodes is disrupted, expired or repaired, unless this is `false`.
pub const PAUSED: &str = "joiner/paused";
/// Node or claim annotation: `true` has the node replaced as if it had drifted.
pub const REPLACE: &str = "joiner/replace";
/// Pool annotation: `in-place` applies edits of its template's labels and annotations to its nodes.
pub const METADATA_UPDATES: &str = "joiner/metadata-updates";
/// Claim annotation: the keys of the labels and annotations that it has from its pool's template, as JSON.
pub const TEMPLATE_KEYS: &str = "joiner/template-keys";
/// Claim annotation: the names of the registration hooks that it needs, as JSON.
pub const REGISTRATION_HOOKS: &str = "joiner/registration-hooks";
/// Claim annotation: its template's hash without the parts that only Karpenter can hash.
pub const TEMPLATE_HASH: &str = "joiner/template-hash";
/// Claim annotation: for how many pods its node kept room when cheaper nodes were bought for that.
pub const ROOM_MOVED: &str = "joiner/buffer-room-moved";
/// Pool annotation: `true` removes its nodes while it is above a limit.
pub const ENFORCE_LIMITS: &str = "joiner/enforce-limits";
/// Pool record: the prices of its nodes' offerings, and why its nodes were removed, as JSON.
pub const BILL: &str = "joiner/bill";
/// Pool record: its removed nodes and its pauses, as JSON.
pub const HISTORY: &str = "joiner/history";
/// Claim annotation: why provisioning created it, and for whose pods, as JSON.
pub const LAUNCH_REASON: &str = "joiner/launch-reason";
/// Claim annotation: `true` if it has a lower `minValues` than its pool.
pub const MIN_VALUES_RELAXED: &str = "karpenter.sh/nodeclaim-min-values-relaxed";
/// Pool annotation: `delete-first` makes it delete a drifted or expired node before it launches another.
pub const REPLACEMENT: &str = "joiner/replacement";
/// Pool record: the nodes that it has deleted before their replacements, as JSON.
pub const DELETED_FIRST: &str = "joiner/deleted-first";
/// Claim annotation: the provider's notice that its instance will be interrupted, as JSON.
pub const INTERRUPTION: &str = "joiner/interruption";
/// Pool annotation: the percentage of its nodes' price that a move of consolidation must save.
pub const MIN_SAVING: &str = "joiner/min-saving";
/// Claim annotation: the highest price per hour of an offering that it may be launched as.
pub const PRICE_CEILING: &str = "joiner/price-ceiling";
/// Claim annotation: the move of consolidation that is to remove it, as JSON.
pub const MOVE: &str = "joiner/move";
/// Pool record: the workloads that its last moves evicted, as JSON.
pub const MOVED_WORKLOADS: &str = "joiner/moved-workloads";
/// Claim annotation: it was bought for pods that a move evicted. Holds the cluster's pod count then.
pub const BOUGHT_AFTER_MOVE: &str = "joiner/bought-after-move";
/// Pool record: why its last move was undone, and until when the next waits, as JSON.
pub const CONSOLIDATION_BACKOFF: &str = "joiner/consolidation-backoff";
/// Claim annotation: why the last search that tried its node found no move for it.
pub const UNCONSOLIDATABLE: &str = "joiner/unconsolidatable";
/// Pool annotation: `karpenter` makes it choose and drain nodes without regard for their workloads.
pub const DRAIN: &str = "joiner/drain";
/// Pod annotation: the Deployment whose ReplicaSet has given it up, so that its successor starts first.
pub const RELEASED_FROM: &str = "joiner/released-from";
/// Node annotation: Joiner has cordoned it until its daemons and its planned pods have their room.
pub const HELD: &str = "joiner/held";
/// Taint of a new Node that only its planned pods tolerate. Its value is the Node's UID.
pub const PLANNED_PODS_ONLY: &str = "joiner/planned-pods-only";

/// The records in a pool's PoolState. Earlier releases kept them in its annotations.
pub const POOL_RECORDS: [&str; 7] = [
    BILL,
    CONSOLIDATION_BACKOFF,
    DELETED_FIRST,
    LAUNCH_BACKOFF,
    MOVED_WORKLOADS,
    OBSERVED_TYPES,
    REPLACEMENT_BACKOFF,
];

/// Taint key: the Node is about to be disrupted, and takes a pod only if no other has room.
pub const DISRUPTION_CANDIDATE: &str = "joiner/disruption-candidate";
/// Taint key: the Node is cordoned.
pub const UNSCHEDULABLE: &str = "node.kubernetes.io/unschedulable";
/// Taint key: what an earlier release has left in place of [`DISRUPTION_CANDIDATE`].
pub const CONSOLIDATION_CANDIDATE: &str = "joiner/consolidation-candidate";
/// Taint key: the cloud controller has not labelled the Node yet.
pub const CLOUD_UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
/// Taint key: the Node has booted but is not registered.
pub const UNREGISTERED: &str = "karpenter.sh/unregistered";
/// Taint key: the Node is being disrupted or deleted.
pub const DISRUPTED: &str = "karpenter.sh/disrupted";

/// The resource that counts a pool's nodes.
pub const NODES: &str = "nodes";

/// The taint that a v1 claim's Node boots with.
pub fn unregistered_taint() -> Taint {
    Taint::new(UNREGISTERED, Effect::NoExecute)
}

/// The taint that keeps pods off a Node that is being disrupted or deleted.
pub fn disrupted_taint() -> Taint {
    Taint::new(DISRUPTED, Effect::NoSchedule)
}

/// Whether a starting Node is expected to lose this taint by itself.
pub fn is_ephemeral(taint: &Taint) -> bool {
    match (taint.key.as_str(), taint.effect) {
        ("node.kubernetes.io/not-ready", Effect::NoSchedule | Effect::NoExecute)
        | ("node.kubernetes.io/unreachable", Effect::NoSchedule)
        | ("node.kubernetes.io/network-unavailable", Effect::NoSchedule)
        | (CLOUD_UNINITIALIZED, Effect::NoSchedule)
        | ("node.cluster.x-k8s.io/uninitialized", Effect::NoSchedule)
        | (UNREGISTERED, Effect::NoExecute) => true,
        (key, _) => key.starts_with("readiness.k8s.io/"),
    }
}

/// Whether every provider is expected to know this label.
pub fn is_well_known(key: &str) -> bool {
    use names::{ARCH, INSTANCE_TYPE, OS, REGION, ZONE};
    let windows_build = "node.kubernetes.io/windows-build";
    [NODE_POOL, PROVISIONER, CAPACITY_TYPE, ZONE, REGION, INSTANCE_TYPE, ARCH, OS, windows_build]
        .contains(&key)
}
