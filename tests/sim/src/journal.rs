//! Hands all that happens to the checker, and writes the trace.

use std::{fmt, io::Write};

use joiner_checker::{Checker, Entry, Fact, Kind, Object, Violation};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde_json::{Map, Value};
use tokio::sync::Notify;

use crate::{
    api::{Change, Observer, Request, Verb},
    time::now,
};

/// Where a trace goes.
pub type Trace = Box<dyn Write + Send>;

/// The name of each of Joiner's processes starts with this.
const JOINER: &str = "joiner";

/// Take its lock last: the store and the cloud call it with theirs held.
pub(crate) struct Journal {
    state: Mutex<State>,
    broken: Notify,
}

struct State {
    checker: Checker,
    revision: u64,
    trace: Option<Trace>,
    /// The first broken rule. Nothing is checked after it.
    violation: Option<Violation>,
}

impl Journal {
    pub(crate) fn new(checker: Checker, trace: Option<Trace>) -> Self {
        let state = State { checker, revision: 0, trace, violation: None };
        Self { state: Mutex::new(state), broken: Notify::new() }
    }

    pub(crate) fn checker(&self) -> MappedMutexGuard<'_, Checker> {
        MutexGuard::map(self.state.lock(), |it| &mut it.checker)
    }

    pub(crate) fn trace(&self, line: fmt::Arguments<'_>) {
        let state = &mut *self.state.lock();
        // A reader such as `head` may have seen enough.
        if state.trace.as_mut().is_some_and(|out| writeln!(out, "{:.3} {line}", now()).is_err()) {
            state.trace = None;
        }
    }

    pub(crate) fn record(&self, fact: Fact) {
        if !matches!(fact, Fact::Changed { .. }) {
            self.trace(format_args!("{fact:?}"));
        }
        let mut state = self.state.lock();
        let entry = Entry { revision: state.revision, at: now(), fact };
        if state.violation.is_none()
            && let Err(violation) = state.checker.check(entry)
        {
            drop(state);
            self.fail(violation);
        }
    }

    pub(crate) fn input(&self, what: impl Into<String>) {
        self.record(Fact::Input { what: what.into() });
    }

    pub(crate) fn fail(&self, violation: Violation) {
        self.state.lock().violation.get_or_insert(violation);
        self.broken.notify_one();
    }

    /// Waits until a rule is broken.
    pub(crate) async fn violation(&self) -> Violation {
        loop {
            if let Some(violation) = self.state.lock().violation.clone() {
                return violation;
            }
            self.broken.notified().await;
        }
    }
}

impl Observer for Journal {
    fn changed(&self, change: &Change) {
        self.state.lock().revision = change.revision;
        self.trace(format_args!("{change}"));
        let (object, pod) = (change.object.clone(), || change.object.name().to_owned());
        let Some(kind) = Kind::ALL.into_iter().find(|it| change.is(it.plural())) else { return };
        match (kind, change.verb) {
            (Kind::Pod, Verb::Delete) if change.by.starts_with(JOINER) => {
                self.record(Fact::PodDeleted { pod: pod() })
            }
            (Kind::Pod, Verb::Evict) => self.record(Fact::PodEvicted { pod: pod() }),
            _ => {}
        }
        self.record(Fact::Changed { kind, object, is_gone: change.is_gone });
    }

    fn unchanged(&self, by: &str, request: &Request, code: u16) {
        self.trace(format_args!("{by} {request} -> {code}"));
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { by, verb, resource, object, .. } = self;
        write!(f, "{by} {verb:?} {}/{} ", resource.plural, object.name())?;
        match &self.before {
            _ if self.is_gone => f.write_str("gone"),
            Some(before) => difference(before, object).fmt(f),
            None => object.fmt(f),
        }
    }
}

/// The merge patch that turns `before` into `after`.
pub(crate) fn difference(before: &Value, after: &Value) -> Value {
    let (Some(old), Some(new)) = (before.as_object(), after.as_object()) else {
        return after.clone();
    };
    let changed = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
    let changed = changed.map(|(key, value)| (key.clone(), difference(&before[key], value)));
    let removed =
        old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    changed.chain(removed).collect::<Map<_, _>>().into()
}
