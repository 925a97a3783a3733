//! `joiner kwok groups`, `joiner kwok scale` and `joiner kwok pools`.

use anyhow::{Result, ensure};
use cloudprovider::{
    NodeGroups,
    kwok::{Kwok, KwokArgs, KwokError},
};
use controllers::cli::{
    ConnectionArgs,
    output::{self, Format},
};
use indicatif::{ProgressBar, ProgressStyle};
use lifecycle_api::ApiVersion;
use lifecycle_core::text::{first_few, one_line};
use serde_json::json;

const NO_GROUPS: &str =
    "kwok has no groups; pass --kwok-templates, or create cluster-autoscaler's kwok ConfigMaps";

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Lists the node groups
    Groups {
        /// The form of the list
        #[arg(short, long, default_value = "table")]
        output: Format,
        /// Count the cluster's nodes into the targets even though the templates are in a file
        #[arg(long)]
        live: bool,
        #[command(flatten)]
        source: Source,
    },
    /// Makes or deletes nodes until a group has a given size
    Scale {
        /// The group [default with --to-target: every group]
        #[arg(required_unless_present = "to_target")]
        group: Option<String>,
        /// How many nodes it should have
        #[arg(value_name = "N", required_unless_present = "to_target")]
        size: Option<usize>,
        /// Scale to the group's target
        #[arg(long, conflicts_with = "size")]
        to_target: bool,
        #[command(flatten)]
        source: Source,
    },
    /// Prints a node class and a pool for each group, for `kubectl apply -f -`
    Pools {
        /// The form of the manifests
        #[arg(short, long, default_value = "yaml", value_parser = ["yaml", "json"])]
        output: String,
        /// The API version of the pools; auto is v1
        #[arg(long, env, default_value = "auto", value_parser = ["auto", "v1", "v1alpha5"])]
        api: String,
        #[command(flatten)]
        source: Source,
    },
}

#[derive(clap::Args)]
pub(crate) struct Source {
    #[command(flatten)]
    kwok: KwokArgs,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Source {
    async fn connect(&self) -> Result<Kwok> {
        Ok(Kwok::connect(self.connection.connect().await?, self.kwok.options()).await?)
    }

    /// Connects to the cluster only if the files do not hold everything that is needed.
    async fn read(&self) -> Result<Kwok> {
        let options = self.kwok.options();
        if options.templates.is_none()
            && options.config.is_none()
            && options.instance_types.is_none()
        {
            return self.connect().await;
        }
        match Kwok::offline(options) {
            Err(KwokError::NeedsCluster) => self.connect().await,
            other => Ok(other?),
        }
    }
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Groups { output, live, source } => {
            let kwok = if live { source.connect().await? } else { source.read().await? };
            groups(&kwok, output).await
        }
        Command::Scale { group, size, source, .. } => {
            let kwok = source.connect().await?;
            match (group, size) {
                (Some(group), Some(size)) => scale(&kwok, &group, size).await,
                (group, _) => scale_to_targets(&kwok, group.as_deref()).await,
            }
        }
        Command::Pools { output, api, source } => {
            let version = if api == "v1alpha5" { ApiVersion::V1Alpha5 } else { ApiVersion::V1 };
            let manifests = source.read().await?.pool_manifests(version);
            ensure!(!manifests.is_empty(), NO_GROUPS);
            match output.as_str() {
                "json" => {
                    output::json(&json!({"apiVersion": "v1", "kind": "List", "items": manifests}))
                }
                _ => output::yaml(&manifests),
            }
        }
    }
}

async fn groups(kwok: &Kwok, format: Format) -> Result<()> {
    let groups = kwok.groups().await?;
    if groups.is_empty() {
        tracing::warn!("{NO_GROUPS}");
    }
    if format == Format::Json {
        return output::json(&groups);
    }
    let rows = groups.into_iter().map(|group| {
        [group.name, group.min.to_string(), group.max.to_string(), group.target.to_string()]
    });
    output::table(["NAME", "MIN", "MAX", "TARGET"], rows)
}

async fn scale_to_targets(kwok: &Kwok, only: Option<&str>) -> Result<()> {
    let mut groups = kwok.groups().await?;
    ensure!(!groups.is_empty(), NO_GROUPS);
    if let Some(name) = only {
        let known = first_few(&groups.iter().map(|group| &group.name).collect::<Vec<_>>(), 10);
        groups.retain(|group| group.name == name);
        ensure!(!groups.is_empty(), "there is no group {name:?}; the groups are {known}");
    }
    for group in groups {
        // A group can be above its maximum if the maximum was lowered.
        scale(kwok, &group.name, group.target.min(group.max)).await?;
    }
    Ok(())
}

async fn scale(kwok: &Kwok, group: &str, size: usize) -> Result<()> {
    let name = one_line(group, 100);
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}")?;
    let bar = ProgressBar::no_length().with_style(style).with_message(name.clone());
    let show = |done: usize, total: usize| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    };
    let result = kwok.scale(group, size, show).await;
    bar.finish_and_clear();
    result?;
    output::text(&format!("{name} has {size} node{}\n", if size == 1 { "" } else { "s" }))
}
