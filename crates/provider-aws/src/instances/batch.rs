//! Joins the requests of callers that come at about the same time.

use std::{collections::BTreeSet, num::NonZeroU32, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, WeakShared},
};
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;

/// The most values that one filter of EC2 takes.
const MAX_KEYS: usize = 200;
const WINDOW: Duration = Duration::from_millis(20);
/// After so many batches in quick succession, one begins each second, and so they grow.
const BURST: NonZeroU32 = NonZeroU32::MIN.saturating_add(29);

/// The keys of a batch, until it begins.
type Keys = Arc<Mutex<Option<BTreeSet<String>>>>;

struct Open<T> {
    group: String,
    keys: Keys,
    /// Weak, so that a batch that nobody waits for any more is never sent.
    reply: WeakShared<BoxFuture<'static, T>>,
}

pub(super) struct Batches<T> {
    open: Mutex<Vec<Open<T>>>,
    pace: Arc<DefaultDirectRateLimiter>,
}

impl<T> Default for Batches<T> {
    fn default() -> Self {
        let quota = Quota::per_second(NonZeroU32::MIN).allow_burst(BURST);
        Self { open: Mutex::default(), pace: Arc::new(RateLimiter::direct(quota)) }
    }
}

impl<T: Clone + Send + Sync + 'static> Batches<T> {
    /// The reply to a batch that has `key` and other keys of its `group`, and that begins after now.
    pub(super) async fn join<F: Future<Output = T> + Send + 'static>(
        &self,
        group: &str,
        key: &str,
        send: impl FnOnce(BTreeSet<String>) -> F + Send + 'static,
    ) -> T {
        let reply = {
            let mut open = self.open.lock();
            open.retain(|it| it.keys.lock().is_some() && it.reply.upgrade().is_some());
            let joined = open.iter().filter(|it| it.group == group).find_map(|it| {
                let reply = it.reply.upgrade()?;
                it.keys.lock().as_mut().filter(|it| it.len() < MAX_KEYS)?.insert(key.into());
                Some(reply)
            });
            joined.unwrap_or_else(|| {
                let keys = Arc::new(Mutex::new(Some(BTreeSet::from([key.to_owned()]))));
                let (pace, taken) = (self.pace.clone(), keys.clone());
                let batch = async move {
                    tokio::time::sleep(WINDOW).await;
                    pace.until_ready().await;
                    let keys = taken.lock().take().unwrap_or_default();
                    send(keys).await
                };
                let reply = batch.boxed().shared();
                open.extend(reply.downgrade().map(|reply| Open {
                    group: group.into(),
                    keys,
                    reply,
                }));
                reply
            })
        };
        reply.await
    }
}

#[tokio::test]
async fn a_batch_has_one_group_and_outlives_its_first_caller() {
    let batches = Batches::default();
    let join = async |group, key: usize| {
        batches.join(group, &key.to_string(), |keys| async move { keys.len() }).await
    };
    let many = futures::future::join_all((0..=MAX_KEYS).map(|key| join("a", key)));
    let (many, other) = tokio::join!(many, join("b", 0));
    assert_eq!((many[0], many[MAX_KEYS], other), (MAX_KEYS, 1, 1));

    assert_eq!(join("a", 0).now_or_never(), None);
    let (mut first, mut second) = (Box::pin(join("a", 1)), Box::pin(join("a", 2)));
    assert_eq!(((&mut first).now_or_never(), (&mut second).now_or_never()), (None, None));
    drop(first);
    assert_eq!(second.await, 2);
}
