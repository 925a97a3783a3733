//! The arithmetic of node lifecycle management: exact quantities, label requirements, status
//! conditions, and the smallest patch that turns one object into another. Nothing here has a
//! client, a runtime or a clock.
//!
//! ```
//! use lifecycle_core::{Meta, Patch, Quantity};
//!
//! let total = "1Gi".parse::<Quantity>()? + "512Mi".parse()?;
//! assert_eq!(total.to_string(), "1536Mi");
//!
//! let stored = Meta::named("node-1");
//! let mut wanted = stored.clone();
//! wanted.labels.set("team", "infra");
//! assert_eq!(
//!     Patch::new().metadata(&stored, &wanted).against(&stored),
//!     Some(serde_json::json!({"metadata": {"labels": {"team": "infra"}}})),
//! );
//! # Ok::<(), lifecycle_core::QuantityError>(())
//! ```

mod condition;
mod hash;
mod intern;
mod map;
pub mod merge;
mod meta;
pub mod names;
mod patch;
mod quantity;
mod requirement;
mod resources;
mod selector;
mod taint;
pub mod text;

pub use condition::{Condition, ConditionStatus, ConditionStyle, Conditions, Stamp};
pub use hash::SeededState;
pub use intern::{Interner, MapInterner};
pub use map::{Labels, SortedMap};
pub use meta::{Meta, OwnerRef};
pub use patch::Patch;
pub use quantity::{Quantity, QuantityError};
pub use requirement::{Operator, Requirement, RequirementSpec, Requirements};
pub use resources::Resources;
pub use selector::LabelSelector;
pub use taint::{Effect, Taint, Toleration, TolerationOperator};

#[cfg(test)]
mod properties;
