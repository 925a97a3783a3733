//! Reports the objects that a plan leaves out, in few enough lines that people read them.

use std::collections::BTreeMap;

use anyhow::Result;
use cloudprovider::manifests::Object;
use lifecycle_core::text::{first_few, one_line};
use serde_json::Value;

use crate::warning::warn;

/// Fields by which a custom resource shows that its operator makes or scales pods.
const SIGNS_OF_PODS: [&str; 7] = [
    "/spec/replicas",
    "/spec/instances",
    "/spec/containers",
    "/spec/resources/requests",
    "/spec/template/spec/containers",
    "/spec/jobTargetRef",
    "/spec/scaleTargetRef",
];

#[derive(Default)]
pub(crate) struct Skipped {
    /// How many objects of each kind make no pods.
    without_pods: BTreeMap<String, usize>,
    /// The names of the objects of each kind that may.
    with_pods: BTreeMap<String, Vec<String>>,
    pub(crate) cron_jobs: Vec<String>,
}

impl Skipped {
    /// Adds an object of a kind that the plan does not read.
    pub(crate) fn add(&mut self, object: &Object) -> Result<()> {
        let (stored, kind): (Value, _) = (object.decode()?, one_line(object.kind(), 63));
        if SIGNS_OF_PODS.iter().any(|path| stored.pointer(path).is_some()) {
            self.with_pods.entry(kind).or_default().push(one_line(object.name(), 253));
        } else {
            *self.without_pods.entry(kind).or_default() += 1;
        }
        Ok(())
    }

    pub(crate) fn report(&self) {
        if !self.without_pods.is_empty() {
            let mut kinds: Vec<_> = self.without_pods.iter().collect();
            kinds.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
            let kinds: Vec<_> =
                kinds.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
            eprintln!("note: skipped the kinds that make no pods: {}", first_few(&kinds, 8));
        }
        if !self.cron_jobs.is_empty() {
            let names = one_line(&first_few(&self.cron_jobs, 3), 1000);
            eprintln!("note: only --peak counts the pods of CronJobs: {names}");
        }
        for (kind, names) in &self.with_pods {
            let names = first_few(names, 3);
            warn(&format!("{kind} {names} may make pods, which the plan leaves out"));
        }
    }
}
