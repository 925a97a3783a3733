//! `cargo xtask generate`.

mod chart;
mod reference;

use std::fs;

use anyhow::{Context, Result, ensure};
use controllers::cli::{BUILT_IN, class_crds};
use lifecycle_api::all_crds;

const NOTICE: &str = "Written by `cargo xtask generate`.";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Write nothing, and fail if a file is out of date
    #[arg(long)]
    check: bool,
}

impl Args {
    fn write(&self, name: &str, wanted: &str) -> Result<()> {
        let path = crate::workspace().join(name);
        if !self.check {
            return fs::write(path, wanted).with_context(|| format!("cannot write {name}"));
        }
        let is_current = fs::read_to_string(path).is_ok_and(|stored| stored == wanted);
        ensure!(is_current, "{name} is out of date; run `cargo xtask generate`");
        Ok(())
    }
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let write_yaml = |name: &str, yaml: String| {
        args.write(&format!("charts/joiner/{name}.yaml"), &format!("# {NOTICE}\n{yaml}"))
    };
    for crd in all_crds().into_iter().chain(class_crds(BUILT_IN)) {
        let name = format!("generated/crds/{}.{}", crd.spec.names.plural, crd.spec.group);
        write_yaml(&name, serde_saphyr::to_string(&crd)?)?;
    }
    for provider in BUILT_IN {
        write_yaml(&format!("generated/{}", provider.name), chart::needs(provider)?)?;
    }
    args.write("docs/reference.md", &format!("<!-- {NOTICE} -->\n{}", reference::page()?))
}
