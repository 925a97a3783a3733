//! Notices of interruption: how they are stored, and when their nodes are chosen and drained.

use std::time::Duration;

use cloudprovider::{Interruption, InterruptionKind::*, InterruptionMessage};
use lifecycle_api::DisruptionReason::Interrupted;

use super::{
    super::{
        forceful,
        interruptions::{changes, deliveries, must_come_again},
    },
    choosing::choose,
    *,
};
use crate::rules::{
    deadline,
    interruption::{NOTICE, Notice},
};

#[test]
fn the_earliest_notice_is_stored_and_is_withdrawn_only_before_the_drain_and_the_deadline() {
    let at = |seconds| Interruption::new("fake://a", Spot, NOW + Duration::from_secs(seconds));
    let stale = || Interruption::new("fake://a", Spot, ago(86_400));
    let near = |mut patch: Value| {
        let stored = &mut patch["metadata"]["annotations"][keys::INTERRUPTION];
        *stored = stored.as_str().unwrap().replace('}', r#","near":true}"#).into();
        patch
    };
    for (claim, reported, expected) in [
        (none(), vec![], None),
        (none(), vec![Interruption::new("fake://b", Spot, NOW)], None),
        (none(), vec![at(120), at(60), at(90)], Some(Some((NOW, 60)))),
        (near(notice(5, 60)), vec![at(60)], None),
        (none(), vec![at(30 * 86_400)], None),
        (created(1), vec![at(86_401)], None),
        (created(1), vec![at(86_400)], Some(Some((NOW, 86_400)))),
        (created(9 * 86_400), vec![at(5 * 86_400)], Some(Some((NOW, 5 * 86_400)))),
        (none(), vec![stale()], None),
        (deleted(1), vec![stale()], None),
        (none(), vec![stale(), at(60)], Some(Some((NOW, 60)))),
        (with(notice(5, 7200), deleted(1)), vec![], Some(None)),
        (notice(5, 60), vec![at(600)], Some(Some((ago(5), 600)))),
        (notice(5, 60), vec![], Some(None)),
        (notice(5, 0), vec![], None),
        (with(notice(5, 60), deleted(1)), vec![], None),
        // Maintenance that is put off no longer forces a drain that has begun.
        (with(notice(5, 60), deleted(1)), vec![at(30 * 86_400)], Some(None)),
        (with(notice(5, 60), deleted(1)), vec![stale()], Some(None)),
    ] {
        let fixture = Fixture::new(machine("a", claim.clone(), none()));
        let stored = fixture.snapshot(|at| changes(at, &reported)).pop().map(|(_, notice)| {
            notice.map(|it| (it.since, it.deadline.duration_since(NOW).as_secs()))
        });
        assert_eq!(stored, expected, "{claim} {reported:?}");
    }
}

#[test]
fn a_ready_node_outlives_its_notice() {
    for (late, node, is_void) in
        [(120, none(), false), (121, none(), true), (121, not_ready(9), false)]
    {
        let mut fixture = Fixture::new(machine("a", notice(60, 0), node));
        fixture.now += Duration::from_secs(late);
        let claim = fixture.claim("a");
        let forced = fixture.snapshot(|at| forceful::decide(at, &[], &claim, &Default::default()));
        let is_withdrawn = !fixture.snapshot(|at| changes(at, &[])).is_empty();
        assert_eq!((forced.action.is_none(), is_withdrawn), (is_void, is_void), "{late}");
    }
}

#[test]
fn budgets_and_protections_hold_only_until_an_hour_before_the_deadline() {
    let protected = || annotated(keys::DO_NOT_DISRUPT, true);
    for (budget, on_node, on_pod) in
        [("0", none(), none()), ("1", protected(), none()), ("1", none(), protected())]
    {
        let chosen = [3601, 3600].map(|left| {
            let fixture = Fixture::new(machine("a", notice(0, left), on_node.clone()));
            fixture.put(pool(
                "default",
                json!({"spec": {"disruption": {"budgets": [{"nodes": budget}]}}}),
            ));
            fixture.put(pod("web", "a", on_pod.clone()));
            choose(&fixture, Interrupted, false).0
        });
        assert_eq!(chosen, ["", "a"], "{budget} {on_node} {on_pod}");
    }
}

#[test]
fn the_drain_begins_in_time_for_the_pods_grace_and_ends_at_the_deadline() {
    let starting = json!({"status": {"conditions": []}});
    for (claim, grace, expected) in [
        (notice(0, 120), Some(30), "None After(60s)"),
        (notice(0, 120), Some(80), "None After(10s)"),
        (notice(60, 60), Some(30), "Some(Interrupt) Never"),
        (notice(0, 120), Some(600), "Some(Interrupt) Never"),
        (notice(0, 86_400), Some(30), "None After(85500s)"),
        (notice(0, 5 * 86_400), Some(7 * 86_400), "None After(428400s)"),
        (with(notice(0, 7200), starting.clone()), None, "None After(6300s)"),
        (with(notice(0, 120), starting.clone()), None, "Some(InterruptUnused) Never"),
        (with(notice(0, 120), starting), Some(30), "None After(60s)"),
        (with(notice(0, 0), deleted(1)), Some(30), "None Never"),
    ] {
        let fixture = Fixture::new(machine("a", claim.clone(), none()));
        let spec = |grace| json!({"spec": {"terminationGracePeriodSeconds": grace}});
        grace.into_iter().for_each(|grace| fixture.put(pod("web", "a", spec(grace))));
        let stored = fixture.claim("a");
        let decision =
            fixture.snapshot(|at| forceful::decide(at, &[], &stored, &Default::default()));
        assert_eq!(format!("{:?} {:?}", decision.action, decision.requeue), expected, "{claim}");
    }
    let deadline = |own| {
        let own = annotated(keys::TERMINATION_DEADLINE, NOW + Duration::from_secs(own));
        let fixture =
            Fixture::new(machine("a", with(with(notice(0, 60), own), deleted(1)), none()));
        deadline::of(&fixture.claim("a")).map(|it| it.duration_since(NOW).as_secs())
    };
    assert_eq!([deadline(30), deadline(90)], [Some(30), Some(60)]);
}

#[test]
fn a_finished_pod_does_not_hasten_the_drain() {
    let fixture = Fixture::new(machine("a", notice(0, 120), none()));
    let finished =
        json!({"spec": {"terminationGracePeriodSeconds": 600}, "status": {"phase": "Succeeded"}});
    fixture.put(pod("job", "a", finished));
    let claim = fixture.claim("a");
    let decision = fixture.snapshot(|at| forceful::decide(at, &[], &claim, &Default::default()));
    assert_eq!(format!("{:?} {:?}", decision.action, decision.requeue), "None After(60s)");
}

#[test]
fn a_drain_gets_the_clouds_deadline_only_within_an_hour_of_it() {
    let deadline = NOW + Duration::from_hours(5);
    let mut fixture = Fixture::new(machine("a", with(notice(0, 5 * 3600), deleted(1)), none()));
    for (minutes, expected) in [(239, None), (1, Some(deadline))] {
        fixture.now += Duration::from_mins(minutes);
        let reported = [Interruption::new("fake://a", Spot, deadline)];
        for (stored, notice) in fixture.snapshot(|at| changes(at, &reported)) {
            let mut claim = lifecycle_api::Claim::clone(&stored);
            NOTICE.set(&mut claim.meta, notice.as_ref());
            fixture.put_claim(claim);
        }
        assert_eq!(deadline::of(&fixture.claim("a")), expected);
    }
}

#[test]
fn a_node_that_fails_long_after_its_deadline_is_not_interrupted() {
    let stored = json!({"kind": "Maintenance", "deadline": ago(86_400), "since": ago(90_000)});
    let fixture = Fixture::new(machine("a", annotated(keys::INTERRUPTION, stored), not_ready(8)));
    let claim = fixture.claim("a");
    let decision = fixture.snapshot(|at| forceful::decide(at, &[], &claim, &Default::default()));
    assert!(decision.action.is_none());
}

#[test]
fn a_pause_does_not_keep_a_node_that_the_cloud_is_about_to_stop() {
    let fixture = Fixture::new(machine("a", notice(0, 1), none()));
    fixture.put(pool("default", annotated(keys::PAUSED, true)));
    let claim = fixture.claim("a");
    let decision = fixture.snapshot(|at| forceful::decide(at, &[], &claim, &Default::default()));
    assert_eq!(format!("{:?}", decision.action), "Some(Interrupt)");
    assert_eq!(choose(&fixture, Interrupted, false).0, "a");
}

/// Stores what the queue delivers and then what a poll reports. Returns the seconds from `NOW` to the
/// deadline that counts.
fn tell(fixture: &Fixture, queued: &[Interruption], polled: &[Interruption]) -> Option<i64> {
    let messages = [InterruptionMessage::new("1", queued.to_vec())];
    for is_queue in [true, false] {
        let changed = fixture
            .snapshot(|at| if is_queue { deliveries(at, &messages) } else { changes(at, polled) });
        for (stored, notice) in changed {
            let mut claim = lifecycle_api::Claim::clone(&stored);
            NOTICE.set(&mut claim.meta, notice.as_ref());
            fixture.put_claim(claim);
        }
    }
    Notice::of(&fixture.claim("a")).map(|it| it.deadline.duration_since(NOW).as_secs())
}

fn ahead(kind: cloudprovider::InterruptionKind, seconds: u64) -> Interruption {
    Interruption::new("fake://a", kind, NOW + Duration::from_secs(seconds))
}

#[test]
fn a_delivered_notice_is_neither_withdrawn_nor_put_off() {
    let fixture = Fixture::new(machine("a", none(), none()));
    let stale = [Interruption::new("fake://a", Spot, ago(600))];
    assert_eq!(tell(&fixture, &stale, &[ahead(Maintenance, 900)]), Some(900));
    assert_eq!(tell(&fixture, &stale, &[]), None);
    assert_eq!(tell(&fixture, &[ahead(Spot, 120)], &[]), Some(120));
    assert_eq!(tell(&fixture, &[ahead(Spot, 300)], &[ahead(Maintenance, 900)]), Some(120));
    assert_eq!(tell(&fixture, &[], &[ahead(ReservationEnding, 60)]), Some(60));
    assert_eq!(tell(&fixture, &[], &[]), Some(60));
}

#[test]
fn a_distant_delivered_notice_is_kept_until_it_counts() {
    let (mut fixture, month) = (Fixture::new(machine("a", none(), none())), 30 * 86_400);
    assert_eq!(tell(&fixture, &[ahead(Maintenance, month)], &[]), None);
    fixture.now += Duration::from_secs(month - 3600);
    assert_eq!(tell(&fixture, &[], &[]), Some(month as i64));
}

#[test]
fn a_fault_keeps_its_first_deadline_and_joiners_own_termination_is_none() {
    let mut fixture = Fixture::new(machine("a", none(), none()));
    assert_eq!(tell(&fixture, &[], &[ahead(FailedCheck, 60)]), Some(60));
    fixture.now += Duration::from_secs(5);
    assert_eq!(tell(&fixture, &[], &[ahead(FailedCheck, 65)]), Some(60));
    for (claim, has_pod, expected) in
        [(none(), false, Some(0)), (deleted(1), true, Some(0)), (deleted(1), false, None)]
    {
        let fixture = Fixture::new(machine("a", claim, none()));
        has_pod.then(|| fixture.put(pod("web", "a", none())));
        let stopped = Interruption::new("fake://a", Stopped, ago(240));
        assert_eq!(tell(&fixture, &[stopped], &[]), expected);
    }
}

#[test]
fn a_notice_for_an_unknown_instance_waits_while_a_launch_is_unrecorded() {
    let fixture = Fixture::new(machine("a", none(), none()));
    let waits = || {
        let notices = ["fake://a", "fake://b"].map(|id| Interruption::new(id, Spot, NOW));
        notices.map(|it| fixture.snapshot(|at| must_come_again(at, &it)))
    };
    assert_eq!(waits(), [false, false]);
    fixture.put(claim("b", annotated(keys::LAUNCH_ATTEMPT, NOW)));
    assert_eq!(waits(), [false, true]);
    let stopped = Interruption::new("fake://b", cloudprovider::InterruptionKind::Stopped, NOW);
    assert!(!fixture.snapshot(|at| must_come_again(at, &stopped)));
}
