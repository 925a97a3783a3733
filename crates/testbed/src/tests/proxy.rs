use std::{
    process::Command,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::BoxStream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, ResourceExt, api::WatchEvent};
use tokio::{task::JoinHandle, time::timeout};

use super::{PATIENCE, config_map};
use crate::{ControlPlane, Proxy, Request, Verb, eventually};

/// How long to listen before concluding that nothing comes.
const QUIET: Duration = Duration::from_millis(200);

type Events = BoxStream<'static, kube::Result<WatchEvent<ConfigMap>>>;

/// A proxy and a namespace of its own, so that the scenarios can share a control plane.
struct Scene {
    proxy: Proxy,
    proxied: Api<ConfigMap>,
    direct: Api<ConfigMap>,
}

impl Scene {
    async fn new(cluster: &ControlPlane, namespace: &str) -> Self {
        let manifest =
            format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: {namespace}}}}}");
        cluster.apply(&manifest).await.unwrap();
        let proxy = cluster.proxy().await.unwrap();
        let proxied = Api::namespaced(proxy.client(), namespace);
        Self { proxy, proxied, direct: Api::namespaced(cluster.client(), namespace) }
    }

    fn create(&self, name: &str) -> JoinHandle<kube::Result<ConfigMap>> {
        let (api, map) = (self.proxied.clone(), config_map(name));
        tokio::spawn(async move { api.create(&Default::default(), &map).await })
    }

    /// The status code that a create gets, if it gets a reply.
    async fn try_create(&self, name: &str) -> Option<u16> {
        match self.create(name).await.unwrap() {
            Ok(_) => Some(201),
            Err(kube::Error::Api(status)) => Some(status.code),
            Err(_) => None,
        }
    }

    async fn create_directly(&self, name: &str) {
        self.direct.create(&Default::default(), &config_map(name)).await.unwrap();
    }

    async fn exists(&self, name: &str) -> bool {
        self.direct.get_opt(name).await.unwrap().is_some()
    }

    async fn watch(&self) -> Events {
        let version =
            self.direct.list(&Default::default()).await.unwrap().metadata.resource_version;
        self.proxied.watch(&Default::default(), &version.unwrap()).await.unwrap().boxed()
    }
}

async fn next(events: &mut Events) -> String {
    loop {
        return match timeout(PATIENCE, events.next()).await.unwrap() {
            Some(Ok(WatchEvent::Bookmark(_))) => continue,
            Some(Ok(WatchEvent::Added(map))) => map.name_any(),
            Some(Ok(WatchEvent::Error(status))) => status.code.to_string(),
            Some(Ok(other)) => panic!("unexpected {other:?}"),
            Some(Err(_)) | None => "closed".to_owned(),
        };
    }
}

#[tokio::test]
async fn injects_faults() {
    let began = Instant::now();
    let cluster = ControlPlane::builder().start().await.unwrap();
    println!("started in {:?}", began.elapsed());

    fails_and_records(Scene::new(&cluster, "fail").await).await;
    disconnects(Scene::new(&cluster, "disconnect").await).await;
    holds(Scene::new(&cluster, "hold").await).await;
    silences(Scene::new(&cluster, "silence").await).await;
    interrupts_watches(Scene::new(&cluster, "watch").await).await;
    serves_a_blocking_kubectl(&cluster).await;
    survives_a_restart(Scene::new(&cluster, "restart").await, &cluster).await;
}

async fn fails_and_records(scene: Scene) {
    let rule = scene.proxy.on(|it| it.is(Verb::Create, "configmaps")).skip(1).times(2).fail(429);
    for (name, code) in [("a", 201), ("b", 429), ("b", 429), ("b", 201)] {
        assert_eq!(scene.try_create(name).await, Some(code));
    }
    assert_eq!(rule.hits(), 2);

    let rule = scene.proxy.on(Request::is_write).after_forwarding().fail(500);
    assert_eq!(scene.try_create("c").await, Some(500));
    drop(rule);
    assert_eq!(scene.try_create("c").await, Some(409));

    let requests = scene.proxy.requests();
    let codes: Vec<_> = requests.iter().map(|it| (it.code.unwrap(), it.server_code)).collect();
    let (passed, failed) = ((201, Some(201)), (429, None));
    assert_eq!(codes, [passed, failed, failed, passed, (500, Some(201)), (409, Some(409))]);
    assert!(requests.is_sorted_by_key(|it| it.arrived));
    assert_eq!(scene.proxy.count(|it| it.name == "b" && it.body["kind"] == "ConfigMap"), 3);
    scene.proxy.clear_requests();
    assert_eq!(scene.proxy.count(|_| true), 0);
}

