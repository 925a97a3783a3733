//! `joiner crds`.

use anyhow::Result;
use lifecycle_api::{ApiVersion, class_crds, crds};

use crate::output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The API version whose CRDs to print; auto prints both
    #[arg(long, env, default_value = "auto", value_parser = ["auto", "v1", "v1alpha5"])]
    api: String,
}

pub(crate) fn print(args: &Args) -> Result<()> {
    let versions = ApiVersion::ALL
        .iter()
        .filter(|version| args.api == "auto" || args.api == version.to_string());
    output::yaml(
        &versions.flat_map(|version| crds(*version)).chain(class_crds()).collect::<Vec<_>>(),
    )
}
