//! A management cluster with a provisioned Cluster, whose machines are simulated Nodes.

use std::{env, fs, ops::Deref, path::PathBuf, sync::Arc};

use parking_lot::Mutex;
use serde_json::{Value, json};
use testbed::cluster_api::{
    Controllers, Credentials, Management, own_crds, provider_crds, read_crds,
};
use tokio::task::JoinSet;

use super::stand_in::StandIn;
use crate::harness::*;

pub(crate) const FLAGS: &str = "--provider=cluster-api --cluster-api-cluster=default/prod \
                                --cluster-api-provider-id-prefix=test://";

#[derive(Clone, Copy)]
pub(crate) enum Crds {
    /// CRDs without schemas, in this version.
    Own(&'static str),
    /// Those in `UPSTREAM_CLUSTER_API_CRDS`, if it is set.
    Upstream,
}

pub(crate) struct Fleet {
    /// Dropped first, so that nothing calls a control plane that has stopped.
    _stand_in: JoinSet<()>,
    real: Option<Controllers>,
    objects: Management,
    started: Arc<Mutex<Vec<String>>>,
    /// The management cluster.
    pub(crate) world: World,
}

impl Deref for Fleet {
    type Target = Management;

    fn deref(&self) -> &Management {
        &self.objects
    }
}

fn upstream_folder() -> Option<PathBuf> {
    env::var_os("UPSTREAM_CLUSTER_API_CRDS").map(Into::into)
}

impl Fleet {
    /// Starts `plane` as the management cluster of `workload`, or else of itself. With
    /// `CLUSTER_API_DIR`, Cluster API's own controllers and CRDs serve v1beta2.
    pub(crate) async fn start(
        crds: Crds,
        plane: testbed::Builder,
        workload: Option<&World>,
    ) -> Self {
        let version = if let Crds::Own(version) = crds { version } else { "v1beta2" };
        let checkout = Controllers::checkout().filter(|_| version == "v1beta2");
        let core = match (&checkout, crds, upstream_folder()) {
            (Some(checkout), ..) => Controllers::crds(checkout),
            (None, Crds::Upstream, Some(folder)) => read_crds(&folder),
            _ => own_crds(version),
        };
        let plane = plane.crds(core.unwrap()).crds(provider_crds(version).unwrap());
        let world = World::on(plane.controller_manager()).await;
        let mut real = None;
        if let Some(checkout) = checkout {
            testbed::require_only_loopback("Cluster API").unwrap();
            real = Some(Controllers::start(&checkout, &world.plane).await.unwrap());
        }

        let objects = Management::new(world.plane.client(), version);
        let workload = &workload.unwrap_or(&world).plane;
        let [kubeconfig, certificate, key] = &["kubeconfig", "server.crt", "server.key"]
            .map(|name| fs::read_to_string(workload.dir().join(name)).unwrap());
        // No simulated machine connects to the endpoint.
        let credentials = Credentials { kubeconfig, certificate, key, endpoint: ("127.0.0.1", 1) };
        objects.add_cluster(credentials).await.unwrap();
        let (started, mut tasks) = (Arc::new(Mutex::new(Vec::new())), JoinSet::new());
        let stand_in = StandIn::new(objects.clone(), workload.client(), started.clone());
        tasks.spawn(stand_in.run(real.is_none(), version));
        let fleet = Self { _stand_in: tasks, real, objects, started, world };
        fleet.wait_for("Cluster", |it| !it["status"]["failureDomains"].is_null()).await;
        fleet
    }

    /// Adds a kubeadm deployment with its templates. `spec` is merged into that of its TestMachines.
    pub(crate) async fn add(&self, name: &str, spec: Value) {
        let machine = with(json!({"cpu": "2", "memory": "8Gi"}), spec);
        self.add_template("TestMachineTemplate", name, machine).await.unwrap();
        let bootstrap = json!({"preKubeadmCommands": ["true"]});
        self.add_template("KubeadmConfigTemplate", name, bootstrap).await.unwrap();
        self.add_deployment(name, "KubeadmConfigTemplate").await.unwrap();
    }

    /// Waits until an object of `kind` passes `test`, and returns it.
    pub(crate) async fn wait_for(&self, kind: &str, test: impl Fn(&Value) -> bool) -> Value {
        until(&format!("a {kind}"), async || {
            let all = self.list(kind).await.unwrap();
            all.iter().find(|it| test(it)).cloned().ok_or(json!(all))
        })
        .await
    }

    /// Waits until nothing is left of any Machine.
    pub(crate) async fn wait_empty(&self) {
        for kind in ["Machine", "TestMachine", "KubeadmConfig", "PlainConfig"] {
            let first = async || self.list(kind).await.unwrap().pop().map_or(Ok(()), Err);
            until(&format!("every {kind} to go"), first).await;
        }
    }

    /// The name of each machine that has been started.
    pub(crate) fn started(&self) -> Vec<String> {
        self.started.lock().clone()
    }

    async fn add_machine(&self, name: &str, mut metadata: Value) {
        metadata["labels"]["cluster.x-k8s.io/cluster-name"] = "prod".into();
        let spec = json!({
            "clusterName": "prod", "version": "v1.34.3",
            "infrastructureRef": self.reference("TestMachine", name),
            "bootstrap": {"configRef": self.reference("PlainConfig", name)},
        });
        for kind in ["PlainConfig", "TestMachine"] {
            self.create(kind, name, json!({"spec": {"cpu": "2", "memory": "8Gi"}})).await.unwrap();
        }
        self.create("Machine", name, json!({"metadata": metadata, "spec": spec})).await.unwrap();
    }

    async fn provisioned_with(&self, label: &str) -> Value {
        let has_label = |it: &Value| it["metadata"]["labels"][label].is_string();
        self.wait_for("Machine", |it| has_label(it) && it["spec"]["providerID"].is_string()).await
    }

    /// Returns a provisioned Machine of the deployment's MachineSet.
    pub(crate) async fn add_replica(&self, deployment: &str) -> Value {
        let label = "cluster.x-k8s.io/set-name";
        self.patch("MachineDeployment", deployment, json!({"spec": {"replicas": 1}}))
            .await
            .unwrap();
        if self.real.is_none() {
            let set = json!({"metadata": {"name": deployment, "uid": "of-the-set"}});
            let owners = [self.owner("MachineSet", &set, true)];
            let metadata = json!({"labels": {label: deployment}, "ownerReferences": owners});
            self.add_machine("replica", metadata).await;
        }
        self.provisioned_with(label).await
    }

    /// Returns a provisioned Machine of the control plane.
    pub(crate) async fn add_control_plane(&self) -> Value {
        let label = "cluster.x-k8s.io/control-plane";
        self.add_machine("control-plane", json!({"labels": {label: ""}})).await;
        self.provisioned_with(label).await
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        if let Some(real) = self.real.as_ref().filter(|_| std::thread::panicking()) {
            let log = real.log();
            let errors: Vec<_> = log.lines().filter(|line| line.starts_with('E')).collect();
            println!("{}", errors[errors.len().saturating_sub(15)..].join("\n"));
        }
    }
}
