//! The controllers' names.

use std::{fmt, str::FromStr};

macro_rules! controllers {
    ($(#[doc = $doc:literal] $(#[cfg($cfg:meta)])? $variant:ident = $module:ident,)*) => {
        /// One of Joiner's controllers. Each is also a binary, `joiner-<name>`.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum Controller {
            $(#[doc = $doc] $(#[cfg($cfg)])? $variant,)*
        }

        impl Controller {
            /// Every controller.
            pub const ALL: &[Self] = &[$($(#[cfg($cfg)])? Self::$variant,)*];

            /// Its name in flags, Leases and metrics.
            pub fn name(self) -> &'static str {
                match self {
                    $($(#[cfg($cfg)])? Self::$variant => stringify!($module),)*
                }
            }
        }
    };
}

controllers! {
    /// Launches or links each claim's instance, and deletes claims that do not come up in time.
    Launch = launch,
    /// Joins Nodes to their claims, and marks them initialized.
    Registration = registration,
    /// Keeps each pool's `status.resources`.
    Counter = counter,
    /// Removes claims without instances and instances without claims.
    Gc = gc,
    /// Drains Nodes, deletes instances and removes finalizers.
    Termination = termination,
    /// Creates claims for pending pods and for static pools, and keeps the pools' conditions.
    Provisioning = provisioning,
    /// Replaces and removes drifted, expired, empty and unhealthy nodes.
    Disruption = disruption,
    /// Acts as the kubelet of simulated nodes.
    #[cfg(feature = "kwok")]
    Kwok = kwok,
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
