//! The metrics, the dashboard and the alert rules, with a real Prometheus that scrapes Joiner.

use std::{collections::BTreeSet, fs, process::Command};

use controllers::declared::METRICS;
use futures::future::join_all;
use serde_json::{Value, json};
use testbed::{Process, Tool, Verb, free_port};

use crate::harness::*;

struct Prometheus {
    _process: Process,
    port: u16,
}

impl Prometheus {
    async fn start(world: &World, joiners: &[&Running]) -> Self {
        let (folder, port) = (world.plane.dir(), free_port().unwrap());
        let targets: Vec<_> =
            joiners.iter().map(|joiner| format!("127.0.0.1:{}", joiner.metrics_port)).collect();
        let config = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [workspace().join("charts/joiner/monitoring/alerts.yaml")],
            "scrape_configs": [{"job_name": "joiner", "static_configs": [{"targets": targets}]}],
        });
        fs::write(folder.join("prometheus.yml"), config.to_string()).unwrap();
        let mut command = Command::new(Tool::Prometheus.locate().await.unwrap());
        command.current_dir(folder).arg(format!("--web.listen-address=127.0.0.1:{port}"));
        let process = Process::spawn(&mut command, folder.join("prometheus.log")).unwrap();
        let is_ready = async || fetch(port, "/-/ready").await.ok_or_else(|| process.log());
        until("Prometheus to be ready", is_ready).await;
        Self { _process: process, port }
    }

    async fn get(&self, path: &str) -> Value {
        let reply = fetch(self.port, &format!("/api/v1/{path}")).await;
        serde_json::from_str(&reply.unwrap_or_else(|| panic!("Prometheus refused {path}"))).unwrap()
    }

    /// The values of an instant query.
    async fn query(&self, query: &str) -> Vec<f64> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let reply = self.get(&format!("query?query={encoded}")).await;
        items(&reply, "/data/result")
            .iter()
            .map(|it| text(it, "/value/1").parse().unwrap())
            .collect()
    }

    async fn wait_values(&self, query: &str, expected: &[f64]) {
        until(&format!("{query} to be {expected:?}"), async || match self.query(query).await {
            values if values == expected => Ok(()),
            values => Err(format!("{values:?}")),
        })
        .await;
    }

    async fn wait_data(&self, query: &str) {
        until(&format!("data for {query}"), async || !self.query(query).await.is_empty()).await;
    }

    async fn rules(&self) -> Vec<Value> {
        items(&self.get("rules").await, "/data/groups/0/rules").to_vec()
    }

    /// Waits until each of `names` is pending or firing.
    async fn wait_alerts(&self, names: &[&str]) {
        for wanted in names {
            let alert = until(&format!("the alert {wanted}"), async || {
                let rules = self.rules().await;
                items(rules.iter().find(|it| it["name"] == *wanted)?, "/alerts").first().cloned()
            })
            .await;
            let notes = alert["annotations"].to_string();
            assert!(!notes.contains("error expanding") && !notes.contains("  "), "{notes}");
        }
    }
}

fn dashboard() -> Value {
    let file = fs::read_to_string(workspace().join("charts/joiner/monitoring/dashboard.json"));
    serde_json::from_str(&file.unwrap()).unwrap()
}

#[test]
fn the_dashboard_begins_with_the_bill_and_the_fleets_health_and_no_panel_covers_another() {
    let (dashboard, mut ids, mut cells) = (dashboard(), BTreeSet::new(), BTreeSet::new());
    let mut top = String::new();
    for panel in items(&dashboard, "/panels") {
        let [x, y, w, h] = ["x", "y", "w", "h"].map(|it| panel["gridPos"][it].as_u64().unwrap());
        let is_free = (0..w * h).all(|cell| cells.insert((x + cell % w, y + cell / w)));
        assert!(ids.insert(panel["id"].as_u64()) && is_free && x + w <= 24, "{panel}");
        top.extend((y == 1).then(|| panel["targets"].to_string()));
    }
    assert!(top.contains("joiner_pool_price_per_hour") && top.contains("not_ready"), "{top}");
}

fn dashboard_queries() -> Vec<String> {
    let dashboard = dashboard();
    let targets = items(&dashboard, "/panels").iter().flat_map(|panel| items(panel, "/targets"));
    let expand = |it| text(it, "/expr").replace("$job", "joiner").replace("$__rate_interval", "5m");
    targets.map(expand).collect()
}

