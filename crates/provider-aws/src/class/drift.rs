//! Whether an instance still is what its class would launch.

use std::collections::BTreeSet;

use cloudprovider::{Error, LaunchContext};
use lifecycle_api::Claim;
use lifecycle_core::{Labels, names};

use super::{
    Classes, Spec, hash,
    selectors::uncounted,
    status::{Status, image_for},
};

/// What EC2 says about an instance.
#[derive(Debug, Clone, Default)]
pub(crate) struct Placement {
    pub(crate) subnet_id: String,
    pub(crate) security_group_ids: Vec<String>,
    pub(crate) image_id: String,
    pub(crate) reservation_id: Option<String>,
}

/// `labels` are those of the instance's type. What EC2 has left out of its answer is no drift.
fn reason(found: &Status, labels: &Labels, it: &Placement) -> Option<&'static str> {
    let groups: BTreeSet<_> = found.security_groups.iter().map(|group| &group.id).collect();
    let is_selected = |id: &str| found.capacity_reservations.iter().any(|held| held.id == id);
    let has_image = image_for(&found.amis, labels).is_some_and(|image| image.id == it.image_id);
    let has_groups = groups == it.security_group_ids.iter().collect();
    let has_subnet = found.subnets.iter().any(|subnet| subnet.id == it.subnet_id);
    let rules = [
        (has_image || it.image_id.is_empty(), "AMIDrift"),
        (has_groups || it.security_group_ids.is_empty(), "SecurityGroupDrift"),
        (has_subnet || it.subnet_id.is_empty(), "SubnetDrift"),
        (it.reservation_id.as_deref().is_none_or(is_selected), "CapacityReservationDrift"),
    ];
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, reason)| reason)
}

impl Classes {
    /// Fails for a class that cannot be used, because nothing could replace its nodes.
    pub(crate) async fn drift(
        &self,
        context: &LaunchContext,
        claim: &Claim,
        instance: &Placement,
    ) -> Result<Option<&'static str>, Error> {
        let Some(class) = &context.class else { return Ok(None) };
        let spec = Spec::read(&class.spec)?;
        let wanted = match hash::of_current_spec(class) {
            Some(stored) => stored.into(),
            // The question comes as soon as the spec is edited, which is before the reconciler's write.
            None => hash::wanted(class, &hash::compute(&spec, &self.ca_bundle().await?)).to_owned(),
        };
        if hash::stored(&claim.meta.annotations).is_some_and(|held| held != wanted) {
            return Ok(Some("NodeClassDrift"));
        }
        let mut found = self.found(class, &spec).await?;
        let mut instance = instance.clone();
        // An on-demand instance may land in an open reservation that no class selects.
        let is_reserved =
            claim.meta.labels.get(lifecycle_api::keys::CAPACITY_TYPE) == Some("reserved");
        instance.reservation_id.take_if(|_| !is_reserved || !self.settings.reserved_capacity);
        if instance.reservation_id.is_some() {
            found.capacity_reservations.extend(uncounted(self.stock(&spec).await?));
        }
        let (region, name) = (self.region().await?, claim.meta.labels.get(names::INSTANCE_TYPE));
        let Some(hardware) = name.and_then(|name| region.get(name)) else {
            return Err(Error::other("EC2 does not list the claim's instance type"));
        };
        Ok(reason(&found, &hardware.labels, &instance))
    }
}
