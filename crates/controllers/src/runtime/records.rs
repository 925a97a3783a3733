//! Writes a pool's records to its PoolState.

use std::sync::Arc;

use cluster_state::Kind;
use lifecycle_api::{ApiVersion, Key, PoolState, keys};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

use super::Context;
use crate::{
    Error,
    store::{self, Record},
};

impl Context {
    /// Lists the pools and their states, so that the cache shows each edit and each pause.
    pub(crate) async fn refresh_pools(&self, version: ApiVersion) -> Result<(), Error> {
        let [pools, states] =
            [Kind::Pool(version), Kind::PoolState].map(|it| self.watches.refresh(it));
        Ok(futures::future::try_join(pools, states).await.map(drop)?)
    }

    /// Sets or removes a record. If the write fails, the change still holds in this process, and the
    /// next [`save_records`](Self::save_records) repeats it.
    pub(crate) async fn store<T: Serialize + DeserializeOwned>(
        &self,
        key: &Key,
        record: &Record<T>,
        value: Option<T>,
    ) -> Result<(), Error> {
        self.set_record(key, record, value)?;
        self.save_records(key).await
    }

    /// Like [`store`](Self::store), but leaves the write to the caller, so that records can share one.
    pub(crate) fn set_record<T: Serialize + DeserializeOwned>(
        &self,
        key: &Key,
        record: &Record<T>,
        value: Option<T>,
    ) -> Result<(), Error> {
        let Some(pool) = self.cluster.view().pool(key).cloned() else { return Ok(()) };
        let text = value.map(|it| json!(it).to_string());
        if text.as_ref().is_some_and(|it| it.len() > store::MAX_BYTES) {
            return Err(Error::RecordTooLarge(record.key));
        }
        if store::text(&self.cluster.view(), &pool, record.key) != text.as_deref() {
            self.cluster.edit_unsaved(&pool.meta.uid, |all| drop(all.insert(record.key, text)));
        }
        Ok(())
    }

    /// Writes the pool's unsaved records, and imports those that are still in its annotations.
    pub(crate) async fn save_records(&self, key: &Key) -> Result<(), Error> {
        let lock = {
            let mut locks = self.record_locks.lock();
            locks.retain(|_, it| Arc::strong_count(it) > 1);
            locks.entry(key.clone()).or_default().clone()
        };
        let _writing = lock.lock().await;
        match self.try_save_records(key).await {
            // Another process has just created or deleted the object.
            Err(error) if error.is_outdated() => self.watches.refresh(Kind::PoolState).await?,
            outcome => return outcome,
        }
        self.try_save_records(key).await
    }

    async fn try_save_records(&self, key: &Key) -> Result<(), Error> {
        let Some(pool) = self.cluster.view().pool(key).cloned() else { return Ok(()) };
        let (stored, unsaved) = {
            let view = self.cluster.view();
            let stored = view.get::<PoolState>("", &PoolState::name_for(key)).cloned();
            (stored, view.unsaved(&pool).cloned().unwrap_or_default())
        };
        let own = stored.as_ref().filter(|it| it.belongs_to(&pool.meta.uid));
        let (imports, mut records) =
            (own.is_none_or(|it| it.spec.records.is_none()), unsaved.clone());
        if imports {
            for name in keys::POOL_RECORDS {
                records
                    .entry(name)
                    .or_insert_with(|| pool.meta.annotations.get(name).map(Into::into));
            }
        }
        let has_work = !unsaved.is_empty() || records.values().any(Option::is_some);
        // The garbage collector would delete a new object at once.
        if !has_work || stored.is_none() && pool.meta.is_deleting() {
            return Ok(());
        }
        records.retain(|_, text| stored.is_some() || text.is_some());
        let mut body =
            PoolState::request(stored.as_deref(), key, &pool.meta.uid, json!({"records": records}));
        // A second import would overwrite what was stored since the first.
        if let Some(stored) = stored.as_ref().filter(|_| imports) {
            body["metadata"]["resourceVersion"] = stored.meta.resource_version.as_str().into();
        }
        self.api.write_pool_state(key, stored.is_some(), body).await?;
        let is_newer = |name: &&str, text: &mut Option<String>| unsaved.get(name) != Some(text);
        self.cluster
            .edit_unsaved(&pool.meta.uid, |all| all.retain(|name, text| is_newer(name, text)));
        Ok(())
    }
}
