use std::time::Duration;

use cloudprovider::{Instance, InstanceState};
use lifecycle_api::Stage;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    claims::{self, Action, MissingNodes, Observed},
    invalid::Warned,
    sweep,
};
use crate::testing::*;

fn changed(change: impl FnOnce(&mut Instance)) -> Option<Instance> {
    let mut it = instance("a");
    change(&mut it);
    Some(it)
}

fn terminating() -> Option<Instance> {
    changed(|it| it.state = InstanceState::Terminating)
}

fn invalid() -> Option<Instance> {
    changed(|it| it.problem = Some("zone is missing".into()))
}

fn node_that_is(ready: &str) -> Value {
    node("a", json!({"status": {"conditions": [condition("Ready", ready, 0)]}}))
}

#[test]
fn a_claim_is_deleted_only_if_the_listing_a_get_and_its_node_agree() {
    let (ours, reused) = (Some(instance("a")), changed(|it| it.claim_uid = Some("other".into())));
    let nameless =
        changed(|it| (it.provider_id, it.problem) = (String::new(), Some("no ID".into())));
    // The listed instance, the answer to get if it succeeds, and Ready in the cache and afterwards.
    for (listed, answer, [cached, read], expected) in [
        (None, Some(None), ["Unknown"; 2], "get read delete"),
        (terminating(), Some(terminating()), ["False"; 2], "get read delete"),
        (reused, Some(None), ["False"; 2], "get read delete"),
        (ours.clone(), Some(None), ["False"; 2], ""),
        (invalid(), Some(None), ["False"; 2], ""),
        (nameless, Some(None), ["False"; 2], ""),
        (None, Some(None), ["True"; 2], ""),
        (None, Some(ours), ["False"; 2], "get"),
        (None, None, ["False"; 2], "get"),
        (None, Some(None), ["False", "True"], "get read"),
    ] {
        let objects = [claim_at(Stage::Initialized, "a", json!({})), node_that_is(cached)];
        let (fixture, mut steps) = (Fixture::new(objects), Vec::new());
        let claims = fixture.snapshot(claims::past_grace);
        let mut seen = Observed { claims, instances: listed.as_slice(), ..Observed::default() };
        while let Some(action) =
            fixture.snapshot(|at| claims::without_instance(at, &cloud(), &seen))
        {
            match action {
                Action::GetInstances(_) => {
                    seen.lookups =
                        Some(answer.iter().map(|it| ("uid-a".into(), it.clone())).collect());
                    steps.push("get");
                }
                Action::ReadNodes(_) => {
                    fixture.put(node_that_is(read));
                    seen.has_read_nodes = true;
                    steps.push("read");
                }
                Action::DeleteClaims(..) => {
                    steps.push("delete");
                    break;
                }
            }
        }
        assert_eq!(steps.join(" "), expected, "{listed:?} {answer:?}");
    }
}

#[test]
fn only_claims_that_were_launched_before_the_grace_are_checked() {
    let launched = |name, seconds| {
        let status = json!({"status": {"conditions": [condition("Launched", "True", seconds)]}});
        claim_at(Stage::Launched, name, status)
    };
    let fixture = Fixture::new([
        launched("old", 11),
        launched("new", 10),
        claim("unlaunched", json!({})),
        claim_at(Stage::Initialized, "deleting", deleted(1)),
    ]);
    assert_eq!(fixture.snapshot(claims::past_grace), [fixture.claim("old")]);
}

#[test]
fn a_registered_claim_is_deleted_after_a_whole_grace_without_a_node() {
    let claims = || {
        [(Stage::Registered, "a"), (Stage::Launched, "b")].map(|it| claim_at(it.0, it.1, json!({})))
    };
    let (without, with_node) = (Fixture::new(claims()), Fixture::new(claims()));
    with_node.put(node("a", json!({})));
    let (mut missing, start) = (MissingNodes::default(), Instant::now());
    for (second, fixture, overdue) in [
        (0, &without, 0),
        (9, &with_node, 0),
        (10, &without, 0),
        (19, &without, 0),
        (20, &without, 1),
    ] {
        let claims =
            fixture.snapshot(|at| missing.overdue(at, start + Duration::from_secs(second)));
        assert_eq!(claims.len(), overdue, "{second}");
    }
    let decide = |fixture: &Fixture, has_read_nodes| {
        let seen =
            Observed { claims: vec![fixture.claim("a")], has_read_nodes, ..Observed::default() };
        fixture.snapshot(|at| claims::without_node(at, &seen))
    };
    assert!(matches!(decide(&without, false), Some(Action::ReadNodes(_))));
    assert!(matches!(decide(&without, true), Some(Action::DeleteClaims(..))));
    assert!(decide(&with_node, true).is_none());
}