async fn disconnects(scene: Scene) {
    let _before = scene.proxy.on(|it| it.name == "lost").disconnect();
    let _after = scene.proxy.on(|it| it.name == "applied").after_forwarding().disconnect();
    assert_eq!((scene.try_create("lost").await, scene.exists("lost").await), (None, false));
    assert_eq!((scene.try_create("applied").await, scene.exists("applied").await), (None, true));
}

async fn holds(scene: Scene) {
    let hold = scene.proxy.on(Request::is_write).once().hold();
    let caller = scene.create("orphan");
    assert_eq!(hold.reached().await.unwrap().name, "orphan");
    caller.abort();
    assert_eq!(scene.try_create("other").await, Some(201));
    assert!(!scene.exists("orphan").await);
    hold.release();
    eventually("the late create", PATIENCE, async || scene.exists("orphan").await).await.unwrap();

    let hold = scene.proxy.on(Request::is_write).hold();
    let caller = scene.create("discarded");
    hold.reached().await.unwrap();
    hold.discard();
    assert!(caller.await.unwrap().is_err());
    assert!(!scene.exists("discarded").await);

    let hold = scene.proxy.on(Request::is_write).after_forwarding().hold();
    let caller = scene.create("applied");
    assert_eq!(hold.reached().await.unwrap().server_code, Some(201));
    assert!(scene.exists("applied").await && !caller.is_finished());
    hold.release();
    caller.await.unwrap().unwrap();
}

async fn silences(scene: Scene) {
    let mut events = scene.watch().await;
    let silence = scene.proxy.on(|_| true).silence();
    scene.create_directly("a").await;
    let (impatient, patient) = (scene.create("abandoned"), scene.create("b"));
    eventually("both creates", PATIENCE, async || silence.hits() == 3).await.unwrap();
    impatient.abort();
    assert!(timeout(QUIET, next(&mut events)).await.is_err());
    assert!(!patient.is_finished());

    drop(silence);
    patient.await.unwrap().unwrap();
    assert_eq!([next(&mut events).await, next(&mut events).await], ["a", "b"]);
    assert!(!scene.exists("abandoned").await);
}

async fn interrupts_watches(scene: Scene) {
    let mut old = scene.watch().await;
    let silence = scene.proxy.silence_watches(|it| it.resource == "configmaps");
    assert_eq!(silence.hits(), 1);
    let mut new = scene.watch().await;
    // Large enough to arrive in several pieces.
    let mut large = config_map("large");
    large.data = Some([("key".to_owned(), "x".repeat(500_000))].into());
    scene.direct.create(&Default::default(), &large).await.unwrap();
    assert_eq!(next(&mut new).await, "large");

    assert_eq!(scene.proxy.expire_watches(|it| it.resource == "nodes"), 0);
    assert_eq!(scene.proxy.expire_watches(|_| true), 2);
    for events in [&mut old, &mut new] {
        assert_eq!([next(events).await, next(events).await], ["410", "closed"]);
    }

    let mut events = scene.watch().await;
    assert_eq!(scene.proxy.cut_watches(|_| true), 1);
    assert_eq!(next(&mut events).await, "closed");

    let _rule = scene.proxy.on(|it| it.verb == Verb::Watch).once().expire();
    assert_eq!(next(&mut scene.watch().await).await, "410");
}

async fn serves_a_blocking_kubectl(cluster: &ControlPlane) {
    let proxy = cluster.proxy().await.unwrap();
    let kubectl = Command::new(cluster.kubectl())
        .env("HOME", cluster.dir())
        .env("KUBECONFIG", proxy.kubeconfig())
        .args(["get", "namespace", "default"])
        .output()
        .unwrap();
    assert!(kubectl.status.success(), "{kubectl:?}");
    assert_eq!(proxy.count(|it| it.is(Verb::Get, "namespaces")), 1);
}

async fn survives_a_restart(scene: Scene, cluster: &ControlPlane) {
    assert_eq!(scene.try_create("before").await, Some(201));
    let mut events = scene.watch().await;
    cluster.restart_api_server().await.unwrap();
    assert_eq!(next(&mut events).await, "closed");
    assert!(scene.exists("before").await);
    assert_eq!(scene.try_create("after").await, Some(201));
}
