//! `joiner completions`.

use anyhow::Result;
use clap_complete::Shell;
use controllers::cli::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The shell
    shell: Shell,
}

pub(crate) fn print(args: &Args, mut command: clap::Command, name: &str) -> Result<()> {
    // The generator panics if it cannot write, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, name, &mut script);
    output::text(&String::from_utf8(script)?)
}
