//! `joiner status` and `joiner explain`.

use std::{io::ErrorKind, time::Duration};

use anyhow::{Result, ensure};
use controllers::cli::output::{self, Format};
use controllers::{
    Settings,
    cli::ConnectionArgs,
    inspect::{Inspector, Screen, Status},
};
use lifecycle_api::parse_duration;

#[derive(clap::Args)]
pub(crate) struct StatusArgs {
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
    /// A claim, Node, pool, pod, overlay or buffer; KIND/NAME, such as pod/web-0, picks one kind
    name: String,
    /// The pod's or the buffer's namespace [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The form of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    /// The controllers' value, if it is not the default
    #[arg(long, env, value_name = "DURATION", value_parser = parse_duration)]
    launch_timeout: Option<Duration>,
    /// The controllers' value, if it is not the default
    #[arg(long, env, value_name = "DURATION", value_parser = parse_duration)]
    registration_timeout: Option<Duration>,
    /// The controllers' value, if it is not the default
    #[arg(long, env, value_name = "DURATION")]
    initialization_timeout: Option<String>,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub(crate) async fn status(args: StatusArgs) -> Result<()> {
    let inspector = Inspector::new(args.connection.connect().await?).await?;
    if args.watch {
        return tokio::select! {
            error = inspector.follow() => Err(error.into()),
            outcome = keep_showing(&inspector, args.output) => match outcome {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
                _ => Ok(()),
            },
        };
    }
    inspector.load().await?;
    let status = Status::of(&inspector.cluster().view());
    match args.output {
        Format::Json => output::json(&status),
        Format::Table => output::text(&status.to_string()),
    }
}

async fn keep_showing(inspector: &Inspector, format: Format) -> std::io::Result<()> {
    let (mut screen, mut last) = (Screen::default(), String::new());
    loop {
        inspector.cluster().synced().await;
        let status = Status::of(&inspector.cluster().view());
        if format == Format::Table {
            screen.show(&status)?;
        } else {
            let line = serde_json::to_string(&status)? + "\n";
            if line != last {
                std::io::Write::write_all(&mut std::io::stdout(), line.as_bytes())?;
                last = line;
            }
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub(crate) async fn explain(args: ExplainArgs) -> Result<()> {
    let mut settings = Settings::default();
    settings.launch_timeout = args.launch_timeout.unwrap_or(settings.launch_timeout);
    settings.registration_timeout =
        args.registration_timeout.unwrap_or(settings.registration_timeout);
    if let Some(text) = args.initialization_timeout {
        settings.initialization_timeout =
            (text != "off").then(|| parse_duration(&text)).transpose()?;
    }

    let client = args.connection.connect().await?;
    let namespace = args.namespace.unwrap_or_else(|| client.default_namespace().into());
    let inspector = Inspector::new(client).await?;
    inspector.load().await?;
    let explanations = inspector.explain(&namespace, &args.name, &settings).await?;
    ensure!(
        !explanations.is_empty(),
        "{} is no claim, Node, pool or overlay, and no pod or buffer of the namespace {namespace}; `joiner status` shows what there is",
        args.name
    );
    match args.output {
        Format::Json => output::json(&explanations),
        Format::Table => output::text(
            &explanations.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"),
        ),
    }
}
