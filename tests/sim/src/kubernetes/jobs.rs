//! Jobs that run one pod at a time, until one succeeds or too many have failed.

use std::time::Duration;

use joiner_checker::Object;
use serde_json::{Value, json};

use super::{
    MANAGER,
    pod::{condition, from_template, is_active, set_condition},
};
use crate::{
    api::{ApiServer, DeleteOptions, Store},
    time::{stamp, until},
};

/// The pause after the first failure. It doubles, up to six minutes.
const BACKOFF: Duration = Duration::from_secs(10);

pub(super) fn start(server: &ApiServer) {
    server.control_workload(("Job", "jobs"), "pods", reconcile);
}

fn reconcile(store: &mut Store, job: &Value) -> Option<Duration> {
    let mut endings = ["Complete", "Failed"].into_iter();
    if let Some(ended) = endings.find_map(|it| condition(job, it).time("/lastTransitionTime")) {
        return until(ended + job.duration("/spec/ttlSecondsAfterFinished")?).or_else(|| {
            store.delete(MANAGER, "jobs", job.name(), &DeleteOptions::default());
            None
        });
    }
    let pods = store.dependents_of(job);
    let count = |path| job.at(path).as_u64().unwrap_or(0);
    let mut update = |status: Value, ending: Option<&str>| {
        store.edit(MANAGER, "jobs", job.name(), |job| {
            json_patch::merge(&mut job["status"], &status);
            ending.into_iter().for_each(|it| set_condition(job, it, "True", ""));
        });
    };
    if pods.iter().any(|it| it["status"]["phase"] == "Succeeded" && !it.is_deleting()) {
        update(json!({"active": null, "succeeded": 1}), Some("Complete"));
    } else if pods.iter().any(|it| is_active(it)) {
        return None;
    } else if count("/status/active") > 0 {
        // A pod that is deleted or evicted has failed too.
        let failed = count("/status/failed") + 1;
        let is_over = failed > job["spec"]["backoffLimit"].as_u64().unwrap_or(6);
        update(
            json!({"active": null, "failed": failed, "lastFailure": stamp(0)}),
            is_over.then_some("Failed"),
        );
    } else {
        let pause =
            (BACKOFF * (1 << count("/status/failed").min(7)) / 2).min(Duration::from_mins(6));
        if let Some(left) = job.time("/status/lastFailure").and_then(|at| until(at + pause)) {
            return Some(left);
        }
        update(json!({"active": 1}), None);
        store.add(MANAGER, from_template(job));
    }
    None
}
