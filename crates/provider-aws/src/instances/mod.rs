//! Finds, lists and terminates instances.

mod batch;
mod instance;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use cloudprovider::{Error, InstanceRef, InstanceState, validate};
use parking_lot::Mutex;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tokio::time::Instant;

pub(crate) use self::instance::{Ec2Instance, PROVIDER_ID_PREFIX, is_instance_id, provider_id};
use self::{batch::Batches, instance::split_provider_id};
use crate::{
    client::{AwsError, Client, Items, filter},
    tags,
};

pub(crate) const NOT_FOUND: &str = "InvalidInstanceID.NotFound";
const LIVING: [&str; 5] = ["pending", "running", "stopping", "stopped", "shutting-down"];
/// Garbage collection lists more often, so only a process without it lists for this reason.
const MAX_LISTING_AGE: Duration = Duration::from_mins(5);

type Described = Result<Vec<Arc<Ec2Instance>>, AwsError>;

/// The instances of one cluster. Batches are by zone, because one zone's outage fails every request
/// that names an instance there.
pub(crate) struct Instances {
    client: Arc<Client>,
    cluster_name: String,
    by_id: Batches<Described>,
    by_claim: Batches<Described>,
    /// A failure comes with the size of its batch.
    terminations: Batches<Result<(), (AwsError, usize)>>,
    /// The last listing and what has been described or launched since. Nothing is deleted on its evidence.
    known: Mutex<HashMap<String, Arc<Ec2Instance>>>,
    listed: tokio::sync::Mutex<Option<Instant>>,
}

impl Instances {
    pub(crate) fn new(client: Arc<Client>, cluster_name: &str) -> Self {
        Self {
            client,
            cluster_name: cluster_name.into(),
            by_id: Batches::default(),
            by_claim: Batches::default(),
            terminations: Batches::default(),
            known: Mutex::default(),
            listed: tokio::sync::Mutex::default(),
        }
    }

    /// The instances that Joiner or Karpenter has launched under the cluster's name.
    pub(crate) async fn list(&self) -> Described {
        let mut listed = self.listed.lock().await;
        self.list_at(&mut listed).await
    }

    async fn list_at(&self, listed: &mut Option<Instant>) -> Described {
        *listed = Some(Instant::now());
        let filters = [
            filter(&format!("tag:{}", tags::CLUSTER_NAME), [&self.cluster_name]),
            filter("tag-key", [tags::POOL]),
            filter("instance-state-name", LIVING),
        ];
        let all = describe(&self.client, json!({ "Filter": filters, "MaxResults": 1000 })).await?;
        *self.known.lock() = all.iter().map(|it| (it.instance_id.clone(), it.clone())).collect();
        Ok(all)
    }

    /// Lists again if the last listing is old. After a failure, what is known must do.
    pub(crate) async fn refresh(&self) {
        // A listing that is under way may be slow, and nobody needs to wait for it.
        let Ok(mut listed) = self.listed.try_lock() else { return };
        if listed.is_none_or(|at| at.elapsed() > MAX_LISTING_AGE)
            && let Err(error) = self.list_at(&mut listed).await
        {
            tracing::warn!("{error}");
        }
    }

    /// Saves describing a new instance for its tags, its drift and its notices.
    pub(crate) fn remember(&self, instance: Ec2Instance) {
        self.known.lock().insert(instance.instance_id.clone(), Arc::new(instance));
    }

    /// The instance as it was last described, which may be minutes ago. `zone` may be empty.
    pub(crate) async fn recall(
        &self,
        zone: &str,
        id: &str,
    ) -> Result<Option<Arc<Ec2Instance>>, AwsError> {
        let known = self.known.lock().get(id).cloned();
        if known.is_some() { Ok(known) } else { self.read(zone, id).await }
    }

    /// The provider IDs of the instances that are known to run in a capacity reservation.
    pub(crate) fn in_reservation(&self, id: &str) -> Vec<String> {
        let known = self.known.lock();
        known
            .values()
            .filter(|it| it.reservation() == Some(id))
            .map(|it| it.provider_id())
            .collect()
    }

