//! The gauges that are read off the cache at each scrape. They cost nothing in between, and a
//! series cannot outlive its object.
//!
//! Each belongs to one controller and comes from its leader alone, so a sum over all processes is
//! right however they are deployed.

mod claims;
mod nodes;
mod page;
mod pools;

use std::sync::{Arc, OnceLock};

use clap::{Arg, ArgMatches};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::page::Page;
use super::tuning::{flag, switch};
use crate::{
    Controller::{self, Counter, Disruption, Provisioning},
    runtime::{Context, metrics::catalogue::*},
};

const PER_NODE: &str = "metrics-per-node";
const PER_POD: &str = "metrics-per-pod";

/// The flags for more detail, as far as they apply to `controllers`.
pub(super) fn args(controllers: &[Controller]) -> impl Iterator<Item = Arg> {
    let has = |controller| controllers.contains(&controller);
    [
        (PER_NODE, has(Counter) || has(Provisioning), "Export series for each Node and claim"),
        (PER_POD, has(Provisioning), "Export series for each pod"),
    ]
    .into_iter()
    .filter(|(_, applies, _)| *applies)
    .map(|(name, _, help)| switch(flag(name)).help(help).help_heading("Serving"))
}

pub(super) struct Gauges {
    /// Set once the operator has been built.
    pub(super) context: OnceLock<Arc<Context>>,
    per_node: bool,
    per_pod: bool,
    stale_since: Mutex<Option<Instant>>,
}

impl Gauges {
    pub(super) fn new(matches: &ArgMatches) -> Self {
        let is_on = |name| matches!(matches.try_get_one(name), Ok(Some(true)));
        Self {
            context: OnceLock::new(),
            per_node: is_on(PER_NODE),
            per_pod: is_on(PER_POD),
            stale_since: Mutex::default(),
        }
    }

    pub(super) fn is_synced(&self) -> bool {
        self.context.get().is_some_and(|context| context.cluster.is_synced())
    }

    /// Adds them to `text`, in Prometheus's text format.
    pub(super) fn render(&self, text: String) -> String {
        let mut page = Page::default();
        self.process(&mut page);
        if let Some(context) = self.context.get() {
            self.controllers(&mut page, context);
        }
        page.append_to(text)
    }

    fn process(&self, page: &mut Page) {
        let arch = match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        };
        let commit = option_env!("JOINER_COMMIT").unwrap_or_default();
        page.put(&BUILD_INFO, &[env!("CARGO_PKG_VERSION"), arch, commit], 1.0);
        let mut since = self.stale_since.lock();
        *since = (!self.is_synced()).then(|| since.unwrap_or_else(Instant::now));
        page.put(&SYNCED, &[], since.is_none().into());
        page.put(&UNSYNCED_TIME, &[], since.map_or(0.0, |since| since.elapsed().as_secs_f64()));
    }

    fn controllers(&self, page: &mut Page, context: &Context) {
        let is_leading = context.api.is_leading();
        for controller in &context.controllers {
            page.put(&LEADING, &[&context.scope.lease_name(*controller)], is_leading.into());
        }
        // Part of a cluster would pass for the whole.
        if !is_leading || !context.cluster.is_synced() {
            return;
        }
        let view = &context.cluster.view();
        if context.runs(Counter) {
            pools::usage(page, context, view);
            claims::stages(page, context, view);
            claims::conditions(page, context, view, self.per_node);
        }
        if context.runs(Disruption) {
            pools::budgets(page, context, view);
            claims::eligible(page, context, view);
        }
        if context.runs(Provisioning) {
            nodes::utilization(page, view);
            if self.per_node {
                nodes::each_node(page, view);
            }
            if self.per_pod {
                nodes::each_pod(page, view);
            }
        }
    }
}
