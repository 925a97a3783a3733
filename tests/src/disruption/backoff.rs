//! Replacements that are no better than the node that they replace.

use cloudprovider::{Error, fake::Method};
use serde_json::{Value, json};

use super::replacement::{busy_machine, move_pool};
use crate::harness::{site::*, *};

pub(super) const BACKOFF: &str = "joiner/replacement-backoff";
const SUCCEEDING: &str = "ReplacementsSucceeding";
const REGION: &str = "topology.kubernetes.io/region";

/// Gives the replacement of `old` a Node with `patch`, and checks that it goes and `old` stays.
pub(super) async fn assert_refused(site: &Site, (old, pod): &(String, String), patch: &Value) {
    let new = site.wait_new_claim(&[old]).await;
    site.create(&with(booted(&new, &site.launched(&new).await), patch.clone())).await;
    site.wait_removed(&new).await;
    site.wait_for("nodes", old, "to be untainted", |node| !is_leaving(node)).await;
    assert!(!is_deleting(&site.get_claim(old).await) && site.evictions_of(pod).is_empty());
}

/// Drifts a machine by a label that each of its replacements' Nodes has too, which it returns.
pub(super) async fn drift_by_region(site: &Site) -> ((String, String), Value) {
    let old = busy_machine(site, "old", json!({})).await;
    let far = json!({"metadata": {"labels": {REGION: "far"}}});
    site.patch("nodes", &old.0, &far).await;
    let near = json!({"key": REGION, "operator": "NotIn", "values": ["far"]});
    site.edit_template(json!({"requirements": [near]})).await;
    (old, far)
}

#[tokio::test(start_paused = true)]
async fn a_drifted_replacement_stops_the_roll_across_a_restart_and_for_longer_each_time() {
    simulate_both_versions(async |site| {
        let (pools, joiner) = (site.version.pools, site.start_all().await);
        let (old, far) = drift_by_region(&site).await;
        assert_refused(&site, &old, &far).await;
        let shown = site.wait_reason(pools, &site.tag, SUCCEEDING, "ReplacementDrifted").await;
        let backoff = site.record(BACKOFF).await;
        let end = format!("the back-off ends at {}", &text(&backoff, "/until")[..19]);
        let message = text(&shown, "/message");
        assert!(message.contains("RequirementsDrifted") && message.contains(&end), "{shown}");
        assert_eq!((&shown["status"], &backoff["seconds"]), (&json!("False"), &json!(300)));
        site.wait_said(&site.tag, "ReplacementsBackingOff", &end).await;
        let explained = site.explain(&format!("node/{}", old.0)).await;
        assert!(
            explained.contains("ReplacementsBackingOff: ") && explained.contains(&end),
            "{explained}"
        );

        drop(joiner);
        let _joiner = site.start_all().await;
        let ends = text(&backoff, "/until").parse::<jiff::Timestamp>().unwrap().as_second();
        until("the back-off's last seconds", async || now().as_second() >= ends - 20).await;
        assert!(!is_leaving(&site.get("nodes", &old.0).await));
        assert_eq!(site.provider.count(Method::Create), 2);

        assert_refused(&site, &old, &far).await;
        assert_eq!(site.record(BACKOFF).await["seconds"], 1200);

        site.edit_template(json!({"requirements": []})).await;
        site.wait_true(pools, &site.tag, SUCCEEDING).await;
        until("the back-off to go", async || site.record(BACKOFF).await.is_null()).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_back_off_that_may_not_be_stored_holds_from_memory() {
    let site = Site::new(&simulated_world(), V1ALPHA5, "denied").await;
    let _rule = site.proxy.on(|it| it.is_write() && it.resource == "poolstates").fail(403);
    let _joiner = site.start_all().await;
    let (old, far) = drift_by_region(&site).await;
    assert_refused(&site, &old, &far).await;
    site.wait_reason("provisioners", &site.tag, SUCCEEDING, "ReplacementDrifted").await;
    site.wait_gc_passes(8).await;
    assert!(!is_leaving(&site.get("nodes", &old.0).await));
}

#[tokio::test(start_paused = true)]
async fn no_pod_is_evicted_for_a_node_that_is_smaller_than_listed_or_tainted() {
    let world = simulated_world();
    let run = async |(tag, flaw, part): (&str, Value, &str)| {
        let site = Site::new(&world, V1, tag).await;
        let joiner = site.start_all().await;
        let (old, pod) = busy_machine(&site, "old", json!({})).await;
        move_pool(&site).await;
        let new = site.wait_new_claim(&[&old]).await;
        let names_it = |it: &Value| it["metadata"]["annotations"].to_string().contains(&new);
        site.wait_for("nodeclaims", &old, "to name its replacement", names_it).await;
        // Provisioning would see the flaw too, and buy another node.
        drop(joiner);
        let _joiner =
            Embedded::start(site.operator().controllers([controllers::Controller::Disruption]))
                .await;
        // The first back-off is shorter than the removal of the replacement.
        let (old, shown) =
            ((old, pod), site.wait_reason("nodepools", tag, SUCCEEDING, "ReplacementUnsuitable"));
        let ((), shown) = tokio::join!(assert_refused(&site, &old, &flaw), shown);
        assert!(text(&shown, "/message").contains(part), "{shown}");
    };
    futures::future::join_all(
        [
            ("small", json!({"status": {"allocatable": {"cpu": "1"}}}), "has 1 cpu allocatable"),
            ("tainted", json!({"spec": {"taints": [taint("odd")]}}), "has the taint odd"),
        ]
        .map(run),
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_replacement_that_expires_before_it_boots_stops_the_roll() {
    let site = Site::new(&simulated_world(), V1, "brief").await;
    let _joiner = site.start_all().await;
    let (old, pod) = busy_machine(&site, "old", json!({})).await;
    let zone = one_of("topology.kubernetes.io/zone", &["zone-b"]);
    site.edit_template(json!({"requirements": [zone], "expireAfter": "3s"})).await;
    site.wait_reason("nodepools", &site.tag, SUCCEEDING, "ReplacementExpired").await;
    site.wait_for("nodes", &old, "to be untainted", |node| !is_leaving(node)).await;
    assert_eq!(site.record(BACKOFF).await["seconds"], 300);
    assert!(site.evictions_of(&pod).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_failed_drift_check_does_not_undo_a_replacement() {
    let site = Site::new(&simulated_world(), V1, "error").await;
    let joiner = site.start().await;
    let (old, pod) = busy_machine(&site, "old", json!({})).await;
    site.cloud.set_drift(&site.launched(&old).await, Some("ImageDrifted"));
    drop(joiner);
    let joiner = site.start_all().await;
    let new = site.wait_new_claim(&[&old]).await;
    site.launched(&new).await;
    let mark = |claim: &Value| claim["metadata"]["annotations"]["joiner/disruption"].to_string();
    let marked = site
        .wait_for("nodeclaims", &old, "to name its replacement", |it| mark(it).contains(&new))
        .await;

    // A restart makes Joiner ask again, once about each claim.
    drop(joiner);
    (0..2).for_each(|_| site.cloud.fail(Method::Drift, Error::other("outage")));
    let _joiner = site.start_all().await;
    site.wait_said(&old, "DriftUnknown", "outage").await;
    site.wait_gc_passes(2).await;
    assert_eq!(mark(&site.get_claim(&old).await), mark(&marked));
    assert!(site.evictions_of(&pod).is_empty());
    site.boot(&new).await;
    site.wait_removed(&old).await;
    assert_eq!(site.provider.count(Method::Create), 2);
}
