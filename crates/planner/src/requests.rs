//! Finds the workloads that request neither CPU nor memory, for which a plan keeps no room.

use std::collections::BTreeMap;

use lifecycle_api::Pod;
use serde::Serialize;

#[derive(Serialize)]
pub(crate) struct WithoutRequests {
    pub(crate) workload: String,
    pub(crate) pods: usize,
}

/// Each pod comes with what names its workload. The workload with the most such pods is first.
pub(crate) fn lacking<'a>(
    pods: impl Iterator<Item = (&'a Pod, impl FnOnce() -> String)>,
) -> Vec<WithoutRequests> {
    let mut counts = BTreeMap::new();
    for (pod, workload) in pods {
        if ["cpu", "memory"].iter().all(|it| pod.spec.requests.amount(it).is_zero()) {
            *counts.entry(workload()).or_insert(0) += 1;
        }
    }
    let mut found: Vec<_> =
        counts.into_iter().map(|(workload, pods)| WithoutRequests { workload, pods }).collect();
    found.sort_by_key(|it| std::cmp::Reverse(it.pods));
    found
}
