//! A CSI driver. It makes a volume in the zone of its first pod, and attaches it where its pod is.

use std::time::Duration;

use joiner_checker::{Object, keys::ZONE};
use serde_json::{Value, json};

use crate::{
    api::{ApiServer, Change, DeleteOptions, Store},
    time::seconds,
};

const DRIVER: &str = "csi.example.test";
const CLAIMS: &str = "persistentvolumeclaims";
const ATTACHMENTS: &str = "volumeattachments";

fn claims_of(pod: &Value) -> impl Iterator<Item = &str> {
    pod.items("/spec/volumes")
        .iter()
        .filter_map(|it| it.at("/persistentVolumeClaim/claimName").as_str())
}

/// The node selectors of the pod's volumes; `None` while a claim is missing.
pub(crate) fn affinities_of(store: &Store, pod: &Value) -> Option<Vec<Value>> {
    let affinity = |name| {
        let volume =
            store.get("persistentvolumes", store.get(CLAIMS, name)?.text("/spec/volumeName"));
        Some(volume.map_or(Value::Null, |it| it.at("/spec/nodeAffinity/required").clone()))
    };
    claims_of(pod).map(affinity).collect()
}

pub(super) fn start(server: &ApiServer) {
    let class = json!({
        "kind": "StorageClass", "metadata": {"name": "zonal"},
        "provisioner": DRIVER, "volumeBindingMode": "WaitForFirstConsumer",
    });
    server.store().add(DRIVER, class);
    let keys = |_: &Store, change: &Change| claims_of(&change.object).map(String::from).collect();
    server.control(&["pods"], keys, reconcile);
}

/// A volume and its attachment have the name of their claim.
fn reconcile(store: &mut Store, name: &str) -> Option<Duration> {
    let user = store.all("pods").find(|it| claims_of(it).any(|claim| claim == name));
    let node = user.map(|it| it.host().to_owned()).filter(|it| !it.is_empty());
    if let Some(attachment) = store.get(ATTACHMENTS, name) {
        if node.as_deref() == Some(attachment.host()) {
            return None;
        }
        if attachment.at("/status/attached") != false {
            store.merge(DRIVER, ATTACHMENTS, name, &json!({"status": {"attached": false}}));
            return Some(seconds(2..20));
        }
        store.delete(DRIVER, ATTACHMENTS, name, &DeleteOptions::default());
    }
    let (node, claim) = (store.get("nodes", &node?)?, store.get(CLAIMS, name)?);
    if claim.text("/spec/volumeName").is_empty() {
        let term = json!({"matchExpressions": [{"key": ZONE, "operator": "In", "values": [node.label(ZONE)]}]});
        let spec = json!({
            "storageClassName": "zonal", "csi": {"driver": DRIVER, "volumeHandle": name},
            "claimRef": {"namespace": "default", "name": name, "uid": claim.uid()},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        });
        store.add(
            DRIVER,
            json!({"kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}),
        );
        let done = json!({"annotations": {"pv.kubernetes.io/bind-completed": "yes"}});
        let bound =
            json!({"metadata": done, "spec": {"volumeName": name}, "status": {"phase": "Bound"}});
        store.merge(DRIVER, CLAIMS, name, &bound);
    }
    let spec = json!({"attacher": DRIVER, "nodeName": node.name(), "source": {"persistentVolumeName": name}});
    store
        .add(DRIVER, json!({"kind": "VolumeAttachment", "metadata": {"name": name}, "spec": spec}));
    None
}
