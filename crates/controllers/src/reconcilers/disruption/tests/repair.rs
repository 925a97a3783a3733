//! Repair and forceful expiry.

use std::time::Duration;

use cloudprovider::RepairPolicy;
use lifecycle_api::DisruptionReason::{self, Drifted, Empty, Expired};
use lifecycle_core::ConditionStatus;

use super::{
    super::{conditions, forceful},
    choosing::choose,
    *,
};

#[test]
fn repair_deletes_first_and_sets_the_deadline_while_the_node_stays_unhealthy() {
    let policy = [RepairPolicy::new("Ready", ConditionStatus::False, Duration::from_secs(30))];
    let deadline = |at| with(deleted(5), annotated(keys::TERMINATION_DEADLINE, at));
    let set = format!("Some(SetDeadline({}))", ago(5));
    let brief = || json!({"spec": {"expireAfter": "1s"}});
    let starting = json!({"status": {"conditions": []}});
    for (claim, node, has_read_node, expected) in [
        (none(), not_ready(29), true, "None"),
        (none(), not_ready(30), false, "Some(ReadNode)"),
        (none(), not_ready(30), true, r#"Some(Repair("Ready"))"#),
        (deleted(5), not_ready(30), false, "Some(ReadNode)"),
        (deleted(5), not_ready(30), true, &set),
        (deleted(5), none(), true, "None"),
        (deadline(ago(5)), not_ready(30), true, "None"),
        (deadline(NOW + Duration::from_hours(1)), not_ready(30), true, &set),
        // An earlier release wrote this one before it deleted the claim.
        (deadline(ago(6)), not_ready(30), true, &set),
        (brief(), none(), false, "Some(Expire)"),
        (with(brief(), starting), none(), false, "Some(ExpireUnused)"),
        (with(brief(), deleted(5)), none(), false, "None"),
    ] {
        let case = format!("{claim} {node}");
        let fixture = Fixture::new(machine("a", claim, node));
        let (claim, seen) =
            (fixture.claim("a"), forceful::Observed { has_listed_pools: true, has_read_node });
        let action = fixture.snapshot(|at| forceful::decide(at, &policy, &claim, &seen).action);
        assert_eq!(format!("{action:?}"), expected, "{case}");
    }
}

#[test]
fn after_a_long_outage_nodes_are_repaired_one_at_a_time_while_new_ones_work() {
    let policy = [RepairPolicy::new("Ready", ConditionStatus::False, Duration::from_secs(30))];
    for (seconds, other, expected) in [
        (3599, None, [false, false]),
        (3600, None, [true, false]),
        (3600, Some(claim("new", none())), [false, false]),
    ] {
        let machines = ["a", "b"].map(|name| machine(name, none(), not_ready(seconds)));
        let objects = machines.into_iter().flatten().chain(other);
        let fixture = Fixture::new(objects.chain([pool("default", none())]));
        let is_repaired = ["a", "b"].map(|name| {
            let claim = fixture.claim(name);
            fixture.snapshot(|at| {
                forceful::decide(at, &policy, &claim, &Default::default()).action.is_some()
            })
        });
        assert_eq!(is_repaired, expected, "{seconds}");
    }
}

fn is_due(fixture: &Fixture, reason: DisruptionReason) -> bool {
    let claim = fixture.claim("a");
    let seen = conditions::Observed { last_pod_event: Some(ago(60)), ..Default::default() };
    let state = fixture.snapshot(|at| conditions::decide(at, &cloud(), &claim, &seen).wanted);
    state.reasons.iter().any(|it| it.0 == reason)
}

#[test]
fn a_node_is_replaced_early_enough_for_its_whole_pool_to_expire_within_the_budget() {
    for (life, others, minutes) in [("720h", 0, 648 * 60), ("20h", 19, 15 * 60), ("1h", 19, 30)] {
        let budget = json!({"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}});
        let fixture = Fixture::new([pool("default", budget)]);
        (0..others).for_each(|it| fixture.put(claim(&it.to_string(), none())));
        let found = [minutes - 1, minutes].map(|minutes| {
            let patch = with(created(minutes * 60), json!({"spec": {"expireAfter": life}}));
            machine("a", patch, none()).into_iter().for_each(|it| fixture.put(it));
            is_due(&fixture, Expired)
        });
        assert_eq!(found, [false, true], "{life}");
    }
}

#[test]
fn a_protected_pod_keeps_its_node_until_it_really_expires() {
    let spec = json!({"spec": {"expireAfter": "100s", "terminationGracePeriod": "1m"}});
    for (on_pod, expected) in [(none(), "a"), (annotated(keys::DO_NOT_DISRUPT, true), "")] {
        let fixture = Fixture::new(machine("a", spec.clone(), none()));
        [pool("default", none()), pod("web", "a", on_pod)]
            .into_iter()
            .for_each(|it| fixture.put(it));
        assert_eq!(choose(&fixture, Expired, false).0, expected);
    }
}

#[test]
fn an_unwanted_or_drifted_node_does_not_wait_for_its_initialization() {
    let removes = json!({"spec": {"disruption": {"consolidateAfter": "0s"}}});
    let objects =
        [pool("default", removes), claim_at(Stage::Registered, "a", none()), node("a", none())];
    let mut fixture = Fixture::new(objects);
    for (seconds, expected) in [(239, ""), (1, "a")] {
        fixture.now += Duration::from_secs(seconds);
        assert_eq!(is_due(&fixture, Empty), !expected.is_empty());
        assert_eq!([Empty, Drifted].map(|it| choose(&fixture, it, false).0), [expected; 2]);
    }
}
