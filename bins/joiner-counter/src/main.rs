//! Keeps each pool's resource totals.

use controllers::{Controller, cli::Program};

fn main() -> std::process::ExitCode {
    Program::single(Controller::Counter).main()
}
