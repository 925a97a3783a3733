//! Machines that are bought without a pod being served slow down exponentially.
//!
//! This is checked for the flawed pools that have one pod, so that each of their machines follows
//! the failure of the one before. The checker ignores restarts and what Joiner says of the pool.

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{Checked, Checker, Object, Rule::NoRunaway, broken};

const FIRST_PAUSE: SignedDuration = SignedDuration::from_secs(5);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_mins(15);

/// The machines that a pool has bought since it last served a pod or was edited.
pub(crate) struct Purchases {
    count: u32,
    latest: Timestamp,
}

/// How long a pool must wait after `count` machines in a row: 5, 5, 10 and 20 seconds, and so on.
pub(crate) fn pause_after(count: u32) -> SignedDuration {
    FIRST_PAUSE.saturating_mul(2_i32.saturating_pow(count.saturating_sub(2))).min(LONGEST_PAUSE)
}

impl Checker {
    pub(crate) fn check_purchase(&mut self, pool: &str, machine: &str, claim_uid: &str) -> Checked {
        // A claim gets a second machine only if the cloud took its first one back during the launch.
        let is_second = self.tracked_claims.get(claim_uid).is_some_and(|it| it.machines.len() > 1);
        let flawed = self.terms.flawed_pools.iter().find(|it| **it == pool && !is_second);
        let Some(flawed) = flawed else { return Ok(()) };
        // Until a claim can have failed, all that is bought for many pods is one try.
        let is_first_try = self.purchases.get(pool).is_some_and(|it| {
            it.count == 1 && self.now < it.latest + self.terms.registration_timeout
        });
        if is_first_try && self.terms.crowded_pools.contains(flawed) {
            return Ok(());
        }
        *self.bought_in_vain.entry(flawed).or_default() += 1;
        let earlier = self.purchases.remove(pool);
        let edited = self.edits.get(pool);
        // Joiner ends the back-off when it sees the edit, which may be after the next failure.
        let earlier =
            earlier.filter(|it| edited.is_none_or(|at| *at + self.terms.staleness < it.latest));
        let count = earlier.as_ref().map_or(0, |it| it.count);
        self.purchases.insert(pool.into(), Purchases { count: count + 1, latest: self.now });
        let (gap, pause) =
            (earlier.map(|it| self.now.duration_since(it.latest)), pause_after(count));
        let Some(gap) = gap.filter(|gap| *gap < pause) else { return Ok(()) };
        let detail = format!(
            "{pool} bought {machine} only {gap:#} after the last of {count} machines that served \
             no pod, and had to wait {pause:#}"
        );
        broken(NoRunaway, pool, detail)
    }

    /// A pod is served once it has started, since a node may throw a bound one out again.
    pub(crate) fn note_served(&mut self, pod: &Value) -> Checked {
        self.purchases.remove(pod.label("app").unwrap_or_default());
        let unused = self.machines.get_mut(pod.host()).filter(|it| !it.has_run_a_pod);
        let Some(machine) = unused else { return Ok(()) };
        machine.has_run_a_pod = true;
        let (launched, claim) = (machine.launched, self.tracked_claim_of(pod.host()));
        let pool = claim.and_then(|(_, it)| it.claim.pool()).unwrap_or_default().to_owned();
        self.count_use(&pool, launched)
    }
}
