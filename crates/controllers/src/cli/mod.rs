//! All that a `main` needs: flags, logging, metrics, probes and signals.
//!
//! ```no_run
//! use controllers::{Controller, cli};
//!
//! fn main() -> std::process::ExitCode {
//!     cli::Program::single(Controller::Counter).main()
//! }
//! ```

mod classes;
mod connect;
mod flag;
mod gauges;
mod karpenter;
pub mod output;
mod process;
mod program;
mod provider;
mod proxy;
mod serve;
mod tuning;

pub use classes::read_classes;
pub use connect::ConnectionArgs;
pub use process::{block_on, log_to_stderr, shutdown_signal};
pub use program::Program;
pub use provider::{BUILT_IN, ProviderArgs, Providers, class_crds};
pub use tuning::ConsolidationArgs;
