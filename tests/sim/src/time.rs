//! Virtual time, and the seed that all chance comes from.

use std::{ops::Range, time::Duration};

pub use controllers::clock::{VirtualDate, now};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep};

/// Every run begins on Monday, 7 January 2030, at midnight.
const START: Timestamp = Timestamp::constant(1_893_974_400, 0);

/// Makes this thread's date virtual and its chance repeatable. Its runtime must be paused.
pub fn begin(seed: u64) -> VirtualDate {
    fastrand::seed(seed);
    VirtualDate::begin(START)
}

/// Runs `main` on a thread of its own, in virtual time. The same seed gives the same run.
///
/// Time passes only while every task waits, and then at once. So no task may wait for real input.
pub fn simulate<T: Send>(seed: u64, main: impl AsyncFnOnce() -> T + Send) -> std::io::Result<T> {
    let run = || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        Ok(builder.enable_time().start_paused(true).build()?.block_on(async {
            let _date = begin(seed);
            main().await
        }))
    };
    std::thread::scope(|scope| {
        // A debug build keeps whole futures on the stack.
        let thread = std::thread::Builder::new().stack_size(32 << 20).spawn_scoped(scope, run)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The time in `seconds` from now, as Kubernetes stores it.
pub(crate) fn stamp(seconds: i64) -> Value {
    Timestamp::from_second(now().as_second() + seconds).unwrap_or(Timestamp::MAX).to_string().into()
}

/// How long until `time`; `None` once it has come.
pub(crate) fn until(time: Timestamp) -> Option<Duration> {
    Duration::try_from(time.duration_since(now())).ok().filter(|it| !it.is_zero())
}

pub(crate) fn seconds(range: Range<u64>) -> Duration {
    Duration::from_millis(fastrand::u64(range.start * 1000..range.end * 1000))
}

pub(crate) async fn sleep_seconds(range: Range<u64>) {
    sleep(seconds(range)).await;
}

pub(crate) fn percent(chance: u32) -> bool {
    fastrand::u32(..100) < chance
}

/// A fault that lasts for a while.
#[derive(Debug)]
pub(crate) struct Lasting<T>(Option<(T, Instant)>);

impl<T> Default for Lasting<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Copy> Lasting<T> {
    pub(crate) fn begin(&mut self, fault: T, length: Duration) {
        self.0 = Some((fault, Instant::now() + length));
    }

    pub(crate) fn get(&self) -> Option<T> {
        self.0.filter(|(_, end)| Instant::now() < *end).map(|(fault, _)| fault)
    }
}
