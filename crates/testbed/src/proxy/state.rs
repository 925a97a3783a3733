//! What the proxy's thread shares with the test: rules, open watches and the record.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{
    Request, Verb,
    fault::{Action, Fault, Matcher},
    stream::Interrupt,
};

/// A recorded request, which gains its status codes later.
pub(super) type Record = Arc<Mutex<Request>>;

/// One lock covers everything, so a new rule finds each watch either open or yet to arrive.
#[derive(Default)]
pub(super) struct State(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    rules: Vec<Matcher>,
    watches: Vec<(Record, UnboundedSender<Interrupt>)>,
    records: Vec<Record>,
}

/// What the proxy has recorded and decided for a request.
pub(super) struct Admission {
    pub(super) record: Record,
    pub(super) fault: Option<Fault>,
    /// Present for a watch, which counts as open until this is dropped.
    pub(super) interrupts: Option<UnboundedReceiver<Interrupt>>,
}

impl State {
    pub(super) fn admit(&self, request: Request) -> Admission {
        let mut inner = self.0.lock();
        inner.rules.retain(Matcher::is_live);
        let fault = inner
            .rules
            .iter_mut()
            .find_map(|rule| rule.catches(&request).then(|| rule.fault.clone()));

        let is_watch = request.verb == Verb::Watch;
        let record = Arc::new(Mutex::new(request));
        inner.records.push(record.clone());
        let interrupts = is_watch.then(|| {
            let (sender, receiver) = unbounded_channel();
            inner.forget_closed_watches();
            inner.watches.push((record.clone(), sender));
            receiver
        });
        Admission { record, fault, interrupts }
    }

    pub(super) fn add(&self, mut rule: Matcher) {
        let mut inner = self.0.lock();
        if rule.fault.action == Action::Silence {
            let rule_state = rule.fault.rule_state.clone();
            let catch = |it: &Request| rule.catches(it).then(|| rule_state.reach(it)).is_some();
            inner.interrupt_watches(catch, &Interrupt::Silence(rule_state.clone()));
        }
        inner.rules.push(rule);
    }

    pub(super) fn interrupt_watches(
        &self,
        filter: impl FnMut(&Request) -> bool,
        interrupt: &Interrupt,
    ) -> usize {
        self.0.lock().interrupt_watches(filter, interrupt)
    }

    pub(super) fn records(&self) -> Vec<Record> {
        self.0.lock().records.clone()
    }

    pub(super) fn clear_records(&self) {
        self.0.lock().records.clear();
    }
}

impl Inner {
    fn interrupt_watches(
        &mut self,
        mut filter: impl FnMut(&Request) -> bool,
        interrupt: &Interrupt,
    ) -> usize {
        self.forget_closed_watches();
        self.watches
            .iter()
            .filter(|(record, _)| filter(&record.lock()))
            .filter(|(_, watch)| watch.send(interrupt.clone()).is_ok())
            .count()
    }

    fn forget_closed_watches(&mut self) {
        self.watches.retain(|(_, watch)| !watch.is_closed());
    }
}
