//! Label selectors.

use serde::Deserialize;

use crate::{Labels, RequirementSpec};

/// Picks objects by their labels. An empty selector picks all.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct LabelSelector {
    /// Labels that must have exactly these values.
    pub match_labels: Labels,
    /// Further requirements.
    pub match_expressions: Vec<RequirementSpec>,
}

impl LabelSelector {
    /// Whether it picks an object with `labels`.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.match_labels.iter().all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(|spec| spec.matches(labels.get(&spec.key)))
    }
}
