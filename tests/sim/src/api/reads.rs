//! Listings and watches.

use std::{borrow::Cow, io, ops::Bound, sync::Arc, time::Duration};

use futures::{Stream, stream};
use hyper::body::Bytes;
use joiner_checker::Object;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    time::{Instant, sleep, timeout_at},
};

use super::{
    ApiServer, Change, Refusal, Request, Store,
    store::{Table, key_of},
};

/// What a watch is sent: a change, or a fault.
#[derive(Debug, Clone)]
pub(crate) enum Notice {
    Changed(Arc<Change>),
    /// It sends nothing for this long.
    Stall(Duration),
    /// Its connection breaks.
    Cut,
    /// The server says that its version is too old.
    Expire,
}

fn too_old() -> Refusal {
    Refusal::new(410, "too old resource version")
}

fn line(what: &str, object: &Value) -> Bytes {
    let mut line = format!(r#"{{"type":"{what}","object":"#).into_bytes();
    // Writing JSON to memory cannot fail.
    let _ = serde_json::to_writer(&mut line, object);
    line.extend(b"}\n");
    line.into()
}

fn is_in(namespace: &str, object: &Value) -> bool {
    namespace.is_empty() || object.text("/metadata/namespace") == namespace
}

impl Table {
    /// The changes after `revision`, the oldest first.
    fn since(
        &self,
        revision: u64,
    ) -> Result<impl DoubleEndedIterator<Item = &Arc<Change>>, Refusal> {
        if revision < self.compacted {
            return Err(too_old());
        }
        Ok(self.log.range(self.log.partition_point(|it| it.revision <= revision)..))
    }
}

impl Store {
    pub(super) fn list(&self, request: &Request) -> Result<Vec<u8>, Refusal> {
        let table = self.table(&request.plural)?;
        let field = request.parameter("fieldSelector").map(|it| match it.split_once('=') {
            Some((path @ ("spec.nodeName" | "metadata.name" | "involvedObject.uid"), value)) => {
                Ok((format!("/{}", path.replace('.', "/")), value))
            }
            _ => Err(Refusal::not_modelled("such field selector")),
        });
        let field = field.transpose()?;
        // Every page shows the revision of the first.
        let token = request.parameter("continue").and_then(|it| it.split_once(':'));
        let is_exact = request.parameter("resourceVersionMatch") == Some("Exact");
        let asked =
            token.map(|it| it.0).or(request.parameter("resourceVersion").filter(|_| is_exact));
        let revision = asked.and_then(|it| it.parse().ok()).unwrap_or(self.revision);
        let mut objects = Cow::Borrowed(&table.objects);
        for change in table.since(revision)?.rev() {
            match &change.before {
                Some(before) => objects.to_mut().insert(key_of(before), before.clone()),
                None => objects.to_mut().remove(&key_of(&change.object)),
            };
        }
        let start = token.map_or(Bound::Unbounded, |it| Bound::Excluded(it.1));
        let mut rest = objects.range::<str, _>((start, Bound::Unbounded)).filter(|(_, it)| {
            is_in(&request.namespace, it)
                && field.as_ref().is_none_or(|(path, value)| it.text(path) == *value)
        });
        let limit = request.parameter("limit").and_then(|it| it.parse().ok()).unwrap_or(usize::MAX);
        let page: Vec<_> = rest.by_ref().take(limit).collect();
        let next = page.last().zip(rest.next()).map(|((key, _), _)| format!("{revision}:{key}"));
        let (resource, next) = (&table.resource, json!(next.unwrap_or_default()));
        let mut reply = format!(
            r#"{{"apiVersion":"{}","kind":"{}List","metadata":{{"resourceVersion":"{revision}","continue":{next}}},"items":"#,
            resource.api_version, resource.kind,
        )
        .into_bytes();
        let _ = serde_json::to_writer(&mut reply, &page.iter().map(|it| it.1).collect::<Vec<_>>());
        reply.push(b'}');
        Ok(reply)
    }
}

pub(super) struct Watch {
    server: ApiServer,
    request: Request,
    notices: UnboundedReceiver<Notice>,
    end: Instant,
    /// What it says instead of any change.
    refusal: Option<Refusal>,
    has_ended: bool,
}

impl Watch {
    /// Also returns the means to disturb it.
    pub(super) fn open(
        server: &ApiServer,
        request: Request,
    ) -> Result<(Self, UnboundedSender<Notice>), Refusal> {
        let (store, (sender, notices)) = (&mut *server.store(), unbounded_channel());
        let from = request.parameter("resourceVersion").and_then(|it| it.parse().ok());
        let (Some(from @ 1..), None) = (from, request.parameter("fieldSelector")) else {
            return Err(Refusal::not_modelled("watch with a selector or without a version"));
        };
        let missed = match request.parameter("sendInitialEvents") {
            // The testbed's etcd cannot serve these either.
            Some(_) => Err(Refusal::new(500, "streaming lists are not served")),
            None => store.table(&request.plural)?.since(from),
        };
        let resend = |change: &Arc<Change>| drop(sender.send(Notice::Changed(change.clone())));
        let refusal = missed.map(|it| it.for_each(resend)).err();
        store.subscribe(&request.plural, sender.clone());
        let seconds = request.parameter("timeoutSeconds").and_then(|it| it.parse().ok());
        let end = Instant::now() + Duration::from_secs(seconds.unwrap_or(1800));
        Ok((
            Self { server: server.clone(), request, notices, end, refusal, has_ended: false },
            sender,
        ))
    }

    pub(super) fn events(self) -> impl Stream<Item = io::Result<Bytes>> {
        stream::try_unfold(self, async |mut it| Ok(it.next().await?.map(|bytes| (bytes, it))))
    }

    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        while !self.has_ended {
            if let Some(refusal) = &self.refusal {
                self.has_ended = true;
                return Ok(Some(line("ERROR", &refusal.status())));
            }
            let was_idle = self.notices.is_empty();
            match timeout_at(self.end, self.notices.recv()).await.ok().flatten() {
                Some(Notice::Changed(change)) if is_in(&self.request.namespace, &change.object) => {
                    // So a watch may be slower or faster than a reply, and than another watch.
                    if was_idle {
                        sleep(Duration::from_millis(fastrand::u64(1..8))).await;
                    }
                    let what = match (&change.before, change.is_gone) {
                        (_, true) => "DELETED",
                        (Some(_), false) => "MODIFIED",
                        (None, false) => "ADDED",
                    };
                    return Ok(Some(
                        change.line.get_or_init(|| line(what, &change.object)).clone(),
                    ));
                }
                Some(Notice::Changed(_)) => {}
                Some(Notice::Stall(length)) => sleep(length).await,
                Some(Notice::Cut) => return Err(io::ErrorKind::ConnectionReset.into()),
                Some(Notice::Expire) => self.refusal = Some(too_old()),
                None => {
                    self.has_ended = true;
                    return Ok(self.bookmark());
                }
            }
        }
        Ok(None)
    }

    fn bookmark(&self) -> Option<Bytes> {
        let store = self.server.store();
        let resource = &store.table(&self.request.plural).ok()?.resource;
        let metadata = json!({"resourceVersion": store.revision.to_string()});
        let object = json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata});
        let is_due =
            self.request.parameter("allowWatchBookmarks").is_some() && self.notices.is_empty();
        is_due.then(|| line("BOOKMARK", &object))
    }
}
