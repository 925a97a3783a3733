//! Shares a limited number of provider calls fairly, so that calls that hang delay only their own kind.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::hash::HashMap;

/// One in this many slots is kept for the queues that hold none.
const SPARE_SHARE: usize = 8;

/// A number of slots, with a queue for each name that waits for one. `None` has no limit.
#[derive(Clone, Default)]
pub(super) struct Slots(Option<Arc<Mutex<State>>>);

struct State {
    free: usize,
    spare: usize,
    held: HashMap<String, usize>,
    /// The queue that was served last is at the back.
    queues: VecDeque<(String, VecDeque<oneshot::Sender<Slot>>)>,
}

/// The right to make one call. Dropping it frees the slot. The default is one without a limit.
#[derive(Default)]
#[must_use]
pub(crate) struct Slot {
    slots: Slots,
    queue: String,
}

impl Slots {
    pub(super) fn new(limit: Option<usize>) -> Self {
        Self(limit.map(|limit| {
            let (free, spare) = (limit.max(1), limit.div_ceil(SPARE_SHARE));
            Arc::new(Mutex::new(State {
                free,
                spare,
                held: HashMap::default(),
                queues: VecDeque::new(),
            }))
        }))
    }

    /// Waits in `queue` for a slot. A wait that is cancelled costs no slot.
    pub(super) async fn reserve(&self, queue: &str) -> Slot {
        let Some(state) = &self.0 else { return Slot::default() };
        let slot = state.lock().enqueue(queue);
        self.hand_out();
        // A sender is dropped unused only after its receiver.
        slot.await.unwrap_or_default()
    }

    /// How many wait in `queue`.
    pub(super) fn waiting(&self, queue: &str) -> usize {
        let Some(state) = &self.0 else { return 0 };
        let state = state.lock();
        let waiters = state.queues.iter().filter(|(name, _)| name == queue).flat_map(|(_, it)| it);
        waiters.filter(|waiter| !waiter.is_closed()).count()
    }

    fn hand_out(&self) {
        let Some(state) = &self.0 else { return };
        loop {
            // The lock is released before sending, because a slot that nobody takes frees itself.
            let Some((queue, waiter)) = state.lock().grant() else { return };
            drop(waiter.send(Slot { slots: self.clone(), queue }));
        }
    }
}

impl State {
    fn enqueue(&mut self, queue: &str) -> oneshot::Receiver<Slot> {
        let (waiter, slot) = oneshot::channel();
        match self.queues.iter_mut().find(|(name, _)| name == queue) {
            Some((_, waiters)) => waiters.push_back(waiter),
            None => self.queues.push_back((queue.into(), [waiter].into())),
        }
        slot
    }

    /// Gives a slot to the queue that holds the fewest. Queues that hold as many take turns.
    fn grant(&mut self) -> Option<(String, oneshot::Sender<Slot>)> {
        self.queues.retain_mut(|(_, waiters)| {
            while waiters.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
            !waiters.is_empty()
        });
        let held = self.queues.iter().map(|(name, _)| self.held.get(name).copied().unwrap_or(0));
        let (at, held) = held.enumerate().min_by_key(|(_, held)| *held)?;
        if self.free <= if held == 0 { 0 } else { self.spare } {
            return None;
        }
        let (name, mut waiters) = self.queues.remove(at)?;
        let waiter = waiters.pop_front()?;
        self.queues.push_back((name.clone(), waiters));
        self.free -= 1;
        self.held.insert(name.clone(), held + 1);
        Some((name, waiter))
    }

    fn release(&mut self, queue: &str) {
        self.free += 1;
        if let Some((name, held @ 2..)) = self.held.remove_entry(queue) {
            self.held.insert(name, held - 1);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(state) = &self.slots.0 {
            state.lock().release(&self.queue);
            self.slots.hand_out();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::join_all};

    use super::*;

    /// Takes every slot that `queue` can get without waiting.
    fn take_all(slots: &Slots, queue: &str) -> Vec<Slot> {
        std::iter::from_fn(|| slots.reserve(queue).now_or_never()).collect()
    }

    #[test]
    fn one_queue_never_holds_all_slots_and_a_cancelled_wait_costs_none() {
        let slots = Slots::new(Some(16));
        let held = ["a", "b", "c", "d"].map(|queue| take_all(&slots, queue));
        assert_eq!(held.each_ref().map(Vec::len), [14, 1, 1, 0]);
        drop(held);
        assert_eq!(take_all(&slots, "d").len(), 14);
        for (limit, alone) in [(0, 1), (1, 1), (2, 1), (9, 7)] {
            assert_eq!(take_all(&Slots::new(Some(limit)), "a").len(), alone, "{limit}");
        }
    }

    #[tokio::test]
    async fn queues_take_turns_however_long_they_are() {
        let (slots, order) = (Slots::new(Some(1)), Mutex::new(String::new()));
        let call = async |queue: &str| {
            let _slot = slots.reserve(queue).await;
            order.lock().push_str(queue);
            tokio::task::yield_now().await;
        };
        join_all(["a", "a", "a", "a", "b", "b", "c"].map(call)).await;
        assert_eq!(*order.lock(), "aabcaba");
    }
}
