//! The state of the sandbox's cluster in one line.

use std::{fmt, time::Duration};

use cluster_state::{Cluster, View};
use lifecycle_api::{Node, Pod, Stage};
use tokio::time::{Instant, sleep};

#[derive(Debug, Default, Clone, PartialEq)]
pub(crate) struct Progress {
    pub(crate) pods: usize,
    pub(crate) running: usize,
    pub(crate) claims: usize,
    pub(crate) initialized: usize,
    pub(crate) nodes: usize,
    /// What the pools' statuses say.
    pub(crate) counted: usize,
    totals: String,
}

impl Progress {
    fn of(view: &View) -> Self {
        let mut resources = lifecycle_api::PoolStatus::default().resources;
        view.pools().for_each(|pool| resources.add(&pool.status.resources));
        let resources = resources.normalized();
        Self {
            pods: view.all::<Pod>().count(),
            running: view.all::<Pod>().filter(|pod| pod.status.is_ready).count(),
            claims: view.claims().count(),
            initialized: view
                .claims()
                .filter(|claim| claim.has_reached(Stage::Initialized))
                .count(),
            nodes: view.all::<Node>().count(),
            counted: view.pools().map(|pool| pool.status.nodes as usize).sum(),
            totals: format!(
                "{} CPUs, {} memory",
                resources.amount("cpu"),
                resources.amount("memory")
            ),
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { pods, running, claims, initialized, counted, totals, .. } = self;
        write!(
            f,
            "pods running {running:>3}/{pods:<3}  claims initialized {initialized:>2}/{claims:<2}  "
        )?;
        write!(f, "pool: {counted} nodes, {totals}")
    }
}

/// Prints a line whenever the cluster has changed.
pub(crate) struct Reporter {
    cluster: Cluster,
    began: Instant,
    last: Progress,
}

impl Reporter {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self { cluster, began: Instant::now(), last: Progress::default() }
    }

    /// Reports until `is_done` holds.
    pub(crate) async fn until(&mut self, is_done: impl Fn(&Progress) -> bool) {
        loop {
            let now = Progress::of(&self.cluster.view());
            if now != self.last {
                println!("{:>6.1}s  {now}", self.began.elapsed().as_secs_f32());
                self.last = now;
            }
            if is_done(&self.last) {
                return;
            }
            sleep(Duration::from_millis(500)).await;
        }
    }
}
