//! Drains Nodes, deletes instances and releases finalizers.

use controllers::{Controller, cli::Program};

fn main() -> std::process::ExitCode {
    Program::single(Controller::Termination).main()
}
