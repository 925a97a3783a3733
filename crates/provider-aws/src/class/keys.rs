//! The labels, annotations and tags of Karpenter's AWS provider.

/// What the names of its launch templates, and most of these keys, start with.
pub(crate) const PREFIX: &str = "karpenter.k8s.aws/";
/// The finalizer of a class.
pub(crate) const FINALIZER: &str = "karpenter.k8s.aws/termination";

/// Label and tag: the class.
pub(crate) const NODE_CLASS: &str = "karpenter.k8s.aws/ec2nodeclass";
/// Tag: the cluster's name.
pub(crate) const CLUSTER_NAME: &str = "eks:eks-cluster-name";
/// Tag: `owned`, if the cluster's name follows.
pub(crate) const OWNER_PREFIX: &str = "kubernetes.io/cluster/";

/// What the labels that describe an instance type start with.
pub(crate) const INSTANCE: &str = "karpenter.k8s.aws/instance-";
pub(crate) const GPU_COUNT: &str = "karpenter.k8s.aws/instance-gpu-count";
pub(crate) const ACCELERATOR_COUNT: &str = "karpenter.k8s.aws/instance-accelerator-count";
pub(crate) const TENANCY: &str = "karpenter.k8s.aws/instance-tenancy";
pub(crate) const ZONE_ID: &str = "topology.k8s.aws/zone-id";
pub(crate) const RESERVATION_ID: &str = "karpenter.k8s.aws/capacity-reservation-id";
pub(crate) const RESERVATION_TYPE: &str = "karpenter.k8s.aws/capacity-reservation-type";
pub(crate) const RESERVATION_INTERRUPTIBLE: &str =
    "karpenter.k8s.aws/capacity-reservation-interruptible";

/// Class and claim annotation: the hash of the class.
pub(crate) const HASH: &str = "karpenter.k8s.aws/ec2nodeclass-hash";
/// Class and claim annotation: the algorithm behind [`HASH`].
pub(crate) const HASH_VERSION: &str = "karpenter.k8s.aws/ec2nodeclass-hash-version";
/// Class annotation: `<generation>/<hash>` as Joiner last computed it.
pub(crate) const COMPUTED_HASH: &str = "joiner/computed-hash";
/// Claim annotation: the instance profile of its instance.
pub(crate) const PROFILE: &str = "karpenter.k8s.aws/instance-profile-name";

/// The resource that counts Elastic Fabric Adapters.
pub(crate) const EFA: &str = "vpc.amazonaws.com/efa";
