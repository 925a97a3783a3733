//! `joiner provider check`.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use cloudprovider::{
    conformance::{Report, Suite},
    manifests,
};
use controllers::cli::{
    ConnectionArgs, ProviderArgs,
    output::{self, Format},
    shutdown_signal,
};
use lifecycle_api::{NodeClass, parse_duration};
use serde_json::json;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Checks that a provider keeps the rules. This creates real instances, and deletes them again
    Check(Args),
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A manifest with the node class to launch from [default: a class with an empty spec]
    #[arg(long, value_name = "FILE")]
    class: Option<PathBuf>,
    /// How long an instance may take to appear or to go
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    patience: Duration,
    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
    /// The form of the report
    #[arg(short, long, default_value = "table")]
    output: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(crate) async fn run(Command::Check(args): Command, provider: &ProviderArgs) -> Result<()> {
    let client =
        if provider.needs_cluster()? { Some(args.connection.connect().await?) } else { None };
    let provider = provider.start(client, "conformance").await?;
    let info = provider.info();
    let mut suite = Suite::new(provider).patience(args.patience);
    if let Some(path) = &args.class {
        suite = suite.class(read_class(path, &info.class_kind.kind)?);
    }

    eprintln!(
        "This creates real instances in {}, usually two of the cheapest, and deletes them again.",
        info.name
    );
    ensure!(args.yes || is_confirmed()?, "nothing was created; answer y, or pass --yes");

    let (stop, first_signal) = (shutdown_signal()?, shutdown_signal()?);
    let second_signal = async {
        first_signal.await;
        eprintln!("Cleaning up. Interrupt again to leave at once.");
        shutdown_signal()?.await;
        anyhow::Ok(())
    };
    let report = tokio::select! {
        report = suite.run_until(stop) => report,
        _ = second_signal => bail!("interrupted; look for instances of claims named conformance-*"),
    };
    print(&report, args.output)?;
    ensure!(report.left_behind.is_empty(), "instances may be left; delete those named above");
    ensure!(report.passed(), "{} did not pass every rule", info.name);
    Ok(())
}

pub(crate) fn read_class(path: &Path, kind: &str) -> Result<NodeClass> {
    let read = || {
        let objects = manifests::read(path)?;
        let class = objects.iter().find(|object| object.kind() == kind);
        anyhow::Ok(class.with_context(|| format!("holds no {kind}"))?.decode()?)
    };
    read().with_context(|| path.display().to_string())
}

fn is_confirmed() -> Result<bool> {
    eprint!("Go on? [y/N] ");
    let answer = std::io::stdin().lines().next().transpose().context("cannot read the answer")?;
    Ok(matches!(answer.unwrap_or_default().trim().to_lowercase().as_str(), "y" | "yes"))
}

fn print(report: &Report, format: Format) -> Result<()> {
    if format == Format::Table {
        return output::text(&report.to_string());
    }
    let rules = report.outcomes.iter().map(|(rule, outcome)| {
        let mut entry = json!(outcome);
        entry["rule"] = json!(rule);
        entry
    });
    let (rules, left) = (rules.collect::<Vec<_>>(), &report.left_behind);
    let (passed, warnings) = (report.passed(), &report.warnings);
    output::json(
        &json!({"passed": passed, "rules": rules, "warnings": warnings, "leftBehind": left}),
    )
}
