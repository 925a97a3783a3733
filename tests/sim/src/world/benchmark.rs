//! Two fixed worlds that measure the simulation's speed, with every rule checked.

use std::time::Duration;

use joiner_checker::{
    Violation,
    keys::{CAPACITY_TYPE, INSTANCE_TYPE},
};
use serde_json::json;
use tokio::time::sleep;

use super::{
    USER, World,
    pools::{SHARED_CLASS, one_of, plain_pool},
    workloads::{template, workload},
};

/// What is measured.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Benchmark {
    /// Twenty nodes with sixty pods for a day, and fifteen more pods come and go every hour
    Fleet,
    /// Twenty nodes with a pod each, which are launched and removed as empty fifty times
    Lives,
}

impl World {
    pub(crate) async fn measure(&mut self, benchmark: Benchmark) -> Result<(), Violation> {
        let (millicpus, sizes, rounds, pause) = match benchmark {
            Benchmark::Fleet => (600, [60, 75], 24, Duration::from_mins(30)),
            Benchmark::Lives => (1500, [20, 0], 50, Duration::from_mins(5)),
        };
        self.create_class(SHARED_CLASS);
        let mut pool = plain_pool("one", SHARED_CLASS, false);
        pool["spec"]["template"]["spec"]["requirements"] =
            json!([one_of(CAPACITY_TYPE, &["on-demand"]), one_of(INSTANCE_TYPE, &["c2"])]);
        pool["spec"]["disruption"] =
            json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
        self.api.store().add(USER, pool);
        self.api.store().add(USER, workload("Deployment", "web", 0, template("web", millicpus)));
        for replicas in sizes.repeat(rounds) {
            self.journal.input(format!("web is scaled to {replicas}"));
            self.api.store().merge(
                USER,
                "deployments",
                "web",
                &json!({"spec": {"replicas": replicas}}),
            );
            sleep(pause).await;
        }
        self.converge(false).await
    }
}
