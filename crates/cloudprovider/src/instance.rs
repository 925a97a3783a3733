//! A machine in the cloud, and how one is named.

use lifecycle_api::{Claim, OfferingId};
use lifecycle_core::{Labels, Resources};

use crate::Error;

/// A machine in the cloud.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Instance {
    /// What its Node has in `spec.providerID`. It may be empty while the instance is creating.
    pub provider_id: String,
    /// The cluster that it was made for. `None` if it was made before Joiner.
    pub cluster_id: Option<String>,
    /// The claim that it was made for. `None` if it was made before Joiner.
    pub claim_uid: Option<String>,
    /// Its lifecycle state.
    pub state: InstanceState,
    /// The name of its type.
    pub instance_type: String,
    /// Its zone.
    pub zone: String,
    /// `on-demand`, `spot` or `reserved`.
    pub capacity_type: String,
    /// The capacity reservation that it runs in.
    pub reservation_id: Option<String>,
    /// In the reply to create, the offerings that had run out before this one was launched.
    pub sold_out: Vec<OfferingId>,
    /// The image that it runs.
    pub image_id: Option<String>,
    /// Labels for its claim and Node, beyond those of its type and offering.
    pub labels: Labels,
    /// Annotations for its claim and Node.
    pub annotations: Labels,
    /// Amounts in which its capacity differs from its type's.
    pub capacity: Resources,
    /// What it waits for while it is creating. The claim's `Launched` condition shows this.
    pub progress: Option<String>,
    /// The field that is not valid, if any. Garbage collection leaves such an instance alone.
    pub problem: Option<String>,
    /// What was wrong with each optional value that has been left out.
    pub dropped: Vec<String>,
}

impl Instance {
    /// The offering that it was launched from.
    pub fn offering(&self) -> OfferingId {
        OfferingId::new(&self.instance_type, &self.zone, &self.capacity_type)
            .in_reservation(self.reservation_id.as_deref())
    }
}

/// The lifecycle state of an instance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum InstanceState {
    /// It is being made. While it has no provider ID, create is called again to resume it.
    Creating,
    /// It runs.
    #[default]
    Running,
    /// It is being deleted.
    Terminating,
    /// It exists, in a state that Joiner does not know, such as stopped.
    Unknown,
}

/// Names an instance by its provider ID, its claim's UID or both, within one cluster.
///
/// Accounts are shared and machine IDs are reused, so a provider must test what it finds with
/// [`matches`](Self::matches).
#[derive(Debug, Clone, Eq)]
#[non_exhaustive]
pub struct InstanceRef {
    /// The cluster that asks.
    pub cluster_id: String,
    /// The provider ID, if it is known.
    pub provider_id: Option<String>,
    /// The UID of the claim that the instance was made for, if it is known.
    pub claim_uid: Option<String>,
    /// In a call of [`delete`](crate::CloudProvider::delete), why the instance goes.
    pub reason: Option<DeleteReason>,
    /// How to tell that the instance is gone, and not merely under another cluster ID.
    pub cluster_check: ClusterCheck,
}

/// Why an instance is deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub enum DeleteReason {
    /// It was still being created when the launch timed out.
    NotLaunched,
    /// Its Node had not registered when the time for that ended.
    NotRegistered,
    /// Its Node had not initialized when the time for that ended.
    NotInitialized,
    /// Its Node had a condition that a repair policy names.
    Unhealthy,
    /// The provider has reported an interruption of it.
    Interrupted,
    /// It no longer matches its pool or its node class.
    Drifted,
    /// It has outlived its expiry time.
    Expired,
    /// Its node runs no workload pods.
    Empty,
    /// Its pods fit on cheaper nodes.
    Underutilized,
    /// A user asked for its replacement.
    Requested,
    /// Its pool is above a limit that it enforces.
    OverLimit,
    /// It has no claim.
    Orphaned,
    /// Its claim or its Node was deleted for any other reason, for example by a user.
    Deleted,
}

