//! The back-off that follows a command that was undone.

use std::time::Duration;

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::{Claim, DisruptionReason, Pool, keys};
use lifecycle_core::text::one_line;
use serde::{Deserialize, Serialize};

use super::generations::{Generations, is_edited};
use crate::store::{Record, clamp};

/// The pause of a pool's replacements, or of one claim's.
pub(crate) const REPLACEMENTS: Record<Pause> = Record::new(keys::REPLACEMENT_BACKOFF);
/// A pool's moves pause apart from its other replacements.
pub(crate) const MOVES: Record<Pause> = Record::new(keys::CONSOLIDATION_BACKOFF);
const MAX_SHORT_SECONDS: u64 = 15 * 60;
const MAX_SECONDS: u64 = 6 * 3600;

/// The pause that follows a failed command with this reason.
pub(crate) fn after(reason: DisruptionReason) -> &'static Record<Pause> {
    if reason == DisruptionReason::Underutilized { &MOVES } else { &REPLACEMENTS }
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
    /// A move was undone after it had asked for nodes.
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

/// Why and until when nothing more is tried. An edit of the pool or of its node class ends it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pause {
    pub(crate) reason: Failure,
    pub(crate) message: String,
    pub(crate) until: Timestamp,
    /// The length of this pause, from which the next one grows.
    seconds: u64,
    generations: Generations,
}

impl Pause {
    /// The pool's pause, whether or not its time is up.
    pub(crate) fn of_pool(record: &Record<Self>, view: &View, pool: &Pool) -> Option<Self> {
        record.of_pool(view, pool).ok().filter(|it| !is_edited(view, pool, it.generations))
    }

    /// The claim's own pause, whether or not its time is up.
    pub(crate) fn of_claim(view: &View, pool: &Pool, claim: &Claim) -> Option<Self> {
        REPLACEMENTS.on(&claim.meta).ok().filter(|it| !is_edited(view, pool, it.generations))
    }

    pub(crate) fn clamped(mut self, now: Timestamp) -> Self {
        let longest = self.seconds.clamp(MAX_SHORT_SECONDS, MAX_SECONDS);
        clamp(&mut self.until, Duration::from_secs(longest), now);
        self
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
        let seconds = if reason.is_lasting() {
            previous.saturating_mul(4).clamp(5 * 60, MAX_SECONDS)
        } else {
            previous.saturating_mul(2).clamp(10, previous.clamp(MAX_SHORT_SECONDS, MAX_SECONDS))
        };
        let until = now.checked_add(Duration::from_secs(seconds)).unwrap_or(now);
        Self { reason, message: one_line(message, 700), until, seconds, generations }
    }
}

impl std::fmt::Display for Pause {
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
                let next = Pause::after(last, failure, "first", (1, None), now);
                let again = |it| Pause::after(Some(next.clone()), it, "", (1, None), now);
                assert_eq!((&again(failure), &again(failed)), (&next, &next));
                assert_eq!(again(drifted).reason, drifted);
                pauses.push(next.until.duration_since(now).as_secs());
                (now, last) = (next.until, Some(next));
            }
            assert_eq!(pauses, expected);
        }
    }
}
