//! Joins Nodes to their claims and marks them initialized.

use controllers::{Controller, cli::Program};

fn main() -> std::process::ExitCode {
    Program::single(Controller::Registration).main()
}
