//! Removes claims without instances and instances without claims.

use controllers::{Controller, cli::Program};

fn main() -> std::process::ExitCode {
    Program::single(Controller::Gc).main()
}
