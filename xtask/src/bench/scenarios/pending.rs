//! Pending pods to Running, with the real scheduler, from an empty cluster.

use anyhow::{Context, Result};
use serde_json::Value;
use testbed::ControlPlane;
use tokio::time::Instant;

use crate::{
    bench::{
        manifests,
        program::Program,
        results::Contender,
        session::Session,
        stage::{Stage, for_each},
        tally::Tally,
        targets::Metric,
    },
    object::{Kind, Object},
};

const PODS: usize = 2_000;
/// Both kwok providers put the offering's price here.
const PRICE: &str = "eks-node-viewer/instance-price";

pub(super) async fn run(session: &Session<'_>) {
    for who in session.turns(&[Contender::Joiner, Contender::Peer]) {
        session.attempt(who, turn(session, who)).await;
    }
}

async fn turn(session: &Session<'_>, who: Contender) -> Result<()> {
    let stage = &Stage::start(ControlPlane::builder().controller_manager().scheduler()).await?;
    let kubelet = Program::kubelet(session, stage).await?;
    let program = Program::contender(session, stage, who)?;
    program.ready().await?;
    stage.adopted_pool().await?;
    program.settle().await?;

    let (api, count) = (&stage.api, session.size(PODS));
    let running =
        Tally::start(api, Kind::Pod, |pod| pod.text("/status/phase") == "Running").await?;
    let (mark, began) = (stage.mark(), Instant::now());
    let user = for_each(0..count, async |index| {
        api.create(Kind::Pod.url(), &manifests::pending_pod(index)?).await.map(drop)
    });
    let job = async { tokio::try_join!(user, running.reach(count)) };
    kubelet.during(program.during(job)).await?;
    session.note(who, Metric::PendingTime, began.elapsed().as_secs_f64());

    // A node that was ordered in excess is paid for too, so let any such one arrive.
    program.settle().await?;
    let nodes = api.get(Kind::Node.url()).await?.context("Nodes are not served")?;
    let nodes = nodes.items("/items");
    session.note(who, Metric::FleetPrice, nodes.iter().map(price).sum::<Result<_>>()?);
    session.note(who, Metric::FleetSize, nodes.len() as f64);
    session.say(&format!("{who} sent:{}", mark.requests()?));
    Ok(())
}

fn price(node: &Value) -> Result<f64> {
    let price = node.label(PRICE).and_then(|price| price.parse().ok());
    price.with_context(|| format!("the Node {} states no price", node.name()))
}
