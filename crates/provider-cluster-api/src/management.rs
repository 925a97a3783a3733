//! The Cluster's objects in the management cluster.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kube::{api::ApiResource, runtime::watcher::Config};
use tokio::{sync::Mutex, time::Instant};

use crate::{
    ClusterApiError, ClusterApiOptions,
    api::Kind,
    catalogue::Blueprint,
    keys,
    objects::{Cluster, Deployment, Machine, Reference, Template},
    watched::{Objects, Watched},
};

type Result<T> = std::result::Result<T, ClusterApiError>;

const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
/// How long a kind of template stays unknown once discovery has not found it.
const REDISCOVER_AFTER: Duration = Duration::from_secs(10);

/// A kind of template, and the kind of its clones.
struct TemplateKind {
    templates: Watched<Template>,
    clones: Kind,
}

type Discovered = (Instant, Result<Arc<TemplateKind>>);

pub(crate) struct Management {
    client: kube::Client,
    options: ClusterApiOptions,
    cluster: Watched<Cluster>,
    deployments: Watched<Deployment>,
    machines: Watched<Machine>,
    /// By group and kind.
    template_kinds: Mutex<HashMap<(String, String), Discovered>>,
}

fn pick(kinds: &[Kind], group: &str, kind: &str) -> Result<Kind> {
    kinds.iter().find(|it| it.resource.kind == kind).cloned().ok_or_else(|| {
        ClusterApiError::new(format!("the management cluster has no CRD for {kind} in {group}"))
    })
}

impl Management {
    pub(crate) async fn connect(
        client: kube::Client,
        options: &ClusterApiOptions,
        observer: impl Fn(&Machine) + Send + Sync + 'static,
    ) -> Result<Self> {
        let kinds = Kind::discover(&client, &options.namespace, keys::GROUP).await?;
        let core = |name| {
            let kind = pick(&kinds, keys::GROUP, name).map_err(|error| {
                ClusterApiError::new(format!("{error}; check --cluster-api-kubeconfig"))
            })?;
            let served = &kind.resource.api_version;
            if VERSIONS.contains(&kind.resource.version.as_str()) {
                return Ok(kind);
            }
            let needed = VERSIONS.join(" or ");
            Err(ClusterApiError::new(format!(
                "{name} is served as {served}; Joiner needs {needed}"
            )))
        };
        let named = Config::default().fields(&format!("metadata.name={}", options.cluster));
        let members =
            Config::default().labels(&format!("{}={}", keys::CLUSTER_NAME, options.cluster));
        Ok(Self {
            cluster: Watched::new(core("Cluster")?, named),
            deployments: Watched::new(core("MachineDeployment")?, Config::default()),
            machines: Watched::new(core("Machine")?, members).observed_by(observer),
            template_kinds: Mutex::default(),
            options: options.clone(),
            client,
        })
    }

    fn refusal(&self, state: &str) -> ClusterApiError {
        let ClusterApiOptions { namespace, cluster, .. } = &self.options;
        ClusterApiError::new(format!("the Cluster {namespace}/{cluster} {state}"))
    }

    fn missing(&self) -> ClusterApiError {
        self.refusal(
            "is not in the management cluster; check --cluster-api-cluster, or \
             --cluster-api-kubeconfig if the Cluster has moved",
        )
    }

    /// `clusterctl move` pauses a Cluster before it takes its Machines away.
    fn unless_paused(&self, cluster: Arc<Cluster>) -> Result<Arc<Cluster>> {
        if cluster.is_paused() { Err(self.refusal("is paused")) } else { Ok(cluster) }
    }

    pub(crate) async fn read_cluster(&self) -> Result<Cluster> {
        self.cluster.kind.get(&self.options.cluster).await?.ok_or_else(|| self.missing())
    }

    /// The Cluster as the watch shows it, unless it is paused or missing.
    pub(crate) async fn active_cluster(&self) -> Result<Arc<Cluster>> {
        let found = self.cluster.current().await?.get(&self.options.cluster).cloned();
        self.unless_paused(found.ok_or_else(|| self.missing())?)
    }

    /// The active Cluster, from the API server. Every write and every "not found" needs it.
    pub(crate) async fn confirm_active(&self) -> Result<Arc<Cluster>> {
        self.unless_paused(self.read_cluster().await?.into())
    }

    pub(crate) fn machine_kind(&self) -> &Kind {
        &self.machines.kind
    }

    /// All of the Cluster's Machines, also those that are not Joiner's.
    pub(crate) async fn machines(&self) -> Result<Objects<Machine>> {
        self.machines.current().await
    }

    /// All of the Cluster's Machines, from the API server.
    pub(crate) async fn read_machines(&self) -> Result<Vec<Machine>> {
        self.machines.kind.list(&format!("{}={}", keys::CLUSTER_NAME, self.options.cluster)).await
    }

    pub(crate) async fn deployments(&self) -> Result<Vec<Arc<Deployment>>> {
        let all = self.deployments.current().await?;
        let is_current = |it: &&Arc<Deployment>| {
            it.spec.cluster_name == self.options.cluster && !it.meta.is_deleting()
        };
        Ok(all.values().filter(is_current).cloned().collect())
    }

    async fn template_kind(&self, reference: &Reference) -> Result<Arc<TemplateKind>> {
        let Reference { group, kind, .. } = reference;
        let (key, mut known) = ((group.clone(), kind.clone()), self.template_kinds.lock().await);
        if let Some((at, outcome)) = known.get(&key)
            && (outcome.is_ok() || at.elapsed() < REDISCOVER_AFTER)
        {
            return outcome.clone();
        }
        let kinds = Kind::discover(&self.client, &self.options.namespace, group).await?;
        let outcome = pick(&kinds, group, kind).and_then(|templates| {
            let ApiResource { kind, plural, .. } =
                pick(&kinds, group, reference.cloned_kind())?.resource;
            // A clone is a copy of a spec, so it must be written in the version that was read.
            let resource = ApiResource { kind, plural, ..templates.resource.clone() };
            let clones = Kind::new(&self.client, &self.options.namespace, resource);
            Ok(Arc::new(TemplateKind {
                templates: Watched::new(templates, Config::default()),
                clones,
            }))
        });
        known.insert(key, (Instant::now(), outcome.clone()));
        outcome
    }

    /// The template, and the kind of its clones.
    pub(crate) async fn template(&self, reference: &Reference) -> Result<(Arc<Template>, Kind)> {
        let kind = self.template_kind(reference).await?;
        let found = kind.templates.current().await?.get(&reference.name).cloned();
        let missing = || ClusterApiError::new(format!("the {reference} does not exist"));
        Ok((found.ok_or_else(missing)?, kind.clones.clone()))
    }

    pub(crate) async fn blueprint(&self, deployment: Arc<Deployment>) -> Result<Blueprint> {
        let source = deployment.source().map_err(ClusterApiError::new)?;
        let (infrastructure, _) = self.template(&source.infrastructure).await?;
        let bootstrap = match &source.bootstrap {
            Some(reference) => Some(self.template(reference).await?.0),
            None => None,
        };
        Ok(Blueprint { deployment, source, infrastructure, bootstrap })
    }
}
