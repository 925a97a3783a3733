//! Kubernetes Events: cut to size, merged and rate-limited. Publishing never waits.

use std::{convert::Infallible, num::NonZeroU32, sync::Arc, time::Duration};

use cluster_state::{Kind, Object, ResourceType};
use governor::Quota;
use jiff::Timestamp;
use kube::api::Patch;
use lifecycle_api::{Claim, Node, Pod, Pool};
use lifecycle_core::{Meta, text::one_line};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::Instant};

use super::{Api, RateLimit, Target};
use crate::{Error, clock, hash::HashMap};

const MAX_MESSAGE_BYTES: usize = 1000;
/// Repeats within this time only raise the count that the next write carries.
const QUIET_PERIOD: Duration = Duration::from_mins(2);
/// After this long without a write, a repeat starts a new Event.
const SERIES_LIFE: Duration = Duration::from_mins(10);
const PER_SECOND: NonZeroU32 = NonZeroU32::new(10).unwrap();
const BURST: NonZeroU32 = NonZeroU32::new(100).unwrap();

/// What an event can be about.
pub(crate) trait Subject {
    fn identify(&self) -> (Kind, &Meta);
}

impl Subject for Claim {
    fn identify(&self) -> (Kind, &Meta) {
        (Kind::Claim(self.version), &self.meta)
    }
}

impl Subject for Pool {
    fn identify(&self) -> (Kind, &Meta) {
        (Kind::Pool(self.version), &self.meta)
    }
}

impl Subject for Node {
    fn identify(&self) -> (Kind, &Meta) {
        (Kind::Node, &self.meta)
    }
}

impl Subject for Pod {
    fn identify(&self) -> (Kind, &Meta) {
        (Kind::Pod, &self.meta)
    }
}

impl Subject for Object {
    fn identify(&self) -> (Kind, &Meta) {
        (self.kind(), self.meta())
    }
}

impl<T: Subject> Subject for Arc<T> {
    fn identify(&self) -> (Kind, &Meta) {
        T::identify(self)
    }
}

pub(crate) struct Event {
    kind: Kind,
    namespace: String,
    name: String,
    uid: String,
    is_warning: bool,
    pub(crate) reason: &'static str,
    pub(crate) message: String,
    topic: String,
}

impl Event {
    pub(crate) fn normal(
        subject: &impl Subject,
        reason: &'static str,
        text: impl ToString,
    ) -> Self {
        let (kind, meta) = subject.identify();
        let [namespace, name, uid] = [&meta.namespace, &meta.name, &meta.uid].map(String::clone);
        let (message, topic) = (text.to_string(), String::new());
        Self { kind, namespace, name, uid, is_warning: false, reason, message, topic }
    }

    pub(crate) fn warning(
        subject: &impl Subject,
        reason: &'static str,
        text: impl ToString,
    ) -> Self {
        Self { is_warning: true, ..Self::normal(subject, reason, text) }
    }

    /// Keeps the event from being merged with others of its subject and reason but another topic.
    pub(crate) fn about(self, topic: &str) -> Self {
        Self { topic: topic.into(), ..self }
    }
}

#[derive(Clone)]
pub(crate) struct Events(Option<Arc<Shared>>);

struct Shared {
    series: Mutex<Recent>,
    /// Normal events and warnings have separate limits, so that normal ones cannot suppress a warning.
    limits: [RateLimit; 2],
    outbox: mpsc::Sender<Write>,
    inbox: tokio::sync::Mutex<mpsc::Receiver<Write>>,
}

struct Recent {
    series: HashMap<(String, &'static str, String), Series>,
    pruned: Instant,
}

struct Series {
    name: String,
    count: i32,
    first: Timestamp,
    written: Instant,
}

struct Write {
    meta: Meta,
    body: Value,
    is_repeat: bool,
}

impl Default for Events {
    fn default() -> Self {
        let (outbox, inbox) = mpsc::channel(4 * BURST.get() as usize);
        let limit = || RateLimit::new(Quota::per_second(PER_SECOND).allow_burst(BURST));
        let series = Mutex::new(Recent { series: HashMap::default(), pruned: Instant::now() });
        let limits = [limit(), limit()];
        Self(Some(Arc::new(Shared { series, limits, outbox, inbox: inbox.into() })))
    }
}

impl Events {
    /// Drops every event, for a dry run beside controllers whose events are sent.
    pub(crate) const DISCARD: Self = Self(None);

