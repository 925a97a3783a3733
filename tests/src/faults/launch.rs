//! One instance for each claim, whatever becomes of the create call.

use std::time::Duration;

use cloudprovider::{CloudProvider, Error, fake::Method};
use serde_json::{Value, json};
use testbed::{Request, Verb};

use crate::harness::{interceptor::Side, site::*, *};

/// Kills Joiner once the cloud has made the instance. Returns the claim's name and the ID.
async fn crash_after_create(site: &Site) -> (String, String) {
    site.provider.hang(Method::Create, 0, Side::After);
    // The call must not time out before the kill.
    site.describe_cloud(|info| info.call_timeout = NEVER);
    let (joiner, name) = (site.start().await, site.claim("a", json!({})).await);
    until("the instance", async || site.provider.has_hung()).await;
    drop(joiner);
    site.describe_cloud(|info| info.call_timeout = Duration::from_secs(1));
    assert_eq!(site.get_claim(&name).await["status"]["providerID"], Value::Null);
    (name, site.instance_ids().remove(0))
}

#[tokio::test(start_paused = true)]
async fn an_instance_made_just_before_a_crash_is_adopted() {
    simulate_both_versions(async |site| {
        let (name, id) = crash_after_create(&site).await;
        let _joiner = site.start().await;
        assert_eq!(site.launched(&name).await, id);
        assert_eq!((site.instance_ids(), site.provider.count(Method::Create)), (vec![id], 1));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_whose_instance_vanished_before_its_status_was_written_goes_after_the_grace() {
    simulate_both_versions(async |mut site| {
        (site.settings.launch_timeout, site.settings.gc_interval) = (NEVER, NEVER);
        let refusal = site.proxy.on(|it| it.subresource == "status").fail(500);
        let (joiner, name) = (site.start().await, site.claim("a", json!({})).await);
        let is_recorded =
            |it: &Value| it["metadata"]["annotations"]["joiner/provider-id"].is_string();
        site.wait_for(site.version.claims, &name, "to record its instance", is_recorded).await;
        drop(joiner);
        site.cloud.remove(&site.instance_ids()[0]);

        let _joiner = site.start().await;
        until("a look-up", async || site.provider.count(Method::Get) > 0).await;
        drop(refusal);
        site.wait_gone(site.version.claims, &name).await;
        assert_eq!(site.provider.count(Method::Create), 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_unrecorded_instance_goes_with_its_deleted_claim() {
    simulate_both_versions(async |mut site| {
        // Garbage collection would hide a leaked instance.
        site.settings.gc_interval = NEVER;
        let (name, id) = crash_after_create(&site).await;
        site.create(&booted(&name, &id)).await;
        site.delete(site.version.claims, &name).await;
        let _joiner = site.start().await;
        site.wait_gone(site.version.claims, &name).await;
        assert_eq!(site.cloud.instances(), []);
        assert_eq!(site.try_get("nodes", &name).await, None);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_reset_launched_condition_is_repaired_without_a_launch() {
    simulate_both_versions(async |site| {
        let _joiner = site.start().await;
        let (name, id) = site.machine("a", json!({})).await;
        let reset = |claim: &mut Value| {
            let conditions = claim["status"]["conditions"].as_array_mut().unwrap();
            let launched = conditions.iter_mut().find(|it| it["type"] == site.version.launched);
            launched.unwrap()["status"] = "Unknown".into();
        };
        site.edit(site.version.claims, &format!("{name}/status"), reset).await;
        assert_eq!(site.launched(&name).await, id);
        assert_eq!(site.provider.count(Method::Create), 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_machine_that_boots_after_an_error_or_a_timeout_is_adopted() {
    simulate_both_versions(async |site| {
        site.cloud.fail_after_effect(Method::Create, Error::other("the reply was lost"));
        site.provider.hang(Method::Create, 1, Side::After);
        let _joiner = site.start().await;
        let (_, after_error) = site.machine("error", json!({})).await;
        let (_, after_timeout) = site.machine("timeout", json!({})).await;
        assert!(site.provider.has_hung());
        assert_eq!(site.instance_ids(), [after_error, after_timeout]);
        assert_eq!(site.provider.count(Method::Create), 2);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_cloud_that_is_not_idempotent_is_only_asked_while_an_outcome_is_unknown() {
    simulate_both_versions(async |mut site| {
        site.settings.gc_interval = NEVER;
        site.describe_cloud(|info| info.call_timeout = NEVER);
        let _joiner = site.start().await;
        for (attempt, is_deleted) in [false, true].into_iter().enumerate() {
            site.cloud.fail(Method::Create, Error::other("gateway timeout"));
            let name = site.claim(&attempt.to_string(), json!({})).await;
            site.wait_message(&name, site.version.launched, "gateway timeout").await;
            if is_deleted {
                site.delete(site.version.claims, &name).await;
            }
            site.wait_calls(Method::Get, 3).await;
            assert!(is_held_by_joiner(&site.get_claim(&name).await));

            let request = site.cloud.calls().into_iter().rev().find_map(|call| call.request);
            let late = request.unwrap().instance(format!("{}://late-{attempt}", site.tag));
            site.cloud.insert(late.clone());
            if is_deleted {
                site.wait_gone(site.version.claims, &name).await;
            } else {
                assert_eq!(site.launched(&name).await, late.provider_id);
            }
            assert_eq!(site.instance_ids(), [format!("{}://late-0", site.tag)]);
            assert_eq!(site.provider.count(Method::Create), attempt + 1);
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_launch_is_repeated_once_the_first_must_have_ended_and_a_duplicate_is_collected() {
    simulate_both_versions(async |site| {
        site.cloud.fail(Method::Create, Error::other("gateway timeout"));
        let _joiner = site.start().await;
        let (name, id) = site.machine("a", json!({})).await;
        let requests: Vec<_> = site.cloud.calls().into_iter().filter_map(|it| it.request).collect();
        let [first, second] = &requests[..] else { panic!("{requests:?}") };
        let began = second.claim.annotated_time("joiner/launch-attempt").unwrap();
        // The second create waits for the call timeout and the grace period.
        assert!(began.duration_since(second.previous_attempt.unwrap()).as_secs() >= 2);

        let duplicate = first.instance(format!("{}://duplicate", site.tag));
        site.create(&booted(&site.named("duplicate"), &duplicate.provider_id)).await;
        site.cloud.insert(duplicate);
        site.wait_gone("nodes", &site.named("duplicate")).await;
        until("the duplicate to go", async || site.instance_ids() == [id.as_str()]).await;
        assert!(!is_deleting(&site.get("nodes", &name).await));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_could_not_be_recorded_is_not_waited_for() {
    simulate_both_versions(async |site| {
        site.describe_cloud(|info| info.call_timeout = NEVER);
        let claims = site.version.claims;
        let refusal = site.proxy.on(move |it| it.is(Verb::Patch, claims)).once().fail(500);
        let _joiner = site.start().await;
        let id = site.launched(&site.claim("a", json!({})).await).await;
        assert_eq!((refusal.hits(), site.instance_ids()), (1, vec![id]));
    })
    .await;
}

#[tokio::test]
async fn claims_restored_from_a_backup_adopt_their_instances() {
    in_both_versions(async |site| {
        let (claims, joiner) = (site.version.claims, site.start().await);
        let (name, id) = site.machine("a", json!({})).await;
        drop(joiner);
        let stored = site.get_claim(&name).await;
        site.purge(claims, &name).await;
        let identity = json!({"uid": null, "resourceVersion": null, "managedFields": null});
        let restored =
            site.create(&with(stored, json!({"metadata": identity, "status": null}))).await;

        let _joiner = site.start().await;
        assert_eq!(site.wait_ready(&name).await["status"]["providerID"], id);
        let node = site.get("nodes", &name).await;
        let owners = items(&node, "/metadata/ownerReferences");
        assert_eq!((owners.len(), &owners[0]["uid"]), (1, &restored["metadata"]["uid"]));
        site.wait_gc_passes(8).await;
        site.assert_nothing_deleted();
        assert_eq!(site.provider.count(Method::Create), 1);

        site.delete(claims, &name).await;
        site.wait_removed(&name).await;
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_is_being_created_keeps_its_offering_whatever_the_catalogue_says() {
    simulate_both_versions(async |site| {
        site.cloud.set_creation_time(NEVER);
        let _joiner = site.start().await;
        let name = site.claim("a", json!({})).await;
        site.wait_message(&name, site.version.launched, "creating").await;
        let catalogue = site.cloud.instance_types(&Default::default()).await.unwrap();
        for is_available in [true, false] {
            site.cloud.set_catalogue(catalogue.map_types(|it| {
                for offering in &mut it.offerings {
                    (offering.price, offering.available) = (1.0 / offering.price, is_available);
                }
            }));
            site.wait_calls(Method::Create, 2).await;
        }
        site.cloud.set_creation_time(Duration::ZERO);
        assert_eq!([site.launched(&name).await], *site.instance_ids());
        for request in site.cloud.calls().into_iter().filter_map(|call| call.request) {
            assert_eq!(request.offering.to_string(), "spot small in zone-a");
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_times_out_though_its_writes_are_refused_unless_its_node_is_ready() {
    simulate_both_versions(async |mut site| {
        (site.settings.launch_timeout, site.settings.gc_interval) = (Duration::from_secs(1), NEVER);
        let claims = site.version.claims;
        let is_refused = move |it: &Request| {
            it.is(Verb::Patch, claims) && (it.subresource == "status" || it.name.ends_with("all"))
        };
        let refusal = site.proxy.on(is_refused).fail(422);
        let attempted = json!({"annotations": {"joiner/launch-attempt": now()}});
        let ready = site.claim("ready", json!({"metadata": attempted})).await;
        let uid = text(&site.get_claim(&ready).await, "/metadata/uid").to_owned();
        let id = site.plant("ready", Some(CLUSTER_ID), Some(&uid));
        site.create(&booted(&ready, &id)).await;
        let [status, all] =
            [site.claim("status", json!({})).await, site.claim("all", json!({})).await];

        let _joiner = site.start().await;
        site.wait_gone(claims, &all).await;
        site.wait_gone(claims, &status).await;
        assert!(site.wait_event(&status, "LaunchTimeout").await.contains("cannot patch"));
        assert!(site.wait_event(&ready, "LaunchTimeout").await.contains("kept"));
        drop(refusal);
        site.wait_ready(&ready).await;
        assert_eq!(site.instance_ids(), [id]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_throttled_call_did_nothing_and_is_repeated_after_its_delay() {
    const DELAY: Duration = Duration::from_secs(2);
    simulate_both_versions(async |site| {
        // An attempt of unknown outcome would hold up the claim for this long.
        site.describe_cloud(|info| info.call_timeout = NEVER);
        let methods = [Method::Create, Method::Delete, Method::List];
        for method in methods {
            site.cloud.fail(method, Error::Throttled { retry_after: Some(DELAY) });
        }
        let _joiner = site.start().await;
        let (name, _) = site.machine("a", json!({})).await;
        site.delete(site.version.claims, &name).await;
        site.wait_removed(&name).await;
        site.wait_calls(Method::List, 1).await;
        for method in methods {
            let calls: Vec<_> =
                site.provider.calls().into_iter().filter(|it| it.0 == method).collect();
            assert!(calls[1].1 - calls[0].1 >= DELAY, "{calls:?}");
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn launch_chooses_by_what_the_pools_kubelets_leave_allocatable() {
    let site = Site::new(&simulated_world(), V1ALPHA5, "reserved").await;
    let kubelet = json!({"spec": {"kubeletConfiguration": {"kubeReserved": {"cpu": "1"}}}});
    site.patch("provisioners", &site.tag, &kubelet).await;
    let _joiner = site.start().await;
    let name = site.claim("a", json!({"spec": {"resources": {"requests": {"cpu": "2"}}}})).await;
    site.launched(&name).await;
    assert_eq!(site.get_claim(&name).await["status"]["allocatable"]["cpu"], "15");
}
