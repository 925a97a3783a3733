//! Sends a list or a watch request, and reads its reply in the encoding that the server chose.

use std::{pin::Pin, time::Duration};

use futures::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, TryStreamExt, io::copy_buf};
use http::{HeaderValue, header};
use http_body_util::BodyExt;
use kube::core::{ListMeta, Status};
use lifecycle_core::{Meta, text::one_line};
use prost::{Message, bytes::Bytes};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, timeout_at};

use crate::{Kind, Object, cause::Cause, protobuf};

/// The API server sends no larger event, so a greater length means that the stream is damaged.
const MAX_EVENT_BYTES: u32 = 16 << 20;

/// An object that has not been decoded yet.
pub(crate) enum Encoded {
    Json(Bytes),
    Protobuf(Bytes),
}

impl Encoded {
    pub(crate) fn decode(&self, kind: Kind) -> Result<Object, Cause> {
        match self {
            Self::Json(text) => {
                kind.decode(str::from_utf8(text).map_err(Cause::other)?).map_err(Cause::other)
            }
            Self::Protobuf(message) => protobuf::object(kind, message),
        }
    }

    fn metadata(&self) -> Result<Meta, Cause> {
        #[derive(Deserialize)]
        struct AnyObject {
            metadata: Meta,
        }
        let object: serde_json::Result<AnyObject> = match self {
            Self::Json(text) => serde_json::from_slice(text),
            Self::Protobuf(message) => {
                serde_json::from_slice(protobuf::metadata(message)?.as_ref())
            }
        };
        Ok(object.map_err(Cause::other)?.metadata)
    }

    fn status(&self) -> Result<Box<Status>, Cause> {
        match self {
            Self::Json(text) => serde_json::from_slice(text).map_err(Cause::other),
            Self::Protobuf(message) => protobuf::status(message),
        }
    }
}

pub(crate) struct Page {
    /// The version of the listing.
    pub(crate) version: String,
    /// What to ask for the next page with, unless this is the last.
    pub(crate) token: Option<String>,
    pub(crate) items: Vec<Encoded>,
}

pub(crate) enum Event {
    Changed(Object),
    Deleted(Object),
    Bookmark(Box<Meta>),
}

/// A successful reply that has begun.
pub(crate) struct Reply {
    body: Pin<Box<dyn AsyncBufRead + Send>>,
    is_protobuf: bool,
    /// When a page must have ended.
    deadline: Instant,
}

impl Reply {
    pub(crate) async fn open(
        client: &kube::Client,
        mut request: http::Request<Vec<u8>>,
        kind: Kind,
        limit: Duration,
    ) -> Result<Self, Cause> {
        if kind.has_protobuf() {
            let accepted =
                HeaderValue::try_from(format!("{},application/json", protobuf::MEDIA_TYPE));
            request.headers_mut().insert(header::ACCEPT, accepted.map_err(Cause::other)?);
        }
        // Unlike an addition, this cannot overflow.
        let deadline = sleep(limit).deadline();
        // kube's other calls hide the content type, and cannot read a refusal in protobuf.
        let sent = timeout_at(deadline, client.send(request.map(Into::into))).await;
        let (head, body) = sent.or(Err(Cause::TimedOut))??.into_parts();
        let is_protobuf = (head.headers.get(header::CONTENT_TYPE))
            .is_some_and(|it| it.as_bytes().starts_with(protobuf::MEDIA_TYPE.as_bytes()));
        let body = body.into_data_stream().map_err(std::io::Error::other).into_async_read();
        let reply = Self { body: Box::pin(body), is_protobuf, deadline };
        if head.status.is_success() {
            return Ok(reply);
        }
        let bytes = reply.read_to_end().await?;
        let status = match is_protobuf {
            true => protobuf::unwrap_envelope(bytes.clone()).and_then(|it| protobuf::status(&it)),
            false => Encoded::Json(bytes.clone()).status(),
        };
        // A proxy's refusal is plain text.
        let plain = |_| Status::failure(&one_line(&String::from_utf8_lossy(&bytes), 300), "");
        let status = status.map_or_else(plain, |it| *it).with_code(head.status.as_u16());
        Err(Cause::Refused(status.boxed()))
    }

