//! The cloud's API, with its delays and its faults.

use std::{fmt::Debug, sync::Arc, time::Duration};

use cloudprovider::{
    Catalogue, ClassKind, CloudProvider, CreateRequest, Error, Instance, InstanceRef,
    InstanceState, Interruption, LaunchContext, ProviderInfo, RepairPolicy, async_trait,
};
use joiner_checker::Fact;
use lifecycle_api::Claim;
use lifecycle_core::ConditionStatus;
use tokio::time::{Instant, sleep};

use super::Cloud;
use crate::time::{percent, sleep_seconds};

pub(crate) const CLASS_GROUP: &str = "example.test";
pub(crate) const CLASS_KIND: &str = "SimNodeClass";

/// What happens to about a third of the calls.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum CallFault {
    Fails,
    /// The call takes effect, and then fails or never returns.
    LosesReply,
    Throttled,
    Slow,
    /// A listing or a get leaves a machine out.
    OmitsMachines,
    /// A catalogue leaves a type out.
    OmitsTypes,
}

/// One process's access to the cloud.
pub(crate) struct Provider {
    pub(crate) cloud: Arc<Cloud>,
    pub(crate) caller: &'static str,
}

impl Provider {
    /// Performs `effect`, which is told the call's fault, even if the caller dies meanwhile.
    async fn call<T: Send + 'static>(
        &self,
        method: &'static str,
        about: impl Debug + Send + 'static,
        effect: impl FnOnce(&Arc<Cloud>, Option<CallFault>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (cloud, caller) = (self.cloud.clone(), self.caller);
        let call = async move {
            let fault = cloud.state.lock().fault.get().filter(|_| percent(35));
            let longest = if fault == Some(CallFault::Slow) { 40_000 } else { 400 };
            sleep(Duration::from_millis(fastrand::u64(20..longest))).await;
            let mut outcome = match fault {
                Some(CallFault::Fails) => Err(Error::other("an injected fault")),
                Some(CallFault::Throttled) => Err(Error::Throttled { retry_after: None }),
                _ => effect(&cloud, fault),
            };
            let shown = outcome.as_ref().map(drop);
            cloud.journal.trace(format_args!(
                "{caller} cloud {method} {about:?} -> {shown:?}, fault {fault:?}"
            ));
            drop(about);
            if fault == Some(CallFault::LosesReply) {
                sleep_seconds(if percent(20) { 130..140 } else { 0..2 }).await;
                outcome = Err(Error::other("the reply was lost"));
            }
            outcome
        };
        tokio::spawn(call).await.map_err(Error::other)?
    }
}

fn brief(wanted: &InstanceRef) -> Option<String> {
    wanted.provider_id.clone().or_else(|| wanted.claim_uid.clone())
}

#[async_trait]
impl CloudProvider for Provider {
    fn info(&self) -> ProviderInfo {
        let class = ClassKind::new(CLASS_GROUP, CLASS_KIND);
        let mut info = ProviderInfo::new("sim", "sim://", class).with_class_objects();
        info.idempotent = self.cloud.traits.is_idempotent;
        info.reports_interruptions = self.cloud.traits.reports_interruptions;
        let unready = [ConditionStatus::False, ConditionStatus::Unknown];
        info.repair_policies =
            unready.map(|it| RepairPolicy::new("Ready", it, Duration::from_mins(10))).into();
        info
    }

    async fn instance_types(&self, template: &LaunchContext) -> Result<Catalogue, Error> {
        let pool = template.pool.as_ref().map(|it| it.meta.name.clone());
        self.call("instance_types", pool.clone(), move |cloud, fault| {
            if pool.is_some() && pool.as_deref() == cloud.traits.uncatalogued {
                return Err(Error::other("the catalogue is unavailable"));
            }
            let all = cloud.catalogue();
            Ok(if fault == Some(CallFault::OmitsTypes) { all.filter(|_| percent(60)) } else { all })
        })
        .await
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let (about, request) =
            ((request.claim.meta.name.clone(), request.offering.to_string()), request.clone());
        self.call("create", about, move |cloud, _| {
            let (state, earlier) = (cloud.state.lock(), request.earlier_instance());
            let made = state.machines.values().find(|it| earlier.matches(&it.instance));
            if let Some(made) = made.filter(|_| cloud.traits.is_idempotent) {
                return Ok(made.instance.clone());
            }
            let is_sold_out = state.sold_out.get() == Some(&*request.offering.zone);
            drop(state);
            let catalogue = cloud.catalogue();
            if is_sold_out
                || !catalogue
                    .choices()
                    .any(|it| it.offering.is_in_stock() && it.id() == request.offering)
            {
                return Err(Error::InsufficientCapacity("sold out".into()));
            }
            Ok(cloud.launch(&request))
        })
        .await
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        let wanted = wanted.clone();
        self.call("get", brief(&wanted), move |cloud, fault| {
            let state = cloud.state.lock();
            let mut visible =
                state.machines.iter().filter(|(_, it)| it.visible_from <= Instant::now());
            let (name, machine) =
                visible.find(|(_, it)| wanted.matches(&it.instance)).ok_or(Error::NotFound)?;
            if fault == Some(CallFault::OmitsMachines)
                && machine.is_up
                && wanted.provider_id.is_some()
            {
                cloud.journal.record(Fact::FalselyNotFound { machine: name.clone() });
                return Err(Error::NotFound);
            }
            Ok(machine.instance.clone())
        })
        .await
    }

    async fn list(&self, _: &str) -> Result<Vec<Instance>, Error> {
        self.call("list", (), |cloud, fault| {
            let state = cloud.state.lock();
            let visible = state.machines.values().filter(|it| it.visible_from <= Instant::now());
            let shown = visible.filter(|_| fault != Some(CallFault::OmitsMachines) || percent(50));
            Ok(shown.map(|it| it.instance.clone()).collect())
        })
        .await
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        let wanted = wanted.clone();
        self.call("delete", brief(&wanted), move |cloud, _| {
            let mut state = cloud.state.lock();
            let found = state.machines.iter_mut().find(|(_, it)| wanted.matches(&it.instance));
            let (name, machine) =
                found.filter(|(_, it)| it.visible_from <= Instant::now()).ok_or(Error::NotFound)?;
            if machine.instance.state != InstanceState::Terminating {
                cloud.journal.record(Fact::MachineDeleted { machine: name.clone() });
                cloud.terminate(name, machine);
            }
            Ok(())
        })
        .await
    }

    async fn drift(
        &self,
        template: &LaunchContext,
        claim: &Claim,
    ) -> Result<Option<String>, Error> {
        let image = template.class.as_ref().and_then(|it| it.spec["image"].as_u64());
        let name = claim.provider_id().unwrap_or_default().trim_start_matches("sim://").to_owned();
        self.call("drift", name.clone(), move |cloud, _| {
            let own = cloud.state.lock().machines.get(&name).map(|it| it.image);
            Ok(own.zip(image).filter(|(own, wanted)| own != wanted).map(|_| "ImageDrifted".into()))
        })
        .await
    }

    async fn interruptions(&self, _: &str) -> Result<Vec<Interruption>, Error> {
        self.call("interruptions", (), |cloud, _| {
            Ok(cloud.state.lock().machines.values().filter_map(|it| it.notice.clone()).collect())
        })
        .await
    }
}
