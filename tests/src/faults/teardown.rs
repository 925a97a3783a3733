//! Finalizers stay exactly as long as the instance does.

use std::time::Duration;

use cloudprovider::{Error, Instance, InstanceState, fake::Method};
use serde_json::json;
use testbed::{Request, Verb};

use crate::harness::{site::*, *};

#[tokio::test(start_paused = true)]
async fn a_node_whose_instance_is_gone_is_not_drained() {
    simulate_both_versions(async |mut site| {
        site.settings.gc_interval = NEVER;
        let _joiner = site.start().await;
        let (name, id) = site.machine("a", json!({})).await;
        let slow = json!({"spec": {"terminationGracePeriodSeconds": 3600}});
        let pod = site.run_pod("web", &name, slow).await;
        site.cloud.remove(&id);
        site.set_ready(&name, "Unknown").await;
        site.delete("nodes", &name).await;
        site.wait_removed(&name).await;
        assert!(!is_deleting(&site.get("pods", &pod).await));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_without_claim_or_instance_is_released_though_the_watch_drops() {
    simulate_both_versions(async |mut site| {
        site.settings.gc_interval = NEVER;
        let _joiner = site.start().await;
        let of_nodes = |request: &Request| request.resource == "nodes";
        for is_expired in [false, true] {
            let (name, id) = site.machine(&is_expired.to_string(), json!({})).await;
            site.cloud.remove(&id);
            site.purge(site.version.claims, &name).await;
            let _silence = site.proxy.silence_watches(of_nodes);
            site.delete("nodes", &name).await;
            assert!(is_held_by_joiner(&site.get("nodes", &name).await));
            let dropped = match is_expired {
                true => site.proxy.expire_watches(of_nodes),
                false => site.proxy.cut_watches(of_nodes),
            };
            assert_eq!(dropped, 1);
            site.wait_gone("nodes", &name).await;
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn delete_is_repeated_and_finalizers_stay_until_the_instance_is_gone() {
    simulate_both_versions(async |site| {
        site.provider.ignore_deletes(1);
        site.cloud.set_deletion_time(NEVER);
        let _joiner = site.start().await;
        let (name, id) = site.machine("a", json!({})).await;
        site.delete(site.version.claims, &name).await;
        site.wait_calls(Method::Delete, 3).await;

        let (claim, node) = (site.get_claim(&name).await, site.get("nodes", &name).await);
        assert!(is_held_by_joiner(&claim) && is_held_by_joiner(&node));
        for kind in ["Drained", "VolumesDetached", "InstanceTerminating"] {
            assert!(is_true(&claim, kind), "{kind}: {claim}");
        }
        assert_eq!(site.instance_ids(), [id]);
        site.cloud.set_deletion_time(Duration::ZERO);
        site.wait_removed(&name).await;
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

/// Simulates a launch that Joiner began before it stopped, and whose machine reuses an old provider
/// ID. Returns the new claim and its instance.
async fn launch_with_reused_id(site: &Site, id: &str) -> (String, Instance) {
    let attempt = json!({"joiner/launch-attempt": now()});
    let new = site.claim("new", json!({"metadata": {"annotations": attempt}})).await;
    let mut instance = site.cloud.remove(id).unwrap();
    instance.claim_uid = Some(text(&site.get_claim(&new).await, "/metadata/uid").into());
    instance.state = InstanceState::Running;
    site.cloud.insert(instance.clone());
    site.create(&booted(&new, id)).await;
    (new, instance)
}

#[tokio::test(start_paused = true)]
async fn a_new_machine_that_gets_a_deleted_ones_id_survives() {
    simulate_both_versions(async |mut site| {
        site.settings.gc_grace = NEVER;
        site.cloud.set_deletion_time(NEVER);
        let joiner = site.start().await;
        let (old, id) = site.machine("old", json!({})).await;
        site.delete(site.version.claims, &old).await;
        site.wait_true(site.version.claims, &old, "InstanceTerminating").await;

        drop(joiner);
        let (new, instance) = launch_with_reused_id(&site, &id).await;
        let _joiner = site.start().await;
        site.wait_removed(&old).await;
        site.wait_ready(&new).await;
        site.wait_gc_passes(3).await;
        assert_eq!(site.cloud.instances(), [instance]);
        let node = site.get("nodes", &new).await;
        assert!(!is_deleting(&node) && taint_keys(&node).is_empty(), "{node}");
        assert_eq!(site.proxy.count(|it| it.verb == Verb::Delete && it.name == new), 0);
        site.wait_total(1).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn deleting_an_unregistered_node_keeps_a_new_instance_that_reuses_its_id() {
    simulate_both_versions(async |mut site| {
        (site.settings.gc_grace, site.settings.gc_interval) = (NEVER, NEVER);
        site.cloud.set_deletion_time(NEVER);
        let (claims, joiner) = (site.version.claims, site.start().await);
        let old = site.claim("old", json!({})).await;
        let id = site.launched(&old).await;
        drop(joiner);
        site.delete(claims, &old).await;
        site.create(&booted(&old, &id)).await;
        let joiner = site.start().await;
        site.wait_true(claims, &old, "InstanceTerminating").await;
        drop(joiner);

        // The old Node keeps its finalizer until the new machine has come up.
        let node = old.clone();
        let refusal = site.proxy.on(move |it| it.is(Verb::Patch, "nodes") && it.name == node);
        let refusal = refusal.fail(500);
        let (new, instance) = launch_with_reused_id(&site, &id).await;
        let _joiner = site.start().await;
        site.wait_ready(&new).await;

        drop(refusal);
        site.wait_removed(&old).await;
        assert_eq!(site.proxy.count(|it| it.verb == Verb::Delete && it.name == new), 0);
        assert_eq!(site.cloud.instances(), [instance]);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_the_cloud_does_not_show_yet_is_not_treated_as_deleted() {
    simulate_both_versions(async |mut site| {
        (site.settings.gc_grace, site.settings.gc_interval) = (NEVER, NEVER);
        let _joiner = site.start().await;
        let name = site.claim("a", json!({})).await;
        let hidden = site.cloud.remove(&site.launched(&name).await).unwrap();
        site.delete(site.version.claims, &name).await;
        until("a second delete", async || site.provider.count(Method::Delete) > 1).await;
        assert!(is_held_by_joiner(&site.get_claim(&name).await));
        site.cloud.insert(hidden);
        site.wait_removed(&name).await;
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

#[tokio::test]
async fn a_delete_that_fails_shows_on_the_claim_and_in_explain() {
    in_both_versions(async |site| {
        site.cloud.set_deletion_time(NEVER);
        let (claims, _joiner) = (site.version.claims, site.start().await);
        let (name, _) = site.machine("a", json!({})).await;
        site.delete(claims, &name).await;
        site.wait_true(claims, &name, "InstanceTerminating").await;
        (0..100)
            .for_each(|_| site.cloud.fail(Method::Delete, Error::other("the token has expired")));
        site.wait_message(&name, "TerminationSucceeding", "the token has expired").await;
        assert!(site.wait_event(&name, "TerminationFailed").await.contains("expired"));
        let explained = site.run(&format!("joiner explain claim/{name}")).await;
        assert!(explained.out.contains("the token has expired"), "{explained:?}");

        site.provider.ignore_deletes(usize::MAX);
        let is_cleared = |claim: &_| condition(claim, "TerminationSucceeding").is_null();
        site.wait_for(claims, &name, "to stop failing", is_cleared).await;
    })
    .await;
}
