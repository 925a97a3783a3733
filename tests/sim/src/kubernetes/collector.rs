//! Deletes objects whose owners are gone, pods whose Node is gone, and old events.

use std::time::Duration;

use joiner_checker::Object;
use serde_json::Value;

use super::{MANAGER, names};
use crate::{
    api::{ApiServer, Change, DeleteOptions, Store},
    time::until,
};

/// The pod collector looks every 20 seconds, and believes after 40 that a Node is gone.
const NODE_QUARANTINE: Duration = Duration::from_secs(50);
const EVENT_LIFE: Duration = Duration::from_hours(1);

pub(super) fn start(server: &ApiServer) {
    let mut plurals = server.store().plurals();
    plurals.retain(|it| it != "leases" && it != "events");
    server.control(&plurals, may_be_orphaned, collect);

    let mut missing = std::collections::BTreeSet::new();
    let gone = |_: &Store, change: &Change| names(change.is_gone.then_some(&change.object));
    server.control(&["nodes"], gone, move |store, node| {
        if missing.insert(node.to_owned()) {
            return Some(NODE_QUARANTINE);
        }
        missing.remove(node);
        if store.get("nodes", node).is_none() {
            for pod in store.pods_on(node) {
                store.delete(MANAGER, "pods", pod.name(), &DeleteOptions::AT_ONCE);
            }
        }
        None
    });

    let new = |_: &Store, change: &Change| names(change.before.is_none().then_some(&change.object));
    server.control(&["events"], new, |store, name| {
        until(store.get("events", name)?.time("/lastTimestamp")? + EVENT_LIFE).or_else(|| {
            store.delete("apiserver", "events", name, &DeleteOptions::AT_ONCE);
            None
        })
    });
}

fn owners(object: &Value) -> &[Value] {
    object.items("/metadata/ownerReferences")
}

fn may_be_orphaned(store: &Store, change: &Change) -> Vec<String> {
    let objects = if change.is_gone {
        store.dependents_of(&change.object)
    } else if change.before.as_deref().map_or(&[][..], owners) != owners(&change.object) {
        vec![change.object.clone()]
    } else {
        Vec::new()
    };
    objects.iter().map(|it| format!("{}/{}", it.text("/kind"), it.name())).collect()
}

fn collect(store: &mut Store, key: &str) -> Option<Duration> {
    let (kind, name) = key.split_once('/')?;
    let plural = store.plural_of(kind)?.to_owned();
    let object = store.get(&plural, name).filter(|it| !it.is_deleting())?;
    // An owner of a kind that is not served cannot be shown to be gone.
    let may_exist =
        |it: &&Value| store.plural_of(it.text("/kind")).is_none() || store.owner(it).is_some();
    let left: Vec<_> = owners(&object).iter().filter(may_exist).cloned().collect();
    match left.len() {
        all if all == owners(&object).len() => {}
        0 => store.delete(MANAGER, &plural, name, &DeleteOptions::default()),
        _ => {
            store.edit(MANAGER, &plural, name, |it| it["metadata"]["ownerReferences"] = left.into())
        }
    }
    None
}
