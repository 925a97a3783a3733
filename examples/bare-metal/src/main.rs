//! Joiner and its tools for the hosts of the inventory.

static PROVIDERS: &[&cloudprovider::definition::ProviderDef] = &[&bare_metal::DEF];

fn main() -> std::process::ExitCode {
    commands::main("bare-metal", PROVIDERS)
}
