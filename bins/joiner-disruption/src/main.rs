//! Replaces and removes drifted, expired, empty and unhealthy nodes.

use controllers::{
    Controller,
    cli::{BUILT_IN, Program},
};

fn main() -> std::process::ExitCode {
    Program::of(const { Controller::Disruption.definition() }).with_providers(BUILT_IN).main()
}
