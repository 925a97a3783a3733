//! Machines made by a script.
//!
//! Joiner runs `COMMAND VERB` with JSON on standard input, and reads JSON from standard output.
//! The verbs are `info`, `instance-types`, `create`, `get`, `list`, `delete` and `interruptions`;
//! `docs/exec-protocol.md` in the repository describes them.

mod class;
mod definition;
mod environment;
mod json;
mod process;
mod reply;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
use cloudprovider::{
    Catalogue, CloudProvider, CreateRequest, Error, Instance, InstanceRef, Interruption,
    LaunchContext, ProviderInfo, digest::digest, validate,
};
use lifecycle_api::{Claim, NodeClass};
use lifecycle_core::Labels;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use self::process::{Script, Verb};
pub use self::{
    class::{ExecNodeClass, ExecNodeClassSpec},
    definition::DEF,
};

const PROTOCOL: u32 = 1;
/// Claim annotation: the hash of the class spec that its instance was made from.
const CLASS_HASH: &str = "joiner.internal/class-hash";
const MAX_CALLS: usize = 16;
const CATALOGUE_LIFETIME: Duration = Duration::from_secs(30);

/// A provider that leaves the work to a script.
pub struct Exec {
    script: Script,
    info: ProviderInfo,
    zone_keys: Vec<String>,
    /// Catalogues, keyed by the input of `instance-types` so that an edit of the class is seen at
    /// once.
    catalogues: Mutex<HashMap<String, Arc<Cached>>>,
}

struct Cached {
    since: Instant,
    catalogue: tokio::sync::OnceCell<Catalogue>,
}

impl Exec {
    /// Asks `command` for its `info`. A call that takes longer than `timeout`, or is cancelled,
    /// is killed with its process group.
    pub async fn connect(
        command: PathBuf,
        timeout: Duration,
        cluster_id: &str,
    ) -> Result<Self, Error> {
        let script = Script::new(command, timeout);
        let input = json!({"clusterID": cluster_id, "protocol": PROTOCOL});
        let (mut info, zone_keys) =
            script.call(Verb::Info, &input, Instant::now(), reply::info).await?;
        (info.call_timeout, info.max_concurrent_calls) = (timeout, Some(MAX_CALLS));
        Ok(Self { script, info, zone_keys, catalogues: Mutex::default() })
    }

    async fn find(&self, wanted: &InstanceRef, began: Instant) -> Result<Instance, Error> {
        self.info.check(wanted)?;
        if wanted.provider_id.is_none() && wanted.claim_uid.is_none() {
            return Err(Error::NotFound);
        }
        // Delete and create act on this answer, so it is checked here and not only by the caller.
        let read = |found| reply::one_instance(&found, wanted, &self.info);
        validate::owned(wanted, self.script.call(Verb::Get, &reference(wanted), began, read).await?)
    }

    async fn find_or_create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        // Get and create share one timeout, because launch waits only that long after an unknown
        // outcome.
        let began = Instant::now();
        if request.previous_attempt.is_some() {
            match self.find(&request.earlier_instance(), began).await {
                Ok(found) if !found.provider_id.is_empty() => return Ok(found),
                Ok(_) | Err(Error::NotFound) => {}
                Err(error) => return Err(error),
            }
        }
        let read = |made| reply::one_instance(&made, &request.earlier_instance(), &self.info);
        self.script.call(Verb::Create, &create_input(request), began, read).await
    }
}

/// Reads text that has the form of a reply to `instance-types`. Its values are not validated.
pub fn parse_instance_types(json: &str) -> Result<Catalogue, String> {
    serde_json::from_str(json).map(reply::catalogue).map_err(|error| error.to_string())
}

fn spec(class: &NodeClass) -> Value {
    let mut spec = if class.spec.is_null() { json!({}) } else { class.spec.clone() };
    // Sort the keys, because an embedding program may have turned on serde_json's `preserve_order`.
    spec.sort_all_objects();
    spec
}

fn class_hash(template: &LaunchContext) -> Option<String> {
    template.class.as_deref().map(|class| digest(&spec(class).to_string()))
}

fn context(template: &LaunchContext) -> Value {
    let class = template.class.as_deref();
    json!({
        "clusterID": template.cluster_id,
        "pool": template.pool.as_ref().map(|pool| &pool.meta.name),
        "nodeClass": class.map(|class| json!({"name": class.meta.name, "spec": spec(class)})),
    })
}

