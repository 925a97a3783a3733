//! The labels and annotations that a Machine has from its deployment. As in Cluster API, an edit of
//! them is made in place, and Cluster API's Machine controller carries it on to the Node.

use std::collections::BTreeSet;

use lifecycle_core::{Labels, names};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    keys,
    objects::{Deployment, Machine},
};

/// The annotation `joiner/propagated`. A Machine of an earlier release lacks it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Propagated {
    labels: BTreeSet<String>,
    annotations: BTreeSet<String>,
}

/// The template's labels, without any by which a MachineSet could adopt the Machine. It would then
/// delete it as surplus.
fn standalone_labels(deployment: &Deployment) -> Labels {
    let (selector, mut labels) =
        (&deployment.spec.selector, deployment.spec.template.meta.labels.clone());
    labels.retain(|key, _| {
        let is_selected = selector.match_labels.contains(key)
            || selector.match_expressions.iter().any(|it| it.key == key);
        key == keys::WATCH_FILTER
            || !(is_selected
                || keys::MEMBERSHIP.contains(&key)
                || names::is_in_domain(key, "topology.cluster.x-k8s.io"))
    });
    // Controllers that were started with a filter ignore a Machine without it.
    if let Some(filter) = deployment.meta.labels.get(keys::WATCH_FILTER) {
        labels.set(keys::WATCH_FILTER, filter);
    }
    labels.set(keys::CLUSTER_NAME, deployment.spec.cluster_name.as_str());
    labels
}

/// The labels and the annotations that `deployment` gives a Machine now.
pub(crate) fn of(deployment: &Deployment) -> (Labels, Labels) {
    let mut labels = standalone_labels(deployment);
    let mut annotations = deployment.spec.template.meta.annotations.clone();
    labels.retain(|key, _| ![keys::CLAIM_UID, keys::CLAIM, keys::DEPLOYMENT].contains(&key));
    annotations.retain(|key, _| !key.starts_with(lifecycle_api::keys::OWN_PREFIX));
    let keys_of = |map: &Labels| map.keys().map(String::from).collect();
    let propagated = Propagated { labels: keys_of(&labels), annotations: keys_of(&annotations) };
    annotations.set(keys::PROPAGATED, json!(propagated).to_string());
    (labels, annotations)
}

/// The patch of its metadata that `machine` needs, if any. What others have added stays.
pub(crate) fn patch(machine: &Machine, deployment: &Deployment) -> Option<Value> {
    let meta = &machine.meta;
    if deployment.spec.paused || meta.annotations.contains(keys::PAUSED) || meta.is_deleting() {
        return None;
    }
    let earlier = meta.annotations.get(keys::PROPAGATED).map(serde_json::from_str::<Propagated>);
    let earlier = earlier.and_then(Result::ok).unwrap_or_default();
    let difference = |stored: &Labels, earlier: BTreeSet<String>, wanted: Labels| -> Map<_, _> {
        let removed = earlier.into_iter().filter(|key| !wanted.contains(key));
        let changed = wanted.iter().filter(|(key, value)| stored.get(key) != Some(value));
        let changed = changed.map(|(key, value)| (key.to_owned(), value.into()));
        removed.map(|key| (key, Value::Null)).chain(changed).collect()
    };
    let (labels, annotations) = of(deployment);
    let labels = difference(&meta.labels, earlier.labels, labels);
    let annotations = difference(&meta.annotations, earlier.annotations, annotations);
    (!labels.is_empty() || !annotations.is_empty())
        .then(|| json!({"labels": labels, "annotations": annotations}))
}
