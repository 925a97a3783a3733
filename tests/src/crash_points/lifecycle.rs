//! One claim's life, from its launch to its removal.

use cloudprovider::{InstanceState, fake::Method};
use controllers::Controller;
use serde_json::{Value, json};

use super::{
    crash::{Action, Crash, Point},
    sweep::{Scenario, crash_at_every_point},
};
use crate::harness::{site::*, *};

const OTHER_KEY: &str = "example.com/other";

/// The entries that another controller keeps on the claim and the Node, by JSON pointer.
fn other_entries(is_node: bool) -> Vec<(&'static str, Value)> {
    let time = "2020-01-01T00:00:00Z";
    let owner = json!({
        "apiVersion": "example.com/v1", "kind": "Provisioner", "name": "other", "uid": "1", "controller": true,
    });
    let condition = json!({
        "type": "Other", "status": "True", "reason": "Set", "message": "by another controller", "lastTransitionTime": time,
    });
    let taint = json!({"key": OTHER_KEY, "value": "yes", "effect": "NoExecute", "timeAdded": time});
    let mut entries = vec![
        ("/metadata/finalizers", json!(OTHER_KEY)),
        ("/metadata/ownerReferences", owner),
        ("/status/conditions", condition),
    ];
    entries.extend(is_node.then_some(("/spec/taints", taint)));
    entries
}

fn with_other_entries(mut object: Value, is_node: bool) -> Value {
    for (pointer, other_entry) in other_entries(is_node) {
        let list = [items(&object, pointer), &[other_entry]].concat();
        *pointer.split('/').skip(1).fold(&mut object, |parent, key| &mut parent[key]) = list.into();
    }
    with(
        object,
        json!({"metadata": {"labels": {OTHER_KEY: "yes"}, "annotations": {OTHER_KEY: "yes"}}}),
    )
}

async fn assert_other_entries_survive(site: &Site, name: &str) {
    for (resource, is_node) in [(site.version.claims, false), ("nodes", true)] {
        let object = site.get(resource, name).await;
        for map in ["labels", "annotations"] {
            assert_eq!(object["metadata"][map][OTHER_KEY], "yes", "{object}");
        }
        for (pointer, other_entry) in other_entries(is_node) {
            let mut held = items(&object, pointer).to_vec();
            for entry in held.iter_mut().filter_map(Value::as_object_mut) {
                // A deletion raises the generation, which every condition is then stamped with.
                entry.remove("observedGeneration");
                // The API server adds this to a Node's conditions.
                entry.remove("lastHeartbeatTime");
            }
            assert!(held.contains(&other_entry), "{other_entry} is lost from {object}");
        }
    }
}

#[track_caller]
fn assert_one_running_instance(site: &Site, id: &str) {
    let instances = site.cloud.instances();
    let states: Vec<_> = instances.iter().map(|it| (&*it.provider_id, it.state)).collect();
    assert_eq!(states, [(id, InstanceState::Running)]);
}

/// Acts as the user, the kubelet and another controller, from launch to removal.
async fn drive_lifecycle(site: &Site, name: &str) {
    let Version { claims, initialized, .. } = site.version;
    let id = site.launched(name).await;
    site.create(&with_other_entries(booted(name, &id), true)).await;
    site.wait_reason(claims, name, initialized, "StartupTaintsExist").await;
    site.remove_taint(name, "agent").await;
    let claim = site.wait_ready(name).await;
    site.wait_total(1).await;
    let pod = site.run_pod("web", name, json!({})).await;
    let budget = site.budget("budget", json!({"app": pod})).await;

    assert_one_running_instance(site, &id);
    site.assert_nothing_deleted();
    assert_other_entries_survive(site, name).await;
    let node = site.get("nodes", name).await;
    assert_eq!(taint_keys(&node), [OTHER_KEY], "{name}");
    let owners = items(&node, "/metadata/ownerReferences");
    assert_eq!(owners.iter().filter(|owner| owner["uid"] == claim["metadata"]["uid"]).count(), 1);

    site.delete(claims, name).await;
    site.wait_message(name, "Drained", &budget).await;
    site.wait_total(0).await;
    assert!(!is_deleting(&site.get("pods", &pod).await), "{pod} went against its budget");
    assert_one_running_instance(site, &id);

    site.allow(&budget, 1).await;
    for resource in ["nodes", claims] {
        site.wait_for(resource, name, "to be released", |it| !is_held_by_joiner(it)).await;
        assert_eq!(site.cloud.instances(), [], "{resource} {name} was released early");
    }
    assert_eq!(site.try_get("pods", &pod).await, None);
    assert_other_entries_survive(site, name).await;
    site.wait_total(0).await;
}

struct Lifecycle {
    claim: String,
}

impl Scenario for Lifecycle {
    const CONTROLLERS: &[Controller] = &LIFECYCLE;
    const OTHERS: &[Controller] = &[];

    fn required(_: Version) -> Vec<Action> {
        [Method::Create, Method::Delete].map(Action::Call).into()
    }

    fn stops_at(_: &Point, _: Version) -> bool {
        true
    }

    async fn prepare(site: &mut Site) -> Self {
        let extra = with_other_entries(json!({"spec": {"startupTaints": [taint("agent")]}}), false);
        let claim = site.claim("a", extra.clone()).await;
        let status = json!({"status": extra["status"]});
        site.patch(site.version.claims, &format!("{claim}/status"), &status).await;
        Self { claim }
    }

    async fn drive(&self, site: &Site, _: &Crash<'_>) {
        drive_lifecycle(site, &self.claim).await;
    }
}

#[test]
fn a_node_claim_survives_a_crash_at_every_point() {
    crash_at_every_point::<Lifecycle>(V1);
}

#[test]
fn a_machine_survives_a_crash_at_every_point() {
    crash_at_every_point::<Lifecycle>(V1ALPHA5);
}
