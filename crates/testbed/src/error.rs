//! The crate's error type.

use std::{path::PathBuf, process::ExitStatus, time::Duration};

use crate::Component;

/// The result of a testbed operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a testbed operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No packages are pinned for this operating system and architecture.
    #[error(
        "no Kubernetes packages are pinned for {0}; set KUBEBUILDER_ASSETS to a folder that holds \
         etcd, kube-apiserver, kube-controller-manager, kube-scheduler and kubectl"
    )]
    UnsupportedPlatform(String),

    /// The user has no cache folder to download into.
    #[error("found no cache folder to download into; set XDG_CACHE_HOME or KUBEBUILDER_ASSETS")]
    NoCache,

    /// A program is absent from the folder that should hold it.
    #[error(
        "{} is missing; add it, or unset KUBEBUILDER_ASSETS to use the pinned programs",
        .0.display()
    )]
    MissingProgram(PathBuf),

    /// A package could not be downloaded, unpacked or verified.
    #[error(
        "cannot download {url}; try again, or set KUBEBUILDER_ASSETS to a folder that holds the \
         Kubernetes programs"
    )]
    Download {
        /// The package's address.
        url: String,
        /// The cause.
        source: BoxError,
    },

    /// A component exited while it was starting.
    #[error("{component} stopped during start-up ({status}); its log ends with:\n{log}")]
    Exited {
        /// The component.
        component: Component,
        /// How it exited.
        status: ExitStatus,
        /// The last lines of its log.
        log: String,
    },

    /// A component kept running but never became ready.
    #[error("{component} was not ready after {timeout:?} ({last}); its log ends with:\n{log}")]
    NotReady {
        /// The component.
        component: Component,
        /// How long it was given.
        timeout: Duration,
        /// Why the last check failed.
        last: String,
        /// The last lines of its log.
        log: String,
    },

    /// A condition did not come true in time.
    #[error("timed out after {timeout:?} waiting for {what}: {last}")]
    Timeout {
        /// The condition.
        what: String,
        /// How long it was given.
        timeout: Duration,
        /// Why the last check failed.
        last: String,
    },

    /// A manifest is not a stream of Kubernetes objects.
    #[error("invalid manifest: {0}")]
    Manifest(String),

    /// The operating system or the API server refused a step.
    #[error("cannot {step}")]
    Step {
        /// What was being done.
        step: String,
        /// The cause.
        source: BoxError,
    },
}

/// Names the step that a foreign error interrupted.
pub(crate) trait Context<T> {
    fn step(self, step: impl Into<String>) -> Result<T>;
}

impl<T, E: Into<BoxError>> Context<T> for Result<T, E> {
    fn step(self, step: impl Into<String>) -> Result<T> {
        self.map_err(|source| Error::Step { step: step.into(), source: source.into() })
    }
}
