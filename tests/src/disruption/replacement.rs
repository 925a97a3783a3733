//! Drift and expiry.

use std::time::Duration;

use serde_json::{Value, json};
use testbed::Request;

use super::backoff::BACKOFF;
use crate::harness::{site::*, *};

const HASH: &str = "karpenter.sh/nodepool-hash";

/// Brings up a machine with a pod that needs all of it, and returns their names.
pub(super) async fn busy_machine(site: &Site, name: &str, claim: Value) -> (String, String) {
    let zone =
        json!({"spec": {"requirements": [one_of("topology.kubernetes.io/zone", &["zone-a"])]}});
    let (machine, _) = site.machine(name, with(zone, claim)).await;
    let spec = json!({"containers": [container("1500m")], "nodeSelector": {site.version.pool_label: site.tag}});
    let pod = site.run_pod(&format!("{name}-pod"), &machine, json!({"spec": spec})).await;
    (machine, pod)
}

/// Drifts the pool's claims, by requiring a zone other than that of the first launch and of a busy machine.
pub(super) async fn move_pool(site: &Site) {
    let zone = one_of("topology.kubernetes.io/zone", &["zone-b"]);
    site.edit_template(json!({"requirements": [zone]})).await;
}

fn blocked(site: &Site) -> &'static str {
    if site.version == V1 { "DisruptionBlocked" } else { "DeprovisioningBlocked" }
}

/// Checks that `old` keeps its pod until its replacement is initialized, and then goes.
async fn assert_replaced(site: &Site, old: &str, pod: &str) -> Value {
    let new = site.wait_new_claim(&[old]).await;
    site.launched(&new).await;
    site.wait_gc_passes(2).await;
    assert!(!is_deleting(&site.get_claim(old).await) && site.evictions_of(pod).is_empty());
    let claim = site.boot(&new).await;
    site.wait_removed(old).await;
    claim
}

