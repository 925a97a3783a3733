//! Faults in bulk. These run small unless `JOINER_FULL_SIZE=1`.

use std::{collections::HashSet, time::Duration};

use cloudprovider::{Error, fake::Method};
use futures::{StreamExt, future::join_all, stream};
use serde_json::json;
use testbed::{Request, Verb};
use tokio::time::Instant;

use crate::harness::{site::*, *};

fn size(small: usize, full: usize) -> usize {
    if std::env::var("JOINER_FULL_SIZE").is_ok_and(|value| value == "1") { full } else { small }
}

async fn times(count: usize, make: impl AsyncFn(usize)) {
    stream::iter(0..count).for_each_concurrent(8, |index| make(index)).await;
}

#[tokio::test(start_paused = true)]
async fn a_drain_that_a_budget_blocks_backs_off_and_holds_up_no_other() {
    const RETRIES_PER_SECOND: f64 = 40.0;
    let count = size(40, 200);
    simulate_both_versions(async |site| {
        let _joiner = site.start().await;
        let (blocked, _) = site.machine("blocked", json!({})).await;
        let (free, _) = site.machine("free", json!({})).await;
        let member = json!({"metadata": {"labels": {"set": site.tag}}});
        times(count, async |index| {
            site.run_pod(&format!("web-{index}"), &blocked, member.clone()).await;
        })
        .await;
        site.run_pod("other", &free, json!({})).await;
        let first = site.named("web-0");
        let budgets = [
            site.budget("all", json!({"set": site.tag})).await,
            site.budget("one", json!({"app": first})).await,
        ];
        let began = Instant::now();
        site.delete("nodes", &blocked).await;
        site.wait_message(&blocked, "Drained", &budgets.join(", ")).await;
        site.delete("nodes", &free).await;
        site.wait_removed(&free).await;

        let tries = until("five tries", async || {
            Some(site.evictions_of(&first)).filter(|tries| tries.len() >= 5)
        })
        .await;
        for (failures, pair) in tries[..5].windows(2).enumerate() {
            let pause = pair[1].arrived - pair[0].arrived;
            assert!(pause >= Duration::from_millis(80 << failures), "{pause:?} after {failures}");
        }
        let retries = site.proxy.count(is_eviction).saturating_sub(count + 1) as f64;
        assert!(retries <= RETRIES_PER_SECOND * (1.0 + began.elapsed().as_secs_f64()), "{retries}");
        let pods = site.list("pods").await;
        let staying =
            pods.iter().filter(|it| it["spec"]["nodeName"] == blocked && !is_deleting(it));
        assert_eq!(staying.count(), count);
    })
    .await;
}

fn resident_kib(process: &Running) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}

#[tokio::test]
async fn memory_and_metric_series_level_off_over_bursts_of_claims() {
    let (world, per_version) = (bare_world().await, size(20, 750));
    let line =
        format!("joiner run --provider kwok --controllers launch,counter,gc,termination {QUICK}");
    let joiner = world.spawn(&line).await;
    let requirement = one_of("node.kubernetes.io/instance-type", &["c-2x-amd64-linux"]);
    let one_type = json!({"spec": {"requirements": [requirement]}});
    let mut levels = Vec::new();
    for burst in 0..5 {
        join_all(VERSIONS.map(async |version| {
            times(per_version, async |index| {
                let claim = version.claim(&format!("{}-{burst}-{index}", version.name), KWOK);
                world.create(&with(claim, one_type.clone())).await;
            })
            .await;
            world.wait_all(version.claims, per_version, |it| is_true(it, version.launched)).await;
            world.delete_all(version.claims).await;
            world.wait_none(version.claims).await;
        }))
        .await;
        let series = joiner.metrics().await.lines().filter(|line| !line.starts_with('#')).count();
        levels.push((series, resident_kib(&joiner)));
    }
    println!("series and resident KiB after each burst: {levels:?}");
    let ((early_series, early_memory), (series, memory)) = (levels[1], levels[4]);
    // A kind of call or error may first occur late, but a series for each claim would be more.
    assert!(series < early_series + 3 * per_version.min(20), "{levels:?}");
    assert!(memory < early_memory + early_memory / 4, "{levels:?}");
}

#[tokio::test(start_paused = true)]
async fn failing_launches_make_few_short_events_and_an_idle_cluster_sees_only_leases() {
    let count = size(120, 500);
    simulate_both_versions(async |mut site| {
        site.settings.registration_timeout = NEVER;
        site.describe_cloud(|info| info.idempotent = true);
        times(count, async |index| drop(site.claim(&index.to_string(), json!({})).await)).await;
        for failure in 0..2 * count {
            let text = format!("request {failure} failed:\n{}", "très long ".repeat(1000));
            site.cloud.fail(Method::Create, Error::other(text));
        }
        let began = Instant::now();
        let operator =
            site.operator().leader_election(site.proxy.client(), "default", Some(&site.tag));
        let _joiner = Embedded::start(operator).await;
        until("every launch", async || site.cloud.instances().len() == count).await;
        site.machine("ready", json!({})).await;
        site.wait_total(count + 1).await;

        let is_work = |it: &Request| it.is_write() && it.resource != "leases";
        let renewals = || site.proxy.count(|it| it.is(Verb::Update, "leases"));
        site.wait_gc_passes(1).await;
        let (writes, renewed) = (site.proxy.count(is_work), renewals());
        site.wait_gc_passes(10).await;
        assert_eq!(site.proxy.count(is_work), writes);
        assert!(renewals() > renewed);

        let events =
            site.requests(|it| it.resource == "events" && it.body["reason"] == "LaunchFailed");
        let claims: HashSet<_> =
            events.iter().map(|it| text(&it.body, "/involvedObject/name")).collect();
        let created = events.iter().filter(|it| it.verb == Verb::Create).count();
        assert_eq!(created, claims.len(), "repeats were not merged");
        assert!(events.iter().all(|it| text(&it.body, "/message").len() <= 1024));
        let span = events.last().unwrap().arrived - began;
        assert!(events.len() as f64 <= 100.0 + 10.0 * span.as_secs_f64(), "{}", events.len());
    })
    .await;
}
