//! A cloud's notice that it will stop an instance.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Says that an instance will stop, and when.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(expecting = "an interruption")]
#[non_exhaustive]
pub struct Interruption {
    /// The instance's provider ID.
    #[serde(rename = "providerID")]
    pub provider_id: String,
    /// Why it will stop.
    pub kind: InterruptionKind,
    /// When it may stop at the earliest.
    pub deadline: Timestamp,
}

impl Interruption {
    /// The notice that the instance `provider_id` may stop at `deadline`.
    pub fn new(
        provider_id: impl Into<String>,
        kind: InterruptionKind,
        deadline: Timestamp,
    ) -> Self {
        Self { provider_id: provider_id.into(), kind, deadline }
    }
}

/// One message of a provider's queue.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct InterruptionMessage {
    /// What [acknowledges](crate::CloudProvider::acknowledge_interruption) it.
    pub receipt: String,
    /// What it announces. A message that is of no interest has none, and is acknowledged at once.
    pub notices: Vec<Interruption>,
}

impl InterruptionMessage {
    /// The message with this `receipt`.
    pub fn new(receipt: impl Into<String>, notices: Vec<Interruption>) -> Self {
        Self { receipt: receipt.into(), notices }
    }
}

/// Why a cloud stops an instance.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum InterruptionKind {
    /// It reclaims spot capacity, so the instance's offering is set aside too.
    Spot,
    /// It has planned maintenance of this one machine.
    Maintenance,
    /// The capacity reservation that the instance runs in ends, and takes the instance with it.
    ReservationEnding,
    /// The machine fails the cloud's health checks.
    FailedCheck,
    /// Somebody has stopped or terminated the machine.
    Stopped,
}

impl InterruptionKind {
    /// Whether it reports a fault and not a plan. Its deadline then only says how long the drain may
    /// take: one in the past means now, and a later report does not move it.
    pub fn has_happened(self) -> bool {
        matches!(self, Self::FailedCheck | Self::Stopped)
    }
}
