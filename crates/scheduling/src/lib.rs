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
//! Every offering of every pool, and every existing node, is a row of one table, so what a pod
//! asks of labels and taints becomes a bit set. Pods that ask the same form a class. Then:
//!
//! 1. Pods go back to the nodes that their hints name.
//! 2. Pods whose place depends on other pods are placed one by one: on an existing node, on a
//!    planned node, which grows as it fills, or on a new one.
//! 3. The rest are packed node by node. A small linear program prices each resource, and the type
//!    that holds the most worth for its price is bought.
//! 4. Pods that spread constraints still hold back are tried against only the domains that have
//!    nodes, which are the ones that kube-scheduler sees.

mod amounts;
mod claim;
mod demand;
mod explain;
mod fleet;
mod listing;
mod mask;
mod matcher;
mod pack;
mod place;
mod plan;
mod problem;
mod room_index;
mod rules;
mod selector;
mod sites;
mod sizing;
mod solve;
mod stock;
mod template;
mod topology;
mod volumes;
mod worth;

pub use plan::{Cause, NewNode, Placement, Plan, Reason, Unplaced, Unsupported};
pub use problem::{AttachLimits, ExistingNode, PendingPod, PoolSupply, Problem};
pub use solve::solve;

#[cfg(test)]
mod tests;
