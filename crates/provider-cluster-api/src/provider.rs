//! Answers the controllers from the watches, and from the API server before it says "not found".

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use async_trait::async_trait;
use cloudprovider::{
    Catalogue, ClassKind, CloudProvider, CreateRequest, DeleteReason, Error, Instance, InstanceRef,
    InstanceType, LaunchContext, ProviderInfo, RepairPolicy, validate,
};
use jiff::Timestamp;
use lifecycle_api::{Choice, Claim};
use lifecycle_core::{ConditionStatus, text::one_line};
use serde::de::IgnoredAny;

use crate::{
    ClusterAPINodeClass, ClusterApi, ClusterApiError,
    catalogue::{self, Blueprint},
    class_status::Findings,
    drift, keys, machine, metadata,
    objects::{Cluster, Deployment, Machine},
    watched::Objects,
};

/// A Machine that Joiner made, as the instance that was asked for.
type Found = (Arc<Machine>, Instance);

impl ClusterApi {
    /// The deployments that the class selects.
    pub(crate) async fn selected(
        &self,
        context: &LaunchContext,
    ) -> Result<Vec<Arc<Deployment>>, Error> {
        let selects = catalogue::selector(context.class.as_deref())
            .map_err(|problem| Error::ClassNotReady(one_line(&problem, 600)))?;
        let mut all = self.management.deployments().await?;
        all.retain(|it| selects(&it.meta.labels));
        Ok(all)
    }

    /// The blueprint's type, with the offerings that can be launched now, and what holds all back.
    fn offer(
        &self,
        blueprint: &Blueprint,
        (cluster, machines): (&Cluster, &Objects<Machine>),
        context: &LaunchContext,
    ) -> Result<(InstanceType, Option<String>), String> {
        let machines = || machines.values().map(Arc::as_ref);
        let listed = blueprint.instance_type(cluster, context.pool.as_deref())?;
        let skew = drift::version_skew(&blueprint.deployment, machines());
        let (room, set_aside) = (blueprint.room(machines())?, self.set_aside.lock());
        // The controllers take the launches that are under way out of the stock themselves.
        let is_settled = |it: &&Machine| !it.spec.provider_id.is_empty() || it.meta.is_deleting();
        let stock = blueprint.room(machines().filter(is_settled))?;
        let mut offered = listed.clone();
        for offering in &mut offered.offerings {
            let id = Choice { instance_type: &listed, offering }.id();
            let is_set_aside = set_aside.has(&id, &blueprint.source, Timestamp::now());
            offering.available = skew.is_none() && room != Some(0) && !is_set_aside;
            offering.remaining = stock;
        }
        Ok((offered, skew))
    }

    /// "Not found" if `machine` is another instance of Joiner's, and an untyped error if it is not Joiner's.
    fn identify(&self, wanted: &InstanceRef, machine: Arc<Machine>) -> Result<Found, Error> {
        let instance = machine.instance(&self.options)?;
        if wanted.provider_id.is_some() && instance.provider_id.is_empty() {
            let name = &machine.meta.name;
            return Err(
                ClusterApiError::new(format!("the Machine {name} has no provider ID")).into()
            );
        }
        Ok((machine, validate::owned(wanted, instance)?))
    }

    async fn find(&self, wanted: &InstanceRef) -> Result<Found, Error> {
        self.info().check(wanted)?;
        let management = &self.management;
        management.active_cluster().await?;
        let cached = management.machines().await?;
        let name = wanted.claim_uid.as_deref().and_then(machine::name);
        let has_id = |it: &Arc<Machine>| Some(&it.spec.provider_id) == wanted.provider_id.as_ref();
        let with_id = || cached.values().find(|it| has_id(it));
        let candidate = name.as_ref().map_or_else(with_id, |name| cached.get(name));
        if let Some(found) = candidate.and_then(|it| self.identify(wanted, it.clone()).ok()) {
            return Ok(found);
        }

        // A move away can begin, and a move to here can end, while the Machine is being read.
        management.confirm_active().await?;
        let read = match (&name, &wanted.provider_id) {
            (Some(name), _) => management.machine_kind().get(name).await?.map(Arc::new),
            (None, Some(_)) => {
                management.read_machines().await?.into_iter().map(Arc::new).find(has_id)
            }
            (None, None) => None,
        };
        // A claim of Karpenter's own provider names a MachineSet's Machine, which is not gone.
        let foreign = with_id().filter(|it| it.why_foreign(&self.options.cluster).is_some());
        match read.or_else(|| foreign.cloned()).map(|it| self.identify(wanted, it)) {
            None | Some(Err(Error::NotFound)) => management.confirm_active().await?,
            Some(outcome) => return outcome,
        };
        Err(Error::NotFound)
    }
}

