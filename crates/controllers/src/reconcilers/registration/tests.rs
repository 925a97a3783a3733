use std::sync::Arc;

use lifecycle_api::{ApiVersion, Claim, Node, Stage, keys};
use lifecycle_core::ConditionStatus;
use serde::Deserialize;
use serde_json::{Value, json};

use super::decide::{Action, Hooks, decide, only_node, register};
use crate::testing::*;

fn machine(annotations: Value) -> Claim {
    let taint = |key| json!([{"key": key, "value": "claim", "effect": "NoSchedule"}]);
    let stored = json!({
        "apiVersion": "karpenter.sh/v1alpha5",
        "metadata": {"name": "m", "uid": "u", "labels": {"team": "claim"}, "annotations": annotations},
        "spec": {"taints": taint("kept"), "startupTaints": taint("startup")},
    });
    Claim::deserialize(stored).unwrap()
}

fn old_node(labels: Value) -> Node {
    let owner = |kind, uid| json!({"apiVersion": "karpenter.sh/v1alpha5", "kind": kind, "name": "m", "uid": uid});
    let owners = [owner("Provisioner", "p"), owner("Machine", "old"), owner("Other", "o")];
    let stored = json!({
        "metadata": {"name": "n", "labels": labels, "ownerReferences": owners},
        "spec": {"taints": [{"key": "kept", "value": "node", "effect": "NoSchedule"}]},
    });
    Node::deserialize(stored).unwrap()
}

#[test]
fn what_is_copied_depends_on_the_link_and_the_nodes_labels() {
    let both = ["kept=node:NoSchedule", "startup=claim:NoSchedule"];
    for (annotations, labels, team, taints) in [
        (json!({}), json!({"team": "node"}), "claim", &both[..]),
        (json!({}), json!({keys::REGISTERED: "true"}), "claim", &both[..1]),
        (json!({}), json!({keys::DO_NOT_SYNC_TAINTS: "true"}), "claim", &both[..1]),
        (json!({keys::LINKED: "cloud:1"}), json!({"team": "node"}), "node", &both[..1]),
    ] {
        let (mut claim, mut node) = (machine(annotations), old_node(labels));
        register(&mut claim, &mut node, NOW);
        assert_eq!(node.meta.labels.get("team"), Some(team));
        assert_eq!(node.taints.iter().map(ToString::to_string).collect::<Vec<_>>(), taints);
        assert_eq!(node.meta.owners.iter().map(|o| &o.uid).collect::<Vec<_>>(), ["o", "u"]);
        assert!(
            node.meta.has_finalizer(keys::FINALIZER) && node.meta.labels.is_true(keys::REGISTERED)
        );
        assert!(claim.has_reached(Stage::Registered) && claim.status.node_name == "n");

        // A later pass restores the label and nothing else.
        node.taints.clear();
        let settled = node.clone();
        node.meta.labels.remove(keys::REGISTERED);
        register(&mut claim, &mut node, NOW);
        assert_eq!(node, settled);
    }
}

#[test]
fn what_the_cloud_or_the_kubelet_has_labelled_is_not_overwritten() {
    use lifecycle_core::names::{ARCH, INSTANCE_TYPE, OS, ZONE};
    let own = json!({ZONE: "eastus-1", INSTANCE_TYPE: "D2s_v3", ARCH: "arm64"});
    let node = new_node("a", json!({"metadata": {"labels": own}}));
    let fixture = Fixture::new([claim_at(Stage::Launched, "a", json!({})), node]);
    let (claim, node) = reconcile(&fixture, &Hooks::Done);
    let found = [ZONE, INSTANCE_TYPE, ARCH, OS].map(|key| node.meta.labels.get(key).unwrap());
    assert_eq!(found, ["eastus-1", "D2s_v3", "arm64", "linux"]);
    assert_eq!(claim.meta.labels.get(ZONE), Some("zone-a"));
}

#[test]
fn a_claim_without_exactly_one_node_says_why() {
    let two = [Arc::new(old_node(json!({}))), Arc::new(old_node(json!({})))];
    for (is_launched, nodes, reason) in [
        (false, &two[..1], "MachineNotLaunched"),
        (true, &two[..0], "NodeNotFound"),
        (true, &two[..], "MultipleNodesFound"),
    ] {
        let mut claim = machine(json!({}));
        if is_launched {
            claim.mark_reached(Stage::Launched, NOW);
        }
        assert_eq!(only_node(&mut claim, nodes, NOW), None);
        let condition = claim.stage(Stage::Registered).unwrap();
        assert_eq!(
            (condition.status, condition.reason.as_deref()),
            (ConditionStatus::False, Some(reason))
        );
    }
}

