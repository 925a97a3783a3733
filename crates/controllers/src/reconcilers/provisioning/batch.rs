//! Delays a round briefly, so that pods that become pending together are planned together.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use crate::Settings;

#[derive(Default)]
pub(super) struct Batcher {
    window: Mutex<Option<Window>>,
    opened: Notify,
}

#[derive(Clone, Copy)]
struct Window {
    first: Instant,
    last: Instant,
}

impl Batcher {
    /// Asks for a round, without delaying one that is already due.
    pub(super) fn open(&self) {
        let now = Instant::now();
        self.window.lock().get_or_insert(Window { first: now, last: now });
        self.opened.notify_one();
    }

    /// Asks for a round, and restarts the idle timer.
    pub(super) fn extend(&self) {
        self.open();
        self.window.lock().iter_mut().for_each(|window| window.last = Instant::now());
    }

    /// Waits until a window closes. One opens by itself after `pause`.
    pub(super) async fn next(&self, pause: Option<Duration>, settings: &Settings) {
        while self.window.lock().is_none() {
            if timeout(pause.unwrap_or(Duration::MAX), self.opened.notified()).await.is_err() {
                self.open();
            }
        }
        let day = Duration::from_hours(24);
        let end = |window: Window| {
            (window.last + settings.batch_idle.min(day))
                .min(window.first + settings.batch_max.min(day))
        };
        loop {
            let closes = self.window.lock().map(end).filter(|closes| *closes > Instant::now());
            let Some(closes) = closes else { break };
            sleep_until(closes).await;
        }
        *self.window.lock() = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_window_closes_when_it_falls_idle_or_grows_old() {
        for (pods, millis) in [(1, 1000), (4, 2500), (100, 10_000)] {
            let (batcher, settings, start) =
                (Batcher::default(), Settings::default(), Instant::now());
            let arrive = async {
                for _ in 0..pods {
                    batcher.extend();
                    tokio::time::sleep(Duration::from_millis(500)).await;
                }
                std::future::pending().await
            };
            tokio::select! {
                biased;
                () = batcher.next(None, &settings) => assert_eq!(start.elapsed().as_millis(), millis),
                () = arrive => {}
            }
        }
    }
}
