//! A cloud with only a few machines.

use cloudprovider::{Catalogue, CloudProvider, DeleteReason, fake::Method};
use serde_json::{Value, json};

use super::replacement::busy_machine;
use crate::harness::{site::*, *};

/// Leaves the cloud one offering, with `remaining` machines in all.
async fn set_stock(site: &Site, remaining: Option<u32>) {
    let mut small =
        site.cloud.instance_types(&Default::default()).await.unwrap().types()[0].clone();
    small.offerings.truncate(1);
    small.offerings[0].remaining = remaining;
    site.cloud.set_catalogue(Catalogue::new(vec![small]));
}

fn reasons(site: &Site) -> Vec<Option<DeleteReason>> {
    let deletes = site.cloud.calls().into_iter().filter(|it| it.method == Method::Delete);
    let mut reasons: Vec<_> = deletes.filter_map(|it| Some(it.instance?.reason)).collect();
    reasons.dedup();
    reasons
}

#[tokio::test(start_paused = true)]
async fn no_claim_is_made_beyond_the_stock_and_a_released_machine_is_used_again() {
    simulate_both_versions(async |site| {
        set_stock(&site, Some(2)).await;
        let claims = site.extremes(site.version.claims, |_| true).await;
        let _joiner = site.start_all().await;
        // One by one, so that a plan is made while the catalogue does not show the last launch.
        let mut names = Vec::new();
        for pod in ["a", "b"] {
            site.pending_pod(pod, "1500m").await;
            names.push(
                site.wait_new_claim(&names.iter().map(String::as_str).collect::<Vec<_>>()).await,
            );
        }
        let last = site.pending_pod("c", "1500m").await;
        site.wait_said(&last, "FailedScheduling", "no suitable offering is available").await;
        assert_eq!(claims.most(), 2);

        site.boot(&names[0]).await;
        site.purge("pods", &site.named("a")).await;
        site.delete(site.version.claims, &names[0]).await;
        site.launched(&site.wait_new_claim(&[&names[0], &names[1]]).await).await;
        assert_eq!(site.provider.count(Method::Create), 3);
        assert_eq!(reasons(&site), [Some(DeleteReason::Deleted)]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn releasing_a_machine_ends_the_wait_of_its_sold_out_offering() {
    let site = Site::new(&simulated_world(), V1, "release").await;
    set_stock(&site, None).await;
    let _joiner = site.start_all().await;
    let (old, pod) = busy_machine(&site, "old", json!({})).await;
    site.cloud.fail(Method::Create, cloudprovider::Error::InsufficientCapacity("none".into()));
    let pending = site.pending_pod("web", "1500m").await;
    site.wait_said(&pending, "FailedScheduling", "no suitable offering is available").await;
    site.wait_all("nodeclaims", 1, |_| true).await;
    site.purge("pods", &pod).await;
    site.delete("nodeclaims", &old).await;
    // The offering would stay aside for three minutes, which is longer than this waits.
    site.launched(&site.wait_new_claim(&[&old]).await).await;
}

#[tokio::test]
async fn a_full_inventory_is_replaced_in_place_one_node_at_a_time_across_a_restart() {
    let world = World::with_scheduler().await;
    let one_type = [one_of("node.kubernetes.io/instance-type", &["c-2x-amd64-linux"])];
    let spec = json!({
        "template": {"spec": {"requirements": one_type}}, "limits": {"nodes": "3"},
        "disruption": {"budgets": [{"nodes": "1"}]},
    });
    world.create(&with(V1.pool("default", KWOK), json!({"spec": spec}))).await;
    // A node takes longer to come than the next one would take to go.
    let delay = json!({"spec": {"nodeRegistrationDelay": "2s"}});
    world.patch("kwoknodeclasses", "default", &delay).await;
    world.create(&deployment("web", 3, "1500m", json!({}))).await;
    let line = format!("joiner run --provider=kwok {QUICK} --batch-max-duration=1s");
    let mut joiner = world.spawn(&line).await;
    world.wait_all("pods", 3, is_running).await;
    let is_bound = |pod: &Value| pod["spec"]["nodeName"].is_string() && !is_deleting(pod);
    let bound = world.extremes("pods", is_bound).await;

    let edit = json!({"spec": {"template": {"metadata": {"labels": {"edition": "2"}}}}});
    world.patch("nodepools", "default", &edit).await;
    until("explain to suggest it", async || {
        let old = world.list("nodeclaims").await;
        let why = world.run(&format!("joiner explain {}", name(&old[0]))).await.out;
        if why.contains("joiner/replacement=delete-first") { Ok(()) } else { Err(why) }
    })
    .await;
    let annotation = json!({"metadata": {"annotations": {"joiner/replacement": "delete-first"}}});
    world.patch("nodepools", "default", &annotation).await;
    until("the first deletion", async || bound.fewest() < 3).await;
    joiner.kill().unwrap();
    let _joiner = world.spawn(&line).await;
    world.wait_all("nodeclaims", 3, |claim| claim["metadata"]["labels"]["edition"] == "2").await;
    world.wait_all("pods", 3, is_running).await;
    assert_eq!(bound.fewest(), 2);
    let deletions = async || world.record_in("nodepool.default", "joiner/deleted-first").await;
    until("the pool to forget its deletions", async || deletions().await.is_null()).await;
}
