//! `cargo xtask generate`.

use std::fs;

use anyhow::{Context, Result, ensure};
use lifecycle_api::{ApiVersion, class_crds, crds};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write nothing, and fail if a file is out of date
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    for crd in ApiVersion::ALL.iter().flat_map(|version| crds(*version)).chain(class_crds()) {
        let name = format!("crds/{}.{}.yaml", crd.spec.names.plural, crd.spec.group);
        let wanted =
            format!("# Written by `cargo xtask generate`.\n{}", serde_saphyr::to_string(&crd)?);
        let path = crate::workspace().join(&name);
        if args.check {
            let is_current = fs::read_to_string(path).is_ok_and(|stored| stored == wanted);
            ensure!(is_current, "{name} is out of date; run `cargo xtask generate`");
        } else {
            fs::write(path, wanted).with_context(|| format!("cannot write {name}"))?;
        }
    }
    Ok(())
}
