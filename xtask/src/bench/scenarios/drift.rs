//! The cost of waiting, while every node of the large cluster has drifted and none may go.

use std::time::Duration;

use anyhow::{Result, ensure};
use joiner_checker::Kind;
use serde_json::json;

use super::population::Population;
use crate::bench::{
    manifests::{self, PODS_PER_NODE},
    program::{Program, rest},
    results::Subject::Joiner,
    scenario_run::ScenarioRun,
    targets::Metric,
    test_cluster::for_each,
};

const PDBS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
const PERIOD: Duration = Duration::from_secs(20);

pub(super) async fn trial(bench: &ScenarioRun<'_>, population: &Population) -> Result<()> {
    let (cluster, api) = (&population.cluster, &population.cluster.api);
    for_each(0..population.workloads, async |index| {
        let name = manifests::workload_name(index);
        let spec = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"app": name}}});
        api.create(PDBS, &json!({"metadata": {"name": name}, "spec": spec})).await.map(drop)
    })
    .await?;
    // A PDB does not hold a pod that has not started. Joiner looks at each Node's last pod last.
    for_each(1..population.nodes + 1, async |node| {
        let url = Kind::Pod.url_of(&manifests::pod_name(node * PODS_PER_NODE - 1));
        let running = json!({"status": {"phase": "Running"}});
        api.merge(&format!("{url}/status"), &running).await.map(drop)
    })
    .await?;

    let (log_position, joiner) =
        (cluster.log_position(), Program::subject(bench, cluster, Joiner)?);
    population.warm_up(&joiner).await?;
    population.edit_pool(json!({"template": {"metadata": {"labels": {"edition": "2"}}}})).await?;
    population.await_last_write(&joiner).await?;
    for (nodes, metric) in [("10%", Metric::HeldByPdbsCpu), ("0", Metric::HeldByPoolCpu)] {
        population.edit_pool(json!({"disruption": {"budgets": [{"nodes": nodes}]}})).await?;
        joiner.during(rest(Duration::from_secs(5))).await?;
        for _ in 0..bench.args.repeats {
            let period = bench.period(PERIOD);
            let cpu = joiner.cpu_for(rest(period)).await?;
            bench.note(Joiner, metric, 100.0 * cpu.div_duration_f64(period));
        }
    }
    let requests = log_position.requests()?;
    bench.log(&format!("Joiner sent:{requests}"));
    let marked = requests.count(|it| it.resource == "nodeclaims/status");
    ensure!(marked >= population.nodes as f64, "only {marked} claims have drifted");
    let replaced = requests.count(|it| it.resource == "nodeclaims" && it.verb == "create");
    ensure!(replaced == 0.0, "it began to replace nodes");
    joiner.stop().await
}
