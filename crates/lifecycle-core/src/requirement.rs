//! The algebra of label requirements.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use crate::{Labels, SortedMap, names};

/// How a requirement compares a label with its values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
pub enum Operator {
    /// The label has one of the values.
    In,
    /// The label is absent or has none of the values.
    NotIn,
    /// The label is present.
    Exists,
    /// The label is absent.
    DoesNotExist,
    /// The label is an integer above the value.
    Gt,
    /// The label is an integer below the value.
    Lt,
    /// The label is an integer at or above the value.
    Gte,
    /// The label is an integer at or below the value.
    Lte,
}

/// A requirement as a manifest writes it.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schemars", derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct RequirementSpec {
    /// The label.
    #[cfg_attr(feature = "schemars", schemars(length(max = 316), regex(pattern = names::KEY_PATTERN)))]
    pub key: String,
    /// How it is compared.
    pub operator: Operator,
    /// What it is compared with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
    /// How many distinct values the allowed instance types must offer for this label.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "schemars", schemars(with = "Option<i32>", range(min = 1, max = 50)))]
    pub min_values: Option<u32>,
}

impl RequirementSpec {
    /// A requirement without `minValues`.
    pub fn new<V: Into<String>>(
        key: impl Into<String>,
        operator: Operator,
        values: impl IntoIterator<Item = V>,
    ) -> Self {
        let values = values.into_iter().map(Into::into).collect();
        Self { key: key.into(), operator, values, min_values: None }
    }

    /// Whether a label with this value, or none, satisfies it.
    pub fn matches(&self, value: Option<&str>) -> bool {
        let listed = || value.is_some_and(|value| self.values.iter().any(|held| held == value));
        match self.operator {
            Operator::In => listed(),
            Operator::NotIn => !listed(),
            _ => Requirement::from(self).matches(value),
        }
    }
}

/// The values that one label may have, and whether it may be absent.
///
/// Absence is tracked apart from the values, so a contradiction is never mistaken for
/// `DoesNotExist`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Requirement {
    values: Values,
    may_be_absent: bool,
    min_values: Option<u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Values {
    Only(BTreeSet<String>),
    /// With a bound, only integers within it; both bounds are inclusive.
    Except {
        excluded: BTreeSet<String>,
        least: Option<i64>,
        most: Option<i64>,
    },
}

impl Requirement {
    /// The label has one of `values`.
    pub fn one_of<V: Into<String>>(values: impl IntoIterator<Item = V>) -> Self {
        let values = Values::Only(values.into_iter().map(Into::into).collect());
        Self { values, may_be_absent: false, min_values: None }
    }

    /// Whether the label may have `value`.
    pub fn allows(&self, value: &str) -> bool {
        match &self.values {
            Values::Only(allowed) => allowed.contains(value),
            Values::Except { excluded, least: None, most: None } => !excluded.contains(value),
            Values::Except { excluded, least, most } => {
                let within = |n| least.is_none_or(|l| n >= l) && most.is_none_or(|m| n <= m);
                !excluded.contains(value) && value.parse::<i64>().is_ok_and(within)
            }
        }
    }

    /// Whether a label with this value, or none, satisfies it.
    pub fn matches(&self, value: Option<&str>) -> bool {
        value.map_or(self.may_be_absent, |value| self.allows(value))
    }

    /// The allowed values in order, if they are a finite list.
    pub fn listed(&self) -> Option<impl Iterator<Item = &str>> {
        match &self.values {
            Values::Only(allowed) => Some(allowed.iter().map(String::as_str)),
            Values::Except { .. } => None,
        }
    }

    /// How many distinct values the allowed instance types must offer.
    pub fn min_values(&self) -> Option<u32> {
        self.min_values
    }

    /// An allowed value, always the same one: the first listed, or the least integer from zero.
    pub fn example(&self) -> Option<String> {
        match &self.values {
            Values::Only(allowed) => allowed.first().cloned(),
            Values::Except { excluded, least, most } => {
                let most = most.unwrap_or(i64::MAX);
                let start = least.unwrap_or(most.min(0));
                (start..=most).map(|n| n.to_string()).find(|n| !excluded.contains(n))
            }
        }
    }

    /// What satisfies both.
    pub fn intersection(&self, other: &Self) -> Self {
        let filtered = |allowed: &BTreeSet<String>, by: &Self| {
            Values::Only(allowed.iter().filter(|value| by.allows(value)).cloned().collect())
        };
        let values = match (&self.values, &other.values) {
            (Values::Only(allowed), _) => filtered(allowed, other),
            (_, Values::Only(allowed)) => filtered(allowed, self),
            (
                Values::Except { excluded, least, most },
                Values::Except { excluded: also, least: other_least, most: other_most },
            ) => Values::Except {
                excluded: excluded | also,
                least: *least.max(other_least),
                most: most.iter().chain(other_most).min().copied(),
            },
        };
        Self {
            values,
            may_be_absent: self.may_be_absent && other.may_be_absent,
            min_values: self.min_values.max(other.min_values),
        }
    }

