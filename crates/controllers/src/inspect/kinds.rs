//! The kinds that a command reads if the user may.

use cluster_state::Kind;

/// The kinds that a drain reads besides pods, their budgets and their volume claims.
pub(super) const WORKLOAD_KINDS: [Kind; 5] =
    [Kind::Deployment, Kind::StatefulSet, Kind::Job, Kind::Service, Kind::ResourceQuota];

/// The kinds that a simulation reads besides claims, pools, Nodes, pods and their budgets.
pub(super) const FURTHER_KINDS: [Kind; 6] = [
    Kind::DaemonSet,
    Kind::Namespace,
    Kind::VolumeClaim,
    Kind::Volume,
    Kind::StorageClass,
    Kind::CsiNode,
];
