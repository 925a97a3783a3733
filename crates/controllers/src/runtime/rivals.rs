//! Warns when another process runs one of this process's controllers under another Lease.
//!
//! A process without a provider or `--node-class` serves every class under `joiner-<controller>`.
//! One with a class takes `joiner-<controller>-<kind>`. Neither keeps the other from leading.

use std::convert::Infallible;

use k8s_openapi::api::coordination::v1::Lease;
use kube::api::ListParams;
use lifecycle_core::text::one_line;

use super::{Context, ControllerDef, Election, Scope, within};
use crate::{
    Controller, Error,
    hash::{HashMap, HashSet},
};

/// Checks once in each Lease duration while this process leads, unless its role forbids that.
pub(crate) async fn warn_of_rivals(
    election: &Election,
    context: &Context,
    controllers: &[&ControllerDef],
) -> Infallible {
    let (mut renewals, mut reported) = (HashMap::default(), HashSet::default());
    loop {
        election.leadership().gained().await;
        let leases = match read(&election.api, context, controllers).await {
            Err(error) if error.code() == Some(403) => {
                tracing::debug!("not looking for another Lease of the same controller: {error}");
                return std::future::pending().await;
            }
            // The election reports an outage itself.
            outcome => outcome.unwrap_or_default(),
        };
        for (controller, lease) in leases {
            let (name, spec) =
                (lease.metadata.name.unwrap_or_default(), lease.spec.unwrap_or_default());
            // Only a renewal shows that the holder is alive, because its clock may differ.
            let earlier = renewals.insert(name.clone(), spec.renew_time.clone());
            let is_renewed = earlier.is_some_and(|earlier| earlier != spec.renew_time);
            let holder = spec.holder_identity.unwrap_or_default();
            let is_rival = is_renewed && !holder.is_empty() && holder != election.identity;
            if is_rival && reported.insert((name.clone(), holder.clone())) {
                let (holder, advice) = (one_line(&holder, 200), advice(&context.scope));
                tracing::warn!(
                    "{holder} runs the {controller} controller too, under the Lease {name}, so both write the same objects; {advice}"
                );
            }
        }
        tokio::time::sleep(context.settings.lease_duration).await;
    }
}

fn advice(scope: &Scope) -> String {
    match &scope.class {
        Some(class) => format!("pass --node-class {}/{} to that process", class.group, class.kind),
        None => "pass --node-class GROUP/KIND, with that Lease's kind, to this process".into(),
    }
}

/// The Leases under which another process may serve some of this one's objects.
async fn read(
    api: &kube::Api<Lease>,
    context: &Context,
    controllers: &[&ControllerDef],
) -> Result<Vec<(Controller, Lease)>, Error> {
    let (limit, mut found) = (context.settings.request_timeout, Vec::new());
    for def in controllers {
        if !def.may_serve_every_class() {
            continue;
        }
        let name = def.lease_name(&Scope::default());
        let leases = if context.scope.class.is_some() {
            let action = || format!("get leases.coordination.k8s.io {name}");
            Vec::from_iter(within(limit, action, api.get_opt(&name)).await?)
        } else {
            let action = || "list leases.coordination.k8s.io".into();
            let mut all = within(limit, action, api.list(&ListParams::default())).await?.items;
            let prefix = format!("{name}-");
            all.retain(|it| it.metadata.name.as_ref().is_some_and(|it| it.starts_with(&prefix)));
            all
        };
        found.extend(leases.into_iter().map(|lease| (def.id, lease)));
    }
    Ok(found)
}
