//! Joiner's controllers, to embed in an operator or to run as binaries.
//!
//! An [`Operator`] runs any set of [`Controller`]s over one cache. The crate installs no log
//! subscriber, metrics recorder or signal handler, except in the module `cli`, which is behind
//! the feature of that name.
//!
//! ```
//! use controllers::{Controller, Operator};
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let crds = lifecycle_api::crds(lifecycle_api::ApiVersion::V1);
//! # let control_plane = testbed::ControlPlane::builder().crds(crds).start().await?;
//! # let client = control_plane.client();
//!
//! let operator = Operator::builder(client)
//!     .controllers([Controller::Registration, Controller::Counter])
//!     .claim_filter(|claim| claim.pool_name() == Some("mine"))
//!     .build()
//!     .await?;
//! let cluster = operator.cluster();
//! // Any future can be the shutdown signal. This one ends the run once the cache is full.
//! operator.run(cluster.synced()).await?;
//! assert_eq!(cluster.view().claims().count(), 0);
//! # Ok(())
//! # }
//! ```

mod claim_control;
#[cfg(feature = "cli")]
pub mod cli;
pub mod clock;
mod controller;
mod definitions;
mod error;
mod hash;
#[cfg(feature = "cli")]
pub mod inspect;
#[cfg(test)]
mod layering;
mod node_control;
mod operator;
#[cfg(feature = "cli")]
mod permissions;
mod reconcilers;
mod rules;
mod runtime;
mod settings;
mod simulation;
mod store;
mod supply;
#[cfg(test)]
mod testing;

pub use claim_control::ClaimControl;
pub use controller::Controller;
pub use error::Error;
pub use node_control::{NodeControl, Requester};
pub use operator::{Builder, Operator};
pub use settings::Settings;

/// What the chart and the reference manual are generated from.
pub mod declared {
    #[cfg(feature = "cli")]
    pub use crate::permissions::{Permissions, Subject, node_class, permissions, rules};
    pub use crate::runtime::{
        ControllerDef,
        metrics::catalogue::{METRICS, Metric, Shape},
    };
}
