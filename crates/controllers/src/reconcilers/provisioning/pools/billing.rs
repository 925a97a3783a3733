//! Keeps each pool's bill.

use cloudprovider::RepairPolicy;
use cluster_state::{Change, Object, View};
use lifecycle_api::Key;
use parking_lot::Mutex;

use crate::{
    Error,
    hash::HashMap,
    rules::{
        bill::{BILL, Removals, StoredBill},
        delete_reason,
    },
    runtime::{Context, Scope, metrics::catalogue::NODES_REMOVED},
};

/// The removals that are not stored on their pools yet. A crash loses them, which only lowers a count.
#[derive(Default)]
pub(super) struct Billing(Mutex<HashMap<Key, Removals>>);

impl Billing {
    /// Counts a claim when its deletion begins, while its Node still shows why.
    pub(super) fn observe(
        &self,
        view: &View,
        scope: &Scope,
        policies: &[RepairPolicy],
        change: &Change,
    ) {
        let (Some(Object::Claim(old)), Some(Object::Claim(new))) = (&change.before, &change.after)
        else {
            return;
        };
        let has_begun =
            new.meta.is_deleting() && !old.meta.is_deleting() && new.provider_id().is_some();
        let Some(pool) = new.pool_key().filter(|_| has_begun && scope.owns_claim(view, new)) else {
            return;
        };
        let nodes: Vec<_> = view.nodes_of(new).cloned().collect();
        let reason = format!("{:?}", delete_reason::of(Some(new), &nodes, policies));
        NODES_REMOVED.count(&[&pool.name, &reason]);
        *self.0.lock().entry(pool).or_default().entry(reason).or_default() += 1;
    }

    pub(super) fn forget(&self, pool: &Key) {
        self.0.lock().remove(pool);
    }

    pub(super) async fn store(&self, context: &Context, key: &Key) -> Result<(), Error> {
        let more = self.0.lock().remove(key).unwrap_or_default();
        let changed = context.snapshot(|at| {
            let pool = at.view.pool(key).filter(|it| it.meta.unreadable.is_none())?;
            let catalogue = context.catalogues.listing(at.view, pool).map(|it| it.corrected.real);
            let catalogue = catalogue.filter(|it| it.missing_prices().is_none());
            Some(StoredBill::updated(at.view, pool, catalogue.as_ref(), &more))
                .filter(|it| *it != StoredBill::of(at.view, pool))
        });
        match changed {
            Some(_) => context.store(key, &BILL, changed).await,
            None => context.save_records(key).await,
        }
    }
}
