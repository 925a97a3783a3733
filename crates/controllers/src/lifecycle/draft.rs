//! A claim while a pass changes it.

use std::sync::Arc;

use lifecycle_api::{Claim, Stage, keys};
use lifecycle_core::{Patch, merge};

use crate::{
    Error,
    runtime::{Context, metrics},
};

pub(crate) struct Draft<'a> {
    pub(crate) context: &'a Context,
    /// What the claim should become.
    pub(crate) claim: Claim,
    stored: Arc<Claim>,
    is_deleted: bool,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(context: &'a Context, stored: Arc<Claim>) -> Self {
        Self { context, claim: Claim::clone(&stored), stored, is_deleted: false }
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.is_deleted
    }

    /// Writes the metadata now, starting from `patch`, and keeps the status changes for later.
    pub(crate) async fn save_metadata(&mut self, patch: Patch) -> Result<(), Error> {
        let saved =
            self.context.api.update_claim_metadata(&self.stored, &self.claim.meta, patch).await?;
        // The reply may bring conditions that another process wrote meanwhile.
        let [before, after, current] =
            [&*self.stored, &self.claim, &saved].map(|c| c.status.conditions.as_slice());
        self.claim.status.conditions = merge::replay(before, after, current).into();
        self.claim.meta = saved.meta.clone();
        let mut base = Claim::clone(&self.stored);
        (base.meta, base.status.conditions) = (saved.meta.clone(), saved.status.conditions.clone());
        self.stored = Arc::new(base);
        Ok(())
    }

    /// Writes the metadata only if the claim is unchanged. After a failure the changes are dropped,
    /// or a later save would write them without the lock, and record what was then never done.
    pub(crate) async fn save_metadata_if_current(&mut self) -> Result<(), Error> {
        let outcome = self.save_metadata(Patch::new().locked()).await;
        if outcome.is_err() {
            self.claim.meta = self.stored.meta.clone();
        }
        outcome
    }

    pub(crate) async fn save(&mut self) -> Result<(), Error> {
        let saved = self.context.api.update_claim(&self.stored, &self.claim).await?;
        for stage in [Stage::Launched, Stage::Registered, Stage::Initialized] {
            if self.claim.has_reached(stage) && !self.stored.has_reached(stage) {
                let provider_id = saved.status.provider_id.as_str();
                tracing::info!(
                    claim = saved.meta.name,
                    provider_id,
                    "{}",
                    format!("{stage:?}").to_lowercase()
                );
                metrics::stage_reached(&saved, stage);
            }
        }
        if !Arc::ptr_eq(&saved, &self.stored) {
            *self = Self::new(self.context, saved);
        }
        Ok(())
    }

    /// Deletes a claim that will not come up. `reason` is left on it first, where provisioning,
    /// which may be another process, learns of the failure.
    pub(super) async fn give_up(&mut self, reason: &'static str) -> Result<(), Error> {
        self.claim.meta.annotations.set(keys::FAILURE, reason);
        self.save_metadata_if_current().await?;
        self.context.api.delete_claim(&self.stored).await?;
        self.is_deleted = true;
        tracing::info!(
            claim = self.claim.meta.name,
            reason,
            "deleted a claim that did not come up"
        );
        metrics::claim_removed(&self.claim, reason);
        Ok(())
    }
}
