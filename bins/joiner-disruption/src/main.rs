//! Replaces and removes drifted, expired, empty and unhealthy nodes.

use controllers::{Controller, cli::Program};

fn main() -> std::process::ExitCode {
    Program::single(Controller::Disruption).main()
}
