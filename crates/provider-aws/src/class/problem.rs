//! Why something about a class is not known, or cannot be used.

use cloudprovider::Error;
use serde::de::IgnoredAny;

use crate::client::AwsError;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum Problem {
    /// The class or the account must be changed. `reason` is for the class's condition.
    #[error("{message}")]
    Unusable { reason: &'static str, message: String },
    #[error(transparent)]
    Aws(#[from] AwsError),
    /// Anything else that may pass.
    #[error("{0}")]
    Unknown(String),
}

impl Problem {
    pub(crate) fn unusable(reason: &'static str, message: impl Into<String>) -> Self {
        Self::Unusable { reason, message: message.into() }
    }

    /// The error of a launch that has not reached CreateFleet.
    pub(crate) fn into_refusal(self) -> Error {
        match self {
            Self::Aws(error) if error.is_throttled() => error.into(),
            other => Error::Refused(other.to_string()),
        }
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        match problem {
            Problem::Unusable { message, .. } => Self::ClassNotReady(message),
            Problem::Aws(error) => error.into(),
            Problem::Unknown(message) => Self::other(message),
        }
    }
}

/// Makes a change in AWS that has been made already if `call` fails with the code `done`.
pub(crate) async fn unless_done<F>(done: &str, call: impl Fn() -> F) -> Result<(), AwsError>
where
    F: Future<Output = Result<IgnoredAny, AwsError>>,
{
    let outcome = match call().await {
        // The client does not pass on a refusal that follows a lost reply.
        Err(error) if !error.is_refusal() => call().await,
        outcome => outcome,
    };
    outcome.map(drop).or_else(|error| if error.is(done) { Ok(()) } else { Err(error) })
}
