//! Fixtures for the tests of pure decisions. Each builder takes a JSON merge patch.

use std::{sync::Arc, time::Duration};

use cloudprovider::{CloudProvider, Instance, fake::Fake};
use cluster_state::{Cluster, Kind, Object};
use futures::FutureExt;
use jiff::Timestamp;
use lifecycle_api::{ApiVersion, Catalogue, Claim, Key, Node, Pool, Stage, keys};
use lifecycle_core::names;
use serde_json::{Value, json};

use crate::{
    Settings,
    runtime::{CloudInfo, Scope, Snapshot},
};

/// The time of every [`Fixture`], unless a test moves it.
pub(crate) const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub(crate) fn ago(seconds: u64) -> Timestamp {
    NOW - Duration::from_secs(seconds)
}

/// A cache, with all else that a [`Snapshot`] needs. The default scope includes every object.
pub(crate) struct Fixture {
    pub(crate) cluster: Cluster,
    pub(crate) settings: Settings,
    pub(crate) scope: Scope,
    pub(crate) now: Timestamp,
}

impl Fixture {
    pub(crate) fn new(objects: impl IntoIterator<Item = Value>) -> Self {
        let (settings, scope) = Default::default();
        let fixture = Self { cluster: Cluster::new([]), settings, scope, now: NOW };
        objects.into_iter().for_each(|object| fixture.put(object));
        fixture
    }

    /// Adds or replaces an object of any cached kind. A field that does not decode makes it
    /// unreadable, as it would in a watch.
    pub(crate) fn put(&self, object: Value) {
        let versioned = ApiVersion::ALL.iter().flat_map(|it| [Kind::Claim(*it), Kind::Pool(*it)]);
        let mut kinds = versioned.chain([
            Kind::Node,
            Kind::Pod,
            Kind::DaemonSet,
            Kind::DisruptionBudget,
            Kind::Deployment,
            Kind::StatefulSet,
            Kind::Job,
            Kind::Service,
            Kind::ResourceQuota,
            Kind::Namespace,
            Kind::VolumeClaim,
            Kind::Volume,
            Kind::StorageClass,
            Kind::CsiNode,
            Kind::VolumeAttachment,
            Kind::NodeOverlay,
            Kind::CapacityBuffer,
            Kind::PoolState,
        ]);
        let name = object["kind"].as_str().unwrap();
        let class = name.ends_with("NodeClass").then_some(Kind::NodeClass);
        let kind = kinds.find(|kind| kind.resource_type().kind == name).or(class).unwrap();
        self.cluster.observe(kind.decode(&object.to_string()).unwrap());
    }

    /// Stores a claim that a decision has changed.
    pub(crate) fn put_claim(&self, claim: Claim) {
        self.cluster.observe(Object::Claim(Arc::new(claim)));
    }

