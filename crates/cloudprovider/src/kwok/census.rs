//! Keeps groups within their maximum while many Nodes are made at once.
//!
//! Within a process, a place is reserved before each Node is made. Other processes cannot see
//! reservations, so the maker counts again afterwards and takes its Nodes back from a group that
//! is over. Callers that wait together share one listing.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::MutexGuard;

use super::{KwokError, api::Nodes, marks, templates::Group};

#[derive(Default)]
pub(super) struct Census {
    count: tokio::sync::Mutex<Count>,
    /// The group and name of each Node whose creation is under way.
    pending: Mutex<Vec<(String, String)>>,
}

#[derive(Default)]
struct Count {
    began: Option<Instant>,
    /// How many Nodes each group had.
    listed: HashMap<String, usize>,
    /// Those Nodes, and the ones that the listing may have missed.
    expected: HashMap<String, HashSet<String>>,
}

/// Places in a group, held until their Nodes would show in a listing.
pub(super) struct Reservation<'a> {
    census: &'a Census,
    places: Vec<(String, String)>,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut pending = self.census.pending.lock();
        for place in &self.places {
            if let Some(at) = pending.iter().position(|held| held == place) {
                pending.swap_remove(at);
            }
        }
    }
}

impl Census {
    /// A count that began after this call did.
    async fn fresh(&self, api: &Nodes) -> Result<MutexGuard<'_, Count>, KwokError> {
        let asked = Instant::now();
        let mut count = self.count.lock().await;
        if count.began.is_none_or(|began| began <= asked) {
            let mut new = Count { began: Some(Instant::now()), ..Count::default() };
            let pending = self.pending.lock().clone();
            for node in api.list(None, marks::is_instance).await? {
                if let Some(group) = marks::group(&node) {
                    *new.listed.entry(group.into()).or_default() += 1;
                    new.expected.entry(group.into()).or_default().insert(node.meta.name.clone());
                }
            }
            for (group, name) in pending {
                new.expected.entry(group).or_default().insert(name);
            }
            *count = new;
        }
        Ok(count)
    }

    /// Places for Nodes with these names, if the group has room for all.
    pub(super) async fn reserve(
        &self,
        api: &Nodes,
        group: &Group,
        names: &[String],
    ) -> Result<Option<Reservation<'_>>, KwokError> {
        let mut count = self.fresh(api).await?;
        let expected = count.expected.entry(group.name.clone()).or_default();
        let new = names.iter().filter(|name| !expected.contains(*name)).count();
        if expected.len() + new > group.max {
            return Ok(None);
        }
        expected.extend(names.iter().cloned());
        let places: Vec<_> = names.iter().map(|name| (group.name.clone(), name.clone())).collect();
        self.pending.lock().extend(places.iter().cloned());
        Ok(Some(Reservation { census: self, places }))
    }

    pub(super) async fn is_over(&self, api: &Nodes, group: &Group) -> Result<bool, KwokError> {
        Ok(self.fresh(api).await?.listed.get(&group.name).is_some_and(|size| *size > group.max))
    }
}
