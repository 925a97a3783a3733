//! Starts, finishes and stops the pods of the machines that are up.

use std::{sync::Arc, time::Duration};

use jiff::SignedDuration;
use joiner_checker::{Object, keys::LASTING_TAINT};
use serde_json::Value;

use super::{Cloud, Defect, machine::KUBELET};
use crate::{
    api::{Change, DeleteOptions, Store},
    kubernetes::{
        names,
        pod::{condition, set_condition, set_taint},
    },
    time::{stamp, until},
};

/// A pod's annotation with the seconds after which it succeeds.
pub(crate) const RUNS_FOR: &str = "example.test/runs-for";
/// A pod's annotation with the seconds that it takes to stop, if its grace allows.
pub(crate) const STOPS_IN: &str = "example.test/stops-in";

pub(super) fn start(cloud: &Arc<Cloud>) {
    let keys = |store: &Store, change: &Change| {
        let has_recovered =
            change.object.is("Ready") && change.before.as_ref().is_some_and(|it| !it.is("Ready"));
        match change.is("pods") {
            true => names((!change.object.host().is_empty()).then_some(&change.object)),
            false if has_recovered => names(store.pods_on(change.object.name())),
            false => Vec::new(),
        }
    };
    let this = cloud.clone();
    cloud.api.control(&["pods", "nodes"], keys, move |store, name| {
        let pod = store.get("pods", name)?;
        let defect = this.state.lock().machines.get(pod.host()).filter(|it| it.is_up)?.defect;
        if defect == Some(Defect::ThrowsPodsOut) && pod.is_workload() {
            store.edit("agent", "nodes", pod.host(), |it| {
                set_taint(it, LASTING_TAINT, "NoExecute", true)
            });
        }
        reconcile(store, &pod)
    });
}

fn annotated(pod: &Value, key: &str) -> Option<SignedDuration> {
    Some(SignedDuration::from_secs(pod.annotation(key)?.parse().ok()?))
}

fn reconcile(store: &mut Store, pod: &Value) -> Option<Duration> {
    // From 3 to 18 seconds, and the same at each look.
    let delay = SignedDuration::from_secs(3 + i64::from_str_radix(pod.uid().get(..1)?, 16).ok()?);
    if let Some(end) = pod.time("/metadata/deletionTimestamp") {
        let grace = pod.duration("/metadata/deletionGracePeriodSeconds")?;
        let needed = annotated(pod, STOPS_IN).unwrap_or(delay).min(grace);
        let left = until(end - grace + needed).filter(|_| pod["status"]["phase"] == "Running");
        if left.is_none() {
            store.delete(KUBELET, "pods", pod.name(), &DeleteOptions::AT_ONCE);
        }
        return left;
    }
    let mut report = |phase: &str, ready| {
        store.edit(KUBELET, "pods", pod.name(), |it| {
            it["status"]["phase"] = phase.into();
            it["status"]["startTime"] = pod["status"].get("startTime").cloned().unwrap_or(stamp(0));
            set_condition(it, "Ready", ready, "");
        });
        None
    };
    match pod.text("/status/phase") {
        "Pending" => {
            let bound = condition(pod, "PodScheduled").time("/lastTransitionTime")?;
            until(bound + delay).or_else(|| report("Running", "True"))
        }
        "Running" if !pod.is("Ready") => report("Running", "True"),
        "Running" => until(pod.time("/status/startTime")? + annotated(pod, RUNS_FOR)?)
            .or_else(|| report("Succeeded", "False")),
        _ => None,
    }
}
