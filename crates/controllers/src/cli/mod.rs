//! All that a `main` needs: flags, logging, metrics, probes and signals.
//!
//! ```no_run
//! use controllers::{Controller, cli};
//!
//! fn main() -> std::process::ExitCode {
//!     cli::Program::single(Controller::Counter).main()
//! }
//! ```

#[cfg(all(feature = "cluster-api", feature = "exec", feature = "kwok"))]
mod cluster_api;
mod connect;
mod flag;
mod gauges;
mod karpenter;
#[cfg(feature = "kwok")]
mod kwok;
pub mod output;
mod process;
mod program;
#[cfg(all(feature = "exec", feature = "kwok"))]
mod provider;
mod proxy;
mod serve;
mod tuning;

pub use connect::ConnectionArgs;
#[cfg(feature = "kwok")]
pub use kwok::KwokArgs;
pub use process::{block_on, log_to_stderr, shutdown_signal};
pub use program::Program;
#[cfg(all(feature = "exec", feature = "kwok"))]
pub use provider::{ProviderArgs, ProviderName};
pub use tuning::ConsolidationArgs;
