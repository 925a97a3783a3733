//! One large cluster, which takes too long to make for each turn to have its own.

use std::time::Duration;

use anyhow::{Result, ensure};
use testbed::{Request, Verb, eventually};
use tokio::time::Instant;

use super::{
    counter,
    population::{Population, paced},
};
use crate::bench::{
    floor,
    program::{Program, rest},
    results::Contender::{Floor, Joiner, Peer},
    session::Session,
    targets::Metric,
};

const NODES: usize = 5_000;
const EVENTS: usize = 1_000;
/// Long enough to hold a pass of garbage collection, Joiner's slowest timer but for drift.
const IDLE: Duration = Duration::from_mins(2);
const PEER_STAY: Duration = Duration::from_secs(45);
const RELISTED: [&str; 3] = ["nodes", "nodeclaims", "pods"];

pub(super) async fn run(session: &Session<'_>) {
    if let Err(error) = measure(session).await {
        session.fail(Joiner, &error.context("cannot make the cluster"));
    }
}

async fn measure(session: &Session<'_>) -> Result<()> {
    let mut population = Population::start(session).await?;
    population.grow_to(session.size(NODES / 10)).await?;
    for who in session.turns(&[Joiner]) {
        session.attempt(who, small(session, &population)).await;
    }
    population.grow_to(session.size(NODES)).await?;
    session.say("the cluster has its full size");

    let (population, mut has_idled) = (&population, false);
    for who in session.turns(&[Floor, Joiner]) {
        if who == Floor {
            session.attempt(who, listing(session, population)).await;
        } else {
            session.attempt(who, large(session, population, !has_idled)).await;
            session.attempt(who, counter::turn(session, population)).await;
            has_idled = true;
        }
    }
    // Last, because it writes to every claim.
    for who in session.turns(&[Peer]) {
        session.attempt(who, peer(session, population)).await;
    }
    Ok(())
}

async fn listing(session: &Session<'_>, population: &Population) -> Result<()> {
    let (api, began) = (population.stage.contender_api().await?, Instant::now());
    floor::list(&api).await?;
    session.note(Floor, Metric::StartTime, began.elapsed().as_secs_f64());
    Ok(())
}

async fn small(session: &Session<'_>, population: &Population) -> Result<()> {
    let joiner = Program::contender(session, &population.stage, Joiner)?;
    population.warm_up(&joiner).await?;
    session.note(Joiner, Metric::SmallEventCpu, event_cost(session, population, &joiner).await?);
    session.note(Joiner, Metric::SmallRss, joiner.peak_rss()?);
    joiner.stop().await
}

async fn large(session: &Session<'_>, population: &Population, idles: bool) -> Result<()> {
    let (stage, mark) = (&population.stage, population.stage.mark());
    let joiner = Program::contender(session, stage, Joiner)?;
    session.note(Joiner, Metric::StartTime, population.warm_up(&joiner).await?.as_secs_f64());
    if idles {
        let (mark, period) = (stage.mark(), session.period(IDLE));
        let cpu = joiner.cpu_for(rest(period)).await?;
        session.note(Joiner, Metric::IdleCpu, 100.0 * cpu.div_duration_f64(period));
        session.note(Joiner, Metric::IdleWrites, mark.requests()?.count(|it| it.is_write()));
    }
    session.note(Joiner, Metric::EventCpu, event_cost(session, population, &joiner).await?);
    let peak = joiner.peak_rss()?;
    session.note(Joiner, Metric::Rss, peak);
    joiner.stop().await?;
    session.say(&format!("Joiner sent:{}", mark.requests()?));
    session.note(Joiner, Metric::PeakRss, peak.max(relist(session, population).await?));
    Ok(())
}

/// Microseconds of CPU for each change, to Nodes and pods in turn.
async fn event_cost(
    session: &Session<'_>,
    population: &Population,
    joiner: &Program,
) -> Result<f64> {
    let count = session.size(EVENTS);
    let change = async |index| match index % 2 {
        0 => population.change_node().await,
        _ => population.change_pod().await,
    };
    let events = async {
        paced(count, change).await?;
        joiner.settle().await
    };
    Ok(joiner.cpu_for(events).await?.as_secs_f64() * 1e6 / count as f64)
}

/// The peak RSS of a Joiner whose watches all expire at once. It takes a run of its own, because
/// the proxy that expires them would distort every timing.
async fn relist(session: &Session<'_>, population: &Population) -> Result<f64> {
    let proxy = population.stage.plane.proxy().await?;
    let joiner = Program::joiner(session, &population.stage, proxy.kubeconfig())?;
    population.warm_up(&joiner).await?;
    proxy.clear_requests();
    ensure!(proxy.expire_watches(|_| true) >= RELISTED.len(), "too few watches were open");
    let has_sent = |verb, kind| proxy.count(|request: &Request| request.is(verb, kind)) > 0;
    let is_back = |kind| has_sent(Verb::List, kind) && has_sent(Verb::Watch, kind);
    let check = async || RELISTED.into_iter().all(is_back);
    let relisted = eventually("the relist", Duration::from_mins(5), check);
    joiner.during(async { Ok(relisted.await?) }).await?;
    population.warm_up(&joiner).await?;
    let peak = joiner.peak_rss()?;
    joiner.stop().await?;
    Ok(peak)
}

/// The peer is spared the relist and is not waited out, so its true peak can only be higher.
async fn peer(session: &Session<'_>, population: &Population) -> Result<()> {
    let mark = population.stage.mark();
    let peer = Program::contender(session, &population.stage, Peer)?;
    session.note(Peer, Metric::StartTime, peer.ready().await?.as_secs_f64());
    peer.during(rest(session.period(PEER_STAY))).await?;
    let requests = mark.requests()?;
    session.say(&format!("{Peer} sent:{requests}"));
    ensure!(requests.count(|it| it.verb == "delete") == 0.0, "it took the cluster apart");
    session.note(Peer, Metric::PeakRss, peer.peak_rss()?);
    Ok(())
}
