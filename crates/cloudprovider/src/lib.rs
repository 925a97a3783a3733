//! How Joiner reaches a cloud: the [`CloudProvider`] trait.

mod error;
mod groups;
mod instance;
mod provider;
mod request;

pub use async_trait::async_trait;
pub use error::Error;
pub use groups::{NodeGroup, NodeGroups};
pub use instance::{Instance, InstanceRef, InstanceState};
pub use lifecycle_api::{Catalogue, ClassKind, InstanceType, Offering, OfferingId};
pub use provider::{CloudProvider, HookOutcome, ProviderInfo, RegistrationHook, RepairPolicy};
pub use request::{CreateRequest, Template};
