//! The provider under the controllers, with each vendor's cloud controller.

use std::{sync::Arc, time::Duration};

use controllers::{Controller, Operator};
use serde_json::{Value, json};

use super::{
    cloud_controller::{Cloud, TYPE, ZONE},
    connect,
    fleet::{Crds, Fleet},
};
use crate::harness::*;

const CLASS: Class = Class("karpenter.cluster.x-k8s.io", "ClusterAPINodeClass");

/// A pool on one deployment of `cloud`, whose template states no architecture.
async fn start(cloud: Cloud) -> (Fleet, Embedded) {
    let flag = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition";
    let plane = World::plane().flag(testbed::Component::ApiServer, flag).scheduler();
    let fleet = Fleet::start(Crds::Own("v1beta2"), plane, None).await;
    let domains = cloud.failure_domains().map(|name| json!({"name": name}));
    let status = json!({"status": {"failureDomains": domains}});
    fleet.patch("Cluster", "prod/status", status).await.unwrap();
    fleet.add("small", json!({"cloud": format!("{cloud:?}")})).await;
    fleet.make_member("small").await.unwrap();

    let world = &fleet.world;
    let version = format!("{}/v1alpha1", CLASS.0);
    let class = json!({"apiVersion": version, "kind": CLASS.1, "metadata": {"name": "default"}, "spec": {}});
    world.create(&class).await;
    world.create(&V1.pool("default", CLASS)).await;
    let mut settings = quick_settings();
    (settings.batch_idle, settings.batch_max) = (Duration::ZERO, Duration::ZERO);
    let builder = Operator::builder(world.plane.client())
        .controllers(LIFECYCLE)
        .controllers([Controller::Provisioning, Controller::Disruption])
        .settings(settings)
        .provider(Arc::new(connect(world.plane.client()).await));
    let joiner = Embedded::start(builder.cluster_id(CLUSTER_ID)).await;
    (fleet, joiner)
}

/// Creates a pod that needs a node of its own. Returns that Node and its Machine, once the pod is bound.
async fn place(fleet: &Fleet, pod_name: &str, spec: Value) -> (Value, Value) {
    let spec = with(json!({"containers": [container("1500m")]}), spec);
    fleet.world.create(&with(pod(pod_name, ""), json!({"spec": spec}))).await;
    let is_bound = |it: &Value| it["spec"]["nodeName"].is_string();
    let bound = fleet.world.wait_for("pods", pod_name, "to be bound", is_bound).await;
    let node = text(&bound, "/spec/nodeName");
    (fleet.world.get("nodes", node).await, fleet.get("Machine", node).await.unwrap().unwrap())
}

async fn a_pod_reaches_its_volume(cloud: Cloud) {
    let (fleet, _joiner) = start(cloud).await;
    let (world, [_, wanted, default]) = (&fleet.world, cloud.failure_domains());
    let selector = json!({"nodeSelector": {"kubernetes.io/arch": "amd64"}});
    let (node, machine) = place(&fleet, "first", selector).await;
    assert_eq!(machine["spec"]["failureDomain"], Value::Null);
    for key in [ZONE, TYPE] {
        assert_eq!(node["metadata"]["labels"][key], cloud.labels(default)[key]);
    }

    // No Node has been in the volume's failure domain.
    let key = cloud.topology_key();
    let place_of = cloud.topology(wanted)[key].take();
    let terms = [json!({"matchExpressions": [one_of(key, &[text(&place_of, "")])]})];
    let (modes, size) = (["ReadWriteOnce"], json!({"storage": "1Gi"}));
    let volume = json!({
        "accessModes": modes, "capacity": size, "csi": {"driver": "disks", "volumeHandle": "a"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
    });
    let claim =
        json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": "data"});
    for (kind, spec) in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)] {
        let object =
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": "data"}, "spec": spec});
        world.create(&object).await;
    }
    let volumes = [json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}})];
    let (node, machine) = place(&fleet, "second", json!({"volumes": volumes})).await;
    assert_eq!(machine["spec"]["failureDomain"], wanted);
    assert_eq!(node["metadata"]["labels"][ZONE], cloud.labels(wanted)[ZONE]);
    assert_eq!(node["metadata"]["labels"][key], place_of, "the kubelet has refused the driver");
    assert_eq!(fleet.started().len(), 2);
    let claims = world.list("nodeclaims").await;
    let failure = "/metadata/annotations/joiner~1failure";
    assert!(!claims.iter().any(|it| is_drifted(it) || it.pointer(failure).is_some()), "{claims:?}");
}

#[tokio::test]
async fn a_pod_reaches_its_volume_on_azure() {
    a_pod_reaches_its_volume(Cloud::Azure).await;
}

#[tokio::test]
async fn a_pod_reaches_its_volume_on_hetzner() {
    a_pod_reaches_its_volume(Cloud::Hetzner).await;
}

#[tokio::test]
async fn a_node_on_aws_follows_its_deployments_labels_and_is_reported_when_it_is_too_old() {
    let (fleet, _joiner) = start(Cloud::Aws).await;
    let (world, tier) = (&fleet.world, "node.cluster.x-k8s.io/tier");
    let (node, _) = place(&fleet, "first", json!({"nodeSelector": {ZONE: "us-east-1b"}})).await;
    assert_eq!(node["metadata"]["labels"][TYPE], "m5.large");

    let mut edits = 0;
    for value in [json!("gold"), Value::Null] {
        let labels = json!({"spec": {"template": {"metadata": {"labels": {tier: value}}}}});
        fleet.patch("MachineDeployment", "small", labels).await.unwrap();
        until(&format!("the label to be {value}"), async || {
            // An edit of the class makes Joiner check for drift now, and not within five minutes.
            edits += 1;
            let unrelated = json!({"key": format!("edit-{edits}"), "operator": "DoesNotExist"});
            let spec = json!({"scalableResourceSelector": {"matchExpressions": [unrelated]}});
            world.patch("clusterapinodeclasses", "default", &json!({"spec": spec})).await;
            let has_it =
                async || world.get("nodes", name(&node)).await["metadata"]["labels"][tier] == value;
            testbed::eventually("the label", Duration::from_secs(5), has_it).await
        })
        .await;
    }

    let upgrade = json!({"spec": {"topology": {"version": "v1.37.0"}}});
    fleet.patch("Cluster", "prod", upgrade).await.unwrap();
    let skew =
        world.wait_reason("nodepools", "default", "VersionsSupported", "KubeletsTooOld").await;
    assert!(text(&skew, "/message").contains("has v1.34.3"), "{skew}");
    assert_eq!(fleet.started().len(), 1);
}
