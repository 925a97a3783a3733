use console::measure_text_width;
use lifecycle_api::Stage;
use serde_json::{Value, json};

use super::*;
use crate::{inspect::Explanation, testing::*};

fn none() -> Value {
    json!({})
}

fn marked(kinds: &[&str]) -> Value {
    let all = ["Launched", "Registered", "Initialized"].iter().chain(kinds);
    json!({"status": {"conditions": all.map(|it| condition(it, "True", 60)).collect::<Value>()}})
}

/// A pool that consolidates, and its node `a` with one pod. Each takes a patch.
fn fleet([of_pool, of_claim, of_node, of_pod]: [Value; 4], more: Vec<Value>) -> Fixture {
    let repacks = json!({
        "spec": {"disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "1m"}},
        "status": {"conditions": [condition("Ready", "True", 60)]},
    });
    let objects = [
        with(pool("default", repacks), of_pool),
        state(recorded(keys::BILL, json!({"prices": {"spot small in zone-a": 0.04}}))),
        with(claim_at(Stage::Initialized, "a", marked(&["Consolidatable"])), of_claim),
        node("a", of_node),
        pod("web", "a", of_pod),
    ];
    Fixture::new(objects.into_iter().chain(more))
}

fn closed_budget() -> Value {
    json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget",
        "metadata": {"name": "web", "namespace": "default"},
        "spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "web"}}},
        "status": {"disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1},
    })
}

#[test]
fn each_node_has_a_state_that_says_what_happens_to_it_or_why_it_stays() {
    let at = |index: usize, patch| {
        let mut patches = [(); 4].map(|()| none());
        patches[index] = patch;
        patches
    };
    let (drifted, protected) = (|| marked(&["Drifted"]), || annotated(keys::DO_NOT_DISRUPT, true));
    let chosen = |reason| annotated(keys::DISRUPTION, json!({"reason": reason, "since": NOW}));
    let disruption = |it| json!({"spec": {"disruption": it}});
    let no_budget = || disruption(json!({"budgets": [{"nodes": "0"}]}));
    let conditions = |it| json!({"status": {"conditions": [it]}});
    let bare = json!({"metadata": {"ownerReferences": null, "annotations": null}});
    for (patches, has_budget, expected) in [
        (at(0, none()), false, "Needed"),
        (at(0, none()), true, "PDB"),
        (at(0, no_budget()), false, "Budget"),
        (at(0, annotated(keys::PAUSED, true)), false, "Paused"),
        (at(0, json!({"spec": {"replicas": 1}})), false, "Static"),
        (at(0, disruption(json!({"consolidationPolicy": "WhenEmpty"}))), false, "Policy"),
        (at(0, json!({"metadata": {"name": "other"}})), false, "NoPool"),
        (at(1, marked(&[])), false, "Settling"),
        (at(1, annotated(keys::BUFFER_ROOM, json!({"default/spare": 1}))), false, "Buffer"),
        (at(1, drifted()), false, "Drifted"),
        (at(1, drifted()), true, "Drifted: PDB"),
        ([no_budget(), drifted(), none(), none()], false, "Drifted: Budget"),
        ([none(), drifted(), protected(), none()], false, "Drifted: Protected"),
        (at(1, chosen("Drifted")), false, "Replacing"),
        (at(1, chosen("Underutilized")), false, "Consolidating"),
        (at(1, deleted(1)), false, "Draining"),
        (at(1, deleted(1)), true, "Draining: PDB"),
        (at(1, conditions(condition("Launched", "True", 1))), false, "Registering"),
        (at(2, conditions(condition("Ready", "Unknown", 1))), false, "NotReady"),
        (at(2, json!({"spec": {"unschedulable": true}})), false, "Cordoned"),
        (at(3, protected()), false, "Protected"),
        (at(3, bare), false, "Unmovable"),
        ([none(), marked(&[]), none(), json!({"status": {"phase": "Succeeded"}})], false, "Empty"),
    ] {
        let fixture = fleet(patches, Vec::from_iter(has_budget.then(closed_budget)));
        let state = &fixture.snapshot(Nodes::at).nodes[0].state;
        assert!(state.word == expected && !state.message.is_empty(), "{state:?}, not {expected}");
    }
}

#[test]
fn a_node_without_a_claim_is_in_trouble_only_if_it_stays_not_ready() {
    let starting = json!({"status": {"conditions": [condition("Ready", "False", 60)]}});
    let mut fixture = Fixture::new([new_node("a", starting)]);
    for expected in ["Joining", "NotReady"] {
        assert_eq!(fixture.snapshot(Nodes::at).nodes[0].state.word, expected);
        fixture.now += std::time::Duration::from_mins(1);
    }
}

#[test]
fn a_row_has_the_machine_its_price_and_its_use() {
    let more = vec![
        new_node("master", none()),
        claim("next", json!({"metadata": {"finalizers": [keys::FINALIZER]}})),
    ];
    let nodes = fleet([(); 4].map(|()| none()), more).snapshot(Nodes::at);
    let expected = "\
NODE    TYPE   ZONE    CAPACITY  PRICE/H  CPU        MEMORY     AGE  STATE
next    -      -       -         -        -          -          1m   Launching
a       small  zone-a  spot      0.0400   ███░░ 50%  ░░░░░  0%  1m   Needed
master  -      -       -         -        ░░░░░  0%  ░░░░░  0%  1m   Unmanaged

3     in all, at 0.0400+ per hour
1     Launching, such as next: the cloud has not finished creating the instance
1     Needed, such as a: no cheaper place has been found for its pods
1     Unmanaged, such as master: no claim has its provider ID
";
    assert_eq!(nodes.text(usize::MAX, false), expected);
    let colored = nodes.text(usize::MAX, true);
    assert!(colored.contains('\u{1b}') && console::strip_ansi_codes(&colored) == expected);
}

