//! A control plane with Joiner's CRDs, and the means to run Joiner against it.

mod api;
mod extremes;
mod fleet;
pub(crate) mod interceptor;
mod objects;
mod plane;
mod programs;
mod progress;
pub(crate) mod site;
mod upstream;

use std::{sync::Arc, time::Duration};

use cloudprovider::fake::Fake;
use controllers::{Controller, Operator, Settings};
use lifecycle_api::ApiVersion;
use serde_json::{Value, json};
use testbed::{ControlPlane, Outcome};
use tokio::time::{Instant, sleep};
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    prelude::*,
};

use self::progress::{Remaining, until_stalled};
pub(crate) use self::{extremes::Extremes, objects::*, plane::*, programs::*, upstream::*};

/// A passing test never waits this out. In real time it suits a machine that is busy with other
/// tests. In virtual time it has two passes of garbage collection, and ends before the five minutes
/// after which Joiner's timeouts and periodic checks could make up for a missed change.
fn patience() -> Duration {
    Duration::from_secs(if is_virtual() { 285 } else { 120 })
}

/// Repeats `check` until it gives `true`, `Some` or `Ok`.
pub(crate) async fn until<O: Outcome>(what: &str, check: impl AsyncFnMut() -> O) -> O::Value {
    testbed::eventually(what, patience(), check).await.unwrap_or_else(|error| panic!("{error}"))
}

/// A control plane, which is real or [in memory](World::in_memory).
pub(crate) struct World {
    pub(crate) plane: Plane,
    client: kube::Client,
}

impl World {
    /// A control plane with all of Joiner's CRDs, to add to.
    pub(crate) fn plane() -> testbed::Builder {
        let crds = lifecycle_api::all_crds().into_iter();
        ControlPlane::builder()
            .crds(crds.chain(controllers::cli::class_crds(controllers::cli::BUILT_IN)))
    }

    /// With the controller manager, without which no Node loses its not-ready taint.
    pub(crate) async fn start() -> Self {
        Self::on(Self::plane().controller_manager()).await
    }

    pub(crate) async fn with_scheduler() -> Self {
        Self::on(Self::plane().controller_manager().scheduler()).await
    }

    /// Gives kwok these template Nodes, in groups by their label `team`.
    pub(crate) async fn add_groups(&self, templates: Value) {
        self.create(&config_map("kwok-provider-templates", "templates", templates)).await;
        let config = "nodegroups: {fromNodeLabelKey: team}";
        self.create(&config_map("kwok-provider-config", "config", config)).await;
    }

    /// Starts `plane`, and adds the kwok class `default` if it has that CRD.
    pub(crate) async fn on(plane: testbed::Builder) -> Self {
        let plane = plane.start().await.unwrap_or_else(|error| panic!("{error}"));
        let world = Self { client: plane.client(), plane: Plane::Real(plane.into()) };
        let class = json!({"apiVersion": "karpenter.kwok.sh/v1alpha1", "kind": "KWOKNodeClass", "metadata": {"name": "default"}});
        if let Err(refusal) = world.try_create(&class).await {
            assert_eq!(refusal.code, 404, "{refusal:?}");
        }
        world
    }

    /// Waits until the object passes `test`, and returns it. A failure shows the last copy.
    pub(crate) async fn wait_for(
        &self,
        resource: &str,
        name: &str,
        what: &str,
        test: impl Fn(&Value) -> bool,
    ) -> Value {
        until(&format!("{resource} {name} {what}"), async || {
            match self.try_get(resource, name).await {
                Some(object) if test(&object) => Ok(object),
                other => Err(json!(other)),
            }
        })
        .await
    }

    /// Waits until the condition is True, and returns the object.
    pub(crate) async fn wait_true(&self, resource: &str, name: &str, kind: &str) -> Value {
        self.wait_for(resource, name, kind, |object| is_true(object, kind)).await
    }

    /// Waits until the condition has `reason`, and returns the condition.
    pub(crate) async fn wait_reason(
        &self,
        resource: &str,
        name: &str,
        kind: &str,
        reason: &str,
    ) -> Value {
        let object = self
            .wait_for(resource, name, reason, |object| condition(object, kind)["reason"] == reason)
            .await;
        condition(&object, kind).clone()
    }

