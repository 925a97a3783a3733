//! Tells from their Leases whether the controllers run.

use std::{collections::BTreeSet, fmt, sync::atomic::Ordering, time::Duration};

use cluster_state::View;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, api::ListParams};
use serde::Serialize;

use super::{
    Inspector,
    status::{WIDTH, wrap},
};
use crate::{
    Controller, Error, Settings, clock,
    runtime::{published, time_left, within},
};

/// A command's result, after what [`Inspector::warning`] has said.
#[derive(Debug, Serialize)]
pub struct Report<T> {
    /// Why the result may be out of date.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// The result.
    #[serde(flatten)]
    pub body: T,
}

impl<T: fmt::Display> fmt::Display for Report<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", paragraph(self.warning.as_deref()), self.body)
    }
}

/// The warning with an empty line after it, or nothing.
pub(super) fn paragraph(warning: Option<&str>) -> String {
    warning.map(|it| wrap(it, WIDTH).join("\n") + "\n\n").unwrap_or_default()
}

impl Inspector {
    /// Joiner's Leases in all namespaces; `None` if the user may not list them.
    pub(super) async fn leases(&self) -> Result<Option<Vec<Lease>>, Error> {
        let (api, own) =
            (kube::Api::all(self.client.clone()), ListParams::default().labels(published::KEY));
        let action = || "list leases.coordination.k8s.io".into();
        match within(Settings::default().request_timeout, action, api.list(&own)).await {
            Err(error) if error.code() == Some(403) => {
                if !self.has_warned.swap(true, Ordering::Relaxed) {
                    tracing::warn!("{error}; the controllers are taken to run, with default flags");
                }
                Ok(None)
            }
            outcome => Ok(Some(outcome?.items)),
        }
    }

    /// Says which controllers are not running, if any.
    pub async fn warning(&self) -> Result<Option<String>, Error> {
        let leases = self.leases().await?;
        Ok(leases.and_then(|it| warning(&self.cluster.view(), &it, clock::now())))
    }
}

/// When the Lease was last written, and whether it is still held.
fn renewal(lease: &Lease, now: Timestamp) -> Option<(Timestamp, bool)> {
    let spec = lease.spec.as_ref().filter(|_| lease.labels().contains_key(published::KEY))?;
    let renewed = spec.renew_time.as_ref()?.0;
    let duration = Duration::from_secs(spec.lease_duration_seconds?.try_into().ok()?);
    let has_holder = spec.holder_identity.as_ref().is_some_and(|it| !it.is_empty());
    Some((renewed, has_holder && time_left(renewed, duration, now).is_some()))
}

/// The controller and the kind of node class in a Lease's name, unless a user has chosen that name.
fn subject(lease: &Lease) -> Option<(Controller, Option<&str>)> {
    let mut parts = lease.metadata.name.as_ref()?.strip_prefix("joiner-")?.splitn(2, '-');
    Some((parts.next()?.parse().ok()?, parts.next()))
}

fn warning(view: &View, leases: &[Lease], now: Timestamp) -> Option<String> {
    let all = leases.iter().filter_map(|it| Some((subject(it), renewal(it, now)?)));
    let (held, free): (Vec<_>, Vec<_>) = all.partition(|(_, (_, is_held))| *is_held);
    if held.is_empty() {
        return Some(match free.iter().map(|(_, (renewed, _))| renewed).max() {
            Some(last) => format!(
                "No controller is running: none has held its Lease since {last:.0}. No node is launched or removed until Joiner runs again, and the conditions below may be out of date."
            ),
            None => "No controller has a Lease, so Joiner is not running, or runs without leader election.".into(),
        });
    }
    let classes: BTreeSet<_> = view
        .pools()
        .filter_map(|it| Some(it.template.class.as_ref()?.kind.kind.to_lowercase()))
        .collect();
    // Other Leases are left from another provider, or from another way to run the controllers.
    let is_missed = |(controller, class): &(Controller, Option<&str>)| {
        let takes_over = |(other, its_class): (Controller, Option<&str>)| {
            other == *controller && its_class.zip(*class).is_none_or(|(a, b)| a == b)
        };
        controller.definition().reads_claims()
            && class.is_none_or(|it| classes.contains(it))
            && !held.iter().any(|(subject, _)| subject.is_none_or(takes_over))
    };
    let missed = free.iter().filter_map(|(subject, _)| subject.filter(is_missed));
    let names: BTreeSet<_> = missed.map(|(controller, _)| controller.name()).collect();
    let names = Vec::from_iter(names).join(", ");
    (!names.is_empty())
        .then(|| format!("Not running, because no process holds its Lease: {names}."))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::*;

    #[test]
    fn only_controllers_that_nothing_has_taken_over_are_reported() {
        let lease = |name: &str, holder: &str, seconds| -> Lease {
            let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": 15, "renewTime": ago(seconds)});
            let metadata = json!({"name": name, "labels": {published::KEY: "true"}});
            serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
        };
        let (held, dead) = (|name| lease(name, "a", 14), |name| lease(name, "a", 90));
        let (launch, gc) = ("joiner-launch-fakenodeclass", "joiner-gc-fakenodeclass");
        let fixture = Fixture::new([pool("default", json!({}))]);
        for (leases, expected) in [
            (vec![], Some("or runs without leader election")),
            (vec![held(launch), held(gc)], None),
            (
                vec![dead(launch), dead(gc)],
                Some("none has held its Lease since 2027-01-15T07:58:30Z"),
            ),
            (vec![lease(launch, "", 0)], Some("No controller is running")),
            (vec![dead("karpenter-leader-election")], Some("No controller is running")),
            (vec![held(launch), dead(gc)], Some("holds its Lease: gc.")),
            (vec![held("joiner-gc-other"), dead(gc)], Some("holds its Lease: gc.")),
            (vec![held(launch), dead("joiner-gc-other"), dead("joiner-kwok")], None),
            (vec![held("joiner-counter"), dead("joiner-counter-fakenodeclass")], None),
            (vec![dead("joiner-counter"), held("joiner-counter-fakenodeclass")], None),
            (vec![held("karpenter-leader-election"), dead(gc)], None),
        ] {
            let found = warning(&fixture.cluster.view(), &leases, NOW);
            assert_eq!(found.is_some(), expected.is_some(), "{found:?} for {leases:?}");
            assert!(found.unwrap_or_default().contains(expected.unwrap_or_default()), "{leases:?}");
        }
    }
}
