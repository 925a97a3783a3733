//! Sets up and runs a set of controllers.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use cloudprovider::{CloudProvider, RegistrationHook, checked::Checked};
use cluster_state::{Cluster, Kind, Timeouts, Watches};
use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    future::{BoxFuture, join_all, select_all},
    stream::BoxStream,
};
use k8s_openapi::api::core::v1::Node;
use kube::runtime::watcher::Event;
use lifecycle_api::{ApiVersion, Claim, ClassKind};
use tokio::{runtime::Handle, sync::watch, task::JoinSet, time::timeout};

use crate::{
    ClaimControl, Controller, Error, Settings,
    runtime::{
        Api, Cloud, Context, ControllerDef, Crds, Discovery, Election, Events, Leadership,
        OnOutage, Scope,
        definition::{RECORDS, Run},
        follow_rivals, optional_kinds, published, steps,
    },
    supply::Catalogues,
};

/// Configures an [`Operator`].
#[must_use]
pub struct Builder {
    client: kube::Client,
    controllers: BTreeMap<Controller, &'static ControllerDef>,
    provider: Option<Arc<dyn CloudProvider>>,
    settings: Settings,
    version: Option<ApiVersion>,
    cluster_id: Option<String>,
    scope: Scope,
    hooks: Vec<Arc<dyn RegistrationHook>>,
    leading: Leading,
    node_watch: Option<BoxStream<'static, Result<Event<Node>, ()>>>,
    /// What `build` does while the API server is down.
    pub(crate) on_outage: OnOutage,
}

enum Leading {
    Always,
    ByHost(watch::Receiver<bool>),
    ByLease { client: kube::Client, namespace: String, name: Option<String> },
}

impl Builder {
    /// Adds controllers to run.
    pub fn controllers(self, controllers: impl IntoIterator<Item = Controller>) -> Self {
        self.definitions(controllers.into_iter().map(Controller::definition))
    }

    /// Adds controllers without linking the others.
    pub(crate) fn definitions(mut self, all: impl Iterator<Item = &'static ControllerDef>) -> Self {
        self.controllers.extend(all.map(|def| (def.id, def)));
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
        Self { leading: Leading::ByHost(is_leader), ..self }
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
        let controllers: Vec<_> = self.controllers.into_values().collect();
        let calls_cloud = controllers.iter().find(|def| def.needs_provider());
        if let (Some(def), None) = (calls_cloud, &self.provider) {
            return Err(Error::NoProvider(def.id));
        }
        let discovery =
            Discovery::new(&self.client, self.settings.request_timeout).on_outage(self.on_outage);
        let (mut versions, mut installed) = (Vec::new(), Vec::new());
        if controllers.iter().any(|def| def.reads_claims()) {
            versions = self.version.map_or_else(|| ApiVersion::ALL.to_vec(), |only| vec![only]);
            installed = discovery.installed(self.version).await?;
        }
        // Without its records a controller would miss a pause, free a budget or buy in a loop.
        if writes_records(&controllers)
            && !discovery.serves(&Kind::PoolState.resource_type()).await?
        {
            return Err(Error::MissingPoolStates);
        }
        let mut crds: Vec<_> =
            versions.iter().map(|version| Crds::of_version(*version, &installed)).collect();
        let mut kinds: Vec<_> = controllers.iter().flat_map(|def| def.kinds(&versions)).collect();
        kinds.retain(|kind| !optional_kinds::is_switched_off(*kind, &self.settings));
        kinds.sort();
        kinds.dedup();
        let mut cluster_id = String::new();
        let provider = self.provider.map(Checked::new).transpose()?.map(Arc::new);
        if let Some(provider) = &provider {
            let info = provider.info();
            self.settings.allow_for_visibility(info.visibility_delay);
            if info.has_class_objects {
                let class = &info.class_kind;
                let resource = discovery.class(class).await?;
                // Only v1 cannot do without node classes.
                if resource.is_none() && installed.contains(&Kind::Claim(ApiVersion::V1)) {
                    return Err(Error::MissingCrd(format!("{} of {}", class.kind, class.group)));
                }
                crds.push(Crds::of_class(class.clone(), resource));
                kinds.push(Kind::NodeClass);
            }
            cluster_id = match self.cluster_id {
                Some(id) => id,
                None => discovery.cluster_id().await?,
            };
            self.hooks.extend(provider.registration_hooks());
            self.scope.class = Some(info.class_kind.clone());
            self.scope.provider = Some(info);
        }
        let registers = controllers.iter().any(|def| def.id == Controller::Registration);
        if !self.hooks.is_empty() && !registers {
            let names: Vec<_> = self.hooks.iter().map(|hook| hook.name()).collect();
            tracing::warn!(
                "this process does not run the registration controller, so it never calls its registration hooks ({}); its claims wait for a process that has them and runs registration",
                names.join(", ")
            );
        }

        // A dry run must not keep the real controller from its Lease.
        let acting: Vec<_> =
            controllers.iter().filter(|def| !self.settings.is_dry_run(def.id)).collect();
        let (leadership, election) = match self.leading {
            Leading::Always => (Leadership::Always, None),
            Leading::ByLease { .. } if acting.is_empty() => (Leadership::Always, None),
            Leading::ByHost(is_leader) => (Leadership::Host(is_leader), None),
            Leading::ByLease { client, namespace, name } => {
                let names = match name {
                    Some(name) => vec![name],
                    None => acting.iter().map(|def| def.lease_name(&self.scope)).collect(),
                };
                let settings = published::encode(&self.settings, &self.scope);
                let election = Election::new(
                    client,
                    &namespace,
                    names,
                    self.settings.lease_duration,
                    settings,
                );
                (election.leadership(), Some(Arc::new(election)))
            }
        };
        let cluster = Cluster::new(kinds.iter().copied());
        for version in ApiVersion::ALL.iter().copied().filter(|it| !versions.contains(it)) {
            cluster.set_served(Kind::Claim(version), false);
            cluster.set_served(Kind::Pool(version), false);
        }
        crds.iter().for_each(|crds| crds.drop_missing(&cluster));
        let mut timeouts = Timeouts::default();
        (timeouts.request, timeouts.watch) =
            (self.settings.request_timeout, self.settings.watch_timeout);
        let context = Context {
            watches: Watches::new(self.client.clone(), cluster.clone(), timeouts, None),
            api: Api::new(self.client, cluster.clone(), leadership.clone(), timeouts),
            cloud: provider.map(|provider| {
                Cloud::new(provider, cluster_id, leadership.clone())
                    .with_reserved_capacity(self.settings.reserved_capacity)
            }),
            catalogues: Arc::new(Catalogues::new(&cluster)),
            events: Events::default(),
            settings: self.settings,
            scope: Arc::new(self.scope),
            hooks: self.hooks,
            rivals: Default::default(),
            cluster,
            record_locks: Arc::default(),
            resumed: Arc::default(),
            kinds,
        };
        Ok(Operator {
            context: Arc::new(context),
            controllers,
            leadership,
            election,
            election_runtime: None,
            discovery: discovery.on_outage(OnOutage::Retry),
            crds,
            node_watch: self.node_watch,
        })
    }
}

