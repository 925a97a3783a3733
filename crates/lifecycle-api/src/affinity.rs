//! A pod's rules about where it may run, in the shape that manifests have.

use lifecycle_core::{LabelSelector, RequirementSpec};
use serde::Deserialize;

/// A pod's affinities.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Affinity {
    /// The nodes that it wants.
    pub node_affinity: NodeAffinity,
    /// The pods that it wants to be near.
    pub pod_affinity: PodAffinity,
    /// The pods that it wants to avoid.
    pub pod_anti_affinity: PodAffinity,
}

/// The nodes that a pod wants.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeAffinity {
    /// What the node must satisfy.
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Option<NodeSelector>,
    /// What the node should satisfy.
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    pub preferred: Vec<PreferredNodeTerm>,
}

/// Picks the nodes that match any of its terms.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NodeSelector {
    /// The alternatives.
    #[serde(rename = "nodeSelectorTerms")]
    pub terms: Vec<NodeSelectorTerm>,
}

/// Picks the nodes that meet all its requirements. An empty term picks none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct NodeSelectorTerm {
    /// Requirements on labels.
    pub match_expressions: Vec<RequirementSpec>,
    /// Requirements on the node's name.
    pub match_fields: Vec<RequirementSpec>,
}

/// A kind of node that a pod prefers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PreferredNodeTerm {
    /// How much it is preferred.
    pub weight: i32,
    /// The nodes.
    pub preference: NodeSelectorTerm,
}

/// The pods that a pod wants to be near, or to avoid.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PodAffinity {
    /// Terms that must hold.
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    pub required: Vec<PodAffinityTerm>,
    /// Terms that should hold.
    #[serde(rename = "preferredDuringSchedulingIgnoredDuringExecution")]
    pub preferred: Vec<PreferredPodTerm>,
}

/// Some pods, and the label that defines "near".
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct PodAffinityTerm {
    /// The pods; none if absent.
    pub label_selector: Option<LabelSelector>,
    /// Labels whose values they must share with this pod.
    pub match_label_keys: Vec<String>,
    /// Labels whose values they must not share with this pod.
    pub mismatch_label_keys: Vec<String>,
    /// Their namespaces. With neither these nor a selector, the pod's own.
    pub namespaces: Vec<String>,
    /// Further namespaces.
    pub namespace_selector: Option<LabelSelector>,
    /// Nodes with one value of this label are near each other.
    pub topology_key: String,
}

/// A pod affinity term that should hold.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct PreferredPodTerm {
    /// How much it is preferred.
    pub weight: i32,
    /// The term.
    #[serde(rename = "podAffinityTerm")]
    pub term: PodAffinityTerm,
}

/// A topology spread constraint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct SpreadConstraint {
    /// How far the fullest domain may be ahead of the emptiest.
    pub max_skew: u32,
    /// The label whose values are the domains.
    pub topology_key: String,
    /// Whether it is a rule or a preference.
    pub when_unsatisfiable: WhenUnsatisfiable,
    /// The pods that count; none if absent.
    pub label_selector: Option<LabelSelector>,
    /// Labels whose values they must share with this pod.
    pub match_label_keys: Vec<String>,
    /// With fewer domains than this, the emptiest counts as zero.
    pub min_domains: Option<u32>,
    /// Whether only nodes that suit the pod's affinity count; `Honor` if absent.
    pub node_affinity_policy: Option<InclusionPolicy>,
    /// Whether only nodes whose taints it tolerates count; `Ignore` if absent.
    pub node_taints_policy: Option<InclusionPolicy>,
}

/// Whether a spread constraint is a rule or a preference.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Deserialize)]
pub enum WhenUnsatisfiable {
    /// A rule.
    #[default]
    DoNotSchedule,
    /// A preference.
    ScheduleAnyway,
}

/// Whether a property of nodes narrows which of them count for a spread constraint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
pub enum InclusionPolicy {
    /// It does.
    Honor,
    /// It does not.
    Ignore,
}
