//! Consolidation under the real scheduler: a load that shrinks, and one that rises and falls.

use std::{collections::HashSet, fs, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::{StreamExt, stream};
use joiner_checker::{Kind, Object};
use serde_json::{Value, json};
use testbed::ControlPlane;
use tokio::time::{Instant, sleep};

use super::{consolidation_pass, pending::price};
use crate::bench::{
    ec2, manifests,
    program::{Program, TYPES_VARIABLE},
    results::Subject,
    scenario_run::ScenarioRun,
    targets::Metric::{self, *},
    test_cluster::TestCluster,
};

pub(super) const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";
const POLL: Duration = Duration::from_secs(2);
/// Longer than Karpenter's pause between passes, `consolidateAfter` and its validation together.
pub(super) const REST: Duration = Duration::from_secs(50);
/// The shares of the full load that follow each other, and how long each lasts.
const WAVE: ([f64; 5], Duration) = ([0.6, 0.3, 0.6, 1.0, 0.5], Duration::from_secs(50));

#[derive(Clone, Copy)]
enum Load {
    /// With the metrics of the price before and after, the evictions and the time.
    Shrink([Metric; 4]),
    Wave,
}

pub(super) async fn run(bench: &ScenarioRun<'_>) {
    bench.attempt(Subject::Joiner, async { consolidation_pass::run(bench) }).await;
    let kwok = Load::Shrink([PriceBefore, PriceAfter, Evictions, RestTime]);
    let ec2 = Load::Shrink([Ec2PriceBefore, Ec2PriceAfter, Ec2Evictions, Ec2RestTime]);
    let table = bench.args.ec2_types.as_deref();
    let loads =
        [(kwok, None), (Load::Wave, None)].into_iter().chain(table.map(|it| (ec2, Some(it))));
    let all = loads.flat_map(|load| bench.seeded_trials().into_iter().map(move |it| (it, load)));
    let trials = stream::iter(all).map(|((who, seed), (load, table))| {
        bench.attempt(who, trial(bench, who, seed, load, table))
    });
    trials.buffer_unordered(bench.args.parallel.into()).collect::<()>().await;
}

/// Leaves the pool only kwok's types with these numbers of CPUs. With all of them, a few huge nodes
/// hold the whole load.
pub(super) async fn common_sizes(cluster: &TestCluster, cpus: &[&str]) -> Result<()> {
    let mut requirements = cluster.pool().await?.items("/spec/template/spec/requirements").to_vec();
    requirements
        .push(json!({"key": "karpenter.kwok.sh/instance-cpu", "operator": "In", "values": cpus}));
    let patch = json!({"spec": {"template": {"spec": {"requirements": requirements}}}});
    cluster.api.merge(&Kind::NodePool.url_of(manifests::POOL), &patch).await.map(drop)
}

/// Fourteen Deployments of mixed sizes, with about 450 pods.
pub(super) fn deployments(bench: &ScenarioRun<'_>, seed: u64, share: f64) -> Vec<Value> {
    let mut rng = Rng::with_seed(seed);
    let deployment = |index| {
        let (name, replicas) = (format!("app-{index}"), bench.size(rng.usize(10..55)));
        let requests = manifests::requests(rng.usize(..5), rng.usize(..6));
        let container =
            json!({"name": "main", "image": "none", "resources": {"requests": requests}});
        let pod = json!({"terminationGracePeriodSeconds": 0, "containers": [container]});
        let spec = json!({
            "replicas": (replicas as f64 * share).ceil() as u64,
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
        });
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
    };
    (0..14).map(deployment).collect()
}

fn count(deployments: &[Value]) -> usize {
    deployments.iter().filter_map(|it| it["spec"]["replicas"].as_u64()).sum::<u64>() as usize
}

/// Follows the nodes and the pods from outside.
struct Observer<'a> {
    cluster: &'a TestCluster,
    /// Every pod that has existed.
    pods: HashSet<String>,
    nodes: Vec<String>,
    price: f64,
    /// When the nodes last changed, a node was leaving, or the pods were not those wanted.
    last_change: Instant,
}

impl Observer<'_> {
    async fn poll(&mut self, wanted: usize) -> Result<bool> {
        sleep(POLL).await;
        let api = &self.cluster.api;
        let nodes = api.get(Kind::Node.url()).await?.context("Nodes are not served")?;
        let pods = api.get(Kind::Pod.url()).await?.context("pods are not served")?;
        let (nodes, pods) = (nodes.items("/items"), pods.items("/items"));
        self.pods.extend(pods.iter().map(|pod| pod.uid().to_owned()));
        self.price = nodes.iter().map(price).sum::<Result<_>>()?;
        let names: Vec<_> = nodes.iter().map(|node| node.name().to_owned()).collect();
        let is_calm = std::mem::replace(&mut self.nodes, names) == self.nodes
            && !nodes.iter().any(|node| node.has_taint("karpenter.sh/disrupted"))
            && pods.len() == wanted
            && pods.iter().all(|pod| pod.text("/status/phase") == "Running");
        if !is_calm {
            self.last_change = Instant::now();
        }
        Ok(is_calm)
    }

    async fn scale(&self, deployments: &[Value]) -> Result<()> {
        for it in deployments {
            let patch = json!({"spec": {"replicas": it["spec"]["replicas"]}});
            self.cluster.api.merge(&format!("{DEPLOYMENTS}/{}", it.name()), &patch).await?;
        }
        Ok(())
    }
}