/// A set of controllers over one cache.
pub struct Operator {
    pub(crate) context: Arc<Context>,
    pub(crate) controllers: Vec<&'static ControllerDef>,
    leadership: Leadership,
    election: Option<Arc<Election>>,
    /// Where Leases are renewed, if not on the runtime that runs the controllers.
    pub(crate) election_runtime: Option<Handle>,
    discovery: Discovery,
    crds: Vec<Crds>,
    node_watch: Option<BoxStream<'static, Result<Event<Node>, ()>>>,
}

impl Operator {
    /// Starts to configure an operator.
    pub fn builder(client: kube::Client) -> Builder {
        Builder {
            client,
            controllers: BTreeMap::new(),
            provider: None,
            settings: Settings::default(),
            version: None,
            cluster_id: None,
            scope: Scope::default(),
            hooks: Vec::new(),
            leading: Leading::Always,
            node_watch: None,
            on_outage: OnOutage::Fail,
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

    /// Runs until `shutdown` completes, and then releases its Leases. Each controller and each
    /// watch is a task of the current runtime. It fails only for what no retry can fix, such as a
    /// missing permission at start-up.
    pub async fn run(mut self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let mut tasks = JoinSet::new();
        self.spawn_watches(&mut tasks);
        self.spawn_controllers(&mut tasks);
        let ended = tokio::select! {
            biased;
            () = shutdown => None,
            ended = tasks.join_next() => ended,
        };
        tasks.shutdown().await;
        if let Some(election) = &self.election {
            election.release().await;
        }
        match ended.map(|ended| ended.map_err(|aborted| aborted.try_into_panic())) {
            Some(Ok(error)) => Err(error),
            Some(Err(Ok(panic))) => std::panic::resume_unwind(panic),
            Some(Err(Err(_))) | None => Ok(()),
        }
    }

    fn spawn_watches(&mut self, tasks: &mut JoinSet<Error>) {
        let mut built_in = self.context.kinds.clone();
        for crds in std::mem::take(&mut self.crds) {
            built_in.retain(|kind| !crds.kinds().contains(kind));
            tasks.spawn(crds.follow(Context::clone(&self.context), self.discovery.clone()));
        }
        let required = writes_records(&self.controllers).then_some(Kind::PoolState);
        let is_optional =
            |kind: &mut Kind| optional_kinds::KINDS.contains(kind) && Some(*kind) != required;
        for kind in built_in.extract_if(.., is_optional) {
            let (context, discovery) = (self.context.clone(), self.discovery.clone());
            tasks.spawn(async move {
                let Context { cluster, watches, .. } = &*context;
                match optional_kinds::follow(kind, cluster, watches, &discovery).await {}
            });
        }
        for kind in built_in {
            let (context, from_host) =
                (self.context.clone(), self.node_watch.take_if(|_| kind == Kind::Node));
            tasks.spawn(async move {
                let Some(events) = from_host else {
                    return context.watches.follow(kind).await.into();
                };
                context.cluster.follow_nodes(events).await;
                std::future::pending().await
            });
        }
    }

    fn spawn_controllers(&self, tasks: &mut JoinSet<Error>) {
        let (mut steps, mut acting) = (Vec::new(), Vec::new());
        for &def in &self.controllers {
            let mut context = self.context.narrowed(&[def]);
            if context.settings.is_dry_run(def.id) {
                (context.api, context.events) = (context.api.dry_run(), Events::DISCARD);
            } else {
                acting.push(context.clone());
            }
            match (def.run, context.cloud.as_ref().map(|cloud| cloud.metered(def.id))) {
                (Run::Task(run), _) => self.spawn(tasks, &[def], context, run),
                (Run::TaskWithCloud(run), Some(cloud)) => {
                    self.spawn(tasks, &[def], context, move |context| run(context, cloud.clone()))
                }
                _ => steps.push(def),
            }
        }
        if !steps.is_empty() {
            self.spawn(tasks, &steps.clone(), self.context.narrowed(&steps), move |context| {
                let steps = steps.iter().filter(|def| !context.has_rival(def.id));
                let steps = steps.filter_map(|def| def.step(context));
                steps::run(context, steps.collect()).boxed()
            });
        }
        let mut sender = self.context.narrowed(&[]);
        if acting.is_empty() && !self.controllers.is_empty() {
            sender.api = sender.api.dry_run();
        }
        self.spawn(tasks, &[], sender, |context| context.send_events().boxed());

        let Some(election) = self.election.clone() else { return };
        let runtime = self.election_runtime.clone().unwrap_or_else(Handle::current);
        let (context, controllers) = (self.context.clone(), self.controllers.clone());
        tasks.spawn_on(campaign(election, context, controllers, acting), &runtime);
    }

    /// Runs `run` whenever this process leads. Losing the leadership drops it with all that it has
    /// in flight, which is safe because every controller survives being killed at any point.
    fn spawn(
        &self,
        tasks: &mut JoinSet<Error>,
        controllers: &[&ControllerDef],
        context: Context,
        run: impl Fn(&Context) -> BoxFuture<'_, Infallible> + Send + 'static,
    ) {
        let names: Vec<_> = controllers.iter().map(|def| def.id.name()).collect();
        let ids: Vec<_> = controllers.iter().map(|def| def.id).collect();
        let (mut leadership, controllers) = (self.leadership.clone(), names.join(","));
        tasks.spawn(async move {
            loop {
                leadership.gained().await;
                context.synced().await;
                let rivals_changed = context.rivals_changed(&ids);
                if !ids.is_empty() && ids.iter().all(|id| context.has_rival(*id)) {
                    rivals_changed.await;
                    continue;
                }
                if !controllers.is_empty() {
                    tracing::info!(controllers, "leading");
                }
                tokio::select! {
                    // Checked first on each wake-up, so that a process that was paused starts nothing.
                    biased;
                    () = leadership.lost() => {}
                    () = rivals_changed => continue,
                    never = run(&context) => match never {},
                }
                // The next leader's records are newer.
                context.cluster.forget_unsaved();
                context.catalogues.forget();
                if !controllers.is_empty() {
                    tracing::warn!(controllers, "lost leadership; standing by");
                }
            }
        });
    }
}

fn writes_records(controllers: &[&ControllerDef]) -> bool {
    controllers.iter().any(|def| def.rbac.contains(&RECORDS))
}

/// Competes for the Leases while one of the `acting` controllers has a current cache. A process in
/// which no controller can run must not keep the Leases from another.
async fn campaign(
    election: Arc<Election>,
    context: Arc<Context>,
    controllers: Vec<&'static ControllerDef>,
    acting: Vec<Context>,
) -> Error {
    let one_can_run = || select_all(acting.iter().map(|it| it.synced().boxed()));
    let all_go_stale = || join_all(acting.iter().map(|it| it.stale().boxed()));
    loop {
        one_can_run().await;
        let none_can_run = async {
            all_go_stale().await;
            while timeout(context.settings.lease_duration, one_can_run()).await.is_ok() {
                all_go_stale().await;
            }
        };
        tokio::select! {
            biased;
            error = election.campaign() => return error,
            never = follow_rivals(&election, &context, &controllers) => match never {},
            () = none_can_run => {}
        }
        tracing::warn!(
            "no controller can run on a stale cache; leaving the Leases to another process"
        );
        election.release().await;
    }
}
