//! The controllers' only source of the date, so that a simulation can run them in virtual time.

use std::cell::Cell;

use jiff::Timestamp;
use tokio::time::Instant;

thread_local! {
    /// The date at one instant of tokio's paused clock.
    static ORIGIN: Cell<Option<(Timestamp, Instant)>> = const { Cell::new(None) };
}

/// While this lives, the date on its thread follows tokio's paused clock.
#[must_use = "dropping it brings the real date back"]
pub struct VirtualDate(Option<(Timestamp, Instant)>);

impl VirtualDate {
    /// Starts from `date`, unless the date is virtual already.
    pub fn begin(date: Timestamp) -> Self {
        let outer = ORIGIN.get();
        ORIGIN.set(outer.or(Some((date, Instant::now()))));
        Self(outer)
    }
}

impl Drop for VirtualDate {
    fn drop(&mut self) {
        ORIGIN.set(self.0);
    }
}

/// The current date.
#[expect(clippy::disallowed_methods, reason = "this is the one place that may")]
pub fn now() -> Timestamp {
    match ORIGIN.get() {
        Some((date, instant)) => date.checked_add(instant.elapsed()).unwrap_or(Timestamp::MAX),
        None => Timestamp::now(),
    }
}

/// Whether this thread has a [`VirtualDate`].
pub fn is_virtual() -> bool {
    ORIGIN.get().is_some()
}
