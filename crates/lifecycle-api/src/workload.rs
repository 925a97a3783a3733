//! The objects around pods: DaemonSets, PodDisruptionBudgets and Namespaces.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use lifecycle_core::{
    ConditionStatus, Effect, LabelSelector, Meta, Toleration, TolerationOperator,
};
use serde::{Deserialize, de::IgnoredAny};

use crate::{NodeCondition, Phase, Pod};

/// The taints under `node.kubernetes.io/` that the DaemonSet controller makes its pods tolerate.
const DAEMONS_TOLERATE: [(&str, Effect); 6] = [
    ("not-ready", Effect::NoExecute),
    ("unreachable", Effect::NoExecute),
    ("disk-pressure", Effect::NoSchedule),
    ("memory-pressure", Effect::NoSchedule),
    ("pid-pressure", Effect::NoSchedule),
    ("unschedulable", Effect::NoSchedule),
];
/// The API server refuses evictions while a budget lists more unconfirmed ones than this.
const MAX_DISRUPTED_PODS: usize = 2000;

/// A DaemonSet.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DaemonSet {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: DaemonSetSpec,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
struct DaemonSetSpec {
    template: Pod,
}

impl DaemonSet {
    /// The pod that it puts on each node that suits it, with the tolerations that its controller
    /// adds.
    pub fn pod(&self) -> Pod {
        let mut pod = self.spec.template.clone();
        pod.meta.name.clone_from(&self.meta.name);
        pod.meta.namespace.clone_from(&self.meta.namespace);
        let spec = Arc::make_mut(&mut pod.spec);
        let network = spec.host_network.then_some(("network-unavailable", Effect::NoSchedule));
        spec.tolerations.extend(DAEMONS_TOLERATE.into_iter().chain(network).map(
            |(name, effect)| {
                let mut toleration = Toleration::default();
                toleration.key = format!("node.kubernetes.io/{name}");
                toleration.operator = TolerationOperator::Exists;
                toleration.effect = effect.as_str().into();
                toleration
            },
        ));
        pod
    }
}

/// A Namespace, whose labels pod affinity terms can select.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Namespace {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
}

/// A PodDisruptionBudget.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct DisruptionBudget {
    /// Its metadata.
    #[serde(rename = "metadata")]
    pub meta: Meta,
    spec: BudgetSpec,
    status: BudgetStatus,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BudgetSpec {
    selector: Option<LabelSelector>,
    min_available: Option<IntOrString>,
    max_unavailable: Option<IntOrString>,
    unhealthy_pod_eviction_policy: String,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BudgetStatus {
    observed_generation: i64,
    disruptions_allowed: i32,
    current_healthy: i32,
    desired_healthy: i32,
    expected_pods: i32,
    disrupted_pods: BTreeMap<String, IgnoredAny>,
    /// The fields that Joiner reads are those of a Node's.
    conditions: Vec<NodeCondition>,
}

impl DisruptionBudget {
    /// Whether the budget selects `pod`. An undecodable budget selects its whole namespace.
    pub fn covers(&self, pod: &Pod) -> bool {
        let selects = self.spec.selector.as_ref().is_some_and(|s| s.matches(&pod.meta.labels));
        self.meta.namespace == pod.meta.namespace && (selects || self.meta.unreadable.is_some())
    }

    /// A label that every pod has which the budget [covers](Self::covers), if there is one.
    pub fn required_label(&self) -> Option<(&str, &str)> {
        let selector = self.spec.selector.as_ref().filter(|_| self.meta.unreadable.is_none())?;
        selector.match_labels.iter().next()
    }

    /// Whether the API server evicts `pod` without looking at any budget, because the pod has not
    /// started, has finished or is being deleted.
    fn is_ignored_for(pod: &Pod) -> bool {
        pod.status.phase == Phase::Pending || pod.is_finished() || pod.meta.is_deleting()
    }

    /// Those of `budgets` for which the API server would refuse to evict `pod` right now. If several
    /// select the pod, it refuses whatever they allow.
    pub fn refusing<'a>(pod: &Pod, budgets: impl Iterator<Item = &'a Arc<Self>>) -> Vec<&'a Self> {
        let applying = budgets.filter(|it| !Self::is_ignored_for(pod) && it.covers(pod));
        let applying: Vec<&Self> = applying.map(|it| &**it).collect();
        if matches!(applying[..], [only] if !only.blocks(pod)) { Vec::new() } else { applying }
    }

    /// Whether `pod` can be evicted without using up a disruption.
    fn waives(&self, pod: &Pod) -> bool {
        let BudgetStatus { current_healthy, desired_healthy, .. } = self.status;
        let waives_unready = self.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"
            || desired_healthy > 0 && current_healthy >= desired_healthy;
        Self::is_ignored_for(pod) || !pod.status.is_ready && waives_unready
    }

    fn is_status_current(&self) -> bool {
        self.status.observed_generation >= self.meta.generation
    }

    /// Whether the budget, which selects `pod`, would refuse its eviction right now.
    pub fn blocks(&self, pod: &Pod) -> bool {
        let allows_one = self.is_status_current()
            && self.status.disruptions_allowed > 0
            && self.status.disrupted_pods.len() <= MAX_DISRUPTED_PODS;
        !allows_one && !self.waives(pod)
    }

    /// Whether it lets `pods`, which it selects, all be evicted before any has a successor.
    pub fn allows_at_once(&self, pods: &[&Pod]) -> bool {
        let counted = pods.iter().filter(|pod| !self.waives(pod)).count();
        counted <= usize::try_from(self.status.disruptions_allowed).unwrap_or(0)
    }

    /// Whether the budget, which selects `pod`, refuses its eviction even once all its pods are
    /// healthy. That lasts until someone edits the budget or scales the workload.
    pub fn always_blocks(&self, pod: &Pod) -> bool {
        // With an integer `minAvailable` the expected pods are only those that exist now, so an
        // evicted pod that has yet to be recreated lowers the count for a moment.
        let BudgetStatus { expected_pods, desired_healthy, ref disrupted_pods, .. } = self.status;
        let by_status = self.is_status_current()
            && disrupted_pods.is_empty()
            && desired_healthy >= expected_pods;
        (self.says_never() || by_status) && self.blocks(pod)
    }

    /// Since when it has allowed no disruption, if it allows none.
    pub fn refuses_since(&self) -> Option<Timestamp> {
        let allowed = self.status.conditions.iter().find(|it| &*it.kind == "DisruptionAllowed")?;
        allowed.since.filter(|_| allowed.status == ConditionStatus::False)
    }

    fn says_never(&self) -> bool {
        let is = |value: &Option<IntOrString>, text: &str| matches!(value, Some(IntOrString::String(held)) if held == text);
        self.spec.max_unavailable == Some(IntOrString::Int(0))
            || is(&self.spec.max_unavailable, "0%")
            || is(&self.spec.min_available, "100%")
    }

    /// Whether it lets a pod go once one more is Ready. An owner who allows no disruption at all
    /// does not mean that.
    pub fn yields_to_successor(&self) -> bool {
        let BudgetStatus { current_healthy, desired_healthy, .. } = self.status;
        !self.says_never() && self.meta.unreadable.is_none() && current_healthy >= desired_healthy
    }

    /// Whether its selector names the label `key`.
    pub fn selects_by(&self, key: &str) -> bool {
        self.spec.selector.as_ref().is_some_and(|it| {
            it.match_labels.contains(key) || it.match_expressions.iter().any(|it| it.key == key)
        })
    }
}
