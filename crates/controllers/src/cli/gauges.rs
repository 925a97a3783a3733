//! Computes the gauges from the cache at each scrape. Only the leader of a controller exports that
//! controller's gauges, so a sum over all processes is right however they are deployed.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::runtime::{
    Context, ControllerDef,
    metrics::{Page, catalogue::*},
};

#[derive(Default)]
pub(super) struct Gauges {
    /// Set once the operator has been built.
    pub(super) operator: OnceLock<(Arc<Context>, Vec<&'static ControllerDef>)>,
    stale_since: Mutex<Option<Instant>>,
}

impl Gauges {
    pub(super) fn is_synced(&self) -> bool {
        self.operator.get().is_some_and(|(context, _)| context.cluster.is_synced())
    }

    /// Adds them to `text`, in Prometheus's text format.
    pub(super) fn render(&self, text: String) -> String {
        let mut page = Page::default();
        self.process(&mut page);
        if let Some((context, controllers)) = self.operator.get() {
            self.controllers(&mut page, context, controllers);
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

    fn controllers(&self, page: &mut Page, context: &Context, controllers: &[&ControllerDef]) {
        for def in controllers {
            let is_leading = context.api.is_leading() && !context.has_rival(def.id);
            page.put(&LEADING, &[&def.lease_name(&context.scope)], is_leading.into());
            // Gauges from a partial cache would look like those of a smaller cluster.
            if is_leading && context.narrowed(&[def]).is_synced() {
                (def.gauges)(page, context, &context.cluster.view());
            }
        }
    }
}