async fn trial(
    bench: &ScenarioRun<'_>,
    who: Subject,
    seed: u64,
    load: Load,
    table: Option<&Path>,
) -> Result<()> {
    let mut cluster =
        TestCluster::start(ControlPlane::builder().controller_manager().scheduler()).await?;
    if let Some(table) = table {
        let file = cluster.plane.dir().join("types.json");
        fs::write(&file, ec2::kwok_file(table, &["c", "m", "r"])?.to_string())?;
        cluster.instance_types = Some(file);
    } else {
        common_sizes(&cluster, &["2", "4", "8", "16", "32"]).await?;
    }
    let (cluster, api) = (&cluster, &cluster.api);
    let kubelet = Program::kubelet(bench, cluster).await?;
    let full = deployments(bench, seed, 1.0);
    for deployment in &full {
        api.create(DEPLOYMENTS, deployment).await?;
    }
    let (pods, nodes, last_change) = (HashSet::new(), Vec::new(), Instant::now());
    let mut seen = Observer { cluster, pods, nodes, price: 0.0, last_change };
    // The subject starts once all pods exist, so that it plans them together as `joiner plan` does.
    while seen.pods.len() < count(&full) {
        seen.poll(count(&full)).await?;
    }
    let program = Program::subject(bench, cluster, who)?;
    let job = async {
        while !seen.poll(count(&full)).await? {}
        let first_nodes = seen.nodes.len();
        let before = seen.price / planned_price(bench, cluster, &full).await?;
        let disruption = json!({
            "consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "10s", "budgets": [{"nodes": "50%"}],
        });
        api.merge(
            &Kind::NodePool.url_of(manifests::POOL),
            &json!({"spec": {"disruption": disruption}}),
        )
        .await?;
        match load {
            Load::Wave => wave(bench, who, seed, &mut seen).await,
            Load::Shrink(metrics) => {
                let (shrunk, began) = (deployments(bench, seed, 0.35), Instant::now());
                seen.scale(&shrunk).await?;
                // The calm before the shrink is no part of the rest after it.
                seen.last_change = Instant::now();
                while !seen.poll(count(&shrunk)).await?
                    || seen.last_change.elapsed() < bench.period(REST)
                {}
                let after = seen.price / planned_price(bench, cluster, &shrunk).await?;
                let evictions = (seen.pods.len() - count(&full)) as f64 / count(&shrunk) as f64;
                let figures = [before, after, evictions, (seen.last_change - began).as_secs_f64()];
                bench.log(&format!(
                    "{who}, seed {seed}: {figures:.3?}, from {first_nodes} nodes to {}",
                    seen.nodes.len()
                ));
                metrics
                    .into_iter()
                    .zip(figures)
                    .for_each(|(metric, it)| bench.note(who, metric, it));
                Ok(())
            }
        }
    };
    kubelet.during(program.during(job)).await
}

async fn wave(
    bench: &ScenarioRun<'_>,
    who: Subject,
    seed: u64,
    seen: &mut Observer<'_>,
) -> Result<()> {
    let full = count(&deployments(bench, seed, 1.0));
    let (mut last, mut created, mut paid, mut least) = (full, full, 0.0, 0.0);
    for share in WAVE.0 {
        let load = deployments(bench, seed, share);
        let planned = planned_price(bench, seen.cluster, &load).await?;
        (created, last) = (created + count(&load).saturating_sub(last), count(&load));
        seen.scale(&load).await?;
        let began = Instant::now();
        while began.elapsed() < bench.period(WAVE.1) {
            seen.poll(last).await?;
            (paid, least) = (paid + seen.price, least + planned);
        }
    }
    bench.note(who, WavePrice, paid / least);
    bench.note(who, WaveEvictions, seen.pods.len().saturating_sub(created) as f64 / full as f64);
    Ok(())
}

/// What `joiner plan` makes of the Deployments in an empty cluster.
async fn planned_price(
    bench: &ScenarioRun<'_>,
    cluster: &TestCluster,
    load: &[Value],
) -> Result<f64> {
    let file = cluster.plane.dir().join("plan.json");
    fs::write(&file, json!([load, &[cluster.pool().await?]].concat()).to_string())?;
    let mut command = Command::new(bench.bin_dir.join("joiner"));
    command.args(["plan", "--provider=kwok", "-o", "json", "-f"]).arg(file).env_clear();
    command.envs(cluster.instance_types.iter().map(|it| (TYPES_VARIABLE, it)));
    // The other seeds go on meanwhile.
    let output = tokio::task::spawn_blocking(move || command.output()).await??;
    ensure!(
        output.status.success(),
        "joiner plan failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice::<Value>(&output.stdout)?["pricePerHour"]
        .as_f64()
        .context("the plan has no price")
}
