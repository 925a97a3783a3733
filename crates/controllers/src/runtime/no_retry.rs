//! Keeps kube's default retry away from Joiner's writes. It would repeat an eviction that a
//! PodDisruptionBudget refuses until the request times out.

use std::convert::Infallible;

use http::{Request, Response};
use kube::{Client, client::Body};
use tower::service_fn;

/// `client`, which sends each request once, however it was configured.
pub(crate) fn without_retries(client: Client) -> Client {
    // kube repeats no request whose body is a stream, and only a client's reply has such a body.
    let echo = |it: Request<Body>| async { Ok::<_, Infallible>(Response::new(it.into_body())) };
    let (echo, namespace) =
        (Client::new(service_fn(echo), ""), client.default_namespace().to_owned());
    let send = service_fn(move |request: Request<Body>| {
        let (client, echo, (head, body)) = (client.clone(), echo.clone(), request.into_parts());
        async move {
            let stream = echo.send(Request::new(body)).await?.into_body();
            client.send(Request::from_parts(head, stream)).await
        }
    });
    Client::new(send, namespace)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use cluster_state::Timeouts;
    use kube::client::retry::RetryPolicy;
    use parking_lot::Mutex;
    use serde_json::json;
    use tower::retry::Retry;

    use super::*;
    use crate::{
        runtime::{Api, Leadership},
        testing::*,
    };

    #[tokio::test(start_paused = true)]
    async fn a_refused_eviction_is_sent_once_by_a_client_with_kubes_default_retry() {
        let bodies = Arc::new(Mutex::new(Vec::new()));
        let sent = bodies.clone();
        let server = service_fn(move |request: Request<Body>| {
            let sent = sent.clone();
            async move {
                let body = request.into_body().collect_bytes().await?;
                sent.lock().push(String::from_utf8(body.to_vec())?);
                Ok::<_, tower::BoxError>(Response::builder().status(429).body(Body::empty())?)
            }
        });
        let client = Client::new(Retry::new(RetryPolicy::server_retry(), server), "default");
        let api =
            Api::new(client, Fixture::new([]).cluster, Leadership::Always, Timeouts::default());
        let pod = serde_json::from_value(pod("web", "a", json!({}))).unwrap();
        assert_eq!(api.evict(&pod).await.unwrap_err().code(), Some(429));
        assert!(matches!(&bodies.lock()[..], [only] if only.contains("uid-web")));
    }
}
