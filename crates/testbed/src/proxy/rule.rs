//! Rules, and the handles through which a test controls them.

use std::{fmt, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    Request,
    fault::{Action, Ending, Fault, Filter, Matcher, RuleState},
    state::State,
    stream::Interrupt,
};
use crate::{Error, Result};

const REACH_TIMEOUT: Duration = Duration::from_secs(60);

/// A rule that still needs its action; see [`Proxy::on`](super::Proxy::on).
///
/// By default a rule acts on every match, before the API server sees it.
#[must_use = "a rule needs an action, such as `fail` or `hold`"]
pub struct RuleBuilder {
    state: Arc<State>,
    filter: Filter,
    skip: usize,
    times: usize,
    after_forwarding: bool,
}

impl RuleBuilder {
    pub(super) fn new(state: Arc<State>, filter: Filter) -> Self {
        Self { state, filter, skip: 0, times: usize::MAX, after_forwarding: false }
    }

    /// Acts on one match only.
    pub fn once(self) -> Self {
        self.times(1)
    }

    /// Acts on at most `times` matches.
    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    /// Lets the first `skip` matches pass.
    pub fn skip(self, skip: usize) -> Self {
        Self { skip, ..self }
    }

    /// Acts after the API server has handled the request, and before the caller hears of it.
    pub fn after_forwarding(self) -> Self {
        Self { after_forwarding: true, ..self }
    }

    /// Replies with `code` and a `Status` body. A number that is no HTTP status becomes 500.
    pub fn fail(self, code: u16) -> Rule {
        self.install(Action::Fail(code))
    }

    /// Closes the connection without a reply.
    pub fn disconnect(self) -> Rule {
        self.install(Action::Disconnect)
    }

    /// Keeps requests waiting until they are released or discarded.
    pub fn hold(self) -> Hold {
        Hold(self.install(Action::Hold))
    }

    /// Stops forwarding without closing the connection, also on matching watches already open.
    ///
    /// When the handle is dropped, traffic resumes for the callers that are still connected.
    pub fn silence(self) -> Rule {
        self.install(Action::Silence)
    }

    /// Answers a watch with a 410 `ERROR` event, and any other request with a 410 status.
    pub fn expire(self) -> Rule {
        self.install(Action::Expire)
    }

    fn install(self, action: Action) -> Rule {
        let Self { state, filter, skip, times, after_forwarding } = self;
        let rule_state = RuleState::default();
        let fault = Fault { action, after_forwarding, rule_state: rule_state.clone() };
        state.add(Matcher { filter, skip, remaining: times, fault });
        Rule(rule_state)
    }
}

impl fmt::Debug for RuleBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RuleBuilder").finish_non_exhaustive()
    }
}

/// A rule in force. Dropping it ends the rule, even one that has matches left.
#[derive(Debug)]
#[must_use = "dropping the handle ends the rule"]
pub struct Rule(RuleState);

impl Rule {
    pub(super) fn silence_watches(state: &State, mut filter: impl FnMut(&Request) -> bool) -> Self {
        let rule_state = RuleState::default();
        let catch =
            |request: &Request| filter(request).then(|| rule_state.reach(request)).is_some();
        state.interrupt_watches(catch, &Interrupt::Silence(rule_state.clone()));
        Self(rule_state)
    }

    /// Waits up to a minute for the rule to act, and returns the first request it acted on.
    pub async fn reached(&self) -> Result<Request> {
        timeout(REACH_TIMEOUT, self.0.wait(|status| status.first.clone())).await.map_err(|_| {
            Error::Timeout {
                what: "a request to reach the proxy's rule".to_owned(),
                timeout: REACH_TIMEOUT,
                last: "none did; compare its filter with `Proxy::requests`".to_owned(),
            }
        })
    }

    /// How many requests the rule has acted on.
    pub fn hits(&self) -> usize {
        self.0.0.borrow().hits
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        self.0.end(Ending::Release);
    }
}

/// A rule that keeps requests waiting. Dropping it releases them.
#[derive(Debug)]
#[must_use = "dropping the handle ends the rule"]
pub struct Hold(Rule);

impl Hold {
    /// Waits up to a minute for a request to be held, and returns the first that was.
    pub async fn reached(&self) -> Result<Request> {
        self.0.reached().await
    }

    /// How many requests have been held.
    pub fn hits(&self) -> usize {
        self.0.hits()
    }

    /// Ends the rule and lets the held requests go on, even those whose callers have gone.
    pub fn release(self) {
        self.0.0.end(Ending::Release);
    }

    /// Ends the rule and closes the held requests' connections without a reply.
    pub fn discard(self) {
        self.0.0.end(Ending::Discard);
    }
}
