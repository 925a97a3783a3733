//! What the rival has put on a Node stays there.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::Value;

use super::{Checker, Rule::NoLostWrite, Verdict, broken};
use crate::soak::objects::Object;

/// What the keys of the rival's labels, annotations, taints and conditions start with.
pub(in crate::soak) const RIVAL_PREFIX: &str = "rival.test/";
pub(in crate::soak) const RIVAL_FINALIZER: &str = "rival.test/hold";

/// The rival's labels, annotations, taints, conditions and owner, each with its value.
fn marks(node: &Value) -> BTreeSet<String> {
    let mut marks = BTreeSet::new();
    for map in ["labels", "annotations"] {
        let entries = node["metadata"][map].as_object().into_iter().flatten();
        let own = entries.filter(|(key, _)| key.starts_with(RIVAL_PREFIX));
        marks.extend(own.map(|(key, value)| format!("{map} {key}={value}")));
    }
    for (list, key, start) in [
        ("/spec/taints", "/key", RIVAL_PREFIX),
        ("/status/conditions", "/type", RIVAL_PREFIX),
        ("/metadata/ownerReferences", "/kind", "Namespace"),
    ] {
        let own = node.items(list).iter().filter(|item| item.text(key).starts_with(start));
        marks.extend(own.map(|item| format!("{list} {item}")));
    }
    marks
}

impl Checker {
    /// `after` is `None` for a Node that is gone, which only a finalizer objects to.
    pub(super) fn check_marks(&self, before: &Value, after: Option<&Arc<Value>>) -> Verdict {
        let mut lost: Vec<_> =
            after.map(|after| &marks(before) - &marks(after)).into_iter().flatten().collect();
        if before.has_finalizer(RIVAL_FINALIZER)
            && !after.is_some_and(|after| after.has_finalizer(RIVAL_FINALIZER))
            && !self.released.contains(before.name())
        {
            lost.push(format!("the finalizer {RIVAL_FINALIZER}"));
        }
        if lost.is_empty() {
            return Ok(());
        }
        let detail = format!("the Node {} lost {}", before.name(), lost.join(", "));
        broken(NoLostWrite, self.subject_of(before.name()), detail)
    }
}
