//! The flags of `joiner plan`, apart from the providers'.

use std::path::PathBuf;

use controllers::cli::{ConnectionArgs, ConsolidationArgs};

use crate::columns::Mapping;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    #[default]
    Table,
    Json,
    Html,
}

#[allow(missing_docs, reason = "clap would print it as the command's help")]
#[derive(clap::Args)]
pub struct Args {
    /// A file or a directory of pools, node classes and workloads, or a dump that has Nodes; - is standard input
    #[arg(short, long = "filename", value_name = "FILE", required_unless_present = "cluster", num_args = 1..)]
    pub(crate) files: Vec<PathBuf>,
    /// Read the subdirectories of directories too
    #[arg(short = 'R', long)]
    pub(crate) recursive: bool,
    /// Plan HorizontalPodAutoscalers at their maximum, and add the pods of CronJobs
    #[arg(long, conflicts_with = "cluster")]
    pub(crate) peak: bool,
    /// Fail if a pod does not fit, or if there is a warning about a pool, an overlay, missing requests or empty files
    #[arg(long)]
    pub(crate) strict: bool,
    /// Read the running cluster, and show what the pools in the files would replace and what consolidation would save; it changes nothing
    #[arg(long)]
    pub(crate) cluster: bool,
    /// Instance types and prices, as a table or as the exec provider's JSON, in place of a provider
    #[arg(long, value_name = "FILE")]
    pub(crate) catalogue: Option<PathBuf>,
    /// The title that one of the catalogue's columns has in your table, such as name='API Name'; it can be repeated
    #[arg(long = "column", value_name = "COLUMN=TITLE", requires = "catalogue")]
    pub(crate) columns: Vec<Mapping>,
    /// What the page of -o html writes before each price
    #[arg(long, value_name = "SYMBOL", default_value = "$")]
    pub(crate) currency: String,
    /// The form of the result; html is one page about a cluster's savings
    #[arg(short, long, value_enum, default_value_t)]
    pub(crate) output: Format,
    /// The most nodes over all pools
    #[arg(long, env, value_name = "N")]
    pub(crate) max_nodes: Option<usize>,
    /// The cluster's ID, which the exec provider passes to its script
    #[arg(long, env, value_name = "ID", default_value = "plan")]
    pub(crate) cluster_id: String,
    #[command(flatten)]
    pub(crate) consolidation: ConsolidationArgs,
    #[command(flatten)]
    pub(crate) connection: ConnectionArgs,
}
