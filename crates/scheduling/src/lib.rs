//! Plans the cheapest nodes that fit pending pods. [`solve`] is a pure function: it has no client,
//! clock or randomness, and the same [`Problem`] always gives the same [`Plan`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use lifecycle_api::{ApiVersion, Catalogue, InstanceType, Offering, Pod, Pool};
//! use lifecycle_core::{Meta, Quantity};
//! use scheduling::{PendingPod, PoolSupply, Problem};
//!
//! let size = |name, cpus, price| {
//!     let capacity = [("cpu", Quantity::whole(cpus)), ("pods", Quantity::whole(110))];
//!     let offering = Offering::new("zone-a", "on-demand", price);
//!     InstanceType::new(name, capacity.into_iter().collect(), vec![offering])
//! };
//! let catalogue = Catalogue::new(vec![size("small", 2, 0.1), size("large", 8, 0.3)]);
//! let pool = Pool::new(ApiVersion::V1, Meta::named("default"));
//! let pod: Arc<Pod> = serde_json::from_value(serde_json::json!({
//!     "spec": {"containers": [{"resources": {"requests": {"cpu": 1}}}]},
//! }))?;
//!
//! let mut problem = Problem::default();
//! problem.pools.push(PoolSupply::new(Arc::new(pool), catalogue));
//! problem.pods = vec![PendingPod::new(pod); 10];
//!
//! let plan = scheduling::solve(&problem);
//! let types: Vec<_> = plan.new_nodes.iter().map(|node| &node.offering.instance_type).collect();
//! assert_eq!(types, ["large", "small"]);
//! assert!(plan.unplaced.is_empty());
//! # Ok::<(), serde_json::Error>(())
//! ```
//!
//! # How it works
//!
//! Every offering of every pool, and every existing node, is a row of one table, so the nodes that
//! a pod's selectors and tolerations allow are a bit set. Interchangeable pods form a class. Then:
//!
//! 1. Pods with a [hint](PendingPod::hint) return to the node that an earlier plan chose.
//! 2. Pods whose place depends on other pods are placed one by one: on an existing node, on a
//!    planned node, which grows as it fills, or on a new one.
//! 3. The rest are bin-packed node by node. A small linear program gives each resource a unit
//!    price, and the solver picks the instance type whose pods have the most value for its price.
//! 4. Pods that spread constraints still block are retried, counting only the domains that have
//!    nodes, as kube-scheduler does.
//! 5. The pods of a few planned nodes at a time are packed again where that lowers the price. This
//!    is exact for a small plan.
//!
//! [`consolidate`] uses the solver to find the nodes of a running fleet that cheaper ones can replace.

mod amounts;
mod binding;
mod claim;
pub mod consolidate;
mod daemons;
mod demand;
mod explain;
mod free_index;
mod mask;
mod matcher;
mod min_values;
mod options;
mod pack;
mod pending;
mod place;
mod plan;
mod pricing;
mod problem;
mod reach;
mod repack;
mod row_table;
mod rules;
mod selector;
mod sizing;
mod solve;
mod state;
mod stock;
mod tables;
mod template;
mod topology;
mod volumes;

pub use daemons::lacking_daemons;
pub use plan::{Cause, NewNode, Placement, Plan, Reason, Unplaced, Unsupported};
pub use problem::{AttachLimits, ExistingNode, PendingPod, PoolSupply, Problem};
pub use solve::solve;

#[cfg(test)]
mod tests;
