//! A real Kubernetes control plane on loopback, for tests and for trying things out.
//!
//! [`ControlPlane`] runs etcd and kube-apiserver, and on request kube-controller-manager and
//! kube-scheduler. [`Process`] runs the program under test, [`Proxy`] injects faults into its
//! requests, and [`eventually`] waits for its effects. No process or folder outlives its owner,
//! however the owner ends.
//!
//! ```
//! use k8s_openapi::api::core::v1::Node;
//! use kube::Api;
//! use testbed::{ControlPlane, Verb};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cluster = ControlPlane::builder().start().await?;
//! cluster.apply("{apiVersion: v1, kind: Node, metadata: {name: worker}}").await?;
//!
//! let proxy = cluster.proxy().await?;
//! let _rule = proxy.on(|request| request.is(Verb::Get, "nodes")).once().fail(503);
//!
//! let nodes = Api::<Node>::all(proxy.client());
//! assert!(nodes.get("worker").await.is_err());
//! assert!(nodes.get("worker").await.is_ok());
//! assert_eq!(proxy.count(|request| request.name == "worker"), 2);
//! # Ok(())
//! # }
//! ```
//!
//! # Where the programs come from
//!
//! If `KUBEBUILDER_ASSETS` is set, it names the folder that holds them. Otherwise the first start
//! downloads pinned, hash-checked conda-forge packages (Kubernetes 1.34.3, etcd 3.4.16) into
//! `joiner/testbed` in the user's cache folder. Packages are pinned for Linux on x86-64 only.
//! Each [`Tool`], and jq, is downloaded in the same way when it is first asked for.
//!
//! # Limits
//!
//! - There is no kubelet: nothing runs pods or renews node leases.
//! - The pinned etcd does not report watch progress, so streaming lists fail. Page lists instead.
//! - Any local user can reach etcd and the proxy without credentials.

mod assets;
pub mod aws;
mod cargo;
pub mod cluster_api;
mod control_plane;
mod endpoint;
mod error;
mod manifest;
mod port;
mod process;
mod proxy;
mod scratch;
mod server;
#[cfg(test)]
mod tests;
mod wait;
mod watchdog;

pub use assets::{Tool, jq_folder, kubernetes_folders};
pub use cargo::cargo_build;
pub use control_plane::{Builder, Component, ControlPlane};
pub use error::{Error, Result};
pub use port::{free_port, require_only_loopback};
pub use process::Process;
pub use proxy::{Hold, Proxy, Request, Rule, RuleBuilder, Verb};
pub use wait::{Outcome, eventually};
