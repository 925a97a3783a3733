//! A steady cluster, written straight into the API server, and the changes made to it.

use std::{cell::Cell, time::Duration};

use anyhow::{Context, Result};
use joiner_checker::{Kind, Object};
use serde_json::{Value, json};
use testbed::{Component, ControlPlane};
use tokio::time::{Instant, sleep, sleep_until};

use crate::bench::{
    manifests::{self, PODS_PER_NODE},
    program::{Program, rest},
    scenario_run::ScenarioRun,
    test_cluster::{TestCluster, for_each},
};

/// Low enough for a small machine to keep up at either size.
const EVENTS_PER_SECOND: u32 = 200;
/// Longer than `--min-consolidate-after`, after which each claim gets a condition.
const QUIET: Duration = Duration::from_secs(20);
const WORKLOADS: usize = 2_000;

pub(super) struct Population {
    pub(super) cluster: TestCluster,
    pool: Value,
    pub(super) nodes: usize,
    pub(super) workloads: usize,
    changes: Cell<usize>,
}

impl Population {
    pub(super) async fn start(bench: &ScenarioRun<'_>) -> Result<Self> {
        // With no controller manager, nothing would take the not-ready taint off again.
        let flag = "--disable-admission-plugins=TaintNodesByCondition";
        let cluster =
            TestCluster::start(ControlPlane::builder().flag(Component::ApiServer, flag)).await?;
        // The claims need the pool's hash, which only a controller can tell.
        let joiner = Program::joiner(bench, &cluster, &cluster.kubeconfig)?;
        let pool = joiner.during(cluster.adopted_pool()).await?;
        joiner.stop().await?;
        Ok(Self {
            cluster,
            pool,
            nodes: 0,
            workloads: bench.size(WORKLOADS),
            changes: Cell::new(0),
        })
    }

    pub(super) async fn grow_to(&mut self, nodes: usize) -> Result<()> {
        for_each(self.nodes..nodes, async |index| self.add_machine(index).await).await?;
        self.nodes = nodes;
        Ok(())
    }

    async fn add_machine(&self, index: usize) -> Result<()> {
        let (api, wanted) = (&self.cluster.api, manifests::steady_claim(&self.pool, index));
        let claim = api.create(Kind::NodeClaim.url(), &wanted).await?;
        let url = format!("{}/status", Kind::NodeClaim.url_of(claim.name()));
        api.merge(&url, &json!({"status": wanted["status"]})).await?.context("a claim is gone")?;
        api.create(Kind::Node.url(), &manifests::steady_node(&claim)?).await?;
        for pod in index * PODS_PER_NODE..(index + 1) * PODS_PER_NODE {
            api.create(Kind::Pod.url(), &manifests::steady_pod(pod, self.workloads)?).await?;
        }
        Ok(())
    }

    /// Adds so many pods to each Node. They request nothing, because the Nodes are full.
    pub(super) async fn add_pods(&self, each: usize) -> Result<()> {
        let steady = self.nodes * PODS_PER_NODE;
        for_each(steady..steady + self.nodes * each, async |index| {
            let mut pod = manifests::steady_pod(index, self.workloads)?;
            pod["spec"]["nodeName"] = manifests::host_of(index % steady).into();
            let containers = pod["spec"]["containers"].as_array_mut().into_iter().flatten();
            containers.for_each(|container| container["resources"] = json!({}));
            self.cluster.api.create(Kind::Pod.url(), &pod).await.map(drop)
        })
        .await
    }

    pub(super) async fn edit_pool(&self, spec: Value) -> Result<()> {
        let (url, patch) = (Kind::NodePool.url_of(manifests::POOL), json!({"spec": spec}));
        self.cluster.api.merge(&url, &patch).await?.map(drop).context("the pool is gone")
    }

    pub(super) async fn set_consolidation(&self, is_on: bool) -> Result<()> {
        let (policy, after) =
            if is_on { ("WhenEmptyOrUnderutilized", "0s") } else { ("WhenEmpty", "Never") };
        let disruption = json!({"consolidationPolicy": policy, "consolidateAfter": after});
        self.edit_pool(json!({"disruption": disruption})).await
    }

    /// Waits until `program` has written nothing but Events for `QUIET`.
    pub(super) async fn await_last_write(&self, program: &Program) -> Result<()> {
        loop {
            let log_position = self.cluster.log_position();
            program.during(rest(QUIET)).await?;
            if log_position.requests()?.writes() == 0.0 {
                return Ok(());
            }
        }
    }

    /// A number that no earlier change has used, so that each write is an event.
    fn next_change(&self) -> usize {
        self.changes.replace(self.changes.get() + 1)
    }

    /// Raises a Node's capacity, and with it the pool's.
    pub(super) async fn change_node(&self) -> Result<()> {
        let change = self.next_change();
        let name = manifests::node_name(&manifests::claim_name(change % self.nodes));
        let patch = json!({"status": {"capacity": {"pods": (111 + change).to_string()}}});
        let url = format!("{}/status", Kind::Node.url_of(&name));
        self.cluster.api.merge(&url, &patch).await?.map(drop).context("a Node is gone")
    }

    pub(super) async fn change_pod(&self) -> Result<()> {
        let change = self.next_change();
        let url = Kind::Pod.url_of(&manifests::pod_name(change % self.nodes * PODS_PER_NODE));
        let patch = json!({"metadata": {"labels": {"edition": change.to_string()}}});
        self.cluster.api.merge(&url, &patch).await?.map(drop).context("a pod is gone")
    }

    /// Changes a Node, and returns how long the pool's status took to follow.
    pub(super) async fn time_pool_update(&self) -> Result<Duration> {
        let total = async || anyhow::Ok(self.cluster.pool().await?["status"]["resources"].take());
        let (before, began) = (total().await?, Instant::now());
        self.change_node().await?;
        while total().await? == before {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(began.elapsed())
    }

    /// Waits until `program` is ready, leads and is idle. Returns its time to ready.
    pub(super) async fn warm_up(&self, program: &Program) -> Result<Duration> {
        let ready = program.ready().await?;
        // The counter's first write to the pool must not be mistaken for its response to the
        // change.
        program.settle().await?;
        program.during(self.time_pool_update()).await?;
        program.settle().await?;
        Ok(ready)
    }
}

/// Makes `count` changes at a fixed rate.
pub(super) async fn paced(count: usize, change: impl AsyncFn(usize) -> Result<()>) -> Result<()> {
    let began = Instant::now();
    for_each(0..count, async |index| {
        sleep_until(began + Duration::from_secs(index as u64) / EVENTS_PER_SECOND).await;
        change(index).await
    })
    .await
}
