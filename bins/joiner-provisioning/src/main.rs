//! Creates claims for pending pods and for static pools.

use controllers::{
    Controller,
    cli::{BUILT_IN, Program},
};

fn main() -> std::process::ExitCode {
    Program::of(const { Controller::Provisioning.definition() }).with_providers(BUILT_IN).main()
}
