//! Karpenter's `v3` hash of a NodePool's template, and the parts that hash a provider's node class.
//!
//! Karpenter hashes its Go structs, type and field names included. Any other result would make
//! every node drift when one controller takes over from the other, so those names appear here.

use lifecycle_core::{Labels, Taint};

use crate::{DurationText, v1::NodeClaimTemplate};

/// The template spec fields for which Karpenter's way of hashing is known.
pub(crate) const KNOWN_FIELDS: [&str; 6] = [
    "nodeClassRef",
    "requirements",
    "taints",
    "startupTaints",
    "terminationGracePeriod",
    "expireAfter",
];

/// 64-bit FNV-1, which hashes a string, or a number's bytes in little-endian order.
pub fn fnv(bytes: impl IntoIterator<Item = u8>) -> u64 {
    let step = |hash: u64, byte| hash.wrapping_mul(0x0100_0000_01b3) ^ u64::from(byte);
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step)
}

/// A 64-bit integer.
pub fn number(value: u64) -> u64 {
    fnv(value.to_le_bytes())
}

fn named(name: &str, value: u64) -> u64 {
    fnv(fnv(name.bytes()).to_le_bytes().into_iter().chain(value.to_le_bytes()))
}

/// A string field, which is skipped if it is empty.
pub fn text(value: &str) -> Option<u64> {
    (!value.is_empty()).then(|| fnv(value.bytes()))
}

/// A struct, with its fields in Go's order. Fields without a hash are skipped.
pub fn record(kind: &str, fields: &[(&str, Option<u64>)]) -> u64 {
    let present = fields.iter().filter_map(|(name, value)| Some(named(name, (*value)?)));
    present.fold(fnv(kind.bytes()), |hash, field| number(hash ^ field))
}

/// A map whose values have these hashes.
pub fn entries<'a>(entries: impl Iterator<Item = (&'a str, u64)>) -> u64 {
    number(entries.fold(0, |all, (key, value)| all ^ named(key, value)))
}

/// A map of strings.
pub fn map(strings: &Labels) -> u64 {
    entries(strings.iter().map(|(key, value)| (key, fnv(value.bytes()))))
}

/// A `metav1.Duration`.
pub fn duration(nanos: u64) -> u64 {
    record("Duration", &[("Duration", (nanos != 0).then(|| number(nanos)))])
}

fn taints(list: &[Taint]) -> u64 {
    list.iter().fold(0, |all, taint| {
        let effect = text(taint.effect.as_str());
        all ^ record(
            "Taint",
            &[("Key", text(&taint.key)), ("Value", text(&taint.value)), ("Effect", effect)],
        )
    })
}

/// `None` if it cannot be read, `Some(None)` if it is absent or `Never`.
fn nanoseconds(duration: Option<&DurationText>) -> Option<Option<u64>> {
    match duration.map(DurationText::parse).transpose().ok()?.flatten() {
        Some(duration) => u64::try_from(duration.as_nanos()).ok().map(Some),
        None => Some(None),
    }
}

/// `None` where Karpenter's result is not known: it hashes a taint's `timeAdded` through Go's
/// binary encoding of time.
pub(crate) fn of_template(template: &NodeClaimTemplate) -> Option<String> {
    let mut taints = template.spec.taints.iter().chain(&template.spec.startup_taints).flatten();
    of_known_parts(template).filter(|_| taints.all(|it| it.time_added.is_none()))
}

/// The hash that the template would have without `timeAdded` and unknown fields.
pub(crate) fn of_known_parts(template: &NodeClaimTemplate) -> Option<String> {
    let spec = &template.spec;
    let metadata = template.metadata.as_ref().and_then(|metadata| {
        let labels = metadata.labels.as_ref().map(map);
        let annotations = metadata.annotations.as_ref().map(map);
        let fields = [("Labels", labels), ("Annotations", annotations)];
        labels.or(annotations).map(|_| record("ObjectMeta", &fields))
    });
    let class = &spec.node_class_ref;
    let class =
        [("Kind", text(&class.kind)), ("Name", text(&class.name)), ("Group", text(&class.group))];
    let grace = nanoseconds(spec.termination_grace_period.as_ref())?.map(duration);
    let expiry = nanoseconds(spec.expire_after.as_ref())?
        .map(|nanos| record("NillableDuration", &[("Duration", Some(number(nanos)))]));
    let spec = record(
        "NodeClaimTemplateSpec",
        &[
            ("Taints", spec.taints.as_deref().map(taints)),
            ("StartupTaints", spec.startup_taints.as_deref().map(taints)),
            ("NodeClassRef", Some(record("NodeClassReference", &class))),
            ("TerminationGracePeriod", grace),
            ("ExpireAfter", expiry),
        ],
    );
    Some(record("NodeClaimTemplate", &[("ObjectMeta", metadata), ("Spec", Some(spec))]).to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn hash(metadata: Value, mut spec: Value) -> Option<String> {
        spec["requirements"] = json!([]);
        of_template(&serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    }

    #[test]
    fn it_equals_the_hashes_of_live_clusters() {
        let mut spec = json!({
            "nodeClassRef": {"group": "eks.amazonaws.com", "kind": "NodeClass", "name": "default"},
            "expireAfter": "336h", "terminationGracePeriod": "24h",
        });
        assert_eq!(hash(json!({}), spec.clone()).unwrap(), "4012513481623584108");
        spec["taints"] = json!([{"key": "CriticalAddonsOnly", "effect": "NoSchedule"}]);
        assert_eq!(hash(json!({}), spec.clone()).unwrap(), "4982684901400657622");
        spec["taints"][0]["timeAdded"] = json!("2026-01-01T00:00:00Z");
        assert_eq!(hash(json!({}), spec), None);

        let spec = json!({
            "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "monitoring"},
            "taints": [{"key": "dedicated", "value": "monitoring", "effect": "NoSchedule"}],
        });
        let labels = json!({"labels": {"work_type": "monitoring"}});
        assert_eq!(hash(labels, spec).unwrap(), "3585001658261092566");
    }
}
