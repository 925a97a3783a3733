//! The two kinds of control plane that a test can have.

use std::{ops::Deref, sync::LazyLock};

pub(crate) use controllers::clock::{is_virtual, now};
use controllers::{Controller, Operator, Settings, inspect::Inspector};
use joiner_sim::{ApiServer, VirtualDate};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use serde_json::json;
use testbed::{ControlPlane, Proxy};

use super::{Embedded, LIFECYCLE, SIM, World};

pub(crate) enum Plane {
    Real(Box<ControlPlane>),
    InMemory { server: ApiServer, _date: VirtualDate },
}

impl Plane {
    pub(crate) fn client(&self) -> kube::Client {
        match self {
            Self::Real(plane) => plane.client(),
            Self::InMemory { server, .. } => server.client(),
        }
    }

    pub(crate) async fn proxy(&self) -> testbed::Result<Proxy> {
        match self {
            Self::Real(plane) => plane.proxy().await,
            Self::InMemory { server, .. } => Ok(Proxy::in_process(server.client())),
        }
    }
}

impl Deref for Plane {
    type Target = ControlPlane;

    #[track_caller]
    fn deref(&self) -> &ControlPlane {
        let Self::Real(plane) = self else { panic!("only a real control plane has that") };
        plane
    }
}

impl World {
    /// The simulation's API server, for a test whose runtime is paused. Like a bare world, it has no
    /// controller manager.
    pub(crate) fn in_memory() -> Self {
        Self::in_memory_with(|_| {})
    }

    /// A control plane in memory, with the stand-ins for the controller manager and the scheduler.
    pub(crate) fn in_memory_with_scheduler() -> Self {
        Self::in_memory_with(|server| {
            server.start_controller_manager();
            server.start_scheduler();
        })
    }

    fn in_memory_with(start: impl FnOnce(&ApiServer)) -> Self {
        static CRDS: LazyLock<Vec<CustomResourceDefinition>> = LazyLock::new(joiner_sim::crds);
        let (_date, server) = (joiner_sim::begin(1), ApiServer::new(CRDS.clone()));
        start(&server);
        Self { client: server.client(), plane: Plane::InMemory { server, _date } }
    }

    /// Adds the simulation's cloud, whose class is [`SIM`], and returns what starts Joiner on it.
    pub(crate) async fn add_cloud(&self) -> impl AsyncFn() -> Embedded + use<> {
        let Plane::InMemory { server, .. } = &self.plane else { panic!("it is in memory only") };
        self.create(&json!({"kind": SIM.1, "metadata": {"name": "default"}})).await;
        let (provider, server) = (server.start_cloud(), server.clone());
        async move || {
            let added = [Controller::Provisioning, Controller::Disruption];
            let builder = Operator::builder(server.client()).controllers(LIFECYCLE);
            Embedded::start(builder.controllers(added).provider(provider.clone())).await
        }
    }

    /// What `joiner explain NAME` prints. No other process can reach a control plane in memory.
    pub(crate) async fn explain(&self, name: &str) -> String {
        if let Plane::Real(_) = self.plane {
            let printed = self.run(&format!("joiner explain {name}")).await;
            assert!(printed.is_success && !printed.out.contains('\u{1b}'), "{printed:?}");
            return printed.out;
        }
        let inspector = Inspector::new(self.plane.client()).await.unwrap();
        inspector.load().await.unwrap();
        let all = inspector.explain("default", name, &Settings::default()).await.unwrap();
        assert!(!all.is_empty(), "{name} is unknown");
        all.iter().map(ToString::to_string).collect()
    }
}
