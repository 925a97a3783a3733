//! Plays Cluster API's core and kubeadm bootstrap controllers, the providers for tests, and a
//! cloud controller.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::{core::v1::Node, storage::v1::CSINode};
use kube::{Api, ResourceExt, api::PostParams};
use parking_lot::Mutex;
use serde_json::{Value, json};
use testbed::cluster_api::{Management, Work, files};

use super::cloud_controller::{self, Cloud};
use crate::harness::*;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

const UNINITIALIZED: &str = "node.cluster.x-k8s.io/uninitialized";
const JOIN_FILE: &str = "/run/kubeadm/kubeadm-join-config.yaml";

pub(super) struct StandIn {
    objects: Management,
    nodes: Api<Node>,
    csi_nodes: Api<CSINode>,
    started: Arc<Mutex<Vec<String>>>,
}

impl StandIn {
    pub(super) fn new(
        objects: Management,
        workload: kube::Client,
        started: Arc<Mutex<Vec<String>>>,
    ) -> Self {
        Self { objects, nodes: Api::all(workload.clone()), csi_nodes: Api::all(workload), started }
    }

    /// Without `plays_core`, it is only the providers. A pass that fails is repeated.
    pub(super) async fn run(self, plays_core: bool, version: &'static str) {
        loop {
            let core = if plays_core { self.core(version).await } else { Ok(()) };
            for outcome in [core, self.providers().await, self.cloud().await] {
                outcome.unwrap_or_else(|error| println!("the stand-in: {error:?}"));
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    async fn core(&self, version: &str) -> Outcome {
        let Some(cluster) = self.objects.get("Cluster", "prod").await? else { return Ok(()) };
        if cluster["status"].is_null() {
            let domains = if version == "v1beta1" {
                json!({"rack-1": {}})
            } else {
                json!([{"name": "rack-1"}])
            };
            let status = json!({"status": {"failureDomains": domains}});
            self.objects.patch("Cluster", "prod/status", status).await?;
        }
        if cluster["spec"]["paused"] == true {
            return Ok(());
        }
        for machine in self.objects.list("Machine").await? {
            if is_deleting(&machine) {
                self.tear_down(&machine).await?;
            } else if items(&machine, "/metadata/ownerReferences").is_empty() {
                let owners = [self.objects.owner("Cluster", &cluster, false)];
                let owned = json!({"metadata": {"ownerReferences": owners}});
                self.objects.patch("Machine", name(&machine), owned).await?;
            } else if machine["status"]["nodeRef"].is_null() {
                self.bring_up(&machine).await?;
            } else {
                self.sync_labels(&machine).await?;
            }
        }
        Ok(())
    }

    /// Gives the Node those of the Machine's labels that are meant for it.
    async fn sync_labels(&self, machine: &Value) -> Outcome {
        let Some(stored) = self.nodes.get_opt(name(machine)).await? else { return Ok(()) };
        let is_synced = |key: &str| key.starts_with("node.cluster.x-k8s.io/");
        let mut node = stored.clone();
        node.labels_mut().retain(|key, _| !is_synced(key));
        let labels = pairs(&machine["metadata"]["labels"]);
        node.labels_mut().extend(labels.filter(|(key, _)| is_synced(key)));
        if node != stored {
            self.nodes.replace(name(machine), &PostParams::default(), &node).await?;
        }
        Ok(())
    }

    /// Labels each new Node of a cloud. Once that is registered, it starts the disk driver there.
    async fn cloud(&self) -> Outcome {
        for server in self.objects.list("TestMachine").await? {
            let (Some(cloud), own) = (Cloud::of(&server["spec"]), name(&server)) else { continue };
            let Some(machine) = self.objects.get("Machine", own).await? else { continue };
            let Some(mut node) = self.nodes.get_opt(own).await? else { continue };
            let domain = machine["spec"]["failureDomain"].as_str();
            let domain = domain.unwrap_or(cloud.failure_domains()[2]);
            let taints = node.spec.get_or_insert_default().taints.get_or_insert_default();
            let topology = cloud.topology(domain);
            if taints.extract_if(.., |it| it.key == cloud_controller::UNINITIALIZED).count() > 0 {
                node.labels_mut().extend(pairs(&cloud.labels(domain)));
                self.nodes.replace(own, &PostParams::default(), &node).await?;
            } else if taints.is_empty()
                && self.csi_nodes.get_opt(own).await?.is_none()
                && pairs(&topology)
                    .all(|(key, it)| node.labels().get(&key).is_none_or(|own| *own == it))
            {
                node.labels_mut().extend(pairs(&topology));
                self.nodes.replace(own, &PostParams::default(), &node).await?;
                let keys: Value = pairs(&topology).map(|(key, _)| key).collect();
                let drivers = [json!({"name": "disks", "nodeID": own, "topologyKeys": keys})];
                let csi = json!({"metadata": {"name": own}, "spec": {"drivers": drivers}});
                self.csi_nodes
                    .create(&PostParams::default(), &serde_json::from_value(csi)?)
                    .await?;
            }
        }
        Ok(())
    }

    /// The object that the Machine refers to at `pointer`, which the Machine then controls.
    async fn referred(&self, machine: &Value, pointer: &str) -> testbed::Result<Option<Value>> {
        let reference = machine.pointer(pointer).unwrap();
        let (kind, name) = (text(reference, "/kind"), text(reference, "/name"));
        let Some(object) = self.objects.get(kind, name).await? else { return Ok(None) };
        if object["metadata"]["ownerReferences"][0]["controller"] != true {
            let owners = [self.objects.owner("Machine", machine, true)];
            self.objects
                .patch(kind, name, json!({"metadata": {"ownerReferences": owners}}))
                .await?;
        }
        Ok(Some(object))
    }

    async fn bring_up(&self, machine: &Value) -> Outcome {
        let (objects, own) = (&self.objects, name(machine));
        let status = format!("{own}/status");
        if let Some(id) = machine["spec"]["providerID"].as_str() {
            let Some(mut node) = self.nodes.get_opt(id.trim_start_matches("test://")).await? else {
                return Ok(());
            };
            node.spec
                .get_or_insert_default()
                .taints
                .get_or_insert_default()
                .retain(|it| it.key != UNINITIALIZED);
            self.nodes.replace(own, &PostParams::default(), &node).await?;
            return Ok(objects
                .patch("Machine", &status, json!({"status": {"nodeRef": {"name": own}}}))
                .await?);
        }
        if machine["spec"]["bootstrap"]["dataSecretName"].is_null()
            && let Some(config) = self.referred(machine, "/spec/bootstrap/configRef").await?
        {
            if config["kind"] == "KubeadmConfig" {
                let mut join = config["spec"]["joinConfiguration"].clone();
                let taints =
                    [items(&join, "/nodeRegistration/taints"), &[taint(UNINITIALIZED)]].concat();
                join["nodeRegistration"]["taints"] = taints.into();
                let file = json!({"path": JOIN_FILE, "content": join.to_string()});
                self.add_data("KubeadmConfig", &config, json!({"write_files": [file]})).await?;
            }
            if objects.get("Secret", name(&config)).await?.is_some() {
                let bootstrap = json!({"dataSecretName": name(&config)});
                objects.patch("Machine", own, json!({"spec": {"bootstrap": bootstrap}})).await?;
            }
        }
        let Some(server) = self.referred(machine, "/spec/infrastructureRef").await? else {
            return Ok(());
        };
        if let Some(id) = server["spec"]["providerID"].as_str() {
            objects.patch("Machine", own, json!({"spec": {"providerID": id}})).await?;
        } else if let ([ready], []) =
            (items(&server, "/status/conditions"), items(machine, "/status/conditions"))
        {
            let mirrored = with(ready.clone(), json!({"type": "InfrastructureReady"}));
            objects
                .patch("Machine", &status, json!({"status": {"conditions": [mirrored]}}))
                .await?;
        }
        Ok(())
    }

    async fn tear_down(&self, machine: &Value) -> Outcome {
        let has_node = !machine["status"]["nodeRef"].is_null();
        let annotations = &machine["metadata"]["annotations"];
        // As if a pod could not be evicted.
        if has_node && annotations["machine.cluster.x-k8s.io/exclude-node-draining"].is_null() {
            return Ok(());
        }
        for pointer in ["/spec/infrastructureRef", "/spec/bootstrap/configRef"] {
            if let Some(object) = self.referred(machine, pointer).await? {
                return Ok(self.objects.delete(text(&object, "/kind"), name(&object)).await?);
            }
        }
        if has_node && self.nodes.get_opt(name(machine)).await?.is_some() {
            self.nodes.delete(name(machine), &Default::default()).await?;
        }
        let released = json!({"metadata": {"finalizers": null}});
        Ok(self.objects.patch("Machine", name(machine), released).await?)
    }

    /// Stores the bootstrap data of `config`, unless it has been stored.
    async fn add_data(&self, kind: &str, config: &Value, user_data: Value) -> Outcome {
        if self.objects.get("Secret", name(config)).await?.is_none() {
            let metadata = json!({"ownerReferences": [self.objects.owner(kind, config, true)]});
            let secret =
                json!({"metadata": metadata, "stringData": {"value": user_data.to_string()}});
            self.objects.create("Secret", name(config), secret).await?;
        }
        Ok(())
    }

    async fn providers(&self) -> Outcome {
        let objects = &self.objects;
        for config in objects.list("PlainConfig").await?.iter().filter(|it| it["status"].is_null())
        {
            self.add_data("PlainConfig", config, json!({})).await?;
            let status = json!({"dataSecretName": name(config), "initialization": {"dataSecretCreated": true}});
            objects.patch("PlainConfig", name(config), json!({"status": status})).await?;
        }
        for work in objects.work().await? {
            match work {
                Work::Start { name, spec, user_data } => {
                    self.started.lock().push(name.clone());
                    let node = serde_json::from_value(registered(&name, &spec, &user_data))?;
                    self.nodes.create(&PostParams::default(), &node).await?;
                    objects.report_started(&name).await?;
                }
                Work::Stop(name) => objects.report_stopped(&name).await?,
            }
        }
        Ok(())
    }
}

fn pairs(map: &Value) -> impl Iterator<Item = (String, String)> {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value, "").into()))
}

