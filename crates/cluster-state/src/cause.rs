//! Why a list or a watch failed.

use kube::core::Status;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("{}", .0.message)]
    Refused(Box<Status>),
    #[error("the API server did not answer in time")]
    TimedOut,
    #[error("{0}")]
    Other(Box<dyn std::error::Error + Send + Sync>),
}

impl From<kube::Error> for Cause {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            other => Self::other(other),
        }
    }
}

impl Cause {
    pub(crate) fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Other(error.into())
    }
}
