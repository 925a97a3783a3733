//! `cargo xtask sim`: runs seeds of the simulation, and fails if one breaks a rule.

use std::{
    collections::BTreeMap,
    io::{Write, stdout},
    num::NonZeroUsize,
    process::ExitCode,
    sync::{
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::Parser;
use joiner_sim::{Benchmark, Ingredient, Recipe, Report, Run};

/// Runs Joiner in random worlds, in memory and in virtual time, and checks its rules.
#[derive(Parser)]
#[command(bin_name = "cargo xtask sim")]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..))]
    runs: u64,
    /// Print every write and cloud call
    #[arg(long)]
    trace: bool,
    /// Print Joiner's own log
    #[arg(long)]
    logs: bool,
    /// Also allow the ingredients that are excluded because they expose a known fault
    #[arg(long)]
    all: bool,
    /// Put these ingredients into every world
    #[arg(long, value_delimiter = ',', value_name = "INGREDIENTS")]
    with: Vec<Ingredient>,
    /// Keep these ingredients out of every world
    #[arg(long, value_delimiter = ',', value_name = "INGREDIENTS", hide_possible_values = true)]
    without: Vec<Ingredient>,
    /// Run a fixed world that measures the speed, in place of random ones
    #[arg(long)]
    benchmark: Option<Benchmark>,
    /// How many seeds run at once [default: one for each core, or one with --trace or --logs]
    #[arg(long, conflicts_with_all = ["trace", "logs"])]
    jobs: Option<NonZeroUsize>,
}

impl Args {
    fn recipe(&self, seed: u64) -> Recipe {
        let mut recipe =
            if self.benchmark.is_some() { Recipe::default() } else { Recipe::draw(seed) };
        if !self.all {
            recipe = recipe.less_excluded();
        }
        recipe.0.extend(&self.with);
        recipe.0.retain(|it| !self.without.contains(it));
        recipe
    }

    fn run(&self, seed: u64) -> std::io::Result<Report> {
        let trace = self.trace.then(|| Box::new(stdout()) as _);
        let (recipe, benchmark) = (self.recipe(seed), self.benchmark);
        Run { seed, recipe, benchmark, trace, limit: None, logs: self.logs }.finish()
    }
}

#[derive(Default)]
struct Totals {
    length: Duration,
    endings: BTreeMap<&'static str, usize>,
    failed: Vec<u64>,
}

impl Totals {
    fn add(&mut self, seed: u64, recipe: &Recipe, report: Report) -> Result<()> {
        let (hours, lives) =
            (report.length.as_secs_f64() / 3600.0, report.endings.values().sum::<usize>());
        let out = &mut stdout().lock();
        writeln!(out, "seed {seed}: {hours:.1} hours, {lives} claim lives, with {recipe}")?;
        if let Some((violation, history)) = &report.failure {
            writeln!(
                out,
                "--- the history of {} ---\n{}\n---",
                violation.subject,
                history.join("\n")
            )?;
            writeln!(out, "seed {seed} FAILED: {violation}")?;
            self.failed.push(seed);
        }
        self.length += report.length;
        report
            .endings
            .into_iter()
            .for_each(|(why, count)| *self.endings.entry(why).or_default() += count);
        Ok(())
    }
}

fn main() -> Result<ExitCode> {
    let (args, began) = (Args::parse(), Instant::now());
    args.seed.checked_add(args.runs - 1).context("the last seed would be too large")?;
    let jobs = match args.jobs {
        _ if args.trace || args.logs => 1,
        jobs => jobs.map_or_else(thread::available_parallelism, Ok)?.get(),
    };
    let (next, mut totals) = (AtomicU64::new(0), Totals::default());
    let seeds = || {
        Some(next.fetch_add(1, Ordering::Relaxed))
            .filter(|it| *it < args.runs)
            .map(|it| args.seed + it)
    };
    let mut report =
        |seed, report: std::io::Result<_>| totals.add(seed, &args.recipe(seed), report?);
    if jobs == 1 {
        std::iter::from_fn(seeds).try_for_each(|seed| report(seed, args.run(seed)))?;
    } else {
        thread::scope(|scope| {
            let (sender, reports) = mpsc::channel();
            for sender in vec![sender; jobs] {
                let args = &args;
                scope.spawn(move || {
                    std::iter::from_fn(seeds)
                        .try_for_each(|seed| sender.send((seed, args.run(seed))).ok())
                });
            }
            // The output does not depend on which run ends first.
            let (mut ended, mut due) = (BTreeMap::new(), args.seed);
            for (seed, outcome) in reports {
                ended.insert(seed, outcome);
                while let Some(outcome) = ended.remove(&due) {
                    report(due, outcome)?;
                    due = due.wrapping_add(1);
                }
            }
            anyhow::Ok(())
        })?;
    }
    let Totals { length, endings, failed } = totals;
    let (lives, real) = (endings.values().sum::<usize>(), began.elapsed().as_secs_f64());
    // Standard output is the same in every run, so the speed goes elsewhere.
    eprintln!(
        "{real:.1} s, at {:.0} times real time and {:.0} claim lives a second",
        length.as_secs_f64() / real,
        lives as f64 / real
    );
    writeln!(stdout(), "{lives} claim lives: {endings:?}")?;
    if failed.is_empty() {
        writeln!(stdout(), "no rule was broken")?;
        return Ok(ExitCode::SUCCESS);
    }
    writeln!(stdout(), "these seeds broke a rule: {failed:?}")?;
    Ok(ExitCode::FAILURE)
}
