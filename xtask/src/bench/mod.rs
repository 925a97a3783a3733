//! Measures three subjects: Joiner, Karpenter (the peer), and the bare requests that a job needs
//! (the floor). docs/performance.md has the method.

mod audit;
mod chart;
mod ec2;
mod floor;
mod manifests;
mod object_count;
mod program;
mod report;
mod results;
mod scenario_run;
mod scenarios;
mod targets;
mod test_cluster;
mod usage;

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::{
    results::{Results, Subject},
    scenario_run::ScenarioRun,
    scenarios::Scenario,
};

const PROGRAMS: [&str; 3] = ["joiner", "joiner-counter", "joiner-kwok"];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run only these scenarios; the others keep their earlier results
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    only: Vec<Scenario>,
    /// How often each subject runs
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeats: u16,
    /// How often the peer runs at most, if less often than the others
    #[arg(long, value_name = "N")]
    peer_repeats: Option<u16>,
    /// Karpenter 1.14's kwok controller
    #[arg(long, value_name = "PATH", value_parser = existing)]
    peer: Option<PathBuf>,
    /// The test binary that holds Karpenter's scheduling benchmark
    #[arg(long, value_name = "PATH", value_parser = existing)]
    peer_scheduling: Option<PathBuf>,
    /// The controller of karpenter-provider-aws 1.14. It needs a network namespace with only loopback
    #[arg(long, env = "KARPENTER_AWS", value_name = "PATH", value_parser = existing)]
    peer_aws: Option<PathBuf>,
    /// Run only this subject in the scenarios aws and aws-idle
    #[arg(long, value_name = "NAME")]
    aws_subject: Option<Subject>,
    /// How long the scenario aws-idle counts calls. The count is scaled to an hour
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = period)]
    aws_idle: Duration,
    /// A table of EC2's instance types, separated by tabs, for the scenarios consolidate, solve and aws
    #[arg(long, value_name = "FILE", value_parser = existing)]
    ec2_types: Option<PathBuf>,
    /// The first seed of the scenarios consolidate and availability, which take one for each repeat
    #[arg(long, value_name = "N", default_value_t = 101)]
    seed: u64,
    /// How many runs of those two scenarios go on at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,
    /// The folder with Joiner's binaries [default: build them, and this task, for release]
    #[arg(long, value_name = "DIR", value_parser = existing)]
    bin_dir: Option<PathBuf>,
    /// Multiplies every count and long wait. The targets are meant for 1
    #[arg(long, value_name = "FACTOR", default_value_t = 1.0, value_parser = scale)]
    scale: f64,
    /// The file that results are merged into [default: bench.json in the target folder]
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Run nothing, and write the stored results into docs/performance.md and its chart
    #[arg(long, conflicts_with = "only")]
    render: bool,
    /// The cache scenario's child process
    #[arg(long, hide = true)]
    fill_cache: Option<usize>,
}

fn existing(text: &str) -> std::io::Result<PathBuf> {
    fs::canonicalize(text)
}

fn period(text: &str) -> Result<Duration> {
    let period = lifecycle_api::parse_duration(text)?;
    ensure!(!period.is_zero(), "it must be above 0");
    Ok(period)
}

fn scale(text: &str) -> Result<f64> {
    let factor = text.parse()?;
    ensure!(factor > 0.0 && factor <= 10.0, "it must be above 0 and at most 10");
    Ok(factor)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(nodes) = args.fill_cache {
        return scenarios::cache::fill(nodes);
    }
    let own = env::current_exe()?;
    let target = own.ancestors().nth(2).context("cannot find the target folder")?;
    let json = args.json.clone().unwrap_or_else(|| target.join("bench.json"));
    let mut results = Results::load(&json)?;
    if args.render {
        ensure!(!results.scenarios.is_empty(), "{} has no results", json.display());
        return report::write_docs(&results);
    }
    let Some(bin_dir) = &args.bin_dir else { return restart_optimized(&target.join("release")) };
    for name in PROGRAMS {
        ensure!(bin_dir.join(name).is_file(), "{} has no {name}", bin_dir.display());
    }
    if cfg!(debug_assertions) {
        eprintln!("warning: in a debug build the floors and the in-process scenarios are slow");
    }
    // Write the file now, so that a bad path fails before a scenario has run.
    results.save(&json)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let is_chosen = |scenario: &&Scenario| args.only.is_empty() || args.only.contains(scenario);
    for &scenario in Scenario::value_variants().iter().filter(is_chosen) {
        let bench = ScenarioRun::new(args, bin_dir, scenario)?;
        runtime.block_on(scenario.run(&bench));
        results.scenarios.insert(scenario, bench.finish());
        results.save(&json)?;
    }
    println!("\n{}\nThe samples are in {}.", report::markdown(&results), json.display());
    Ok(())
}

/// The floors and the solver run inside this process, so it must be as optimized as Joiner is.
fn restart_optimized(release: &Path) -> Result<()> {
    eprintln!("building for release");
    // Built apart, so that the test bed's dependencies add no features to Joiner's.
    let packages = PROGRAMS.into_iter().flat_map(|name| ["--package", name]);
    crate::cargo::build(&packages.chain(["--release"]).collect::<Vec<_>>())?;
    crate::cargo::build(&["--release", "--package", "xtask"])?;
    let mut task = Command::new(release.join("xtask"));
    Err(task.args(env::args_os().skip(1)).arg("--bin-dir").arg(release).exec())
        .context("cannot start the release build of this task")
}