    /// The same requirement as manifest entries for `key`.
    pub fn to_specs(&self, key: &str) -> Vec<RequirementSpec> {
        let bare = |operator| RequirementSpec::new(key, operator, [""; 0]);
        let bound = |operator, n: i64| RequirementSpec::new(key, operator, [n.to_string()]);
        let mut specs = Vec::new();
        match &self.values {
            Values::Only(_) if self.may_be_absent => specs.push(bare(Operator::DoesNotExist)),
            Values::Only(allowed) => specs.push(RequirementSpec::new(key, Operator::In, allowed)),
            Values::Except { excluded, least, most } => {
                // Prefer `Gt` and `Lt`: both API versions accept them, unless they are negative.
                specs.extend(least.map(|n| match n {
                    1.. => bound(Operator::Gt, n - 1),
                    _ => bound(Operator::Gte, n),
                }));
                specs.extend(most.map(|n| match n.checked_add(1) {
                    Some(above) => bound(Operator::Lt, above),
                    None => bound(Operator::Lte, n),
                }));
                if specs.is_empty() && !self.may_be_absent {
                    specs.push(bare(Operator::Exists));
                }
                if !excluded.is_empty() {
                    specs.push(RequirementSpec::new(key, Operator::NotIn, excluded));
                }
            }
        }
        if let Some(first) = specs.first_mut() {
            first.min_values = self.min_values;
        }
        specs
    }
}

impl From<&RequirementSpec> for Requirement {
    /// A numeric operator without exactly one integer allows nothing.
    fn from(spec: &RequirementSpec) -> Self {
        let listed = || spec.values.iter().cloned().collect();
        let number = match &spec.values[..] {
            [only] => only.parse::<i64>().ok(),
            _ => None,
        };
        let within = |least, most| Values::Except { excluded: BTreeSet::new(), least, most };
        let values = match spec.operator {
            Operator::In => Some(Values::Only(listed())),
            Operator::NotIn => Some(Values::Except { excluded: listed(), least: None, most: None }),
            Operator::Exists => Some(within(None, None)),
            Operator::DoesNotExist => None,
            Operator::Gt => number.and_then(|n| n.checked_add(1)).map(|n| within(Some(n), None)),
            Operator::Lt => number.and_then(|n| n.checked_sub(1)).map(|n| within(None, Some(n))),
            Operator::Gte => number.map(|n| within(Some(n), None)),
            Operator::Lte => number.map(|n| within(None, Some(n))),
        };
        Self {
            values: values.unwrap_or(Values::Only(BTreeSet::new())),
            may_be_absent: matches!(spec.operator, Operator::NotIn | Operator::DoesNotExist),
            min_values: spec.min_values,
        }
    }
}

/// `key In [a, b]`, with long lists cut short.
impl fmt::Display for RequirementSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.key, self.operator)?;
        if self.values.is_empty() {
            return Ok(());
        }
        write!(f, " [{}]", crate::text::first_few(&self.values, 3))
    }
}

/// Requirements on several labels, all of which must hold. Deprecated keys such as
/// `beta.kubernetes.io/arch` are stored under their successors.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Requirements(SortedMap<Requirement>);

impl Requirements {
    /// Narrows what `key` may be.
    pub fn add(&mut self, key: &str, requirement: Requirement) {
        let key = names::current_key(key);
        let narrowed = self.get(key).map(|held| held.intersection(&requirement));
        self.0.set(key, narrowed.unwrap_or(requirement));
    }

    /// Narrows by manifest entries.
    pub fn add_specs<'a>(&mut self, specs: impl IntoIterator<Item = &'a RequirementSpec>) {
        for spec in specs {
            self.add(&spec.key, spec.into());
        }
    }

    /// Requires each of `labels` to have exactly its value.
    pub fn add_labels(&mut self, labels: &Labels) {
        for (key, value) in labels.iter() {
            self.add(key, Requirement::one_of([value]));
        }
    }

    /// Drops what is required of `key`.
    pub fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    /// What is required of `key`.
    pub fn get(&self, key: &str) -> Option<&Requirement> {
        self.0.value(key)
    }

    /// Whether `key` may have `value`. A key without a requirement may have any.
    pub fn allows(&self, key: &str, value: &str) -> bool {
        self.get(key).is_none_or(|requirement| requirement.allows(value))
    }

    /// Every key with its requirement, in key order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Requirement)> {
        self.0.entries()
    }

    /// The same requirements as manifest entries.
    pub fn to_specs(&self) -> Vec<RequirementSpec> {
        self.iter().flat_map(|(key, requirement)| requirement.to_specs(key)).collect()
    }
}

impl<'a> FromIterator<&'a RequirementSpec> for Requirements {
    fn from_iter<I: IntoIterator<Item = &'a RequirementSpec>>(specs: I) -> Self {
        let mut all = Self::default();
        all.add_specs(specs);
        all
    }
}