#[test]
fn an_orphan_is_a_valid_instance_of_this_cluster_that_no_claim_has() {
    let ours = || Some(instance("a"));
    let launched = || Some(claim_at(Stage::Launched, "a", json!({})));
    for (listed, claim, is_orphan) in [
        (ours(), None, true),
        (ours(), Some(claim("a", json!({}))), false),
        (ours(), launched(), false),
        (changed(|it| it.provider_id = "fake://duplicate".into()), launched(), true),
        (changed(|it| it.claim_uid = Some("before-the-restore".into())), launched(), false),
        (changed(|it| it.cluster_id = Some("other".into())), None, false),
        (changed(|it| it.cluster_id = None), None, false),
        (changed(|it| it.claim_uid = None), None, false),
        (terminating(), None, false),
        (invalid(), None, false),
    ] {
        let orphans = Fixture::new(claim).snapshot(|at| sweep::orphans(at.view, "test", &listed));
        assert_eq!(!orphans.is_empty(), is_orphan, "{listed:?}");
    }
}

#[test]
fn an_orphan_is_kept_while_it_runs_a_workload_or_is_being_drained() {
    let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"});
    let daemon = json!({"metadata": {"ownerReferences": [owner]}});
    let unheld = with(deleted(1), json!({"metadata": {"finalizers": ["example.com/other"]}}));
    // The patches of its Node and its pod, and whether a get call still finds it.
    for (of_node, of_pod, still_exists, expected) in [
        (None, None, None, "Some(Delete)"),
        (Some(json!({})), None, None, "Some(ReadPods)"),
        (Some(json!({})), Some(daemon.clone()), None, "Some(GetInstance)"),
        (Some(json!({})), Some(daemon.clone()), Some(true), "Some(Delete)"),
        (Some(json!({})), Some(daemon.clone()), Some(false), "None"),
        (Some(json!({})), Some(json!({})), Some(true), "None InstanceWithoutClaim"),
        (Some(deleted(1)), Some(daemon.clone()), Some(true), "None"),
        (Some(unheld), Some(daemon), Some(true), "Some(Delete)"),
    ] {
        let nodes = of_node.map(|it| serde_json::from_value(node("a", it)).unwrap());
        let pods = of_pod.map(|it| vec![serde_json::from_value(pod("p", "a", it)).unwrap()]);
        let seen = sweep::Observed { nodes: nodes.into_iter().collect(), pods, still_exists };
        let decision = sweep::decide(&instance("a"), &seen);
        let reasons: String = decision.events.iter().map(|it| format!(" {}", it.reason)).collect();
        assert_eq!(format!("{:?}{reasons}", decision.action), expected);
    }
}

#[test]
fn a_claim_is_warned_of_an_invalid_entry_once_until_it_is_valid_again() {
    let fixture = Fixture::new([claim_at(Stage::Launched, "a", json!({}))]);
    let mut warned = Warned::default();
    let events = [invalid(), invalid(), Some(instance("a")), invalid()]
        .map(|listed| fixture.snapshot(|at| warned.new_events(at, listed.as_slice())).len());
    assert_eq!(events, [1, 0, 0, 1]);
}

#[test]
fn a_sweep_of_much_of_the_fleet_waits_for_a_day() {
    for (orphans, instances, expected) in [(3, 3, 0), (4, 4, 720), (20, 100, 0), (21, 100, 720)] {
        let mut breaker = sweep::Breaker::default();
        let stopped = (0..1000).filter_map(|_| breaker.stops(orphans, instances));
        assert_eq!(stopped.count(), expected, "{orphans} of {instances}");
    }
}
