//! `joiner crds`.

use anyhow::Result;
use controllers::cli::{Providers, class_crds, output};
use lifecycle_api::{ApiVersion, crds};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The API version whose CRDs to print; auto prints both
    #[arg(long, env, default_value = "auto", value_parser = ["auto", "v1", "v1alpha5"])]
    api: String,
    /// Print the CRDs of NodeOverlay and CapacityBuffer instead
    #[arg(long)]
    optional: bool,
}

pub(crate) fn print(args: &Args, providers: Providers) -> Result<()> {
    if args.optional {
        let crds: Vec<serde_json::Value> =
            serde_saphyr::from_multiple(include_str!("optional-crds.yaml"))?;
        return output::yaml(&crds);
    }
    let versions = ApiVersion::ALL
        .iter()
        .filter(|version| args.api == "auto" || args.api == version.to_string());
    output::yaml(
        &versions
            .flat_map(|version| crds(*version))
            .chain(class_crds(providers))
            .collect::<Vec<_>>(),
    )
}
