//! Launches or links an instance for each claim.

use controllers::{Controller, cli::Program};

fn main() -> std::process::ExitCode {
    Program::single(Controller::Launch).main()
}
