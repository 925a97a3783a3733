//! The controllers' only source of the date, so that a simulation can run them in virtual time.

use std::cell::Cell;

use jiff::Timestamp;
use tokio::time::Instant;

thread_local! {
    /// The date at one instant of tokio's paused clock.
    static ORIGIN: Cell<Option<(Timestamp, Instant)>> = const { Cell::new(None) };
}

/// Makes the date on this thread follow tokio's paused clock, starting from `date`.
pub fn follow_tokio(date: Timestamp) {
    ORIGIN.set(Some((date, Instant::now())));
}

/// The current date.
#[expect(clippy::disallowed_methods, reason = "this is the one place that may")]
pub fn now() -> Timestamp {
    match ORIGIN.get() {
        Some((date, instant)) => date.checked_add(instant.elapsed()).unwrap_or(Timestamp::MAX),
        None => Timestamp::now(),
    }
}

pub(crate) fn is_virtual() -> bool {
    ORIGIN.get().is_some()
}
