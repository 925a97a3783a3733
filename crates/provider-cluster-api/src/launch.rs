//! Makes a claim's Machine in four writes, any of which may be the last before a crash: the
//! Machine, its bootstrap config, its infrastructure machine, and a note that those two exist.

use std::sync::Arc;

use cloudprovider::{CreateRequest, Error, Instance, InstanceState};
use jiff::Timestamp;
use lifecycle_core::text::one_line;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;

use crate::{
    ClusterApi, ClusterApiError, clones, drift, keys, machine,
    objects::{Cluster, Machine},
};

fn failure(message: String) -> Error {
    ClusterApiError::new(message).into()
}

impl ClusterApi {
    pub(crate) async fn launch(&self, request: &CreateRequest) -> Result<Instance, Error> {
        let (management, uid) = (&self.management, &request.claim.meta.uid);
        let name = machine::name(uid)
            .ok_or_else(|| failure(format!("no Machine can be named after the UID {uid:?}")))?;
        management.active_cluster().await?;
        let cached = management.machines().await?.get(&name).cloned();
        // While a Machine provisions, this is called again and again, and sends no request.
        if let Some(machine) = cached.filter(|it| it.meta.annotations.contains(keys::CLONED)) {
            return self.progress(request, &machine).await;
        }
        let cluster = management.confirm_active().await?;
        let machine = match management.machine_kind().get(&name).await? {
            Some(machine) => machine,
            None => self.create_machine(&cluster, &name, request).await?,
        };
        let is_open = self.own_instance(request, &machine)?.state == InstanceState::Creating;
        if is_open && !machine.meta.annotations.contains(keys::CLONED) {
            self.create_clones(&machine).await?;
        }
        self.progress(request, &machine).await
    }

    fn own_instance(&self, request: &CreateRequest, machine: &Machine) -> Result<Instance, Error> {
        let instance = machine.instance(&self.options)?;
        request.earlier_instance().check_cluster(&instance)?;
        Ok(instance)
    }

    async fn progress(
        &self,
        request: &CreateRequest,
        machine: &Machine,
    ) -> Result<Instance, Error> {
        let (instance, name) = (self.own_instance(request, machine)?, &machine.meta.name);
        machine::check_prefix(&self.options.provider_id_prefix, [machine])?;
        match (instance.state, machine.failure()) {
            (InstanceState::Terminating, _) => {
                Err(failure(format!("the Machine {name} is being deleted")))
            }
            (InstanceState::Creating, Some(cause)) => {
                self.remove(machine, true).await?;
                Err(failure(format!("the Machine {name} has failed: {cause}")))
            }
            _ => Ok(instance),
        }
    }

    /// The only step that may answer with a typed error, because the Machine does not exist yet.
    async fn create_machine(
        &self,
        cluster: &Cluster,
        name: &str,
        request: &CreateRequest,
    ) -> Result<Machine, Error> {
        let (management, offering) = (&self.management, &request.offering);
        let refuse = |why: &str| Error::InsufficientCapacity(one_line(why, 600));
        if cluster.meta.is_deleting() {
            return Err(failure(format!("the Cluster {} is being deleted", cluster.meta.name)));
        }
        let mut selected = self.selected(&request.template).await?.into_iter();
        let deployment = (selected.find(|it| it.meta.name == offering.instance_type))
            .ok_or_else(|| refuse("the node class no longer selects the MachineDeployment"))?;
        let blueprint = management.blueprint(deployment.clone()).await?;
        let placement = (blueprint.placement_for(cluster, request).map_err(failure)?)
            .ok_or_else(|| refuse("the MachineDeployment no longer has that failure domain"))?;
        let known = management.machines().await?;
        if let Some(skew) = drift::version_skew(&deployment, known.values().map(Arc::as_ref)) {
            return Err(refuse(&skew));
        }
        let kind = management.machine_kind();
        let manifest =
            clones::machine(&kind.resource.api_version, name, &deployment, &placement, request)
                .map_err(failure)?;

        if let Some(max) = blueprint.max_size().map_err(failure)? {
            let limit = (&*deployment.meta.name, max.saturating_sub(deployment.spec.replicas));
            let watched = blueprint.own(known.values().map(Arc::as_ref));
            if !self.places.lock().take(limit, name, watched, Instant::now()) {
                return Err(refuse(&format!("the MachineDeployment is at its maximum of {max}")));
            }
        }
        let made = match kind.create(manifest).await? {
            Some(made) => Some(made),
            None => kind.get(name).await?,
        };
        made.ok_or_else(|| failure(format!("the Machine {name} was deleted while it was made")))
    }

    async fn create_clones(&self, machine: &Machine) -> Result<(), Error> {
        let (machines, name) = (self.management.machine_kind(), &machine.meta.name);
        let unreadable = || failure(format!("the Machine {name} has lost {}", keys::LAUNCH));
        let launch = machine.launch().ok_or_else(unreadable)?;
        // The infrastructure machine comes last, so that nothing is bought that could not boot.
        for reference in launch.source.bootstrap.iter().chain([&launch.source.infrastructure]) {
            let (template, kind) = self.management.template(reference).await?;
            let owner = (machines.resource.api_version.as_str(), machine);
            let clone = clones::clone_of((reference, &template), owner, &launch);
            kind.create::<IgnoredAny>(clone).await?;
        }
        // This write also makes Cluster API look for the clones now, and not in 30 seconds.
        machines.annotate::<IgnoredAny>(&machine.meta, json!({keys::CLONED: "true"})).await?;
        Ok(())
    }

    /// Deletes a Machine of Joiner's, whose Node is drained or has no workload.
    pub(crate) async fn remove(&self, machine: &Machine, has_failed: bool) -> Result<(), Error> {
        let (kind, meta) = (self.management.machine_kind(), &machine.meta);
        if meta.is_deleting() && meta.annotations.contains(keys::SKIP_DRAIN) {
            return Ok(());
        }
        self.management.confirm_active().await?;
        let current = kind.get::<Machine>(&meta.name).await?;
        let Some(current) = current.filter(|it| it.meta.uid == meta.uid) else { return Ok(()) };
        current.instance(&self.options)?;
        if current.meta.annotations.contains(keys::PAUSED) {
            return Err(failure(format!("the Machine {} is paused", meta.name)));
        }
        // A second drain could outlast the claim's grace period. Set any earlier, these would also
        // keep Cluster API from draining a Machine that somebody else deletes.
        let mut annotations = json!({keys::SKIP_DRAIN: "", keys::SKIP_VOLUME_WAIT: ""});
        if has_failed && current.spec.provider_id.is_empty() {
            annotations[keys::NEVER_PROVISIONED] = json!(Timestamp::now());
        }
        let Some(marked) = kind.annotate::<Machine>(meta, annotations).await? else {
            return Ok(());
        };
        self.set_aside.lock().note(&marked);
        Ok(kind.delete(meta).await?)
    }
}
