//! `joiner status` and `joiner explain`.

use cloudprovider::{Error, fake::Method};
use serde_json::{Value, json};
use testbed::Process;

use crate::harness::{site::*, *};

/// Waits until the explanation of `name` has all of `parts`.
pub(crate) async fn explains(site: &Site, name: &str, parts: &[&str]) {
    until(&format!("the explanation of {name} to have {parts:?}"), async || {
        let printed = site.explain(name).await;
        if parts.iter().all(|part| printed.contains(part)) { Ok(()) } else { Err(printed) }
    })
    .await;
}

#[tokio::test]
async fn each_way_of_being_stuck_is_named_with_its_timeout() {
    in_both_versions(async |site| {
        site.describe_cloud(|info| info.idempotent = true);
        let _joiner = site.start_all().await;
        let tainted =
            site.claim("tainted", json!({"spec": {"startupTaints": [taint("agent")]}})).await;
        site.create(&booted(&tainted, &site.launched(&tainted).await)).await;
        explains(
            &site,
            &format!("node/{tainted}"),
            &["Registered", "startup taint agent:NoSchedule"],
        )
        .await;

        let gpu =
            site.claim("gpu", json!({"spec": {"resources": {"requests": {"pods": "1"}}}})).await;
        let bare = json!({"status": {"allocatable": {"pods": null}, "capacity": {"pods": null}}});
        site.create(&with(booted(&gpu, &site.launched(&gpu).await), bare)).await;
        explains(&site, &format!("claim/{gpu}"), &["no pods allocatable", "device plugin"]).await;

        let (without_node, stray) = (site.claim("lonely", json!({})).await, site.named("stray"));
        let id = site.launched(&without_node).await;
        explains(
            &site,
            &without_node,
            &["no Node has", "in 14m", "deleted unless it is Registered"],
        )
        .await;
        site.create(&booted(&stray, &id.replace("://", ":///zone/").to_uppercase())).await;
        explains(&site, &without_node, &["ProviderIDMismatch", &stray]).await;
        site.delete("nodes", &stray).await;

        let (draining, _) = site.machine("draining", json!({})).await;
        let pod = site.run_pod("web", &draining, json!({})).await;
        let budget = site.budget("all", json!({"app": pod})).await;
        site.delete("nodes", &draining).await;
        let held = format!("pod default/{pod} is held by the PodDisruptionBudget {budget}");
        explains(&site, &draining, &[&held, "event FailedDraining"]).await;
        explains(&site, &format!("pod/{pod}"), &[&held]).await;

        let limits = json!({"cpu": "8"});
        site.edit_pool(json!({"limits": limits}), json!({"limits": {"resources": limits}})).await;
        let waiting = site.pending_pod("big", "8").await;
        explains(&site, &format!("pool/{}", site.tag), &["limit of 8 cpu is reached"]).await;
        explains(&site, &format!("pod/{waiting}"), &["FailedScheduling: pool", "limit reached"])
            .await;

        for _ in 0..20 {
            site.cloud.fail(Method::Create, Error::other("\u{1b}]0;owned\u{7}no quota"));
        }
        let failing = site.claim("failing", json!({})).await;
        explains(&site, &failing, &["LaunchFailed", "no quota", "deleted unless it is Launched"])
            .await;

        let status: Value =
            serde_json::from_str(&site.run("joiner status -o json").await.out).unwrap();
        let pool = items(&status, "/pools").iter().find(|pool| pool["name"] == site.tag).unwrap();
        assert_eq!((&pool["used"]["cpu"], &pool["limits"]["cpu"]), (&json!("8"), &json!("8")));
        let reasons: Vec<_> =
            items(&status, "/blocked").iter().map(|it| text(it, "/reason")).collect();
        for reason in
            ["LaunchFailed", "PodDisruptionBudget", "ResourceNotRegistered", "LimitReached"]
        {
            assert!(reasons.contains(&reason), "{status}");
        }
        let unknown = site.run("joiner explain nothing").await;
        assert!(!unknown.is_success && unknown.err.contains("nothing is no claim"), "{unknown:?}");
    })
    .await;
}

#[tokio::test]
async fn explain_knows_the_timeouts_that_the_leader_runs_with() {
    let mut site = Site::new(&bare_world().await, V1, "slow").await;
    site.settings.registration_timeout = std::time::Duration::from_mins(50);
    let leading = site.operator().leader_election(site.plane.client(), "kube-system", None);
    let _joiner = Embedded::start(leading).await;
    let claim = site.claim("lonely", json!({})).await;
    site.launched(&claim).await;
    explains(&site, &claim, &["in 49m", "deleted unless it is Registered"]).await;
    let told = site.run(&format!("joiner explain {claim} --registration-timeout=40m")).await;
    assert!(told.out.contains("in 39m"), "{told:?}");
}

#[tokio::test]
async fn a_piped_watch_prints_each_change_plainly() {
    let world = World::on(World::plane()).await;
    let mut command = command("joiner status --watch");
    command.arg("--kubeconfig").arg(world.plane.kubeconfig());
    let watch = Process::spawn(&mut command, world.plane.dir().join("status.log")).unwrap();
    until("the first status", async || watch.log().contains("There is no pool.")).await;
    world.create(&V1.claim("first", KWOK)).await;
    until("the next", async || watch.log().contains("1 launching")).await;
    assert!(!watch.log().contains('\u{1b}'), "{}", watch.log());
}
