//! Puts a recording's objects into a control plane, and its instances into a folder.

use std::{fs, path::Path, process::Command};

use jiff::{SignedDuration, Timestamp};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch};
use serde_json::{Value, json};

use crate::harness::*;

/// Moves every time in `recorded`, as if the recording had ended at `end`.
pub(super) fn ending_at(end: Timestamp, recorded: &str) -> Value {
    let parsed: Value = serde_json::from_str(recorded).unwrap();
    let ended: Timestamp = text(&parsed, "/recordedAt").parse().unwrap();
    let age = SignedDuration::from_secs(end.duration_since(ended).as_secs());
    let shift = |piece: &str| {
        // A backslash precedes the quote where an annotation holds JSON.
        let time = piece.trim_end_matches(['\\', '"']);
        let shifted = time.parse::<Timestamp>().map(|time| (time + age).to_string());
        shifted.map_or(piece.into(), |shifted| piece.replace(time, &shifted))
    };
    let shifted: String = recorded.split_inclusive('"').map(shift).collect::<Vec<_>>().concat();
    serde_json::from_str(&shifted).unwrap()
}

fn api_of(world: &World, object: &Value) -> Api<DynamicObject> {
    let version = text(object, "/apiVersion");
    let (group, version) = version.split_once('/').unwrap_or(("", version));
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, text(object, "/kind")));
    match object["metadata"]["namespace"].as_str() {
        Some(namespace) => Api::namespaced_with(world.plane.client(), namespace, &kind),
        None => Api::all_with(world.plane.client(), &kind),
    }
}

/// Creates the object, and returns its new UID.
async fn create(api: &Api<DynamicObject>, object: &Value) -> String {
    // A back-off holds for one generation of its pool, and only an edit raises that.
    let is_pool = ["NodePool", "Provisioner"].contains(&text(object, "/kind"));
    let edits = if is_pool { object["metadata"]["generation"].as_i64().unwrap() - 1 } else { 0 };
    let before = |edits: i64| match edits {
        0 => json!({"spec": {"weight": object["spec"]["weight"]}}),
        _ => json!({"spec": {"weight": edits}}),
    };
    let new = with(object.clone(), json!({"metadata": {"resourceVersion": null}}));
    let new = serde_json::from_value(if is_pool { with(new, before(edits)) } else { new }).unwrap();
    let created = api.create(&Default::default(), &new).await.unwrap();
    for left in (0..edits).rev() {
        api.patch(name(object), &Default::default(), &Patch::Merge(before(left))).await.unwrap();
    }
    created.metadata.uid.unwrap()
}

/// Records name a pod or a workload by the first 13 characters of its UID, and a buffer by 8.
fn replace_uid(recorded: &Value, old: &str, new: &str) -> Value {
    let replace = |text: String, length| text.replace(&old[..length], &new[..length]);
    let replaced = [old.len(), 13, 8].into_iter().fold(recorded.to_string(), replace);
    serde_json::from_str(&replaced).unwrap()
}

/// Restores the objects, and returns the recording with their new UIDs. Their creation times are
/// lost. A Cluster of Cluster API must exist already.
pub(super) async fn restore(world: &World, mut recorded: Value) -> Value {
    for index in 0..items(&recorded, "/objects").len() {
        let object = recorded["objects"][index].clone();
        let (api, old) = (api_of(world, &object), text(&object, "/metadata/uid"));
        if object["kind"] == "Cluster" {
            let new = api.get(name(&object)).await.unwrap().metadata.uid.unwrap();
            recorded = replace_uid(&recorded, old, &new);
            continue;
        }
        recorded = replace_uid(&recorded, old, &create(&api, &object).await);

        // A create ignores the status and the deletion, and a claim's annotations hold its own UID.
        let (params, annotations) = (Default::default(), &object["metadata"]["annotations"]);
        let object = &recorded["objects"][index];
        if object["metadata"]["annotations"] != *annotations {
            let patch = json!({"metadata": {"annotations": object["metadata"]["annotations"]}});
            api.patch(name(object), &params, &Patch::Merge(patch)).await.unwrap();
        }
        // The status of these kinds is an ordinary field.
        if !object["status"].is_null() && !text(object, "/kind").starts_with("Test") {
            let patch = Patch::Merge(json!({"status": object["status"]}));
            api.patch_status(name(object), &params, &patch).await.unwrap();
        }
        if is_deleting(object) {
            api.delete(name(object), &Default::default()).await.unwrap();
        }
    }
    recorded
}

/// Gives the example script the instances of a restored recording.
pub(super) fn restore_instances(cloud: &Path, recorded: &Value) {
    for instance in items(recorded, "/instances") {
        let file = cloud.join(format!("vm-{}.json", text(instance, "/claimUID")));
        fs::write(file, instance.to_string()).unwrap();
    }
}

/// `line` with the provider and the cluster ID of the recordings.
pub(super) fn with_script(line: &str, cloud: &Path) -> Command {
    let mut command = command(&format!("{line} --provider=exec --cluster-id={CLUSTER_ID}"));
    command.env("EXEC_COMMAND", workspace().join("examples/exec/provider.sh"));
    command.env("CLOUD_DIR", cloud);
    command
}
