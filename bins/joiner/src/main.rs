//! Every Joiner controller in one process, and the tools around them.

mod kwok;

#[derive(clap::Subcommand)]
enum More {
    /// Shows and scales kwok's node groups
    #[command(subcommand)]
    Kwok(kwok::Command),
}

fn main() -> std::process::ExitCode {
    let run_more = async |More::Kwok(command)| kwok::run(command).await;
    commands::main_with("joiner", controllers::cli::BUILT_IN, run_more)
}
