//! The stand-in kubelet: makes simulated Nodes Ready, renews their Leases, and starts and stops
//! their pods.

use std::{convert::Infallible, fmt, sync::Arc};

use cloudprovider::kwok;
use cluster_state::{Kind, Object, ResourceType, View};
use jiff::Timestamp;
use kube::api::Patch;
use lifecycle_api::{Node, Pod};
use lifecycle_core::Meta;
use serde_json::{Value, json};

use crate::{
    Error,
    runtime::{Context, Next, Pacer, Queue, Target},
};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct PodName {
    namespace: String,
    name: String,
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

fn living_node<'a>(view: &'a View, name: &str) -> Option<&'a Arc<Node>> {
    view.node(name).filter(|node| kwok::is_simulated(node) && !kwok::is_silent(node))
}

/// The pod, if its kubelet has something to do for it.
fn chore(view: &View, pod: &Pod) -> Option<PodName> {
    let is_waiting = pod.meta.is_deleting() || !pod.status.is_ready && !pod.is_finished();
    let name = || PodName { namespace: pod.meta.namespace.clone(), name: pod.meta.name.clone() };
    (is_waiting && living_node(view, &pod.node_name).is_some()).then(name)
}

pub(crate) async fn run(context: &Context) -> Infallible {
    let (nodes, pods) = (Queue::new("kwok", 16), Queue::new("kwok", 16));
    let (node_trigger, pod_trigger) = (nodes.trigger(), pods.trigger());
    let notice = move |view: &View, object: &Object| match object {
        Object::Node(node) if kwok::is_simulated(node) => {
            node_trigger.now(node.meta.name.clone());
            pod_trigger.all(view.pods_on(&node.meta.name).filter_map(|pod| chore(view, pod)));
        }
        Object::Pod(pod) => pod_trigger.all(chore(view, pod)),
        _ => {}
    };
    let on_change = notice.clone();
    let _subscription = context.cluster.subscribe(move |view, change| {
        change.objects().last().into_iter().for_each(|it| on_change(view, it))
    });
    {
        let view = context.cluster.view();
        view.all::<Node>().for_each(|node| notice(&view, &Object::Node(node.clone())));
    }
    let heartbeats = Pacer::new(context.settings.kwok_heartbeat, context.settings.kwok_heartbeat);
    tokio::select! {
        never = nodes.run(&context.cluster, |name| tend_node(context, &heartbeats, name)) => never,
        never = pods.run(&context.cluster, |name| tend_pod(context, name)) => never,
    }
}

async fn tend_node(
    context: &Context,
    heartbeats: &Pacer<String>,
    name: String,
) -> Result<Next, Error> {
    let Some(node) = living_node(&context.cluster.view(), &name).cloned() else {
        heartbeats.forget(&name);
        return Ok(Next::Idle);
    };
    let (now, interval) = (Timestamp::now(), context.settings.kwok_heartbeat);
    if !node.is_ready() {
        let condition = |kind, status, reason| {
            json!({"type": kind, "status": status, "reason": reason, "message": "simulated by Joiner",
                   "lastHeartbeatTime": now, "lastTransitionTime": now})
        };
        let conditions = [
            condition("Ready", "True", "KubeletReady"),
            condition("MemoryPressure", "False", "KubeletHasSufficientMemory"),
            condition("DiskPressure", "False", "KubeletHasNoDiskPressure"),
            condition("PIDPressure", "False", "KubeletHasSufficientPID"),
        ];
        report_status(context, Kind::Node, &node.meta, json!({"conditions": conditions})).await?;
    }
    // Nodes that start together should not renew together.
    if !heartbeats.knows(&name) {
        heartbeats.hold(&name, interval.mul_f64(fastrand::f64()));
    }
    if let Some(pause) = heartbeats.wait(&name) {
        return Ok(Next::After(pause));
    }
    let mut meta = Meta::named(&name);
    meta.namespace = "kube-node-lease".into();
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {
            "name": name,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.meta.uid}],
        },
        "spec": {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": format!("{now:.6}")},
    });
    let leases = ResourceType::new("coordination.k8s.io/v1", "Lease", "leases");
    context.api.patch(Target::new(&leases, &meta), &Patch::Apply(lease)).await?;
    Ok(Next::After(heartbeats.hold(&name, interval)))
}

async fn tend_pod(context: &Context, name: PodName) -> Result<Next, Error> {
    let pod = {
        let view = context.cluster.view();
        view.get::<Pod>(&name.namespace, &name.name)
            .filter(|pod| chore(&view, pod).is_some())
            .cloned()
    };
    let Some(pod) = pod else { return Ok(Next::Idle) };
    if pod.meta.is_deleting() {
        return context.api.delete_pod(&pod, 0).await.map(|()| Next::Idle);
    }
    let now = Timestamp::now();
    let conditions = ["PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    let running = |name| json!({"name": name, "ready": true, "started": true, "state": {"running": {"startedAt": now}}});
    let status = json!({
        "phase": "Running",
        "startTime": pod.status.started.unwrap_or(now),
        "conditions": conditions,
        "containerStatuses": pod.spec.containers.iter().map(running).collect::<Vec<_>>(),
    });
    report_status(context, Kind::Pod, &pod.meta, status).await.map(|()| Next::Idle)
}

/// A strategic patch merges conditions by type, so those of other writers stay.
async fn report_status(
    context: &Context,
    kind: Kind,
    meta: &Meta,
    status: Value,
) -> Result<(), Error> {
    let patch = Patch::Strategic(json!({"metadata": {"uid": meta.uid}, "status": status}));
    let reply =
        context.api.patch(Target::new(&kind.resource_type(), meta).sub("status"), &patch).await?;
    kind.decode(&reply).into_iter().for_each(|object| context.cluster.observe(object));
    Ok(())
}
