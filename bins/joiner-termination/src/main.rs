//! Drains Nodes, deletes instances and releases finalizers.

use controllers::{
    Controller,
    cli::{BUILT_IN, Program},
};

fn main() -> std::process::ExitCode {
    Program::of(const { Controller::Termination.definition() }).with_providers(BUILT_IN).main()
}
