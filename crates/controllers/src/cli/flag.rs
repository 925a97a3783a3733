//! The forms that flags share.

use clap::{Arg, builder::BoolishValueParser};

/// A flag with its environment variable.
pub(super) fn flag(name: &'static str) -> Arg {
    Arg::new(name).long(name).env(name.to_uppercase().replace('-', "_"))
}

/// A flag that is true when given bare, and also takes `=true` or `=false` as Go's flags do.
pub(super) fn switch(arg: Arg) -> Arg {
    let arg =
        arg.action(clap::ArgAction::Set).num_args(0..=1).require_equals(true).value_name("BOOL");
    arg.default_value("false")
        .default_missing_value("true")
        .hide_possible_values(true)
        .value_parser(BoolishValueParser::new())
}
