//! Creates claims for pending pods and for static pools.

use controllers::{Controller, cli::Program};

fn main() -> std::process::ExitCode {
    Program::single(Controller::Provisioning).main()
}
