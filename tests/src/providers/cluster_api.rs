//! The cluster-api provider, called directly. `chart/cluster_api.rs` runs it under the controllers.

mod cloud_controller;
mod clouds;
mod crash_points;
pub(crate) mod fleet;
mod stand_in;

use cloudprovider::{
    CloudProvider, CreateRequest, Error, InstanceRef, InstanceState, LaunchContext,
};
use futures::future::join_all;
use lifecycle_api::{ApiVersion, Claim, ClaimSpec};
use lifecycle_core::Meta;
use provider_cluster_api::{ClusterApi, ClusterApiOptions};
use serde_json::{Value, json};
use testbed::Verb;

use self::fleet::{Crds, FLAGS, Fleet};
use crate::harness::*;

async fn connect(client: kube::Client) -> ClusterApi {
    let options = ClusterApiOptions::new("default", "prod", "test://");
    ClusterApi::connect(client, None, options).await.unwrap()
}

fn context() -> LaunchContext {
    LaunchContext::new(CLUSTER_ID, None, None)
}

/// Asks for a Machine of `deployment`, once the provider lists that.
async fn request(provider: &ClusterApi, deployment: &str, uid: &str) -> CreateRequest {
    let mut meta = Meta::named(uid);
    meta.uid = uid.into();
    let claim = Claim::new(ApiVersion::V1, meta, ClaimSpec::default());
    until(&format!("the type {deployment}"), async || {
        let catalogue = provider.instance_types(&context()).await.map_err(|it| it.to_string())?;
        let choice = catalogue.choices().find(|it| it.instance_type.name == deployment);
        let choice = choice.ok_or(format!("{catalogue:?}"))?;
        Ok::<_, String>(CreateRequest::new(context(), claim.clone(), choice))
    })
    .await
}

async fn launch(provider: &ClusterApi, request: &CreateRequest) -> InstanceRef {
    let is_running = async || match provider.create(request).await.unwrap() {
        made if made.state == InstanceState::Running => Ok(made),
        made => Err(format!("{made:?}")),
    };
    let made = until("a provider ID", is_running).await;
    InstanceRef::new(CLUSTER_ID, Some(&made.provider_id), made.claim_uid.as_deref())
}

async fn remove(provider: &ClusterApi, wanted: &InstanceRef) {
    until("the Machine to go", async || match provider.delete(wanted).await {
        Err(Error::NotFound) => true,
        other => other.map(|()| false).unwrap(),
    })
    .await;
}

#[track_caller]
fn assert_untyped<T: std::fmt::Debug>(answer: Result<T, Error>, words: &str) {
    let is_right = matches!(&answer, Err(Error::Other(it)) if it.to_string().contains(words));
    assert!(is_right, "{answer:?} is no untyped error with {words:?}");
}

#[tokio::test]
async fn the_cluster_api_provider_conforms_in_both_api_versions() {
    for crds in [Crds::Own("v1beta2"), Crds::Own("v1beta1")] {
        let fleet = Fleet::start(crds, World::plane(), None).await;
        fleet.add("small", json!({})).await;
        let check = async |flags: &str| {
            fleet.world.run(&format!("joiner provider check --yes {flags}")).await
        };
        let unselected = check(FLAGS).await;
        assert!(unselected.out.contains("selects no MachineDeployment"), "{unselected:?}");
        let mistyped = check(&FLAGS.replace("prod", "prud")).await;
        assert!(mistyped.err.contains("default/prud is not in the management"), "{mistyped:?}");

        fleet.make_member("small").await.unwrap();
        let checked = check(FLAGS).await;
        assert!(checked.is_success, "{checked:?}");
        fleet.wait_empty().await;
        assert_eq!(fleet.started().len(), 2);
    }
}

