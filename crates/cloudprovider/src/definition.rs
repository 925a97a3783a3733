//! Describes a provider as one value: its flags, its node class, its rights and its timeouts.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use async_trait::async_trait;
use clap::{Arg, ArgMatches, Command, builder::BoolishValueParser};
use futures::future::BoxFuture;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Client;

use crate::{CloudProvider, Grant};

/// Everything that the command line and the roles know about one provider.
pub struct ProviderDef {
    /// Its value of `--provider`.
    pub name: &'static str,
    /// What its machines are, for `--help`.
    pub about: &'static str,
    /// The CRD of its node class.
    pub class_crd: fn() -> CustomResourceDefinition,
    /// What it needs besides the right to watch its node classes.
    pub grants: &'static [Grant],
    /// The defaults that it changes.
    pub timeouts: &'static [(Timeout, Duration)],
    add_flags: fn(Command) -> Command,
    read_flags: fn(&ArgMatches) -> Result<Box<dyn ProviderFlags>>,
}

impl ProviderDef {
    /// The provider that the flags `F` start. It needs no rights, and changes no timeout.
    pub const fn new<F: ProviderFlags + clap::Args>(
        name: &'static str,
        about: &'static str,
        class_crd: fn() -> CustomResourceDefinition,
    ) -> Self {
        Self {
            name,
            about,
            class_crd,
            grants: &[],
            timeouts: &[],
            add_flags: F::augment_args,
            read_flags: |matches| Ok(Box::new(F::from_arg_matches(matches)?)),
        }
    }

    /// Sets the rights that its calls need.
    pub const fn with_grants(self, grants: &'static [Grant]) -> Self {
        Self { grants, ..self }
    }

    /// Sets the defaults that suit its machines. A user's flag still wins.
    pub const fn with_timeouts(self, timeouts: &'static [(Timeout, Duration)]) -> Self {
        Self { timeouts, ..self }
    }

    /// Its flags, under a heading of their own.
    pub fn flags(&self) -> Vec<Arg> {
        // On the real command, clap would also replace the description and the current heading.
        let own = (self.add_flags)(Command::new(self.name).next_help_heading(self.name));
        own.get_arguments().cloned().collect()
    }

    /// The values of its flags, if they suffice for its catalogue.
    pub fn read_for_catalogue(&self, matches: &ArgMatches) -> Result<Box<dyn ProviderFlags>> {
        let flags = (self.read_flags)(matches)?;
        flags.check_for_catalogue().map(|()| flags)
    }

    /// The values of its flags, if they are complete.
    pub fn read(&self, matches: &ArgMatches) -> Result<Box<dyn ProviderFlags>> {
        let flags = (self.read_flags)(matches)?;
        flags.check().map(|()| flags)
    }
}

/// A timeout whose default depends on how long a provider's machines take.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timeout {
    /// Until an instance has a provider ID.
    Launch,
    /// From then until its Node has registered.
    Registration,
    /// Until a replacement can take over.
    Replacement,
}

impl Timeout {
    /// The flag that sets it.
    pub fn flag(self) -> &'static str {
        match self {
            Self::Launch => "launch-timeout",
            Self::Registration => "registration-timeout",
            Self::Replacement => "replacement-timeout",
        }
    }
}

/// A provider's flags, which start it.
///
/// Commands also run with another provider or with none, so clap must not require any of the flags.
#[async_trait]
pub trait ProviderFlags: Send + Sync + 'static {
    /// Names a missing flag before Joiner reaches for the cluster.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Like [`check`](Self::check), for a start that is [only for the catalogue](Startup::is_for_catalogue).
    fn check_for_catalogue(&self) -> Result<()> {
        self.check()
    }

    /// Whether it makes its machines through the cluster that gets the nodes.
    fn needs_cluster(&self) -> bool {
        false
    }

    /// Starts the provider.
    async fn start(&self, startup: &Startup) -> Result<Arc<dyn CloudProvider>>;

    /// Whether a failed start may work later, so that a controller repeats it and does not exit.
    fn is_outage(&self, error: &anyhow::Error) -> bool {
        error.downcast_ref().is_some_and(|error| match error {
            kube::Error::Api(status) => matches!(status.code, 408 | 429 | 500..),
            kube::Error::HyperError(_) | kube::Error::Service(_) => true,
            _ => false,
        })
    }
}

/// What a provider is given at its start.
pub struct Startup {
    /// The cluster that gets the nodes. `plan` gives none, and `provider check` gives one only if the
    /// provider [needs it](ProviderFlags::needs_cluster).
    pub client: Option<Client>,
    /// The ID that this cluster's instances carry.
    pub cluster_id: String,
    /// Whether only its instance types will be asked for, by `plan` or `catalogue`. It must then
    /// change nothing, and a request may have no node class, or one without a status.
    pub is_for_catalogue: bool,
    /// Whether the feature gate `ReservedCapacity` is on.
    pub uses_reservations: bool,
    connect: Connect,
}

/// Makes a client from the kubeconfig at a path.
pub type Connect = fn(PathBuf) -> BoxFuture<'static, Result<Client>>;

impl Startup {
    /// A start in which `connect` reaches other clusters.
    pub fn new(client: Option<Client>, cluster_id: &str, connect: Connect) -> Self {
        Self {
            client,
            cluster_id: cluster_id.into(),
            is_for_catalogue: false,
            uses_reservations: true,
            connect,
        }
    }

    /// Reaches another cluster, with the proxy rules and the retries of Joiner's own client.
    pub async fn connect(&self, kubeconfig: &Path) -> Result<Client> {
        (self.connect)(kubeconfig.into()).await
    }
}

/// A flag that is true when given bare, and also takes `=true` or `=false` as Go's flags do.
pub fn switch(arg: Arg) -> Arg {
    let arg =
        arg.action(clap::ArgAction::Set).num_args(0..=1).require_equals(true).value_name("BOOL");
    arg.default_value("false")
        .default_missing_value("true")
        .hide_possible_values(true)
        .value_parser(BoolishValueParser::new())
}
