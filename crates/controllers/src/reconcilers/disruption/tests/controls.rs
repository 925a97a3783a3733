//! A pause, a requested replacement, metadata in place, and enforced limits.

use std::time::Duration;

use cloudprovider::RepairPolicy;
use lifecycle_api::DisruptionReason::*;
use lifecycle_core::{ConditionStatus, names};

use super::{
    super::{drift, forceful},
    choosing::choose,
    replacing::{Provider::Agrees, and, assert_outcomes, replaced},
    *,
};
use crate::rules::template_metadata;

fn budgets(budgets: Value) -> Value {
    json!({"spec": {"disruption": {"budgets": budgets}}})
}

#[test]
fn a_paused_pool_loses_no_node_that_it_could_keep() {
    let policy = [RepairPolicy::new("Ready", ConditionStatus::False, Duration::ZERO)];
    let labelled = json!({"metadata": {"labels": {keys::PAUSED: "true"}}});
    let paused = |value| annotated(keys::PAUSED, value);
    for (patch, is_paused) in
        [(paused("true"), true), (paused("yes"), true), (labelled, true), (paused(" False"), false)]
    {
        let fixture = Fixture::new([pool("default", patch.clone())]);
        let expired = json!({"spec": {"expireAfter": "1s"}});
        for (claim, node) in [(expired, none()), (none(), not_ready(5))] {
            machine("a", claim, node).into_iter().for_each(|it| fixture.put(it));
            let claim = fixture.claim("a");
            let decision =
                fixture.snapshot(|at| forceful::decide(at, &policy, &claim, &Default::default()));
            assert_eq!(decision.action.is_none(), is_paused, "{patch} {claim:?}");
        }
        machine("a", notice(0, 7200), none()).into_iter().for_each(|it| fixture.put(it));
        for reason in [Empty, Expired, Drifted, Interrupted] {
            assert_eq!(
                choose(&fixture, reason, false).0.is_empty(),
                is_paused,
                "{patch} {reason:?}"
            );
        }
    }
}

