//! Development tasks: `cargo xtask --help`.

mod api;
mod aws;
mod bench;
mod cargo;
mod generate;
mod real_hosts;
mod sim;
mod soak;

use std::{env, path::Path, process::ExitCode};

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development tasks")]
enum Task {
    /// Runs the AWS provider on moto, and compares its requests with botocore's. It needs Python
    Aws,
    /// Measures Joiner beside a bare floor and beside Karpenter
    Bench(bench::Args),
    /// Writes the files that are generated from the code
    Generate(generate::Args),
    /// Runs Joiner and its SSH provider on real kubelets, in namespaces. It needs root
    Hosts(real_hosts::Args),
    /// Assembles an OCI image of Joiner, without a registry or a container engine
    Image(real_hosts::Args),
    /// Runs Joiner in random worlds, in memory and in virtual time, and checks its rules
    Sim(real_hosts::Args),
    /// Runs Joiner through churn, kills and faults, and checks its rules from outside
    Soak(soak::Args),
}

fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn main() -> anyhow::Result<ExitCode> {
    if let Some(socket) = env::var_os(soak::relay::SOCKET_VARIABLE) {
        return soak::relay::run(socket.as_ref());
    }
    match Task::parse() {
        Task::Aws => aws::run()?,
        Task::Bench(args) => bench::run(&args)?,
        Task::Generate(args) => generate::run(&args)?,
        Task::Hosts(args) => real_hosts::run("hosts", &args)?,
        Task::Image(args) => real_hosts::run("image", &args)?,
        Task::Sim(args) => sim::run(&args.words)?,
        Task::Soak(args) => soak::run(&args)?,
    }
    Ok(ExitCode::SUCCESS)
}
