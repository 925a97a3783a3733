//! Taints Nodes by their state, and deletes the pods that do not tolerate a `NoExecute` taint.

use std::time::Duration;

use jiff::Timestamp;
use joiner_checker::Object;
use serde_json::Value;

use super::{
    MANAGER,
    pod::{condition, is_active, set_condition, set_taint, toleration},
};
use crate::{
    api::{ApiServer, Change, DeleteOptions, Store},
    time::until,
};

pub(super) fn start(server: &ApiServer) {
    let keys = |_: &Store, change: &Change| {
        let is_new_here = change.before.as_ref().is_none_or(|it| it.host().is_empty());
        let node = if change.is("nodes") { change.object.name() } else { change.object.host() };
        Vec::from_iter((is_new_here && !node.is_empty()).then(|| node.into()))
    };
    server.control(&["nodes", "pods"], keys, reconcile);
}

fn reconcile(store: &mut Store, name: &str) -> Option<Duration> {
    store.edit(MANAGER, "nodes", name, |node| {
        let ready = condition(node, "Ready").text("/status").to_owned();
        for (key, status) in [("not-ready", "False"), ("unreachable", "Unknown")] {
            let key = format!("node.kubernetes.io/{key}");
            set_taint(node, &key, "NoSchedule", ready == status);
            set_taint(node, &key, "NoExecute", ready == status);
        }
        let is_cordoned = node.at("/spec/unschedulable") == true;
        set_taint(node, "node.kubernetes.io/unschedulable", "NoSchedule", is_cordoned);
    });
    let (node, mut next) = (store.get("nodes", name)?, None::<Duration>);
    for pod in store.pods_on(name) {
        if pod.is("Ready") && !node.is("Ready") {
            store.edit(MANAGER, "pods", pod.name(), |it| set_condition(it, "Ready", "False", ""));
        }
        match must_leave_at(&pod, &node).filter(|_| is_active(&pod)).map(until) {
            Some(Some(left)) => next = Some(next.map_or(left, |it| it.min(left))),
            Some(None) => store.delete(MANAGER, "pods", pod.name(), &DeleteOptions::default()),
            None => {}
        }
    }
    next
}

fn must_leave_at(pod: &Value, node: &Value) -> Option<Timestamp> {
    let taints = node.items("/spec/taints").iter().filter(|it| it["effect"] == "NoExecute");
    let end = |taint: &Value| match toleration(pod, taint) {
        Some(it) => Some(taint.time("/timeAdded")? + it.duration("/tolerationSeconds")?),
        None => Some(Timestamp::UNIX_EPOCH),
    };
    taints.filter_map(end).min()
}
