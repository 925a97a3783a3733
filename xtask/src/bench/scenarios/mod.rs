//! The scenarios, one to a module.

mod availability;
mod aws;
pub(super) mod cache;
mod claim_delay;
mod cluster;
mod consolidate;
mod consolidation_pass;
mod counter;
mod drift;
mod launch;
mod pending;
mod population;
mod solve;

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use super::scenario_run::ScenarioRun;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "snake_case")]
pub(super) enum Scenario {
    /// 1,000 NodeClaims to Initialized, and their deletion
    Launch,
    /// 2,000 pending pods to Running
    Pending,
    /// A load that shrinks, one that rises and falls, and a search over 5,000 nodes
    Consolidate,
    /// Outages, failed Jobs and evictions in a shrink and a roll
    Availability,
    /// The solver on 10,000 mixed pods
    Solve,
    /// The cache in process, at 5,000 and 50,000 nodes
    Cache,
    /// Memory, start-up, idling, events, a pending pod, drift and the counter, at 500 and 5,000 nodes
    Cluster,
    /// 1,000 launches on the simulated EC2
    Aws,
    /// The calls to the simulated EC2 in an idle hour
    AwsIdle,
}

impl Scenario {
    pub(super) async fn run(self, bench: &ScenarioRun<'_>) {
        match self {
            Self::Launch => launch::run(bench).await,
            Self::Pending => pending::run(bench).await,
            Self::Consolidate => consolidate::run(bench).await,
            Self::Availability => availability::run(bench).await,
            Self::Solve => solve::run(bench).await,
            Self::Cache => cache::run(bench).await,
            Self::Cluster => cluster::run(bench).await,
            Self::Aws => aws::launch(bench).await,
            Self::AwsIdle => aws::idle(bench).await,
        }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().map_or(Ok(()), |it| f.write_str(it.get_name()))
    }
}
