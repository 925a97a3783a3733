//! Checks a provider against the rules that the controllers rely on.
//!
//! The suite **creates real instances** of one of the cheapest offerings, two if all goes well, and
//! deletes them again. They carry a cluster ID of their own, so a running Joiner leaves them alone.
//!
//! ```
//! use std::sync::Arc;
//! use cloudprovider::{conformance, fake::Fake};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let report = conformance::check(Arc::new(Fake::new())).await;
//! assert!(report.passed(), "{report}");
//! # }
//! ```

mod caller;
mod report;
mod rules;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use lifecycle_api::NodeClass;
use tokio::sync::watch;

use self::caller::Caller;
pub use self::report::{Outcome, Report, Rule};
use crate::CloudProvider;

/// Runs the suite with the defaults of [`Suite::new`].
pub async fn check(provider: Arc<dyn CloudProvider>) -> Report {
    Suite::new(provider).run().await
}

/// The suite, with its settings.
#[derive(Clone)]
pub struct Suite {
    provider: Arc<dyn CloudProvider>,
    class: Option<Arc<NodeClass>>,
    patience: Duration,
}

impl Suite {
    /// The suite for `provider`, which waits up to five minutes for each change. A provider that
    /// has class objects is given an empty one.
    pub fn new(provider: Arc<dyn CloudProvider>) -> Self {
        let empty = || Arc::new(NodeClass::new("conformance", serde_json::json!({})));
        let class = provider.info().has_class_objects.then(empty);
        Self { provider, class, patience: Duration::from_mins(5) }
    }

    /// Launches from this node class.
    pub fn class(self, class: NodeClass) -> Self {
        Self { class: Some(Arc::new(class)), ..self }
    }

    /// Sets how long an instance may take to get its provider ID, to be listed, and to go.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Checks every rule and cleans up, even after a call that fails, hangs or panics. If this
    /// future is dropped, the clean-up goes on in a task of its own.
    pub async fn run(self) -> Report {
        self.run_until(std::future::pending()).await
    }

    /// As [`run`](Self::run), but once `stop` is ready it finishes the call under way, skips the
    /// remaining rules and cleans up.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> Report {
        let (carry_on, wanted) = watch::channel(());
        let caller = Caller::new(self.provider, self.class, self.patience, wanted);
        let mut task = tokio::spawn(rules::check_all(caller));
        let report = tokio::select! {
            report = &mut task => report,
            () = stop => {
                drop(carry_on);
                task.await
            }
        };
        report.unwrap_or_default()
    }
}
