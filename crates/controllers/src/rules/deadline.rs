//! When a drain has to end, whatever protects its pods.

use jiff::Timestamp;
use lifecycle_api::{Claim, keys};

use super::interruption;

/// The deadline of a deleting claim's drain: its own, or that of an interruption that is near.
pub(crate) fn of(claim: &Claim) -> Option<Timestamp> {
    own(claim).into_iter().chain(interruption::drain_deadline(claim)).min()
}

/// The deadline in the claim's annotation. One that passed during the claim's life is ignored:
/// the repair of an earlier release could leave it on a node that then recovered.
pub(crate) fn own(claim: &Claim) -> Option<Timestamp> {
    let life = claim.meta.created.zip(claim.meta.deleted);
    let is_stale = |at| life.is_some_and(|(created, deleted)| (created..deleted).contains(&at));
    claim.annotated_time(keys::TERMINATION_DEADLINE).filter(|at| !is_stale(*at))
}
