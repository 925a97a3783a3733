//! Garbage collection deletes only what is confirmed to be gone or unowned.

use cloudprovider::{Error, fake::Method};
use futures::future::join_all;
use serde_json::json;
use testbed::Verb;

use crate::harness::{interceptor::Side, site::*, *};

/// Enough passes for a newly launched claim to be past its grace period and checked.
const PAST_THE_GRACE: usize = 9;

#[tokio::test(start_paused = true)]
async fn listings_that_are_empty_partial_or_failing_delete_nothing() {
    simulate_both_versions(async |mut site| {
        site.settings.registration_timeout = NEVER;
        let _joiner = site.start().await;
        let names: Vec<_> = (0..20).map(|index| index.to_string()).collect();
        join_all(names.iter().map(|name| site.machine(name, json!({})))).await;
        site.launched(&site.claim("booting", json!({})).await).await;
        let ids = site.instance_ids();

        ids.iter().for_each(|id| site.cloud.set_listed(id, false));
        site.wait_gc_passes(PAST_THE_GRACE).await;
        ids[..10].iter().for_each(|id| site.cloud.set_listed(id, true));
        site.wait_gc_passes(2).await;
        for method in [Method::List, Method::Get] {
            (0..3).for_each(|_| site.cloud.fail(method, Error::other("throttled")));
            site.wait_gc_passes(3).await;
        }
        site.assert_nothing_deleted();
        site.wait_total(21).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_with_a_ready_node_stays_though_its_instance_is_not_found() {
    simulate_both_versions(async |site| {
        let _joiner = site.start().await;
        let (name, id) = site.machine("a", json!({})).await;
        site.cloud.remove(&id);
        site.wait_gc_passes(PAST_THE_GRACE).await;
        site.assert_nothing_deleted();
        site.set_ready(&name, "Unknown").await;
        site.wait_removed(&name).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_node_was_removed_by_force_stops_counting_and_goes_after_a_grace() {
    simulate_both_versions(async |mut site| {
        let joiner = site.start().await;
        let (name, id) = site.machine("a", json!({})).await;
        site.wait_total(1).await;
        drop(joiner);
        site.purge("nodes", &name).await;

        site.settings.gc_grace = NEVER;
        let joiner = site.start().await;
        site.wait_total(0).await;
        site.wait_gc_passes(3).await;
        site.assert_nothing_deleted();
        assert_eq!(site.instance_ids(), [id]);
        drop(joiner);

        site.settings = quick_settings();
        let _joiner = site.start().await;
        site.wait_removed(&name).await;
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

#[tokio::test]
async fn collection_keeps_every_instance_that_may_have_an_owner() {
    in_both_versions(async |site| {
        let ours = Some(CLUSTER_ID);
        let mut expected_ids = vec![
            site.plant("other-cluster", Some("other"), Some("gone")),
            site.plant("before-joiner", None, None),
            site.plant("no-claim-uid", ours, None),
        ];
        // Nothing launches these claims, and this operator does not serve their version.
        let unserved = VERSIONS.into_iter().find(|version| *version != site.version).unwrap();
        let launching = site.create(&unserved.claim(&site.named("launching"), FAKE)).await;
        expected_ids.push(site.plant("launching", ours, Some(text(&launching, "/metadata/uid"))));
        let (named, id) = (site.named("named"), site.plant("named", ours, Some("gone")));
        site.create(&unserved.claim(&named, FAKE)).await;
        let status = json!({"status": {"providerID": id}});
        site.patch(unserved.claims, &format!("{named}/status"), &status).await;
        expected_ids.push(id);
        let (busy, id) = (site.named("busy"), site.plant("busy", ours, Some("gone")));
        site.create(&booted(&busy, &id)).await;
        let pod = site.run_pod("web", &busy, json!({})).await;
        expected_ids.push(id);

        let (idle, id) = (site.named("idle"), site.plant("idle", ours, Some("gone")));
        site.create(&booted(&idle, &id)).await;
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d", "controller": true});
        site.run_pod("daemon", &idle, json!({"metadata": {"ownerReferences": [owner]}})).await;
        site.plant("nodeless", ours, Some("gone"));

        // An instance is not deleted in the first pass that finds it.
        site.provider.hang(Method::List, 1, Side::Before);
        site.describe_cloud(|info| info.call_timeout = NEVER);
        let joiner = site.start().await;
        until("the second pass", async || site.provider.has_hung()).await;
        site.assert_nothing_deleted();
        drop(joiner);

        // Nor is it deleted in later passes while the claims cannot be listed.
        let blind = site.proxy.on(move |it| it.is(Verb::List, unserved.claims)).fail(503);
        let _joiner = site.start().await;
        site.wait_gc_passes(3).await;
        site.assert_nothing_deleted();
        drop(blind);

        site.wait_gone("nodes", &idle).await;
        assert!(site.wait_event(&busy, "InstanceWithoutClaim").await.contains(&pod));
        site.wait_gc_passes(3).await;
        assert_eq!(site.instance_ids(), expected_ids);
        site.stop_pod(&pod).await;
        site.wait_gone("nodes", &busy).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_collection_leaves_no_node_behind() {
    simulate_both_versions(async |site| {
        let name = site.named("orphan");
        site.create(&booted(&name, &site.plant("orphan", Some(CLUSTER_ID), Some("gone")))).await;
        let refusal = site.proxy.on(|it| it.is(Verb::Delete, "nodes")).once().fail(500);
        site.cloud.fail_after_effect(Method::Delete, Error::other("the reply was lost"));
        let _joiner = site.start().await;
        until("the instance to go", async || site.cloud.instances().is_empty()).await;
        site.wait_gc_passes(3).await;
        assert_eq!((site.try_get("nodes", &name).await, refusal.hits()), (None, 1));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn two_clusters_in_one_cloud_account_leave_each_other_alone() {
    let worlds = [simulated_world(), simulated_world()];
    let scenario = async |version: Version| {
        let first = Site::new(&worlds[0], version, version.name).await;
        let mut second = Site::new(&worlds[1], version, version.name).await;
        second.cloud = first.cloud.clone();
        second.provider = interceptor::Interceptor::new(&first.cloud).into();
        let _joiners =
            [first.start().await, Embedded::start(second.operator().cluster_id("b")).await];
        let (name, first_id) = first.machine("a", json!({})).await;
        let (_, second_id) = second.machine("a", json!({})).await;

        // A claim copied from the other cluster names an instance that this cluster must not touch.
        let record = first.get_claim(&name).await["metadata"]["annotations"].clone();
        second.delete(version.claims, &name).await;
        second.wait_removed(&name).await;
        second.claim("a", json!({"metadata": {"annotations": record}})).await;
        second.wait_gone(version.claims, &name).await;

        let (_, third_id) = second.machine("b", json!({})).await;
        tokio::join!(first.wait_gc_passes(3), second.wait_gc_passes(3));
        assert_ne!(first_id, second_id);
        assert_eq!(first.instance_ids(), [first_id, third_id]);
        first.assert_nothing_deleted();
    };
    join_all(VERSIONS.map(scenario)).await;
}

#[tokio::test]
async fn objects_that_do_not_decode_are_reported_and_still_exist() {
    in_both_versions(async |site| {
        let (claims, _joiner) = (site.version.claims, site.start().await);
        let (odd_claim, _) = site.machine("claim", json!({})).await;
        let (odd_node, id) = site.machine("node", json!({})).await;
        let cpus = |amount| json!({"status": {"capacity": {"cpu": amount}}});
        site.patch(claims, &format!("{odd_claim}/status"), &cpus("1e99")).await;
        site.patch("nodes", &format!("{odd_node}/status"), &cpus("1e99")).await;
        for name in [&odd_claim, &odd_node] {
            assert!(site.wait_event(name, "Unreadable").await.contains("capacity"));
        }
        // If either object were treated as deleted, its instance or its claim would be collected.
        site.cloud.remove(&id);
        site.machine("after", json!({})).await;
        site.wait_gc_passes(PAST_THE_GRACE).await;
        site.assert_nothing_deleted();

        site.delete(claims, &odd_claim).await;
        site.patch(claims, &format!("{odd_claim}/status"), &cpus("2")).await;
        site.patch("nodes", &format!("{odd_node}/status"), &cpus("2")).await;
        site.wait_removed(&odd_claim).await;
        site.wait_total(2).await;
    })
    .await;
}
