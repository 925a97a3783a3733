//! A slim, indexed cache of a cluster that joins Nodes to claims and keeps each pool's totals.
//!
//! [`Cluster`] holds the objects and has no client. [`Watches`] keeps it current with one watch
//! per kind, and replies to writes can be [observed](Cluster::observe) too, so nothing waits to
//! read its own write.
//!
//! ```
//! use cluster_state::{Cluster, Kind};
//! use lifecycle_api::{ApiVersion, Key};
//!
//! let cluster = Cluster::new([Kind::Node]);
//! let node = r#"{
//!     "metadata": {"name": "a", "labels": {"karpenter.sh/nodepool": "web"}},
//!     "status": {"capacity": {"cpu": "4"}}
//! }"#;
//! cluster.observe(Kind::Node.decode(node)?);
//! let totals = cluster.view().totals(&Key::new(ApiVersion::V1, "web"));
//! assert_eq!((totals.nodes, totals.capacity.amount("cpu").units()), (1, 4));
//! # Ok::<(), serde_json::Error>(())
//! ```

mod cause;
mod change;
mod cluster;
mod compact;
mod decode;
mod host;
mod index;
mod object;
mod pages;
mod protobuf;
mod reply;
mod table;
mod totals;
mod view;
mod watches;

pub use change::Change;
pub use cluster::{Cluster, Listing, Subscription};
pub use object::{Cached, Kind, Object, ResourceType};
pub use totals::Totals;
pub use view::{UnsavedRecords, View};
pub use watches::{Timeouts, WatchError, Watches};

#[cfg(test)]
mod properties;
