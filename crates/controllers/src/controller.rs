//! The controllers, and what each one needs.

use std::{fmt, str::FromStr};

use cluster_state::Kind;
use lifecycle_api::ApiVersion;

/// One of Joiner's controllers. Each is also a binary, `joiner-<name>`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Controller {
    /// Launches or links each claim's instance, and gives up on claims that do not come up.
    Launch,
    /// Joins Nodes to their claims, and marks them initialized.
    Registration,
    /// Keeps each pool's `status.resources`.
    Counter,
    /// Removes claims without instances and instances without claims.
    Gc,
    /// Drains Nodes, deletes instances and releases finalizers.
    Termination,
    /// Creates claims for pending pods and for static pools, and keeps the pools' conditions.
    Provisioning,
    /// Replaces and removes drifted, expired, empty and unhealthy nodes.
    Disruption,
    /// Plays the kubelet of simulated nodes.
    #[cfg(feature = "kwok")]
    Kwok,
}

impl Controller {
    /// Every controller.
    pub const ALL: &[Self] = &[
        Self::Launch,
        Self::Registration,
        Self::Counter,
        Self::Gc,
        Self::Termination,
        Self::Provisioning,
        Self::Disruption,
        #[cfg(feature = "kwok")]
        Self::Kwok,
    ];

    /// Its name in flags, Leases and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Launch => "launch",
            Self::Registration => "registration",
            Self::Counter => "counter",
            Self::Gc => "gc",
            Self::Termination => "termination",
            Self::Provisioning => "provisioning",
            Self::Disruption => "disruption",
            #[cfg(feature = "kwok")]
            Self::Kwok => "kwok",
        }
    }

    /// Whether it calls the cloud.
    pub fn needs_provider(self) -> bool {
        self.reads_claims() && !matches!(self, Self::Registration | Self::Counter)
    }

    /// All but the stand-in kubelet do.
    pub(crate) fn reads_claims(self) -> bool {
        #[cfg(feature = "kwok")]
        return self != Self::Kwok;
        #[cfg(not(feature = "kwok"))]
        true
    }

    /// The kinds that it watches, node classes apart.
    pub(crate) fn kinds(self, versions: &[ApiVersion]) -> Vec<Kind> {
        let (reads_pools, others): (bool, &[Kind]) = match self {
            Self::Launch | Self::Counter => (true, &[]),
            Self::Registration | Self::Gc => (false, &[]),
            Self::Termination => (
                false,
                &[Kind::Pod, Kind::DisruptionBudget, Kind::VolumeAttachment, Kind::VolumeClaim],
            ),
            Self::Provisioning => (
                true,
                &[
                    Kind::Pod,
                    Kind::DisruptionBudget,
                    Kind::DaemonSet,
                    Kind::Namespace,
                    Kind::VolumeClaim,
                    Kind::Volume,
                    Kind::StorageClass,
                    Kind::CsiNode,
                ],
            ),
            Self::Disruption => (true, &[Kind::Pod, Kind::DisruptionBudget]),
            #[cfg(feature = "kwok")]
            Self::Kwok => (false, &[Kind::Pod]),
        };
        let claims = versions.iter().filter(|_| self.reads_claims()).map(|v| Kind::Claim(*v));
        let pools = versions.iter().filter(|_| reads_pools).map(|v| Kind::Pool(*v));
        claims.chain(pools).chain([Kind::Node]).chain(others.iter().copied()).collect()
    }
}

impl fmt::Display for Controller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Controller {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.iter().copied().find(|known| known.name() == name.trim()).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|known| known.name()).collect();
            format!("the controllers are {}", names.join(", "))
        })
    }
}
