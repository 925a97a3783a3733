//! Corrects a provider's catalogue by a pool's kubelet settings, by NodeOverlays, and by what its
//! Nodes report.

use std::hash::BuildHasher;

use cluster_state::View;
use lifecycle_api::{Catalogue, NodeOverlay, Pool, keys};

use super::{
    observed::{alike, configuration, with_kubelet, with_observed},
    zones::ObservedZones,
};
use crate::store;

/// A process may know only one pool's catalogue, so it takes conflicts in others from the status.
pub(crate) fn is_in_conflict(overlay: &NodeOverlay) -> bool {
    overlay.status.conditions.get(NodeOverlay::VALID).is_some_and(|it| {
        it.reason.as_deref() == Some(NodeOverlay::CONFLICT)
            && it.observed_generation == Some(overlay.meta.generation)
    })
}

fn overlays(view: &View) -> impl Iterator<Item = &NodeOverlay> {
    view.all::<NodeOverlay>().map(|it| &**it).filter(|it| !is_in_conflict(it))
}

#[derive(Clone)]
pub(crate) struct Corrected {
    /// With the pool's kubelet settings and the overlays.
    pub(crate) expected: Catalogue,
    /// As the pool's Nodes will really be.
    pub(crate) real: Catalogue,
}

impl Corrected {
    pub(crate) fn new(view: &View, pool: &Pool, listed: &Catalogue) -> Self {
        let overlays: Vec<_> = overlays(view).collect();
        let expected = NodeOverlay::apply(&overlays, pool, &with_kubelet(pool, listed));
        let real = ObservedZones::of(view, pool).apply(with_observed(view, pool, &expected));
        Self { real, expected }
    }
}

/// A hash of all that [`Corrected::new`] reads besides the listed catalogue.
pub(super) fn fingerprint(view: &View, pool: &Pool, hasher: &impl BuildHasher) -> u64 {
    let overlays = overlays(view).map(|it| &it.meta).chain([&pool.meta]);
    let edits = overlays.map(|it| hasher.hash_one((&it.name, &it.uid, it.generation)));
    let learnt = alike(view, pool).filter_map(|it| store::text(view, it, keys::OBSERVED_TYPES));
    let learnt = learnt.chain(store::text(view, pool, keys::OBSERVED_ZONES));
    let all = edits.chain(learnt.map(|it| hasher.hash_one(it)));
    all.fold(hasher.hash_one(configuration(view, pool)), u64::wrapping_add)
}
