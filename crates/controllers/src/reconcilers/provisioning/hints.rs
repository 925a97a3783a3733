//! Remembers the node that each pod is planned for, and hands it on to an evicted pod's successor.

use std::collections::VecDeque;

use cluster_state::{Change, Object, View};
use lifecycle_api::Pod;
use parking_lot::Mutex;

use crate::{
    hash::HashMap,
    rules::{moves::StoredMove, planned_pods::id_of},
};

/// The solver's IDs of nodes, by the UIDs of pods.
pub(super) type ByPod = HashMap<String, String>;

#[derive(Default)]
pub(super) struct Hints(Mutex<Known>);

#[derive(Default)]
struct Known {
    planned: ByPod,
    inherited: ByPod,
    /// The nodes that were planned for the evicted pods of each workload, until those have successors.
    vacant: HashMap<String, VecDeque<String>>,
}

impl Hints {
    pub(super) fn observe(&self, view: &View, change: &Change) {
        let stays = |it: &Pod| !it.meta.is_deleting() && !it.is_released();
        let known = &mut *self.0.lock();
        match (&change.before, &change.after) {
            (None, Some(Object::Pod(new))) if !known.vacant.is_empty() => {
                let slots = new.workload().and_then(|it| known.vacant.get_mut(&it.to_string()));
                let host = slots.and_then(VecDeque::pop_front);
                known.inherited.extend(host.map(|it| (new.meta.uid.clone(), it)));
            }
            (Some(Object::Pod(_)), Some(Object::Pod(new))) if stays(new) => {}
            (Some(Object::Pod(old)), _) if stays(old) => {
                let claim = view.node(&old.node_name).and_then(|it| view.claim_of(it));
                let Some((claim, workload)) =
                    claim.filter(|it| it.is_leaving()).zip(old.workload())
                else {
                    return;
                };
                let of_move =
                    || Some((*StoredMove::of(claim)?.host_by_pod().get(id_of(old))?).into());
                let host = known.planned.remove(&old.meta.uid).or_else(of_move);
                known.vacant.entry(workload.to_string()).or_default().extend(host);
            }
            _ => {}
        }
    }

    /// Takes what a round has planned, and forgets what no pod can still use.
    pub(super) fn update(&self, view: &View, planned: &ByPod) {
        let known = &mut *self.0.lock();
        known.planned.clone_from(planned);
        let unbound = view.unbound_pods().map(|it| &it.meta.uid);
        known.inherited = unbound.filter_map(|it| known.inherited.remove_entry(it)).collect();
        if !view.claims().any(|it| it.is_leaving()) {
            known.vacant.clear();
        }
    }

    /// Adds to `hints` those of the successors that no round has planned yet.
    pub(super) fn add_inherited(&self, hints: &mut ByPod) {
        for (uid, host) in &self.0.lock().inherited {
            hints.entry(uid.clone()).or_insert_with(|| host.clone());
        }
    }

    pub(super) fn all(&self) -> ByPod {
        let mut all = self.0.lock().planned.clone();
        self.add_inherited(&mut all);
        all
    }
}
