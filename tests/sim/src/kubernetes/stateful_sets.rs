//! StatefulSets, whose pods come and go in order and keep their names and volumes.

use std::time::Duration;

use joiner_checker::Object;
use serde_json::{Value, json};

use super::{
    MANAGER,
    pod::{from_template, is_healthy, replicas},
};
use crate::api::{ApiServer, DeleteOptions, Store};

pub(super) fn start(server: &ApiServer) {
    server.control_workload(("StatefulSet", "statefulsets"), "pods", reconcile);
}

fn reconcile(store: &mut Store, set: &Value) -> Option<Duration> {
    for name in (0..replicas(set)).map(|ordinal| format!("{}-{ordinal}", set.name())) {
        match store.get("pods", &name) {
            Some(pod) if is_healthy(&pod) => continue,
            Some(pod) if pod.is_finished() => {
                store.delete(MANAGER, "pods", &name, &DeleteOptions::default())
            }
            // A pod that is stopping has no successor until it is gone.
            Some(_) => {}
            None => create(store, set, &name),
        }
        return None;
    }
    let ordinal = |pod: &Value| pod.name().rsplit('-').next()?.parse::<usize>().ok();
    let last = store.dependents_of(set).into_iter().max_by_key(|it| ordinal(it))?;
    if ordinal(&last) >= Some(replicas(set)) {
        store.delete(MANAGER, "pods", last.name(), &DeleteOptions::default());
    }
    None
}

fn create(store: &mut Store, set: &Value, name: &str) {
    let mut pod = from_template(set);
    pod["metadata"]["name"] = name.into();
    let volumes = set.items("/spec/volumeClaimTemplates").iter().map(|template| {
        let claim = format!("{}-{name}", template.name());
        let metadata = json!({"name": claim});
        store.add(MANAGER, json!({"kind": "PersistentVolumeClaim", "metadata": metadata, "spec": template["spec"]}));
        json!({"name": template.name(), "persistentVolumeClaim": {"claimName": claim}})
    });
    pod["spec"]["volumes"] = volumes.collect();
    store.add(MANAGER, pod);
}
