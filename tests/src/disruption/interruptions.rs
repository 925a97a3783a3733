//! Spot notices and planned maintenance.

use std::time::Duration;

use cloudprovider::{DeleteReason, Interruption, InterruptionKind, fake::Method};
use serde_json::{Value, json};

use super::replacement::busy_machine;
use crate::harness::{site::*, *};

const ZONE: &str = "topology.kubernetes.io/zone";

#[tokio::test]
async fn a_spot_node_is_replaced_from_another_offering_despite_its_budget() {
    let world = World::with_scheduler().await;
    let closed = json!({"spec": {"disruption": {"budgets": [{"nodes": "0"}]}}});
    world.create(&with(V1.pool("default", KWOK), closed)).await;
    world.create(&deployment("web", 1, "1500m", json!({}))).await;
    let flags = "--kwok-interruptions --interruption-interval=200ms --batch-max-duration=1s";
    let _joiner = world.spawn(&format!("joiner run --provider=kwok {QUICK} {flags}")).await;
    world.wait_all("pods", 1, is_running).await;
    let old = world.wait_all("nodeclaims", 1, |it| is_true(it, "Initialized")).await.remove(0);
    let initialized = |it: &Value| is_true(it, "Initialized") && !is_deleting(it);
    let usable = world.extremes("nodeclaims", initialized).await;

    let deadline = (now() + Duration::from_mins(30)).as_second().to_string();
    let label = json!({"metadata": {"labels": {"joiner/interrupt-at": deadline}}});
    world.patch("nodes", text(&old, "/status/nodeName"), &label).await;
    assert!(world.wait_event(name(&old), "Interrupted").await.contains("(Spot)"));
    let new = world.wait_all("nodeclaims", 1, |it| name(it) != name(&old)).await.remove(0);
    world.wait_all("pods", 1, is_running).await;
    let offering = |it: &Value| {
        [ZONE, "node.kubernetes.io/instance-type"].map(|key| it["metadata"]["labels"][key].clone())
    };
    assert_ne!(offering(&new), offering(&old));
    assert_eq!((usable.fewest(), usable.most()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_node_is_drained_by_its_deadline_though_its_replacement_never_comes() {
    simulate_both_versions(async |mut site| {
        site.describe_cloud(|info| info.reports_interruptions = true);
        site.settings.interruption_interval = Duration::from_millis(100);
        let _joiner = site.start_all().await;
        let (old, pod) = busy_machine(&site, "old", json!({})).await;
        site.budget("all", json!({"app": pod})).await;
        let id = site.launched(&old).await;
        let announce = |left| {
            let deadline = now() + left;
            site.cloud.set_interruptions(vec![Interruption::new(
                &id,
                InterruptionKind::Maintenance,
                deadline,
            )]);
        };
        announce(Duration::from_mins(50));
        site.launched(&site.wait_new_claim(&[&old]).await).await;
        site.wait_for("nodes", &old, "to be tainted", is_leaving).await;
        site.cloud.set_interruptions(vec![]);
        site.wait_for("nodes", &old, "to be untainted", |node| !is_leaving(node)).await;
        site.assert_nothing_deleted();

        announce(Duration::from_secs(2));
        site.wait_removed(&old).await;
        let deletes = site.cloud.calls().into_iter().filter(|it| it.method == Method::Delete);
        let reasons: Vec<_> = deletes.map(|it| it.instance.unwrap().reason).collect();
        assert_eq!(reasons.first(), Some(&Some(DeleteReason::Interrupted)));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_deadline_that_is_put_off_while_joiner_is_down_forces_nothing() {
    for is_draining in [false, true] {
        simulate_both_versions(async |site| {
            site.describe_cloud(|info| info.reports_interruptions = true);
            site.cloud.set_delay(Method::Interruptions, Duration::from_secs(1));
            let joiner = site.start_all().await;
            let (old, pod) = busy_machine(&site, "old", json!({})).await;
            site.budget("all", json!({"app": pod})).await;
            let (id, claims) = (site.launched(&old).await, site.version.claims);
            if is_draining {
                site.delete(claims, &old).await;
            }
            let announce = async |deadline: jiff::Timestamp| {
                let notice = Interruption::new(&id, InterruptionKind::Maintenance, deadline);
                site.cloud.set_interruptions(vec![notice]);
                let is_stored = |claim: &Value| {
                    let stored = &claim["metadata"]["annotations"]["joiner/interruption"];
                    stored.as_str().is_some_and(|it| it.contains(&deadline.to_string()))
                };
                site.wait_for(claims, &old, "to have the deadline", is_stored).await
            };
            announce(now() + Duration::from_mins(30)).await;
            drop(joiner);
            tokio::time::sleep(Duration::from_mins(30)).await;

            let later = now() + Duration::from_hours(20);
            let (claim, _joiner) = tokio::join!(biased; announce(later), site.start_all());
            assert_eq!(is_deleting(&claim), is_draining);
            assert!(!is_deleting(&site.get("pods", &pod).await));
        })
        .await;
    }
}
