//! One scenario's node class, pool, cloud and proxy on a shared control plane, so that many
//! scenarios can run concurrently. The test acts as the kubelets and the controller manager.

use std::{ops::Deref, rc::Rc, sync::Arc, time::Duration};

use cloudprovider::{
    ClassKind, CloudProvider, Instance, ProviderInfo,
    fake::{Fake, Method},
};
use controllers::{Operator, Settings};
use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{Component, Proxy, Request, Verb};

use super::{interceptor::Interceptor, *};

/// An interval after which nothing happens again within a test.
pub(crate) const NEVER: Duration = Duration::from_hours(24);

/// A control plane that needs no controller manager to admit pods and to untaint Nodes.
pub(crate) async fn bare_world() -> Rc<World> {
    let flag = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition";
    Rc::new(World::on(World::plane().flag(Component::ApiServer, flag)).await)
}

/// Runs `scenario` once for each API version, at the same time and on one control plane.
pub(crate) async fn in_both_versions(scenario: impl AsyncFn(Site)) {
    let world = bare_world().await;
    let run =
        async |version: Version| scenario(Site::new(&world, version, version.name).await).await;
    join_all(VERSIONS.map(run)).await;
}

pub(crate) fn simulated_world() -> Rc<World> {
    Rc::new(World::in_memory())
}

/// Runs `scenario` for one API version and then for the other, each in memory.
pub(crate) async fn simulate_both_versions(scenario: impl AsyncFn(Site)) {
    for version in VERSIONS {
        scenario(Site::new(&simulated_world(), version, version.name).await).await;
    }
}

pub(crate) struct Site {
    pub(crate) version: Version,
    /// The name of its pool, and the start of its other names.
    pub(crate) tag: String,
    pub(crate) cloud: Fake,
    pub(crate) provider: Arc<Interceptor>,
    pub(crate) proxy: Proxy,
    pub(crate) settings: Settings,
    class: Class,
    pub(crate) world: Rc<World>,
}

impl Deref for Site {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl Site {
    /// Its cloud is not idempotent, and its calls take up to a second.
    pub(crate) async fn new(world: &Rc<World>, version: Version, tag: &str) -> Self {
        let class = Class(format!("{tag}.example.com").leak(), "Class");
        Self::of_class(world, version, tag, class).await
    }

    pub(crate) async fn of_class(
        world: &Rc<World>,
        version: Version,
        tag: &str,
        class: Class,
    ) -> Self {
        let mut info =
            ProviderInfo::new("fake", &format!("{tag}://"), ClassKind::new(class.0, class.1));
        info.call_timeout = Duration::from_secs(1);
        let cloud = Fake::new().with_info(info);
        world.create(&version.pool(tag, class)).await;
        Self {
            version,
            tag: tag.into(),
            provider: Arc::new(Interceptor::new(&cloud)),
            cloud,
            proxy: world.plane.proxy().await.unwrap(),
            settings: quick_settings(),
            class,
            world: world.clone(),
        }
    }

    /// Changes the cloud's `ProviderInfo` for operators that start later.
    pub(crate) fn describe_cloud(&self, change: impl FnOnce(&mut ProviderInfo)) {
        let mut info = self.cloud.info();
        change(&mut info);
        self.cloud.clone().with_info(info);
    }

    pub(crate) fn operator_through(&self, proxy: &Proxy) -> controllers::Builder {
        let version = if self.version == V1 { ApiVersion::V1 } else { ApiVersion::V1Alpha5 };
        let builder = Operator::builder(proxy.client()).controllers(LIFECYCLE).api_version(version);
        builder
            .settings(self.settings.clone())
            .provider(self.provider.clone())
            .cluster_id(CLUSTER_ID)
    }

    pub(crate) fn operator(&self) -> controllers::Builder {
        self.operator_through(&self.proxy)
    }

    pub(crate) async fn start(&self) -> Embedded {
        Embedded::start(self.operator()).await
    }

    pub(crate) fn named(&self, name: &str) -> String {
        format!("{}-{name}", self.tag)
    }

    /// Creates a claim with `extra` merged in, and returns its name, which its Node will share.
    pub(crate) async fn claim(&self, name: &str, extra: Value) -> String {
        let name = self.named(name);
        let pool = json!({"metadata": {"labels": {self.version.pool_label: self.tag}}});
        self.create(&with(with(self.version.claim(&name, self.class), pool), extra)).await;
        name
    }

    pub(crate) async fn get_claim(&self, name: &str) -> Value {
        self.get(self.version.claims, name).await
    }

    /// One of Joiner's records of its pool, or null.
    pub(crate) async fn record(&self, key: &str) -> Value {
        self.record_in(&self.version.state_of(&self.tag), key).await
    }

    pub(crate) async fn set_record(&self, key: &str, text: &str) {
        let patch = json!({"spec": {"records": {key: text}}});
        self.patch("poolstates", &self.version.state_of(&self.tag), &patch).await;
    }

    /// Waits for the launch, and returns the provider ID.
    pub(crate) async fn launched(&self, name: &str) -> String {
        let claim = self.wait_true(self.version.claims, name, self.version.launched).await;
        text(&claim, "/status/providerID").into()
    }

    /// Brings up a claim with a Ready Node, and returns their name and provider ID.
    pub(crate) async fn machine(&self, name: &str, extra: Value) -> (String, String) {
        let name = self.claim(name, extra).await;
        let id = self.launched(&name).await;
        self.create(&booted(&name, &id)).await;
        self.wait_ready(&name).await;
        (name, id)
    }

