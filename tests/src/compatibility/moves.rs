//! Today's Joiner goes on with the consolidation that cf2e7cf was killed in.

use std::path::Path;

use futures::{future::join_all, join};
use serde_json::json;

use super::{
    restore::with_script,
    scene::{Scene, ZONE},
};
use crate::{
    harness::{site::*, *},
    inspection::explains,
};

const CALLS: &str = "karpenter_cloudprovider_duration_seconds_count";

/// Restores these scenes in both API versions.
async fn restore<'a, const N: usize>(
    sites: &'a [Site],
    cloud: &Path,
    scenes: [&str; N],
) -> Vec<Scene<'a>> {
    let each = |site| scenes.map(|scene| Scene::restore(site, cloud, scene, 0));
    join_all(sites.iter().flat_map(each)).await
}

/// Waits until the move's old claims are gone, and checks that only `replacement` is left.
async fn see_finished(scene: &Scene<'_>, replacement: &str) {
    for role in ["follower", "leader"] {
        scene.wait_removed(scene.role(role)).await;
    }
    assert_eq!(scene.claim_names().await, [replacement]);
}

async fn see_replaced(scene: &Scene<'_>, replacement: &str) {
    scene.launched(replacement).await;
    for role in ["follower", "leader"] {
        assert!(!is_deleting(&scene.get_claim(scene.role(role)).await), "{}", scene.title);
    }
    scene.boot(replacement).await;
    see_finished(scene, replacement).await;
}

/// The replacement is the one that the release had named, whether or not it had created it.
async fn the_planned_replacement_takes_over(scene: &Scene<'_>) {
    see_replaced(scene, scene.role("replacement")).await;
}

/// No leader was marked, so the move is undone without a back-off, and found again.
async fn a_partly_marked_move_starts_again(scene: &Scene<'_>) {
    see_replaced(scene, &scene.wait_purchase(&[]).await).await;
}

/// A move that has begun to delete goes on despite this, but no new move would take the Node.
async fn protect_the_leader(scene: &Scene<'_>) {
    let protected =
        json!({"metadata": {"annotations": {"karpenter.sh/do-not-consolidate": "true"}}});
    scene.patch("nodes", scene.role("leader"), &protected).await;
}

async fn a_node_for_an_evicted_pod_is_kept(scene: &Scene<'_>) {
    let elsewhere = json!({"nodeSelector": {ZONE: "zone-b"}});
    let pending = scene.add_replica("pending", elsewhere.clone()).await;
    let bought = scene.wait_purchase(&[]).await;
    // A pod that is still pending when the node is ready would hold it for another reason.
    scene.add_replica("bound", with(elsewhere, json!({"nodeName": bought}))).await;
    scene.delete("pods", &pending).await;
    scene.boot(&bought).await;
    explains(scene, &format!("node/{bought}"), &["an earlier move evicted"]).await;
}

#[tokio::test]
async fn a_move_is_finished_from_each_step_with_one_purchase_and_its_holds_remain() {
    let (world, cloud) = (bare_world().await, tempfile::tempdir().unwrap());
    let sites = join_all(VERSIONS.map(|version| Site::new(&world, version, version.name))).await;
    let start = async || {
        // No controller recreates the evicted pods, so the replacements stay empty.
        let line = "joiner run --disable-leader-election --batch-idle-duration=100ms \
                    --min-drain-time=0s --min-consolidate-after=0s --min-empty-time=1h";
        world.spawn_command(with_script(line, cloud.path()), world.plane.kubeconfig()).await
    };

    // These come first, because other moves would put off the search that they need.
    let marking = restore(&sites, cloud.path(), ["move-marking"]).await;
    let held = restore(&sites, cloud.path(), ["move-undone", "bought"]).await;
    let joiner = start().await;
    join_all(marking.iter().map(a_partly_marked_move_starts_again)).await;
    // The search that found those moves has seen these pools too.
    join_all(held.iter().map(Scene::assert_untouched)).await;
    assert_eq!(joiner.metric(CALLS, r#"method="Create""#).await, 2.0);
    drop(joiner);

    let awaiting = ["move-marked", "move-created", "move-answered"];
    let awaiting = restore(&sites, cloud.path(), awaiting).await;
    let validated = restore(&sites, cloud.path(), ["move-validated"]).await;
    let deleting = restore(&sites, cloud.path(), ["move-deleting"]).await;
    join_all(deleting.iter().map(protect_the_leader)).await;
    let joiner = start().await;
    let decided = validated.iter().chain(&deleting);
    join!(
        join_all(awaiting.iter().map(the_planned_replacement_takes_over)),
        join_all(decided.map(|scene| see_finished(scene, scene.role("replacement")))),
    );
    // Only the replacements of `move-marked` had still to be bought.
    assert_eq!(joiner.metric(CALLS, r#"method="Create""#).await, 2.0);

    // This comes last, because such a node is kept only until the cluster loses pods.
    join_all(deleting.iter().map(a_node_for_an_evicted_pod_is_kept)).await;
}
