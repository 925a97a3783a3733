//! Reads and encodes the records that Joiner stores as JSON: a pool's in its PoolState, and a claim's
//! in its annotations.

use std::{marker::PhantomData, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use lifecycle_api::Pool;
use lifecycle_core::{Meta, text::one_line};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// All of a pool's records together stay below etcd's limit for one object.
pub(crate) const MAX_BYTES: usize = 192 * 1024;
/// A record names its `version` only if that is a later one than this.
const VERSION: u64 = 1;
/// Clocks differ a little, and that is not worth a write.
const CLOCK_SKEW: Duration = Duration::from_mins(1);

/// The key under which a `T` is stored.
pub(crate) struct Record<T> {
    pub(crate) key: &'static str,
    of: PhantomData<fn() -> T>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Stored<T> {
    Absent,
    /// With the cause.
    Unreadable(String),
    Present(T),
}

impl<T> Stored<T> {
    /// For a reader to which an unreadable record is no worse than none.
    pub(crate) fn ok(self) -> Option<T> {
        if let Self::Present(it) = self { Some(it) } else { None }
    }

    pub(crate) fn error(self) -> Option<String> {
        if let Self::Unreadable(why) = self { Some(why) } else { None }
    }
}

/// The text of one of the pool's records. A change that could not be stored holds all the same, and
/// the pool's annotations count until they have been imported.
pub(crate) fn text<'a>(view: &'a View, pool: &'a Pool, key: &str) -> Option<&'a str> {
    if let Some(unsaved) = view.unsaved(pool).and_then(|it| it.get(key)) {
        return unsaved.as_deref();
    }
    let records = view.state_of(pool).and_then(|it| it.spec.records.as_ref());
    records.unwrap_or(&pool.meta.annotations).get(key)
}

/// Cuts `time` to the end of the longest wait that Joiner could have set at `now`. The caller stores
/// the result, because a time that is cut on each reading never comes.
pub(crate) fn clamp(time: &mut Timestamp, longest: Duration, now: Timestamp) {
    let Ok(latest) = now.checked_add(longest) else { return };
    if latest.checked_add(CLOCK_SKEW).is_ok_and(|tolerated| *time > tolerated) {
        *time = latest;
    }
}

impl<T: Serialize + DeserializeOwned> Record<T> {
    pub(crate) const fn new(key: &'static str) -> Self {
        Self { key, of: PhantomData }
    }

    pub(crate) fn of_pool(&self, view: &View, pool: &Pool) -> Stored<T> {
        self.parse(text(view, pool, self.key))
    }

    pub(crate) fn on(&self, claim: &Meta) -> Stored<T> {
        self.parse(claim.annotations.get(self.key))
    }

    pub(crate) fn set(&self, claim: &mut Meta, value: Option<&T>) {
        match value {
            Some(it) => claim.annotations.set(self.key, serde_json::json!(it).to_string()),
            None => drop(claim.annotations.remove(self.key)),
        }
    }

    fn parse(&self, text: Option<&str>) -> Stored<T> {
        #[derive(Deserialize)]
        struct Header {
            version: u64,
        }
        let Some(text) = text else { return Stored::Absent };
        let header = || serde_json::from_str::<Header>(text).ok();
        let cause = if text.len() > MAX_BYTES {
            "it is too large".into()
        } else if text.contains("\"version\"") && header().is_some_and(|it| it.version > VERSION) {
            "a later release wrote it".into()
        } else {
            match serde_json::from_str(text) {
                Ok(value) => return Stored::Present(value),
                Err(cause) => one_line(&cause.to_string(), 200),
            }
        };
        Stored::Unreadable(format!("the record {} cannot be read: {cause}", self.key))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use lifecycle_api::keys;
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn a_record_that_cannot_be_read_is_not_absent() {
        let record = Record::<BTreeMap<String, u64>>::new("a");
        assert_eq!(record.parse(None), Stored::Absent);
        let large = format!("{{}}{}", " ".repeat(MAX_BYTES));
        for (text, cause) in [
            (r#"{"version": 1}"#, None),
            (r#"{"version": 2}"#, Some("a later release")),
            ("{", Some("EOF")),
            (&large, Some("too large")),
        ] {
            let found = record.parse(Some(text)).error();
            assert_eq!(found.is_some(), cause.is_some(), "{found:?}");
            assert!(found.unwrap_or_default().contains(cause.unwrap_or_default()));
        }
    }

    #[test]
    fn annotations_count_only_until_the_pools_own_state_has_records() {
        let of_earlier_pool = json!({"metadata": {"ownerReferences": [{"uid": "earlier"}]}});
        let new = || recorded(keys::BILL, "new");
        for (patch, expected) in [
            (json!({"spec": {"paused": true}}), Some("old")),
            (json!({"spec": {"records": {}}}), None),
            (new(), Some("new")),
            (with(new(), of_earlier_pool), Some("old")),
        ] {
            let fixture =
                Fixture::new([pool("default", annotated(keys::BILL, "old")), state(patch)]);
            let pool = fixture.pool("default");
            assert_eq!(text(&fixture.cluster.view(), &pool, keys::BILL), expected);
            fixture.cluster.edit_unsaved(&pool.meta.uid, |it| drop(it.insert(keys::BILL, None)));
            assert_eq!(text(&fixture.cluster.view(), &pool, keys::BILL), None);
        }
    }
}
