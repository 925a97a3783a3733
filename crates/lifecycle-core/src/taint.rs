//! Taints and tolerations.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::merge::Keyed;

/// What a taint does to pods that do not tolerate it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub enum Effect {
    /// They are not scheduled.
    NoSchedule,
    /// They are scheduled elsewhere if possible.
    PreferNoSchedule,
    /// They are not scheduled, and are evicted.
    NoExecute,
}

impl Effect {
    /// Its name in the API.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::NoSchedule => "NoSchedule",
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }
}

/// A mark that keeps pods off a node. Two taints with one key and effect are the same taint.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Taint {
    /// The name that tolerations match.
    #[cfg_attr(feature = "schemars", schemars(regex(pattern = crate::names::KEY_PATTERN)))]
    pub key: String,
    /// The value that tolerations may match.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub value: String,
    /// What happens to pods that do not tolerate it.
    pub effect: Effect,
    /// When it was added.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schemars", schemars(with = "Option<String>", extend("format" = "date-time")))]
    pub time_added: Option<Timestamp>,
}

impl Taint {
    /// A taint without a value.
    pub fn new(key: impl Into<String>, effect: Effect) -> Self {
        Self { key: key.into(), value: String::new(), effect, time_added: None }
    }

    /// Sets the value.
    pub fn with_value(self, value: impl Into<String>) -> Self {
        Self { value: value.into(), ..self }
    }

    /// Whether one of `tolerations` matches.
    pub fn is_tolerated_by(&self, tolerations: &[Toleration]) -> bool {
        tolerations.iter().any(|toleration| toleration.tolerates(self))
    }
}

impl Keyed for Taint {
    fn same_key(&self, other: &Self) -> bool {
        self.key == other.key && self.effect == other.effect
    }
}

/// As kubectl writes it: `key=value:Effect`.
impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect.as_str())
    }
}

/// How a toleration compares its value with a taint's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Deserialize)]
#[non_exhaustive]
pub enum TolerationOperator {
    /// The values are equal.
    #[default]
    #[serde(alias = "")]
    Equal,
    /// Any value.
    Exists,
    /// The taint's number is greater.
    Gt,
    /// The taint's number is less.
    Lt,
}

/// A pod's consent to a taint.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Toleration {
    /// The taint's key; empty for all.
    pub key: String,
    /// How values are compared.
    pub operator: TolerationOperator,
    /// The value to compare with.
    pub value: String,
    /// The name of the taint's effect; empty for all.
    pub effect: String,
}

impl Toleration {
    /// Whether it matches `taint`.
    pub fn tolerates(&self, taint: &Taint) -> bool {
        let order = || Some(taint.value.parse::<i64>().ok()?.cmp(&self.value.parse().ok()?));
        (self.effect.is_empty() || self.effect == taint.effect.as_str())
            && (self.key.is_empty() || self.key == taint.key)
            && match self.operator {
                TolerationOperator::Equal => self.value == taint.value,
                TolerationOperator::Exists => true,
                TolerationOperator::Gt => order().is_some_and(|order| order.is_gt()),
                TolerationOperator::Lt => order().is_some_and(|order| order.is_lt()),
            }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tolerations_match_as_in_kubernetes() {
        let taint = Taint::new("tier", Effect::NoSchedule).with_value("5");
        for (toleration, expected) in [
            (json!({"operator": "Exists"}), true),
            (json!({"operator": "Exists", "effect": "NoExecute"}), false),
            (json!({"key": "tier", "value": "5", "effect": "NoSchedule"}), true),
            (json!({"key": "tier"}), false),
            (json!({"key": "other", "operator": "Exists"}), false),
            (json!({"key": "tier", "operator": "Gt", "value": "4"}), true),
            (json!({"key": "tier", "operator": "Gt", "value": "5"}), false),
            (json!({"key": "tier", "operator": "Lt", "value": "6"}), true),
            (json!({"key": "tier", "operator": "Lt", "value": "six"}), false),
        ] {
            let parsed = Toleration::deserialize(&toleration).unwrap();
            assert_eq!(parsed.tolerates(&taint), expected, "{toleration}");
        }
    }
}
