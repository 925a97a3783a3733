//! Waiting on conditions.

use std::{fmt::Display, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use crate::{Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const USUAL_PAUSE: Duration = Duration::from_millis(100);
/// A long wait checks less often, which makes it at most this share longer.
const SLACK: f64 = 0.03;

/// What a check for [`eventually`] may return: a `bool`, an `Option` or a `Result`.
pub trait Outcome {
    /// What a passing check yields.
    type Value;

    /// The value, or the reason to keep waiting.
    fn into_result(self) -> Result<Self::Value, String>;
}

impl Outcome for bool {
    type Value = ();

    fn into_result(self) -> Result<(), String> {
        self.then_some(()).ok_or_else(|| "the last check gave false".to_owned())
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.ok_or_else(|| "the last check gave None".to_owned())
    }
}

impl<T, E: Display> Outcome for Result<T, E> {
    type Value = T;

    fn into_result(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:#}"))
    }
}

/// Repeats `check` until it gives `true`, `Some` or `Ok`, and returns what was inside.
///
/// **Any** `Ok` ends the wait, `Ok(false)` and `Ok(None)` included. After `timeout`, which also
/// interrupts a check that hangs, the error quotes `what` and the last failure.
///
/// The compiler takes the wait for `Send` only if the check owns its captures, so inside
/// `tokio::spawn` use `async move ||` over clones.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> testbed::Result<()> {
/// let mut calls = 0;
/// let timeout = std::time::Duration::from_secs(10);
/// let seen = testbed::eventually("the third call", timeout, async || {
///     calls += 1;
///     (calls == 3).then_some(calls)
/// });
/// assert_eq!(seen.await?, 3);
/// # Ok(())
/// # }
/// ```
pub async fn eventually<O: Outcome>(
    what: &str,
    timeout: Duration,
    mut check: impl AsyncFnMut() -> O,
) -> Result<O::Value> {
    // Unlike an addition, this cannot overflow on `Duration::MAX`.
    let deadline = sleep(timeout).deadline();
    let (began, mut pause) = (Instant::now(), FIRST_PAUSE);
    let mut last = "the first check never returned".to_owned();
    while let Ok(result) = timeout_at(deadline, check()).await.map(O::into_result) {
        match result {
            Ok(value) => return Ok(value),
            Err(reason) => last = reason,
        }
        if Instant::now() >= deadline {
            break;
        }
        sleep(pause).await;
        pause = USUAL_PAUSE.min(pause * 2).max(began.elapsed().mul_f64(SLACK));
    }
    Err(Error::Timeout { what: what.to_owned(), timeout, last })
}