/// Fills a pool to its limit.
async fn fill_a_pool(world: &World, version: Version) {
    let pool = format!("web-{}", version.name);
    let small = json!({"requirements": [one_of("karpenter.kwok.sh/instance-cpu", &["2"])]});
    let spec = if version == V1 {
        json!({"template": {"spec": small}, "limits": {"cpu": 2}})
    } else {
        with(small, json!({"limits": {"resources": {"cpu": 2}}}))
    };
    world.create(&with(version.pool(&pool, KWOK), json!({"spec": spec}))).await;
    world.create(&workload(version, &pool)).await;
    let is_running = |deployment: &Value| deployment["status"]["readyReplicas"] == 1;
    world.wait_for("deployments", &pool, "to run", is_running).await;
}

/// Produces every series that the dashboard and the alerts query.
async fn produce_series(world: &World) {
    join_all(VERSIONS.map(|version| fill_a_pool(world, version))).await;
    let never = json!({"spec": {"requirements": [one_of("kubernetes.io/arch", &["none"])]}});
    for version in VERSIONS {
        world.create(&with(version.claim("hopeless", KWOK), never.clone())).await;
    }
    let classless = json!({"spec": {"template": {"spec": {"nodeClassRef": {"name": "none"}}}}});
    world.create(&with(V1.pool("classless", KWOK), classless)).await;
    world.create(&workload(V1, "nowhere")).await;

    let held = json!({"spec": {"startupTaints": [taint("agent")]}});
    world.create(&with(V1.claim("stuck", KWOK), held)).await;
    world.wait_reason("nodeclaims", "stuck", "Initialized", "StartupTaintsExist").await;
    let backdate = |claim: &mut Value| {
        for condition in claim["status"]["conditions"].as_array_mut().unwrap() {
            condition["lastTransitionTime"] = "2020-01-01T00:00:00Z".into();
        }
    };
    world.edit("nodeclaims", "stuck/status", backdate).await;

    world.create(&V1.claim("brief", KWOK)).await;
    let claim = world.wait_true("nodeclaims", "brief", "Initialized").await;
    world.create(&pod("evicted", text(&claim, "/status/nodeName"))).await;
    world.wait_true("pods", "evicted", "Ready").await;
    world.delete("nodeclaims", "brief").await;
    world.wait_gone("nodeclaims", "brief").await;
}

/// Fails on a series whose name, type or labels the reference manual does not give.
fn assert_documented(page: &str) {
    let mut family = None;
    for line in page.lines() {
        if let Some((name, shape)) = line.strip_prefix("# TYPE ").and_then(|it| it.split_once(' '))
        {
            let mut all = METRICS.iter().flat_map(|(_, section)| *section);
            let metric = all.find(|it| it.name == name).unwrap_or_else(|| panic!("{line}"));
            assert_eq!(format!("{:?}", metric.shape).to_lowercase(), shape, "{line}");
            family = Some(metric);
        } else if let Some((_, labels)) = line.split_once('{') {
            let keys = labels.split("\",").filter_map(|pair| Some(pair.split_once('=')?.0));
            let mut keys = keys.filter(|key| !["le", "quantile"].contains(key));
            assert!(keys.all(|key| family.unwrap().labels.contains(&key)), "{line}");
        }
    }
}

