//! Rules as the proxy keeps them, and what they do to a request.

use tokio::sync::watch;

use super::Request;

pub(super) type Filter = Box<dyn FnMut(&Request) -> bool + Send>;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Action {
    Fail(u16),
    Disconnect,
    Hold,
    Silence,
    Expire,
}

/// How a rule ended, which decides whether the requests that it holds are forwarded.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Ending {
    Release,
    Discard,
}

#[derive(Debug, Default)]
pub(super) struct Status {
    pub(super) hits: usize,
    pub(super) first: Option<Request>,
    ending: Option<Ending>,
}

/// Connects a rule's handle to the requests that the rule caught.
#[derive(Clone, Debug, Default)]
pub(super) struct RuleState(pub(super) watch::Sender<Status>);

impl RuleState {
    pub(super) fn reach(&self, request: &Request) {
        self.0.send_modify(|status| {
            status.hits += 1;
            status.first.get_or_insert_with(|| request.clone());
        });
    }

    /// Waits for the rule to end.
    pub(super) async fn ending(&self) -> Ending {
        self.wait(|status| status.ending).await
    }

    pub(super) fn end(&self, ending: Ending) {
        self.0.send_modify(|status| status.ending = status.ending.or(Some(ending)));
    }

    pub(super) async fn wait<T>(&self, read: impl Fn(&Status) -> Option<T>) -> T {
        let mut status = self.0.subscribe();
        loop {
            if let Some(value) = read(&status.borrow_and_update()) {
                return value;
            }
            // Cannot fail while `self` holds a sender.
            let _ = status.changed().await;
        }
    }
}

/// What a rule does to a request that it caught.
#[derive(Clone)]
pub(super) struct Fault {
    pub(super) action: Action,
    pub(super) after_forwarding: bool,
    pub(super) rule_state: RuleState,
}

/// A rule as the proxy keeps it.
pub(super) struct Matcher {
    pub(super) filter: Filter,
    pub(super) skip: usize,
    pub(super) remaining: usize,
    pub(super) fault: Fault,
}

impl Matcher {
    pub(super) fn is_live(&self) -> bool {
        self.remaining > 0 && self.fault.rule_state.0.borrow().ending.is_none()
    }

    /// Whether the rule catches `request`, which then counts against its limit.
    pub(super) fn catches(&mut self, request: &Request) -> bool {
        if self.remaining == 0 || !(self.filter)(request) {
            return false;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        self.remaining -= 1;
        true
    }
}
