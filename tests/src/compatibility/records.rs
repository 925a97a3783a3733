//! Today's Joiner obeys what cf2e7cf had recorded about its pools and claims.

use std::path::Path;

use futures::{future::join_all, join};
use serde_json::{Value, json};

use super::{
    restore::with_script,
    scene::{Scene, ZONE},
};
use crate::harness::{site::*, *};

/// Scenes in which Joiner has something to do.
struct Due<'a> {
    empty: Scene<'a>,
    interrupted: Scene<'a>,
    /// In each, the cheapest offering has failed.
    failed: Scene<'a>,
    avoiding: Scene<'a>,
    sold_out: Scene<'a>,
    learnt: Scene<'a>,
    in_place: Scene<'a>,
    bill: Scene<'a>,
}

/// Scenes in which only a record keeps Joiner from buying or disrupting a node.
struct Held<'a> {
    launch_backoff: Scene<'a>,
    replacement_backoff: Scene<'a>,
    blocked: Scene<'a>,
    delete_first: Scene<'a>,
    nominated: Scene<'a>,
    buffer: Scene<'a>,
    paused: Scene<'a>,
}

async fn restore_all<'a>(site: &'a Site, cloud: &Path) -> (Due<'a>, Held<'a>) {
    let restore = async |scene, minutes| Scene::restore(site, cloud, scene, minutes).await;
    let due = Due {
        // Its pool waits for an hour.
        empty: restore("empty", -60).await,
        interrupted: restore("interrupted", 0).await,
        failed: restore("failed", 0).await,
        avoiding: restore("avoiding", 0).await,
        sold_out: restore("sold-out", 0).await,
        learnt: restore("learnt", 0).await,
        in_place: restore("in-place", 0).await,
        bill: restore("bill", 0).await,
    };
    let held = Held {
        launch_backoff: restore("launch-backoff", 10).await,
        replacement_backoff: restore("replacement-backoff", 0).await,
        blocked: restore("blocked", 10).await,
        // A drifted claim that was created after the roll began would stop the roll by itself.
        delete_first: restore("delete-first", 2).await,
        nominated: restore("nominated", 10).await,
        buffer: restore("buffer", 0).await,
        paused: restore("paused", 0).await,
    };
    (due, held)
}

/// The script reports no interruptions, so only the record tells of this one.
async fn an_interrupted_node_is_replaced(scene: &Scene<'_>) {
    let new = scene.wait_purchase(&[]).await;
    scene.boot(&new).await;
    scene.wait_removed(scene.role("interrupted")).await;
    assert_eq!(scene.claim_names().await, [new]);
}

async fn the_failed_offering_is_avoided(scene: &Scene<'_>, claim: &str) {
    assert_eq!(scene.launched_with(claim, ZONE).await, "zone-b", "{claim}");
}

/// The small type is listed with 2 CPUs, and its only Node, which is gone, had 1.8.
async fn the_learnt_size_is_planned_with(scene: &Scene<'_>) {
    scene.pending_pod_for(&scene.title, "wide", "1900m").await;
    let new = scene.wait_purchase(&[]).await;
    assert_eq!(scene.launched_with(&new, "node.kubernetes.io/instance-type").await, "large");
}

/// The label left the template after the release was killed.
async fn a_label_is_removed_in_place(scene: &Scene<'_>) {
    let is_updated = |it: &Value| {
        let labels = &it["metadata"]["labels"];
        labels["team"].is_null() && labels["cost-centre"] == "42"
    };
    for resource in ["nodes", scene.version.claims] {
        scene.wait_for(resource, scene.role("relabelled"), "to lose a label", is_updated).await;
    }
}

