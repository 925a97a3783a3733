//! One client's way to the server: its delays, its faults, and the meaning of each request.

use std::{io, sync::Arc, time::Duration};

use futures::TryStreamExt;
use http::{Method, Response, StatusCode};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Bytes, Frame};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::mpsc::UnboundedSender, time::sleep};

use super::{
    ApiServer, DeleteOptions, Notice, Part, Refusal, Request, Store, Verb, reads::Watch, resource,
    store::key,
};
use crate::time::{Lasting, percent, sleep_seconds};

type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;

/// What happens to about a third of the requests, or to all of them in an outage.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ApiFault {
    Refuses(u16),
    /// The request takes effect, and its reply is lost.
    LosesReplies,
    IsSlow,
    IsDown,
}

/// Clones share their faults.
#[derive(Clone)]
pub(crate) struct Connection {
    server: ApiServer,
    name: &'static str,
    fault: Arc<Mutex<Lasting<ApiFault>>>,
    watches: Arc<Mutex<Vec<UnboundedSender<Notice>>>>,
}

impl Connection {
    pub(crate) fn new(server: &ApiServer, name: &'static str) -> Self {
        Self { server: server.clone(), name, fault: Arc::default(), watches: Arc::default() }
    }

    pub(crate) fn client(&self) -> kube::Client {
        let this = self.clone();
        kube::Client::new(tower::service_fn(move |request| this.clone().call(request)), "default")
    }

    pub(crate) fn inject(&self, fault: ApiFault, length: Duration) {
        self.fault.lock().begin(fault, length);
        if fault == ApiFault::IsDown {
            self.disturb_watches(&Notice::Cut, 100);
        }
    }

    /// Sends `notice` to about `share` percent of the open watches.
    pub(crate) fn disturb_watches(&self, notice: &Notice, share: u32) {
        let watches = self.watches.lock();
        watches.iter().filter(|_| percent(share)).for_each(|it| drop(it.send(notice.clone())));
    }

    async fn call(self, request: http::Request<kube::client::Body>) -> io::Result<Reply> {
        let (head, body) = request.into_parts();
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let request = Request::parse(&head, &body);
        if !request.is_write() {
            return self.exchange(request).await;
        }
        // A write that is on its way arrives even if its sender has died.
        tokio::spawn(self.exchange(request)).await?
    }

    async fn exchange(self, request: Request) -> io::Result<Reply> {
        let fault = self.fault.lock().get().filter(|it| *it == ApiFault::IsDown || percent(35));
        let delay = || sleep(Duration::from_millis(fastrand::u64(1..5)));
        delay().await;
        let is_write = request.is_write();
        let reply = match fault {
            Some(ApiFault::IsDown) => return Err(io::ErrorKind::ConnectionRefused.into()),
            Some(ApiFault::Refuses(code)) if is_write || code != 409 => {
                let observer = self.server.store().observer.clone().filter(|_| is_write);
                observer.inspect(|it| it.unchanged(self.name, &request, code));
                Err(Refusal::new(code, "an injected fault"))
            }
            Some(ApiFault::IsSlow) => {
                sleep_seconds(0..3).await;
                let reply = self.answer(request);
                sleep_seconds(0..3).await;
                reply
            }
            _ => self.answer(request),
        };
        if is_write {
            delay().await;
        }
        if fault == Some(ApiFault::LosesReplies) {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        Ok(reply.unwrap_or_else(|refusal| {
            let mut reply = whole(encode(&refusal.status()));
            *reply.status_mut() = StatusCode::from_u16(refusal.code).unwrap_or_default();
            reply
        }))
    }

    fn answer(&self, request: Request) -> Result<Reply, Refusal> {
        if request.parameter("labelSelector").or(request.parameter("dryRun")).is_some() {
            return Err(Refusal::not_modelled("label selectors or dry runs"));
        }
        if request.parameter("watch").is_some() {
            let (watch, sender) = Watch::open(&self.server, request)?;
            let mut watches = self.watches.lock();
            watches.retain(|it| !it.is_closed());
            watches.push(sender);
            let frames = watch.events().map_ok(Frame::data);
            return Ok(Response::new(StreamBody::new(frames).boxed_unsync()));
        }
        let store = &mut *self.server.store();
        if !request.is_write() {
            return read(store, &request).map(whole);
        }
        let revision = store.revision;
        let reply = write(store, self.name, &request);
        if let Some(observer) = store.observer.as_ref().filter(|_| store.revision == revision) {
            observer.unchanged(
                self.name,
                &request,
                reply.as_ref().map_or_else(|it| it.code, |_| 200),
            );
        }
        reply.map(|object| whole(encode(&object)))
    }
}

fn encode(value: &Value) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}

fn whole(body: Vec<u8>) -> Reply {
    Response::new(Full::new(Bytes::from(body)).map_err(io::Error::other).boxed_unsync())
}

fn read(store: &Store, request: &Request) -> Result<Vec<u8>, Refusal> {
    let Request { api_version, namespace, plural, name, .. } = request;
    if api_version.is_empty() {
        Ok(encode(&resource::groups(store.resources())))
    } else if plural.is_empty() {
        let served = resource::resources(store.resources(), api_version);
        served.map(|it| encode(&it)).ok_or_else(|| Refusal::not_found("the version", api_version))
    } else if name.is_empty() {
        store.list(request)
    } else {
        Ok(encode(&store.find(plural, &key(namespace, name))?.1))
    }
}

fn write(store: &mut Store, by: &'static str, request: &Request) -> Result<Arc<Value>, Refusal> {
    let Request { method, namespace, plural, name, subresource, body, .. } = request;
    let key = key(namespace, name);
    let target = (plural.as_str(), key.as_str());
    let part = if subresource == "status" { Part::Status } else { Part::AllButStatus };
    let success = || {
        Arc::new(json!({"apiVersion": "v1", "kind": "Status", "metadata": {}, "status": "Success"}))
    };
    match (method.clone(), subresource.as_str()) {
        (Method::POST, "") if body["metadata"].is_object() => {
            let mut object = body.clone();
            object["metadata"]["namespace"] = namespace.as_str().into();
            store.create(by, plural, object)
        }
        (Method::POST, "eviction") => {
            store.evict(by, &key, &DeleteOptions::of(&body["deleteOptions"])?).map(|()| success())
        }
        (Method::PUT, "" | "status") => {
            let is_locked = !body["metadata"]["resourceVersion"].is_null();
            if !is_locked && store.find(plural, &key)?.0.is_custom() {
                return Err(Refusal::new(
                    422,
                    "metadata.resourceVersion must be specified for an update",
                ));
            }
            store.update(by, target, part, |object| object.clone_from(body))
        }
        (Method::PATCH, "" | "status")
            if request.content_type == "application/merge-patch+json" =>
        {
            store.update(by, target, part, |object| json_patch::merge(object, body))
        }
        (Method::PATCH, "") if request.content_type == "application/json-patch+json" => {
            let patch: json_patch::Patch = serde_json::from_value(body.clone())
                .map_err(|_| Refusal::not_modelled("such patch"))?;
            let mut outcome = Ok(());
            let updated =
                store.update(by, target, part, |it| outcome = json_patch::patch(it, &patch));
            outcome.map_err(|_| Refusal::not_modelled("failing patch")).and(updated)
        }
        (Method::DELETE, "") if !name.is_empty() => {
            let left = store.delete_as((by, Verb::Delete), target, &DeleteOptions::of(body)?)?;
            Ok(left.unwrap_or_else(success))
        }
        _ => Err(Refusal::not_modelled("such write")),
    }
}
