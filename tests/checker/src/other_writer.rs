//! Checks that what another writer has put on a Node stays there.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value;

use crate::{
    Checked, Checker, Object,
    Rule::NoLostWrite,
    broken,
    keys::{OTHER_FINALIZER, OTHER_PREFIX},
};

/// The other writer's labels, annotations, taints, conditions and owner, each with its value.
fn other_entries(node: &Value) -> BTreeSet<String> {
    let mut other_entries = BTreeSet::new();
    for map in ["labels", "annotations"] {
        let entries = node["metadata"][map].as_object().into_iter().flatten();
        let own = entries.filter(|(key, _)| key.starts_with(OTHER_PREFIX));
        other_entries.extend(own.map(|(key, value)| format!("{map} {key}={value}")));
    }
    for (list, key, start) in [
        ("/spec/taints", "/key", OTHER_PREFIX),
        ("/status/conditions", "/type", OTHER_PREFIX),
        ("/metadata/ownerReferences", "/kind", "Namespace"),
    ] {
        let own = node.items(list).iter().filter(|item| item.text(key).starts_with(start));
        other_entries.extend(own.map(|item| format!("{list} {item}")));
    }
    other_entries
}

impl Checker {
    /// `after` is `None` for a Node that is gone, which is a violation only if it had the other
    /// writer's finalizer.
    pub(crate) fn check_other_entries(
        &self,
        before: &Value,
        after: Option<&Arc<Value>>,
    ) -> Checked {
        let mut lost: Vec<_> = after
            .map(|after| &other_entries(before) - &other_entries(after))
            .into_iter()
            .flatten()
            .collect();
        if before.has_finalizer(OTHER_FINALIZER)
            && !after.is_some_and(|after| after.has_finalizer(OTHER_FINALIZER))
            && !self.released.contains(before.name())
        {
            lost.push(format!("the finalizer {OTHER_FINALIZER}"));
        }
        if lost.is_empty() {
            return Ok(());
        }
        let detail = format!("the Node {} lost {}", before.name(), lost.join(", "));
        broken(NoLostWrite, self.subject_of(before.name()), detail)
    }
}
