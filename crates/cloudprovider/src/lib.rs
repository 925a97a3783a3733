//! How Joiner reaches a cloud: the [`CloudProvider`] trait, providers that implement it, and the
//! means to test one.
//!
//! | Module | Feature | What it is |
//! | --- | --- | --- |
//! | `kwok` | `kwok` | simulated machines, with [`NodeGroups`] |
//! | `definition` | `cli` | a provider as one value, with its flags, class CRD, rights and timeouts |
//! | [`fake`] | | a cloud in memory, with scripted failures |
//! | [`conformance`] | | the rules that every provider must keep, as one test |
//! | `manifests` | `manifests` | a reader for Kubernetes objects in YAML or JSON |
//!
//! ```
//! use cloudprovider::{CloudProvider, CreateRequest, Error, LaunchContext, fake::Fake};
//! use lifecycle_api::{ApiVersion, Claim, ClaimSpec};
//! use lifecycle_core::Meta;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Error> {
//! let cloud = Fake::new();
//! let template = LaunchContext::new("my-cluster", None, None);
//! let catalogue = cloud.instance_types(&template).await?;
//! let cheapest = catalogue.suitable(&Default::default(), &Default::default())[0];
//!
//! let mut meta = Meta::named("web-1");
//! meta.uid = "5e1f".into();
//! let claim = Claim::new(ApiVersion::V1, meta, ClaimSpec::default());
//! let request = CreateRequest::new(template, claim, cheapest);
//!
//! // One claim gets one machine, however often it is asked for.
//! assert_eq!(cloud.create(&request).await?, cloud.create(&request).await?);
//!
//! cloud.delete(&request.earlier_instance()).await?;
//! assert!(matches!(cloud.get(&request.earlier_instance()).await, Err(Error::NotFound)));
//! # Ok(()) }
//! ```

pub mod checked;
pub mod conformance;
#[cfg(feature = "cli")]
pub mod definition;
pub mod digest;
mod error;
pub mod fake;
mod grant;
mod groups;
mod instance;
mod interruption;
#[cfg(feature = "kwok")]
pub mod kwok;
mod leader;
#[cfg(feature = "manifests")]
pub mod manifests;
mod metered;
mod provider;
mod request;
#[cfg(any(feature = "testing", test))]
pub mod testing;
pub mod validate;

pub use async_trait::async_trait;
pub use error::{Error, ShortageScope};
pub use grant::{Call, Grant, Reach};
pub use groups::{NodeGroup, NodeGroups};
pub use instance::{ClusterCheck, DeleteReason, Instance, InstanceRef, InstanceState};
pub use interruption::{Interruption, InterruptionKind, InterruptionMessage};
pub use leader::Leader;
pub use lifecycle_api::{Catalogue, ClassKind, InstanceType, Offering, OfferingId};
pub use metered::Metered;
pub use provider::{CloudProvider, HookOutcome, ProviderInfo, RegistrationHook, RepairPolicy};
pub use request::{Alternative, CreateRequest, LaunchContext};
