//! A provider for a fixed inventory of bare-metal hosts.
//!
//! No host is ever created or destroyed. A host is assigned to a claim by writing `<host>.json`
//! into a folder that the network boot server reads: a host with a file installs itself and joins
//! the cluster, and one without is wiped.

mod class;
mod definition;

use std::{fs, io, path::PathBuf};

use cloudprovider::{
    Catalogue, ClassKind, CloudProvider, CreateRequest, Error, Instance, InstanceRef, InstanceType,
    LaunchContext, Offering, ProviderInfo, async_trait,
};
use serde::Deserialize;
use serde_json::json;

pub use self::{
    class::{Metal, MetalSpec},
    definition::DEF,
};

const PREFIX: &str = "metal://";
/// Each model with its CPUs, its memory and its cost per hour.
const MODELS: [(&str, u32, &str, f64); 2] = [("r350", 8, "64Gi", 0.1), ("r760", 64, "512Gi", 0.6)];
/// Each host with its model.
const HOSTS: [(&str, &str); 4] =
    [("rack1-01", "r350"), ("rack1-02", "r350"), ("rack2-01", "r760"), ("rack2-02", "r760")];

/// The hosts, and the folder that records their assignments.
pub struct BareMetal {
    folder: PathBuf,
}

#[derive(Deserialize)]
struct Assignment {
    cluster: String,
    claim: String,
}

impl BareMetal {
    /// Keeps its records in `folder`, which must exist.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    fn file(&self, provider_id: &str) -> PathBuf {
        self.folder.join(format!("{}.json", provider_id.trim_start_matches(PREFIX)))
    }

    /// Runs `work` on the assigned hosts, under a lock that excludes other calls and processes. A
    /// missing folder is an error, because it does not mean that every host is free.
    fn locked<T>(&self, work: impl FnOnce(Vec<Instance>) -> io::Result<T>) -> Result<T, Error> {
        let run = || {
            let lock = fs::File::create(self.folder.join("lock"))?;
            lock.lock()?;
            let assigned =
                HOSTS.iter().filter_map(|(host, model)| self.assigned(host, model).transpose());
            work(assigned.collect::<io::Result<_>>()?)
        };
        run().map_err(|error| Error::other(format!("{}: {error}", self.folder.display())))
    }

    fn assigned(&self, host: &str, model: &str) -> io::Result<Option<Instance>> {
        let mut instance = Instance::default();
        instance.provider_id = format!("{PREFIX}{host}");
        let assignment: Assignment = match fs::read(self.file(&instance.provider_id)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => serde_json::from_slice(&text?)?,
        };
        (instance.cluster_id, instance.claim_uid) =
            (Some(assignment.cluster), Some(assignment.claim));
        (instance.instance_type, instance.capacity_type) = (model.into(), "on-demand".into());
        Ok(Some(instance))
    }
}

#[async_trait]
impl CloudProvider for BareMetal {
    fn info(&self) -> ProviderInfo {
        ProviderInfo::new("bare-metal", PREFIX, ClassKind::of::<Metal>())
            .with_class_objects()
            .idempotent()
    }

    async fn instance_types(&self, _: &LaunchContext) -> Result<Catalogue, Error> {
        let assigned = self.locked(Ok)?;
        let types = MODELS.into_iter().map(|(model, cpus, memory, cost)| {
            let capacity = json!({"cpu": cpus, "memory": memory, "pods": 110});
            let capacity = serde_json::from_value(capacity).map_err(Error::other)?;
            let all = HOSTS.iter().filter(|(_, of)| *of == model).count();
            let taken = assigned.iter().filter(|it| it.instance_type == model).count();
            let mut offering = Offering::new("", "on-demand", cost);
            offering.remaining = u32::try_from(all - taken).ok();
            let mut it = InstanceType::new(model, capacity, vec![offering]);
            it.labels.set("kubernetes.io/arch", "amd64");
            it.labels.set("kubernetes.io/os", "linux");
            Ok(it)
        });
        Ok(Catalogue::new(types.collect::<Result<_, Error>>()?))
    }

    async fn create(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let wanted = &request.offering.instance_type;
        let assign = |assigned: Vec<Instance>| {
            if let Some(earlier) = assigned.iter().find(|it| request.earlier_instance().matches(it))
            {
                return Ok(Some(earlier.clone()));
            }
            let hosts = HOSTS.iter().filter(|(_, model)| model == wanted);
            let mut ids = hosts.map(|(host, _)| format!("{PREFIX}{host}"));
            let Some(id) = ids.find(|id| assigned.iter().all(|it| it.provider_id != *id)) else {
                return Ok(None);
            };
            let assignment = json!({
                "cluster": request.template.cluster_id,
                "claim": request.claim.meta.uid,
                "providerID": id,
                "image": request.template.class.as_ref().map(|class| &class.spec["image"]),
                "labels": request.register_labels,
                "taints": request.register_taints,
            });
            // Write and then rename, so that a crash cannot leave half a file.
            fs::write(self.folder.join("draft"), assignment.to_string())?;
            fs::rename(self.folder.join("draft"), self.file(&id))?;
            Ok(Some(request.instance(id)))
        };
        self.locked(assign)?.ok_or(Error::InsufficientCapacity(format!("every {wanted} is in use")))
    }

    async fn get(&self, wanted: &InstanceRef) -> Result<Instance, Error> {
        self.info().check(wanted)?;
        self.locked(Ok)?.into_iter().find(|it| wanted.matches(it)).ok_or(Error::NotFound)
    }

    async fn list(&self, _: &str) -> Result<Vec<Instance>, Error> {
        self.locked(Ok)
    }

    async fn delete(&self, wanted: &InstanceRef) -> Result<(), Error> {
        self.info().check(wanted)?;
        let unassign = |assigned: Vec<Instance>| {
            let found = assigned.iter().find(|it| wanted.matches(it));
            found.map(|it| fs::remove_file(self.file(&it.provider_id))).transpose()
        };
        self.locked(unassign)?.ok_or(Error::NotFound)
    }
}
