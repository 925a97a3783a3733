//! Errors, named after the step that failed.

use cluster_state::WatchError;

use crate::Controller;

/// A failure of an operator or of one of its calls.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The API server refused a request, or could not be reached.
    #[error("cannot {action}: {}", describe(.cause))]
    Request {
        /// The verb and what it was applied to.
        action: String,
        /// The client's error.
        cause: Box<kube::Error>,
    },
    /// A request or a provider call was not answered in time. It may still take effect.
    #[error("cannot {action}: no answer in time")]
    TimedOut {
        /// The verb and what it was applied to.
        action: String,
    },
    /// A list or a watch failed.
    #[error("{}{}", .0, hint(.0.code()))]
    Feed(WatchError),
    /// The provider failed.
    #[error("{0}")]
    Provider(cloudprovider::Error),
    /// An object does not decode, so it is left as it is.
    #[error("cannot read {object}: {cause}")]
    Unreadable {
        /// Its kind and name.
        object: String,
        /// The field and what is wrong with it.
        cause: String,
    },
    /// This process does not lead, so it writes nothing.
    #[error("this process is not the leader")]
    NotLeader,
    /// The cluster lacks a CRD.
    #[error(
        "the cluster does not serve {0}; install the CRDs with `joiner crds | kubectl apply -f -`"
    )]
    MissingCrd(String),
    /// The cluster lacks the CRD in which provisioning and disruption keep their records.
    #[error(
        "the cluster does not serve poolstates.joiner.internal, where Joiner keeps its records of each pool; install it with `joiner crds --own | kubectl apply -f -`"
    )]
    MissingPoolStates,
    /// A record was not stored, because it is above the size that Joiner reads.
    #[error("the record {0} is too large to store")]
    RecordTooLarge(&'static str),
    /// A controller that calls the cloud was started without a provider.
    #[error("the {0} controller needs a provider")]
    NoProvider(Controller),
    /// A write was not sent, because this is a dry run.
    #[error("a dry run writes nothing")]
    DryRun,
    /// The scheduling simulation panicked.
    #[error("cannot plan nodes: {0}")]
    Solver(String),
}

impl Error {
    pub(crate) fn request(action: impl Into<String>, cause: kube::Error) -> Self {
        Self::Request { action: action.into(), cause: Box::new(cause) }
    }

    /// The HTTP status with which the API server refused, if it did.
    pub fn code(&self) -> Option<u16> {
        match self {
            Self::Request { cause, .. } => match &**cause {
                kube::Error::Api(status) => Some(status.code),
                _ => None,
            },
            Self::Feed(error) => error.code(),
            _ => None,
        }
    }

    /// Whether the object changed or went after it was read. The watch will deliver the change.
    pub(crate) fn is_outdated(&self) -> bool {
        matches!(self.code(), Some(404 | 409))
    }
}

impl From<WatchError> for Error {
    fn from(error: WatchError) -> Self {
        Self::Feed(error)
    }
}

impl From<cloudprovider::Error> for Error {
    fn from(error: cloudprovider::Error) -> Self {
        Self::Provider(error)
    }
}

fn describe(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        return format!("{}{}", status.message, hint(Some(status.code)));
    }
    // The outer layers say only that a service failed.
    let chain = std::iter::successors(Some(error as &dyn std::error::Error), |e| e.source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}

fn hint(code: Option<u16>) -> &'static str {
    match code {
        Some(401) => "; check the credentials in the kubeconfig",
        Some(403) => "; grant that permission to Joiner's account",
        _ => "",
    }
}
