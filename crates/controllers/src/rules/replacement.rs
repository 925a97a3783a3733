//! Reads the state of a replacement, and the back-off that follows one that was undone.

use std::time::Duration;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Claim, DisruptionReason, Key, Marker, NodeClass, Pool, keys};
use lifecycle_core::{Meta, text::one_line};
use serde::{Deserialize, Serialize};

use super::moves::StoredMove;
use crate::hash::HashSet;

/// The `joiner/failure` of a replacement that is deleted through no fault of its own or its pool.
pub(crate) const CALLED_OFF: &str = "called_off";

/// Whether the claim is deleted even if its pods fit nowhere, as an expired Machine is.
pub(crate) fn goes_regardless(claim: &Claim) -> bool {
    claim.version == ApiVersion::V1Alpha5
        && claim.disruption().is_some_and(|it| it.reason == DisruptionReason::Expired)
}

/// Whether the claim's replacement was refused or has been lost, so that the claim will stay.
pub(crate) fn has_failed(view: &View, claim: &Claim) -> bool {
    claim.disruption().and_then(|disruption| disruption.answer).is_some_and(|answer| {
        answer.blocked.is_some() && !goes_regardless(claim)
            || answer.claims().any(|key| view.claim(&key).is_none_or(|it| it.meta.is_deleting()))
    })
}

/// Whether the claim's conditions, or a notice of interruption, say that it should be replaced.
pub(crate) fn is_marked(claim: &Claim) -> bool {
    let kinds = [Marker::Drifted, Marker::Expired].map(|it| claim.version.marker_condition(it));
    kinds.iter().any(|kind| claim.status.conditions.is_true(kind))
        || claim.meta.annotations.contains(keys::INTERRUPTION)
}

/// The claims that provisioning has named as the replacements of `claim`.
pub(crate) fn replacements_of(claim: &Claim) -> Vec<Key> {
    claim.disruption().and_then(|it| it.answer).iter().flat_map(|it| it.claims()).collect()
}

/// The claims that are to replace others, including those that only a move names so far.
pub(crate) fn awaited(view: &View) -> HashSet<Key> {
    let planned = view.claims().filter_map(|it| StoredMove::of(it)).flat_map(|it| it.replacements);
    planned.map(|it| it.key()).chain(view.claims().flat_map(|it| replacements_of(it))).collect()
}

/// The generations of a pool and of its node class, if that is cached.
pub(crate) type Generations = (i64, Option<i64>);

pub(crate) fn generations(view: &View, pool: &Pool) -> Generations {
    let class = pool.template.class.as_ref().and_then(|it| view.get::<NodeClass>("", &it.name));
    (pool.meta.generation, class.map(|class| class.meta.generation))
}

/// Whether the pool or its node class has been edited since they had the generations `then`.
pub(crate) fn is_edited(view: &View, pool: &Pool, then: Generations) -> bool {
    let now = generations(view, pool);
    now.0 != then.0 || now.1.zip(then.1).is_some_and(|(now, then)| now != then)
}

/// Why a replacement was undone. The name is the reason of the pool's condition and event.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Failure {
    ProvisioningNotAnswering,
    ReplacementBlocked,
    ReplacementFailed,
    ReplacementTimedOut,
    ReplacementUnsuitable,
    /// It was made from an earlier version of its pool.
    ReplacementOutdated,
    ReplacementDrifted,
    ReplacementExpired,
    /// A move of consolidation was undone before it had asked for any node.
    MoveUndone,
    /// The same after it had.
    MoveReplacementsUnused,
}

impl Failure {
    /// Whether the next replacement will end in the same way unless someone changes the pool.
    pub(crate) fn is_lasting(self) -> bool {
        matches!(
            self,
            Self::ReplacementDrifted | Self::ReplacementExpired | Self::MoveReplacementsUnused
        )
    }
}

/// The annotation `joiner/replacement-backoff` of a pool, or of one claim.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReplacementBackoff {
    pub(crate) reason: Failure,
    pub(crate) message: String,
    pub(crate) until: Timestamp,
    /// The length of this pause, from which the next one grows.
    seconds: u64,
    generations: Generations,
}

impl ReplacementBackoff {
    /// The back-off that is stored on `pool` or on one of its claims, whether or not it has ended.
    pub(crate) fn stored(view: &View, pool: &Pool, on: &Meta) -> Option<Self> {
        Self::read(view, pool, on.annotations.get(keys::REPLACEMENT_BACKOFF)?)
    }

    /// The same for the pool's moves, which back off apart from its other replacements.
    pub(crate) fn of_moves(view: &View, pool: &Pool) -> Option<Self> {
        Self::read(view, pool, pool.meta.annotations.get(keys::CONSOLIDATION_BACKOFF)?)
    }

    fn read(view: &View, pool: &Pool, text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|it: &Self| it.applies_to(view, pool))
    }

    /// An edit of the pool or of its node class resets the back-off.
    pub(crate) fn applies_to(&self, view: &View, pool: &Pool) -> bool {
        !is_edited(view, pool, self.generations)
    }

    pub(crate) fn annotation(&self) -> String {
        serde_json::json!(self).to_string()
    }

    /// The back-off that follows `last`. Replacements that fail during one pause count once.
    pub(crate) fn after(
        last: Option<Self>,
        reason: Failure,
        message: &str,
        generations: Generations,
        now: Timestamp,
    ) -> Self {
        let previous = match last {
            Some(it) if now < it.until && it.reason.is_lasting() >= reason.is_lasting() => {
                return it;
            }
            last => last.map_or(0, |it| it.seconds),
        };
        const MAX_SECONDS: u64 = 6 * 3600;
        let seconds = if reason.is_lasting() {
            previous.saturating_mul(4).clamp(5 * 60, MAX_SECONDS)
        } else {
            previous.saturating_mul(2).clamp(10, previous.clamp(15 * 60, MAX_SECONDS))
        };
        let until = now.checked_add(Duration::from_secs(seconds)).unwrap_or(now);
        Self { reason, message: one_line(message, 700), until, seconds, generations }
    }
}

impl std::fmt::Display for ReplacementBackoff {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; the back-off ends at {:.0}", self.message, self.until)
    }
}

#[cfg(test)]
mod tests {
    use super::{Failure::*, *};
    use crate::testing::NOW;

    #[test]
    fn pauses_grow_up_to_a_limit_and_failures_within_one_count_once() {
        let (failed, drifted) = (ReplacementFailed, ReplacementDrifted);
        for (failures, expected) in [
            (vec![drifted; 6], vec![300, 1200, 4800, 19_200, 21_600, 21_600]),
            (vec![failed; 9], vec![10, 20, 40, 80, 160, 320, 640, 900, 900]),
            (vec![failed, drifted, failed, drifted, failed], vec![10, 300, 600, 2400, 2400]),
        ] {
            let (mut last, mut now, mut pauses) = (None, NOW, vec![]);
            for failure in failures {
                let next = ReplacementBackoff::after(last, failure, "first", (1, None), now);
                let again =
                    |it| ReplacementBackoff::after(Some(next.clone()), it, "", (1, None), now);
                assert_eq!((&again(failure), &again(failed)), (&next, &next));
                assert_eq!(again(drifted).reason, drifted);
                pauses.push(next.until.duration_since(now).as_secs());
                (now, last) = (next.until, Some(next));
            }
            assert_eq!(pauses, expected);
        }
    }
}
