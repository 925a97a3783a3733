//! Sets up and runs a set of controllers.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc};

use cloudprovider::{CloudProvider, RegistrationHook};
use cluster_state::{Cluster, Feeds, Kind, Timeouts};
use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::{BoxFuture, select_all},
    stream::BoxStream,
};
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::Event;
use lifecycle_api::{ApiVersion, Claim, ClassKind};
use tokio::sync::watch;

use crate::{
    ClaimControl, Controller, Error, Settings, counter, disruption, gc, lifecycle, provisioning,
    runtime::{Api, Cloud, Context, Discovery, Election, Events, Leadership, Scope, metrics},
    termination,
};

/// Configures an [`Operator`].
#[must_use]
pub struct Builder {
    client: kube::Client,
    controllers: BTreeSet<Controller>,
    provider: Option<Arc<dyn CloudProvider>>,
    settings: Settings,
    version: Option<ApiVersion>,
    cluster_id: Option<String>,
    scope: Scope,
    hooks: Vec<Arc<dyn RegistrationHook>>,
    leading: Leading,
    node_watch: Option<BoxStream<'static, Result<Event<Node>, ()>>>,
}

enum Leading {
    Always,
    AsHostSays(watch::Receiver<bool>),
    ByLease { client: kube::Client, namespace: String, name: Option<String> },
}

impl Builder {
    /// Adds controllers to run.
    pub fn controllers(mut self, controllers: impl IntoIterator<Item = Controller>) -> Self {
        self.controllers.extend(controllers);
        self
    }

    /// Sets the cloud. The operator then touches only that provider's claims, pools and Nodes.
    pub fn provider(self, provider: Arc<dyn CloudProvider>) -> Self {
        Self { provider: Some(provider), ..self }
    }

    /// Replaces the default timers and limits.
    pub fn settings(self, settings: Settings) -> Self {
        Self { settings, ..self }
    }

    /// Serves one API version, not each one whose CRDs are installed.
    pub fn api_version(self, version: ApiVersion) -> Self {
        Self { version: Some(version), ..self }
    }

    /// Sets the ID that this cluster's instances carry. The default is the UID of `kube-system`.
    pub fn cluster_id(self, id: impl Into<String>) -> Self {
        Self { cluster_id: Some(id.into()), ..self }
    }

    /// Without a provider, touches only the claims and pools of this kind of node class.
    pub fn node_class(mut self, kind: ClassKind) -> Self {
        self.scope.class = Some(kind);
        self
    }

    /// Touches only the claims that `filter` accepts. Pool totals still count them all.
    pub fn claim_filter(mut self, filter: impl Fn(&Claim) -> bool + Send + Sync + 'static) -> Self {
        self.scope.filter = Some(Box::new(filter));
        self
    }

    /// Adds work that must finish before a Node counts as registered.
    pub fn registration_hook(mut self, hook: Arc<dyn RegistrationHook>) -> Self {
        self.hooks.push(hook);
        self
    }

    /// Acts only while `is_leader` holds true. Without this or an election, it always acts.
    pub fn leadership(self, is_leader: watch::Receiver<bool>) -> Self {
        Self { leading: Leading::AsHostSays(is_leader), ..self }
    }

    /// Acts only while it holds a Lease in `namespace` for each controller, or the one called
    /// `name`. `client` should have no rate limit and no retries, so that renewals are prompt.
    pub fn leader_election(
        self,
        client: kube::Client,
        namespace: &str,
        name: Option<&str>,
    ) -> Self {
        let (namespace, name) = (namespace.into(), name.map(Into::into));
        Self { leading: Leading::ByLease { client, namespace, name }, ..self }
    }

    /// Takes Nodes from the host's watcher, which must cover all Nodes, and opens no watch of its
    /// own for them.
    pub fn node_watch<E>(
        self,
        events: impl Stream<Item = Result<Event<Node>, E>> + Send + 'static,
    ) -> Self {
        Self { node_watch: Some(events.map_err(|_| ()).boxed()), ..self }
    }

    /// Finds out what the cluster serves, and checks that the controllers can run.
    pub async fn build(mut self) -> Result<Operator, Error> {
        let needy = self.controllers.iter().find(|controller| controller.needs_provider());
        if let (Some(controller), None) = (needy, &self.provider) {
            return Err(Error::NoProvider(*controller));
        }
        let discovery = Discovery::new(&self.client, self.settings.request_timeout);
        let versions = if self.controllers.iter().any(|controller| controller.reads_claims()) {
            discovery.versions(self.version).await?
        } else {
            Vec::new()
        };
        let mut kinds: BTreeSet<_> =
            self.controllers.iter().flat_map(|c| c.kinds(&versions)).collect();
        let (mut class, mut cluster_id) = (None, String::new());
        if let Some(provider) = &self.provider {
            let info = provider.info();
            class = discovery.class(&info, &versions).await?;
            kinds.extend(class.as_ref().map(|_| Kind::NodeClass));
            cluster_id = match self.cluster_id {
                Some(id) => id,
                None => discovery.cluster_id().await?,
            };
            self.hooks.extend(provider.registration_hooks());
            self.scope.class = Some(info.class_kind.clone());
            self.scope.provider = Some(info);
        }

        // A dry run must not keep the real controller from its Lease.
        let acts = |controller: &&Controller| {
            **controller != Controller::Disruption || !self.settings.dry_run
        };
        let acting: Vec<_> = self.controllers.iter().filter(acts).collect();
        let (leadership, election) = match self.leading {
            Leading::Always => (Leadership::Always, None),
            Leading::ByLease { .. } if acting.is_empty() => (Leadership::Always, None),
            Leading::AsHostSays(is_leader) => (Leadership::Host(is_leader), None),
            Leading::ByLease { client, namespace, name } => {
                let names = match name {
                    Some(name) => vec![name],
                    None => acting.iter().map(|c| self.scope.lease_name(**c)).collect(),
                };
                let election =
                    Election::new(client, &namespace, names, self.settings.lease_duration);
                (election.leadership(), Some(election))
            }
        };
        let cluster = Cluster::new(kinds.iter().copied());
        let mut timeouts = Timeouts::default();
        (timeouts.request, timeouts.watch) =
            (self.settings.request_timeout, self.settings.watch_timeout);
        let context = Context {
            feeds: Feeds::new(self.client.clone(), cluster.clone(), timeouts, class),
            api: Api::new(self.client, cluster.clone(), leadership.clone(), timeouts),
            cloud: self
                .provider
                .map(|provider| Cloud::new(provider, cluster_id, leadership.clone())),
            events: Events::default(),
            settings: self.settings,
            scope: self.scope,
            controllers: self.controllers,
            hooks: self.hooks,
            cluster,
            versions,
        };
        Ok(Operator {
            context: Arc::new(context),
            kinds,
            leadership,
            election,
            node_watch: self.node_watch,
        })
    }
}