#[tokio::test]
async fn the_cluster_api_provider_survives_crashes_and_touches_only_its_own_machines() {
    let fleet = Fleet::start(Crds::Upstream, World::plane(), None).await;
    for name in ["small", "large"] {
        fleet.add(name, json!({})).await;
        fleet.make_member(name).await.unwrap();
    }
    crash_points::each(&fleet).await;
    a_maximum_holds_under_concurrent_calls(&fleet).await;
    it_watches_and_confirms_what_is_missing(&fleet).await;
    a_failed_machine_sets_its_offering_aside_in_every_process(&fleet).await;
    other_machines_are_left_alone(&fleet).await;
    a_paused_or_moved_cluster_is_not_an_empty_one(&fleet).await;
}

async fn a_maximum_holds_under_concurrent_calls(fleet: &Fleet) {
    let key = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
    let limited = json!({"metadata": {"annotations": {key: "2"}}});
    fleet.patch("MachineDeployment", "large", limited).await.unwrap();
    let proxy = fleet.world.plane.proxy().await.unwrap();
    let provider = connect(proxy.client()).await;
    let requests = join_all(["a", "b", "c", "d"].map(|uid| request(&provider, "large", uid))).await;
    proxy.clear_requests();
    let is_create = |it: &testbed::Request| it.is(Verb::Create, "machines");
    let hold = proxy.on(is_create).hold();
    let overlap = async {
        until("two creates at once", async || proxy.count(is_create) == 2).await;
        drop(hold);
    };
    let (answers, ()) =
        tokio::join!(join_all(requests.iter().map(|it| provider.create(it))), overlap);
    assert_eq!(proxy.count(|it| it.is(Verb::List, "machines")), 0);
    let refused = answers.iter().filter(|it| matches!(it, Err(Error::InsufficientCapacity(_))));
    assert_eq!(refused.count(), 2, "{answers:?}");
    // A create that the other waited for would have timed out at the proxy.
    assert_eq!(answers.iter().flatten().count(), 2, "{answers:?}");
    // The Machines that fill the deployment can still be resumed.
    for (request, _) in requests.iter().zip(answers).filter(|(_, answer)| answer.is_ok()) {
        remove(&provider, &launch(&provider, request).await).await;
    }
    fleet.wait_empty().await;
}

async fn it_watches_and_confirms_what_is_missing(fleet: &Fleet) {
    let proxy = fleet.world.plane.proxy().await.unwrap();
    let (provider, other) =
        (connect(proxy.client()).await, connect(fleet.world.plane.client()).await);
    let request = request(&provider, "small", "watched").await;
    let is_machine_watch = |it: &testbed::Request| it.is(Verb::Watch, "machines");
    let silence = proxy.on(is_machine_watch).silence();
    let wanted = launch(&other, &request).await;
    provider.get(&wanted).await.expect("the cache lacks it, but the API server has it");
    let failing = proxy.on(|it| it.is(Verb::Get, "machines")).fail(404);
    assert_untyped(provider.get(&wanted).await, "404");
    drop((silence, failing));

    let listed = async || provider.list(CLUSTER_ID).await.unwrap_or_default();
    until("the watch", async || listed().await.iter().any(|it| wanted.matches(it))).await;
    proxy.clear_requests();
    provider.get(&wanted).await.unwrap();
    provider.create(&request).await.unwrap();
    provider.instance_types(&context()).await.unwrap();
    assert_eq!(provider.drift(&context(), &request.claim).await.unwrap(), None);
    assert_eq!(listed().await.len(), 1);
    assert_eq!(proxy.count(|it| !matches!(it.verb, Verb::Watch | Verb::List)), 0);

    let outage = proxy.on(|_| true).fail(503);
    until("the outage to show", async || {
        proxy.cut_watches(|_| true);
        provider.list(CLUSTER_ID).await.is_err()
    })
    .await;
    remove(&other, &wanted).await;
    drop(outage);
    until("the watches to recover", async || {
        matches!(provider.get(&wanted).await, Err(Error::NotFound))
    })
    .await;
    fleet.wait_empty().await;
}

