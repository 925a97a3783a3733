//! Plays the kubelet of simulated nodes.

use controllers::{Controller, cli::Program};

fn main() -> std::process::ExitCode {
    Program::single(Controller::Kwok).main()
}
