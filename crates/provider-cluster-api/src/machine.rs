//! What a Machine records about its launch, and which instance it is.

use cloudprovider::{Instance, InstanceState, OfferingId};
use lifecycle_api::keys::CLUSTER_ID;
use lifecycle_core::{Labels, Taint, names};
use serde::{Deserialize, Serialize};

use crate::{
    ClusterApiError, ClusterApiOptions, keys,
    objects::{Machine, Source},
};

/// The annotation `joiner/launch`. A launch is resumed from it alone, because the deployment may
/// have changed since, and the next request may name another offering.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launch {
    pub(crate) offering: OfferingId,
    pub(crate) source: Source,
    pub(crate) labels: Labels,
    pub(crate) taints: Vec<Taint>,
}

/// The name of a claim's Machine, unless no Machine can have it.
pub(crate) fn name(claim_uid: &str) -> Option<String> {
    // Most infrastructure providers make it the host name, which must fit into a label.
    Some(format!("joiner-{claim_uid}"))
        .filter(|it| names::is_object_name(it) && names::is_label_value(it))
}

impl Machine {
    pub(crate) fn launch(&self) -> Option<Launch> {
        serde_json::from_str(self.meta.annotations.get(keys::LAUNCH)?).ok()
    }

    /// Why Joiner must not touch it, if it must not.
    pub(crate) fn why_foreign(&self, cluster: &str) -> Option<String> {
        let meta = &self.meta;
        let own_name = meta.labels.get(keys::CLAIM_UID).and_then(name);
        if let Some(owner) = meta.owners.iter().find(|it| it.controller == Some(true)) {
            Some(format!("belongs to the {} {}", owner.kind, owner.name))
        } else if meta.labels.contains(keys::CONTROL_PLANE) {
            Some("belongs to the control plane".into())
        } else if self.spec.cluster_name != cluster {
            Some(format!("belongs to the Cluster {}", self.spec.cluster_name))
        } else if own_name.as_ref() != Some(&meta.name) || !meta.annotations.contains(CLUSTER_ID) {
            Some("was not made by Joiner".into())
        } else {
            None
        }
    }

    /// Its instance, if the Machine is Joiner's.
    pub(crate) fn instance(
        &self,
        options: &ClusterApiOptions,
    ) -> Result<Instance, ClusterApiError> {
        let Self { meta, spec, .. } = self;
        if let Some(why) = self.why_foreign(&options.cluster) {
            let name = &meta.name;
            return Err(ClusterApiError::new(format!(
                "the Machine {name} {why}, so Joiner leaves it alone; remove it through Cluster API"
            )));
        }
        // A Machine with an ID that Joiner would refuse must still be deleted when its claim times out.
        let has_id = spec.provider_id.starts_with(&options.provider_id_prefix);
        let mut instance = Instance::default();
        instance.provider_id = if has_id { spec.provider_id.clone() } else { String::new() };
        instance.cluster_id = meta.annotations.get(CLUSTER_ID).map(Into::into);
        instance.claim_uid = meta.labels.get(keys::CLAIM_UID).map(Into::into);
        instance.state = match (meta.is_deleting(), has_id) {
            (true, _) => InstanceState::Terminating,
            (false, true) => InstanceState::Running,
            (false, false) => InstanceState::Creating,
        };
        if let Some(Launch { offering, .. }) = self.launch() {
            (instance.instance_type, instance.zone) = (offering.instance_type, offering.zone);
            instance.capacity_type = offering.capacity_type;
        }
        instance.annotations.set(keys::MACHINE, format!("{}/{}", meta.namespace, meta.name));
        if instance.state == InstanceState::Creating {
            let step = self.waits_for().map(|it| format!("; {it}")).unwrap_or_default();
            instance.progress = Some(format!("the Machine {} has no provider ID{step}", meta.name));
        }
        Ok(instance)
    }
}

/// Fails if some of `machines` have a provider ID, and none has one with `prefix`.
pub(crate) fn check_prefix<'a>(
    prefix: &str,
    machines: impl IntoIterator<Item = &'a Machine>,
) -> Result<(), ClusterApiError> {
    let known: Vec<_> = machines.into_iter().filter(|it| !it.spec.provider_id.is_empty()).collect();
    match known.first() {
        Some(first) if !known.iter().any(|it| it.spec.provider_id.starts_with(prefix)) => {
            Err(ClusterApiError::new(format!(
                "the Machine {} has the provider ID {:?}, which does not start with {prefix:?}; \
                 correct --cluster-api-provider-id-prefix",
                first.meta.name, first.spec.provider_id
            )))
        }
        _ => Ok(()),
    }
}