#[tokio::test]
async fn every_query_of_the_dashboard_and_the_alerts_finds_its_series() {
    let world = World::on(World::plane().controller_manager().scheduler()).await;
    let proxy = world.plane.proxy().await.unwrap();
    let line = "joiner run --provider kwok --min-drain-time=0s --batch-idle-duration=100ms \
                --launch-timeout=6s --initialization-timeout=off --gc-grace=1s";
    let mut leader = world.spawn_command(command(line), proxy.kubeconfig()).await;
    until("a leader", async || leader.metric("leader_election_master_status", "").await > 0.0)
        .await;
    let detailed = world.spawn(&format!("{line} --metrics-per-node --metrics-per-pod")).await;
    let prometheus = Prometheus::start(&world, &[&leader, &detailed]).await;
    let _outage = proxy.on(|request| request.is(Verb::Create, "nodes")).once().fail(500);
    produce_series(&world).await;

    let queries = dashboard_queries();
    assert!(queries.len() > 20);
    for query in queries {
        prometheus.wait_data(&query).await;
    }
    // The standby adds nothing to the sums.
    for (query, expected) in [
        (r#"sum(joiner_claims{stage="ready"})"#, 2.0),
        (r#"sum(karpenter_nodepools_usage{nodepool="web-v1",resource_type="cpu"})"#, 2.0),
        (r#"karpenter_provisioner_usage_pct{resource_type="cpu"}"#, 100.0),
        (r#"karpenter_nodepools_allowed_disruptions{nodepool="web-v1",reason="Empty"}"#, 1.0),
        (r#"sum(operator_nodeclaim_status_condition_count{type="Registered",status="True"})"#, 2.0),
        ("karpenter_cluster_state_node_count", 3.0),
        ("sum(karpenter_pods_bound_duration_seconds_count)", 2.0),
    ] {
        prometheus.wait_values(query, &[expected]).await;
    }
    let page = leader.metrics().await;
    assert_documented(&page);
    assert!(!page.contains("stuck") && !page.contains("karpenter_pods_state"), "{page}");

    let raised = [
        "JoinerClaimStuck",
        "JoinerPoolNearLimit",
        "JoinerPoolNotReady",
        "JoinerPodsUnschedulable",
    ];
    let outages = ["JoinerCacheStale", "JoinerLeaderless", "JoinerDown"];
    prometheus.wait_alerts(&raised).await;
    for rule in prometheus.rules().await {
        assert_eq!(rule["health"], "ok", "{rule}");
        if outages.contains(&text(&rule, "/name")) {
            assert_eq!(rule["state"], "inactive", "{rule}");
        } else {
            // Some thresholds take an hour to reach, so query only the expression that is compared.
            prometheus.wait_data(text(&rule, "/query").rsplit_once(" > ").unwrap().0).await;
        }
    }

    let kubelet = proxy
        .on(|it| it.is_write() && it.resource == "nodes" && it.subresource == "status")
        .fail(500);
    a_node_that_is_not_ready_is_counted_apart(&world, &prometheus).await;
    drop(kubelet);

    let _blind = proxy.on(|request| request.is(Verb::Watch, "nodes")).fail(500);
    proxy.cut_watches(|request| request.is(Verb::Watch, "nodes"));
    prometheus.wait_alerts(&outages[..1]).await;
    leader.terminate().await.unwrap();
    detailed_series_are_added_and_removed(&world, &prometheus, &detailed).await;
    drop(detailed);
    prometheus.wait_alerts(&outages[1..]).await;
}

async fn a_node_that_is_not_ready_is_counted_apart(world: &World, prometheus: &Prometheus) {
    let machines = world.list("machines").await;
    let node = machines.iter().find_map(|it| it["status"]["nodeName"].as_str()).unwrap();
    let since = format!("{:.0}", now() - std::time::Duration::from_mins(6));
    let failed = json!({"type": "Ready", "status": "False", "lastTransitionTime": since});
    world
        .patch("nodes", &format!("{node}/status"), &json!({"status": {"conditions": [failed]}}))
        .await;
    for stage in ["ready", "not_ready"] {
        prometheus.wait_values(&format!(r#"sum(joiner_claims{{stage="{stage}"}})"#), &[1.0]).await;
    }
    prometheus.wait_alerts(&["JoinerNodeNotReady"]).await;
}

async fn detailed_series_are_added_and_removed(
    world: &World,
    prometheus: &Prometheus,
    joiner: &Running,
) {
    let of_pool = r#"nodepool="web-v1""#;
    for (query, expected) in [
        (format!(r#"karpenter_nodes_allocatable{{{of_pool},resource_type="cpu"}}"#), 1.9),
        (format!(r#"karpenter_nodes_total_pod_requests{{{of_pool},resource_type="cpu"}}"#), 0.5),
        (format!(r#"karpenter_pods_state{{{of_pool},phase="Running",managed="true"}}"#), 1.0),
        (r#"operator_nodeclaim_status_condition_count{name="stuck",type="Ready"}"#.into(), 1.0),
        ("count(karpenter_pods_unbound_time_seconds)".into(), 1.0),
    ] {
        prometheus.wait_values(&query, &[expected]).await;
    }
    assert_documented(&joiner.metrics().await);

    world.delete("deployments", "web-v1").await;
    world.delete("nodepools", "web-v1").await;
    let all = METRICS.iter().flat_map(|(_, section)| *section);
    let gauges: BTreeSet<_> = all
        .filter(|it| it.shape == controllers::declared::Shape::Gauge)
        .map(|it| it.name)
        .collect();
    until("the pool's gauges to go", async || {
        let page = joiner.metrics().await;
        let is_gauge = |line: &&str| gauges.contains(line.split('{').next().unwrap());
        let left = page
            .lines()
            .filter(is_gauge)
            .find(|it| it.replace("web-v1alpha5", "").contains("web-v1"));
        left.map_or(Ok(()), |line| Err(line.to_owned()))
    })
    .await;
}
