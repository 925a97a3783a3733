//! One run of one scenario: whose turn it is, and what was measured.

use std::{path::Path, time::Duration};

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::{
    Args,
    results::{Conditions, Contender, Record},
    scenarios::Scenario,
    targets::Metric,
    usage,
};

/// No turn of a working contender comes near it.
const TURN_LIMIT: Duration = Duration::from_mins(10);

pub(super) struct Session<'a> {
    pub(super) args: &'a Args,
    pub(super) bin_dir: &'a Path,
    scenario: Scenario,
    began: Instant,
    record: Mutex<Record>,
}

impl<'a> Session<'a> {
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

    /// Each contender once per repeat. The order rotates, so that none always follows another.
    pub(super) fn turns(&self, contenders: &[Contender]) -> Vec<Contender> {
        let args = self.args;
        let peer =
            if self.scenario == Scenario::Solve { &args.peer_scheduling } else { &args.peer };
        let peer_repeats = peer.as_ref().map_or(0, |_| args.peer_repeats.unwrap_or(args.repeats));
        let round = |repeat: u16| {
            let rotated = contenders.iter().cycle().skip(repeat.into()).take(contenders.len());
            rotated.copied().filter(move |who| *who != Contender::Peer || repeat < peer_repeats)
        };
        (0..args.repeats).flat_map(round).collect()
    }

    /// Runs one turn. A failure is recorded, and what the turn noted before it stands.
    pub(super) async fn attempt(&self, who: Contender, turn: impl Future<Output = Result<()>>) {
        let outcome = timeout(TURN_LIMIT.mul_f64(self.args.scale.max(1.0)), turn).await;
        if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("it did not finish in time"))) {
            self.fail(who, &error);
        }
    }

    pub(super) fn fail(&self, who: Contender, error: &anyhow::Error) {
        self.say(&format!("{who} failed: {error:#}"));
        self.record.lock().failures.push((who, format!("{error:#}")));
    }

    pub(super) fn note(&self, who: Contender, metric: Metric, value: f64) {
        self.say(&format!("{who} {metric:?} = {value:.3}"));
        self.record.lock().samples.entry(metric).or_default().entry(who).or_default().push(value);
    }

    pub(super) fn say(&self, text: &str) {
        eprintln!("[{} {:4} s] {text}", self.scenario, self.began.elapsed().as_secs());
    }

    pub(super) fn finish(self) -> Record {
        self.record.into_inner()
    }
}