    pub(crate) fn snapshot<T>(&self, read: impl FnOnce(Snapshot<'_>) -> T) -> T {
        let (view, now) = (&*self.cluster.view(), self.now);
        read(Snapshot { view, settings: &self.settings, scope: &self.scope, now })
    }

    /// The claim of this name, in either version.
    pub(crate) fn claim(&self, name: &str) -> Arc<Claim> {
        let view = self.cluster.view();
        ApiVersion::ALL.iter().find_map(|it| view.claim(&Key::new(*it, name))).unwrap().clone()
    }

    /// The pool of this name, in either version.
    pub(crate) fn pool(&self, name: &str) -> Arc<Pool> {
        let view = self.cluster.view();
        ApiVersion::ALL.iter().find_map(|it| view.pool(&Key::new(*it, name))).unwrap().clone()
    }

    pub(crate) fn node(&self, name: &str) -> Arc<Node> {
        self.cluster.view().node(name).unwrap().clone()
    }
}

/// The fake provider, which is idempotent and has no class objects, in the cluster `test`.
pub(crate) fn cloud() -> CloudInfo {
    CloudInfo { provider: Fake::new().info(), cluster_id: "test".into() }
}

/// `small` (2 CPUs, 8Gi) and `large` (16 CPUs, 64Gi), each in `zone-a` and `zone-b`. A CPU costs
/// 0.05 on demand and 0.02 as spot.
pub(crate) fn catalogue() -> Catalogue {
    Fake::new().instance_types(&Default::default()).now_or_never().unwrap().unwrap()
}

/// The running instance of the claim `name`.
pub(crate) fn instance(name: &str) -> Instance {
    let mut it = Instance::default();
    (it.provider_id, it.cluster_id) = (format!("fake://{name}"), Some("test".into()));
    it.claim_uid = Some(format!("uid-{name}"));
    [it.instance_type, it.zone, it.capacity_type] = ["small", "zone-a", "spot"].map(Into::into);
    it
}

/// `object` with `patch` merged in. A list in the patch replaces the object's.
pub(crate) fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

/// An object with the UID `uid-<name>`, created a minute ago.
fn object(api_version: &str, kind: &str, name: &str, rest: Value) -> Value {
    let meta = json!({"name": name, "uid": format!("uid-{name}"), "creationTimestamp": ago(60)});
    with(json!({"apiVersion": api_version, "kind": kind, "metadata": meta}), rest)
}

fn class_ref() -> Value {
    json!({"group": "testing.joiner.internal", "kind": "FakeNodeClass", "name": "default"})
}

fn machine_labels() -> Value {
    json!({
        keys::NODE_POOL: "default", keys::CAPACITY_TYPE: "spot", names::INSTANCE_TYPE: "small",
        names::ZONE: "zone-a", names::ARCH: "amd64", names::OS: "linux",
    })
}

fn machine_size() -> Value {
    let size = json!({"cpu": "2", "memory": "8Gi", "pods": "110"});
    json!({"capacity": size, "allocatable": size})
}

/// A NodePool without requirements or limits that never removes an empty node.
pub(crate) fn pool(name: &str, patch: Value) -> Value {
    let template = json!({"spec": {"nodeClassRef": class_ref(), "requirements": []}});
    let spec = json!({"template": template, "disruption": {"consolidateAfter": "Never"}});
    with(object("karpenter.sh/v1", "NodePool", name, json!({"spec": spec})), patch)
}

/// The PoolState of the NodePool `default`.
pub(crate) fn state(patch: Value) -> Value {
    object("joiner.internal/v1", "PoolState", "nodepool.default", patch)
}

/// The patch that sets one record of a [`state`].
pub(crate) fn recorded(key: &str, value: impl ToString) -> Value {
    json!({"spec": {"records": {key: value.to_string()}}})
}

/// A NodeClaim of the pool `default`, as provisioning creates it.
pub(crate) fn claim(name: &str, patch: Value) -> Value {
    let metadata = json!({"labels": {keys::NODE_POOL: "default"}});
    let spec = json!({"nodeClassRef": class_ref(), "requirements": []});
    let rest = json!({"metadata": metadata, "spec": spec});
    with(object("karpenter.sh/v1", "NodeClaim", name, rest), patch)
}

/// A [`claim`] that reached `stage` a minute ago, with the [`instance`] and the [`node`] of its name.
pub(crate) fn claim_at(stage: Stage, name: &str, patch: Value) -> Value {
    let stages = [Stage::Launched, Stage::Registered, Stage::Initialized];
    let reached = stages.iter().filter(|it| **it <= stage).map(|it| format!("{it:?}"));
    let reached = reached.chain((stage == Stage::Initialized).then(|| "Ready".into()));
    let conditions: Value = reached.map(|kind| condition(&kind, "True", 60)).collect();
    let (id, node) = (format!("fake://{name}"), (stage > Stage::Launched).then_some(name));
    let annotations = json!({
        keys::PROVIDER_ID: id, keys::LAUNCHED_FOR: format!("{name}/uid-{name}"),
        keys::CLUSTER_ID: "test",
    });
    let metadata = json!({
        "labels": machine_labels(), "annotations": annotations, "finalizers": [keys::FINALIZER],
    });
    let status = json!({"providerID": id, "nodeName": node, "conditions": conditions});
    with(claim(name, json!({"metadata": metadata, "status": with(machine_size(), status)})), patch)
}

/// A condition that has had `status` for `seconds`.
pub(crate) fn condition(kind: &str, status: &str, seconds: u64) -> Value {
    json!({"type": kind, "status": status, "reason": kind, "lastTransitionTime": ago(seconds)})
}

/// The Ready Node of the [`instance`] `name`, as its kubelet registers it.
pub(crate) fn new_node(name: &str, patch: Value) -> Value {
    let status = with(machine_size(), json!({"conditions": [condition("Ready", "True", 60)]}));
    let rest = json!({
        "metadata": {"labels": {names::HOSTNAME: name}},
        "spec": {"providerID": format!("fake://{name}")}, "status": status,
    });
    with(object("v1", "Node", name, rest), patch)
}

/// The Ready Node of the initialized claim `name`.
pub(crate) fn node(name: &str, patch: Value) -> Value {
    let uid = format!("uid-{name}");
    let owner = json!({
        "apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "name": name, "uid": uid,
        "blockOwnerDeletion": true,
    });
    let metadata = json!({
        "labels": with(machine_labels(), json!({keys::REGISTERED: "true", keys::INITIALIZED: "true"})),
        "annotations": {keys::LAUNCHED_FOR: format!("{name}/{uid}")},
        "finalizers": [keys::FINALIZER], "ownerReferences": [owner],
    });
    with(new_node(name, json!({"metadata": metadata})), patch)
}

/// A pod of a ReplicaSet that asks for one CPU and has the label `app: <name>`. It runs on `node`,
/// or is unschedulable if that is empty. Its owner accepts an outage, although it is the only replica.
pub(crate) fn pod(name: &str, node: &str, patch: Value) -> Value {
    let owner = json!({
        "apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": "set", "controller": true,
    });
    let status = if node.is_empty() {
        let refused =
            with(condition("PodScheduled", "False", 60), json!({"reason": "Unschedulable"}));
        json!({"phase": "Pending", "conditions": [refused]})
    } else {
        json!({"phase": "Running", "conditions": [condition("Ready", "True", 60)]})
    };
    let container = json!({"name": "main", "resources": {"requests": {"cpu": "1"}}});
    let rest = json!({
        "metadata": {"namespace": "default", "labels": {"app": name}, "ownerReferences": [owner], "annotations": {keys::SAFE_TO_EVICT: "true"}},
        "spec": {"nodeName": node, "containers": [container]}, "status": status,
    });
    with(object("v1", "Pod", name, rest), patch)
}

/// The patch for an object whose deletion began `seconds` ago.
pub(crate) fn deleted(seconds: u64) -> Value {
    json!({"metadata": {"deletionTimestamp": ago(seconds)}})
}

/// The patch that sets one annotation.
pub(crate) fn annotated(key: &str, value: impl ToString) -> Value {
    json!({"metadata": {"annotations": {key: value.to_string()}}})
}
