//! Whether this process may act.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout_at},
};

/// The instant that the last renewal of the Leases covers.
#[derive(Default)]
pub(crate) struct HeldUntil {
    end: Mutex<Option<Instant>>,
    changed: Notify,
}

impl HeldUntil {
    /// A renewal wakes no task, because each looks again when the old end comes.
    pub(super) fn set(&self, end: Option<Instant>) {
        let is_renewal = self.end().is_some() == end.is_some();
        *self.end.lock() = end;
        if !is_renewal {
            self.changed.notify_waiters();
        }
    }

    /// `None` once it has passed.
    fn end(&self) -> Option<Instant> {
        self.end.lock().filter(|end| Instant::now() < *end)
    }

    /// Returns once the Leases may no longer be as `was_held` says.
    async fn changed(&self, was_held: bool) {
        let changed = self.changed.notified();
        match (self.end(), was_held) {
            (Some(end), true) => drop(timeout_at(end, changed).await),
            (None, false) => changed.await,
            _ => {}
        }
    }
}

#[derive(Clone)]
pub(crate) enum Leadership {
    Always,
    /// As an embedding host says. Dropping the sender ends the leadership.
    Host(watch::Receiver<bool>),
    /// It expires by the local clock, so a process that is cut off or paused stops without hearing
    /// from the API server.
    Leased(Arc<HeldUntil>),
}

impl Leadership {
    pub(crate) fn is_held(&self) -> bool {
        match self {
            Self::Always => true,
            Self::Host(says) => *says.borrow() && says.has_changed().is_ok(),
            Self::Leased(until) => until.end().is_some(),
        }
    }

    pub(crate) async fn gained(&mut self) {
        while !self.is_held() {
            self.changed(false).await;
        }
    }

    /// Looks at the clock each time that it is polled, not only when a timer fires.
    pub(crate) async fn lost(&mut self) {
        let probe = self.clone();
        let mut waiting = std::pin::pin!(async {
            while self.is_held() {
                self.changed(true).await;
            }
        });
        std::future::poll_fn(
            |cx| if probe.is_held() { waiting.as_mut().poll(cx) } else { ().into() },
        )
        .await;
    }

    /// Returns when the answer of `is_held` may differ from `was_held`.
    async fn changed(&mut self, was_held: bool) {
        let is_closed = match self {
            Self::Always => true,
            Self::Host(says) => says.changed().await.is_err() && !was_held,
            Self::Leased(until) => return until.changed(was_held).await,
        };
        if is_closed {
            std::future::pending::<()>().await;
        }
    }
}
