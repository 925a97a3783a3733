//! What services and Jobs without a PodDisruptionBudget notice of a shrink and of a roll.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use joiner_checker::{Kind, Object};
use serde_json::{Value, json};
use testbed::ControlPlane;
use tokio::time::{Instant, sleep};

use super::consolidate::{DEPLOYMENTS, REST, common_sizes, deployments};
use crate::bench::{
    manifests, program::Program, results::Subject, scenario_run::ScenarioRun, targets::Metric,
    test_cluster::TestCluster,
};

const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
const POLL: Duration = Duration::from_millis(500);
const POD_START: Duration = Duration::from_secs(10);
const JOB_LENGTH: Duration = Duration::from_mins(1);
/// Each service's name, kind and replicas.
const SERVICES: [(&str, &str, usize); 5] = [
    ("single-a", "Deployment", 1),
    ("single-b", "Deployment", 1),
    ("pair", "Deployment", 2),
    ("trio", "Deployment", 3),
    ("stateful", "StatefulSet", 3),
];
/// The shares of `consolidate`'s load that run beside them, before and after the shrink.
const LOAD: [f64; 2] = [0.5, 0.2];

pub(super) async fn run(bench: &ScenarioRun<'_>) {
    let trials = bench.seeded_trials().into_iter();
    let trials =
        stream::iter(trials).map(|(who, seed)| bench.attempt(who, trial(bench, who, seed)));
    trials.buffer_unordered(bench.args.parallel.into()).collect::<()>().await;
}

fn template(app: &str) -> Value {
    let container = json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": "250m", "memory": "256Mi"}}});
    json!({"metadata": {"labels": {"app": app}}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}})
}

struct Observer<'a> {
    bench: &'a ScenarioRun<'a>,
    cluster: &'a TestCluster,
    /// The UID of every pod that has existed, Jobs' apart.
    pods: HashSet<String>,
    nodes: Vec<Value>,
    /// When each Job's pod was first seen running.
    started: HashMap<String, Instant>,
    polled: Instant,
    outage: Duration,
}

impl Observer<'_> {
    /// Also ends the Jobs that have run for long enough. Returns whether all is as it should be.
    async fn poll(&mut self, wanted: usize) -> Result<bool> {
        sleep(POLL).await;
        let api = &self.cluster.api;
        let nodes = api.get(Kind::Node.url()).await?.context("Nodes are not served")?;
        let pods = api.get(Kind::Pod.url()).await?.context("pods are not served")?;
        let (jobs, pods): (Vec<_>, Vec<_>) =
            pods.items("/items").iter().partition(|it| it.controller()["kind"] == "Job");
        let is_up = |pod: &Value| pod.is("Ready") && !pod.is_deleting();
        let is_down = |app| !pods.iter().any(|it| it.label("app") == Some(app) && is_up(it));
        let down = SERVICES.iter().filter(|it| is_down(it.0)).count() as u32;
        self.outage += std::mem::replace(&mut self.polled, Instant::now()).elapsed() * down;
        for pod in jobs.iter().filter(|it| is_up(it) && !it.is_finished()) {
            let began = self.started.entry(pod.uid().into()).or_insert_with(Instant::now);
            if began.elapsed() >= self.bench.period(JOB_LENGTH) {
                let url = format!("{}/status", Kind::Pod.url_of(pod.name()));
                api.merge(&url, &json!({"status": {"phase": "Succeeded"}})).await?;
            }
        }
        self.pods.extend(pods.iter().map(|it| it.uid().to_owned()));
        let before = std::mem::replace(&mut self.nodes, nodes.items("/items").into());
        Ok(before.iter().map(Object::uid).eq(self.nodes.iter().map(Object::uid))
            && !self.nodes.iter().any(|it| it.has_taint("karpenter.sh/disrupted"))
            && jobs.iter().all(|it| it.is_finished())
            && pods.len() == wanted
            && pods.iter().all(|it| is_up(it)))
    }

    /// Starts a Job that may not be retried on each of two nodes, and waits until both run.
    async fn start_jobs(&mut self, wanted: usize) -> Result<()> {
        let count = self.started.len();
        for index in count..count + 2 {
            let mut pod = template("job");
            pod["spec"]["restartPolicy"] = "Never".into();
            let job = json!({
                "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": format!("job-{index}")},
                "spec": {"backoffLimit": 0, "template": pod},
            });
            self.cluster.api.create(JOBS, &job).await?;
        }
        while self.started.len() < count + 2 {
            self.poll(wanted).await?;
        }
        Ok(())
    }
}

async fn trial(bench: &ScenarioRun<'_>, who: Subject, seed: u64) -> Result<()> {
    let cluster =
        &TestCluster::start(ControlPlane::builder().controller_manager().scheduler()).await?;
    let (api, pool) = (&cluster.api, Kind::NodePool.url_of(manifests::POOL));
    common_sizes(cluster, &["2", "4", "8"]).await?;
    let kubelet = Program::slow_kubelet(bench, cluster, bench.period(POD_START)).await?;
    let [full, shrunk] = LOAD.map(|share| deployments(bench, seed, share));
    let services = SERVICES.map(|(name, kind, replicas)| {
        let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template(name)});
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
    });
    for it in full.iter().chain(&services) {
        let plural = format!("{}s", it.text("/kind").to_lowercase());
        api.create(&DEPLOYMENTS.replace("deployments", &plural), it).await?;
    }
    let count = |load: &[Value]| {
        load.iter().chain(&services).filter_map(|it| it["spec"]["replicas"].as_u64()).sum::<u64>()
            as usize
    };
    let program = Program::subject(bench, cluster, who)?;
    let (pods, nodes, started, outage) = Default::default();
    let mut seen =
        Observer { bench, cluster, pods, nodes, started, polled: Instant::now(), outage };
    let job = async {
        while !seen.poll(count(&full)).await? {}
        seen.outage = Duration::ZERO;
        seen.start_jobs(count(&full)).await?;
        let disruption = json!({
            "consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "10s", "budgets": [{"nodes": "30%"}],
        });
        for it in &shrunk {
            let patch = json!({"spec": {"replicas": it["spec"]["replicas"]}});
            api.merge(&format!("{DEPLOYMENTS}/{}", it.name()), &patch).await?;
        }
        api.merge(&pool, &json!({"spec": {"disruption": disruption}})).await?;
        let (wanted, mut calm_since) = (count(&shrunk), Instant::now());
        while calm_since.elapsed() < bench.period(REST) {
            if !seen.poll(wanted).await? {
                calm_since = Instant::now();
            }
        }

        // Without consolidation, every further pod is one that the roll has evicted.
        api.merge(&pool, &json!({"spec": {"disruption": {"consolidateAfter": "Never"}}})).await?;
        seen.start_jobs(wanted).await?;
        let before = seen.pods.len();
        api.merge(
            &pool,
            &json!({"spec": {"template": {"metadata": {"labels": {"edition": "2"}}}}}),
        )
        .await?;
        while !seen.poll(wanted).await? || seen.nodes.iter().any(|it| it.label("edition").is_none())
        {
        }
        let jobs = api.get(JOBS).await?.context("Jobs are not served")?;
        let failed =
            jobs.items("/items").iter().filter(|it| it["status"]["failed"].as_u64() > Some(0));
        bench.note(who, Metric::Outage, seen.outage.as_secs_f64());
        bench.note(who, Metric::FailedJobs, failed.count() as f64);
        bench.note(who, Metric::RollEvictions, (seen.pods.len() - before) as f64 / wanted as f64);
        Ok(())
    };
    kubelet.during(program.during(job)).await
}
