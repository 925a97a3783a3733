//! A process that runs controllers.

use std::{num::NonZeroU32, process::ExitCode, sync::Arc};

use anyhow::{Result, bail};
use clap::{ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use cloudprovider::{CloudProvider, definition::switch};
use futures::{FutureExt, future::LocalBoxFuture};
use lifecycle_api::{ApiVersion, ClassKind};
use tracing::level_filters::LevelFilter;

use super::{
    BUILT_IN, ConnectionArgs, ProviderArgs, Providers, block_on, connect::rate_limited, flag::flag,
    gauges::Gauges, log_to_stderr, process::lease_runtime, serve::ServeArgs, shutdown_signal,
    tuning,
};
use crate::{
    Controller, Operator,
    runtime::{ControllerDef, Discovery, OnOutage},
};

type Provider = Arc<dyn CloudProvider>;
/// Takes a client and the cluster's ID.
type StartProvider =
    Box<dyn FnOnce(kube::Client, String) -> LocalBoxFuture<'static, Result<Provider>>>;

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Api {
    Auto,
    V1,
    V1alpha5,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Debug, Args)]
#[command(mut_arg("disable_leader_election", switch))]
struct ProcessArgs {
    #[command(flatten)]
    connection: ConnectionArgs,
    /// The most requests a second to the API server [default: no limit]
    #[arg(long, env, value_name = "N", help_heading = "Cluster")]
    kube_client_qps: Option<NonZeroU32>,
    /// The most requests in a burst above that rate [default: one second's worth]
    #[arg(long, env, value_name = "N", help_heading = "Cluster")]
    kube_client_burst: Option<NonZeroU32>,
    #[command(flatten)]
    serve: ServeArgs,
    /// Act at once, without a Lease
    #[arg(long, env, help_heading = "Leader election")]
    disable_leader_election: bool,
    /// One Lease for the whole process [default: one for each controller]
    #[arg(long, env, value_name = "NAME", help_heading = "Leader election")]
    leader_election_name: Option<String>,
    /// Where the Leases are [default: the pod's or the context's namespace]
    #[arg(long, env, value_name = "NAME", help_heading = "Leader election")]
    leader_election_namespace: Option<String>,
    /// error, warn, info or debug
    #[arg(long, env, value_name = "LEVEL", default_value = "info", value_parser = parse_level, help_heading = "Logging")]
    log_level: LevelFilter,
    /// The form of log lines, which go to standard error
    #[arg(long, env, default_value = "text", help_heading = "Logging")]
    log_format: LogFormat,
}

/// A binary, or a subcommand, that runs controllers. It takes only the flags that apply to them.
#[must_use]
pub struct Program {
    name: String,
    controllers: Vec<&'static ControllerDef>,
    providers: Providers,
    own_provider: Option<StartProvider>,
}

impl Program {
    /// `joiner-<controller>`.
    pub fn single(controller: Controller) -> Self {
        Self::of(controller.definition()).with_providers(BUILT_IN)
    }

    /// Every controller in one process, or those of `--controllers`.
    pub fn all(name: &str) -> Self {
        let controllers = Controller::ALL.iter().map(|it| it.definition()).collect();
        Self { name: name.into(), controllers, providers: BUILT_IN, own_provider: None }
    }

    /// `joiner-<controller>` without `--provider`. It links no other controller and no provider.
    pub fn of(def: &'static ControllerDef) -> Self {
        let name = format!("joiner-{}", def.id);
        Self { name, controllers: vec![def], providers: &[], own_provider: None }
    }

    /// Lets `--provider` name these providers, and no others.
    pub fn with_providers(self, providers: Providers) -> Self {
        Self { providers, ..self }
    }

