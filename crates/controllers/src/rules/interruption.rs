//! The provider's notice that it will stop a claim's instance, as it is stored on the claim.

use std::{fmt, time::Duration};

use cloudprovider::InterruptionKind;
use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, OfferingId, keys};
use serde::{Deserialize, Serialize};

use super::pods_of;
use crate::{runtime::age, store::Record};

/// From this long before the deadline, no budget and no protection holds up the replacement.
const IMMINENT: Duration = Duration::from_hours(1);
/// What a drain needs besides its pods' grace.
const DRAIN_MARGIN: Duration = Duration::from_secs(30);
/// A drain gets half of a long notice, up to this, because PodDisruptionBudgets slow it down.
const LONG_DRAIN: Duration = Duration::from_mins(15);

/// Longer than Kubernetes takes to notice that a machine has stopped.
const OUTLIVED_AFTER: Duration = Duration::from_mins(2);

pub(crate) const NOTICE: Record<Notice> = Record::new(keys::INTERRUPTION);

/// The annotation `joiner/interruption`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Notice {
    pub(crate) kind: InterruptionKind,
    pub(crate) deadline: Timestamp,
    /// When Joiner learnt of it.
    pub(crate) since: Timestamp,
}

impl Notice {
    pub(crate) fn of(claim: &Claim) -> Option<Self> {
        NOTICE.on(&claim.meta).ok()
    }

    /// The stored notice, unless the node has outlived it.
    pub(crate) fn in_force(view: &View, claim: &Claim, now: Timestamp) -> Option<Self> {
        Self::of(claim).filter(|it| !it.is_outlived(view, claim, now))
    }

    /// Whether the node works well after the deadline, as after a reboot during a pause.
    pub(crate) fn is_outlived(&self, view: &View, claim: &Claim, now: Timestamp) -> bool {
        age(self.deadline, now) > OUTLIVED_AFTER
            && !claim.meta.is_deleting()
            && view.nodes_of(claim).any(|node| node.is_ready())
    }

    /// How long is left until the drain must begin, whether or not a replacement is ready.
    pub(crate) fn until_drain(&self, view: &View, claim: &Claim, now: Timestamp) -> Duration {
        let graces = pods_of(view, claim).filter_map(|pod| pod.spec.grace_seconds.try_into().ok());
        let needed = Duration::from_secs(graces.max().unwrap_or(0)).saturating_add(DRAIN_MARGIN);
        let allowed = (age(self.since, self.deadline) / 2).min(LONG_DRAIN);
        age(now, self.deadline).saturating_sub(needed.max(allowed))
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the cloud will stop its instance at {:.0} ({:?})", self.deadline, self.kind)
    }
}

pub(crate) fn is_imminent(claim: &Claim, now: Timestamp) -> bool {
    Notice::of(claim).is_some_and(|it| age(now, it.deadline) <= IMMINENT)
}

/// The claim's offering, if the cloud is reclaiming that capacity.
pub(crate) fn reclaimed_offering(claim: &Claim) -> Option<OfferingId> {
    Notice::of(claim).filter(|it| it.kind == InterruptionKind::Spot).and_then(|_| claim.offering())
}
