//! Joiner's command line, for any set of providers: `run`, `crds`, `roles`, `plan`, `catalogue`,
//! `provider check` and the tools for a running fleet.
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     commands::main("joiner", controllers::cli::BUILT_IN)
//! }
//! ```

mod catalogue;
mod completions;
mod crds;
mod inspect;
mod node;
mod pause;
mod provider_check;
mod roles;

use std::process::ExitCode;

use clap::{Command, FromArgMatches, Subcommand};
use controllers::cli::{self, Program, ProviderArgs, Providers};

#[derive(Subcommand)]
enum Tool<T: Subcommand> {
    /// Prints the CustomResourceDefinitions, for `kubectl apply -f -`
    Crds(crds::Args),
    /// Prints a ServiceAccount with the rights that `run` needs, for `kubectl apply -f -`
    Roles(roles::Args),
    /// Shows the pools' use, the claims by stage, and what is blocked
    Status(inspect::StatusArgs),
    /// Shows why a claim, Node, pool or pod is as it is, and what to do
    Explain(inspect::ExplainArgs),
    /// Lists what Joiner launched and removed, why, whose pods it moved, and how the price changed
    History(inspect::HistoryArgs),
    /// Prints the nodes that some manifests would get, or what consolidation would save in a cluster
    Plan(Box<planner::Args>),
    /// Prints a provider's instance types as the table that `plan --catalogue` reads
    Catalogue(catalogue::Args),
    /// Stops all disruption, expiry and repair in one pool or in all; pending pods still get nodes
    Pause(pause::Args),
    /// Ends a pause
    Resume(pause::Args),
    /// Ends the back-offs of one pool or of all, so that they launch, replace and consolidate again
    Retry(pause::Args),
    /// Replaces a Node, or changes its labels or annotations
    #[command(subcommand)]
    Node(node::Command),
    #[command(flatten)]
    More(T),
    /// Tools for the authors of providers
    #[command(subcommand)]
    Provider(provider_check::Command),
    /// Prints a script that completes commands and flags in a shell
    Completions(completions::Args),
}

/// The whole `main` of the binary `name`, whose `--provider` can name `providers`.
pub fn main(name: &'static str, providers: Providers) -> ExitCode {
    main_with(name, providers, async |()| Ok(()))
}

/// Like [`main`], with the further subcommands `T`, which `run_more` runs.
pub fn main_with<T: Subcommand>(
    name: &'static str,
    providers: Providers,
    run_more: impl AsyncFnOnce(T) -> anyhow::Result<()>,
) -> ExitCode {
    let run = Program::all("run").with_providers(providers);
    let add_providers = |command: Command| command.args(ProviderArgs::flags(providers));
    let command = Tool::<T>::augment_subcommands(Command::new(name).subcommand(run.command()))
        .mut_subcommand("roles", |it| it.arg(ProviderArgs::choice(providers)))
        .mut_subcommand("plan", add_providers)
        .mut_subcommand("catalogue", add_providers)
        .mut_subcommand("provider", |it| it.mut_subcommand("check", add_providers))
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
        let levels = std::iter::successors(Some(&matches), |it| Some(it.subcommand()?.1));
        let provider = ProviderArgs::new(providers, levels.last().unwrap_or(&matches));
        match Tool::from_arg_matches(&matches)? {
            Tool::Completions(args) => completions::print(&args, command, name),
            Tool::Crds(args) => crds::print(&args, providers),
            Tool::Roles(args) => roles::print(&args, provider.definition()?, name),
            Tool::Status(args) => inspect::status(args).await,
            Tool::Explain(args) => inspect::explain(args).await,
            Tool::History(args) => inspect::history(args).await,
            Tool::Plan(args) => planner::run(*args, &provider).await,
            Tool::Catalogue(args) => catalogue::print(&args, &provider).await,
            Tool::Pause(args) => pause::run(args, pause::Action::Pause).await,
            Tool::Resume(args) => pause::run(args, pause::Action::Resume).await,
            Tool::Retry(args) => pause::run(args, pause::Action::Retry).await,
            Tool::Node(command) => node::run(command).await,
            Tool::More(command) => run_more(command).await,
            Tool::Provider(command) => provider_check::run(command, &provider).await,
        }
    })
}
