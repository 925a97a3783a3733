//! `joiner plan`: what Joiner would launch for some manifests in an empty cluster, or what an edit
//! would do and consolidation would save in a running one.

mod admission;
mod apply;
mod args;
mod assumed;
mod autoscalers;
mod catalogue;
mod cells;
mod cluster;
mod columns;
mod edit;
mod family;
mod files;
mod input;
mod launches;
mod limits;
mod overlays;
mod owners;
mod pools;
mod report;
mod requests;
mod row;
mod savings;
mod skipped;
mod source;
mod static_pools;
mod storage;
mod table;
mod warning;
mod workload;

use anyhow::{Result, ensure};
use controllers::cli::ProviderArgs;

pub use self::args::Args;
use self::{args::Format, files::Files, pools::PoolWarnings};

/// Prints the plan, and changes nothing.
pub async fn run(args: Args, provider: &ProviderArgs) -> Result<()> {
    let (files, warnings) = (Files::read(&args.files, args.recursive)?, PoolWarnings::default());
    if files.objects.is_empty() && !args.files.is_empty() {
        warnings.add_other("the files have no objects");
    }
    let has_nodes = args.cluster || files.has("Node");
    ensure!(
        has_nodes || args.output != Format::Html,
        "-o html shows what a cluster would save, so it needs --cluster or a dump that has Nodes"
    );
    let unplaced = if has_nodes {
        cluster::plan(&args, provider, files, &warnings).await?
    } else {
        launches::plan(&args, provider, files, &warnings).await?
    };
    let warnings = warnings.count();
    ensure!(
        !args.strict || unplaced + warnings == 0,
        "the plan fails --strict; pods that do not fit: {unplaced}, warnings: {warnings}"
    );
    Ok(())
}
