//! Pending pods to Running, with the real scheduler, from an empty cluster.

use anyhow::{Context, Result};
use joiner_checker::{Kind, Object};
use serde_json::Value;
use testbed::ControlPlane;
use tokio::time::Instant;

use crate::bench::{
    manifests,
    object_count::ObjectCount,
    program::Program,
    results::Subject,
    scenario_run::ScenarioRun,
    targets::Metric,
    test_cluster::{TestCluster, for_each},
};

const PODS: usize = 2_000;
/// Both kwok providers put the offering's price here.
const PRICE: &str = "eks-node-viewer/instance-price";

pub(super) async fn run(bench: &ScenarioRun<'_>) {
    for who in bench.trials(&[Subject::Joiner, Subject::Peer]) {
        bench.attempt(who, trial(bench, who)).await;
    }
}

async fn trial(bench: &ScenarioRun<'_>, who: Subject) -> Result<()> {
    let cluster =
        &TestCluster::start(ControlPlane::builder().controller_manager().scheduler()).await?;
    let kubelet = Program::kubelet(bench, cluster).await?;
    let program = Program::subject(bench, cluster, who)?;
    program.ready().await?;
    cluster.adopted_pool().await?;
    program.settle().await?;

    let (api, count) = (&cluster.api, bench.size(PODS));
    let running =
        ObjectCount::start(api, Kind::Pod, |pod| pod.text("/status/phase") == "Running").await?;
    let (log_position, began) = (cluster.log_position(), Instant::now());
    let user = for_each(0..count, async |index| {
        api.create(Kind::Pod.url(), &manifests::pending_pod(index)?).await.map(drop)
    });
    let job = async { tokio::try_join!(user, running.reach(count)) };
    kubelet.during(program.during(job)).await?;
    bench.note(who, Metric::PendingTime, began.elapsed().as_secs_f64());

    // Wait for any surplus node to register, because it counts towards the price too.
    program.settle().await?;
    let nodes = api.get(Kind::Node.url()).await?.context("Nodes are not served")?;
    let nodes = nodes.items("/items");
    bench.note(who, Metric::FleetPrice, nodes.iter().map(price).sum::<Result<_>>()?);
    bench.note(who, Metric::FleetSize, nodes.len() as f64);
    bench.log(&format!("{who} sent:{}", log_position.requests()?));
    Ok(())
}

pub(super) fn price(node: &Value) -> Result<f64> {
    let price = node.label(PRICE).and_then(|price| price.parse().ok());
    price.with_context(|| format!("the Node {} states no price", node.name()))
}
