//! Names the part of an edit that makes a node go. Whether it goes is the controller's decision.

use lifecycle_api::{Claim, DurationText, Node, Pool};
use lifecycle_core::Requirements;

/// `reason` is that of the claim's condition.
pub(super) fn describe(
    reason: &str,
    claim: &Claim,
    node: Option<&Node>,
    old: &Pool,
    new: &Pool,
) -> String {
    let detail = match reason {
        "NodePoolDrifted" => changed_fields(old, new),
        "RequirementsDrifted" => unmet_requirement(claim, node, new),
        "Expired" => Some("it is older than the pool now allows".into()),
        "ReplacementRequested" => Some("its replacement was requested".into()),
        _ => None,
    };
    detail.unwrap_or_else(|| format!("it would be marked {reason}"))
}

fn changed_fields(old: &Pool, new: &Pool) -> Option<String> {
    let length = |it: &Option<DurationText>| it.as_ref().and_then(DurationText::get);
    let (a, b) = (&old.template, &new.template);
    let fields = [
        ("labels", old.template_labels != new.template_labels),
        ("annotations", old.template_annotations != new.template_annotations),
        ("nodeClassRef", a.class != b.class),
        ("taints", a.taints != b.taints),
        ("startupTaints", a.startup_taints != b.startup_taints),
        ("expireAfter", length(&a.expire_after) != length(&b.expire_after)),
        (
            "terminationGracePeriod",
            length(&a.termination_grace_period) != length(&b.termination_grace_period),
        ),
    ];
    let changed: Vec<_> = fields.iter().filter(|it| it.1).map(|it| it.0).collect();
    // The hash tells an empty list or map from an absent one.
    let what = if changed.is_empty() { "an empty field".into() } else { changed.join(", ") };
    (old.known_hash != new.known_hash).then(|| format!("the template changes in {what}"))
}

fn unmet_requirement(claim: &Claim, node: Option<&Node>, pool: &Pool) -> Option<String> {
    let label = |key| claim.meta.labels.get(key).or_else(|| node?.meta.labels.get(key));
    let requirements: Requirements = pool.template.requirements.iter().collect();
    let unmet = requirements.iter().filter(|(key, wanted)| !wanted.matches(label(key)));
    let (key, _) = unmet.min_by_key(|(key, _)| label(key).is_none())?;
    Some(match label(key) {
        Some(value) => format!("the requirements rule out {key}={value}"),
        None => format!("the requirements ask for the label {key}"),
    })
}
