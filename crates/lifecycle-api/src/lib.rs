//! Karpenter's API as Rust types, and slim forms of the Kubernetes objects around it.
//!
//! [`v1`] and [`v1alpha5`] hold the custom resources as they are stored. [`Claim`] and [`Pool`]
//! read either version, so that a controller is written once; what differs between the versions
//! is data on [`ApiVersion`]. The crate has no client.
//!
//! ```
//! use lifecycle_api::{ApiVersion, Claim, Stage};
//!
//! let claim: Claim = serde_json::from_value(serde_json::json!({
//!     "apiVersion": "karpenter.sh/v1alpha5",
//!     "metadata": {"name": "web-1", "labels": {"karpenter.sh/provisioner-name": "web"}},
//!     "status": {"conditions": [{"type": "MachineLaunched", "status": "True"}]},
//! }))?;
//! assert_eq!(claim.version, ApiVersion::V1Alpha5);
//! assert_eq!(claim.pool_name(), Some("web"));
//! assert!(claim.has_reached(Stage::Launched));
//! # Ok::<(), serde_json::Error>(())
//! ```

mod affinity;
mod buffer;
mod catalogue;
mod claim;
mod class;
mod crd_rules;
mod crds;
mod disruption;
mod duration;
pub mod hash;
mod invalid;
pub mod keys;
mod kubelet;
mod namespaced;
mod node;
mod overlay;
mod owner;
mod pod;
mod pod_wire;
mod pool;
mod pool_state;
mod status;
pub mod storage;
pub mod v1;
pub mod v1alpha5;
mod validation;
mod version;
mod workload;

pub use affinity::{
    Affinity, InclusionPolicy, NodeAffinity, NodeSelector, NodeSelectorTerm, PodAffinity,
    PodAffinityTerm, PreferredNodeTerm, PreferredPodTerm, SpreadConstraint, WhenUnsatisfiable,
};
pub use buffer::{BufferRef, BufferSpec, BufferStatus, CapacityBuffer};
pub use catalogue::{Catalogue, Choice, InstanceType, Offering, OfferingId, price_by_size};
pub use claim::{Claim, ClaimSpec};
pub use class::{
    ClassKind, ClassRef, KWOKNodeClass, KWOKNodeClassSpec, NodeClass, NodeClassStatus,
};
pub use crds::{all_crds, class_crd, crds};
pub use disruption::{Disruption, DisruptionReason, Replacement};
pub use duration::{DurationError, DurationText, parse_duration};
pub use invalid::Invalid;
pub use namespaced::{ResourceQuota, Service};
pub use node::{Node, NodeCondition};
pub use overlay::{NodeOverlay, OverlayRejection, OverlayStatus};
pub use owner::{Deployment, Job, StatefulSet};
pub use pod::{HostPort, Phase, Pod, PodSpec, PodStatus, Protection, Workload};
pub use pool::Pool;
pub use pool_state::{PoolState, PoolStateSpec};
pub use status::{ClaimStatus, PoolStatus};
pub use validation::validate_requirement;
pub use version::{ApiVersion, Key, Marker, Stage};
pub use workload::{DaemonSet, DisruptionBudget, Namespace};
