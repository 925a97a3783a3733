//! Leaves a controller to another process that runs it under another Lease.
//!
//! A process without a provider or `--node-class` serves every class under `joiner-<controller>`.
//! One with a class takes `joiner-<controller>-<kind>`. It is the one that gives way, so that no
//! class is left without the controller.

use std::convert::Infallible;

use lifecycle_core::text::one_line;

use super::{Context, ControllerDef, Election, Scope, age, within};
use crate::{Controller, clock, hash::HashMap};

/// Reads the other Leases once in each Lease duration, on a standby too.
pub(crate) async fn follow_rivals(
    election: &Election,
    context: &Context,
    controllers: &[&ControllerDef],
) -> Infallible {
    let (settings, mut renewals) = (&context.settings, HashMap::default());
    let shared = controllers.iter().filter(|def| {
        // The other process lacks the hooks, and so leaves their claims to this one.
        let has_hooks = def.id == Controller::Registration && !context.hooks.is_empty();
        context.scope.class.is_some() && def.may_serve_every_class() && !has_hooks
    });
    let shared: Vec<_> = shared.map(|def| (def.id, def.lease_name(&Scope::default()))).collect();
    loop {
        for (controller, name) in &shared {
            let action = || format!("get leases.coordination.k8s.io {name}");
            // A Lease that cannot be read leaves the controller here. The election reports an outage.
            let lease = within(settings.request_timeout, action, election.api.get_opt(name)).await;
            let spec = lease.ok().flatten().and_then(|it| it.spec).unwrap_or_default();
            // The holder's clock may differ, so it counts only until a renewal can be seen.
            let renewed = spec.renew_time.map(|it| it.0);
            let is_alive = match renewals.insert(name, renewed) {
                Some(earlier) => earlier != renewed,
                None => renewed.is_some_and(|it| age(it, clock::now()) < settings.lease_duration),
            };
            let holder = spec.holder_identity.filter(|it| is_alive && !it.is_empty());
            let rival = holder.filter(|it| *it != election.identity);
            let has_changed = match rival {
                Some(_) => context.rivals.taken.lock().insert(*controller),
                None => context.rivals.taken.lock().remove(controller),
            };
            if !has_changed {
                continue;
            }
            context.rivals.changed.notify_waiters();
            match rival.map(|it| one_line(&it, 200)) {
                Some(holder) => tracing::info!(
                    "leaving the {controller} controller to {holder}, which runs it for every class under the Lease {name}"
                ),
                None => tracing::info!("taking the {controller} controller back"),
            }
        }
        tokio::time::sleep(settings.lease_duration).await;
    }
}

impl Context {
    pub(crate) fn has_rival(&self, controller: Controller) -> bool {
        self.rivals.taken.lock().contains(&controller)
    }

    /// Completes when another process takes or leaves one of `controllers`.
    pub(crate) fn rivals_changed(&self, controllers: &[Controller]) -> impl Future<Output = ()> {
        let taken = || Vec::from_iter(controllers.iter().map(|it| self.has_rival(*it)));
        let before = taken();
        async move {
            loop {
                let changed = self.rivals.changed.notified();
                if taken() != before {
                    return;
                }
                changed.await;
            }
        }
    }
}
