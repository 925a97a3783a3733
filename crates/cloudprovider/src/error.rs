//! The errors that a provider can return.

use std::time::Duration;

use lifecycle_api::OfferingId;

/// A provider's failure. The controllers act on the variant, so it must be certain: when in
/// doubt, answer [`Error::Other`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The cloud says that there is no such instance of this cluster and claim.
    #[error("the instance does not exist")]
    NotFound,
    /// Nothing was created, because the offering and all its alternatives have run out. Another is
    /// tried.
    #[error("insufficient capacity: {0}")]
    InsufficientCapacity(String),
    /// Nothing was created, because more than this offering has run out, as when a quota is used
    /// up. An offering outside the scope is tried.
    #[error("insufficient capacity: {1}")]
    Shortage(ShortageScope, String),
    /// Nothing was created, because these offerings have run out. Each may also stand for a
    /// [scope](OfferingId::scopes). If none covers an offering of the request, the requested one
    /// counts too. Another is tried.
    #[error("insufficient capacity: {1}")]
    SoldOut(Vec<OfferingId>, String),
    /// Nothing was created, because the cloud has refused the request. It is repeated later.
    #[error("the request was refused: {0}")]
    Refused(String),
    /// Nothing was created, because the node class cannot be used.
    #[error("the node class is not ready: {0}")]
    ClassNotReady(String),
    /// Nothing was done, because the cloud or the provider has too many calls. The call is repeated
    /// later.
    #[error("the provider is throttled, so the call was not made")]
    Throttled {
        /// How long to wait first, if the cloud says.
        retry_after: Option<Duration>,
    },
    /// Anything else. The outcome of the call is unknown.
    #[error(transparent)]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

/// What has run out together with the requested offering. Each is of that offering's capacity type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[non_exhaustive]
pub enum ShortageScope {
    /// All offerings.
    CapacityType,
    /// The offerings in its zone.
    Zone,
    /// The types that have the same name up to the first `.` or `-`.
    Family,
}

impl ShortageScope {
    /// The ID that stands for all that has run out together with `offering`.
    pub fn around(self, offering: &OfferingId) -> OfferingId {
        match self {
            Self::CapacityType => offering.whole_capacity_type(),
            Self::Zone => offering.whole_zone(),
            Self::Family => offering.whole_family(),
        }
    }
}

impl Error {
    /// An untyped failure, from an error or from text.
    pub fn other(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(cause.into())
    }

    /// Whether nothing was created because capacity has run out.
    pub fn is_shortage(&self) -> bool {
        matches!(self, Self::InsufficientCapacity(_) | Self::Shortage(..) | Self::SoldOut(..))
    }
}
