//! The pool conditions that report trouble. Each is absent until it is first False.

use jiff::Timestamp;
use lifecycle_api::Pool;
use lifecycle_core::{Condition, ConditionStatus};

pub(crate) const TYPES_AVAILABLE: &str = "InstanceTypesAvailable";
pub(crate) const TYPES_MATCH_NODES: &str = "InstanceTypesMatchNodes";
pub(crate) const REQUIREMENTS_DEFINED: &str = "RequirementsDefined";
pub(crate) const VERSIONS_SUPPORTED: &str = "VersionsSupported";
pub(crate) const LAUNCHES_SUCCEEDING: &str = "LaunchesSucceeding";
pub(crate) const REPLACEMENTS_SUCCEEDING: &str = "ReplacementsSucceeding";

pub(crate) const ANNOTATIONS_VALID: &str = "AnnotationsValid";

/// Not among [`ALL`], which raise an alert, because some clusters can never reach the prices.
pub(crate) const PRICES_KNOWN: &str = "PricesKnown";

pub(crate) const ALL: [&str; 7] = [
    ANNOTATIONS_VALID,
    TYPES_AVAILABLE,
    TYPES_MATCH_NODES,
    REQUIREMENTS_DEFINED,
    VERSIONS_SUPPORTED,
    LAUNCHES_SUCCEEDING,
    REPLACEMENTS_SUCCEEDING,
];

/// The condition of this type, if it is False.
pub(crate) fn failed<'a>(pool: &'a Pool, kind: &str) -> Option<&'a Condition> {
    pool.status.conditions.get(kind).filter(|it| it.status == ConditionStatus::False)
}

/// Makes the condition False with the reason and the message of `problem`, or else clears it.
pub(crate) fn report(pool: &mut Pool, kind: &str, problem: Option<(&str, String)>, now: Timestamp) {
    let condition = match problem {
        Some((reason, text)) => Condition::new(kind, ConditionStatus::False).because(reason, text),
        None if pool.status.conditions.get(kind).is_none() => return,
        None => Condition::new(kind, ConditionStatus::True),
    };
    pool.set_condition(condition, now);
}
