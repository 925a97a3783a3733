use serde_json::json;

use super::*;
use crate::{runtime::Requeue, testing::*};

#[test]
fn a_claim_times_out_unless_its_node_is_ready() {
    use Stage::{Launched, Registered};
    let not_ready = json!({"status": {"conditions": [condition("Ready", "False", 0)]}});
    let deleted = |reason| format!("ReadNodes DeleteClaim(\"{reason}_timeout\")");
    // The stage that it reached a minute ago, its Node, and the timeout of every stage.
    for (stage, node, limit, expected) in [
        (None, None, 60, "wait 1s"),
        (None, None, 59, r#"DeleteClaim("launch_timeout")"#),
        (Some(Launched), None, 70, "wait 11s"),
        (Some(Launched), None, 59, &deleted("registration")),
        (Some(Launched), Some(not_ready), 59, &deleted("registration")),
        (Some(Launched), Some(json!({})), 59, "kept"),
        (Some(Registered), Some(json!({})), 59, &deleted("initialization")),
        (Some(Stage::Initialized), None, 59, ""),
    ] {
        let stored = stage.map_or(claim("a", json!({})), |stage| claim_at(stage, "a", json!({})));
        let mut fixture =
            Fixture::new(node.map(|it| new_node("a", it)).into_iter().chain([stored]));
        let (settings, limit) = (&mut fixture.settings, Duration::from_secs(limit));
        (settings.launch_timeout, settings.registration_timeout) = (limit, limit);
        settings.initialization_timeout = Some(limit);
        let (claim, failure) = (fixture.claim("a"), Error::TimedOut { action: "patch".into() });
        let [first, last] = [false, true].map(|has_read_nodes| {
            fixture.snapshot(|at| decide(at, &claim, Some(&failure), has_read_nodes))
        });
        let mut actual: Vec<_> =
            first.action.iter().chain(&last.action).map(|it| format!("{it:?}")).collect();
        actual.dedup();
        if let Requeue::After(pause) = last.requeue {
            actual.push(format!("wait {pause:?}"));
        }
        actual.extend(
            first.events.iter().filter(|it| it.message.contains("kept")).map(|_| "kept".into()),
        );
        assert_eq!(actual.join(" "), expected);
        assert_eq!(last.events.is_empty(), expected.is_empty() || expected.starts_with("wait"));
        for event in last.events {
            assert!(event.message.contains("cannot patch"), "{}", event.message);
            assert_eq!(event.message.contains("fake://a"), stage.is_some(), "{}", event.message);
        }
    }
}

#[test]
fn a_fifth_of_a_pool_times_out_of_initialization_at_once_by_default() {
    let names: Vec<_> = (0..10).map(|it| it.to_string()).collect();
    let machine =
        |name: &String| [claim_at(Stage::Registered, name, json!({})), node(name, json!({}))];
    let mut fixture = Fixture::new(names.iter().flat_map(machine));
    for (minutes, expected) in [(28, 0), (2, 2)] {
        fixture.now += Duration::from_mins(minutes);
        let claims: Vec<_> = names.iter().map(|it| fixture.claim(it)).collect();
        let actions =
            claims.iter().filter_map(|it| fixture.snapshot(|at| decide(at, it, None, true).action));
        assert_eq!(actions.count(), expected);
    }
}

#[test]
fn a_held_drain_delays_the_next_initialization_timeout_by_half_an_hour() {
    let mut fixture = Fixture::new([
        claim_at(Stage::Registered, "held", deleted(0)),
        node("held", deleted(0)),
        claim_at(Stage::Registered, "next", json!({})),
        node("next", json!({})),
    ]);
    fixture.settings.initialization_timeout = Some(Duration::from_mins(1));
    for (minutes, expected) in [(29, false), (1, true)] {
        fixture.now += Duration::from_mins(minutes);
        let next = fixture.claim("next");
        let action = fixture.snapshot(|at| decide(at, &next, None, true).action);
        assert_eq!(action.is_some(), expected);
    }
}
