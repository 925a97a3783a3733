//! Reads a listing, with one page of it and one fresh object in memory at a time.

use std::time::Duration;

use futures::future::OptionFuture;
use kube::{
    api::{ListParams, VersionMatch, WatchParams},
    core::Request,
};
use tokio::{task::yield_now, time::timeout};

use crate::{
    Kind, Object,
    cause::Cause,
    reply::{Event, Page, Reply},
};

const PAGE_SIZE: u32 = 500;
/// How many objects are decoded before yielding to other work, such as sending the next request.
const YIELD_EVERY: usize = 16;
/// The annotation on the bookmark that ends a streaming list.
const END_OF_LIST: &str = "k8s.io/initial-events-end";

/// A part of a listing.
pub(crate) enum Listed<'a> {
    /// A version that the listing has reached. It starts each page, and starts and ends a stream.
    Version(&'a str),
    Object(Object),
}

pub(crate) struct Pages<'a> {
    pub(crate) client: &'a kube::Client,
    pub(crate) kind: Kind,
    pub(crate) requests: Request,
    /// The timeout for one page, from its request to the end of its reply.
    pub(crate) limit: Duration,
}

impl Pages<'_> {
    /// Gives `take` each part of the listing, and returns the listing's version.
    pub(crate) async fn read(
        &self,
        params: ListParams,
        take: impl FnMut(Listed<'_>),
    ) -> Result<String, Cause> {
        let params = params.limit(PAGE_SIZE);
        self.read_from(self.open(&params).await?.page().await?, params, take).await
    }

    /// Like `read` for all objects, but streams a listing of several pages if the server can.
    pub(crate) async fn stream(&self, mut take: impl FnMut(Listed<'_>)) -> Result<String, Cause> {
        let params = ListParams::default().limit(PAGE_SIZE);
        let first = self.open(&params).await?.page().await?;
        if first.token.is_none() {
            return self.read_from(first, params, take).await;
        }
        let Page { version, items, .. } = first;
        drop(items);
        match self.stream_from(&version, &mut take).await {
            Ok(version) => Ok(version),
            // A server refuses if its feature gate is off or its etcd is too old, and ends a stream
            // that falls behind. The pages must be no newer than what it has sent.
            Err(cause) => {
                tracing::debug!(kind = ?self.kind, "no streaming list: {cause}");
                self.read(params.at(&version).matching(VersionMatch::Exact), take).await
            }
        }
    }

    /// Streams a listing that is not older than `version`.
    async fn stream_from(
        &self,
        version: &str,
        take: &mut impl FnMut(Listed<'_>),
    ) -> Result<String, Cause> {
        let mut reply = self.watch(&WatchParams::streaming_lists(), version).await?;
        take(Listed::Version(version));
        loop {
            for _ in 0..YIELD_EVERY {
                let event = timeout(self.limit, reply.event(self.kind)).await;
                match event.or(Err(Cause::TimedOut))?? {
                    Some(Event::Changed(object)) => take(Listed::Object(object)),
                    Some(Event::Bookmark(meta)) if meta.annotations.is_true(END_OF_LIST) => {
                        take(Listed::Version(&meta.resource_version));
                        return Ok(meta.resource_version);
                    }
                    Some(Event::Bookmark(_)) => {}
                    Some(Event::Deleted(_)) | None => return Err(Cause::other("it has no end")),
                }
            }
            yield_now().await;
        }
    }

    async fn read_from(
        &self,
        mut page: Page,
        params: ListParams,
        mut take: impl FnMut(Listed<'_>),
    ) -> Result<String, Cause> {
        loop {
            let Page { version, token, items } = page;
            take(Listed::Version(&version));
            // The server prepares the next page while this one is decoded.
            let params = token.map(|token| params.clone().continue_token(&token));
            let next = OptionFuture::from(params.as_ref().map(|params| self.open(params)));
            let decode = async {
                for (count, item) in items.into_iter().enumerate() {
                    if count.is_multiple_of(YIELD_EVERY) {
                        yield_now().await;
                    }
                    take(Listed::Object(item.decode(self.kind)?));
                }
                Ok::<_, Cause>(())
            };
            let (next, decoded) = tokio::join!(next, decode);
            decoded?;
            let Some(next) = next else { return Ok(version) };
            page = next?.page().await?;
        }
    }

    /// The version at which a listing would be taken now. It reads one object at most.
    pub(crate) async fn current_version(&self) -> Result<String, Cause> {
        Ok(self.open(&ListParams::default().limit(1)).await?.page().await?.version)
    }

    pub(crate) async fn watch(&self, params: &WatchParams, version: &str) -> Result<Reply, Cause> {
        let mut request = self.requests.watch(params, version).map_err(Cause::other)?;
        // An embedding program's client may have gzip on, and cannot read a compressed watch.
        let identity = http::HeaderValue::from_static("identity");
        request.headers_mut().insert(http::header::ACCEPT_ENCODING, identity);
        Reply::open(self.client, request, self.kind, self.limit).await
    }

    async fn open(&self, params: &ListParams) -> Result<Reply, Cause> {
        let request = self.requests.list(params).map_err(Cause::other)?;
        Reply::open(self.client, request, self.kind, self.limit).await
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use http_body_util::{Full, StreamBody};
    use hyper::body::{Bytes, Frame};
    use serde_json::{Value, json};
    use tokio::time::sleep;

    use super::*;

    fn describe(part: Listed<'_>) -> String {
        match part {
            Listed::Version(version) => version.to_owned(),
            Listed::Object(object) => object.meta().name.clone(),
        }
    }

    /// Lists two pages of two Nodes, with a timeout of ten seconds. The server takes `seconds` to
    /// begin each reply, and as long again to end it.
    async fn list(seconds: u64) -> Result<Vec<String>, Cause> {
        let pause = Duration::from_secs(seconds);
        let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let token = if request.uri().to_string().contains("continue=") { "" } else { "next" };
            let items = ["a", "b"].map(|name| json!({"metadata": {"name": name}}));
            let page =
                json!({"metadata": {"resourceVersion": "7", "continue": token}, "items": items});
            async move {
                sleep(pause).await;
                let body = StreamBody::new(futures::stream::once(async move {
                    sleep(pause).await;
                    Ok::<_, Infallible>(Frame::data(Bytes::from(page.to_string())))
                }));
                Ok::<_, Infallible>(http::Response::new(body))
            }
        });
        let (client, mut parts) = (&kube::Client::new(server, "default"), Vec::new());
        let requests = Kind::Node.resource_type().requests("");
        let take = |part: Listed<'_>| parts.push(describe(part));
        let pages = Pages { client, kind: Kind::Node, requests, limit: Duration::from_secs(10) };
        pages.read(ListParams::default(), take).await?;
        Ok(parts)
    }

    #[tokio::test(start_paused = true)]
    async fn each_page_has_one_version_and_one_timeout() {
        assert_eq!(list(4).await.unwrap(), ["7", "a", "b", "7", "a", "b"]);
        assert!(matches!(list(6).await, Err(Cause::TimedOut)));
    }

    /// Lists Nodes from a server whose two pages have `a` and `b`, and whose watch sends `events`.
    async fn stream(events: &[Value]) -> Vec<String> {
        let events: String = events.iter().map(|event| format!("{event}\n")).collect();
        let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
            let uri = request.uri().to_string();
            let (name, token) = if uri.contains("continue=") { ("b", "") } else { ("a", "next") };
            let metadata = json!({"resourceVersion": "7", "continue": token});
            let page = json!({"metadata": metadata, "items": [{"metadata": {"name": name}}]});
            let is_stream = uri.contains("sendInitialEvents") && uri.contains("resourceVersion=7");
            let body = Bytes::from(if is_stream { events.clone() } else { page.to_string() });
            async { Ok::<_, Infallible>(http::Response::new(Full::new(body))) }
        });
        let (client, mut parts) = (&kube::Client::new(server, "default"), Vec::new());
        let (requests, limit) = (Kind::Node.resource_type().requests(""), Duration::from_secs(10));
        let pages = Pages { client, kind: Kind::Node, requests, limit };
        let version = pages.stream(|part| parts.push(describe(part))).await.unwrap();
        [parts, vec![format!("at {version}")]].concat()
    }

    #[tokio::test]
    async fn a_long_listing_is_streamed_unless_the_stream_is_refused_or_cut() {
        let added = json!({"type": "ADDED", "object": {"metadata": {"name": "c"}}});
        let bookmark = |is_end: &str| {
            let metadata = json!({"resourceVersion": "9", "annotations": {END_OF_LIST: is_end}});
            json!({"type": "BOOKMARK", "object": {"metadata": metadata}})
        };
        let refusal = json!({"type": "ERROR", "object": {"code": 500}});
        let whole = [bookmark("false"), added.clone(), bookmark("true")];
        assert_eq!(stream(&whole).await, ["7", "c", "9", "at 9"]);
        assert_eq!(stream(&[refusal]).await, ["7", "7", "a", "7", "b", "at 7"]);
        assert_eq!(stream(&[added]).await, ["7", "c", "7", "a", "7", "b", "at 7"]);
    }
}
