//! The objects that own pods, cut down to what says how a pod is replaced.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use lifecycle_core::Meta;
use serde::Deserialize;

use crate::{Pod, PodSpec};

/// The exit codes of a container that was stopped by SIGKILL or SIGTERM.
const STOPPED: [i32; 2] = [137, 143];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    replicas: Option<usize>,
    template: Pod,
    #[serde(alias = "updateStrategy")]
    strategy: Strategy,
    ordinals: Ordinals,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    #[serde(rename = "type")]
    kind: String,
    rolling_update: RollingUpdate,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RollingUpdate {
    max_surge: Option<IntOrString>,
    partition: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    update_revision: String,
}

/// A Deployment.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Stored")]
#[non_exhaustive]
pub struct Deployment {
    /// Its metadata.
    pub meta: Meta,
    /// How many pods it wants.
    pub replicas: usize,
    /// Whether its rolling update starts a new pod before it stops an old one.
    pub surges: bool,
    /// What its new pods ask for, before admission.
    pub template: Arc<PodSpec>,
}

impl Deployment {
    /// One with the default strategy, and no known template.
    pub fn new(meta: Meta, replicas: usize) -> Self {
        Self { meta, replicas, surges: true, template: Arc::default() }
    }
}

impl From<Stored> for Deployment {
    fn from(Stored { metadata, spec, .. }: Stored) -> Self {
        let has_no_surge = match spec.strategy.rolling_update.max_surge {
            Some(IntOrString::Int(count)) => count == 0,
            Some(IntOrString::String(percent)) => percent.trim_start_matches('0') == "%",
            None => false,
        };
        Self {
            surges: spec.strategy.kind != "Recreate" && !has_no_surge,
            template: spec.template.spec,
            ..Self::new(metadata, spec.replicas.unwrap_or(1))
        }
    }
}

/// A StatefulSet.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Stored")]
#[non_exhaustive]
pub struct StatefulSet {
    /// Its metadata.
    pub meta: Meta,
    /// How many pods it wants.
    pub replicas: usize,
    /// What its new pods ask for, before admission.
    pub template: Arc<PodSpec>,
    first_ordinal: usize,
    partition: usize,
    update_revision: String,
}

impl StatefulSet {
    /// Whether `pod` would be created again from a later template than its own.
    pub fn updates(&self, pod: &Pod) -> bool {
        let revision = pod.meta.labels.get("controller-revision-hash");
        !self.update_revision.is_empty()
            && revision.is_some_and(|it| it != self.update_revision)
            && ordinal(pod).is_none_or(|it| it >= self.first_ordinal.saturating_add(self.partition))
    }

    /// Whether `pod` is one of its replicas, and not one that a scale-down has yet to stop.
    pub fn wants(&self, pod: &Pod) -> bool {
        let wanted = self.first_ordinal..self.first_ordinal.saturating_add(self.replicas);
        ordinal(pod).is_none_or(|it| wanted.contains(&it))
    }
}

fn ordinal(pod: &Pod) -> Option<usize> {
    pod.meta.name.rsplit('-').next()?.parse().ok()
}

impl From<Stored> for StatefulSet {
    fn from(Stored { metadata, spec, status }: Stored) -> Self {
        Self {
            meta: metadata,
            replicas: spec.replicas.unwrap_or(1),
            template: spec.template.spec,
            first_ordinal: spec.ordinals.start,
            partition: spec.strategy.rolling_update.partition,
            update_revision: status.update_revision,
        }
    }
}

/// A Job.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Job {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: JobSpec,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct JobSpec {
    pod_failure_policy: FailurePolicy,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct FailurePolicy {
    rules: Vec<FailureRule>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FailureRule {
    action: String,
    on_exit_codes: Option<ExitCodes>,
    on_pod_conditions: Option<Vec<PodCondition>>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct ExitCodes {
    operator: String,
    values: Vec<i32>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct PodCondition {
    #[serde(rename = "type")]
    kind: String,
    status: Option<String>,
}

impl Job {
    /// Whether an eviction of its pod counts as no failure. The first rule that matches decides.
    pub fn ignores_disruptions(&self) -> bool {
        let is_disruption = |it: &PodCondition| {
            it.kind == "DisruptionTarget" && it.status.as_ref().is_none_or(|it| it == "True")
        };
        let may_match = |it: &ExitCodes| {
            STOPPED.iter().any(|code| it.values.contains(code) == (it.operator == "In"))
        };
        let deciding = self.spec.pod_failure_policy.rules.iter().find(|rule| {
            rule.on_pod_conditions.iter().flatten().any(is_disruption)
                || rule.action != "Ignore" && rule.on_exit_codes.as_ref().is_some_and(may_match)
        });
        deciding.is_some_and(|rule| rule.action == "Ignore")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_deployment_surges_unless_its_strategy_forbids_it() {
        for (strategy, surges) in [
            (json!({}), true),
            (json!({"rollingUpdate": {"maxSurge": "10%"}}), true),
            (json!({"rollingUpdate": {"maxSurge": 1}}), true),
            (json!({"rollingUpdate": {"maxSurge": 0}}), false),
            (json!({"rollingUpdate": {"maxSurge": "0%"}}), false),
            (json!({"type": "Recreate"}), false),
        ] {
            let it: Deployment = from_value(json!({"spec": {"strategy": strategy}})).unwrap();
            assert_eq!((it.surges, it.replicas), (surges, 1), "{strategy}");
        }
    }

    #[test]
    fn the_first_rule_that_an_eviction_can_match_decides() {
        let on_disruption =
            |action| json!({"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]});
        let on_exit = |operator, code| json!({"action": "FailJob", "onExitCodes": {"operator": operator, "values": [code]}});
        for (rules, ignores) in [
            (json!([]), false),
            (json!([on_disruption("Ignore")]), true),
            (json!([on_disruption("Count"), on_disruption("Ignore")]), false),
            (json!([on_exit("In", 42), on_disruption("Ignore")]), true),
            (json!([on_exit("In", 143), on_disruption("Ignore")]), false),
            (json!([on_exit("NotIn", 42), on_disruption("Ignore")]), false),
        ] {
            let job = json!({"spec": {"podFailurePolicy": {"rules": rules}}});
            assert_eq!(from_value::<Job>(job).unwrap().ignores_disruptions(), ignores, "{rules}");
        }
    }
}
