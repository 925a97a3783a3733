//! Launches or links an instance for each claim.

use controllers::{
    Controller,
    cli::{BUILT_IN, Program},
};

fn main() -> std::process::ExitCode {
    Program::of(const { Controller::Launch.definition() }).with_providers(BUILT_IN).main()
}
