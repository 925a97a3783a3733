//! The time from one pending pod to its claim, on the large cluster.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use joiner_checker::{Kind, Object};
use serde_json::json;
use testbed::eventually;

use super::population::Population;
use crate::bench::{
    manifests::{self, PODS_PER_NODE},
    program::{Program, rest},
    results::{Subject, median},
    scenario_run::ScenarioRun,
    targets::Metric,
};

const LATER_PODS: usize = 3;
/// The default `--batch-idle-duration` of both programs.
const BATCH_WINDOW_MILLIS: f64 = 1000.0;
const TIMEOUT: Duration = Duration::from_mins(5);
/// Selects the claims that were launched for these pods.
const LARGE: &str = "karpenter.kwok.sh/instance-cpu in (192,256)";

pub(super) async fn trial(
    bench: &ScenarioRun<'_>,
    population: &Population,
    who: Subject,
    program: &Program,
) -> Result<()> {
    let (api, mut delays) = (&population.cluster.api, Vec::new());
    let indexes = (0..=LATER_PODS).map(|it| population.nodes * PODS_PER_NODE + it);
    for index in indexes.clone() {
        delays.push(program.during(delay(population, index)).await?);
        // The launch has its own batch window and round, which must not delay the next pod.
        program.during(rest(Duration::from_secs(3))).await?;
    }
    bench.note(who, Metric::FirstClaimDelay, delays.remove(0));
    bench.note(who, Metric::ClaimDelay, median(&mut delays).context("there is no sample")?);

    for index in indexes {
        api.delete(&Kind::Pod.url_of(&manifests::pod_name(index))).await?;
    }
    let url = format!("{}?labelSelector={}", Kind::NodeClaim.url(), LARGE.replace(' ', "+"));
    let are_gone = async || {
        let claims = api.get(&url).await.ok().flatten()?;
        for claim in claims.items("/items") {
            api.delete(&Kind::NodeClaim.url_of(claim.name())).await.ok()?;
        }
        rest(Duration::from_secs(2)).await.ok().filter(|()| claims.items("/items").is_empty())
    };
    program.during(async { Ok(eventually("the new claims to go", TIMEOUT, are_gone).await?) }).await
}

/// Milliseconds from the write that marks a pod as unschedulable until the request for its claim.
async fn delay(population: &Population, index: usize) -> Result<f64> {
    let (api, log_position) = (&population.cluster.api, population.cluster.log_position());
    let mut pod = manifests::pending_pod(index)?;
    // No instance type has room for two of these.
    pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "150"}});
    api.create(Kind::Pod.url(), &pod).await?;
    let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    let (url, began) = (format!("{}/status", Kind::Pod.url_of(pod.name())), Timestamp::now());
    api.merge(&url, &json!({"status": {"conditions": [refused]}})).await?;
    let created = async || {
        rest(Duration::from_secs(2)).await.ok()?;
        let mut requests = log_position.requests().ok()?.0.into_iter();
        requests.find(|it| it.verb == "create" && it.resource == "nodeclaims")
    };
    let created = eventually("the pod's claim", TIMEOUT, created).await?;
    Ok(created.received.duration_since(began).as_millis_f64() - BATCH_WINDOW_MILLIS)
}