    pub(crate) fn publish(&self, event: Event) {
        let Some(shared) = &self.0 else { return };
        let Event { kind, namespace, name, uid, is_warning, reason, message, topic } = event;
        let mut recent = shared.series.lock();
        if recent.pruned.elapsed() > QUIET_PERIOD {
            recent.series.retain(|_, series| series.written.elapsed() < SERIES_LIFE);
            recent.pruned = Instant::now();
        }
        let key = (uid.clone(), reason, topic);
        let known = recent.series.get_mut(&key).map(|series| {
            series.count = series.count.saturating_add(1);
            series.written.elapsed()
        });
        if known.is_some_and(|quiet| quiet < QUIET_PERIOD)
            || !shared.limits[usize::from(is_warning)].admits()
        {
            return;
        }
        let now = clock::now();
        let series = recent.series.entry(key).or_insert_with(|| {
            let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
            let name = format!("{stem}.{:016x}", fastrand::u64(..));
            Series { name, count: 1, first: now, written: Instant::now() }
        });
        series.written = Instant::now();

        let (resource, message) = (kind.resource_type(), one_line(&message, MAX_MESSAGE_BYTES));
        if is_warning {
            tracing::warn!(kind = resource.kind, object = name, reason, "{message}");
        }
        let mut meta = Meta::named(&series.name);
        meta.namespace = if namespace.is_empty() { "default" } else { &namespace }.into();
        let body = json!({
            "metadata": {"name": meta.name},
            "involvedObject": {
                "apiVersion": resource.api_version,
                "kind": resource.kind,
                "namespace": namespace,
                "name": name,
                "uid": uid,
            },
            "type": if is_warning { "Warning" } else { "Normal" },
            "reason": reason,
            "message": message,
            "source": {"component": "karpenter"},
            "count": series.count,
            "firstTimestamp": series.first,
            "lastTimestamp": now,
        });
        // Nothing depends on an event, so it is dropped if the outbox is full.
        let _ = shared.outbox.try_send(Write { meta, body, is_repeat: known.is_some() });
    }

    /// Sends what is published, one request at a time.
    pub(super) async fn send(&self, api: &Api) -> Infallible {
        let resource = ResourceType::new("v1", "Event", "events");
        let Some(shared) = &self.0 else { return std::future::pending().await };
        let mut inbox = shared.inbox.lock().await;
        while let Some(Write { meta, body, is_repeat }) = inbox.recv().await {
            let target = Target::new(&resource, &meta);
            let merged = if is_repeat {
                Some(api.patch(target, &Patch::Merge(body.clone())).await)
            } else {
                None
            };
            let outcome = match merged {
                Some(Err(error)) if error.code() == Some(404) => api.create(target, &body).await,
                Some(outcome) => outcome,
                None => api.create(target, &body).await,
            };
            match outcome {
                Ok(_) | Err(Error::DryRun) => {}
                Err(error) => tracing::warn!("{error}"),
            }
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn repeats_merge_into_one_event_with_the_newest_text() {
        let (events, node) = (Events::default(), Node::default());
        let mut inbox = events.0.as_ref().unwrap().inbox.lock().await;
        for text in ["first", "second"] {
            events.publish(Event::warning(&node, "Failed", text));
        }
        tokio::time::advance(QUIET_PERIOD).await;
        events.publish(Event::warning(&node, "Failed", "x".repeat(5000)));

        let (first, repeat) = (inbox.try_recv().unwrap(), inbox.try_recv().unwrap());
        assert!(inbox.is_empty());
        assert_eq!((first.is_repeat, &first.body["message"]), (false, &json!("first")));
        assert_eq!(
            (repeat.is_repeat, &repeat.meta, &repeat.body["count"]),
            (true, &first.meta, &json!(3))
        );
        assert_eq!(repeat.body["message"].as_str().unwrap().len(), MAX_MESSAGE_BYTES + 3);
    }
}