    pub(crate) async fn wait_gone(&self, resource: &str, name: &str) {
        until(&format!("{resource} {name} to go"), async || {
            self.try_get(resource, name).await.map_or(Ok(()), Err)
        })
        .await;
    }

    /// Waits until there are exactly `count` objects and all pass `test`, and returns them.
    ///
    /// The time that many objects take depends on the machine and on the other tests, so this gives
    /// up only when a whole [`patience`] brings them no closer.
    pub(crate) async fn wait_all(
        &self,
        resource: &str,
        count: usize,
        test: impl Fn(&Value) -> bool,
    ) -> Vec<Value> {
        until_stalled(&format!("{count} {resource}"), patience(), async || {
            let began = Instant::now();
            let all = self.list(resource).await;
            let odd: Vec<_> = all.iter().filter(|object| !test(object)).collect();
            let steps = odd.len() + all.len().abs_diff(count);
            if steps == 0 {
                return Ok(all);
            }
            // Long lists, back to back, would take the API server from the work that is awaited.
            // In memory they take real time, which the clock does not show.
            let cost = Duration::from_millis(if is_virtual() { 50 * all.len() as u64 } else { 0 });
            sleep((began.elapsed() + cost) * 3).await;
            let example = json!(odd.first().copied().or(all.first()));
            Err(Remaining { steps, state: format!("there are {}, such as {example}", all.len()) })
        })
        .await
        .unwrap_or_else(|error| panic!("{error}"))
    }

    pub(crate) async fn wait_none(&self, resource: &str) {
        self.wait_all(resource, 0, |_| true).await;
    }

    /// Waits for an Event with `reason` about the object called `name`, and returns its message.
    pub(crate) async fn wait_event(&self, name: &str, reason: &str) -> String {
        until(&format!("the event {reason} about {name}"), async || {
            let events = self.list("events").await;
            let event = events
                .iter()
                .find(|e| e["reason"] == reason && e["involvedObject"]["name"] == name)?;
            Some(event["message"].as_str()?.to_owned())
        })
        .await
    }
}

/// The defaults in virtual time, and in real time timers that are short enough for tests.
pub(crate) fn quick_settings() -> Settings {
    let mut settings = Settings::default();
    if is_virtual() {
        return settings;
    }
    settings.gc_interval = Duration::from_millis(300);
    settings.gc_grace = Duration::from_secs(1);
    settings.min_drain_time = Duration::ZERO;
    settings
}

/// The controllers that bring claims up and take them down.
pub(crate) const LIFECYCLE: [Controller; 5] = [
    Controller::Launch,
    Controller::Registration,
    Controller::Counter,
    Controller::Gc,
    Controller::Termination,
];

/// An operator over a fake cloud, whose Nodes the test creates with [`booted`].
pub(crate) fn operator(client: kube::Client, cloud: &Fake) -> controllers::Builder {
    let builder = Operator::builder(client).controllers(LIFECYCLE).settings(quick_settings());
    builder.provider(Arc::new(cloud.clone())).cluster_id(CLUSTER_ID)
}

pub(crate) const CLUSTER_ID: &str = "test-cluster";

/// An operator in the test's own process. Dropping it aborts it, as a kill would.
pub(crate) struct Embedded(tokio::task::JoinHandle<()>);

impl Embedded {
    pub(crate) async fn start(builder: controllers::Builder) -> Self {
        Self::run(builder.build().await.unwrap())
    }

    pub(crate) fn run(operator: Operator) -> Self {
        // kube logs every probe of a starting API server, which would bury a test's failure.
        let targets = Targets::new()
            .with_default(LevelFilter::INFO)
            .with_target("kube_client::client::builder", LevelFilter::OFF);
        let log = tracing_subscriber::fmt().with_test_writer().with_target(false).with_ansi(false);
        let _ = log.finish().with(targets).try_init();
        Self(tokio::spawn(async { operator.run(std::future::pending()).await.unwrap() }))
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.0.abort();
    }
}