async fn the_bill_goes_on_counting(scene: &Scene<'_>) {
    scene.delete("pods", &scene.pod("a")).await;
    scene.delete(scene.version.claims, scene.role("kept")).await;
    scene.wait_removed(scene.role("kept")).await;
    until(&format!("the bill of {} to have both removals", scene.title), async || {
        let status = scene.run("joiner status --output=json").await.out;
        let status: Value = serde_json::from_str(&status).unwrap();
        let pool = items(&status, "/pools").iter().find(|it| it["name"] == scene.title).unwrap();
        if pool["removed"] == json!({"Deleted": 2}) { Ok(()) } else { Err(pool.clone()) }
    })
    .await;
}

impl Due<'_> {
    async fn see_done(&self) {
        let Self { failed, avoiding, sold_out, .. } = self;
        join!(
            an_interrupted_node_is_replaced(&self.interrupted),
            async {
                the_failed_offering_is_avoided(failed, &failed.wait_purchase(&[]).await).await
            },
            the_failed_offering_is_avoided(avoiding, avoiding.role("next")),
            the_failed_offering_is_avoided(sold_out, sold_out.role("refused")),
            the_learnt_size_is_planned_with(&self.learnt),
            a_label_is_removed_in_place(&self.in_place),
        );
        the_bill_goes_on_counting(&self.bill).await;
        self.in_place.assert_untouched().await;
    }
}

impl Held<'_> {
    async fn assert_untouched(&self) {
        let Self { launch_backoff, replacement_backoff, blocked, delete_first, .. } = self;
        let others = [&self.nominated, &self.buffer, &self.paused];
        for scene in
            [launch_backoff, replacement_backoff, blocked, delete_first].iter().chain(&others)
        {
            scene.assert_untouched().await;
        }
    }

    /// Ends the holds as a user would, which also shows that nothing else had kept Joiner waiting.
    async fn see_released(&self) {
        let Self {
            launch_backoff, replacement_backoff, blocked, delete_first, buffer, paused, ..
        } = self;
        for scene in [launch_backoff, replacement_backoff, blocked] {
            scene.touch_pools().await;
        }
        let successor = delete_first.role("successor");
        delete_first.boot(successor).await;
        delete_first.add_replica("bound", json!({"nodeName": successor})).await;
        buffer.delete("capacitybuffers", &buffer.title).await;
        assert!(paused.run(&format!("joiner resume {}", paused.title)).await.is_success);

        launch_backoff.wait_purchase(&[]).await;
        for scene in [replacement_backoff, blocked, delete_first, buffer, paused] {
            scene.wait_disrupted().await;
        }
    }
}

#[tokio::test]
async fn each_record_of_a_pool_or_a_claim_has_its_effect() {
    let (world, cloud) = (bare_world().await, tempfile::tempdir().unwrap());
    world.plane.apply(&finish(command("joiner crds --optional")).await.out).await.unwrap();
    let sites = join_all(VERSIONS.map(|version| Site::new(&world, version, version.name))).await;
    let restored = join_all(sites.iter().map(|site| restore_all(site, cloud.path()))).await;
    let spawn = async |line: &str| {
        let run = with_script(&format!("{line} --disable-leader-election"), cloud.path());
        world.spawn_command(run, world.plane.kubeconfig()).await
    };

    // Provisioning would work out the buffer's room and the nomination again, so it starts later.
    let _others = spawn(
        "joiner run --controllers=launch,registration,disruption,termination \
         --min-drain-time=0s --min-empty-time=0s",
    )
    .await;
    for (Due { empty, .. }, _) in &restored {
        empty.wait_removed(empty.role("empty")).await;
    }
    // No scheduler binds the nominated pod, which would get a new node after the usual timeout.
    let _provisioning =
        spawn("joiner-provisioning --batch-idle-duration=100ms --scheduling-timeout=1h").await;
    join_all(restored.iter().map(|(due, _)| due.see_done())).await;

    // All that took many rounds of provisioning and passes of disruption, over every pool.
    join_all(restored.iter().map(|(_, held)| held.assert_untouched())).await;
    join_all(restored.iter().map(|(_, held)| held.see_released())).await;
}
