//! Keeps the status of each PodDisruptionBudget.

use std::{collections::BTreeMap, time::Duration};

use joiner_checker::{Object, count_or_share};
use serde_json::{Value, json};

use super::{
    MANAGER, names,
    pod::{is_healthy, replicas, set_condition},
};
use crate::api::{ApiServer, Change, Store};

const BUDGETS: &str = "poddisruptionbudgets";

pub(super) fn start(server: &ApiServer) {
    let keys = |store: &Store, change: &Change| match change.is("pods") {
        true => {
            names(store.all(BUDGETS).filter(|it| it.at("/spec/selector").selects(&change.object)))
        }
        false => names([&change.object]),
    };
    server.control(&[BUDGETS, "pods"], keys, reconcile);
}

fn reconcile(store: &mut Store, name: &str) -> Option<Duration> {
    let budget = store.get(BUDGETS, name)?;
    let pods: Vec<_> =
        store.all("pods").filter(|it| budget.at("/spec/selector").selects(it)).collect();
    let workload_of = |pod: &Value| {
        let owner = store.owner(pod.controller())?;
        let workload = store.owner(owner.controller()).unwrap_or(owner);
        Some((workload.uid().to_owned(), replicas(&workload) as u64))
    };
    let spec = &budget["spec"];
    let expected = match spec["minAvailable"].is_u64() {
        true => pods.len() as u64,
        false => {
            pods.iter().filter_map(|it| workload_of(it)).collect::<BTreeMap<_, _>>().values().sum()
        }
    };
    let desired = match count_or_share(&spec["maxUnavailable"], expected) {
        Some(unavailable) => expected.saturating_sub(unavailable),
        None => count_or_share(&spec["minAvailable"], expected).unwrap_or(0),
    };
    // An eviction and its delete are one step here, so no pod has to be remembered as disrupted.
    let healthy = pods.iter().filter(|it| is_healthy(it)).count() as u64;
    let allowed = if expected == 0 { 0 } else { healthy.saturating_sub(desired) };
    let status = json!({
        "observedGeneration": budget["metadata"]["generation"],
        "expectedPods": expected, "desiredHealthy": desired, "currentHealthy": healthy,
        "disruptionsAllowed": allowed, "conditions": budget.items("/status/conditions"),
    });
    let (allows, reason) =
        if allowed > 0 { ("True", "SufficientPods") } else { ("False", "InsufficientPods") };
    store.edit(MANAGER, BUDGETS, name, |it| {
        it["status"] = status;
        set_condition(it, "DisruptionAllowed", allows, reason);
    });
    None
}
