//! Keeps each pool's bill and history.

use cloudprovider::RepairPolicy;
use cluster_state::{Change, Kind, Object, View};
use lifecycle_api::{Claim, Key, Pool};
use parking_lot::Mutex;

use crate::{
    Error, clock,
    hash::HashMap,
    rules::{
        bill::{BILL, Removals, StoredBill},
        controls,
        history::{Entry, HISTORY},
    },
    runtime::{Context, Scope, metrics::catalogue::NODES_REMOVED},
};

/// Bounds the memory of a pool whose reconcile keeps failing.
const MAX_UNSTORED: usize = 20_000;

/// What is not stored on the pools yet. A crash loses it, which lowers a count, and leaves a node out
/// of the history if its claim is gone by the restart.
#[derive(Default)]
pub(super) struct Billing(Mutex<HashMap<Key, Unstored>>);

#[derive(Default)]
struct Unstored {
    removed: Removals,
    entries: Vec<Entry>,
    /// `None` at first, so that each leader compares the pool with its history once.
    is_paused: Option<bool>,
}

impl Unstored {
    fn note_pause(&mut self, view: &View, pool: &Pool) {
        let is_paused = controls::is_paused(view, pool);
        if self.is_paused.replace(is_paused) != Some(is_paused) {
            self.entries.push(Entry::pause(is_paused, clock::now()));
        }
    }
}

impl Billing {
    pub(super) fn observe(
        &self,
        view: &View,
        scope: &Scope,
        policies: &[RepairPolicy],
        change: &Change,
    ) {
        let pool = match (&change.before, &change.after) {
            (Some(Object::Claim(old)), _) if old.meta.is_deleting() => None,
            (Some(Object::Claim(_)), Some(Object::Claim(new))) if new.meta.is_deleting() => {
                return self.note_removal(view, scope, policies, new);
            }
            (Some(Object::Claim(old)), None) if view.is_served(Kind::Claim(old.version)) => {
                return self.note_removal(view, scope, policies, old);
            }
            (_, Some(Object::Pool(pool))) => Some(pool),
            (_, Some(Object::PoolState(state))) => state.pool_key().and_then(|it| view.pool(&it)),
            _ => None,
        };
        if let Some(pool) = pool.filter(|it| scope.owns_pool(view, it)) {
            self.0.lock().entry(pool.key()).or_default().note_pause(view, pool);
        }
    }

    /// Counts a claim when its deletion begins, while its Node still shows why, and has its pods.
    fn note_removal(&self, view: &View, scope: &Scope, policies: &[RepairPolicy], claim: &Claim) {
        let pool = claim.pool_key().filter(|_| scope.owns_claim(view, claim));
        let life = Entry::life(view, claim, policies, clock::now());
        let Some((pool, [launch, removal])) = pool.zip(life) else { return };
        NODES_REMOVED.count(&[&pool.name, &removal.cause.reason]);
        let mut all = self.0.lock();
        let unstored = all.entry(pool).or_default();
        *unstored.removed.entry(removal.cause.reason.clone()).or_default() += 1;
        if unstored.entries.len() < MAX_UNSTORED {
            unstored.entries.extend([launch, removal]);
        }
    }

    pub(super) fn forget(&self, pool: &Key) {
        self.0.lock().remove(pool);
    }

    /// Sends both records in one write.
    pub(super) async fn store(
        &self,
        context: &Context,
        policies: &[RepairPolicy],
        key: &Key,
    ) -> Result<(), Error> {
        let changed = context.snapshot(|at| {
            let pool = at.view.pool(key).filter(|it| it.meta.unreadable.is_none())?;
            let (more, seen) = {
                let mut all = self.0.lock();
                let unstored = all.entry(key.clone()).or_default();
                unstored.note_pause(at.view, pool);
                (std::mem::take(&mut unstored.removed), std::mem::take(&mut unstored.entries))
            };
            let catalogue = context.catalogues.listing(at.view, pool).map(|it| it.corrected.real);
            let catalogue = catalogue.filter(|it| it.missing_prices().is_none());
            let old = StoredBill::of(at.view, pool);
            let bill = StoredBill::updated(at.view, pool, catalogue.as_ref(), &more);
            let history = (!seen.is_empty()).then(|| {
                let mut history = HISTORY.of_pool(at.view, pool).ok().unwrap_or_default();
                let count = history.entries.len();
                history.add((at.view, pool), seen, policies, |it| bill.price(it).or(old.price(it)));
                (history.entries.len() > count).then(|| history.bounded())
            });
            Some((Some(bill).filter(|it| *it != old), history.flatten()))
        });
        let (bill, history) = changed.unwrap_or_default();
        if bill.is_some() {
            context.set_record(key, &BILL, bill)?;
        }
        if history.is_some() {
            context.set_record(key, &HISTORY, history)?;
        }
        context.save_records(key).await
    }
}