#[tokio::test]
async fn a_failed_replacement_restores_the_node_and_the_next_one_succeeds() {
    in_both_versions(async |site| {
        let joiner = site.start_all().await;
        let (old, pod) = busy_machine(&site, "old", json!({})).await;
        move_pool(&site).await;
        let to_delete = site.wait_new_claim(&[&old]).await;
        site.wait_for("nodes", &old, "to be tainted", is_leaving).await;
        let names_it =
            |claim: &Value| claim["metadata"]["annotations"].to_string().contains(&to_delete);
        site.wait_for(site.version.claims, &old, "to name its replacement", names_it).await;
        site.launched(&to_delete).await;
        site.delete(site.version.claims, &to_delete).await;
        site.wait_said(&old, blocked(&site), &to_delete).await;
        site.wait_for("nodes", &old, "to be untainted", |node| !is_leaving(node)).await;
        site.wait_gone(site.version.claims, &to_delete).await;

        assert!(site.record(BACKOFF).await.is_object());
        drop(joiner);
        let _joiner = site.start_all().await;
        let new = assert_replaced(&site, &old, &pod).await;
        assert_eq!(new["metadata"]["labels"]["topology.kubernetes.io/zone"], "zone-b");
        until("the back-off to go", async || site.record(BACKOFF).await.is_null()).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_replacement_other_pods_take_gets_another_and_is_never_restored() {
    simulate_both_versions(async |site| {
        // The batch lets disruption see the loss before provisioning does.
        let mut settings = site.settings.clone();
        (settings.batch_idle, settings.batch_max) =
            (Duration::from_secs(3), Duration::from_secs(3));
        let _joiner = Embedded::start(site.full_operator().settings(settings)).await;
        let (old, _) = busy_machine(&site, "old", json!({})).await;
        move_pool(&site).await;
        let taken = site.wait_new_claim(&[&old]).await;
        site.run_pod("other", &taken, json!({"spec": {"containers": [container("1500m")]}})).await;
        let chosen_at = async || {
            let claim = site.get_claim(&old).await;
            let stored = text(&claim, "/metadata/annotations/joiner~1disruption");
            serde_json::from_str::<Value>(stored).unwrap()["since"].clone()
        };
        let first = chosen_at().await;
        site.boot(&taken).await;

        let new = site.wait_new_claim(&[&old, &taken]).await;
        assert_eq!(chosen_at().await, first);
        site.boot(&new).await;
        site.wait_removed(&old).await;
        assert_eq!(site.claims().await.len(), 2);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn annotations_pod_budgets_and_a_full_pool_keep_a_drifted_node() {
    simulate_both_versions(async |site| {
        let _joiner = site.start_all().await;
        let annotated = |key: &str| json!({"metadata": {"annotations": {format!("karpenter.sh/{key}"): "true"}}});
        let mut kept = Vec::new();
        for (name, key) in [("a", "do-not-disrupt"), ("b", "do-not-evict")] {
            let (machine, pod) = busy_machine(&site, name, json!({})).await;
            site.patch("pods", &pod, &annotated(key)).await;
            kept.push((machine, format!("pod default/{pod} has the annotation karpenter.sh/{key}")));
        }
        let (machine, _) = busy_machine(&site, "c", json!({})).await;
        site.patch("nodes", &machine, &annotated("do-not-disrupt")).await;
        kept.push((machine, "the Node has the annotation".into()));
        let (machine, pod) = busy_machine(&site, "d", json!({})).await;
        kept.push((machine, site.budget("all", json!({"app": pod})).await));
        let (full, _) = busy_machine(&site, "e", json!({})).await;
        let limits = json!({"cpu": "10"});
        site.edit_pool(json!({"limits": limits}), json!({"limits": {"resources": limits}})).await;

        move_pool(&site).await;
        for (machine, why) in &kept {
            site.wait_said(machine, "DisruptionBlocked", why).await;
        }
        site.wait_said(&full, blocked(&site), "limit reached for cpu").await;
        site.wait_for("nodes", &full, "to be untainted", |node| !is_leaving(node)).await;
        let explained = site.explain(&format!("node/{full}")).await;
        assert!(!explained.contains("Nothing blocks it"), "{explained}");
        assert_eq!(site.claims().await.len(), 5);
        site.assert_nothing_deleted();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_cloud_and_a_vanished_type_drift_a_claim_and_a_bad_budget_holds_it() {
    let mut site = Site::new(&simulated_world(), V1, "drift").await;
    site.settings.instance_type_grace = Duration::ZERO;
    site.settings.missing_type_timeout = Duration::from_secs(1);
    let never = json!([{"nodes": "1", "schedule": "61 * * * *", "duration": "1h"}]);
    site.edit_pool(json!({"disruption": {"budgets": never}}), json!({})).await;
    let joiner = site.start().await;
    let large =
        json!({"spec": {"requirements": [one_of("node.kubernetes.io/instance-type", &["large"])]}});
    let ((stale, id), (retired, _)) =
        (site.machine("stale", json!({})).await, site.machine("retired", large).await);
    site.cloud.set_drift(&id, Some("ImageDrifted"));
    let template = cloudprovider::LaunchContext::new(CLUSTER_ID, None, None);
    let catalogue =
        cloudprovider::CloudProvider::instance_types(&site.cloud, &template).await.unwrap();
    let short = cloudprovider::Catalogue::new(vec![catalogue.get("small").unwrap().clone()]);
    site.cloud.set_catalogue(short.clone());

    drop(joiner);
    let (began, joiner) = (tokio::time::Instant::now(), site.start_all().await);
    site.wait_reason("nodeclaims", &stale, "Drifted", "ImageDrifted").await;
    site.wait_reason("nodeclaims", &retired, "Drifted", "InstanceTypeNotFound").await;
    assert!(began.elapsed() >= site.settings.missing_type_timeout);
    site.cloud.set_catalogue(catalogue);
    site.wait_for("nodeclaims", &retired, "to be cleared", |it| !is_true(it, "Drifted")).await;
    site.cloud.set_catalogue(short);
    // A type that is listed is checked again only after five minutes, or after a restart.
    drop(joiner);
    let _joiner = site.start_all().await;
    site.wait_reason("nodeclaims", &retired, "Drifted", "InstanceTypeNotFound").await;
    site.wait_said(&site.tag, "DisruptionBlocked", "budgets[0]: schedule \"61 * * * *\"").await;
    site.assert_nothing_deleted();
    site.edit_pool(json!({"disruption": {"budgets": [{"nodes": "2"}]}}), json!({})).await;
    site.wait_none("nodeclaims").await;
}

#[tokio::test(start_paused = true)]
async fn a_label_that_an_agent_puts_on_a_node_is_not_drift() {
    simulate_both_versions(async |site| {
        let _joiner = site.start_all().await;
        let slow = json!({"metadata": {"labels": {"example.com/disk": "slow"}}});
        let (labelled, _) = site.machine("labelled", json!({})).await;
        site.patch("nodes", &labelled, &slow).await;
        let (launched_slow, _) = site.machine("slow", slow).await;

        let not_slow = json!({"key": "example.com/disk", "operator": "NotIn", "values": ["slow"]});
        site.edit_template(json!({"requirements": [not_slow]})).await;
        site.wait_removed(&launched_slow).await;
        site.wait_gc_passes(3).await;
        let claim = site.get_claim(&labelled).await;
        assert!(!is_drifted(&claim), "{claim}");
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn expiry_is_forceful_unless_a_pool_makes_it_graceful() {
    simulate_both_versions(async |site| {
        let graceful = json!({"metadata": {"annotations": {"joiner/expiry": "graceful"}}});
        site.patch(site.version.pools, &site.tag, &graceful).await;
        let joiner = site.start().await;
        let short = json!({"spec": {"expireAfter": (site.version == V1).then_some("1s")}});
        let (old, pod) = busy_machine(&site, "old", short.clone()).await;
        site.edit_pool(json!({}), json!({"ttlSecondsUntilExpired": 1})).await;
        drop(joiner);
        let _joiner = site.start_all().await;
        if site.version == V1ALPHA5 {
            // The time is the Provisioner's, so it would expire the replacement too.
            let new = site.wait_new_claim(&[&old]).await;
            site.launched(&new).await;
            site.wait_true("machines", &new, "MachineExpired").await;
            site.create(&booted(&new, &site.launched(&new).await)).await;
            site.wait_removed(&new).await;
            site.wait_reason("provisioners", &site.tag, "ReplacementsSucceeding", "ReplacementExpired").await;
            assert!(!is_deleting(&site.get_claim(&old).await) && site.evictions_of(&pod).is_empty());
        } else {
            assert_replaced(&site, &old, &pod).await;

            let forceful = json!({"metadata": {"annotations": null}, "spec": {"disruption": {"budgets": [{"nodes": "0"}]}}});
            site.patch("nodepools", &site.tag, &forceful).await;
            site.wait_gone("nodeclaims", &site.claim("brief", short).await).await;
        }
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn an_expired_machine_goes_once_a_replacement_that_will_last_is_initialized() {
    let class = Class("aged.example.com", "Class");
    let site = Site::of_class(&simulated_world(), V1ALPHA5, "aged", class).await;
    site.create(&with(V1ALPHA5.pool("lasting", class), json!({"spec": {"weight": 10}}))).await;
    let _joiner = site.start_all().await;
    let (old, _) = site.machine("old", json!({})).await;
    let pod = site.run_pod("web", &old, json!({})).await;
    site.edit_pool(json!({}), json!({"ttlSecondsUntilExpired": 1})).await;
    let machines = site.wait_all("machines", 2, |it| is_true(it, V1ALPHA5.launched)).await;
    site.wait_gc_passes(2).await;
    assert!(!is_deleting(&site.get_claim(&old).await) && site.evictions_of(&pod).is_empty());
    site.boot(machines.iter().map(name).find(|it| *it != old).unwrap()).await;
    site.wait_removed(&old).await;
}

#[tokio::test]
async fn a_dry_run_says_what_would_go_and_writes_nothing() {
    let world = World::start().await;
    world.create(&V1.pool("default", KWOK)).await;
    let mut joiner = world.spawn(&format!("joiner run --provider=kwok {QUICK}")).await;
    world.create(&V1.claim("idle", KWOK)).await;
    world.wait_true("nodeclaims", "idle", "Initialized").await;
    joiner.terminate().await.unwrap();
    world
        .patch("nodepools", "default", &json!({"spec": {"disruption": {"consolidateAfter": "0s"}}}))
        .await;

    let unreadable = json!({"status": {"capacity": {"cpu": "1e99"}}});
    world.create(&with(booted("odd", "other:odd"), unreadable)).await;

    let proxy = world.plane.proxy().await.unwrap();
    let dry = command("joiner-disruption --provider=kwok --dry-run --min-empty-time=0s");
    let dry = world.spawn_command(dry, proxy.kubeconfig()).await;
    dry.wait_log(r#"object="odd" reason="Unreadable""#).await;
    until("the report", async || dry.log().contains(r#"would disrupt a node claim="idle""#)).await;
    assert!(dry.log().contains(r#"reason="empty""#), "{}", dry.log());
    assert_eq!(proxy.count(Request::is_write), 0);
}

#[tokio::test]
async fn a_takeover_replaces_no_node_and_keeps_the_hashes() {
    // The template and its hash are those of a live cluster under Karpenter.
    let (class, hash) = (Class("eks.amazonaws.com", "NodeClass"), "4012513481623584108");
    let site = Site::of_class(&bare_world().await, V1, "takeover", class).await;
    site.edit_template(json!({"expireAfter": "336h", "terminationGracePeriod": "24h"})).await;
    let stamp = json!({"metadata": {"annotations": {HASH: hash, format!("{HASH}-version"): "v3"}}});
    site.patch("nodepools", &site.tag, &stamp).await;
    let joiner = site.start().await;
    let (kept, _) = busy_machine(&site, "kept", stamp).await;
    drop(joiner);
    let ours = json!({"metadata": {"annotations": {"joiner/launched-for": null, "joiner/provider-id": null}}});
    site.patch("nodeclaims", &kept, &ours).await;
    // Karpenter leaves this when it is stopped in the middle of a disruption.
    let closed = json!({"spec": {"taints": [taint("karpenter.sh/disrupted")]}});
    site.patch("nodes", &kept, &with(ours, closed)).await;

    let _joiner = site.start_all().await;
    site.wait_for("nodes", &kept, "to be untainted", |node| !is_leaving(node)).await;
    site.wait_gc_passes(2).await;
    let claims = site.claims().await;
    assert!(claims.len() == 1 && condition(&claims[0], "Drifted").is_null(), "{claims:?}");
    for object in [&claims[0], &site.get("nodepools", &site.tag).await] {
        assert_eq!(object["metadata"]["annotations"][HASH], hash);
    }
    site.assert_nothing_deleted();

    let dated = with(taint("dated"), json!({"timeAdded": "2026-01-01T00:00:00Z"}));
    site.edit_template(json!({"taints": [dated]})).await;
    site.wait_reason("nodeclaims", &kept, "Drifted", "NodePoolDrifted").await;
    assert_eq!(site.get("nodepools", &site.tag).await["metadata"]["annotations"][HASH], hash);
}
