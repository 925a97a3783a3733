//! A real local control plane with Joiner and simulated machines in it.

mod progress;
mod sandbox;

use clap::Parser;
use controllers::cli;

/// Starts a real Kubernetes control plane on loopback, runs Joiner with simulated machines in it,
/// and applies an example pool and Deployment
#[derive(Parser)]
#[command(version)]
struct Args {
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

fn main() -> std::process::ExitCode {
    let args = Args::parse();
    cli::log_to_stderr(args.log_level, false);
    cli::block_on(async {
        let interrupted = cli::shutdown_signal()?;
        tokio::select! {
            () = interrupted => if args.once { anyhow::bail!("interrupted") } else { Ok(()) },
            outcome = sandbox::run(args.once, args.kwok_pod_start_delay) => outcome,
        }
    })
}
