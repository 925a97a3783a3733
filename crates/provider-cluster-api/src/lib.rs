//! Machines of Cluster API: each claim gets one standalone Machine, cloned from the templates of a
//! MachineDeployment that the claim's `ClusterAPINodeClass` selects.
//!
//! ```no_run
//! use provider_cluster_api::{ClusterApi, ClusterApiOptions};
//!
//! # async fn example(client: kube::Client) -> Result<(), Box<dyn std::error::Error>> {
//! // The Cluster `prod` in the namespace `fleet`, of a cluster that manages itself.
//! let options = ClusterApiOptions::new("fleet", "prod", "aws://");
//! let provider = ClusterApi::connect(client.clone(), Some(client), options).await?;
//! # Ok(()) }
//! ```

mod api;
mod bootstrap;
mod catalogue;
mod class;
mod class_status;
mod clones;
mod definition;
mod drift;
mod error;
mod keys;
mod launch;
mod machine;
mod management;
mod metadata;
mod objects;
mod options;
mod places;
mod provider;
#[cfg(test)]
mod tests;
mod watched;

use std::sync::Arc;

use parking_lot::Mutex;

use self::{
    catalogue::SetAside, class_status::ClassWriter, management::Management, places::Places,
};
pub use self::{
    class::{ClusterAPINodeClass, ClusterAPINodeClassSpec},
    definition::DEF,
    error::ClusterApiError,
    options::ClusterApiOptions,
};

/// The provider of Cluster API's Machines.
pub struct ClusterApi {
    options: ClusterApiOptions,
    management: Management,
    classes: Option<ClassWriter>,
    set_aside: Arc<Mutex<SetAside>>,
    places: Arc<Mutex<Places>>,
}

impl ClusterApi {
    /// Checks that the management cluster has the Cluster, and that the prefix suits its Machines.
    ///
    /// With `workload`, a client of the cluster that has the node classes, a class's conditions say
    /// what is wrong with its MachineDeployments.
    pub async fn connect(
        management: kube::Client,
        workload: Option<kube::Client>,
        options: ClusterApiOptions,
    ) -> Result<Self, ClusterApiError> {
        options.validate()?;
        let set_aside = Arc::new(Mutex::new(SetAside::default()));
        let places = Arc::new(Mutex::new(Places::default()));
        let observers = (set_aside.clone(), places.clone());
        let observe = move |machine: &objects::Machine| {
            observers.0.lock().note(machine);
            observers.1.lock().note(machine);
        };
        let management = Management::connect(management, &options, observe).await?;
        management.read_cluster().await?;
        let machines = management.machines().await?;
        machine::check_prefix(&options.provider_id_prefix, machines.values().map(|it| &**it))?;
        let classes = workload.map(ClassWriter::new);
        Ok(Self { options, management, classes, set_aside, places })
    }
}
