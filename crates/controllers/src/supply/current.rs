//! What the pools can launch, as one decision sees it.

use std::collections::BTreeSet;

use lifecycle_api::{Catalogue, Claim, Key, OfferingId, Pool};

use crate::{
    hash::HashMap,
    rules::{consolidation::price, limits::Usage},
    runtime::Snapshot,
};

pub(super) const UNKNOWN: &str = "its instance types are not known yet";

#[derive(Default)]
pub(crate) struct Supply {
    /// Each pool's latest catalogue. It also sizes the pool's unlaunched claims.
    pub(crate) catalogues: HashMap<Key, Catalogue>,
    /// The pools that may not launch now, each with the reason.
    pub(crate) excluded: HashMap<Key, String>,
    /// The offerings that had no capacity.
    pub(crate) set_aside: BTreeSet<OfferingId>,
    /// The offerings that are planned only if no other will do.
    pub(crate) avoided: BTreeSet<OfferingId>,
    /// The pools that may launch only one machine, because their last one failed.
    pub(crate) on_trial: Vec<Key>,
    /// How many claims may exist although the cache lacks them. Their pools are excluded.
    pub(crate) unconfirmed: usize,
}

impl Supply {
    /// The catalogue of a pool that may launch now, or why it may not.
    pub(crate) fn usable(&self, pool: &Pool) -> Result<&Catalogue, &str> {
        match self.excluded.get(&pool.key()) {
            _ if pool.meta.is_deleting() => Err("it is being deleted"),
            Some(why) => Err(why),
            None => self.catalogues.get(&pool.key()).ok_or(UNKNOWN),
        }
    }

    /// The price of what was bought for the claim. Its Node's labels may name another type.
    pub(crate) fn price_of(&self, claim: &Claim) -> Option<f64> {
        price(self.catalogues.get(&claim.pool_key()?)?, &claim.meta.labels)
    }

    pub(crate) fn usage(&self, Snapshot { view, scope, .. }: Snapshot<'_>) -> Usage {
        let mut usage = Usage::count(view, scope, |key| self.catalogues.get(key).cloned());
        usage.nodes += self.unconfirmed;
        self.on_trial.iter().for_each(|pool| usage.allow_only_one_more(pool));
        usage
    }
}