fn taints(keys: &str) -> Value {
    let effect = |key| if key == keys::UNREGISTERED { "NoExecute" } else { "NoSchedule" };
    keys.split_whitespace().map(|key| json!({"key": key, "effect": effect(key)})).collect()
}

fn taint_keys(node: &Node) -> String {
    node.taints.iter().map(|taint| &*taint.key).collect::<Vec<_>>().join(" ")
}

/// The claim `a` with the taint `kept` and the startup taint `startup`.
fn tainted_claim(stage: Stage, patch: Value) -> Value {
    let spec = json!({"spec": {"taints": taints("kept"), "startupTaints": taints("startup")}});
    claim_at(stage, "a", with(spec, patch))
}

/// The claim `a` and its Node after one reconcile.
fn reconcile(fixture: &Fixture, hooks: &Hooks) -> (Claim, Node) {
    match fixture.snapshot(|at| decide(at, &fixture.claim("a"), hooks)).action {
        Some(Action::UpdateNode(patch)) => (patch.claim, patch.node),
        _ => panic!("the Node is not updated"),
    }
}

#[test]
fn a_startup_taint_that_went_to_the_kubelet_is_not_copied() {
    use ApiVersion::{V1, V1Alpha5};
    let offering = json!({"instanceType": "small", "zone": "zone-a", "capacityType": "spot"});
    // Whether launch called create, and the taints and the label that the Node booted with.
    for (version, is_created, booted, has_label, expected) in [
        (V1, true, "kept karpenter.sh/unregistered", false, "kept"),
        (V1, true, "kept startup karpenter.sh/unregistered", false, "kept startup"),
        (V1, true, "karpenter.sh/unregistered", false, "kept startup"),
        (V1, true, "kept", true, "kept startup"),
        (V1, false, "kept karpenter.sh/unregistered", true, "kept startup"),
        (V1Alpha5, true, "kept", true, "kept"),
        (V1Alpha5, true, "kept", false, "kept startup"),
        (V1Alpha5, false, "kept", true, "kept startup"),
    ] {
        let tried = if is_created { annotated(keys::OFFERING, &offering) } else { json!({}) };
        let mut claim = Claim::deserialize(tainted_claim(Stage::Launched, tried)).unwrap();
        claim.version = version;
        let labels = json!({keys::CAPACITY_TYPE: has_label.then_some("spot")});
        let patch = json!({"metadata": {"labels": labels}, "spec": {"taints": taints(booted)}});
        let mut node = Node::deserialize(new_node("a", patch)).unwrap();
        register(&mut claim, &mut node, NOW);
        assert_eq!(taint_keys(&node), expected, "{version} {is_created} {booted} {has_label}");
    }
}

#[test]
fn a_pending_hook_holds_back_registration_and_a_startup_taint_is_copied_once() {
    let booted = new_node("a", json!({"spec": {"taints": taints(keys::UNREGISTERED)}}));
    let fixture = Fixture::new([tainted_claim(Stage::Launched, json!({})), booted]);
    let first = fixture.snapshot(|at| decide(at, &fixture.claim("a"), &Hooks::NotRun));
    assert!(matches!(first.action, Some(Action::RunHooks(_))));

    let (mut claim, mut node) = reconcile(&fixture, &Hooks::Pending(vec!["dns".into()]));
    assert_eq!(claim.stage(Stage::Registered).unwrap().message.as_deref(), Some("dns"));
    assert_eq!(taint_keys(&node), "karpenter.sh/unregistered kept startup");
    assert!(!node.meta.labels.contains(keys::REGISTERED));

    node.taints.pop();
    register(&mut claim, &mut node, NOW);
    assert_eq!(taint_keys(&node), "kept");
}

#[test]
fn a_node_that_registers_again_gets_its_labels_back() {
    let expected = Node::deserialize(node("a", json!({}))).unwrap().meta;
    for (booted, taints_after, is_initialized) in [
        ("", "kept", true),
        ("kept karpenter.sh/unregistered", "kept", true),
        ("kept startup karpenter.sh/unregistered", "kept startup", false),
    ] {
        let bare = new_node("a", json!({"spec": {"taints": taints(booted)}}));
        let fixture = Fixture::new([tainted_claim(Stage::Initialized, json!({})), bare]);
        let (claim, node) = reconcile(&fixture, &Hooks::NotRun);
        let mut expected = expected.clone();
        expected.labels.retain(|key, _| is_initialized || key != keys::INITIALIZED);
        assert_eq!((&node.meta, &*taint_keys(&node)), (&expected, taints_after));
        assert_eq!(claim, *fixture.claim("a"));
    }
}