    /// Uses the provider that `start` makes from a client and the cluster's ID, in place of
    /// `--provider`.
    pub fn with_provider<P: CloudProvider>(
        mut self,
        start: impl AsyncFnOnce(kube::Client, String) -> Result<P> + 'static,
    ) -> Self {
        self.controllers.retain(|controller| !controller.is_kubelet());
        self.providers = &[];
        self.own_provider = Some(Box::new(|client, cluster_id| {
            async move { Ok(Arc::new(start(client, cluster_id).await?) as Provider) }.boxed_local()
        }));
        self
    }

    fn has(&self, test: fn(&ControllerDef) -> bool) -> bool {
        self.controllers.iter().copied().any(test)
    }

    fn takes_provider(&self) -> bool {
        !self.providers.is_empty() && self.has(ControllerDef::needs_provider)
    }

    /// Its flags, to use as a subcommand or to add to.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.name);
        if self.controllers.len() > 1 {
            let controllers = flag("controllers").value_name("NAMES").value_delimiter(',');
            let help = "The controllers to run, such as launch,gc [default: all]";
            command = command.arg(controllers.value_parser(str::parse::<Controller>).help(help));
        }
        if self.has(ControllerDef::reads_claims) {
            let api = flag("api").default_value("auto").value_parser(clap::value_parser!(Api));
            command = command.arg(
                api.help("The API version to serve; auto serves each one whose CRDs are installed"),
            );
        }
        if self.has(ControllerDef::may_serve_every_class) && self.own_provider.is_none() {
            let class = flag("node-class").value_name("GROUP/KIND").value_parser(parse_class_kind);
            command = command
                .arg(class.help(
                    "Without a provider, act only on claims and pools of this kind of class",
                ));
        }
        if self.has(ControllerDef::needs_provider) {
            let id = flag("cluster-id")
                .value_name("ID")
                .value_parser(clap::builder::NonEmptyStringValueParser::new());
            command = command.arg(id.help(
                "The ID that this cluster's instances carry [default: the UID of kube-system]",
            ));
        }
        if self.takes_provider() {
            let kubelet = flag("kwok-kubelet")
                .default_value("builtin")
                .value_parser(["builtin", "external"])
                .help_heading("kwok")
                .help("What acts as the kubelet; external leaves it to a real kwok controller");
            command = (command.args(ProviderArgs::flags(self.providers)))
                .args(self.has(ControllerDef::is_kubelet).then_some(kubelet));
        }
        let about = match self.controllers[..] {
            [only] => format!("Runs Joiner's {} controller", only.id),
            _ => "Runs Joiner's controllers in one process".into(),
        };
        ProcessArgs::augment_args(command)
            .args(tuning::args(&self.controllers, self.providers))
            .about(about)
            .long_about(None)
    }

    /// Parses the command line, and runs until SIGTERM or SIGINT.
    pub fn main(self) -> ExitCode {
        let matches = self.command().version(env!("CARGO_PKG_VERSION")).get_matches();
        block_on(self.run(&matches))
    }

    /// Runs with `matches` of its [`command`](Self::command), until SIGTERM or SIGINT.
    pub async fn run(self, matches: &ArgMatches) -> Result<()> {
        let args = ProcessArgs::from_arg_matches(matches)?;
        log_to_stderr(args.log_level, args.log_format == LogFormat::Json);
        super::karpenter::notes(matches).iter().for_each(|line| tracing::warn!("{line}"));
        let mut shutdown = std::pin::pin!(shutdown_signal()?);
        let operator = tokio::select! {
            () = &mut shutdown => return Ok(()),
            operator = self.start(&args, matches) => operator?,
        };
        operator.run(shutdown).await?;
        tracing::info!("stopped");
        Ok(())
    }

    async fn start(self, args: &ProcessArgs, matches: &ArgMatches) -> Result<Operator> {
        fn given<'a, T: Clone + Send + Sync + 'static>(
            matches: &'a ArgMatches,
            name: &str,
        ) -> Option<&'a T> {
            matches.try_get_one(name).ok().flatten()
        }
        let settings = tuning::settings(&self.controllers, matches);
        let chosen = matches.try_get_many::<Controller>("controllers").ok().flatten();
        let is_chosen = chosen.is_some();
        let takes_provider = self.takes_provider();
        let mut controllers = self.controllers;
        if let Some(chosen) = chosen {
            controllers.retain(|def| chosen.clone().any(|id| *id == def.id));
        }
        let (mut provider, flags) = (self.own_provider, ProviderArgs::new(self.providers, matches));
        if takes_provider && (flags.is_set() || controllers.iter().any(|def| def.needs_provider()))
        {
            let name = flags.definition()?.name;
            let start = flags.patient_start(settings.reserved_capacity)?;
            provider = Some(Box::new(|client, id| start(client, id).boxed_local()));
            let is_external =
                given::<String>(matches, "kwok-kubelet").is_some_and(|it| it == "external");
            if !is_chosen {
                controllers.retain(|def| def.runs_with(name) && !(is_external && def.is_kubelet()));
            }
        }
        let class = given::<ClassKind>(matches, "node-class");
        if provider.is_some() && class.is_some() {
            bail!(
                "--node-class and --provider exclude each other, since a provider has its own kind of class"
            );
        }

        let gauges = Arc::new(Gauges::default());
        args.serve.start(gauges.clone()).await?;
        // Waiting keeps the process healthy but unready. Exiting would add the kubelet's back-off
        // of up to five minutes to an outage.
        let on_outage = OnOutage::Retry;
        let mut client = args.connection.reach(on_outage).await?;
        if let Some(per_second) = args.kube_client_qps {
            client = rate_limited(client, per_second, args.kube_client_burst);
        }
        let mut builder = Operator::builder(client.clone()).definitions(controllers.into_iter());
        builder.on_outage = on_outage;
        if let Some(start) = provider {
            let discovery = Discovery::new(&client, settings.request_timeout).on_outage(on_outage);
            let id = match given::<String>(matches, "cluster-id") {
                Some(id) => id.clone(),
                None => discovery.cluster_id().await?,
            };
            builder = builder.provider(start(client, id.clone()).await?).cluster_id(id);
        }
        if let Some(class) = class {
            builder = builder.node_class(class.clone());
        }
        builder = match given(matches, "api") {
            Some(Api::V1) => builder.api_version(ApiVersion::V1),
            Some(Api::V1alpha5) => builder.api_version(ApiVersion::V1Alpha5),
            Some(Api::Auto) | None => builder,
        };
        let runtime = (!args.disable_leader_election).then(lease_runtime).transpose()?;
        if let Some(runtime) = &runtime {
            // A client of its own keeps its connections on that runtime, and has no rate limit.
            let connection = args.connection.clone();
            let client = runtime.spawn(async move { connection.reach(on_outage).await }).await??;
            let namespace = args
                .leader_election_namespace
                .as_deref()
                .filter(|it| !it.is_empty())
                .unwrap_or(client.default_namespace());
            let name = args.leader_election_name.as_deref();
            builder = builder.leader_election(client.clone(), namespace, name);
        }
        let mut operator = builder.settings(settings).build().await?;
        operator.election_runtime = runtime;
        if let [ControllerDef { keys: Some(keys), .. }] = operator.controllers[..] {
            operator.cluster().keep_only(keys);
        }
        gauges.operator.get_or_init(|| (operator.context.clone(), operator.controllers.clone()));
        Ok(operator)
    }
}

/// For Karpenter an empty level means `info`.
fn parse_level(text: &str) -> Result<LevelFilter, tracing::level_filters::ParseLevelFilterError> {
    if text.is_empty() { Ok(LevelFilter::INFO) } else { text.parse() }
}

fn parse_class_kind(text: &str) -> Result<ClassKind, &'static str> {
    match text.split('/').collect::<Vec<_>>()[..] {
        [group, kind] if !group.is_empty() && !kind.is_empty() => Ok(ClassKind::new(group, kind)),
        _ => Err("write it like karpenter.kwok.sh/KWOKNodeClass"),
    }
}
