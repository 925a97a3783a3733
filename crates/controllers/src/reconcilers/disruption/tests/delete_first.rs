//! Pools that delete a node before they launch its replacement.

use lifecycle_api::DisruptionReason::Drifted;

use super::{
    choosing::choose,
    replacing::{Provider::Agrees, assert_outcomes, old},
    *,
};
use crate::{
    hash::HashMap,
    rules::{
        delete_first::{self, Deletions},
        pause::{Failure, Pause},
    },
    simulation::Demand,
};

fn deleting_first(patch: Value) -> Value {
    pool("default", with(annotated(keys::REPLACEMENT, "delete-first"), patch))
}

/// The patch for a pool that deleted the claim `gone` 50 seconds ago, when two pods had nodes.
fn after_a_deletion() -> Value {
    let gone = json!({"at": ago(50), "workloads": {"set": 2}});
    let stored = json!({"since": ago(50), "generations": [0, null], "claims": {"gone": gone}});
    annotated(keys::DELETED_FIRST, stored)
}

#[test]
fn a_node_goes_without_a_replacement_unless_the_last_one_was_no_better() {
    let marked = |seconds, kind, since| {
        let conditions = [condition("Initialized", "True", 10), condition(kind, "True", since)];
        claim("new", with(created(seconds), json!({"status": {"conditions": conditions}})))
    };
    let case = |patch, new| {
        vec![deleting_first(with(after_a_deletion(), patch)), old(1, json!(null)), new]
    };
    let paused = |seconds: u64| {
        let began = ago(300 + seconds);
        let it = Pause::after(None, Failure::ReplacementDrifted, "", (0, None), began);
        annotated(keys::REPLACEMENT_BACKOFF, json!(it))
    };
    let protected = pod("job", "old", annotated(keys::DO_NOT_DISRUPT, true));
    let (goes, stops) = ("deleted first", "Pool(ReplacementDrifted) [] *new should itself");
    assert_outcomes([
        (vec![deleting_first(none()), old(1, json!(null))], Agrees, goes),
        (vec![deleting_first(none()), old(1, json!({"blocked": "full"}))], Agrees, goes),
        (
            vec![pool("default", annotated(keys::REPLACEMENT, "delete")), old(1, json!(null))],
            Agrees,
            "wait",
        ),
        (case(none(), protected), Agrees, "Nothing [] pod default/job"),
        (case(none(), marked(40, "Drifted", 1)), Agrees, stops),
        (case(none(), marked(60, "Drifted", 1)), Agrees, goes),
        (case(json!({"metadata": {"generation": 2}}), marked(40, "Drifted", 1)), Agrees, goes),
        (case(paused(30), marked(40, "Drifted", 1)), Agrees, goes),
        (case(paused(45), marked(40, "Drifted", 1)), Agrees, stops),
        (case(none(), marked(40, "Expired", 20)), Agrees, "Pool(ReplacementExpired)"),
        (case(none(), marked(40, "Expired", 5)), Agrees, goes),
    ]);
}

#[test]
fn a_deleted_node_counts_against_the_budget_until_its_pods_have_nodes() {
    let on = |name, node| pod(name, node, none());
    let stranger = pod("job", "", json!({"metadata": {"ownerReferences": []}}));
    for (replicas, pods, seconds_later, expected) in [
        (None, vec![on("1", "a"), on("2", "")], 900, ""),
        (None, vec![on("1", "a"), on("2", "a")], 0, "a"),
        // The successor may not have been created yet.
        (None, vec![on("1", "a")], 9, ""),
        // The workload has shrunk, or had a pending pod all along.
        (None, vec![on("1", "a"), stranger], 10, "a"),
        (None, vec![on("1", "a"), on("2", "a"), on("3", "")], 0, "a"),
        (Some(2), vec![], 900, ""),
        (Some(1), vec![], 0, "a"),
    ] {
        let spec =
            json!({"spec": {"replicas": replicas, "disruption": {"budgets": [{"nodes": "1"}]}}});
        let case = format!("{replicas:?} {pods:?}");
        let mut fixture = Fixture::new(machine("a", none(), none()).into_iter().chain(pods));
        fixture.now += std::time::Duration::from_secs(seconds_later);
        fixture.put(deleting_first(with(after_a_deletion(), spec)));
        assert_eq!(choose(&fixture, Drifted, false).0, expected, "{case}");
        let has_ended =
            delete_first::has_ended(&fixture.cluster.view(), &fixture.pool("default"), fixture.now);
        assert_eq!(has_ended, !expected.is_empty(), "{case}");
    }
}