#[test]
fn five_thousand_nodes_with_long_names_fit_100_columns_and_a_watch_shows_the_broken_one() {
    let fixture = fleet([(); 4].map(|()| none()), Vec::new());
    let name = |index| format!("{}-{index}.eu-central-1.compute.internal", "long".repeat(12));
    let labels = json!({"metadata": {"labels": {
        names::ZONE: "超".repeat(30), names::INSTANCE_TYPE: "\u{1b}[2J".repeat(15), keys::CAPACITY_TYPE: "x".repeat(63),
    }}});
    for index in 0..5000 {
        let status = if index == 4999 { "False" } else { "True" };
        let ready = json!({"status": {"conditions": [condition("Ready", status, 5)]}});
        fixture.put(claim_at(Stage::Initialized, &name(index), marked(&["Drifted"])));
        fixture.put(node(&name(index), with(labels.clone(), ready)));
    }
    let nodes = fixture.snapshot(Nodes::at);
    let (whole, screen) = (nodes.text(usize::MAX, false), nodes.text(22, false));
    assert_eq!(whole.lines().filter(|it| it.contains('░')).count(), 5001);
    assert!(whole.lines().all(|it| measure_text_width(it) <= 100) && !whole.contains('\u{1b}'));
    let first = screen.lines().nth(1).unwrap();
    assert!(screen.lines().count() == 22 && first.ends_with("NotReady"), "{screen}");
    assert!(screen.contains("\n4999  Drifted, such as"), "{screen}");
    let shown = first.split(' ').next().unwrap();
    assert!(is_shown_as(&name(4999), shown) && !is_shown_as(&name(999), shown), "{shown}");
}

#[test]
fn a_long_name_keeps_the_part_that_tells_it_from_the_others() {
    let long = "0".repeat(60);
    for (start, end, expected) in [
        ("ip-10-0-1-".into(), format!(".{long}.internal"), "ip-10-0-1-1"),
        ("node-".into(), format!("-{long}"), "node-1-000"),
        (format!("{long}-"), String::new(), "000-1"),
        (format!("{long}."), String::new(), "000.1"),
    ] {
        let names = [1, 2].map(|index| format!("{start}{index}{end}"));
        let fixture = Fixture::new(names.iter().map(|it| new_node(it, none())));
        let text = fixture.snapshot(Nodes::at).text(usize::MAX, false);
        let shown = text.lines().nth(1).unwrap().split(' ').next().unwrap();
        assert!(shown.contains(expected) && shown != names[0], "{text}");
        assert_eq!(names.each_ref().map(|it| is_shown_as(it, shown)), [true, false], "{text}");
    }
}

#[test]
fn a_piped_watch_gets_only_the_rows_that_changed() {
    let others = vec![new_node("same", none()), new_node("old", none())];
    let before = fleet([(); 4].map(|()| none()), others).snapshot(Nodes::at);
    let mut after = fleet([none(), deleted(1), none(), none()], vec![new_node("same", none())]);
    after.now += std::time::Duration::from_hours(1);
    let text = after.snapshot(Nodes::at).changes(&before);
    let ends =
        text.lines().map(|it| (it.split(' ').next().unwrap(), it.rsplit(' ').next().unwrap()));
    assert_eq!(ends.collect::<Vec<_>>(), [("a", "Draining"), ("old", "Gone")]);
}

fn explain(fixture: &Fixture) -> String {
    let node = cluster_state::Object::Node(fixture.node("a"));
    fixture.snapshot(|at| Explanation::of(at, &node, &[])).to_string()
}

#[test]
fn a_healthy_full_node_is_not_blocked_and_its_explanation_has_the_facts_of_its_row() {
    let full =
        json!({"spec": {"containers": [{"name": "a", "resources": {"requests": {"cpu": "2"}}}]}});
    for of_pool in [none(), annotated(keys::PAUSED, true)] {
        let text = explain(&fleet([of_pool, none(), none(), full.clone()], Vec::new()));
        for part in [
            "small, spot, in zone-a",
            "0.0400",
            "CPU █████ 100%",
            "Nothing blocks it.\n\nWhy it stays",
        ] {
            assert!(text.contains(part) && !text.contains("Blocked by"), "{part}: {text}");
        }
    }
}

#[test]
fn the_advice_for_a_pod_disruption_budget_is_not_to_delete_the_claim() {
    let text =
        explain(&fleet([none(), marked(&["Drifted"]), none(), none()], vec![closed_budget()]));
    assert!(text.contains("Blocked by\n  DisruptionBlocked: it is Drifted, but pod"), "{text}");
    assert!(
        text.contains("loosen the PodDisruptionBudget") && !text.contains("delete the claim"),
        "{text}"
    );
}
