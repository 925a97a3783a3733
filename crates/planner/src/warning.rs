//! Warns on standard error, so that the plan itself stays readable for programs.

use lifecycle_core::text::one_line;

pub(crate) fn warn(message: &str) {
    eprintln!("warning: {}", one_line(message, 1000));
}
