//! Handles one request: records it, applies any fault, and forwards it.

use std::sync::Arc;

use http::{Response, header};
use http_body_util::BodyExt;
use kube::{Client, client::Body};
use tokio::{sync::oneshot, time::Instant};

use super::{
    Request, Verb,
    fault::{Action, Ending, Fault},
    reply::{self, Reply},
    state::{Admission, Record, State},
    stream,
};
use crate::error::BoxError;

/// An error makes hyper close the connection without a reply.
pub(super) async fn serve(
    request: http::Request<impl hyper::body::Body<Error: Into<BoxError>>>,
    upstream: Client,
    state: Arc<State>,
) -> Result<Reply, BoxError> {
    let arrived = Instant::now();
    let (mut head, body) = request.into_parts();
    let body = body.collect().await.map_err(Into::into)?.to_bytes();
    let admission = state.admit(Request::parse(&head.method, &head.uri, &body, arrived));
    // Replies must stay uncompressed for a watch to be split into events.
    for name in [header::HOST, header::CONNECTION, header::ACCEPT_ENCODING] {
        head.headers.remove(name);
    }
    let request = http::Request::from_parts(head, Body::from(body));

    // hyper drops this future when the caller disconnects, but a real request would still be
    // processed.
    let (mut caller, reply) = oneshot::channel();
    tokio::spawn(async move {
        let record = admission.record.clone();
        if let Some(reply) = relay(request, &upstream, admission, &mut caller).await {
            record.lock().code = Some(reply.status().as_u16());
            let _ = caller.send(reply);
        }
    });
    Ok(reply.await?)
}

/// `None` closes the connection.
async fn relay(
    request: http::Request<Body>,
    upstream: &Client,
    Admission { record, fault, interrupts }: Admission,
    caller: &mut oneshot::Sender<Reply>,
) -> Option<Reply> {
    if let Some(fault) = fault.as_ref().filter(|fault| !fault.after_forwarding)
        && let Step::Stop(reply) = inject(fault, &record, caller).await
    {
        return reply;
    }
    let response = upstream.send(request).await.ok()?;
    record.lock().server_code = Some(response.status().as_u16());
    if let Some(fault) = fault.as_ref().filter(|fault| fault.after_forwarding)
        && let Step::Stop(reply) = inject(fault, &record, caller).await
    {
        return reply;
    }

    let (head, body) = response.into_parts();
    let body = match interrupts {
        Some(interrupts) if head.status.is_success() => stream::relay(&head, body, interrupts),
        _ => body.map_err(BoxError::from).boxed_unsync(),
    };
    Some(Response::from_parts(head, body))
}

enum Step {
    Continue,
    Stop(Option<Reply>),
}

async fn inject(fault: &Fault, record: &Record, caller: &mut oneshot::Sender<Reply>) -> Step {
    let request = record.lock().clone();
    fault.rule_state.reach(&request);
    match fault.action {
        Action::Fail(code) => Step::Stop(Some(reply::failure(code))),
        Action::Expire if request.verb == Verb::Watch => Step::Stop(Some(reply::expired_watch())),
        Action::Expire => Step::Stop(Some(reply::failure(410))),
        Action::Disconnect => Step::Stop(None),
        Action::Hold => match fault.rule_state.ending().await {
            Ending::Release => Step::Continue,
            Ending::Discard => Step::Stop(None),
        },
        Action::Silence => tokio::select! {
            biased;
            () = caller.closed() => Step::Stop(None),
            _ = fault.rule_state.ending() => Step::Continue,
        },
    }
}
