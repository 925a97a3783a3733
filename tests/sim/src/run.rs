//! Runs one seed, and reports on it.

use std::{collections::BTreeMap, time::Duration};

use joiner_checker::{Rule, Violation};
use tokio::time::{Instant, sleep};

use crate::{
    journal::Trace,
    time::{now, simulate},
    world::{Benchmark, Recipe, World},
};

/// What to simulate.
pub struct Run {
    /// It decides everything that the recipe does not.
    pub seed: u64,
    /// What the world is made of.
    pub recipe: Recipe,
    /// A fixed course of events, in place of a random one.
    pub benchmark: Option<Benchmark>,
    /// Gets a line for every write and cloud call.
    pub trace: Option<Trace>,
    /// How much virtual time it gets, if it should not run to its end.
    pub limit: Option<Duration>,
    /// Whether Joiner's own log goes to standard output.
    pub logs: bool,
}

/// What came of a run.
#[derive(Debug)]
pub struct Report {
    /// How much virtual time passed.
    pub length: Duration,
    /// How many claims came and went, by why they went.
    pub endings: BTreeMap<&'static str, usize>,
    /// The first broken rule, and the history of the objects involved.
    pub failure: Option<(Violation, Vec<String>)>,
}

impl Run {
    /// The random world of `seed`, without the excluded ingredients.
    pub fn new(seed: u64) -> Self {
        Self {
            seed,
            recipe: Recipe::draw(seed).less_excluded(),
            benchmark: None,
            trace: None,
            limit: None,
            logs: false,
        }
    }

    /// Runs it to its end or to the first broken rule.
    pub fn finish(self) -> std::io::Result<Report> {
        let Self { seed, recipe, benchmark, trace, limit, logs } = self;
        simulate(seed, async move || {
            let timer: fn(&mut tracing_subscriber::fmt::format::Writer<'_>) -> _ =
                |out| write!(out, "{:.3}", now());
            let log =
                tracing_subscriber::fmt().with_timer(timer).with_target(false).with_ansi(false);
            let _logging = logs.then(|| tracing::subscriber::set_default(log.finish()));
            let (began, mut world) = (Instant::now(), World::start(seed, recipe, trace));
            let journal = world.journal.clone();
            let mut course = tokio::spawn(async move {
                match benchmark {
                    Some(benchmark) => world.measure(benchmark).await,
                    None => world.run().await,
                }
            });
            let violation = tokio::select! {
                biased;
                violation = journal.violation() => Some(violation),
                () = sleep(limit.unwrap_or_default()), if limit.is_some() => None,
                ended = &mut course => ended.map_or_else(
                    |panic| Some(Violation { rule: Rule::NoPanic, subject: String::new(), detail: panic.to_string() }),
                    Result::err,
                ),
            };
            let checker = journal.checker();
            let failure = violation.map(|it| (it.clone(), checker.history_of(&it.subject)));
            Report { length: began.elapsed(), endings: checker.endings.clone(), failure }
        })
    }
}
