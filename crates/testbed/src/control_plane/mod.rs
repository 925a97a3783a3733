//! A running control plane and its builder.

mod component;
mod launcher;
mod snapshot;

use std::{
    fmt,
    path::{Path, PathBuf},
};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;
use tokio::sync::Mutex;

pub use self::component::Component;
use self::launcher::Launcher;
use crate::{Process, Proxy, Result, assets, endpoint::Endpoint, error::Context, manifest};

/// Chooses what a [`ControlPlane`] runs besides etcd and the API server.
#[derive(Clone, Debug, Default)]
#[must_use = "nothing runs until `start` is awaited"]
pub struct Builder {
    controller_manager: bool,
    scheduler: bool,
    crds: Vec<CustomResourceDefinition>,
    flags: Vec<(Component, String)>,
}

impl Builder {
    /// Also runs kube-controller-manager, without which new Nodes keep their not-ready taint.
    ///
    /// It runs the controllers for node lifecycle, taint eviction, garbage collection, workloads,
    /// disruption budgets, namespaces, service accounts, and volume binding and protection.
    /// Attach-detach is off, so VolumeAttachments stay as a test writes them.
    pub fn controller_manager(mut self) -> Self {
        self.controller_manager = true;
        self
    }

    /// Also runs kube-scheduler.
    pub fn scheduler(mut self) -> Self {
        self.scheduler = true;
        self
    }

    /// Installs CRDs before the controller manager starts.
    ///
    /// Its garbage collector takes up to 30 seconds to notice CRDs that are installed later.
    pub fn crds(mut self, crds: impl IntoIterator<Item = CustomResourceDefinition>) -> Self {
        self.crds.extend(crds);
        self
    }

    /// Passes a flag such as `--node-monitor-grace-period=5s` to a component, after the defaults.
    pub fn flag(mut self, component: Component, flag: impl Into<String>) -> Self {
        self.flags.push((component, flag.into()));
        self
    }

    /// Starts the components and waits until they are ready.
    ///
    /// Also makes ring the process's default rustls provider, unless it has one already.
    pub async fn start(self) -> Result<ControlPlane> {
        let programs =
            tokio::task::spawn_blocking(assets::locate).await.step("find programs")??;
        let launcher = Launcher::new(programs, self.flags)?;

        let (etcd, etcd_endpoint) = launcher.etcd().await?;
        let (api_server, endpoint) = launcher.api_server(&etcd_endpoint).await?;
        let client = endpoint.client()?;
        let kubeconfig = launcher.scratch.write("kubeconfig", &endpoint.kubeconfig())?;
        manifest::install_crds(&client, &self.crds).await?;

        let mut others = Vec::new();
        if self.controller_manager {
            others.push(launcher.controller_manager(&client).await?);
        }
        if self.scheduler {
            others.push(launcher.scheduler().await?);
        }
        Ok(ControlPlane {
            api_server: Mutex::new(api_server),
            etcd: Mutex::new(etcd),
            _others: others,
            kubectl: launcher.programs.join("kubectl"),
            launcher,
            etcd_endpoint,
            endpoint,
            client,
            kubeconfig,
        })
    }
}

/// A Kubernetes control plane on loopback. Dropping it kills its processes and removes its folder.
pub struct ControlPlane {
    // The processes are dropped before the launcher, which owns the folder they write to.
    api_server: Mutex<Process>,
    etcd: Mutex<Process>,
    _others: Vec<Process>,
    launcher: Launcher,
    etcd_endpoint: Endpoint,
    endpoint: Endpoint,
    client: Client,
    kubeconfig: PathBuf,
    kubectl: PathBuf,
}

impl ControlPlane {
    /// Begins with etcd and the API server alone.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// An administrator's client that does not retry. It needs the runtime that ran `start`.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The API server's address.
    pub(crate) fn url(&self) -> String {
        self.endpoint.url()
    }

    /// An administrator's kubeconfig file.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The kubectl program that came with the components. Pass it [`Self::kubeconfig`].
    pub fn kubectl(&self) -> &Path {
        &self.kubectl
    }

    /// A scratch folder, free for the caller's files too. It holds a `<program>.log` per component.
    pub fn dir(&self) -> &Path {
        self.launcher.scratch.path()
    }

    /// Applies a multi-document manifest server-side, taking over any conflicting fields.
    ///
    /// CRDs go first and are served before the other objects follow in order. A namespaced object
    /// that names no namespace goes into `default`.
    pub async fn apply(&self, yaml: &str) -> Result<()> {
        manifest::apply(&self.client, yaml).await
    }

    /// Starts a new proxy. Give each program its own, to inject faults or count requests
    /// separately.
    pub async fn proxy(&self) -> Result<Proxy> {
        Proxy::start(self.endpoint.clone(), &self.launcher.scratch).await
    }

    /// Kills the API server and waits until a new one is ready, with the same address and data.
    pub async fn restart_api_server(&self) -> Result<()> {
        let mut process = self.api_server.lock().await;
        process.kill()?;
        *process = self.launcher.api_server_at(&self.endpoint, &self.etcd_endpoint).await?;
        Ok(())
    }
}

impl fmt::Debug for ControlPlane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlPlane")
            .field("url", &self.endpoint.url())
            .field("dir", &self.dir())
            .finish_non_exhaustive()
    }
}
