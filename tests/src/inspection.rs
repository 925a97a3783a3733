//! `joiner status`, `joiner explain` and `joiner history`.

use std::time::Duration;

use cloudprovider::{Error, fake::Method};
use controllers::inspect::{History, Inspector};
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
    site.settings.registration_timeout = Duration::from_mins(50);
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

/// Each entry of `joiner history -o json` as its action, its reason and its workloads.
async fn history(site: &Site) -> Vec<String> {
    let inspector = Inspector::new(site.plane.client()).await.unwrap();
    inspector.load().await.unwrap();
    let all = json!(History::of(&inspector.cluster().view(), None, Duration::from_hours(12)));
    let describe = |it: &Value| {
        let workloads = it["workloads"].as_object().into_iter().flat_map(|it| it.keys());
        let words = [it["action"].as_str(), it["reason"].as_str()].into_iter().flatten();
        words.chain(workloads.map(String::as_str)).collect::<Vec<_>>().join(" ")
    };
    items(&all, "/entries").iter().map(describe).collect()
}

#[tokio::test(start_paused = true)]
async fn the_history_has_launches_removals_and_pauses_and_outlasts_restarts_and_nodes() {
    simulate_both_versions(async |site| {
        let joiner = site.start_all().await;
        let pod = site.pending_pod("web", "1500m").await;
        let first = site.wait_new_claim(&[]).await;
        site.boot(&first).await;
        site.purge("pods", &pod).await;
        site.run_pod("web", &first, json!({"spec": {"containers": [container("1500m")]}})).await;
        for paused in ["true", "false"] {
            tokio::time::sleep(Duration::from_secs(5)).await;
            let patch = json!({"metadata": {"annotations": {"joiner/paused": paused}}});
            site.patch(site.version.pools, &site.tag, &patch).await;
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
        let replace = json!({"metadata": {"annotations": {"joiner/replace": "true"}}});
        site.patch("nodes", &first, &replace).await;
        let second = site.wait_new_claim(&[&first]).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
        site.boot(&second).await;
        site.wait_removed(&first).await;
        tokio::time::sleep(Duration::from_secs(5)).await;

        drop(joiner);
        site.delete(site.version.claims, &second).await;
        let _joiner = site.start_all().await;
        site.wait_removed(&second).await;
        let expected = [
            format!("launched PendingPods default/{pod}"),
            "paused".into(),
            "resumed".into(),
            format!("launched Drifted default/{pod}"),
            format!("removed Requested default/{pod}"),
            "removed Deleted".into(),
        ];
        assert_eq!(history(&site).await, expected);
        let moved = format!("removed (Requested), which moved the pods default/{pod} (1)");
        explains(
            &site,
            &format!("node/{first}"),
            &["launched (PendingPods)", "per hour", &moved, "It is gone."],
        )
        .await;
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_history_costs_no_write_for_a_launch_and_none_of_its_own_for_a_removal() {
    let site = Site::new(&simulated_world(), V1, "writes").await;
    let _joiner = site.start_all().await;
    let writes = async || {
        tokio::time::sleep(Duration::from_mins(1)).await;
        site.requests(|it| it.is_write() && it.resource == "poolstates")
    };
    // The first node of an offering puts its price on the bill.
    let zone =
        json!({"spec": {"requirements": [one_of("topology.kubernetes.io/zone", &["zone-a"])]}});
    let (first, _) = site.machine("first", zone.clone()).await;
    let before = writes().await.len();
    for index in 0..5 {
        site.machine(&index.to_string(), zone.clone()).await;
        assert_eq!((writes().await.len(), history(&site).await.len()), (before, index + 2));
    }
    site.delete("nodeclaims", &first).await;
    let after = writes().await;
    let records = after[before].body["spec"]["records"].as_object().unwrap();
    assert!(after.len() == before + 1 && records.keys().eq(["joiner/bill", "joiner/history"]));
}

#[tokio::test]
async fn a_fleets_nodes_and_history_are_shown_and_a_killed_joiner_is_reported_first() {
    let world = World::with_scheduler().await;
    let joiner = world
        .spawn("joiner run --provider=kwok --min-drain-time=0s --leader-election-lease-duration=6s")
        .await;
    let mut command = command("joiner status --nodes --watch");
    command.arg("--kubeconfig").arg(world.plane.kubeconfig());
    let watch = Process::spawn(&mut command, world.plane.dir().join("nodes.log")).unwrap();
    world.create(&V1.pool("default", KWOK)).await;
    world.create(&deployment("web", 1, "1425m", json!({}))).await;
    let node = text(&world.wait_all("pods", 1, is_running).await[0], "/spec/nodeName").to_owned();
    let shows = async |line: &str, start: &str, parts: &[&str]| {
        until(&format!("{line} to start with {start:?} and have {parts:?}"), async || {
            let printed = world.run(line).await;
            let has_all = parts.iter().all(|it| printed.out.contains(it));
            if has_all && printed.out.starts_with(start) {
                Ok(())
            } else {
                Err(format!("{printed:?}"))
            }
        })
        .await
    };
    shows("joiner status --nodes", "NODE ", &[&node, "spot", "0.0380", "████░ 75%"]).await;
    shows(&format!("joiner explain {node}"), "Node ", &["spot", "0.0380", "████░ 75%"]).await;
    until("the watch to show it", async || watch.log().contains("████░ 75%")).await;

    world.delete("deployments", "web").await;
    world.wait_none("pods").await;
    world.delete("nodes", &node).await;
    let parts =
        ["PendingPods", "default/web (1)", "+0.0380", "-0.0380", "1 launched and 1 removed"];
    shows("joiner history default --since 7d", "TIME ", &parts).await;
    until("the watch to show it go", async || watch.log().contains(" Gone\n")).await;
    assert!(world.run("joiner history none").await.err.contains("there is no pool \"none\""));

    drop(joiner);
    let warning = "No controller is running";
    for line in ["joiner status", "joiner status --nodes", "joiner explain pool/default"] {
        shows(line, warning, &[]).await;
    }
    shows("joiner status -o json", "{\n  \"warning\": ", &[warning, "\"pools\""]).await;
    assert!(!world.explain("pool/default").await.contains("Nothing blocks it"));
    until("the watch to end with it", async || {
        watch.log().rsplit_once(" Gone\n").unwrap().1.contains(warning)
    })
    .await;
    assert!(!watch.log().contains('\u{1b}'), "{}", watch.log());
}
