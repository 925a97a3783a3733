//! Removes claims without instances and instances without claims.

use controllers::{
    Controller,
    cli::{BUILT_IN, Program},
};

fn main() -> std::process::ExitCode {
    Program::of(const { Controller::Gc.definition() }).with_providers(BUILT_IN).main()
}
