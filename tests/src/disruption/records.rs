//! A pool belongs to its user, and Joiner's records of it are in its PoolState.

use std::time::Duration;

use serde_json::{Value, json};

use super::{
    backoff::{BACKOFF, assert_refused, drift_by_region},
    replacement::{busy_machine, move_pool},
};
use crate::harness::{site::*, *};

const FAR: &str = "2099-01-01T00:00:00Z";

fn annotations(all: Value) -> Value {
    json!({"metadata": {"annotations": all}})
}

/// Does what `kubectl replace` does with a file that has only these annotations.
async fn replace_pool(site: &Site, annotations: Value) {
    let replace = |pool: &mut Value| pool["metadata"]["annotations"] = annotations.clone();
    site.edit(site.version.pools, &site.tag, replace).await;
}

async fn leaving_nodes(site: &Site) -> usize {
    site.list("nodes").await.iter().filter(|it| is_leaving(it)).count()
}

#[tokio::test(start_paused = true)]
async fn replacing_a_pool_keeps_its_pause_its_bill_and_its_delete_first_budget() {
    let site = Site::new(&simulated_world(), V1, "replaced").await;
    let (own, state) = (json!({"joiner/replacement": "delete-first"}), V1.state_of(&site.tag));
    let spec = json!({"limits": {"nodes": "0"}, "disruption": {"budgets": [{"nodes": "1"}]}});
    site.patch("nodepools", &site.tag, &with(annotations(own.clone()), json!({"spec": spec})))
        .await;
    let _joiner = site.start_all().await;
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "web", "controller": true});
    let owned = json!({"metadata": {"ownerReferences": [owner]}});
    for name in ["a", "b", "c", "d"] {
        let (node, _) = site.machine(name, json!({})).await;
        site.run_pod(name, &node, owned.clone()).await;
    }
    // This pod stands for the successor of the first one that is evicted. It never gets a node.
    site.create(&with(pod("successor", ""), owned)).await;
    site.patch("poolstates", &state, &json!({"spec": {"paused": true}})).await;
    move_pool(&site).await;
    replace_pool(&site, own.clone()).await;
    tokio::time::sleep(Duration::from_mins(1)).await;
    assert_eq!((site.claims().await.len(), leaving_nodes(&site).await), (4, 0));

    site.patch("poolstates", &state, &json!({"spec": {"paused": false}})).await;
    site.wait_all("nodeclaims", 3, |it| !is_deleting(it)).await;
    let removed = async || site.record("joiner/bill").await["removed"].take();
    until("the bill to count it", async || removed().await == json!({"Drifted": 1})).await;
    replace_pool(&site, own).await;
    tokio::time::sleep(Duration::from_mins(5)).await;
    assert_eq!((site.claims().await.len(), leaving_nodes(&site).await), (3, 0));
    assert_eq!(removed().await, json!({"Drifted": 1}));
    let pool = site.get("nodepools", &site.tag).await;
    let keys: Vec<_> = pool["metadata"]["annotations"].as_object().unwrap().keys().collect();
    let hash = "karpenter.sh/nodepool-hash";
    assert_eq!(keys, ["joiner/replacement", hash, &format!("{hash}-version")]);
}

#[tokio::test(start_paused = true)]
async fn records_in_a_pools_annotations_are_imported_once() {
    simulate_both_versions(async |site| {
        let bill = |count: u8| {
            annotations(json!({"joiner/bill": json!({"removed": {"Empty": count}}).to_string()}))
        };
        site.patch(site.version.pools, &site.tag, &bill(7)).await;
        let _joiner = site.start_all().await;
        for _ in 0..2 {
            let is_clean = |it: &Value| it["metadata"]["annotations"]["joiner/bill"].is_null();
            site.wait_for(site.version.pools, &site.tag, "to lose its record", is_clean).await;
            assert_eq!(site.record("joiner/bill").await["removed"], json!({"Empty": 7}));
            site.patch(site.version.pools, &site.tag, &bill(1)).await;
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn times_in_2099_keep_no_empty_machine_and_stop_no_pool_for_long() {
    let site = Site::new(&simulated_world(), V1, "far").await;
    let joiner = site.start_all().await;
    let (empty, _) = site.machine("empty", json!({})).await;
    until("a bill", async || !site.record("joiner/bill").await.is_null()).await;
    drop(joiner);
    let times = annotations(json!({"joiner/empty-since": FAR, "joiner/nominated-until": FAR}));
    site.patch("nodeclaims", &empty, &times).await;
    let prompt = json!({"spec": {"disruption": {"consolidateAfter": "0s"}}});
    let generation =
        site.patch("nodepools", &site.tag, &prompt).await["metadata"]["generation"].take();
    let backoff = json!({"generation": generation, "failures": 1, "until": FAR});
    site.set_record("joiner/launch-backoff", &backoff.to_string()).await;

    let _joiner = site.start_all().await;
    tokio::time::sleep(Duration::from_mins(6)).await;
    site.wait_removed(&empty).await;
    site.pending_pod("web", "1500m").await;
    tokio::time::sleep(Duration::from_mins(8)).await;
    assert!(site.claims().await.is_empty());
    tokio::time::sleep(Duration::from_mins(1)).await;
    site.wait_new_claim(&[]).await;
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_record_holds_the_budget_for_a_while_and_a_misspelt_setting_is_shown() {
    let site = Site::new(&simulated_world(), V1, "unreadable").await;
    let _joiner = site.start_all().await;
    let (old, _) = busy_machine(&site, "old", json!({})).await;
    until("a bill", async || !site.record("joiner/bill").await.is_null()).await;
    site.set_record("joiner/deleted-first", "{").await;
    site.patch("nodepools", &site.tag, &annotations(json!({"joiner/expiry": "gently"}))).await;
    move_pool(&site).await;
    for (kind, reason, part) in [
        ("ReplacementsSucceeding", "RecordUnreadable", "joiner/deleted-first"),
        ("AnnotationsValid", "InvalidAnnotation", "write graceful or forceful"),
    ] {
        let shown = site.wait_reason("nodepools", &site.tag, kind, reason).await;
        assert!(text(&shown, "/message").contains(part), "{shown}");
    }
    tokio::time::sleep(Duration::from_mins(14)).await;
    assert_eq!((site.claims().await.len(), leaving_nodes(&site).await), (1, 0));
    tokio::time::sleep(Duration::from_mins(1)).await;
    site.wait_new_claim(&[&old]).await;
}

#[tokio::test]
async fn a_back_off_outlasts_an_export_of_its_pool_and_ends_with_joiner_retry() {
    let site = Site::new(&bare_world().await, V1, "retry").await;
    let _joiner = site.start_all().await;
    let mut exported = site.get("nodepools", &site.tag).await;
    let (old, far) = drift_by_region(&site).await;
    assert_refused(&site, &old, &far).await;
    exported["spec"] = site.get("nodepools", &site.tag).await["spec"].take();
    exported["metadata"] = json!({"name": site.tag});
    site.plane.apply(&exported.to_string()).await.unwrap();
    assert_eq!(site.record(BACKOFF).await["seconds"], 300);
    let state = site.get("poolstates", &V1.state_of(&site.tag)).await;
    assert!(items(&state, "/metadata/managedFields").iter().all(|it| it["manager"] == "joiner"));

    assert_eq!(site.run("joiner retry").await.out, "nodepool/retry retried\n");
    site.wait_new_claim(&[&old.0]).await;
}
