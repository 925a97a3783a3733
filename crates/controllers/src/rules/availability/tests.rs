use lifecycle_api::Stage;
use serde_json::{Value, json};

use super::*;
use crate::testing::*;

/// A pod of the Deployment `web`.
fn replica(name: &str, node: &str, patch: Value) -> Value {
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-abc", "controller": true});
    let metadata = json!({"labels": {keys::POD_TEMPLATE_HASH: "abc"}, "ownerReferences": [owner]});
    pod(name, node, with(json!({"metadata": metadata}), patch))
}

/// The Node `a` with the pod `web`, and whatever `others` add or replace.
fn fixture(replicas: usize, others: Vec<Value>) -> Fixture {
    let metadata = json!({"name": "web", "namespace": "default"});
    let deployment =
        json!({"kind": "Deployment", "metadata": metadata, "spec": {"replicas": replicas}});
    let base = [
        pool("default", json!({})),
        node("a", json!({})),
        replica("web", "a", json!({})),
        deployment,
    ];
    Fixture::new(base.into_iter().chain(others))
}

fn draining(reason: &str, seconds: u64) -> Value {
    let mark = annotated(keys::DISRUPTION, json!({"reason": reason, "since": ago(seconds)}));
    claim_at(Stage::Initialized, "a", with(mark, deleted(seconds)))
}

#[test]
fn every_wait_of_a_drain_ends() {
    let job = || {
        let metadata = json!({"annotations": {keys::SAFE_TO_EVICT: "false"}});
        replica("web", "a", json!({"metadata": metadata, "spec": {"restartPolicy": "Never"}}))
    };
    let not_ready = |seconds| {
        node("a", json!({"status": {"conditions": [condition("Ready", "False", seconds)]}}))
    };
    let timed_out = with(annotated(keys::FAILURE, "initialization_timeout"), deleted(1));
    let of_another_pool = |pool_age| {
        let owner = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "uid": "other"});
        let metadata = json!({"ownerReferences": [owner], "creationTimestamp": ago(60)});
        vec![
            with(draining("Underutilized", 1), json!({"metadata": metadata})),
            pool("default", json!({"metadata": {"creationTimestamp": ago(pool_age)}})),
        ]
    };
    for (replicas, others, expected) in [
        (1, vec![draining("Drifted", 1)], "Release"),
        // The release has been refused for all that time.
        (1, vec![draining("Drifted", 1800)], "Evict"),
        (1, vec![claim_at(Stage::Registered, "a", timed_out)], "Release"),
        (1, vec![claim_at(Stage::Initialized, "a", deleted(1))], "Evict"),
        (2, vec![draining("Drifted", 1799)], "Wait"),
        (2, vec![draining("Drifted", 1800)], "Evict"),
        (2, vec![draining("Underutilized", 1800)], "Wait"),
        (2, vec![draining("Underutilized", 1), pool("default", deleted(1))], "Evict"),
        (2, of_another_pool(1), "Evict"),
        (2, of_another_pool(120), "Wait"),
        (1, vec![draining("Drifted", 1), job()], "Wait"),
        (1, vec![draining("Drifted", 1), job(), not_ready(299)], "Wait"),
        (1, vec![draining("Drifted", 1), job(), not_ready(300)], "Evict"),
    ] {
        let (case, fixture) = (json!(others), fixture(replicas, others));
        let claim = fixture.claim("a");
        let next = fixture.snapshot(|at| {
            let (pod, terms) =
                (at.view.get::<Pod>("default", "web"), Terms::of(at.view, &claim, NOW));
            format!("{:?}", turn(at.view, pod.unwrap(), &terms, &Evicting::default(), NOW))
        });
        assert!(next.starts_with(expected), "{next} for {case}");
    }
}

#[test]
fn no_saving_begins_a_drain_that_would_wait_for_a_broken_replica() {
    for (status, is_kept) in [("True", false), ("False", true)] {
        let other = json!({"status": {"conditions": [condition("Ready", status, 60)]}});
        let fixture = fixture(2, vec![replica("other", "b", other)]);
        let node = fixture.node("a");
        assert_eq!(fixture.snapshot(|at| loss(at.view, &node, NOW)).is_some(), is_kept);
    }
}

#[test]
fn a_stateful_set_that_scales_down_loses_one_pod_at_a_time() {
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "controller": true});
    let member = |name, node, patch| {
        pod(name, node, with(json!({"metadata": {"ownerReferences": [owner]}}), patch))
    };
    let (up, stopping) = (|| json!({}), || deleted(1));
    for (start, replicas, other, expected) in [
        (1, 0, member("db-2", "b", stopping()), "Wait"),
        (1, 1, member("db-2", "b", stopping()), "Wait"),
        (1, 1, pod("unrelated", "b", up()), "Evict"),
        (1, 2, member("db-2", "b", up()), "Evict"),
        // The pod db-0 is about to be created again, and db-2 does not make up for it.
        (0, 2, member("db-2", "b", up()), "Wait"),
    ] {
        let metadata = json!({"name": "db", "namespace": "default"});
        let spec = json!({"replicas": replicas, "ordinals": {"start": start}});
        let set = json!({"kind": "StatefulSet", "metadata": metadata, "spec": spec});
        let fixture =
            fixture(1, vec![set, draining("Drifted", 1), member("db-1", "a", up()), other]);
        let claim = fixture.claim("a");
        let next = fixture.snapshot(|at| {
            let (pod, terms) = (at.view.get("default", "db-1"), Terms::of(at.view, &claim, NOW));
            format!("{:?}", turn(at.view, pod.unwrap(), &terms, &Evicting::default(), NOW))
        });
        assert!(next.starts_with(expected), "{next} with {spec}");
    }
}