    pub(crate) async fn wait_ready(&self, name: &str) -> Value {
        self.wait_true(self.version.claims, name, self.version.initialized).await
    }

    /// Waits until the claim and its Node are gone.
    pub(crate) async fn wait_removed(&self, name: &str) {
        self.wait_gone(self.version.claims, name).await;
        self.wait_gone("nodes", name).await;
    }

    /// Waits until the pool counts so many machines of two CPUs.
    pub(crate) async fn wait_total(&self, machines: usize) {
        let counts = |pool: &Value| {
            pool["status"]["resources"]["cpu"].as_str().unwrap_or("0") == (2 * machines).to_string()
        };
        self.wait_for(self.version.pools, &self.tag, &format!("to count {machines}"), counts).await;
    }

    /// Waits until the message of the claim's condition has `part`, and returns the condition.
    pub(crate) async fn wait_message(&self, name: &str, kind: &str, part: &str) -> Value {
        let says = |claim: &Value| {
            condition(claim, kind)["message"].as_str().is_some_and(|text| text.contains(part))
        };
        condition(&self.wait_for(self.version.claims, name, part, says).await, kind).clone()
    }

    pub(crate) async fn set_ready(&self, node: &str, status: &str) {
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": status}]}});
        self.patch("nodes", &format!("{node}/status"), &ready).await;
    }

    /// Deletes an object by force, removing its finalizers.
    pub(crate) async fn purge(&self, resource: &str, name: &str) {
        self.patch(resource, name, &json!({"metadata": {"finalizers": null}})).await;
        self.delete(resource, name).await;
    }

    /// The provider IDs of all instances, oldest first.
    pub(crate) fn instance_ids(&self) -> Vec<String> {
        self.cloud.instances().into_iter().map(|instance| instance.provider_id).collect()
    }

    /// Adds an instance that no launch made, and returns its provider ID.
    pub(crate) fn plant(&self, name: &str, cluster: Option<&str>, claim: Option<&str>) -> String {
        let mut instance = Instance::default();
        instance.provider_id = format!("{}://{name}", self.tag);
        (instance.cluster_id, instance.claim_uid) =
            (cluster.map(Into::into), claim.map(Into::into));
        self.cloud.insert(instance.clone());
        instance.provider_id
    }

    /// Waits until `method` has been called `more` times from now.
    pub(crate) async fn wait_calls(&self, method: Method, more: usize) {
        let goal = self.provider.count(method) + more;
        until(&format!("{goal} calls of {method:?}"), async || self.provider.count(method) >= goal)
            .await;
    }

    /// Waits until the garbage collector has begun and ended so many passes from now.
    pub(crate) async fn wait_gc_passes(&self, passes: usize) {
        for _ in 0..=passes {
            self.wait_calls(Method::List, 1).await;
        }
    }

    /// Creates a running pod that stops at once, unless `extra` gives it grace. Returns its name.
    pub(crate) async fn run_pod(&self, name: &str, node: &str, extra: Value) -> String {
        let name = self.named(name);
        let prompt = json!({"spec": {"terminationGracePeriodSeconds": 0}});
        self.create(&with(with(pod(&name, node), prompt), extra)).await;
        let running =
            json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        self.patch("pods", &format!("{name}/status"), &json!({"status": running})).await;
        name
    }

    /// Creates a budget over the pods with these labels that allows no eviction. Returns its name.
    pub(crate) async fn budget(&self, name: &str, labels: Value) -> String {
        let name = self.named(name);
        let spec = json!({"minAvailable": 1, "selector": {"matchLabels": labels}});
        let kind = "PodDisruptionBudget";
        self.create(
            &json!({"apiVersion": "policy/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}),
        )
        .await;
        self.allow(&name, 0).await;
        name
    }

    pub(crate) async fn allow(&self, budget: &str, evictions: usize) {
        let status = json!({
            "observedGeneration": 1, "disruptionsAllowed": evictions,
            "desiredHealthy": 1, "currentHealthy": 1 + evictions, "expectedPods": 1 + evictions,
        });
        let path = format!("{budget}/status");
        self.patch("poddisruptionbudgets", &path, &json!({"status": status})).await;
    }

    /// Attaches a volume of the Node's name to it.
    pub(crate) async fn attach_volume(&self, node: &str) {
        self.create(&json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "VolumeAttachment",
            "metadata": {"name": node},
            "spec": {"attacher": "example.com", "nodeName": node, "source": {"persistentVolumeName": node}},
        }))
        .await;
    }

    /// The requests so far that `filter` accepts.
    pub(crate) fn requests(&self, filter: impl FnMut(&Request) -> bool) -> Vec<Request> {
        self.proxy.requests().into_iter().filter(filter).collect()
    }

    pub(crate) fn evictions_of(&self, pod: &str) -> Vec<Request> {
        self.requests(|request| is_eviction(request) && request.name == pod)
    }

    /// Fails if Joiner has asked the API server or the cloud to delete anything.
    #[track_caller]
    pub(crate) fn assert_nothing_deleted(&self) {
        let deletes = self.requests(|request| request.verb == Verb::Delete);
        assert!(deletes.is_empty(), "{deletes:?}");
        assert_eq!(self.provider.count(Method::Delete), 0, "an instance was deleted");
    }
}

pub(crate) fn is_eviction(request: &Request) -> bool {
    request.subresource == "eviction"
}

pub(crate) fn is_held_by_joiner(object: &Value) -> bool {
    items(object, "/metadata/finalizers").contains(&json!(FINALIZER))
}
