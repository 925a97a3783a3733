//! Acts as each running instance's kubelet, and as the cloud's controller, which deletes the Nodes
//! of terminated instances.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use http::Method;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    runtime::{WatchStreamExt, watcher},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{task::JoinHandle, time::sleep};

use super::{Account, State, boot};

const POLL: Duration = Duration::from_millis(50);
const IN_FLIGHT: usize = 16;

/// The kubelets of an account's instances. They stop when this is dropped.
#[derive(Debug)]
#[must_use = "the kubelets stop when this is dropped"]
pub struct Kubelets(JoinHandle<()>);

enum Step {
    Register(Value),
    Renew,
    Remove,
}

impl Kubelets {
    pub(super) fn start(client: Client, account: Arc<Mutex<Account>>) -> Self {
        Self(tokio::spawn(async move {
            tokio::join!(run_nodes(client.clone(), account.clone()), run_pods(client, account));
        }))
    }
}

impl Drop for Kubelets {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The status of the answer, or 503 if there is none, with any error's text.
async fn send(
    client: &Client,
    method: Method,
    url: String,
    form: &str,
    body: Value,
) -> (u16, String) {
    let request = http::Request::builder()
        .method(method)
        .uri(url)
        .header("content-type", format!("application/{form}"));
    let Ok(request) = request.body(body.to_string().into_bytes()) else {
        return (400, String::new());
    };
    match client.request_text(request).await {
        Ok(_) => (200, String::new()),
        Err(kube::Error::Api(status)) => (status.code, status.message),
        Err(error) => (503, error.to_string()),
    }
}

/// What is due. `registered` has when each Node's Lease was last renewed.
fn steps(
    account: &mut Account,
    registered: &HashMap<String, Instant>,
) -> Vec<(usize, String, Step)> {
    account.advance();
    let mut steps = Vec::new();
    for index in 0..account.instances.len() {
        let instance = &account.instances[index];
        let step = match (instance.state, registered.get(&instance.name)) {
            (State::Running, None) if instance.boot_error.is_none() => {
                boot::node(account, instance).map(Step::Register)
            }
            (State::Running, Some(at))
                if account.heartbeat.is_some_and(|it| at.elapsed() >= it) =>
            {
                Ok(Step::Renew)
            }
            (State::Terminated, Some(_)) => Ok(Step::Remove),
            _ => continue,
        };
        match step {
            Ok(step) => steps.push((index, instance.name.clone(), step)),
            Err(why) => account.instances[index].boot_error = Some(why),
        }
    }
    steps
}

async fn perform(client: Client, name: &str, step: &Step) -> (u16, String) {
    match step {
        Step::Register(node) => {
            send(&client, Method::POST, "/api/v1/nodes".into(), "json", node.clone()).await
        }
        Step::Remove => {
            send(&client, Method::DELETE, format!("/api/v1/nodes/{name}"), "json", json!({})).await
        }
        Step::Renew => {
            let spec = json!({"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": format!("{:.6}", Timestamp::now())});
            let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": spec});
            let url = format!(
                "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}?fieldManager=kubelet"
            );
            send(&client, Method::PATCH, url, "apply-patch+yaml", lease).await
        }
    }
}

async fn run_nodes(client: Client, account: Arc<Mutex<Account>>) {
    let mut registered = HashMap::new();
    loop {
        let due = steps(&mut account.lock(), &registered);
        let start = |(index, name, step): (usize, String, Step)| {
            let client = client.clone();
            async move { (perform(client, &name, &step).await, index, name, step) }
        };
        let mut done = stream::iter(due.into_iter().map(start).collect::<Vec<_>>())
            .buffer_unordered(IN_FLIGHT);
        while let Some(((status, message), index, name, step)) = done.next().await {
            match (step, status) {
                (Step::Register(_), 200 | 409) | (Step::Renew, _) => {
                    _ = registered.insert(name, Instant::now())
                }
                (Step::Register(_), 400 | 422) => {
                    account.lock().instances[index].boot_error = Some(message)
                }
                (Step::Remove, 200 | 404) => _ = registered.remove(&name),
                _ => {}
            }
        }
        sleep(POLL).await;
    }
}

async fn run_pods(client: Client, account: Arc<Mutex<Account>>) {
    let pods =
        watcher(Api::<Pod>::all(client.clone()), watcher::Config::default()).default_backoff();
    let sync = move |pod: Result<Pod, watcher::Error>| {
        sync_pod(client.clone(), account.clone(), pod.unwrap_or_default())
    };
    pods.applied_objects().for_each_concurrent(IN_FLIGHT, sync).await;
}

/// Starts or stops a pod at once.
async fn sync_pod(client: Client, account: Arc<Mutex<Account>>, pod: Pod) {
    let (meta, node) = (pod.metadata, pod.spec.and_then(|it| it.node_name).unwrap_or_default());
    let is_pending = pod.status.and_then(|it| it.phase).is_none_or(|it| it == "Pending");
    let (namespace, name) = (meta.namespace.unwrap_or_default(), meta.name.unwrap_or_default());
    let url = format!("/api/v1/namespaces/{namespace}/pods/{name}");
    let (method, url, form, body) = if meta.deletion_timestamp.is_some() {
        (
            Method::DELETE,
            url,
            "json",
            json!({"gracePeriodSeconds": 0, "preconditions": {"uid": meta.uid}}),
        )
    } else if is_pending {
        let now = format!("{:.0}", Timestamp::now());
        let conditions = ["Initialized", "ContainersReady", "Ready"]
            .map(|it| json!({"type": it, "status": "True", "lastTransitionTime": now}));
        let status = json!({"phase": "Running", "startTime": now, "conditions": conditions});
        (
            Method::PATCH,
            url + "/status",
            "strategic-merge-patch+json",
            json!({"metadata": {"uid": meta.uid}, "status": status}),
        )
    } else {
        return;
    };
    let is_running =
        || account.lock().instances.iter().any(|it| it.name == node && it.state == State::Running);
    while is_running()
        && send(&client, method.clone(), url.clone(), form, body.clone()).await.0 >= 500
    {
        sleep(POLL).await;
    }
}
