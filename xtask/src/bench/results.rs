//! The samples, and the JSON file that keeps them.

use std::{collections::BTreeMap, fmt, fs, io::ErrorKind, path::Path};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    scenarios::Scenario,
    targets::{self, Metric},
};

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub(super) enum Subject {
    Joiner,
    /// The bare requests that the job needs.
    #[value(skip)]
    Floor,
    Peer,
}

impl Subject {
    pub(super) const ALL: [Self; 3] = [Self::Joiner, Self::Floor, Self::Peer];
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Joiner => "Joiner",
            Self::Floor => "floor",
            Self::Peer => "Karpenter",
        })
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Conditions {
    pub(super) hardware: String,
    pub(super) scale: f64,
    /// Whether the benchmark itself was a release build.
    pub(super) is_optimized: bool,
}

/// One run of one scenario.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Record {
    pub(super) conditions: Conditions,
    pub(super) samples: BTreeMap<Metric, BTreeMap<Subject, Vec<f64>>>,
    pub(super) failures: Vec<(Subject, String)>,
}

impl Record {
    pub(super) fn new(conditions: Conditions) -> Self {
        Self { conditions, samples: BTreeMap::new(), failures: Vec::new() }
    }

    pub(super) fn summary(&self, metric: Metric, who: Subject) -> Option<Summary> {
        let mut samples = self.samples.get(&metric)?.get(&who)?.clone();
        let median = median(&mut samples)?;
        Some(Summary { median, min: *samples.first()?, max: *samples.last()?, runs: samples.len() })
    }

    pub(super) fn has_failed(&self, who: Subject) -> bool {
        self.failures.iter().any(|(failed, _)| *failed == who)
    }
}

/// Sorts `samples`, and returns their median.
pub(super) fn median(samples: &mut [f64]) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    let upper = *samples.get(samples.len() / 2)?;
    Some(samples[(samples.len() - 1) / 2].midpoint(upper))
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(super) struct Summary {
    pub(super) median: f64,
    pub(super) min: f64,
    pub(super) max: f64,
    pub(super) runs: usize,
}

/// The latest run of each scenario.
#[derive(Debug, Default, Deserialize)]
pub(super) struct Results {
    pub(super) scenarios: BTreeMap<Scenario, Record>,
}

impl Results {
    pub(super) fn load(path: &Path) -> Result<Self> {
        let context = || format!("cannot read results from {}", path.display());
        match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            read => serde_json::from_slice(&read.with_context(context)?).with_context(context),
        }
    }

    /// The rows are there for other readers; `load` takes only the samples back.
    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let document = json!({"rows": targets::evaluate(self), "scenarios": self.scenarios});
        fs::write(path, format!("{document:#}\n"))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
