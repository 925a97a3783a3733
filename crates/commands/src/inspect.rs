//! `joiner status`, `joiner explain` and `joiner history`.

use std::{fmt::Display, io::ErrorKind, time::Duration};

use anyhow::{Context, Result, ensure};
use controllers::cli::output::{self, Format};
use controllers::{
    cli::ConnectionArgs,
    inspect::{History, Inspector, Nodes, Report, Screen, Status},
};
use lifecycle_api::parse_duration;
use serde::Serialize;

/// A watch looks at its cache each second, and lists the Leases on every so many looks.
const LOOKS_PER_LEASE_LIST: usize = 5;

#[derive(clap::Args)]
pub(crate) struct StatusArgs {
    /// Show a row for each node: its machine, price and use, and what happens to it or why it stays
    #[arg(long)]
    nodes: bool,
    /// Keep it live until Ctrl-C; with -o json, print one line for each change
    #[arg(short, long)]
    watch: bool,
    /// The form of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Args)]
pub(crate) struct ExplainArgs {
    /// A claim, Node, pool, pod, overlay or buffer, or a node that has gone; KIND/NAME, such as pod/web-0, picks one kind
    name: String,
    /// The pod's or the buffer's namespace [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The form of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    /// The controllers' value [default: as their Leases say]
    #[arg(long, env, value_name = "DURATION", value_parser = parse_duration)]
    launch_timeout: Option<Duration>,
    /// The controllers' value [default: as their Leases say]
    #[arg(long, env, value_name = "DURATION", value_parser = parse_duration)]
    registration_timeout: Option<Duration>,
    /// The controllers' value [default: as their Leases say]
    #[arg(long, env, value_name = "DURATION")]
    initialization_timeout: Option<String>,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Args)]
pub(crate) struct HistoryArgs {
    /// A NodePool or a Provisioner [default: every pool]
    pool: Option<String>,
    /// How far to look back, such as 30m, 12h or 7d
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_period)]
    since: Duration,
    /// The form of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

/// Go's durations have no days.
fn parse_period(text: &str) -> Result<Duration> {
    match text.strip_suffix('d').and_then(|days| days.parse::<u32>().ok()) {
        Some(days) => Ok(Duration::from_hours(24) * days),
        None => Ok(parse_duration(text)?),
    }
}

fn print(format: Format, report: &(impl Display + Serialize)) -> Result<()> {
    match format {
        Format::Json => output::json(report),
        Format::Table => output::text(&report.to_string()),
    }
}

pub(crate) async fn history(args: HistoryArgs) -> Result<()> {
    let inspector = Inspector::new(args.connection.connect().await?).await?;
    inspector.load().await?;
    let warning = inspector.warning().await?;
    // `joiner status` and kubectl write a kind before the name.
    let pool = args.pool.as_deref().and_then(|it| it.rsplit('/').next());
    let body = History::of(&inspector.cluster().view(), pool, args.since);
    let body = body.with_context(|| format!("there is no pool {:?}", pool.unwrap_or_default()))?;
    print(args.output, &Report { warning, body })
}

pub(crate) async fn status(args: StatusArgs) -> Result<()> {
    let inspector = Inspector::new(args.connection.connect().await?).await?;
    if args.watch {
        return tokio::select! {
            error = inspector.follow() => Err(error.into()),
            outcome = keep_showing(&inspector, args.output, args.nodes) => match outcome {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
                _ => Ok(()),
            },
        };
    }
    inspector.load().await?;
    let warning = inspector.warning().await?;
    let view = inspector.cluster().view();
    match args.nodes {
        true => print(args.output, &Report { warning, body: Nodes::of(&view) }),
        false => print(args.output, &Report { warning, body: Status::of(&view) }),
    }
}

async fn keep_showing(
    inspector: &Inspector,
    format: Format,
    has_nodes: bool,
) -> std::io::Result<()> {
    let (mut screen, mut last, mut warning) = (Screen::default(), String::new(), None);
    for look in (0..LOOKS_PER_LEASE_LIST).cycle() {
        inspector.cluster().synced().await;
        if look == 0 {
            // The watches report an outage.
            warning = inspector.warning().await.unwrap_or(warning);
        }
        let (cluster, warning) = (inspector.cluster(), warning.clone());
        if has_nodes {
            let report = Report { warning, body: Nodes::of(&cluster.view()) };
            match format {
                Format::Table => screen.show_nodes(report)?,
                Format::Json => print_if_new(&report, &mut last)?,
            }
        } else {
            let report = Report { warning, body: Status::of(&cluster.view()) };
            match format {
                Format::Table => screen.show(&report)?,
                Format::Json => print_if_new(&report, &mut last)?,
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}

fn print_if_new(report: &impl Serialize, last: &mut String) -> std::io::Result<()> {
    let line = serde_json::to_string(report)? + "\n";
    if line != *last {
        std::io::Write::write_all(&mut std::io::stdout(), line.as_bytes())?;
        *last = line;
    }
    Ok(())
}

pub(crate) async fn explain(args: ExplainArgs) -> Result<()> {
    let parse = |text: String| (text != "off").then(|| parse_duration(&text)).transpose();
    let initialization = args.initialization_timeout.map(parse).transpose()?;
    let client = args.connection.connect().await?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().into());
    let inspector = Inspector::new(client).await?;
    inspector.load().await?;
    let mut settings = inspector.running_settings(&namespace, &args.name).await?;
    settings.launch_timeout = args.launch_timeout.unwrap_or(settings.launch_timeout);
    settings.registration_timeout =
        args.registration_timeout.unwrap_or(settings.registration_timeout);
    settings.initialization_timeout = initialization.unwrap_or(settings.initialization_timeout);
    let mut explanations = inspector.explain(&namespace, &args.name, &settings).await?;
    ensure!(
        !explanations.is_empty(),
        "{} is no claim, Node, pool or overlay, no pod or buffer of the namespace {namespace}, and no node in the history; `joiner status` shows what there is",
        args.name
    );
    explanations[0].warn(inspector.warning().await?);
    match args.output {
        Format::Json => output::json(&explanations),
        Format::Table => output::text(
            &explanations.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"),
        ),
    }
}
