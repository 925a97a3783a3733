//! The flags that say where kwok's catalogue comes from.

use std::path::PathBuf;

use cloudprovider::kwok::KwokOptions;

use super::flag::switch;

/// The flags that say where kwok's catalogue comes from.
#[derive(Debug, Clone, clap::Args)]
#[allow(clippy::duplicated_attributes, reason = "each mut_arg is about another flag")]
#[command(
    next_help_heading = "kwok",
    mut_arg("kwok_skip_taint", switch),
    mut_arg("kwok_interruptions", switch)
)]
pub struct KwokArgs {
    /// cluster-autoscaler's kwok configuration, which says how templates form groups
    #[arg(long, env, value_name = "FILE")]
    kwok_config: Option<PathBuf>,
    /// Nodes to use as templates, in YAML or JSON
    #[arg(long, env, value_name = "FILE")]
    kwok_templates: Option<PathBuf>,
    /// Karpenter's kwok instance types; INSTANCE_TYPES_FILE_PATH works too
    #[arg(long, env, value_name = "FILE")]
    kwok_instance_types: Option<PathBuf>,
    /// Leave the taint kwok-provider=true:NoSchedule off nodes made from templates
    #[arg(long, env)]
    kwok_skip_taint: bool,
    /// Simulate an interruption of each Node that has the label joiner/interrupt-at
    #[arg(long, env)]
    pub(super) kwok_interruptions: bool,
}

impl KwokArgs {
    /// The provider's options.
    pub fn options(&self) -> KwokOptions {
        let mut options = KwokOptions::default();
        options.config.clone_from(&self.kwok_config);
        options.templates.clone_from(&self.kwok_templates);
        let upstream =
            || std::env::var_os("INSTANCE_TYPES_FILE_PATH").filter(|path| !path.is_empty());
        options.instance_types =
            self.kwok_instance_types.clone().or_else(|| upstream().map(Into::into));
        options.skip_taint = self.kwok_skip_taint;
        options
    }
}
