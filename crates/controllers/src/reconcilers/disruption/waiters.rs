//! Wakes a waiting command when an object that it depends on changes.

use std::collections::{BTreeMap, BTreeSet};

use cluster_state::{Change, Object, View};
use lifecycle_api::{Key, Node};
use parking_lot::Mutex;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Awaited {
    /// A claim, its Node or a pod on that.
    Claim(Key),
    PodBudgets,
}

/// The claims to reconcile at the next change of each object. A claim that still waits then adds
/// itself again.
#[derive(Default)]
pub(super) struct Waiters(Mutex<BTreeMap<Awaited, BTreeSet<Key>>>);

impl Waiters {
    pub(super) fn add(&self, claim: &Key, awaited: impl IntoIterator<Item = Awaited>) {
        let mut all = self.0.lock();
        for it in awaited {
            all.entry(it).or_default().insert(claim.clone());
        }
    }

    pub(super) fn forget(&self, claim: &Key) {
        if let Some(waiting) = self.0.lock().get_mut(&Awaited::PodBudgets) {
            waiting.remove(claim);
        }
    }

    pub(super) fn take(&self, view: &View, change: &Change) -> BTreeSet<Key> {
        let mut all = self.0.lock();
        let of_node = |node: &Node| view.claim_of(node).map(|it| Awaited::Claim(it.key()));
        let awaited = match change.objects().last().filter(|_| !all.is_empty()) {
            Some(Object::Claim(claim)) => Some(Awaited::Claim(claim.key())),
            Some(Object::Node(node)) => of_node(node),
            Some(Object::Pod(pod)) => view.node(&pod.node_name).and_then(|it| of_node(it)),
            Some(Object::DisruptionBudget(_)) => Some(Awaited::PodBudgets),
            _ => None,
        };
        awaited.and_then(|it| all.remove(&it)).unwrap_or_default()
    }
}
