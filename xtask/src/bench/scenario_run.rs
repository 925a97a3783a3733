//! One run of one scenario: the order of its trials, and their samples.

use std::{path::Path, time::Duration};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    Args,
    results::{Conditions, Record, Subject},
    scenarios::Scenario,
    targets::Metric,
    usage,
};

/// Far longer than any trial of a working subject.
const TRIAL_TIMEOUT: Duration = Duration::from_mins(30);

pub(super) struct ScenarioRun<'a> {
    pub(super) args: &'a Args,
    pub(super) bin_dir: &'a Path,
    scenario: Scenario,
    began: Instant,
    record: Mutex<Record>,
}

impl<'a> ScenarioRun<'a> {
    pub(super) fn new(args: &'a Args, bin_dir: &'a Path, scenario: Scenario) -> Result<Self> {
        let conditions = Conditions {
            hardware: usage::hardware()?,
            scale: args.scale,
            is_optimized: !cfg!(debug_assertions),
        };
        let record = Mutex::new(Record::new(conditions));
        Ok(Self { args, bin_dir, scenario, began: Instant::now(), record })
    }

    pub(super) fn size(&self, full: usize) -> usize {
        ((full as f64 * self.args.scale).round() as usize).max(1)
    }

    pub(super) fn period(&self, full: Duration) -> Duration {
        full.mul_f64(self.args.scale.min(1.0)).max(Duration::from_secs(3))
    }

    /// Each subject once per repeat. The order rotates, so that none always follows another.
    pub(super) fn trials(&self, contenders: &[Subject]) -> Vec<Subject> {
        let args = self.args;
        let peer = match self.scenario {
            Scenario::Solve => &args.peer_scheduling,
            Scenario::Aws | Scenario::AwsIdle => &args.peer_aws,
            _ => &args.peer,
        };
        let peer_repeats = peer.as_ref().map_or(0, |_| args.peer_repeats.unwrap_or(args.repeats));
        let round = |repeat: u16| {
            let rotated = contenders.iter().cycle().skip(repeat.into()).take(contenders.len());
            rotated.copied().filter(move |who| *who != Subject::Peer || repeat < peer_repeats)
        };
        (0..args.repeats).flat_map(round).collect()
    }

    /// Joiner and the peer, each with one seed for each of its repeats.
    pub(super) fn seeded_trials(&self) -> Vec<(Subject, u64)> {
        let mut next = [self.args.seed; 2];
        let with_seed = |who| {
            let seed = &mut next[usize::from(who == Subject::Peer)];
            (who, std::mem::replace(seed, seed.wrapping_add(1)))
        };
        self.trials(&[Subject::Joiner, Subject::Peer]).into_iter().map(with_seed).collect()
    }

    /// Runs one trial. A failure is recorded, and the samples taken before it are kept.
    pub(super) async fn attempt(&self, who: Subject, trial: impl Future<Output = Result<()>>) {
        let idle =
            if self.scenario == Scenario::AwsIdle { self.args.aws_idle } else { Duration::ZERO };
        let outcome = timeout(TRIAL_TIMEOUT.mul_f64(self.args.scale.max(1.0)) + idle, trial).await;
        if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("it did not finish in time"))) {
            self.fail(who, &error);
        }
    }

    pub(super) fn fail(&self, who: Subject, error: &anyhow::Error) {
        self.log(&format!("{who} failed: {error:#}"));
        self.record.lock().failures.push((who, format!("{error:#}")));
    }

    pub(super) fn note(&self, who: Subject, metric: Metric, value: f64) {
        self.log(&format!("{who} {metric:?} = {value:.3}"));
        self.record.lock().samples.entry(metric).or_default().entry(who).or_default().push(value);
    }

    pub(super) fn log(&self, text: &str) {
        eprintln!("[{} {:4} s] {text}", self.scenario, self.began.elapsed().as_secs());
    }

    pub(super) fn finish(self) -> Record {
        self.record.into_inner()
    }
}
