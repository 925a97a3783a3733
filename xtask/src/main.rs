//! Development tasks: `cargo xtask --help`.

mod generate;

use std::path::Path;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development tasks")]
enum Task {
    /// Writes the files that are generated from the code
    Generate(generate::Args),
}

fn workspace() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Generate(args) => generate::run(&args),
    }
}
