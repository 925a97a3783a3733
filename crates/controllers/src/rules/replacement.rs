//! Reads the state of a replacement.

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, DisruptionReason, Key, Marker, keys};

use super::{drain, moves::StoredMove};
use crate::hash::HashSet;

/// The `joiner/failure` of a replacement that is deleted through no fault of its own or its pool.
pub(crate) const CALLED_OFF: &str = "called_off";
/// The `joiner/failure` of a replacement that is deleted because its command has failed.
pub(crate) const REFUSED: &str = "replacement_refused";

/// Whether the claim is deleted even if its pods fit nowhere, as an expired Machine is.
pub(crate) fn goes_regardless(claim: &Claim) -> bool {
    claim.version == ApiVersion::V1Alpha5
        && claim.disruption().is_some_and(|it| it.reason == DisruptionReason::Expired)
}

/// Whether the claim's replacement was refused or has been lost, so that the claim will stay.
pub(crate) fn has_failed(view: &View, claim: &Claim) -> bool {
    claim.disruption().and_then(|disruption| disruption.planned).is_some_and(|answer| {
        answer.blocked.is_some() && !goes_regardless(claim)
            || answer.claims().any(|key| view.claim(&key).is_none_or(|it| it.meta.is_deleting()))
    })
}

/// Whether the claim's conditions, or a notice of interruption, say that it should be replaced.
pub(crate) fn needs_replacement(claim: &Claim) -> bool {
    let kinds = [Marker::Drifted, Marker::Expired].map(|it| claim.version.marker_condition(it));
    kinds.iter().any(|kind| claim.status.conditions.is_true(kind))
        || claim.meta.annotations.contains(keys::INTERRUPTION)
}

/// The claims that provisioning has named as the replacements of `claim`.
pub(crate) fn replacements_of(claim: &Claim) -> Vec<Key> {
    claim.disruption().and_then(|it| it.planned).iter().flat_map(|it| it.claims()).collect()
}

/// The claims that the search for the move of `claim` has planned, whatever provisioning has answered.
pub(crate) fn planned_by_move(claim: &Claim) -> impl Iterator<Item = Key> {
    StoredMove::of(claim).into_iter().flat_map(|it| it.replacements).map(|it| it.key())
}

/// The claims that are to replace others, including those that only a move names so far.
/// Once a drain is long, only a nomination keeps an empty node for its pods.
pub(crate) fn awaited(view: &View, now: Timestamp) -> HashSet<Key> {
    let old = view.claims().filter(|it| !drain::is_long(it, now));
    old.flat_map(|it| planned_by_move(it).chain(replacements_of(it))).collect()
}
