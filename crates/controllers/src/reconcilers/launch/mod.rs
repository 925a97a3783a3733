//! Gives each claim exactly one instance, and deletes claims that do not come up in time.

mod background;
mod decide;
pub(crate) mod liveness;
#[cfg(test)]
mod tests;

use std::{ops::ControlFlow, time::Duration};

use async_trait::async_trait;
use cluster_state::Kind;
use lifecycle_api::{Key, keys};
use lifecycle_core::Patch;
use parking_lot::Mutex;

use self::decide::{Action, Observed};
use crate::{
    Controller, Error,
    hash::HashMap,
    runtime::{Backoff, ClaimStep, ClaimUpdate, Cloud, Context, Slot, definition::*},
    supply::Purpose,
};

pub(crate) static DEF: ControllerDef = ControllerDef {
    id: Controller::Launch,
    watches: &[CLAIMS, POOLS, Kind::Node, Kind::NodeOverlay, Kind::PoolState],
    keys: None,
    rbac: &[("claims", &["patch", "delete"]), ("claims/status", &["patch"]), ("nodes", &["get"])],
    // kwok deletes a Node that it has just created if that puts its group over the maximum.
    calls: &[Call::InstanceTypes, Call::Create, Call::Delete],
    flags: &[
        Flag(
            "launch-timeout",
            Field::Time(|s| &mut s.launch_timeout, MIN_INTERVAL),
            "How long a claim may stay unlaunched",
        ),
        Flag(
            "registration-timeout",
            Field::Time(|s| &mut s.registration_timeout, MIN_INTERVAL),
            "How long a launched claim may stay unregistered",
        ),
        Flag(
            "initialization-timeout",
            Field::TimeOrOff(|s| &mut s.initialization_timeout),
            "How long a registered claim may stay uninitialized",
        ),
        GC_GRACE,
    ],
    gauges: |_, _, _| (),
    run: Run::StepWithCloud(|cloud| {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1));
        Box::new(Launch { cloud, backoff, turns: Mutex::default() })
    }),
};

struct Launch {
    cloud: Cloud,
    /// Spaces out the provider calls for each claim.
    backoff: Backoff<Key>,
    /// How many launches each pool has begun.
    turns: Mutex<HashMap<Option<Key>, usize>>,
}

#[async_trait]
impl ClaimStep for Launch {
    async fn run(&self, update: &mut ClaimUpdate<'_>) -> Result<(), Error> {
        let cloud = &self.cloud.info;
        crate::rules::hooks::require(&mut update.claim, &update.context.hooks);
        let mut seen = Observed {
            launch: cloud.launch_context_of(&update.context.cluster.view(), &update.claim),
            backoff: self.backoff.wait(&update.claim.key()),
            ..Observed::default()
        };
        let mut slot = None;
        while let Some(action) = update.decide(|at, claim| decide::decide(at, cloud, claim, &seen))
        {
            match self.perform(action, update, &mut seen, &mut slot).await {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => break,
                Err(error @ (Error::Provider(_) | Error::TimedOut { .. }))
                    if seen.failure.is_none() =>
                {
                    seen.failure = Some(error)
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn after_save(
        &self,
        update: &mut ClaimUpdate<'_>,
        failure: Option<&Error>,
    ) -> Result<(), Error> {
        let mut has_read_nodes = false;
        while let Some(action) =
            update.decide(|at, claim| liveness::decide(at, claim, failure, has_read_nodes))
        {
            let liveness::Action::DeleteClaim(reason) = action else {
                update.context.refresh_nodes_of(&update.claim).await?;
                has_read_nodes = true;
                continue;
            };
            // A claim that no write gets through to must time out too.
            return match record_failure(update, reason).await {
                Err(error) if error.is_outdated() => Err(error),
                _ => delete(update, reason).await,
            };
        }
        Ok(())
    }

    async fn run_beside(&self, context: &Context) {
        background::run(context, &self.cloud).await;
    }

    fn forget(&self, key: &Key) {
        self.backoff.forget(key);
    }
}

impl Launch {
    async fn perform(
        &self,
        action: Action,
        update: &mut ClaimUpdate<'_>,
        seen: &mut Observed,
        slot: &mut Option<Slot>,
    ) -> Result<ControlFlow<()>, Error> {
        let (cloud, key) = (&self.cloud, update.claim.key());
        let flow =
            if action.is_last() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        match action {
            Action::GetInstance => {
                // The finalizer is stored first, because the claim may be about to adopt an instance.
                update.save_metadata(Patch::new()).await?;
                seen.lookup = Some(cloud.look_up(&cloud.info.instance_of(&update.claim)).await?);
            }
            Action::GetCatalogue => {
                let catalogues = &update.context.catalogues;
                seen.catalogue = Some(catalogues.fetch(cloud, &seen.launch).await?);
                seen.unavailable = catalogues.unavailable.offerings(Purpose::Capacity);
                seen.avoided = catalogues.unavailable.avoided(Some(&cloud.info), Purpose::Capacity);
                let mut turns = self.turns.lock();
                let turn = turns.entry(update.claim.pool_key()).or_default();
                seen.turn = std::mem::replace(turn, turn.wrapping_add(1));
                seen.launch_annotations = cloud.launch_annotations(&seen.launch)?;
            }
            Action::ReadNodes => {
                update.context.refresh_nodes_of(&update.claim).await?;
                seen.has_read_nodes = true;
            }
            Action::AwaitSlot => {
                *slot = cloud.try_reserve(update.claim.pool_name().unwrap_or_default()).await;
                seen.has_slot = Some(slot.is_some());
            }
            Action::Create(request) => {
                // The write fails if the claim has been launched or deleted since it was cached.
                update.save_metadata_if_current().await?;
                let reply = cloud.create(&request, slot.take().unwrap_or_default()).await;
                seen.created = Some((request, reply));
            }
            Action::SaveLaunch => {
                update.save_metadata(Patch::new()).await?;
                self.backoff.forget(&key);
            }
            Action::RetryAfter(pause) => update.requeue.within(self.backoff.hold(&key, pause)),
            Action::BackOff => update.requeue.within(self.backoff.back_off(&key)),
            Action::DeleteClaim(reason) => {
                record_failure(update, reason).await?;
                delete(update, reason).await?;
            }
        }
        Ok(flow)
    }
}

/// Stores `reason` before the claim is deleted, so that provisioning sees the failure even if it is
/// another process.
async fn record_failure(update: &mut ClaimUpdate<'_>, reason: &str) -> Result<(), Error> {
    update.claim.meta.annotations.set(keys::FAILURE, reason);
    update.save_metadata_if_current().await
}

async fn delete(update: &mut ClaimUpdate<'_>, reason: &'static str) -> Result<(), Error> {
    update.delete(reason).await?;
    let (claim, provider_id) = (&update.claim.meta.name, update.claim.provider_id());
    tracing::info!(claim, provider_id, reason, "deleted a claim that did not come up");
    Ok(())
}