fn create_input(request: &CreateRequest) -> Value {
    let CreateRequest { claim, offering, .. } = request;
    let mut input = context(&request.template);
    input["claimUID"] = json!(claim.meta.uid);
    input["claimName"] = json!(claim.meta.name);
    input["instanceType"] = json!(offering.instance_type);
    input["zone"] = json!(offering.zone);
    input["capacityType"] = json!(offering.capacity_type);
    input["requests"] = json!(claim.spec.requests);
    input["registerLabels"] = json!(request.register_labels);
    input["registerTaints"] = json!(request.register_taints);
    if let Some(reservation) = &offering.reservation_id {
        input["reservationID"] = json!(reservation);
    }
    if !request.alternatives.is_empty() {
        input["alternatives"] = json!(request.alternatives);
    }
    if let Some(kubelet) = &claim.spec.kubelet {
        input["kubelet"] = json!(kubelet);
    }
    input
}

fn reference(wanted: &InstanceRef) -> Value {
    let ids = [
        ("clusterID", Some(&wanted.cluster_id)),
        ("providerID", wanted.provider_id.as_ref()),
        ("claimUID", wanted.claim_uid.as_ref()),
    ];
    ids.into_iter().filter_map(|(key, id)| Some((key, id?.as_str()))).collect()
}

#[async_trait]
impl CloudProvider for Exec {
    fn info(&self) -> ProviderInfo {
        self.info.clone()
    }

    async fn instance_types(&self, template: &LaunchContext) -> Result<Catalogue, Error> {
        let (input, began) = (context(template), Instant::now());
        let cached = {
            let mut all = self.catalogues.lock();
            all.retain(|_, cached| cached.since.elapsed() < CATALOGUE_LIFETIME);
            let empty = || Arc::new(Cached { since: began, catalogue: Default::default() });
            all.entry(input.to_string()).or_insert_with(empty).clone()
        };
        let read = |types| Ok(reply::catalogue(types).with_zone_keys(self.zone_keys.clone()));
        let ask = || self.script.call(Verb::InstanceTypes, &input, began, read);
        let catalogue = cached.catalogue.get_or_try_init(ask).await?;
        // Stock changes with every launch and deletion, which another process may make.
        if catalogue.choices().any(|it| it.offering.remaining.is_some()) {
            self.catalogues.lock().remove(&input.to_string());
        }
        Ok(catalogue.clone())
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let result = self.find_or_create(request).await;
        if result.as_ref().is_err_and(Error::is_shortage) {
            self.catalogues.lock().clear();
        }
        result
    }

    fn launch_annotations(&self, template: &LaunchContext) -> Labels {
        class_hash(template).map(|hash| (CLASS_HASH, hash)).into_iter().collect()
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.find(wanted, Instant::now()).await
    }

    async fn list(&self, cluster_id: &str) -> Result<Vec<Instance>, Error> {
        let input = json!({"clusterID": cluster_id});
        let read = |entries| Ok(reply::listing(entries));
        self.script.call(Verb::List, &input, Instant::now(), read).await
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        let began = Instant::now();
        let found = self.find(wanted, began).await?;
        let (id, uid) = (Some(found.provider_id.as_str()), found.claim_uid.as_deref());
        let mut input = reference(&InstanceRef::new(&wanted.cluster_id, id, uid));
        if let Some(reason) = wanted.reason {
            input["reason"] = json!(reason);
        }
        self.script.call(Verb::Delete, &input, began, |_: Map<String, Value>| Ok(())).await
    }

    async fn interruptions(&self, cluster_id: &str) -> Result<Vec<Interruption>, Error> {
        let input = json!({"clusterID": cluster_id});
        self.script.call(Verb::Interruptions, &input, Instant::now(), Ok).await
    }

    async fn drift(
        &self,
        template: &LaunchContext,
        claim: &Claim,
    ) -> Result<Option<String>, Error> {
        let hashes = claim.meta.annotations.get(CLASS_HASH).zip(class_hash(template));
        Ok(hashes.filter(|(then, now)| then != now).map(|_| "NodeClassDrifted".into()))
    }
}
