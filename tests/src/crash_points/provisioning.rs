//! A pending pod gets exactly one claim and one instance.

use std::collections::BTreeSet;

use cloudprovider::fake::Method;
use controllers::Controller;
use serde_json::Value;
use testbed::{Request, Verb};
use tokio::time::Instant;

use super::{
    crash::{Action, Crash, Point},
    sweep::{Scenario, crash_in_both_versions},
};
use crate::harness::{site::*, *};

/// Fails unless `claim` is the only one that provisioning ever created, and has the only instance.
pub(super) async fn assert_only_purchase(site: &Site, claim: &str) {
    let is_created = |it: &Request| {
        it.is(Verb::Create, site.version.claims) && it.server_code.is_some_and(|code| code < 300)
    };
    let mut created: BTreeSet<_> =
        site.requests(is_created).into_iter().map(|it| it.name).collect();
    created.extend(site.claims().await.iter().map(|it| name(it).to_owned()));
    assert_eq!(created, [claim.to_owned()].into());
    assert_eq!(site.instance_ids(), [site.launched(claim).await]);
}

struct PendingPod {
    pod: String,
}

impl PendingPod {
    /// A process nominates each pod in its first round, since it has no memory of earlier ones.
    async fn wait_round(&self, site: &Site, crash: &Crash<'_>) {
        let has_nominated = |since: Instant| {
            let nominates = |it: &Request| {
                it.arrived >= since
                    && it.body["reason"] == "Nominated"
                    && it.body["involvedObject"]["name"] == self.pod
            };
            site.proxy.count(nominates) > 0
        };
        crash.wait_restarted("nominate the pod", has_nominated).await;
    }
}

impl Scenario for PendingPod {
    const CONTROLLERS: &[Controller] = &[Controller::Provisioning];
    const OTHERS: &[Controller] = &[Controller::Launch, Controller::Registration];

    fn required(version: Version) -> Vec<Action> {
        vec![Action::write(Verb::Create, version.claims)]
    }

    fn stops_at(point: &Point, version: Version) -> bool {
        point.writes(&[version.claims, version.pools, "poolstates"])
            || point.is_first_call(Method::InstanceTypes)
    }

    async fn prepare(site: &mut Site) -> Self {
        Self { pod: site.pending_pod("web", "1500m").await }
    }

    async fn drive(&self, site: &Site, crash: &Crash<'_>) {
        let claim = site.wait_new_claim(&[]).await;
        site.launched(&claim).await;
        self.wait_round(site, crash).await;
        site.boot(&claim).await;

        // A restart forgets that the claim registered, so only a process that saw it reports it.
        until("the pool to report the registration", async || {
            let pool = site.get(site.version.pools, &site.tag).await;
            crash.is_reached() || is_true(&pool, "NodeRegistrationHealthy")
        })
        .await;
        let is_nominated =
            |it: &Value| it["metadata"]["annotations"]["joiner/nominated-until"].is_string();
        site.wait_for(site.version.claims, &claim, "to be nominated", is_nominated).await;
        self.wait_round(site, crash).await;
        assert_only_purchase(site, &claim).await;
        let pool = site.get(site.version.pools, &site.tag).await;
        assert_ne!(condition(&pool, "LaunchesSucceeding")["status"], "False", "{pool}");
    }
}

#[test]
fn a_pending_pod_gets_one_machine_despite_a_crash_at_every_point() {
    crash_in_both_versions::<PendingPod>();
}