#[async_trait]
impl CloudProvider for ClusterApi {
    fn info(&self) -> ProviderInfo {
        let class = ClassKind::of::<ClusterAPINodeClass>();
        let mut info = ProviderInfo::new("cluster-api", &self.options.provider_id_prefix, class);
        // Nothing else replaces a standalone Machine whose Node has failed.
        for status in [ConditionStatus::False, ConditionStatus::Unknown] {
            info.repair_policies.push(RepairPolicy::new("Ready", status, Duration::from_mins(10)));
        }
        info.max_concurrent_calls = Some(32);
        info.idempotent().with_class_objects()
    }

    async fn instance_types(&self, context: &LaunchContext) -> Result<Catalogue, Error> {
        let cluster = self.management.active_cluster().await?;
        let (machines, selected) =
            (self.management.machines().await?, self.selected(context).await?);
        let (mut types, mut rejected, mut findings) = (Vec::new(), Vec::new(), Findings::default());
        let none_selected = selected.is_empty().then(|| {
            format!(
                "it selects no MachineDeployment of the Cluster {}; label one with {}, or correct \
                 scalableResourceSelector",
                self.options.cluster,
                keys::MEMBER
            )
        });
        findings.unusable.extend(none_selected.clone());
        for deployment in &selected {
            let name = deployment.meta.name.clone();
            let offered = match self.management.blueprint(deployment.clone()).await {
                Err(error) if error.is_outage() => return Err(error.into()),
                Err(error) => Err(error.to_string()),
                Ok(blueprint) => {
                    if blueprint.editable_bootstrap().is_none() {
                        findings.unedited.push(name.clone());
                    }
                    self.offer(&blueprint, (&cluster, &machines), context)
                }
            };
            let problem = match offered {
                Ok((instance_type, skew)) => {
                    types.push(instance_type);
                    skew
                }
                // A type that is rejected, unlike one that is absent, does not drift its nodes.
                Err(problem) => {
                    let problem = one_line(&problem, 600);
                    rejected.push((name.clone(), problem.clone()));
                    Some(problem)
                }
            };
            findings.unusable.extend(problem.map(|it| format!("{name}: {it}")));
        }
        if let Some((writer, class)) = self.classes.as_ref().zip(context.class.as_ref()) {
            writer.report(class, &findings).await;
        }
        let priced = selected.iter().filter(|it| it.meta.annotations.contains(keys::PRICE));
        let priced: BTreeSet<_> = priced.map(|it| it.meta.name.as_str()).collect();
        catalogue::scale_default_prices(&mut types, |name| priced.contains(name));
        let skew = (context.pool.as_ref()).and_then(|it| {
            drift::outdated(&cluster, machines.values().map(Arc::as_ref), &it.key())
        });
        match none_selected {
            Some(problem) => Err(Error::ClassNotReady(problem)),
            None => Ok(Catalogue::new(types).with_rejected(rejected).with_version_skew(skew)),
        }
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        self.launch(request).await
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        Ok(self.find(wanted).await?.1)
    }

    async fn list(&self, _: &str) -> Result<Vec<Instance>, Error> {
        let machines = self.management.machines().await?;
        let own: Vec<_> =
            machines.values().filter_map(|it| it.instance(&self.options).ok()).collect();
        // The Cluster's watch may not yet show the pause that came before the Machines went.
        if own.is_empty() {
            self.management.confirm_active().await?;
        } else {
            self.management.active_cluster().await?;
        }
        Ok(own)
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        let (machine, _) = self.find(wanted).await?;
        self.remove(&machine, wanted.reason == Some(DeleteReason::NotLaunched)).await
    }

    async fn drift(&self, context: &LaunchContext, claim: &Claim) -> Result<Option<String>, Error> {
        self.management.active_cluster().await?;
        let machines = self.management.machines().await?;
        let machine = machine::name(claim.instance_uid()).and_then(|name| machines.get(&name));
        let Some(machine) = machine else { return Ok(None) };
        let name = machine.meta.labels.get(keys::DEPLOYMENT);
        // The catalogue shows that a deployment is gone, or no longer selected.
        let selected = self.selected(context).await?;
        let Some(deployment) = selected.iter().find(|it| Some(it.meta.name.as_str()) == name)
        else {
            return Ok(None);
        };
        let is_open = context.may_update && machine.why_foreign(&self.options.cluster).is_none();
        if let Some(patch) = metadata::patch(machine, deployment).filter(|_| is_open) {
            self.management.confirm_active().await?;
            // A label that is refused must not keep an outdated machine from being replaced.
            let kind = self.management.machine_kind();
            if let Err(error) = kind.patch_metadata::<IgnoredAny>(&machine.meta, patch).await {
                tracing::warn!("{error}");
            }
        }
        // Until the control plane has been upgraded, a replacement could not join.
        let is_held = drift::version_skew(deployment, machines.values().map(Arc::as_ref)).is_some();
        let reason = drift::reason(machine, deployment, Timestamp::now());
        Ok(reason.filter(|_| !is_held).map(Into::into))
    }
}
