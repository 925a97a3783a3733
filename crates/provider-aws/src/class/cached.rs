//! Answers that are kept for a while, so that launches and idle classes cost few calls.

use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::Problem;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_mins(2);
/// An answer is forgotten once nobody has asked for it for this long after it expired.
const FORGOTTEN: Duration = Duration::from_mins(30);

pub(crate) struct Cached<K, V>(Mutex<HashMap<K, Arc<Slot<V>>>>);

struct Slot<V> {
    held: Mutex<Option<Held<V>>>,
    loading: tokio::sync::Mutex<()>,
}

struct Held<V> {
    answer: Result<V, Problem>,
    expires: Instant,
    /// The pause after the next failure.
    retry: Duration,
}

impl<K, V> Default for Cached<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V> Held<V> {
    fn is_fresh(&self) -> bool {
        self.expires > Instant::now()
    }
}

impl<V: Clone> Slot<V> {
    async fn get(
        &self,
        load: impl Future<Output = Result<(V, Duration), Problem>>,
    ) -> Result<V, Problem> {
        let is_loading = self.loading.try_lock().is_err();
        if let Some(answer) = self.answer(|it| it.is_fresh() || is_loading && it.answer.is_ok()) {
            return answer;
        }
        let _turn = self.loading.lock().await;
        match self.answer(Held::is_fresh) {
            Some(answer) => answer,
            None => self.store(load.await),
        }
    }

    fn answer(&self, is_usable: impl Fn(&Held<V>) -> bool) -> Option<Result<V, Problem>> {
        self.held.lock().as_ref().filter(|it| is_usable(it)).map(|it| it.answer.clone())
    }

    fn store(&self, loaded: Result<(V, Duration), Problem>) -> Result<V, Problem> {
        let mut held = self.held.lock();
        let pause = held.as_ref().map_or(FIRST_RETRY, |it| it.retry);
        let longer = LAST_RETRY.min(pause * 2);
        let (answer, lifetime, retry) = match (loaded, held.take().map(|it| it.answer)) {
            (Ok((value, lifetime)), _) => (Ok(value), lifetime, FIRST_RETRY),
            (Err(problem @ (Problem::Aws(_) | Problem::Unknown(_))), Some(Ok(old))) => {
                tracing::warn!("the last answer stays in use, because {problem}");
                (Ok(old), pause, longer)
            }
            (Err(problem), _) => (Err(problem), pause, longer),
        };
        // An interval from a flag may be too long to add to an instant.
        let expires = Instant::now() + lifetime.min(Duration::from_hours(24 * 365));
        *held = Some(Held { answer: answer.clone(), expires, retry });
        answer
    }
}

impl<K: Hash + Eq + Clone, V: Clone> Cached<K, V> {
    /// The answer for `key`. `load` gives a new one and its lifetime, and runs for one caller at a
    /// time. Meanwhile, and if it fails, the last answer is used.
    pub(crate) async fn get(
        &self,
        key: &K,
        load: impl Future<Output = Result<(V, Duration), Problem>>,
    ) -> Result<V, Problem> {
        self.slot(key).get(load).await
    }

    /// Like [`get`](Self::get), for a slow `load`. Only the first is waited for, and later ones run
    /// in a task of their own.
    pub(crate) async fn get_at_once(
        &self,
        key: &K,
        load: impl Future<Output = Result<(V, Duration), Problem>> + Send + 'static,
    ) -> Result<V, Problem>
    where
        V: Send + 'static,
    {
        let slot = self.slot(key);
        let Some(answer) = slot.answer(|_| true) else { return slot.get(load).await };
        if slot.answer(Held::is_fresh).is_none() && slot.loading.try_lock().is_ok() {
            tokio::spawn(async move { slot.get(load).await });
        }
        answer
    }

    fn slot(&self, key: &K) -> Arc<Slot<V>> {
        let (mut slots, now) = (self.0.lock(), Instant::now());
        let is_recent = |it: &Held<V>| it.expires + FORGOTTEN > now;
        slots.retain(|held, it| held == key || it.held.lock().as_ref().is_none_or(is_recent));
        let new =
            || Arc::new(Slot { held: Mutex::new(None), loading: tokio::sync::Mutex::new(()) });
        slots.entry(key.clone()).or_insert_with(new).clone()
    }

    /// Shows `visit` each answer that is held, which it may correct.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&mut V)) {
        for slot in self.0.lock().values() {
            if let Some(Held { answer: Ok(value), .. }) = &mut *slot.held.lock() {
                visit(value);
            }
        }
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

#[cfg(test)]
#[tokio::test]
async fn only_a_failure_that_may_pass_keeps_the_last_answer() {
    let cached = Cached::<(), u8>::default();
    let get = |loaded| cached.get(&(), std::future::ready(loaded));
    let (outage, gone) = (Problem::Unknown("outage".into()), Problem::unusable("Gone", "gone"));
    assert_eq!(get(Ok((1, Duration::ZERO))).await, Ok(1));
    assert_eq!(get(Ok((2, Duration::ZERO))).await, Ok(2));
    assert_eq!(get(Err(outage)).await, Ok(2));
    cached.clear();
    assert_eq!(get(Ok((3, Duration::ZERO))).await, Ok(3));
    assert_eq!(get(Err(gone.clone())).await, Err(gone));
    cached.clear();
    assert_eq!(get(Ok((4, Duration::MAX))).await, Ok(4));
    assert_eq!(get(Ok((5, Duration::MAX))).await, Ok(4));
}

#[cfg(test)]
#[tokio::test]
async fn a_slow_load_holds_up_only_the_first_caller() {
    let (cached, (send, receive)) = (Cached::<(), u8>::default(), tokio::sync::oneshot::channel());
    assert_eq!(cached.get_at_once(&(), async { Ok((1, Duration::ZERO)) }).await, Ok(1));
    let slow = async { Ok((receive.await.unwrap(), Duration::MAX)) };
    assert_eq!(cached.get_at_once(&(), slow).await, Ok(1));
    tokio::task::yield_now().await;
    assert_eq!(cached.get_at_once(&(), std::future::pending()).await, Ok(1));
    send.send(2).unwrap();
    testbed::eventually("the new answer", Duration::from_mins(1), async || {
        cached.get_at_once(&(), std::future::pending()).await == Ok(2)
    })
    .await
    .unwrap();
}