    async fn read_to_end(self) -> Result<Bytes, Cause> {
        let mut bytes = Vec::new();
        // `read_to_end` would zero the buffer's spare capacity again for each chunk that arrives.
        let copied = timeout_at(self.deadline, copy_buf(self.body, &mut bytes)).await;
        copied.or(Err(Cause::TimedOut))?.map_err(Cause::other)?;
        Ok(bytes.into())
    }

    pub(crate) async fn page(self) -> Result<Page, Cause> {
        #[derive(Deserialize)]
        struct List<'a> {
            metadata: ListMeta,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let (is_protobuf, bytes) = (self.is_protobuf, self.read_to_end().await?);
        let (version, token, items) = if is_protobuf {
            let list = protobuf::List::decode(protobuf::unwrap_envelope(bytes)?);
            let protobuf::List { metadata, items } = list.map_err(Cause::other)?;
            let items = items.into_iter().map(Encoded::Protobuf).collect();
            (metadata.resource_version, metadata.continue_token, items)
        } else {
            let List { metadata, items } = serde_json::from_slice(&bytes).map_err(Cause::other)?;
            let item = |it: &RawValue| Encoded::Json(bytes.slice_ref(it.get().as_bytes()));
            let items = items.into_iter().flatten().map(item).collect();
            (metadata.resource_version, metadata.continue_, items)
        };
        let version = version.ok_or_else(|| Cause::other("the reply is not a list"))?;
        Ok(Page { version, token: token.filter(|it| !it.is_empty()), items })
    }

    /// The next event of a watch, or `None` at its end.
    pub(crate) async fn event(&mut self, kind: Kind) -> Result<Option<Event>, Cause> {
        if self.body.fill_buf().await.map_err(Cause::other)?.is_empty() {
            return Ok(None);
        }
        let (what, object) =
            if self.is_protobuf { self.protobuf_event().await? } else { self.json_event().await? };
        Ok(Some(match what.as_str() {
            "ERROR" => return Err(Cause::Refused(object.status()?)),
            "BOOKMARK" => Event::Bookmark(object.metadata()?.into()),
            "DELETED" => Event::Deleted(object.decode(kind)?),
            _ => Event::Changed(object.decode(kind)?),
        }))
    }

    async fn json_event(&mut self) -> Result<(String, Encoded), Cause> {
        #[derive(Deserialize)]
        struct WatchEvent<'a> {
            #[serde(rename = "type")]
            what: String,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        let mut line = Vec::new();
        self.body.read_until(b'\n', &mut line).await.map_err(Cause::other)?;
        let line = Bytes::from(line);
        let WatchEvent { what, object } = serde_json::from_slice(&line).map_err(Cause::other)?;
        Ok((what, Encoded::Json(line.slice_ref(object.get().as_bytes()))))
    }

    /// Each event follows its length.
    async fn protobuf_event(&mut self) -> Result<(String, Encoded), Cause> {
        let mut length = [0; 4];
        self.body.read_exact(&mut length).await.map_err(Cause::other)?;
        let length = u32::from_be_bytes(length);
        if length > MAX_EVENT_BYTES {
            return Err(Cause::other(format!("an event claims to have {length} bytes")));
        }
        let mut frame = vec![0; length as usize];
        self.body.read_exact(&mut frame).await.map_err(Cause::other)?;
        let event = protobuf::WatchEvent::decode(Bytes::from(frame)).map_err(Cause::other)?;
        Ok((event.what, Encoded::Protobuf(protobuf::unwrap_envelope(event.object.raw)?)))
    }
}