#[test]
fn a_pause_or_a_budget_of_zero_calls_a_replacement_off() {
    let under = |patch| and(replaced(30, none(), none()), [pool("default", patch)]);
    let paused = || under(annotated(keys::PAUSED, true));
    let stored =
        json!({"reason": "Interrupted", "since": ago(30), "answer": {"nodeClaims": ["new"]}});
    let sharing =
        machine("spot", with(annotated(keys::DISRUPTION, stored), notice(30, 60)), none());
    assert_outcomes([
        (paused(), Agrees, r#"Nothing ["new"] pool default is paused"#),
        (and(paused(), [pod("job", "new", none())]), Agrees, "Nothing [] pool default is paused"),
        (under(budgets(json!([{"nodes": "0"}]))), Agrees, r#"Nothing ["new"] the budgets"#),
        (under(budgets(json!([{"nodes": "0", "reasons": ["Empty"]}]))), Agrees, "delete"),
        (under(budgets(json!([{"nodes": "1%"}]))), Agrees, "delete"),
        (and(under(budgets(json!([{"nodes": "0"}]))), sharing), Agrees, "Nothing [] the budgets"),
    ]);
}

#[test]
fn a_static_pool_is_left_alone_while_its_feature_gate_is_off() {
    for is_on in [true, false] {
        let expired = json!({"spec": {"expireAfter": "1s"}});
        let mut fixture = Fixture::new(machine("a", expired, none()));
        fixture.put(pool("default", json!({"spec": {"replicas": 1}})));
        fixture.settings.static_capacity = is_on;
        let claim = fixture.claim("a");
        let forced = fixture.snapshot(|at| forceful::decide(at, &[], &claim, &Default::default()));
        let is_chosen = choose(&fixture, Drifted, false).0 == "a";
        assert_eq!((is_chosen, forced.action.is_some()), (is_on, is_on));
    }
}

#[test]
fn a_request_on_the_node_or_its_claim_is_drift() {
    let request = |value| annotated(keys::REPLACE, value);
    let requested = Some("ReplacementRequested");
    for (claim, node, expected) in [
        (request(true), none(), requested),
        (none(), request(true), requested),
        (none(), request(false), None),
    ] {
        let fixture =
            Fixture::new(machine("a", claim, node).into_iter().chain([pool("default", none())]));
        assert_eq!(
            drift::from_pool(
                &fixture.claim("a"),
                Some(&fixture.node("a")),
                &fixture.pool("default")
            ),
            expected
        );
    }
}

#[test]
fn an_edit_of_metadata_is_applied_in_place_unless_it_needs_another_machine() {
    let template = |template| json!({"spec": {"template": template}});
    let labels = |labels| template(json!({"metadata": {"labels": labels}}));
    let (drifted, recorded) =
        ("drifted", json!({"labels": ["team", "old"], "annotations": ["note"]}));
    let tainted = json!({"metadata": {"labels": {"team": "b"}}, "spec": {"taints": [{"key": "t", "effect": "NoSchedule"}]}});
    let required = json!({"metadata": {"labels": {"team": "b"}}, "spec": {"requirements": [{"key": "team", "operator": "In", "values": ["b"]}]}});
    for (edit, keys, expected) in [
        (labels(json!({"team": "b", "new": "1"})), Some(&recorded), "gpu=a100 new=1 team=b"),
        (
            template(json!({"metadata": {"annotations": {"note": "2"}}})),
            Some(&recorded),
            "gpu=a100 note=2",
        ),
        (template(required), Some(&recorded), "gpu=a100 team=b"),
        (labels(json!({"gpu": "a100", names::ZONE: "zone-a"})), Some(&recorded), "gpu=a100"),
        (labels(json!({"gpu": "h100"})), Some(&recorded), drifted),
        (labels(json!({names::ZONE: "zone-b"})), None, drifted),
        (template(tainted), Some(&recorded), drifted),
        // Without a record, nothing says which keys the old template had.
        (labels(json!({"team": "b"})), None, drifted),
    ] {
        let annotations = json!({
            "note": "1", keys::HASH: "1", keys::HASH_VERSION: "v3", keys::TEMPLATE_KEYS: keys.map(Value::to_string),
        });
        let meta = json!({"metadata": {"labels": {"team": "a", "old": "1", "gpu": "a100"}, "annotations": annotations}});
        let fixture = Fixture::new(machine(
            "a",
            with(meta.clone(), json!({"spec": {"expireAfter": "720h"}})),
            with(meta, json!({"metadata": {"labels": {"own": "1"}}})),
        ));
        fixture.put(pool("default", edit.clone()));
        let drifts =
            || drift::from_pool(&fixture.claim("a"), None, &fixture.pool("default")).is_some();
        assert!(drifts(), "{edit}");
        fixture.put(pool(
            "default",
            with(edit.clone(), annotated(keys::METADATA_UPDATES, "in-place")),
        ));
        assert_eq!(drifts(), expected == drifted, "{edit}");
        if expected == drifted {
            continue;
        }
        let (mut claim, mut node) =
            (lifecycle_api::Claim::clone(&fixture.claim("a")), fixture.node("a").meta.clone());
        let wanted = template_metadata::due(&claim, &fixture.pool("default")).unwrap();
        template_metadata::replay(&mut node, &claim.meta, &wanted);
        assert!(node.labels.remove("own").is_some());
        for meta in [&wanted, &node] {
            let plain =
                meta.labels.iter().chain(meta.annotations.iter()).filter(|it| !it.0.contains('/'));
            assert_eq!(
                plain.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" "),
                expected
            );
        }
        claim.meta = wanted;
        assert_eq!(template_metadata::due(&claim, &fixture.pool("default")), None);
    }
}

#[test]
fn a_pool_that_enforces_its_limits_loses_only_the_nodes_above_them() {
    for (limits, budget, is_enforced, expected) in [
        (json!({"cpu": "6"}), "9", true, ""),
        (json!({"cpu": "5"}), "9", true, "c"),
        (json!({"nodes": "1"}), "9", true, "c b"),
        (json!({"cpu": "0"}), "9", true, "c b a"),
        (json!({"cpu": "0"}), "1", true, "c"),
        (json!({"cpu": "0"}), "9", false, ""),
        (json!({"example.com/gpu": "0"}), "9", true, "b"),
    ] {
        let spec = with(budgets(json!([{"nodes": budget}])), json!({"spec": {"limits": limits}}));
        let fixture = Fixture::new([pool(
            "default",
            with(spec, annotated(keys::ENFORCE_LIMITS, is_enforced)),
        )]);
        let gpu = json!({"status": {"capacity": {"example.com/gpu": "1"}}});
        let larger = json!({"status": {"capacity": {"cpu": "3", "example.com/gpu": "1"}}});
        let machines =
            [machine("a", none(), none()), machine("b", gpu, none()), machine("c", none(), larger)];
        let pods = [("1", "a"), ("2", "a"), ("3", "b")].map(|(name, node)| pod(name, node, none()));
        machines.into_iter().flatten().chain(pods).for_each(|it| fixture.put(it));
        assert_eq!(choose(&fixture, OverLimit, true).0, expected, "{limits} {budget}");
    }
    let limited = |nodes| {
        let stored = annotated(keys::DISRUPTION, json!({"reason": "OverLimit", "since": ago(1)}));
        let patch = with(
            annotated(keys::ENFORCE_LIMITS, true),
            json!({"spec": {"limits": {"nodes": nodes}}}),
        );
        vec![claim_at(Stage::Initialized, "old", stored), pool("default", patch)]
    };
    assert_outcomes([
        (limited("0"), Agrees, "delete"),
        (limited("1"), Agrees, "Nothing [] it no longer counts"),
    ]);
}

#[test]
fn a_setting_with_an_unknown_value_is_a_condition() {
    for (key, value, is_valid) in [
        (keys::EXPIRY, " Graceful", true),
        (keys::EXPIRY, "gentle", false),
        (keys::REPLACEMENT, "launch-first", true),
        (keys::REPLACEMENT, "delete", false),
        (keys::ENFORCE_LIMITS, "yes", false),
        (keys::METADATA_UPDATES, "inplace", false),
        (keys::MIN_SAVING, "0.2", false),
    ] {
        let fixture = Fixture::new([pool("default", annotated(key, value))]);
        let wanted = fixture
            .snapshot(|at| super::super::pools::with_conditions(at, &fixture.pool("default")));
        let message =
            wanted.status.conditions.get("AnnotationsValid").and_then(|it| it.message.clone());
        assert_eq!(
            message.is_some_and(|it| it.contains(key) && it.contains(value)),
            !is_valid,
            "{value}"
        );
    }
}
