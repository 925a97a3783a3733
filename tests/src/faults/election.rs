//! One process acts at a time.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{Proxy, Request, Verb};
use tokio::time::Instant;

use crate::harness::{interceptor::Interceptor, site::*, *};

async fn holder(world: &World, lease: &str) -> Option<String> {
    let lease = world.try_get("leases", lease).await?;
    lease["spec"]["holderIdentity"].as_str().filter(|id| !id.is_empty()).map(Into::into)
}

async fn wait_holder(world: &World, lease: &str, other_than: Option<&str>) -> String {
    until("a new leader", async || {
        holder(world, lease).await.filter(|id| Some(id.as_str()) != other_than)
    })
    .await
}

/// Waits until the process behind `proxy` has looked at `lease` twice from now.
async fn wait_lease_reads(proxy: &Proxy, lease: &str) {
    let reads = || proxy.count(|it| it.is(Verb::Get, "leases") && it.name == lease);
    let goal = reads() + 2;
    until("two reads of the Lease", async || reads() >= goal).await;
}

fn is_work(request: &Request) -> bool {
    request.is_write() && request.resource != "leases"
}

/// Creates a kwok claim in each version, and waits until they are launched.
async fn launch_claims(world: &World, name: &str) {
    join_all(VERSIONS.map(async |version| {
        world.create(&version.claim(&format!("{name}-{}", version.name), KWOK)).await;
        world.wait_true(version.claims, &format!("{name}-{}", version.name), version.launched).await
    }))
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_cut_off_stops_before_the_standby_starts() {
    simulate_both_versions(async |mut site| {
        site.settings.lease_duration = Duration::from_secs(6);
        // Listing the cloud needs no API server, so it shows when each process acts.
        site.settings.gc_interval = Duration::from_millis(20);
        let elected = |proxy: &Proxy| {
            site.operator_through(proxy).leader_election(proxy.client(), "default", Some(&site.tag))
        };
        let _leader = Embedded::start(elected(&site.proxy)).await;
        site.machine("a", json!({})).await;
        let _cut = site.proxy.on(|_| true).silence();

        let (proxy, cloud) =
            (site.plane.proxy().await.unwrap(), Arc::new(Interceptor::new(&site.cloud)));
        let _standby = Embedded::start(elected(&proxy).provider(cloud.clone())).await;
        site.machine("b", json!({})).await;
        until("the new leader's calls", async || cloud.calls().len() > 20).await;
        assert!(site.provider.calls().last().unwrap().1 < cloud.calls()[0].1);
        assert_eq!(site.cloud.instances().len(), 2);
    })
    .await;
}

#[tokio::test]
async fn a_leader_that_was_paused_past_its_lease_starts_nothing() {
    let world = bare_world().await;
    let line = "joiner-launch --provider kwok --leader-election-name=l";
    // Kwok's cloud is the API server, so the proxy sees the cloud calls too.
    let proxy = world.plane.proxy().await.unwrap();
    let short = format!("{line} --leader-election-lease-duration=3s");
    let mut leader = world.spawn_command(command(&short), proxy.kubeconfig()).await;
    let first = wait_holder(&world, "l", None).await;
    until("a renewal", async || proxy.count(|it| it.is(Verb::Update, "leases")) > 0).await;
    leader.pause().unwrap();

    let _standby = world.spawn(line).await;
    let second = wait_holder(&world, "l", Some(&first)).await;
    // When the paused process resumes, its watch reports claims that need a launch.
    launch_claims(&world, "a").await;
    leader.resume().unwrap();
    wait_lease_reads(&proxy, "l").await;
    assert_eq!(proxy.count(is_work), 0);
    assert_eq!(holder(&world, "l").await, Some(second));
    assert_eq!(world.list("nodes").await.len(), 2);
}

#[tokio::test]
async fn a_warm_standby_takes_over_when_the_leader_releases_on_sigterm() {
    let world = bare_world().await;
    let line = "joiner-launch --provider kwok --leader-election-name=l";
    // The Lease lasts longer than the test, so the standby can get it only by a release.
    let mut leader = world.spawn(&format!("{line} --leader-election-lease-duration=1h")).await;
    let first = wait_holder(&world, "l", None).await;
    let proxy = world.plane.proxy().await.unwrap();
    let eager = format!("{line} --leader-election-lease-duration=6s");
    let standby = world.spawn_command(command(&eager), proxy.kubeconfig()).await;
    launch_claims(&world, "a").await;
    wait_lease_reads(&proxy, "l").await;
    assert!(standby.is_ready().await);
    assert_eq!(proxy.count(Request::is_write), 0);

    proxy.clear_requests();
    assert!(leader.terminate().await.unwrap().success());
    wait_holder(&world, "l", Some(&first)).await;
    launch_claims(&world, "b").await;
    // A list of one object only checks the resource version, each time that a watch is renewed.
    let is_relist = |it: &Request| it.verb == Verb::List && !it.uri.ends_with("limit=1");
    let relists = |of: &Version| proxy.count(|it| is_relist(it) && it.resource == of.claims);
    assert_eq!(VERSIONS.iter().map(relists).sum::<usize>(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_client_go_lease_expires_by_the_local_clock_despite_clock_skew() {
    const SECONDS: u64 = 8;
    simulate_both_versions(async |mut site| {
        site.settings.lease_duration = Duration::from_secs(3);
        let year = if site.version == V1 { 2001 } else { 2999 };
        let stamp = |turn: u32| json!(format!("{year}-01-01T00:00:00.{turn:06}Z"));
        site.create(&json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": site.tag},
            "spec": {
                "holderIdentity": "karpenter-0_1f0e", "leaseDurationSeconds": SECONDS,
                "acquireTime": stamp(0), "renewTime": stamp(0), "leaseTransitions": 4,
            },
        }))
        .await;
        let operator =
            site.operator().leader_election(site.proxy.client(), "default", Some(&site.tag));
        let _joiner = Embedded::start(operator).await;
        let mut renewed = Instant::now();
        for turn in 1..4 {
            wait_lease_reads(&site.proxy, &site.tag).await;
            renewed = Instant::now();
            site.patch("leases", &site.tag, &json!({"spec": {"renewTime": stamp(turn)}})).await;
        }
        site.launched(&site.claim("a", json!({})).await).await;

        let takeover = site.requests(Request::is_write).remove(0);
        assert!(takeover.is(Verb::Update, "leases"));
        assert!(takeover.arrived >= renewed + Duration::from_secs(SECONDS));
        let spec: &Value = &takeover.body["spec"];
        assert_eq!(
            (&spec["leaseTransitions"], &spec["leaseDurationSeconds"]),
            (&json!(5), &json!(3))
        );
        assert_eq!(spec["acquireTime"], spec["renewTime"]);
    })
    .await;
}

#[tokio::test]
async fn run_and_a_single_binary_contend_for_the_same_lease() {
    let (world, lease) = (bare_world().await, "joiner-launch-kwoknodeclass");
    let proxies = [world.plane.proxy().await.unwrap(), world.plane.proxy().await.unwrap()];
    let spawn = async |line: &str, proxy: &Proxy| {
        let line = format!("{line} --provider kwok --leader-election-lease-duration=10s");
        world.spawn_command(command(&line), proxy.kubeconfig()).await
    };
    let mut single = spawn("joiner-launch", &proxies[0]).await;
    let first = wait_holder(&world, lease, None).await;
    let _run = spawn("joiner run --controllers gc,launch,termination", &proxies[1]).await;
    launch_claims(&world, "a").await;
    wait_lease_reads(&proxies[1], lease).await;
    // It takes none of its Leases while it cannot have them all.
    assert_eq!(proxies[1].count(Request::is_write), 0);

    assert!(single.terminate().await.unwrap().success());
    let second = wait_holder(&world, lease, Some(&first)).await;
    world.wait_all("leases", 3, |lease| lease["spec"]["holderIdentity"] == second).await;
    proxies[0].clear_requests();
    let _single = spawn("joiner-launch", &proxies[0]).await;
    launch_claims(&world, "b").await;
    wait_lease_reads(&proxies[0], lease).await;
    assert_eq!(proxies[0].count(Request::is_write), 0);
}
