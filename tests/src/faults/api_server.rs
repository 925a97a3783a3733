//! An API server that refuses requests, stops answering or restarts.

use std::time::Duration;

use cloudprovider::fake::Method;
use futures::future::join_all;
use serde_json::json;
use testbed::{Request, Verb};

use crate::harness::{site::*, *};

#[tokio::test(start_paused = true)]
async fn the_lifecycle_survives_a_refusal_of_every_kind_of_request() {
    let world = simulated_world();
    let scenario = async |version: Version, code: u16| {
        let site = Site::new(&world, version, &format!("{}-{code}", version.name)).await;
        // Each kind of request is refused the first time and the third. Events are not repeated.
        let mut seen = std::collections::HashMap::new();
        let is_refused = move |it: &Request| {
            let key = (it.verb, it.resource.clone(), it.subresource.clone());
            let count = seen.entry(key).and_modify(|count| *count += 1).or_insert(1);
            !it.resource.is_empty() && [1, 3].contains(count)
        };
        let refusals = site.proxy.on(is_refused).fail(code);
        let _joiner = site.start().await;
        let (name, id) = site.machine("a", json!({})).await;
        site.wait_total(1).await;
        assert_eq!(site.instance_ids(), [id]);
        let pod = site.run_pod("web", &name, json!({})).await;
        site.proxy.expire_watches(|_| true);
        site.delete(version.claims, &name).await;
        site.wait_removed(&name).await;
        site.wait_total(0).await;
        assert_eq!((site.try_get("pods", &pod).await, site.cloud.instances()), (None, vec![]));
        assert!(refusals.hits() > 10);
    };
    let cases = VERSIONS.iter().flat_map(|it| [409, 410, 429, 500, 503].map(|code| (*it, code)));
    join_all(cases.map(|(version, code)| scenario(version, code))).await;
}

#[tokio::test(start_paused = true)]
async fn a_silent_patch_or_watch_times_out_and_work_goes_on() {
    simulate_both_versions(async |mut site| {
        site.settings.request_timeout = Duration::from_secs(3);
        site.settings.watch_timeout = Duration::from_secs(2);
        let claims = site.version.claims;
        // The patch and the watch never get an answer, so only a new connection helps.
        let patch = site.proxy.on(|it| it.is(Verb::Patch, "nodes")).once().silence();
        let _joiner = site.start().await;
        site.machine("a", json!({})).await;
        let watch = site.proxy.on(move |it| it.is(Verb::Watch, claims)).once().silence();
        watch.reached().await.unwrap();
        site.machine("b", json!({})).await;
        assert_eq!((patch.hits(), watch.hits()), (1, 1));
        site.assert_nothing_deleted();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn nothing_is_destroyed_from_a_cache_that_has_silently_gone_stale() {
    simulate_both_versions(async |mut site| {
        site.settings.watch_timeout = NEVER;
        let (claims, _joiner) = (site.version.claims, site.start().await);
        let name = site.claim("a", json!({})).await;
        let id = site.launched(&name).await;
        let _silence = site.proxy.silence_watches(|it| it.resource == "nodes");
        let unlisted = site.proxy.on(|it| it.is(Verb::List, "nodes")).fail(503);
        // Neither the cache nor the cloud shows this machine.
        site.create(&booted(&name, &id)).await;
        site.cloud.remove(&id);
        until("two tries to read the Nodes", async || {
            site.assert_nothing_deleted();
            unlisted.hits() >= 2
        })
        .await;
        drop(unlisted);
        site.wait_true(claims, &name, site.version.registered).await;
        site.wait_gc_passes(3).await;
        site.assert_nothing_deleted();
    })
    .await;
}

#[tokio::test]
async fn a_process_is_not_ready_while_its_cache_is_stale() {
    let world = bare_world().await;
    let proxy = world.plane.proxy().await.unwrap();
    let line = "joiner-counter --disable-leader-election --watch-timeout=1s";
    let joiner = world.spawn_command(command(line), proxy.kubeconfig()).await;
    for is_silent in [false, true] {
        let rule = proxy.on(|it| it.resource == "nodes");
        let fault = if is_silent { rule.silence() } else { rule.fail(503) };
        until("the process to be unready", async || !joiner.is_ready().await).await;
        assert!(joiner.is_healthy().await);
        drop(fault);
        until("the process to be ready again", async || joiner.is_ready().await).await;
    }
}

#[tokio::test]
async fn work_resumes_after_a_restart_of_the_api_server_and_no_total_dips() {
    let world = bare_world().await;
    let sites = join_all(VERSIONS.map(|version| Site::new(&world, version, version.name))).await;
    let joiners = join_all(sites.iter().map(async |site| {
        site.describe_cloud(|info| (info.idempotent, info.call_timeout) = (true, NEVER));
        let joiner = site.start().await;
        join_all(["a", "b", "c"].map(|name| site.machine(name, json!({})))).await;
        site.wait_total(3).await;
        site.cloud.set_delay(Method::Create, Duration::from_secs(2));
        joiner
    }))
    .await;
    let names: Vec<_> = (0..10).map(|index| index.to_string()).collect();
    join_all(sites.iter().flat_map(|site| names.iter().map(|name| site.claim(name, json!({})))))
        .await;
    world.plane.restart_api_server().await.unwrap();

    for site in &sites {
        let totals = || -> Vec<u32> {
            let writes = site.requests(|it| it.is(Verb::Patch, site.version.pools));
            let cpus = writes.iter().filter_map(|it| it.body.pointer("/status/resources/cpu"));
            cpus.map(|cpus| cpus.as_str().unwrap_or("0").parse().unwrap()).collect()
        };
        until("every launch to count", async || totals().last() == Some(&26)).await;
        site.wait_total(13).await;
        assert!(totals().is_sorted(), "{:?}", totals());
        assert_eq!(site.cloud.instances().len(), 13);
        site.assert_nothing_deleted();
    }
    drop(joiners);
}
