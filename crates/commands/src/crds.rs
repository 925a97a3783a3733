//! `joiner crds`.

use anyhow::Result;
use controllers::cli::{Providers, class_crds, output};
use lifecycle_api::{ApiVersion, all_crds, crds};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The API version whose CRDs to print; auto prints both
    #[arg(long, env, default_value = "auto", value_parser = ["auto", "v1", "v1alpha5"])]
    api: String,
    /// Print the CRDs of NodeOverlay and CapacityBuffer instead
    #[arg(long)]
    optional: bool,
    /// Print only the CRDs of the group joiner.internal, for a cluster that has Karpenter's
    #[arg(long, conflicts_with = "optional")]
    own: bool,
}

pub(crate) fn print(args: &Args, providers: Providers) -> Result<()> {
    if args.optional {
        let crds: Vec<serde_json::Value> =
            serde_saphyr::from_multiple(include_str!("optional-crds.yaml"))?;
        return output::yaml(&crds);
    }
    let version = ApiVersion::ALL.iter().find(|version| args.api == version.to_string());
    let mut all = version.map_or_else(all_crds, |version| crds(*version));
    all.retain(|crd| !args.own || crd.spec.group != "karpenter.sh");
    all.extend(
        class_crds(providers).filter(|crd| !args.own || crd.spec.group == "joiner.internal"),
    );
    output::yaml(&all)
}
