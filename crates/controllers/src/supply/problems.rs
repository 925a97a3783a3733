//! Decides why a pool can launch nothing.

use std::collections::BTreeSet;

use lifecycle_api::{Catalogue, NodeClass, OfferingId, Pool};
use lifecycle_core::{Condition, ConditionStatus, Resources, text::one_line};

use crate::{rules::cloud_labels, runtime::Snapshot};

/// A condition's reason and message.
pub(crate) type Problem<'a> = (&'a str, String);

pub(crate) const UNDEFINED_LABEL: &str = "UndefinedCloudLabel";

pub(crate) fn validity(pool: &Pool) -> Condition {
    match pool.validate() {
        Ok(()) => Condition::new(Pool::VALID, ConditionStatus::True),
        Err(invalid) => Condition::new(Pool::VALID, ConditionStatus::False)
            .because("NodePoolValidationFailed", one_line(&invalid.to_string(), 500)),
    }
}

pub(crate) fn class_readiness(at: Snapshot<'_>, pool: &Pool) -> Condition {
    let ready = Condition::new(Pool::CLASS_READY, ConditionStatus::True);
    let info = at.scope.provider.as_ref().filter(|it| it.has_class_objects);
    let Some((wanted, info)) = pool.template.class.as_ref().zip(info) else { return ready };
    let class = at.view.get::<NodeClass>("", &wanted.name);
    let (reason, state) = match class.map(|class| (class, class.status.conditions.get("Ready"))) {
        None => ("NodeClassNotFound", "does not exist"),
        Some((class, _)) if class.meta.is_deleting() => {
            ("NodeClassTerminating", "is being deleted")
        }
        Some((_, Some(it))) if it.status == ConditionStatus::Unknown => {
            ("NodeClassReadinessUnknown", "is not ready yet")
        }
        Some((_, Some(it))) if !it.is_true() => {
            (it.reason.as_deref().unwrap_or("NodeClassNotReady"), "is not ready")
        }
        Some(_) => return ready,
    };
    let message = one_line(&format!("the {} {} {state}", info.class_kind.kind, wanted.name), 500);
    Condition::new(Pool::CLASS_READY, ConditionStatus::False).because(reason, message)
}

/// Why the pool is not Ready.
pub(crate) fn not_ready(at: Snapshot<'_>, pool: &Pool) -> Option<String> {
    [validity(pool), class_readiness(at, pool)].into_iter().find(|it| !it.is_true())?.message
}

/// Why the pool can launch nothing from this answer of the provider.
pub(super) fn unusable(
    pool: &Pool,
    answer: Result<&Catalogue, String>,
) -> Option<Problem<'static>> {
    if let Some(why) = answer.as_ref().ok().and_then(|it| cloud_labels::undefined(pool, it)) {
        return Some((UNDEFINED_LABEL, why));
    }
    match answer {
        Ok(it) if !it.suitable(&pool.requirements(), &Resources::new()).is_empty() => None,
        Ok(_) => {
            Some(("NoCompatibleInstanceTypes", "no instance type meets its requirements".into()))
        }
        Err(error) => {
            let message = format!("the provider fails to list its instance types: {error}");
            Some(("InstanceTypesFailed", one_line(&message, 1000)))
        }
    }
}

pub(crate) fn sold_out(
    pool: &Pool,
    catalogue: &Catalogue,
    set_aside: &BTreeSet<OfferingId>,
) -> Option<Problem<'static>> {
    let suitable = catalogue.suitable(&pool.requirements(), &Resources::new());
    let has_one =
        suitable.iter().any(|it| it.offering.is_in_stock() && !it.id().is_among(set_aside));
    (!has_one).then(|| ("InsufficientCapacity", "no suitable offering is available".into()))
}