/// A set of controllers over one cache.
pub struct Operator {
    pub(crate) context: Arc<Context>,
    kinds: BTreeSet<Kind>,
    leadership: Leadership,
    election: Option<Election>,
    node_watch: Option<BoxStream<'static, Result<Event<Node>, ()>>>,
}

impl Operator {
    /// Starts to configure an operator. Give it a client with `default_retry` off: kube would
    /// otherwise repeat an eviction that a disruption budget refuses until the request times out.
    pub fn builder(client: kube::Client) -> Builder {
        Builder {
            client,
            controllers: BTreeSet::new(),
            provider: None,
            settings: Settings::default(),
            version: None,
            cluster_id: None,
            scope: Scope::default(),
            hooks: Vec::new(),
            leading: Leading::Always,
            node_watch: None,
        }
    }

    /// The cache, which fills once the operator runs. A readiness probe should report
    /// [`Cluster::is_synced`].
    pub fn cluster(&self) -> Cluster {
        self.context.cluster.clone()
    }

    /// The writes that a host needs if it makes and removes machines itself.
    pub fn claim_control(&self) -> ClaimControl {
        ClaimControl::new(self.context.clone())
    }

    /// Runs until `shutdown` completes, and then releases its Leases. It fails only for what no
    /// retry cures, such as a missing permission at start-up.
    pub async fn run(mut self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let context = &self.context;
        let mut background: Vec<BoxFuture<'_, Error>> = vec![std::future::pending().boxed()];
        if let Some(events) = self.node_watch.take() {
            self.kinds.remove(&Kind::Node);
            let followed = context.cluster.follow_nodes(events);
            background.push(followed.then(|()| std::future::pending()).boxed());
        }
        background.extend(
            self.kinds.iter().map(|kind| context.feeds.follow(*kind).map(Error::from).boxed()),
        );
        if let Some(election) = &self.election {
            background.push(election.campaign(&context.cluster).boxed());
        }
        let background: futures::stream::FuturesUnordered<_> = background.into_iter().collect();
        let outcome = tokio::select! {
            () = shutdown => Ok(()),
            (Some(error), _) = background.into_future() => Err(error),
            never = lead(context, self.leadership.clone()) => match never {},
        };
        if let Some(election) = &self.election {
            election.release().await;
        }
        outcome
    }
}

/// Runs the controllers during each term of leadership. The end of a term drops them with all
/// that they have in flight, which is safe because they survive being killed at any point.
async fn lead(context: &Context, mut leadership: Leadership) -> Infallible {
    loop {
        leadership.gained().await;
        context.cluster.synced().await;
        let names: Vec<_> =
            context.controllers.iter().map(|controller| controller.name()).collect();
        tracing::info!(controllers = names.join(","), "leading");
        tokio::select! {
            // Checked first on each wake-up, so that a process that was paused starts nothing.
            biased;
            () = leadership.lost() => tracing::warn!("lost leadership; standing by"),
            (never, ..) = select_all(controllers(context)) => match never {},
        }
    }
}

fn controllers(context: &Context) -> Vec<BoxFuture<'_, Infallible>> {
    let mut running = vec![context.send_events().boxed(), metrics::observe(context).boxed()];
    if context.runs(Controller::Launch) || context.runs(Controller::Registration) {
        running.push(lifecycle::run(context).boxed());
    }
    for controller in &context.controllers {
        let cloud = context.cloud_for(*controller);
        running.extend(match controller {
            Controller::Launch | Controller::Registration => None,
            Controller::Counter => Some(counter::run(context).boxed()),
            Controller::Gc => cloud.map(|cloud| gc::run(context, cloud).boxed()),
            Controller::Termination => cloud.map(|cloud| termination::run(context, cloud).boxed()),
            Controller::Provisioning => {
                cloud.map(|cloud| provisioning::run(context, cloud).boxed())
            }
            Controller::Disruption => cloud.map(|cloud| disruption::run(context, cloud).boxed()),
            #[cfg(feature = "kwok")]
            Controller::Kwok => Some(crate::kubelet::run(context).boxed()),
        });
    }
    running
}
