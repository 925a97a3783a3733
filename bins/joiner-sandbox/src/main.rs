//! A real local control plane with Joiner and simulated machines in it.

mod aws;
mod progress;
mod sandbox;

use clap::Parser;
use controllers::cli;

/// Starts a real Kubernetes control plane on loopback, runs Joiner with simulated machines in it,
/// and applies an example pool and Deployment
#[derive(Parser)]
#[command(version)]
struct Args {
    /// What the machines are
    #[arg(long, value_name = "NAME", default_value = "kwok")]
    provider: Provider,
    /// With aws, a file with your own EC2NodeClass. The simulated account gets what it selects
    #[arg(long, value_name = "FILE")]
    node_class: Option<std::path::PathBuf>,
    /// Scale the example down, remove it, check that nothing is left, and exit
    #[arg(long)]
    once: bool,
    /// How long a simulated pod takes to become Ready, such as 10s
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = lifecycle_api::parse_duration)]
    kwok_pod_start_delay: std::time::Duration,
    /// error, warn, info or debug
    #[arg(long, env, value_name = "LEVEL", default_value = "warn")]
    log_level: tracing::level_filters::LevelFilter,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Provider {
    /// Simulated Nodes
    Kwok,
    /// Instances of a simulated EC2, which needs no account and never calls AWS
    Aws,
}

fn main() -> std::process::ExitCode {
    let args = Args::parse();
    cli::log_to_stderr(args.log_level, false);
    cli::block_on(async {
        let interrupted = cli::shutdown_signal()?;
        tokio::select! {
            () = interrupted => if args.once { anyhow::bail!("interrupted") } else { Ok(()) },
            outcome = sandbox::run(&args) => outcome,
        }
    })
}
