//! Answers the controllers.

use std::time::Duration;

use async_trait::async_trait;
use cloudprovider::{
    Catalogue, ClassKind, CloudProvider, CreateRequest, Error, Instance, InstanceRef, Interruption,
    InterruptionMessage, LaunchContext, Leader, ProviderInfo, RepairPolicy,
};
use lifecycle_api::Claim;
use lifecycle_core::{ConditionStatus, Labels};

use crate::{
    Aws, EC2NodeClass,
    class::{Placement, keys},
    instances::{Ec2Instance, PROVIDER_ID_PREFIX},
};

/// The conditions of the kubelet and of EKS's node monitoring agent, and the minutes that Karpenter
/// tolerates them.
const UNHEALTHY: [(&str, ConditionStatus, u64); 7] = [
    ("Ready", ConditionStatus::False, 30),
    ("Ready", ConditionStatus::Unknown, 30),
    ("AcceleratedHardwareReady", ConditionStatus::False, 10),
    ("ContainerRuntimeReady", ConditionStatus::False, 30),
    ("KernelReady", ConditionStatus::False, 30),
    ("NetworkingReady", ConditionStatus::False, 30),
    ("StorageReady", ConditionStatus::False, 30),
];

fn placement(instance: &Ec2Instance) -> Placement {
    Placement {
        subnet_id: instance.subnet_id.clone(),
        security_group_ids: instance.security_groups().map(Into::into).collect(),
        image_id: instance.image_id.clone(),
        reservation_id: instance.reservation().map(Into::into),
    }
}

#[async_trait]
impl CloudProvider for Aws {
    fn info(&self) -> ProviderInfo {
        let mut info =
            ProviderInfo::new("aws", PROVIDER_ID_PREFIX, ClassKind::of::<EC2NodeClass>());
        let policy =
            |(kind, status, minutes)| RepairPolicy::new(kind, status, Duration::from_mins(minutes));
        info.repair_policies = UNHEALTHY.map(policy).into();
        // At CreateFleet's rate, the last of these waits for 20 seconds.
        info.max_concurrent_calls = Some(100);
        info.max_types_per_create = 60;
        info.visibility_delay = Duration::from_mins(5);
        info.reports_interruptions = true;
        info.has_interruption_queue = self.queue.is_some();
        let labels =
            [keys::RESERVATION_ID, keys::RESERVATION_TYPE, keys::RESERVATION_INTERRUPTIBLE];
        info.reservation_labels = Some(labels.map(Into::into).into());
        info.with_class_objects()
    }

    async fn instance_types(&self, context: &LaunchContext) -> Result<Catalogue, Error> {
        self.classes.catalogue(context).await
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        self.launch(request).await
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        Ok(self.instances.get(wanted).await?.to_instance())
    }

    async fn list(&self, _: &str) -> Result<Vec<Instance>, Error> {
        Ok(self.instances.list().await?.iter().map(|it| it.to_instance()).collect())
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        self.instances.delete(wanted).await
    }

    fn launch_annotations(&self, context: &LaunchContext) -> Labels {
        self.classes.launch_annotations(context)
    }

    async fn drift(&self, context: &LaunchContext, claim: &Claim) -> Result<Option<String>, Error> {
        let Some(provider_id) = claim.provider_id() else { return Ok(None) };
        let (zone, id) = self.instances.locate(provider_id)?;
        let judge = async |instance: Option<std::sync::Arc<Ec2Instance>>| match instance
            .filter(|it| !it.is_gone())
        {
            Some(it) => self.classes.drift(context, claim, &placement(&it)).await,
            None => Ok(None),
        };
        self.instances.refresh().await;
        let mut reason = judge(self.instances.recall(zone, id).await?).await?;
        // These two can change while an instance runs.
        if matches!(reason, Some("SecurityGroupDrift" | "CapacityReservationDrift")) {
            reason = judge(self.instances.read(zone, id).await?).await?;
        }
        Ok(reason.map(Into::into))
    }

    async fn interruptions(&self, _: &str) -> Result<Vec<Interruption>, Error> {
        self.standing_notices().await
    }

    async fn receive_interruptions(&self, _: &str) -> Result<Vec<InterruptionMessage>, Error> {
        self.receive().await
    }

    async fn acknowledge_interruption(&self, receipt: &str) -> Result<(), Error> {
        self.acknowledge(receipt).await
    }

    async fn run_on_leader(&self, leader: &dyn Leader) -> Result<(), Error> {
        tokio::select! {
            biased;
            outcome = self.classes.run(leader) => outcome,
            never = self.keep_tagging(leader) => match never {},
        }
    }
}