    /// The instance as it is now, even if it is terminated.
    pub(crate) async fn read(
        &self,
        zone: &str,
        id: &str,
    ) -> Result<Option<Arc<Ec2Instance>>, AwsError> {
        let client = self.client.clone();
        let send = move |ids: BTreeSet<String>| async move {
            match describe(&client, json!({ "InstanceId": ids })).await {
                // A filter passes over unknown IDs, but needs every zone to answer.
                Err(error) if error.is(NOT_FOUND) && ids.len() > 1 => {
                    describe(&client, json!({ "Filter": [filter("instance-id", ids)] })).await
                }
                Err(error) if error.is(NOT_FOUND) => Ok(Vec::new()),
                outcome => outcome,
            }
        };
        let all = self.by_id.join(zone, id, send).await?;
        let found = all.into_iter().find(|it| it.instance_id == id);
        self.known.lock().extend(found.clone().map(|it| (id.to_owned(), it)));
        Ok(found)
    }

    /// The zone and the instance ID of a provider ID that this region can answer for.
    pub(crate) fn locate<'a>(&self, provider_id: &'a str) -> Result<(&'a str, &'a str), Error> {
        let region = self.client.region();
        split_provider_id(provider_id).filter(|it| it.0.starts_with(region)).ok_or_else(|| {
            Error::other(format!(
                "the provider ID {provider_id:?} names no EC2 instance in {region}"
            ))
        })
    }

    pub(crate) async fn get(&self, wanted: &InstanceRef) -> Result<Arc<Ec2Instance>, Error> {
        let mut found = match (&wanted.provider_id, &wanted.claim_uid) {
            (Some(id), _) => {
                let (zone, id) = self.locate(id)?;
                Vec::from_iter(self.read(zone, id).await?)
            }
            (None, Some(uid)) => self.of_claim(uid).await?,
            (None, None) => Vec::new(),
        };
        found.retain(|it| !it.is_gone());
        let rank = |it: &Arc<Ec2Instance>| {
            (!wanted.matches(&it.to_instance()), it.state() == InstanceState::Terminating)
        };
        let found = found.into_iter().min_by_key(rank).ok_or(Error::NotFound)?;
        if wanted.provider_id.as_ref().is_some_and(|id| *id != found.provider_id()) {
            let id = found.provider_id();
            return Err(Error::other(format!("the instance is in another zone: {id}")));
        }
        validate::owned(wanted, found.to_instance()).map(|_| found)
    }

    async fn of_claim(&self, uid: &str) -> Described {
        let client = self.client.clone();
        let send = move |uids: BTreeSet<String>| async move {
            let tag = filter(&format!("tag:{}", tags::CLAIM_UID), uids);
            describe(&client, json!({ "Filter": [tag], "MaxResults": 1000 })).await
        };
        let mut found = self.by_claim.join("", uid, send).await?;
        found.retain(|it| it.tag_set.get(tags::CLAIM_UID) == Some(uid));
        Ok(found)
    }

    pub(crate) async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        let instance = self.get(wanted).await?;
        let (id, name) = (&instance.instance_id, &self.cluster_name);
        // The stock policy says the same, but a role may allow more.
        if instance.tag_set.get(&tags::owner(name)) != Some("owned")
            || instance.tag_set.get(tags::POOL).is_none()
        {
            return Err(Error::other(format!(
                "{id} was not launched for a pool of the cluster {name}, so it is left alone"
            )));
        }
        if instance.state() == InstanceState::Terminating {
            return Ok(());
        }
        let client = self.client.clone();
        let send = move |ids: BTreeSet<String>| async move {
            terminate(&client, json!(ids)).await.map_err(|error| (error, ids.len()))
        };
        Ok(match self.terminations.join(instance.zone(), id, send).await {
            // One instance that is protected or not yet visible fails them all.
            Err((error, 2..)) if !error.is_outage() => terminate(&self.client, json!([id])).await,
            outcome => outcome.map_err(|it| it.0),
        }?)
    }
}

async fn terminate(client: &Client, ids: Value) -> Result<(), AwsError> {
    client.ec2::<IgnoredAny>("TerminateInstances", &json!({ "InstanceId": ids })).await.map(drop)
}

async fn describe(client: &Client, input: Value) -> Described {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Page {
        #[serde(default)]
        reservation_set: Items<Reservation>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Reservation {
        #[serde(default)]
        instances_set: Items<Ec2Instance>,
    }
    let pages: Vec<Page> = client.ec2_pages("DescribeInstances", input).await?;
    let reservations = pages.into_iter().flat_map(|it| it.reservation_set);
    Ok(reservations.flat_map(|it| it.instances_set).map(Arc::new).collect())
}
