//! Nodes without a workload.

use serde_json::{Value, json};

use crate::harness::{site::*, *};

async fn remove_when_empty_for(site: &Site, seconds: u64) {
    let disruption =
        json!({"consolidateAfter": format!("{seconds}s"), "budgets": [{"nodes": "100%"}]});
    site.edit_pool(json!({"disruption": disruption}), json!({"ttlSecondsAfterEmpty": seconds}))
        .await;
}

#[tokio::test(start_paused = true)]
async fn the_timer_survives_a_restart_and_used_or_protected_nodes_stay() {
    simulate_both_versions(async |site| {
        remove_when_empty_for(&site, 3600).await;
        site.edit_pool(json!({"disruption": {"consolidationPolicy": "WhenEmpty"}}), json!({}))
            .await;
        let joiner = site.start_all().await;
        let mut names = Vec::new();
        for name in ["idle", "busy", "protected"] {
            names.push(site.machine(name, json!({})).await.0);
        }
        site.run_pod("web", &names[1], json!({})).await;
        let keep =
            json!({"metadata": {"annotations": {"karpenter.sh/do-not-consolidate": "true"}}});
        site.patch("nodes", &names[2], &keep).await;
        let since = |claim: &Value| claim["metadata"]["annotations"]["joiner/empty-since"].clone();
        let noted = site
            .wait_for(site.version.claims, &names[0], "to be noted", |it| since(it).is_string())
            .await;

        drop(joiner);
        let _joiner = site.start_all().await;
        site.wait_gc_passes(3).await;
        assert_eq!(since(&site.get_claim(&names[0]).await), since(&noted));
        remove_when_empty_for(&site, 1).await;
        site.wait_removed(&names[0]).await;
        site.wait_said(&names[2], "DisruptionBlocked", "do-not-consolidate").await;
        assert_eq!(site.instance_ids().len(), 2);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_a_pending_pod_fits_stays_even_without_provisioning() {
    simulate_both_versions(async |site| {
        let joiner = site.start().await;
        for name in ["a", "b"] {
            site.machine(name, json!({})).await;
        }
        let pod = site.pending_pod("web", "1").await;
        remove_when_empty_for(&site, 0).await;
        drop(joiner);
        let mut settings = site.settings.clone();
        settings.min_empty_time = std::time::Duration::ZERO;
        let operator = site.operator().controllers([controllers::Controller::Disruption]);
        let _joiner = Embedded::start(operator.settings(settings)).await;
        until("one to go", async || site.claims().await.len() < 2).await;
        site.wait_gc_passes(10).await;
        assert_eq!(site.claims().await.iter().filter(|claim| !is_deleting(claim)).count(), 1);
        site.delete("pods", &pod).await;
        site.wait_none(site.version.claims).await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_not_ready_uses_the_place_that_it_takes_in_the_default_budget() {
    let site = Site::new(&simulated_world(), V1, "unready").await;
    let _joiner = site.start_all().await;
    for name in ["a", "b"] {
        site.on_demand_machine(name, "1").await;
    }
    let (unready, _) = site.machine("c", json!({})).await;
    site.set_ready(&unready, "False").await;
    site.wait_gc_passes(2).await;
    let when_empty = json!({"consolidationPolicy": "WhenEmpty", "consolidateAfter": "0s"});
    site.edit_pool(json!({"disruption": when_empty}), json!({})).await;
    site.wait_removed(&unready).await;
    assert_eq!(site.instance_ids().len(), 2);
}

#[tokio::test]
async fn a_node_group_keeps_its_minimum() {
    let world = World::start().await;
    world.add_groups(json!([group_template("web", [2, 9, 2])])).await;
    world.create(&V1.pool("default", KWOK)).await;
    let _joiner =
        world.spawn(&format!("joiner run --provider=kwok {QUICK} --min-empty-time=0s")).await;
    for name in ["a", "b", "c", "d", "e"] {
        world.create(&V1.claim(name, KWOK)).await;
    }
    world.wait_all("nodeclaims", 5, |claim| is_true(claim, "Initialized")).await;
    let staying = world.extremes("nodes", |node| !is_leaving(node)).await;
    let prompt = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
    world.patch("nodepools", "default", &json!({"spec": {"disruption": prompt}})).await;
    world.wait_all("nodeclaims", 2, |claim| is_true(claim, "Consolidatable")).await;
    // Another empty node makes disruption evaluate the pool again.
    world.create(&V1.claim("f", KWOK)).await;
    world.wait_all("nodeclaims", 2, |claim| is_true(claim, "Consolidatable")).await;
    assert_eq!(staying.fewest(), 2);
}

#[tokio::test]
async fn a_group_at_its_minimum_is_read_once_a_pass() {
    const NODES: usize = 6;
    let world = World::start().await;
    world.add_groups(json!([group_template("web", [6, 9, 6])])).await;
    world.create(&V1.pool("default", KWOK)).await;
    let mut joiner = world.spawn(&format!("joiner run --provider=kwok {QUICK}")).await;
    for index in 0..NODES {
        world.create(&V1.claim(&format!("n{index}"), KWOK)).await;
    }
    world.wait_all("nodeclaims", NODES, |claim| is_true(claim, "Initialized")).await;
    joiner.terminate().await.unwrap();
    let prompt = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
    world.patch("nodepools", "default", &json!({"spec": {"disruption": prompt}})).await;

    let proxy = world.plane.proxy().await.unwrap();
    let line = "joiner-disruption --provider=kwok --disable-leader-election --min-empty-time=0s";
    let _joiner = world.spawn_command(command(line), proxy.kubeconfig()).await;
    world.wait_all("nodeclaims", NODES, |claim| is_true(claim, "Consolidatable")).await;
    // A pass ends with its last listing, and the next begins two seconds later.
    let listings = || proxy.count(|it| it.is(testbed::Verb::List, "nodes"));
    let (began, before) = (tokio::time::Instant::now(), listings());
    until("four listings", async || listings() >= before + 4).await;
    assert!(began.elapsed().as_secs() >= 2, "a pass listed the Nodes more than once");
    assert!(!world.list("nodeclaims").await.iter().any(is_deleting));
}
