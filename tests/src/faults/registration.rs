//! Registering a Node that other controllers write to, and one that never becomes Ready.

use std::time::Duration;

use serde_json::{Value, json};
use testbed::{Request, Verb};

use crate::harness::{site::*, *};

fn writes_taints(request: &Request) -> bool {
    request.is(Verb::Patch, "nodes") && request.body.pointer("/spec/taints").is_some()
}

#[tokio::test(start_paused = true)]
async fn a_startup_taint_stays_away_after_a_crash_during_registration() {
    simulate_both_versions(async |site| {
        let joiner = site.start().await;
        let name = site.claim("a", json!({"spec": {"startupTaints": [taint("agent")]}})).await;
        let id = site.launched(&name).await;
        let patch = site.proxy.on(writes_taints).after_forwarding().hold();
        site.create(&booted(&name, &id)).await;
        patch.reached().await.unwrap();
        drop(joiner);
        patch.discard();
        assert!(!is_true(&site.get_claim(&name).await, site.version.registered));
        assert_eq!(taint_keys(&site.get("nodes", &name).await), ["agent"]);
        site.remove_taint(&name, "agent").await;

        let _joiner = site.start().await;
        site.wait_ready(&name).await;
        let node = site.get("nodes", &name).await;
        assert_eq!(taint_keys(&node), [""; 0]);
        assert_eq!(items(&node, "/metadata/ownerReferences").len(), 1);
        assert_eq!(site.proxy.count(writes_taints), 1);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn what_another_controller_adds_during_a_node_patch_survives() {
    simulate_both_versions(async |site| {
        let _joiner = site.start().await;
        let name = site.claim("a", json!({"spec": {"taints": [taint("dedicated")]}})).await;
        let id = site.launched(&name).await;
        let patch = site.proxy.on(writes_taints).hold();
        site.create(&booted(&name, &id)).await;
        patch.reached().await.unwrap();
        let other = json!({
            "metadata": {"finalizers": ["example.com/other"]},
            "spec": {"taints": [taint("other")]},
        });
        site.patch("nodes", &name, &other).await;
        patch.release();

        site.wait_ready(&name).await;
        let node = site.get("nodes", &name).await;
        assert_eq!(taint_keys(&node), ["other", "dedicated"]);
        assert_eq!(node["metadata"]["finalizers"], json!(["example.com/other", FINALIZER]));
        assert_eq!(site.requests(writes_taints)[0].code, Some(409));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_never_initializes_names_its_blocker_and_goes_after_the_timeout() {
    simulate_both_versions(async |mut site| {
        let gpu = "example.com/gpu";
        let mut sold = cloudprovider::InstanceType::new(
            "gpu",
            serde_json::from_value(json!({"cpu": "2", "pods": "110", gpu: "1"})).unwrap(),
            vec![cloudprovider::Offering::new("zone-a", "on-demand", 1.0)],
        );
        sold.labels = [("kubernetes.io/os", "linux")].into_iter().collect();
        site.cloud.set_catalogue(cloudprovider::Catalogue::new(vec![sold]));
        let cases: [(&str, Value, &str); 2] = [
            ("tainted", json!({"startupTaints": [taint("agent")]}), "agent:NoSchedule"),
            ("gpu", json!({"resources": {"requests": {gpu: "1"}}}), gpu),
        ];
        let joiner = site.start().await;
        for (name, spec, blocker) in &cases {
            let name = site.claim(name, json!({"spec": spec})).await;
            site.create(&booted(&name, &site.launched(&name).await)).await;
            site.wait_message(&name, site.version.initialized, blocker).await;
        }
        site.wait_gc_passes(3).await;
        site.assert_nothing_deleted();

        drop(joiner);
        site.settings.initialization_timeout = Some(Duration::from_secs(1));
        let _joiner = site.start().await;
        for (name, _, blocker) in cases {
            let name = site.named(name);
            assert!(site.wait_event(&name, "InitializationTimeout").await.contains(blocker));
            site.wait_removed(&name).await;
        }
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_claim_times_out_though_its_node_cannot_be_patched() {
    simulate_both_versions(async |mut site| {
        let joiner = site.start().await;
        let name = site.claim("a", json!({})).await;
        let id = site.launched(&name).await;
        drop(joiner);
        site.create(&with(booted(&name, &id), json!({"status": {"conditions": []}}))).await;
        let refusal = site.proxy.on(|it| it.is(Verb::Patch, "nodes")).fail(403);
        site.settings.registration_timeout = Duration::from_secs(1);

        let _joiner = site.start().await;
        let message = site.wait_event(&name, "RegistrationTimeout").await;
        assert!(message.contains(&id) && message.contains("cannot patch"), "{message}");
        site.wait_message(&name, "TerminationSucceeding", "cannot patch").await;
        assert!(
            site.proxy.count(|it| it.is(Verb::Get, "nodes")) > 0,
            "the Node was not read by name"
        );
        drop(refusal);
        site.wait_removed(&name).await;
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_gets_no_startup_taint_back_and_all_labels_when_it_registers_again() {
    simulate_both_versions(async |mut site| {
        site.settings.gc_grace = NEVER;
        let _joiner = site.start().await;
        let name = site.claim("a", json!({"spec": {"startupTaints": [taint("agent")]}})).await;
        let id = site.launched(&name).await;
        // The kubelet registers as it was told, and the agent is quicker than Joiner.
        let mut request = site.cloud.calls().into_iter().find_map(|call| call.request).unwrap();
        request.register_taints.retain(|taint| taint.key != "agent");
        let registered = json!({
            "metadata": {"labels": request.register_labels},
            "spec": {"taints": request.register_taints},
        });
        let node = with(booted(&name, &id), registered);
        site.create(&node).await;
        site.wait_true(site.version.claims, &name, site.version.registered).await;
        let first = site.get("nodes", &name).await;
        assert_eq!(taint_keys(&first), [""; 0]);
        assert_eq!(first["metadata"]["labels"]["karpenter.sh/initialized"], "true");

        site.purge("nodes", &name).await;
        site.create(&node).await;
        let again = site.wait_for("nodes", &name, "to be joined", is_held_by_joiner).await;
        assert_eq!(again["metadata"]["labels"], first["metadata"]["labels"]);
    })
    .await;
}
