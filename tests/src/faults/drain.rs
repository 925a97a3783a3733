//! Pods leave in order, within their budgets, and by the deadline.

use cloudprovider::fake::Method;
use jiff::Timestamp;
use serde_json::{Value, json};
use testbed::Verb;

use crate::harness::{site::*, *};

fn grace(seconds: u32) -> Value {
    json!({"spec": {"terminationGracePeriodSeconds": seconds}})
}

fn critical(pod: Value) -> Value {
    with(pod, json!({"spec": {"priorityClassName": "system-cluster-critical"}}))
}

fn time(object: &Value, pointer: &str) -> i64 {
    text(object, pointer).parse::<Timestamp>().unwrap().as_second()
}

#[tokio::test]
async fn each_tier_waits_for_the_one_before_and_the_instance_for_its_volume() {
    in_both_versions(async |site| {
        let (claims, _joiner) = (site.version.claims, site.start().await);
        let (name, _) = site.machine("a", json!({})).await;
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d", "controller": true});
        let daemon = with(grace(600), json!({"metadata": {"ownerReferences": [owner]}}));
        let tiers = [
            site.run_pod("web", &name, grace(600)).await,
            site.run_pod("daemon", &name, daemon).await,
            site.run_pod("critical", &name, critical(grace(600))).await,
        ];
        site.attach_volume(&name).await;
        site.delete("nodes", &name).await;

        site.wait_reason(claims, &name, "Drained", "Draining").await;
        let node = site.get("nodes", &name).await;
        let balancers = "node.kubernetes.io/exclude-from-external-load-balancers";
        assert_eq!(node["metadata"]["labels"][balancers], "karpenter");
        assert_eq!(taint_keys(&node), ["karpenter.sh/disrupted"]);
        assert_eq!(node["spec"]["unschedulable"] == true, site.version == V1ALPHA5);
        for (index, pod) in tiers.iter().enumerate() {
            site.wait_for("pods", pod, "to be evicted", is_deleting).await;
            site.wait_gc_passes(2).await;
            for later in &tiers[index + 1..] {
                assert!(site.evictions_of(later).is_empty(), "{later} did not wait for {pod}");
            }
            site.stop_pod(pod).await;
        }

        let waiting =
            site.wait_reason(claims, &name, "VolumesDetached", "AwaitingVolumeDetachment").await;
        assert!(text(&waiting, "/message").contains(&name));
        assert!(is_true(&site.get_claim(&name).await, "Drained"));
        assert_eq!(site.provider.count(Method::Delete), 0);
        site.delete("volumeattachments", &name).await;
        site.wait_removed(&name).await;
        assert_eq!(site.cloud.instances(), []);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_late_eviction_does_not_evict_a_new_pod_of_the_same_name() {
    simulate_both_versions(async |site| {
        let _joiner = site.start().await;
        let (name, _) = site.machine("a", json!({})).await;
        let pod = site.run_pod("web-0", &name, json!({})).await;
        let eviction = site.proxy.on(is_eviction).hold();
        site.delete("nodes", &name).await;
        eviction.reached().await.unwrap();
        site.stop_pod(&pod).await;
        site.run_pod("web-0", "elsewhere", json!({})).await;
        eviction.release();

        let answer = until("the answer", async || site.evictions_of(&pod)[0].server_code).await;
        assert_eq!(answer, 409);
        site.wait_removed(&name).await;
        assert!(!is_deleting(&site.get("pods", &pod).await));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_blocked_drain_names_the_pod_and_what_holds_it() {
    simulate_both_versions(async |site| {
        let _joiner = site.start().await;
        let (name, _) = site.machine("a", json!({})).await;
        let protection =
            |value| json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": value}}});
        let pod = site.run_pod("web", &name, protection(json!("true"))).await;
        let budget = site.budget("budget", json!({"app": pod})).await;
        site.delete(site.version.claims, &name).await;

        let blocked = site.wait_message(&name, "Drained", "karpenter.sh/do-not-disrupt").await;
        assert!(text(&blocked, "/message").contains(&pod));
        assert!(site.wait_event(&name, "FailedDraining").await.contains(&pod));
        site.wait_gc_passes(3).await;
        assert!(site.evictions_of(&pod).is_empty());

        site.patch("pods", &pod, &protection(Value::Null)).await;
        let blocked = site.wait_message(&name, "Drained", &budget).await;
        assert!(text(&blocked, "/message").contains(&pod));
        until("an event that names the budget", async || {
            let events = site.list("events").await;
            events.iter().any(|event| event["message"] == blocked["message"])
        })
        .await;
        assert!(!is_deleting(&site.get("pods", &pod).await));
        site.allow(&budget, 1).await;
        site.wait_removed(&name).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_deadline_holds_for_every_tier_and_volume_across_a_restart() {
    const PERIOD: i64 = 12;
    const GRACE: u32 = 3;
    let site = Site::new(&simulated_world(), V1, "v1").await;
    let joiner = site.start().await;
    let period = json!({"spec": {"terminationGracePeriod": format!("{PERIOD}s")}});
    let (name, _) = site.machine("a", period).await;
    let web = site.run_pod("web", &name, grace(GRACE)).await;
    let dns = site.run_pod("dns", &name, critical(grace(GRACE))).await;
    site.budget("budget", json!({"app": web})).await;
    site.attach_volume(&name).await;
    site.delete("nodeclaims", &name).await;
    until("an eviction", async || !site.evictions_of(&web).is_empty()).await;
    drop(joiner);

    let claim = site.get_claim(&name).await;
    let deadline =
        time(&claim, "/metadata/annotations/karpenter.sh~1nodeclaim-termination-timestamp");
    assert_eq!(deadline, time(&claim, "/metadata/deletionTimestamp") + PERIOD);
    site.cloud.set_deletion_time(NEVER);
    let _joiner = site.start().await;
    let claim = site.wait_true("nodeclaims", &name, "InstanceTerminating").await;
    assert_eq!(condition(&claim, "VolumesDetached")["reason"], "TerminationGracePeriodElapsed");
    let ended = time(condition(&claim, "InstanceTerminating"), "/lastTransitionTime");
    // The annotation would change if the restart had reset the deadline.
    let stored =
        time(&claim, "/metadata/annotations/karpenter.sh~1nodeclaim-termination-timestamp");
    assert!(stored == deadline && (deadline..deadline + 30).contains(&ended), "{claim}");
    for name in [web, dns] {
        let pod = site.get("pods", &name).await;
        let given = pod["metadata"]["deletionGracePeriodSeconds"].as_i64().unwrap();
        let deleted = time(&pod, "/metadata/deletionTimestamp") - given;
        assert!(deleted >= deadline - i64::from(GRACE), "{name} was deleted early: {pod}");
        assert!(deleted + given <= deadline + 1 || given == 1, "{name} outlives the deadline");
    }
}

#[tokio::test(start_paused = true)]
async fn pods_and_volumes_that_the_cache_has_not_seen_hold_the_instance() {
    simulate_both_versions(async |mut site| {
        site.settings.watch_timeout = NEVER;
        let (claims, _joiner) = (site.version.claims, site.start().await);
        let (name, _) = site.machine("a", json!({})).await;
        let silent_pods = site.proxy.silence_watches(|it| it.is(Verb::Watch, "pods"));
        let _silent_volumes = site.proxy.silence_watches(|it| it.resource == "volumeattachments");
        let pod = site.run_pod("web", &name, json!({})).await;
        site.attach_volume(&name).await;
        site.delete(claims, &name).await;
        site.wait_reason(claims, &name, "Drained", "Draining").await;
        assert_eq!(site.provider.count(Method::Delete), 0);

        drop(silent_pods);
        site.wait_gone("pods", &pod).await;
        until("the teardown to reach the volumes", async || {
            assert_eq!(site.provider.count(Method::Delete), 0, "the volume was still attached");
            let claim = site.try_get(claims, &name).await;
            claim.is_some_and(|claim| condition(&claim, "VolumesDetached")["status"] == "Unknown")
        })
        .await;
    })
    .await;
}
