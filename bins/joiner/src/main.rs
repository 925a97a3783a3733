//! Every Joiner controller in one process, and the tools around them.

mod completions;
mod crds;
mod inspect;
mod kwok;
mod node;
mod pause;
mod provider_check;

use std::process::ExitCode;

use clap::{Command, FromArgMatches, Subcommand};
use controllers::cli::{self, Program};

#[derive(Subcommand)]
enum Tool {
    /// Prints the CustomResourceDefinitions, for `kubectl apply -f -`
    Crds(crds::Args),
    /// Shows the pools' use, the claims by stage, and what is blocked
    Status(inspect::StatusArgs),
    /// Shows why a claim, Node, pool or pod is as it is, and what to do
    Explain(inspect::ExplainArgs),
    /// Prints the nodes that some manifests would get, or what consolidation would save in a cluster
    Plan(Box<planner::Args>),
    /// Stops all disruption, expiry and repair in one pool or in all; pending pods still get nodes
    Pause(pause::Args),
    /// Ends a pause
    Resume(pause::Args),
    /// Replaces a Node, or changes its labels or annotations
    #[command(subcommand)]
    Node(node::Command),
    /// Shows and scales kwok's node groups
    #[command(subcommand)]
    Kwok(kwok::Command),
    /// Tools for the authors of providers
    #[command(subcommand)]
    Provider(provider_check::Command),
    /// Prints a script that completes commands and flags in a shell
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let run = Program::all("run");
    let command = Tool::augment_subcommands(Command::new("joiner").subcommand(run.command()))
        .about("Launches, registers, counts, drains and collects Kubernetes nodes")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true);
    let matches = command.clone().get_matches();
    cli::block_on(async {
        if let Some(matches) = matches.subcommand_matches("run") {
            return run.run(matches).await;
        }
        cli::log_to_stderr(tracing::Level::WARN.into(), false);
        match Tool::from_arg_matches(&matches)? {
            Tool::Completions(args) => completions::print(&args, command),
            Tool::Crds(args) => crds::print(&args),
            Tool::Status(args) => inspect::status(args).await,
            Tool::Explain(args) => inspect::explain(args).await,
            Tool::Plan(args) => planner::run(*args).await,
            Tool::Pause(args) => pause::run(args, true).await,
            Tool::Resume(args) => pause::run(args, false).await,
            Tool::Node(command) => node::run(command).await,
            Tool::Kwok(command) => kwok::run(command).await,
            Tool::Provider(command) => provider_check::run(command).await,
        }
    })
}
