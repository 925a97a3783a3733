//! The provider's notice that it will stop a claim's instance, and when that justifies force.
//!
//! Pauses, budgets, protections and PodDisruptionBudgets give way only to a deadline that
//! [is near](is_near).

use std::{fmt, time::Duration};

use cloudprovider::InterruptionKind;
use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, Node, OfferingId, keys};
use serde::{Deserialize, Serialize};

use super::pods_of;
use crate::{
    runtime::{age, time_left},
    store::Record,
};

/// From this long before the deadline, no budget and no protection holds up the replacement.
const IMMINENT: Duration = Duration::from_hours(1);
/// A notice counts from this long before its deadline, or from halfway through the claim's life.
const HORIZON: Duration = Duration::from_hours(24);
/// What a drain needs besides its pods' grace.
const DRAIN_MARGIN: Duration = Duration::from_secs(30);
/// A drain gets half of a long notice, up to this, because PodDisruptionBudgets slow it down.
const LONG_DRAIN: Duration = Duration::from_mins(15);

/// Longer than Kubernetes takes to notice that a machine has stopped.
const OUTLIVED_AFTER: Duration = Duration::from_mins(2);
/// How long the first poll after an outage may take. It is well within [`DRAIN_MARGIN`].
const FIRST_POLL: Duration = Duration::from_secs(5);

pub(crate) const NOTICE: Record<Notice> = Record::new(keys::INTERRUPTION);

/// The annotation `joiner/interruption`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Notice {
    pub(crate) kind: InterruptionKind,
    pub(crate) deadline: Timestamp,
    /// When Joiner learnt of it.
    pub(crate) since: Timestamp,
    /// Whether the deadline has come near, which tells a drain that began earlier.
    #[serde(default, rename = "near", skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_near: bool,
    /// Whether a queue has delivered it. That happens once, so it is never withdrawn or put off.
    #[serde(default, rename = "delivered", skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_delivered: bool,
    /// Whether it is only kept until it [counts].
    #[serde(default, rename = "early", skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_early: bool,
}

pub(crate) fn is_near(deadline: Timestamp, now: Timestamp) -> bool {
    age(now, deadline) <= IMMINENT
}

/// Whether a deadline that the provider reports for the claim counts now. If every distant one did,
/// new machines that come with one would replace each other without end.
pub(crate) fn counts(claim: &Claim, deadline: Timestamp, now: Timestamp) -> bool {
    let lived = age(claim.meta.created.unwrap_or(now), now);
    age(deadline, now) <= OUTLIVED_AFTER && age(now, deadline) <= lived.max(HORIZON)
}

impl Notice {
    pub(crate) fn of(claim: &Claim) -> Option<Self> {
        NOTICE.on(&claim.meta).ok().filter(|it| !it.is_early)
    }

    /// The stored notice, unless the node has outlived it.
    pub(crate) fn in_force(view: &View, claim: &Claim, now: Timestamp) -> Option<Self> {
        Self::of(claim).filter(|it| !it.is_outlived(view, claim, now))
    }

    /// Whether the node has worked well after the deadline, as after a reboot.
    pub(crate) fn is_outlived(&self, view: &View, claim: &Claim, now: Timestamp) -> bool {
        let is_late = |time| age(self.deadline, time) > OUTLIVED_AFTER;
        let has_worked = |node: &Node| {
            node.is_ready() || node.condition("Ready").and_then(|it| it.since).is_some_and(is_late)
        };
        is_late(now)
            && !claim.meta.is_deleting()
            && (is_late(self.since) || view.nodes_of(claim).any(|node| has_worked(node)))
    }

    /// How long is left until the drain must begin, whether or not a replacement is ready.
    pub(crate) fn until_drain(&self, view: &View, claim: &Claim, now: Timestamp) -> Duration {
        let running = pods_of(view, claim).filter(|pod| !pod.is_finished());
        let graces = running.filter_map(|pod| pod.spec.grace_seconds.try_into().ok());
        let needed = Duration::from_secs(graces.max().unwrap_or(0)).saturating_add(DRAIN_MARGIN);
        let allowed = (age(self.since, self.deadline) / 2).min(LONG_DRAIN);
        age(now, self.deadline).saturating_sub(needed.max(allowed).min(IMMINENT))
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { deadline, kind, .. } = self;
        match kind.has_happened() {
            true => write!(f, "the cloud reports that its instance does not work ({kind:?})"),
            false => write!(f, "the cloud will stop its instance at {deadline:.0} ({kind:?})"),
        }
    }
}

pub(crate) fn is_imminent(claim: &Claim, now: Timestamp) -> bool {
    Notice::of(claim).is_some_and(|it| is_near(it.deadline, now))
}

/// How long the claim is left alone for a poll to confirm its notice, which may have been withdrawn
/// or put off before Joiner `resumed`.
pub(crate) fn until_confirmed(
    claim: &Claim,
    resumed: Timestamp,
    now: Timestamp,
) -> Option<Duration> {
    Notice::of(claim).filter(|it| !it.is_delivered && it.since < resumed)?;
    time_left(resumed, FIRST_POLL, now).filter(|left| *left <= FIRST_POLL)
}

/// The cloud's deadline for the claim's drain, once it is near.
pub(crate) fn drain_deadline(claim: &Claim) -> Option<Timestamp> {
    let began_near = |it: &Notice| claim.meta.deleted.is_some_and(|at| is_near(it.deadline, at));
    Notice::of(claim).filter(|it| it.is_near || began_near(it)).map(|it| it.deadline)
}

/// The claim's offering, if the cloud is reclaiming that capacity.
pub(crate) fn reclaimed_offering(claim: &Claim) -> Option<OfferingId> {
    Notice::of(claim).filter(|it| it.kind == InterruptionKind::Spot).and_then(|_| claim.offering())
}
