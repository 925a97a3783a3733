//! One planned node, as the report lists it.

use lifecycle_api::{Choice, OfferingId};
use lifecycle_core::Resources;
use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Row {
    pub(crate) pool: String,
    #[serde(flatten)]
    pub(crate) offering: OfferingId,
    pub(crate) price_per_hour: f64,
    /// The number of pods, without DaemonSet pods.
    pub(crate) pods: usize,
    /// The pods' summed requests. On a dynamic pool's node they include DaemonSet pods.
    pub(crate) requests: Resources,
    pub(crate) allocatable: Resources,
}

impl Row {
    /// A node without pods.
    pub(crate) fn empty(pool: &str, choice: &Choice) -> Self {
        Self {
            pool: pool.into(),
            offering: choice.id(),
            price_per_hour: choice.offering.price,
            pods: 0,
            requests: Resources::new(),
            allocatable: choice.instance_type.allocatable().normalized(),
        }
    }
}
