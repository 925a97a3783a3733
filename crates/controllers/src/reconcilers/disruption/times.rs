//! Cuts the times that are stored on a claim, so that a wrong clock keeps no node for ever.

use std::time::Duration;

use lifecycle_api::{Claim, keys};

use crate::{
    rules::{interruption::NOTICE, pause},
    runtime::Snapshot,
    store::clamp,
};

/// A nomination lasts for a batch and a few seconds. Provisioning may have other flags than this process.
const LONGEST_NOMINATION: Duration = Duration::from_mins(5);

pub(super) fn with_clamped_times(
    Snapshot { settings, now, .. }: Snapshot<'_>,
    claim: &Claim,
) -> Claim {
    let mut claim = claim.clone();
    let cut = |stored, longest| {
        let mut time = stored;
        clamp(&mut time, longest, now);
        (time != stored).then_some(time)
    };
    let nomination = LONGEST_NOMINATION.saturating_add(settings.batch_max);
    for (key, longest) in [(keys::NOMINATED_UNTIL, nomination), (keys::EMPTY_SINCE, Duration::ZERO)]
    {
        if let Some(time) = claim.annotated_time(key).and_then(|it| cut(it, longest)) {
            claim.meta.annotations.set(key, time.to_string());
        }
    }
    if let Some(mut it) = claim.disruption()
        && let Some(since) = cut(it.since, Duration::ZERO)
    {
        it.since = since;
        claim.set_disruption(Some(&it));
    }
    if let Some(mut it) = NOTICE.on(&claim.meta).ok()
        && let Some(since) = cut(it.since, Duration::ZERO)
    {
        it.since = since;
        NOTICE.set(&mut claim.meta, Some(&it));
    }
    let stored = pause::REPLACEMENTS.on(&claim.meta).ok();
    let clamped = stored.clone().map(|it| it.clamped(now));
    if clamped != stored {
        pause::REPLACEMENTS.set(&mut claim.meta, clamped.as_ref());
    }
    claim
}

#[cfg(test)]
mod tests {
    use lifecycle_api::Stage;
    use serde_json::json;

    use super::*;
    use crate::{
        rules::{launch::LaunchAttempt, launch_backoff::LaunchBackoff},
        testing::*,
    };

    const FAR: &str = "2099-01-01T00:00:00Z";

    fn pause() -> serde_json::Value {
        json!({"reason": "ReplacementFailed", "message": "", "until": FAR, "seconds": 20, "generations": [0, null]})
    }

    #[test]
    fn a_claims_time_in_2099_is_cut_to_the_longest_wait() {
        let notice = json!({"kind": "Spot", "deadline": NOW, "since": FAR});
        for (key, value, seconds) in [
            (keys::EMPTY_SINCE, FAR.into(), 0),
            (keys::NOMINATED_UNTIL, FAR.into(), 310),
            (keys::DISRUPTION, json!({"reason": "Drifted", "since": FAR}).to_string(), 0),
            (keys::INTERRUPTION, notice.to_string(), 0),
            (keys::REPLACEMENT_BACKOFF, pause().to_string(), 900),
        ] {
            let fixture = Fixture::new([claim_at(Stage::Initialized, "a", annotated(key, value))]);
            let cut = fixture.snapshot(|at| with_clamped_times(at, &fixture.claim("a")));
            let (found, end) =
                (cut.meta.annotations.get(key).unwrap(), NOW + Duration::from_secs(seconds));
            assert!(found.contains(&end.to_string()) && !found.contains(FAR), "{key}: {found}");
            assert_eq!(fixture.snapshot(|at| with_clamped_times(at, &cut)), cut);
        }
        let fixture =
            Fixture::new([claim("a", with(annotated(keys::LAUNCH_ATTEMPT, FAR), deleted(5)))]);
        assert_eq!(
            LaunchAttempt::of(&fixture.claim("a")),
            Some(LaunchAttempt::CreateBegan(ago(5)))
        );
    }

    #[test]
    fn a_pools_time_in_2099_is_cut_to_the_longest_wait() {
        let launches = recorded(keys::LAUNCH_BACKOFF, json!({"failures": 1, "until": FAR}));
        let records = with(launches, recorded(keys::REPLACEMENT_BACKOFF, pause()));
        let fixture = Fixture::new([pool("default", json!({})), state(records)]);
        let pool = fixture.pool("default");
        let ends = fixture.snapshot(|at| {
            let pause = super::super::pools::kept_pause(at, &pool).unwrap();
            [LaunchBackoff::current(at.view, &pool, NOW).until, pause.until]
        });
        assert_eq!(ends, [NOW + Duration::from_mins(15); 2]);
    }
}
