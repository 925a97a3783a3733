//! Gives a workload the replicas that its HorizontalPodAutoscaler would.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use cloudprovider::manifests::Object;
use lifecycle_core::text::first_few;
use serde::Deserialize;

use crate::{
    owners::{Identity, identity},
    warning::warn,
};

#[derive(Deserialize)]
struct Autoscaler {
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    scale_target_ref: Target,
    min_replicas: Option<u32>,
    max_replicas: u32,
}

#[derive(Deserialize)]
struct Target {
    kind: String,
    name: String,
}

/// The least and the most replicas of each target that has not been planned yet.
#[derive(Default)]
pub(crate) struct Autoscalers(BTreeMap<Identity, (u32, u32)>);

impl Autoscalers {
    pub(crate) fn add(&mut self, namespace: &str, object: &Object) -> Result<()> {
        let Autoscaler { spec: Spec { scale_target_ref: target, min_replicas, max_replicas } } =
            object.decode()?;
        let min = min_replicas.unwrap_or(1);
        ensure!(min <= max_replicas, "its maxReplicas is less than its minReplicas");
        let range = self.0.entry(identity(&target.kind, namespace, &target.name)).or_default();
        *range = (range.0.max(min), range.1.max(max_replicas));
        Ok(())
    }

    /// The replicas of `target`, whose own spec asks for `stated`.
    pub(crate) fn replicas(&mut self, target: &Identity, stated: usize, is_peak: bool) -> usize {
        match self.0.remove(target) {
            // Scaling a workload to zero turns its autoscaler off.
            Some((min, max)) if stated > 0 || min == 0 => {
                (if is_peak { max } else { min }) as usize
            }
            _ => stated,
        }
    }

    pub(crate) fn report_unused(&self) {
        let name = |(kind, namespace, name): &Identity| format!("{kind} {namespace}/{name}");
        let targets: Vec<_> = self.0.keys().map(name).collect();
        if !targets.is_empty() {
            let targets = first_few(&targets, 3);
            warn(&format!("HorizontalPodAutoscalers scale what the plan lacks: {targets}"));
        }
    }
}
