//! Why a catalogue cannot be loaded.

use std::{fmt::Display, path::Path};

use lifecycle_core::text::one_line;

/// Why kwok has no catalogue.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KwokError {
    /// A file, a ConfigMap or the cluster's Nodes cannot be used.
    #[error("{origin}: {problem}")]
    Invalid {
        /// The file or the ConfigMap.
        origin: String,
        /// What is wrong with it, and how to fix it.
        problem: String,
    },
    /// A request to the API server failed.
    #[error("kwok cannot {action}: {problem}")]
    Request {
        /// What was tried.
        action: String,
        /// Why it failed.
        problem: String,
    },
    /// The config names templates in a cluster, and there is none.
    #[error("the kwok config reads its templates from a cluster; name a templates file instead")]
    NeedsCluster,
}

/// Ends the `problem` of a request that failed because the API server is down or overloaded.
const OUTAGE_ADVICE: &str = "; check that the cluster is up and the kubeconfig right";

impl KwokError {
    /// Whether the API server failed or could not be reached, so that a retry may work.
    pub fn is_outage(&self) -> bool {
        matches!(self, Self::Request { problem, .. } if problem.ends_with(OUTAGE_ADVICE))
    }

    pub(super) fn invalid(origin: &str, problem: impl Display) -> Self {
        Self::Invalid {
            origin: one_line(origin, 400),
            problem: one_line(&problem.to_string(), 800),
        }
    }

    pub(super) fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::invalid(&path.to_string_lossy(), problem)
    }

    pub(super) fn request(action: impl Into<String>, error: &kube::Error) -> Self {
        let problem = match error {
            kube::Error::Api(status) if status.code == 403 => {
                format!("{}; grant that with a Role or ClusterRole", status.message)
            }
            kube::Error::Api(status) => format!("{} (HTTP {})", status.message, status.code),
            other => other.to_string(),
        };
        let is_refusal =
            matches!(error, kube::Error::Api(status) if !matches!(status.code, 408 | 429 | 500..));
        let advice = if is_refusal { "" } else { OUTAGE_ADVICE };
        let problem = format!("{}{advice}", one_line(&problem, 600));
        Self::Request { action: action.into(), problem }
    }
}

impl From<KwokError> for crate::Error {
    fn from(error: KwokError) -> Self {
        Self::other(error)
    }
}
