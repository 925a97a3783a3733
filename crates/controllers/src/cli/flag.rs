//! Gives each flag a variable of the same name.

use clap::Arg;

/// A flag with its environment variable.
pub(super) fn flag(name: &'static str) -> Arg {
    Arg::new(name).long(name).env(name.to_uppercase().replace('-', "_"))
}
