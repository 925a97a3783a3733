//! Today's Joiner takes over the objects that a release left behind when it was killed.

use std::fs;

use futures::future::join_all;
use jiff::Timestamp;
use serde_json::Value;

use super::{
    recording,
    restore::{ending_at, restore, restore_instances, with_script},
};
use crate::harness::{site::*, *};

/// Removes what each recorded claim waits for, and checks the claims that are left.
async fn see_finished(site: &Site, recorded: &Value) {
    let claim = |stage: &str| text(&recorded["claims"], &format!("/{stage}"));
    // The claim's UID is part of the provider ID, so an equal ID also means the same claim.
    let instance = |stage: &str| {
        let stored = items(recorded, "/objects").iter().find(|it| name(it) == claim(stage));
        format!("folder://vm-{}", text(stored.unwrap(), "/metadata/uid"))
    };
    assert_eq!(site.launched(claim("attempted")).await, instance("attempted"));
    site.remove_taint(claim("registered"), "example.com/booting").await;
    site.wait_ready(claim("registered")).await;

    for stage in ["attempted", "spare", "replacement"] {
        assert!(!is_deleting(&site.get_claim(claim("replaced")).await));
        site.create(&booted(claim(stage), &site.launched(claim(stage)).await)).await;
        site.wait_true(site.version.claims, claim(stage), site.version.registered).await;
        site.remove_taint(claim(stage), "example.com/booting").await;
        site.wait_ready(claim(stage)).await;
    }
    site.wait_removed(claim("replaced")).await;

    // The pod and its PodDisruptionBudget have the same name.
    let protected = site.named("draining");
    assert!(is_running(&site.get("pods", &protected).await));
    site.allow(&protected, 1).await;
    site.wait_removed(claim("draining")).await;

    let kept = ["attempted", "registered", "spare", "replacement", "bystander"];
    assert_eq!(site.list(site.version.claims).await.len(), kept.len());
    for stage in kept {
        let now = site.get_claim(claim(stage)).await;
        assert_eq!(now["status"]["providerID"], instance(stage));
        assert!(!is_drifted(&now) && !is_deleting(&now), "{stage}: {now}");
        assert!(!is_leaving(&site.get("nodes", claim(stage)).await), "{stage}");
    }
    assert!(is_running(&site.get("pods", &site.named("bystander")).await));
}

async fn take_over_from(release: &str) {
    let (world, cloud) = (bare_world().await, tempfile::tempdir().unwrap());
    let restored = join_all(VERSIONS.map(async |version| {
        let site = Site::new(&world, version, version.name).await;
        let file = recording(release, &format!("{}.json", version.name));
        let recorded = restore(&world, ending_at(Timestamp::now(), &file)).await;
        restore_instances(cloud.path(), &recorded);
        (site, recorded)
    }))
    .await;

    // One process serves both versions, as in the recording: their provider IDs share a prefix.
    let run = with_script(&format!("joiner run --batch-idle-duration=100ms {QUICK}"), cloud.path());
    let joiner = world.spawn_command(run, world.plane.kubeconfig()).await;
    join_all(restored.iter().map(|(site, recorded)| see_finished(site, recorded))).await;

    let calls = "karpenter_cloudprovider_duration_seconds_count";
    assert!(joiner.metric(calls, r#"method="Delete""#).await >= 4.0);
    assert_eq!(joiner.metric(calls, r#"method="Create""#).await, 0.0);
    // Each version had seven instances, and lost those of `replaced` and `draining`.
    assert_eq!(fs::read_dir(cloud.path()).unwrap().count(), 10);
}

#[tokio::test]
async fn what_c8ef7b9_began_is_finished_and_nothing_else_is_replaced() {
    take_over_from("c8ef7b9").await;
}

#[tokio::test]
async fn what_cf2e7cf_began_is_finished_and_nothing_else_is_replaced() {
    take_over_from("cf2e7cf").await;
}
