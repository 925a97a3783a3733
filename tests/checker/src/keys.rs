//! The names that the rules look for. They are spelled out here, not taken from Joiner's crates, so
//! that a mistake there cannot hide itself.

/// Joiner's finalizer on claims and Nodes.
pub const FINALIZER: &str = "karpenter.sh/termination";
/// The taint of a Node that is about to go.
pub const DISRUPTED_TAINT: &str = "karpenter.sh/disrupted";
/// The annotation of a claim that has been chosen for disruption.
pub const DISRUPTION_MARK: &str = "joiner/disruption";
/// The annotation that protects a Node or a pod.
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
/// The label with a machine's type.
pub const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
/// The label with a machine's zone.
pub const ZONE: &str = "topology.kubernetes.io/zone";
/// The label that says whether a machine is spot.
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";

/// A taint that an agent removes soon.
pub const STARTUP_TAINT: &str = "example.test/starting";
/// A taint that no pool declares and no one removes.
pub const LASTING_TAINT: &str = "example.test/undeclared";
/// The pool whose machines always work. Its pods have its name in their label `app`.
pub const HEALTHY_POOL: &str = "healthy";
/// A label in each pool's template, with the pool's name. A Node has it from its start.
pub const POOL_LABEL: &str = "example.test/pool";
/// A label in a pool's template, whose value grows with each edit.
pub const GENERATION: &str = "example.test/generation";
/// What the keys of the other writer's labels, annotations, taints and conditions start with.
pub const OTHER_PREFIX: &str = "other.test/";
/// The other writer's finalizer on Nodes.
pub const OTHER_FINALIZER: &str = "other.test/hold";
