//! Keeps within EC2's default rate limits, which it counts for each action.

use std::{collections::HashMap, num::NonZeroU32, sync::Arc};

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

use super::Service;

/// Callers queue at the lock, so that they get their tokens in order.
type Bucket = Arc<tokio::sync::Mutex<DefaultDirectRateLimiter>>;

#[derive(Default)]
pub(super) struct Limits(Mutex<HashMap<&'static str, Bucket>>);

impl Limits {
    /// Waits until EC2 would take one more call of `action`.
    pub(super) async fn wait(&self, service: Service, action: &'static str) {
        if service == Service::Ec2 {
            let new = || Arc::new(RateLimiter::direct(quota(action)).into());
            let bucket = self.0.lock().entry(action).or_insert_with(new).clone();
            bucket.lock().await.until_ready().await;
        }
    }
}

fn quota(action: &str) -> Quota {
    let (burst, per_second) = match action {
        "TerminateInstances" => (100, 5),
        "CreateTags" => (100, 10),
        _ if action.starts_with("Describe") => (100, 20),
        _ => (50, 5),
    };
    let count = |it| NonZeroU32::new(it).unwrap_or(NonZeroU32::MIN);
    // Requests overtake each other on the way, so EC2's bucket must never be quite empty.
    Quota::per_second(count(per_second)).allow_burst(count(burst - per_second))
}