#[test]
fn a_node_stays_unless_its_pod_budgets_let_all_its_pods_go_at_once() {
    for (allowed, pool, expected) in [
        (1, deleting_first(none()), ""),
        (2, deleting_first(none()), "a"),
        (1, pool("default", none()), "a"),
    ] {
        let status = json!({"phase": "Running", "conditions": [condition("Ready", "True", 9)]});
        let web = json!({"metadata": {"labels": {"app": "web"}}, "status": status});
        let pods = ["1", "2"].map(|name| pod(name, "a", web.clone()));
        let fixture = Fixture::new(machine("a", none(), none()).into_iter().chain(pods));
        fixture.put(pool);
        fixture.put(pod_budget("web", "web", json!({"disruptionsAllowed": allowed})));
        assert_eq!(choose(&fixture, Drifted, false).0, expected, "{allowed}");
    }
}

#[test]
fn a_back_off_is_remembered_until_the_successor_of_a_deleted_node_is_up() {
    let ended = Pause::after(None, Failure::ReplacementDrifted, "", (0, None), ago(900));
    for (patch, is_kept) in [(after_a_deletion(), true), (none(), false)] {
        let fixture = Fixture::new([deleting_first(with(
            patch,
            annotated(keys::REPLACEMENT_BACKOFF, json!(ended)),
        ))]);
        let kept =
            fixture.snapshot(|at| super::super::pools::kept_pause(at, &fixture.pool("default")));
        assert_eq!(kept.is_some(), is_kept);
    }
}

#[test]
fn a_deletion_is_recorded_with_its_workloads_and_nothing_is_bought_beforehand() {
    let objects = machine("a", chosen(1, json!(null)), none()).into_iter();
    let fixture = Fixture::new(objects.chain([pod("1", "a", none()), pod("2", "b", none())]));
    fixture.put(deleting_first(after_a_deletion()));
    let (pool, claim) = (fixture.pool("default"), fixture.claim("a"));
    let stored = Deletions::with(&fixture.cluster.view(), &pool, &claim, NOW);
    let a = json!({"at": NOW, "workloads": {"set": 2}});
    let expected = json!({"since": ago(50), "generations": [0, null], "claims": {"a": a}});
    assert_eq!(json!(stored), expected);
    assert!(fixture.snapshot(|at| Demand::gather(at, &HashMap::default())).is_empty());
}

#[test]
fn neither_a_replaced_pool_nor_an_unreadable_record_frees_the_budget() {
    let deletion = after_a_deletion()["metadata"]["annotations"][keys::DELETED_FIRST].take();
    for (stored, expected) in [
        (none(), "a"),
        (recorded(keys::DELETED_FIRST, deletion.as_str().unwrap()), ""),
        (recorded(keys::DELETED_FIRST, "{"), ""),
        (json!({"spec": {"paused": true}}), ""),
    ] {
        let file = deleting_first(json!({"spec": {"disruption": {"budgets": [{"nodes": "1"}]}}}));
        let objects = [file, state(stored.clone()), pod("1", "a", none()), pod("2", "", none())];
        let fixture = Fixture::new(machine("a", none(), none()).into_iter().chain(objects));
        assert_eq!(choose(&fixture, Drifted, false).0, expected, "{stored}");
    }
}