/// The Node that a kubelet would register, given this bootstrap data. `joiner-kwok` can run it.
fn registered(name: &str, spec: &Value, user_data: &Value) -> Value {
    let file = files(user_data).find(|(path, _)| *path == JOIN_FILE);
    let join: Value = serde_saphyr::from_str(file.map_or("{}", |(_, content)| content)).unwrap();
    let arguments = &join["nodeRegistration"]["kubeletExtraArgs"];
    let listed = items(arguments, "").iter().find(|it| it["name"] == "node-labels");
    let flag =
        listed.map_or(&arguments["node-labels"], |it| &it["value"]).as_str().unwrap_or_default();
    let labels = flag.split(',').filter_map(|it| it.split_once('='));
    let labels = labels.chain([("kubernetes.io/os", "linux"), ("kubernetes.io/hostname", name)]);
    let labels = labels.chain([("kubernetes.io/arch", "amd64")]);
    let mut taints = items(&join, "/nodeRegistration/taints").to_vec();
    taints.extend(Cloud::of(spec).map(|_| taint(cloud_controller::UNINITIALIZED)));
    let resources = json!({"cpu": spec["cpu"], "memory": spec["memory"]});
    let node = json!({
        "metadata": {"labels": Value::from_iter(labels), "annotations": {"kwok.x-k8s.io/node": "fake"}},
        "spec": {"taints": taints},
        "status": {"capacity": resources, "allocatable": resources},
    });
    with(booted(name, &format!("test://{name}")), node)
}
