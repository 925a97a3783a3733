//! Why the management cluster cannot be used.

use std::fmt::Display;

use lifecycle_core::text::one_line;

/// Why the provider cannot start, or cannot answer.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct ClusterApiError {
    message: String,
    is_outage: bool,
}

impl ClusterApiError {
    /// Whether the management cluster failed or could not be reached, so that a retry may work.
    pub fn is_outage(&self) -> bool {
        self.is_outage
    }

    pub(crate) fn new(message: impl Display) -> Self {
        Self { message: one_line(&message.to_string(), 900), is_outage: false }
    }

    pub(crate) fn outage(action: &str, cause: impl Display) -> Self {
        let message = format!("cannot {action} in the management cluster: {cause}");
        Self { is_outage: true, ..Self::new(message) }
    }

    pub(crate) fn request(action: &str, error: &kube::Error) -> Self {
        let kube::Error::Api(status) = error else { return Self::outage(action, error) };
        let advice = if status.code == 403 { "; grant that with a Role there" } else { "" };
        let cause = format!("{} (HTTP {}){advice}", status.message, status.code);
        Self { is_outage: matches!(status.code, 408 | 429 | 500..), ..Self::outage(action, cause) }
    }
}

impl From<ClusterApiError> for cloudprovider::Error {
    fn from(error: ClusterApiError) -> Self {
        Self::other(error)
    }
}
