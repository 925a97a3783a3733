//! Today's Joiner takes over the Machines that cf2e7cf left in a management cluster of Cluster API.

use futures::future::join_all;
use jiff::Timestamp;
use serde_json::{Value, json};
use testbed::Component;

use super::{
    recording,
    restore::{ending_at, restore},
};
use crate::{
    harness::*,
    providers::cluster_api::fleet::{Crds, FLAGS, Fleet},
};

async fn wait_deleted(fleet: &Fleet, machine: &str) {
    for kind in ["Machine", "KubeadmConfig", "TestMachine"] {
        let is_gone = async || fleet.get(kind, machine).await.unwrap().map_or(Ok(()), Err);
        until(&format!("the {kind} {machine} to go"), is_gone).await;
    }
}

/// Returns the name of the one Machine that had still to be started.
async fn see_finished(fleet: &Fleet, version: Version, recorded: &Value) -> String {
    let (world, claims) = (&fleet.world, version.claims);
    let claim = |stage: &str| text(&recorded["claims"], &format!("/{stage}"));
    let machine = |stage: &str| {
        let stored = items(recorded, "/objects").iter().find(|it| name(it) == claim(stage));
        format!("joiner-{}", text(stored.unwrap(), "/metadata/uid"))
    };
    wait_deleted(fleet, &machine("abandoned")).await;
    world.wait_gone(claims, claim("abandoned")).await;
    for stage in ["cloning", "running"] {
        let now = world.wait_true(claims, claim(stage), version.initialized).await;
        assert_eq!(now["status"]["providerID"], format!("test://{}", machine(stage)));
        assert!(!is_drifted(&now) && !is_deleting(&now), "{stage}: {now}");
    }

    // Its pod would get another Machine.
    world.delete("pods", &format!("{}-cluster-api-running", version.name)).await;
    world.delete(claims, claim("running")).await;
    wait_deleted(fleet, &machine("running")).await;
    world.wait_gone(claims, claim("running")).await;
    machine("cloning")
}

#[tokio::test]
async fn the_machines_of_the_release_are_finished_kept_and_deleted_with_their_clones() {
    let flag = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition";
    let plane = World::plane().flag(Component::ApiServer, flag);
    let fleet = Fleet::start(Crds::Own("v1beta2"), plane, None).await;
    let pause = async |is_paused: bool| {
        fleet.patch("Cluster", "prod", json!({"spec": {"paused": is_paused}})).await.unwrap();
    };
    pause(true).await;
    let restored = join_all(VERSIONS.map(async |version| {
        let file = recording("cf2e7cf", &format!("{}/cluster-api.json", version.name));
        (version, restore(&fleet.world, ending_at(Timestamp::now(), &file)).await)
    }))
    .await;
    pause(false).await;

    let line = format!("joiner run {FLAGS} --cluster-id={CLUSTER_ID} {QUICK}");
    let _joiner = fleet.world.spawn(&line).await;
    let finished = restored.iter().map(|(version, it)| see_finished(&fleet, *version, it));
    let (mut expected, mut started) = (join_all(finished).await, fleet.started());
    expected.sort();
    started.sort();
    assert_eq!(started, expected);
}
