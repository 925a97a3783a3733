//! The simulated kubelet: makes simulated Nodes Ready, renews their Leases, and starts and stops
//! their pods.

use std::{convert::Infallible, fmt, sync::Arc, time::Duration};

use cloudprovider::kwok;
use cluster_state::{Kind, Object, ResourceType, View};
use futures::FutureExt;
use kube::api::Patch;
use lifecycle_api::{Node, Pod};
use lifecycle_core::Meta;
use serde_json::{Value, json};

use crate::{
    Controller, Error, clock,
    runtime::{Backoff, Context, Queue, Requeue, Target, definition::*, run_all},
};

pub(crate) static DEF: ControllerDef = ControllerDef {
    id: Controller::Kwok,
    watches: &[Kind::Node, Kind::Pod],
    keys: None,
    rbac: &[("nodes/status", &["patch"]), ("pods/status", &["patch"]), ("pods", &["delete"])],
    calls: &[],
    flags: &[
        Flag(
            "kwok-heartbeat",
            Field::Time(|s| &mut s.kwok_heartbeat, MIN_INTERVAL),
            "How often the simulated kubelet renews each Node's Lease",
        ),
        Flag(
            "kwok-pod-start-delay",
            Field::Time(|s| &mut s.kwok_pod_start_delay, Duration::ZERO),
            "How long a pod on a simulated Node takes to become Ready",
        ),
    ],
    gauges: |_, _, _| (),
    run: Run::Task(|context| run(context).boxed()),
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

fn running_node<'a>(view: &'a View, name: &str) -> Option<&'a Arc<Node>> {
    view.node(name).filter(|node| kwok::is_simulated(node) && !kwok::is_silent(node))
}

/// The pod, if its kubelet has something to do for it.
fn pod_to_sync(view: &View, pod: &Pod) -> Option<PodName> {
    let is_waiting = pod.meta.is_deleting() || !pod.status.is_ready && !pod.is_finished();
    let name = || PodName { namespace: pod.meta.namespace.clone(), name: pod.meta.name.clone() };
    (is_waiting && running_node(view, &pod.node_name).is_some()).then(name)
}

async fn run(context: &Context) -> Infallible {
    let (nodes, pods) = (Queue::new("kwok", 16), Queue::new("kwok", 16));
    let (node_trigger, pod_trigger) = (nodes.trigger(), pods.trigger());
    let enqueue = move |view: &View, object: &Object| match object {
        Object::Node(node) if kwok::is_simulated(node) => {
            node_trigger.now(node.meta.name.clone());
            pod_trigger.all(view.pods_on(&node.meta.name).filter_map(|pod| pod_to_sync(view, pod)));
        }
        Object::Pod(pod) => pod_trigger.all(pod_to_sync(view, pod)),
        _ => {}
    };
    let on_change = enqueue.clone();
    let _subscription = context.cluster.subscribe(move |view, change| {
        change.objects().last().into_iter().for_each(|it| on_change(view, it))
    });
    {
        let view = context.cluster.view();
        view.all::<Node>().for_each(|node| enqueue(&view, &Object::Node(node.clone())));
    }
    let heartbeats = Backoff::new(context.settings.kwok_heartbeat, context.settings.kwok_heartbeat);
    let starting = Backoff::new(Duration::ZERO, Duration::ZERO);
    run_all!(
        nodes.run(context, |name| reconcile_node(context, &heartbeats, name)),
        pods.run(context, |name| reconcile_pod(context, &starting, name))
    )
}

async fn reconcile_node(
    context: &Context,
    heartbeats: &Backoff<String>,
    name: String,
) -> Result<Requeue, Error> {
    let Some(node) = running_node(&context.cluster.view(), &name).cloned() else {
        heartbeats.forget(&name);
        return Ok(Requeue::Never);
    };
    let (now, interval) = (clock::now(), context.settings.kwok_heartbeat);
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
    // Spread the renewals of Nodes that start together over the interval.
    if !heartbeats.contains(&name) {
        heartbeats.hold(&name, interval.mul_f64(fastrand::f64()));
    }
    if let Some(pause) = heartbeats.wait(&name) {
        return Ok(Requeue::After(pause));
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
    Ok(Requeue::After(heartbeats.hold(&name, interval)))
}

async fn reconcile_pod(
    context: &Context,
    starting: &Backoff<PodName>,
    name: PodName,
) -> Result<Requeue, Error> {
    let pod = {
        let view = context.cluster.view();
        view.get::<Pod>(&name.namespace, &name.name)
            .filter(|pod| pod_to_sync(&view, pod).is_some())
            .cloned()
    };
    if pod.as_ref().is_none_or(|it| it.meta.is_deleting()) {
        starting.forget(&name);
    } else if !starting.contains(&name) {
        starting.hold(&name, context.settings.kwok_pod_start_delay);
    }
    if let Some(left) = starting.wait(&name) {
        return Ok(Requeue::After(left));
    }
    starting.forget(&name);
    let Some(pod) = pod else { return Ok(Requeue::Never) };
    if pod.meta.is_deleting() {
        return context.api.delete_pod(&pod, 0).await.map(|()| Requeue::Never);
    }
    let now = clock::now();
    let conditions = ["PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    let running = |name| json!({"name": name, "ready": true, "started": true, "state": {"running": {"startedAt": now}}});
    let status = json!({
        "phase": "Running",
        "startTime": pod.status.started.unwrap_or(now),
        "conditions": conditions,
        "containerStatuses": pod.spec.containers.iter().map(running).collect::<Vec<_>>(),
    });
    report_status(context, Kind::Pod, &pod.meta, status).await.map(|()| Requeue::Never)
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