/// Where to look for the claim's UID under another cluster ID before "not found" is believed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ClusterCheck {
    /// In the reply and in the listing, because the cluster ID of the launch was not recorded.
    Listing,
    /// Only in the reply, because the cluster ID of the launch is known.
    Reply,
    /// Nowhere, because the claim is a copy that has not adopted the instance.
    Skip,
    /// A restored claim records this other cluster ID, so "not found" is never believed.
    Differs(String),
}

/// Two references are equal if they name the same instance.
impl PartialEq for InstanceRef {
    fn eq(&self, other: &Self) -> bool {
        (&self.cluster_id, &self.provider_id, &self.claim_uid)
            == (&other.cluster_id, &other.provider_id, &other.claim_uid)
    }
}

impl InstanceRef {
    /// Names an instance by what is known of it. With neither ID it matches nothing.
    pub fn new(cluster_id: &str, provider_id: Option<&str>, claim_uid: Option<&str>) -> Self {
        let known = |id: Option<&str>| id.filter(|id| !id.is_empty()).map(String::from);
        Self {
            cluster_id: cluster_id.into(),
            provider_id: known(provider_id),
            claim_uid: known(claim_uid),
            reason: None,
            cluster_check: ClusterCheck::Listing,
        }
    }

    /// Names the instance of `claim`.
    pub fn of_claim(cluster_id: &str, claim: &Claim) -> Self {
        Self::new(cluster_id, claim.provider_id(), Some(claim.instance_uid()))
    }

    /// Says why the instance is deleted.
    pub fn because(self, reason: DeleteReason) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Whether `instance` is the one named. Another cluster's or another claim's never is. One
    /// that carries neither ID is matched by its provider ID alone.
    pub fn matches(&self, instance: &Instance) -> bool {
        let same_claim =
            self.claim_uid.as_ref().zip(instance.claim_uid.as_ref()).map(|(a, b)| a == b);
        instance.cluster_id.as_ref().is_none_or(|cluster| *cluster == self.cluster_id)
            && match &self.provider_id {
                Some(id) => *id == instance.provider_id && same_claim != Some(false),
                None => same_claim == Some(true),
            }
    }

    /// Fails if `instance` has the claim's UID and another cluster's ID. That instance must not be
    /// touched, and must not be taken for gone either.
    pub fn check_cluster(&self, instance: &Instance) -> Result<(), Error> {
        let is_its = self.claim_uid.is_some() && self.claim_uid == instance.claim_uid;
        match &instance.cluster_id {
            Some(other) if is_its && *other != self.cluster_id => {
                self.refuse_cluster(&instance.provider_id, other)
            }
            _ => Ok(()),
        }
    }

    /// The error for a claim whose instance was launched under the cluster ID `other`.
    pub fn refuse_cluster(&self, provider_id: &str, other: &str) -> Result<(), Error> {
        if self.cluster_check == ClusterCheck::Skip {
            return Ok(());
        }
        Err(Error::other(format!(
            "the claim's instance {provider_id:?} has the cluster ID {other:?}, not {:?}, so it is \
             left alone; if it is this cluster's, run with --cluster-id={other}",
            self.cluster_id
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_own_instance_matches() {
        let instance = |cluster: Option<&str>, claim: Option<&str>| Instance {
            provider_id: "id".into(),
            cluster_id: cluster.map(Into::into),
            claim_uid: claim.map(Into::into),
            ..Instance::default()
        };
        let (ours, old) = (instance(Some("c"), Some("u")), instance(None, None));
        for (id, uid, instance, expected) in [
            (Some("id"), Some("u"), &ours, true),
            (Some("id"), None, &ours, true),
            (None, Some("u"), &ours, true),
            (Some("id"), Some("other"), &ours, false),
            (Some("other"), Some("u"), &ours, false),
            (Some("id"), Some("u"), &instance(Some("other"), Some("u")), false),
            (Some("id"), Some("u"), &old, true),
            (None, Some("u"), &old, false),
            (Some(""), None, &Instance::default(), false),
        ] {
            let named = InstanceRef::new("c", id, uid);
            assert_eq!(named.matches(instance), expected, "{named:?} {instance:?}");
        }
    }
}
