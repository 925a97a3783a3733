//! A pool whose machine never registers pauses before it buys the next one.

use std::time::Duration;

use controllers::Controller::{self, *};
use serde_json::Value;
use testbed::{Request, Verb};

use super::{
    crash::{Action, Crash, Point, start_unobserved},
    sweep::{Scenario, crash_in_both_versions},
};
use crate::harness::{site::*, *};

const FIRST_PAUSE: Duration = Duration::from_secs(5);

/// A claim that was launched for a pending pod, and that is about to time out.
struct FailedLaunch {
    claim: String,
}

impl Scenario for FailedLaunch {
    const CONTROLLERS: &[Controller] = &[Provisioning, Launch];
    const OTHERS: &[Controller] = &[Termination];

    fn required(Version { claims, .. }: Version) -> Vec<Action> {
        let writes = [(Verb::Patch, claims), (Verb::Delete, claims), (Verb::Patch, "poolstates")];
        writes.map(|(verb, resource)| Action::write(verb, resource)).into()
    }

    /// Later writes of these kinds belong to the next claim.
    fn stops_at(point: &Point, version: Version) -> bool {
        point.earlier == 0 && Self::required(version).contains(&point.action)
    }

    async fn prepare(site: &mut Site) -> Self {
        let joiner = start_unobserved(site, Self::CONTROLLERS).await;
        site.pending_pod("web", "1500m").await;
        let claim = site.wait_new_claim(&[]).await;
        site.launched(&claim).await;
        drop(joiner);
        tokio::time::sleep(site.settings.registration_timeout).await;
        Self { claim }
    }

    /// Termination may be another process, which goes on while provisioning is down.
    async fn while_stopped(&self, site: &Site) {
        let _termination = start_unobserved(site, Self::OTHERS).await;
        let is_held = |event: &Value| {
            event["reason"] == "AwaitingProvisioning"
                && event["involvedObject"]["name"] == self.claim
        };
        until("termination to do all that it can", async || {
            let claim = site.try_get(site.version.claims, &self.claim).await;
            claim.is_none_or(|it| !is_deleting(&it))
                || site.list("events").await.iter().any(is_held)
        })
        .await;
    }

    async fn drive(&self, site: &Site, _: &Crash<'_>) {
        site.wait_new_claim(&[&self.claim]).await;
        let first = |filter: &dyn Fn(&Request) -> bool| site.requests(filter)[0].arrived;
        let failed = first(&|it| it.body.to_string().contains("joiner/failure"));
        let pause = first(&|it| it.is(Verb::Create, site.version.claims)).duration_since(failed);
        assert!(pause >= FIRST_PAUSE, "{} bought again after {pause:?}", site.tag);
    }
}

#[test]
fn a_pool_backs_off_despite_a_crash_at_every_point() {
    crash_in_both_versions::<FailedLaunch>();
}