async fn a_failed_machine_sets_its_offering_aside_in_every_process(fleet: &Fleet) {
    fleet.add("broken", json!({"stuck": "waiting"})).await;
    fleet.make_member("broken").await.unwrap();
    let [provider, other] =
        [connect(fleet.world.plane.client()).await, connect(fleet.world.plane.client()).await];
    let request = request(&provider, "broken", "failing").await;
    provider.create(&request).await.unwrap();
    let failed =
        json!({"status": {"deprecated": {"v1beta1": {"failureMessage": "no such image"}}}});
    fleet.patch("Machine", "joiner-failing/status", failed).await.unwrap();
    let failure = until("the failure", async || provider.create(&request).await.err()).await;
    assert_untyped(Err::<(), _>(failure), "has failed: no such image");
    fleet.wait_empty().await;
    until("only that offering to be set aside", async || {
        let catalogue = other.instance_types(&context()).await.unwrap();
        let mut all = catalogue.choices();
        catalogue.get("broken").is_some()
            && all.all(|it| it.offering.available != (it.instance_type.name == "broken"))
    })
    .await;
}

async fn other_machines_are_left_alone(fleet: &Fleet) {
    let others = [
        (fleet.add_replica("small").await, "MachineSet"),
        (fleet.add_control_plane().await, "control plane"),
    ];
    let proxy = fleet.world.plane.proxy().await.unwrap();
    let provider = connect(proxy.client()).await;
    assert_eq!(provider.list(CLUSTER_ID).await.unwrap(), []);
    for (machine, owner) in &others {
        for uid in [None, Some("of-another-provider")] {
            let wanted = InstanceRef::new(CLUSTER_ID, Some(text(machine, "/spec/providerID")), uid);
            assert_untyped(provider.get(&wanted).await, owner);
            assert_untyped(provider.delete(&wanted).await, owner);
        }
    }
    assert_eq!(proxy.count(testbed::Request::is_write), 0);

    let wrong = ClusterApiOptions::new("default", "prod", "aws://");
    let refusal = ClusterApi::connect(proxy.client(), None, wrong).await.err().unwrap().to_string();
    assert!(refusal.contains("does not start with \"aws://\""), "{refusal}");
}

/// Does to the old management cluster what `clusterctl move` does, while one provider's watch of
/// the Cluster lags.
async fn a_paused_or_moved_cluster_is_not_an_empty_one(fleet: &Fleet) {
    let (plane, direct) = (&fleet.world.plane, connect(fleet.world.plane.client()).await);
    let (moving, new) =
        (request(&direct, "small", "moving").await, request(&direct, "small", "new").await);
    let wanted = launch(&direct, &moving).await;
    let proxy = plane.proxy().await.unwrap();
    let lagging = connect(proxy.client()).await;
    lagging.get(&wanted).await.unwrap();
    let _lag = proxy.on(|it| it.is(Verb::Watch, "clusters")).silence();

    let take_away = async |kind, name| {
        fleet.delete(kind, name).await.unwrap();
        until(&format!("the {kind} to go"), async || {
            fleet
                .patch(kind, name, json!({"metadata": {"finalizers": Value::Null}}))
                .await
                .unwrap();
            fleet.get(kind, name).await.unwrap().is_none()
        })
        .await;
    };
    let refuses = async |words: &str| {
        for provider in [&direct, &lagging] {
            until(&format!("a listing to say {words:?}"), async || {
                let listed = provider.list(CLUSTER_ID).await;
                assert!(!listed.as_ref().is_ok_and(Vec::is_empty), "the cluster looks empty");
                listed.is_err_and(|it| it.to_string().contains(words))
            })
            .await;
            assert_untyped(provider.get(&wanted).await, words);
            assert_untyped(provider.delete(&wanted).await, words);
            assert_untyped(provider.create(&moving).await, words);
        }
    };
    fleet.patch("Cluster", "prod", json!({"spec": {"paused": true}})).await.unwrap();
    assert_untyped(lagging.delete(&wanted).await, "is paused");
    assert_untyped(lagging.create(&new).await, "is paused");
    take_away("Machine", "joiner-moving").await;
    refuses("is paused").await;
    take_away("Cluster", "prod").await;
    refuses("if the Cluster has moved").await;
    assert_eq!(proxy.count(testbed::Request::is_write), 0);
}
