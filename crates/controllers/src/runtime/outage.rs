//! Tells an outage of the API server from a refusal, and waits for its end.

use std::{fmt::Display, io, time::Duration};

use backon::{ExponentialBuilder, Retryable};
use lifecycle_core::text::one_line;

use crate::Error;

/// What a call does while the API server fails or cannot be reached.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum OnOutage {
    Fail,
    /// Repeats the call with back-off, for as long as the outage lasts.
    Retry,
}

impl OnOutage {
    pub(crate) async fn call<T, E: Display, F: Future<Output = Result<T, E>>>(
        self,
        call: impl FnMut() -> F,
        is_outage: impl Fn(&E) -> bool,
    ) -> Result<T, E> {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(5))
            .with_jitter()
            .without_max_times();
        let log = |error: &E, _: Duration| {
            tracing::warn!("{}; retrying", one_line(&error.to_string(), 1000));
        };
        let must_retry = move |error: &E| self == Self::Retry && is_outage(error);
        call.retry(pauses).when(must_retry).notify(log).await
    }
}

impl Error {
    /// Whether the API server failed or could not be reached, so that the same request may work later.
    pub(crate) fn is_outage(&self) -> bool {
        match self {
            Self::TimedOut { .. } => true,
            Self::Request { cause, .. } => match &**cause {
                kube::Error::Api(status) => matches!(status.code, 408 | 429 | 500..),
                kube::Error::HyperError(_) => true,
                kube::Error::Service(cause) => !is_misconfigured(&**cause),
                _ => false,
            },
            _ => false,
        }
    }
}

/// Whether the credentials could not be loaded, or TLS rejected a certificate.
fn is_misconfigured(error: &(dyn std::error::Error + 'static)) -> bool {
    let Some(io) = error.downcast_ref::<io::Error>() else {
        return error.is::<kube::client::AuthError>()
            || error.source().is_some_and(is_misconfigured);
    };
    // TLS errors arrive as `InvalidData`. `source` would skip the error that an I/O error wraps.
    io.kind() == io::ErrorKind::InvalidData || io.get_ref().is_some_and(|it| is_misconfigured(it))
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;

    #[test]
    fn only_what_may_pass_by_itself_is_an_outage() {
        let status = |code| kube::Error::Api(Status::failure("", "").with_code(code).boxed());
        let io = |kind| kube::Error::Service(io::Error::other(io::Error::from(kind)).into());
        for (cause, expected) in [
            (status(429), true),
            (status(500), true),
            (status(503), true),
            (status(401), false),
            (status(403), false),
            (status(404), false),
            (io(io::ErrorKind::ConnectionRefused), true),
            (io(io::ErrorKind::InvalidData), false),
            (kube::Error::Service(kube::client::AuthError::MissingCommand.into()), false),
        ] {
            let error = Error::request("ask", cause);
            assert_eq!(error.is_outage(), expected, "{error:?}");
        }
        assert!(Error::TimedOut { action: "ask".into() }.is_outage());
    }
}
