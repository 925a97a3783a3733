//! Describes a controller as one value: what it watches, its rights, its flags, and how it runs.
#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, reason = "only the command line reads the rights, flags and gauges")
)]

use std::{convert::Infallible, time::Duration};

pub(crate) use cloudprovider::Call;
use cluster_state::{Kind, View};
use futures::future::BoxFuture;
use lifecycle_api::ApiVersion;

use super::{ClaimStep, Cloud, Context, Scope, metrics::Page};
use crate::{Controller, Settings};

/// In `watches`, the claims of each API version that is served.
pub(crate) const CLAIMS: Kind = Kind::Claim(ApiVersion::V1);
/// In `watches`, the pools of each API version that is served.
pub(crate) const POOLS: Kind = Kind::Pool(ApiVersion::V1);

/// In `rbac`, the right to write the pools' records.
pub(crate) const RECORDS: (&str, &[&str]) = ("poolstates.joiner.internal", &["create", "patch"]);

/// RBAC resources with their verbs. `claims` and `pools` stand for both API versions' resources.
pub(crate) type Grants = &'static [(&'static str, &'static [&'static str])];

/// Everything that the runtime, the command line and the chart know about one controller.
pub struct ControllerDef {
    pub(crate) id: Controller,
    /// The kinds that it reads from the cache. It runs only while those are current.
    pub(crate) watches: &'static [Kind],
    /// The labels and annotations of Nodes and claims that it reads, if those are only a few. Its own
    /// binary keeps no others.
    pub(crate) keys: Option<&'static [&'static str]>,
    /// The requests that it makes besides listing and watching those kinds.
    pub(crate) rbac: Grants,
    /// The calls that it makes to its provider, which may need further rights for them.
    pub(crate) calls: &'static [Call],
    pub(crate) flags: &'static [Flag],
    /// Writes the gauges that are computed from the cache at each scrape.
    pub(crate) gauges: fn(&mut Page, &Context, &View),
    pub(crate) run: Run,
}

#[derive(Clone, Copy)]
pub(crate) enum Run {
    Task(fn(&Context) -> BoxFuture<'_, Infallible>),
    TaskWithCloud(fn(&Context, Cloud) -> BoxFuture<'_, Infallible>),
    /// Steps share one task and one reconcile of each claim, so that they share its writes.
    Step(fn() -> Box<dyn ClaimStep>),
    StepWithCloud(fn(Cloud) -> Box<dyn ClaimStep>),
}

impl ControllerDef {
    pub(crate) fn needs_provider(&self) -> bool {
        matches!(self.run, Run::TaskWithCloud(_) | Run::StepWithCloud(_))
    }

    pub(crate) fn reads_claims(&self) -> bool {
        self.watches.contains(&CLAIMS)
    }

    /// Whether it reads claims and can run without a provider, and so without a kind of node class.
    pub(crate) fn may_serve_every_class(&self) -> bool {
        self.reads_claims() && !self.needs_provider()
    }

    /// Whether it is the simulated kubelet, which is the one controller that reads no claims.
    pub(crate) fn is_kubelet(&self) -> bool {
        !self.reads_claims()
    }

    /// The simulated kubelet has the name of the only provider that needs it.
    pub(crate) fn runs_with(&self, provider: &str) -> bool {
        !self.is_kubelet() || self.id.name() == provider
    }

    /// The kinds that it watches when `versions` are served, without the node classes.
    pub(crate) fn kinds(&self, versions: &[ApiVersion]) -> Vec<Kind> {
        let served = |kind: &Kind| match kind {
            Kind::Claim(_) => versions.iter().copied().map(Kind::Claim).collect(),
            Kind::Pool(_) => versions.iter().copied().map(Kind::Pool).collect(),
            other => vec![*other],
        };
        self.watches.iter().flat_map(served).collect()
    }

    /// Processes that run it for the same kind of node class get the same name.
    pub(crate) fn lease_name(&self, scope: &Scope) -> String {
        match scope.class.as_ref().filter(|_| self.reads_claims()) {
            Some(class) => format!("joiner-{}-{}", self.id, class.kind.to_lowercase()),
            None => format!("joiner-{}", self.id),
        }
    }

    /// A new step, unless it is a task of its own.
    pub(crate) fn step(&self, context: &Context) -> Option<Box<dyn ClaimStep>> {
        match self.run {
            Run::Step(new) => Some(new()),
            Run::StepWithCloud(new) => Some(new(context.cloud.as_ref()?.metered(self.id))),
            Run::Task(_) | Run::TaskWithCloud(_) => None,
        }
    }
}

impl Context {
    /// A context for some of the controllers, which waits only for their own kinds and requests.
    pub(crate) fn narrowed(&self, controllers: &[&ControllerDef]) -> Self {
        let mut kinds: Vec<_> =
            controllers.iter().flat_map(|it| it.kinds(ApiVersion::ALL)).collect();
        kinds.extend(controllers.iter().any(|it| it.reads_claims()).then_some(Kind::NodeClass));
        Self { kinds, resumed: Default::default(), api: self.api.with_own_limit(), ..self.clone() }
    }
}

/// A command-line flag that sets one field of [`Settings`]: its name, the field and its help.
pub(crate) struct Flag(pub(crate) &'static str, pub(crate) Field, pub(crate) &'static str);

#[derive(Clone, Copy)]
pub(crate) enum Field {
    /// A duration, with the smallest value that is accepted.
    Time(fn(&mut Settings) -> &mut Duration, Duration),
    TimeOrOff(fn(&mut Settings) -> &mut Option<Duration>),
    CountOrOff(fn(&mut Settings) -> &mut Option<usize>),
    Switch(fn(&mut Settings) -> &mut bool),
    /// A percentage, which is kept as a share.
    Percent(fn(&mut Settings) -> &mut f64),
    /// One of two words, of which the second means true.
    Policy([&'static str; 2], fn(&mut Settings) -> &mut bool),
    /// Karpenter's list of feature gates.
    Gates,
}

/// The smallest timeout or interval. Zero would make a loop spin.
pub(crate) const MIN_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) const GC_GRACE: Flag = Flag(
    "gc-grace",
    Field::Time(|s| &mut s.gc_grace, Duration::ZERO),
    "How long the cloud may take to show a new instance; a provider may lengthen the default",
);

pub(crate) const METRICS_PER_NODE: Flag = Flag(
    "metrics-per-node",
    Field::Switch(|s| &mut s.metrics_per_node),
    "Export series for each Node and claim",
);

pub(crate) const MIN_SAVING: Flag = Flag(
    "min-saving",
    Field::Percent(|s| &mut s.min_saving),
    "The share of its nodes' price that a move of consolidation must save",
);
