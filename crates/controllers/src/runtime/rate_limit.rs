//! A limit on how often something is done.

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};

/// It follows tokio's clock, which a simulation pauses.
pub(crate) struct RateLimit(
    RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<std::time::Instant>>,
);

struct TokioClock;

impl Clock for TokioClock {
    type Instant = std::time::Instant;

    fn now(&self) -> Self::Instant {
        tokio::time::Instant::now().into_std()
    }
}

impl RateLimit {
    pub(crate) fn new(quota: Quota) -> Self {
        Self(RateLimiter::direct_with_clock(quota, TokioClock))
    }

    /// Whether the quota has room for one more, which then counts against it.
    pub(crate) fn admits(&self) -> bool {
        self.0.check().is_ok()
    }
}
