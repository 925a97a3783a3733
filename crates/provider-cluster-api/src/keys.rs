//! The labels and annotations that the provider reads and writes.

pub(crate) const GROUP: &str = "cluster.x-k8s.io";

pub(crate) const CLUSTER_NAME: &str = "cluster.x-k8s.io/cluster-name";
pub(crate) const CONTROL_PLANE: &str = "cluster.x-k8s.io/control-plane";
pub(crate) const WATCH_FILTER: &str = "cluster.x-k8s.io/watch-filter";
pub(crate) const PAUSED: &str = "cluster.x-k8s.io/paused";
pub(crate) const CLONED_FROM_NAME: &str = "cluster.x-k8s.io/cloned-from-name";
pub(crate) const CLONED_FROM_KIND: &str = "cluster.x-k8s.io/cloned-from-groupkind";
pub(crate) const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
pub(crate) const MACHINE_FINALIZER: &str = "machine.cluster.x-k8s.io";
pub(crate) const SKIP_DRAIN: &str = "machine.cluster.x-k8s.io/exclude-node-draining";
pub(crate) const SKIP_VOLUME_WAIT: &str =
    "machine.cluster.x-k8s.io/exclude-wait-for-node-volume-detach";
pub(crate) const SKIP_PREFLIGHT: &str = "machineset.cluster.x-k8s.io/skip-preflight-checks";
/// What the keys of cluster-autoscaler's annotations for a node's size start with.
pub(crate) const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io/";
/// Deployment label: a class without a selector selects it.
pub(crate) const MEMBER: &str = "node.cluster.x-k8s.io/karpenter-member";
/// The labels by which a MachineSet, a MachinePool or a control plane finds its Machines.
pub(crate) const MEMBERSHIP: [&str; 6] = [
    "cluster.x-k8s.io/deployment-name",
    "cluster.x-k8s.io/set-name",
    "cluster.x-k8s.io/pool-name",
    "cluster.x-k8s.io/control-plane-name",
    CONTROL_PLANE,
    "machine-template-hash",
];

/// Deployment annotation: the price per hour.
pub(crate) const PRICE: &str = "joiner/price";
/// Deployment annotation: the failure domains to use, each perhaps with its zone, as in `1=east-1`.
pub(crate) const FAILURE_DOMAINS: &str = "joiner/failure-domains";
/// Machine label: the claim's UID.
pub(crate) const CLAIM_UID: &str = "joiner/claim-uid";
/// Machine label, for people: the claim's name.
pub(crate) const CLAIM: &str = "joiner/claim";
/// Machine label: the deployment that it was cloned from.
pub(crate) const DEPLOYMENT: &str = "joiner/machine-deployment";
/// Machine annotation: all that is needed to finish its launch, as JSON.
pub(crate) const LAUNCH: &str = "joiner/launch";
/// Machine annotation: its bootstrap config and its infrastructure machine have been created.
pub(crate) const CLONED: &str = "joiner/cloned";
/// Machine annotation: the keys of the labels and annotations that it has from its deployment, as JSON.
pub(crate) const PROPAGATED: &str = "joiner/propagated";
/// Machine annotation: when Joiner gave up waiting for it.
pub(crate) const NEVER_PROVISIONED: &str = "joiner/never-provisioned";
/// Claim annotation: `<namespace>/<name>` of its Machine.
pub(crate) const MACHINE: &str = "joiner/cluster-api-machine";
