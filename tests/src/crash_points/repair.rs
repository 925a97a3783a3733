//! An unhealthy node goes whatever protects its pods, and one that recovers in time is left as it was.

use std::time::Duration;

use cloudprovider::RepairPolicy;
use controllers::Controller::{self, *};
use lifecycle_core::ConditionStatus;
use serde_json::json;
use testbed::Verb;

use super::{
    crash::{Action, Crash, Point, start_unobserved},
    sweep::{Scenario, crash_in_both_versions},
};
use crate::harness::{site::*, *};

const DEADLINE: &str = "karpenter.sh/nodeclaim-termination-timestamp";

/// A Node that has been NotReady for too long, with a pod whose budget allows no eviction.
struct UnhealthyNode {
    name: String,
    pod: String,
    budget: String,
}

impl Scenario for UnhealthyNode {
    const CONTROLLERS: &[Controller] = &[Disruption, Termination];
    const OTHERS: &[Controller] = &[];

    fn required(Version { claims, .. }: Version) -> Vec<Action> {
        let writes = [(Verb::Delete, claims), (Verb::Patch, claims), (Verb::Delete, "pods")];
        writes.map(|(verb, resource)| Action::write(verb, resource)).into()
    }

    /// The rest of the teardown is the same as in a claim's life.
    fn stops_at(point: &Point, version: Version) -> bool {
        point.earlier == 0 && Self::required(version).contains(&point.action)
    }

    async fn prepare(site: &mut Site) -> Self {
        let policy = RepairPolicy::new("Ready", ConditionStatus::False, Duration::from_secs(1));
        site.describe_cloud(|info| info.repair_policies = vec![policy]);
        let _joiner = start_unobserved(site, &[Launch, Registration]).await;
        let (name, _) = site.machine("a", json!({})).await;
        let pod = site.run_pod("web", &name, json!({})).await;
        let budget = site.budget("budget", json!({"app": pod})).await;
        let since = now() - Duration::from_mins(1);
        let not_ready = json!({"type": "Ready", "status": "False", "lastTransitionTime": since});
        let status = json!({"status": {"conditions": [not_ready]}});
        site.patch("nodes", &format!("{name}/status"), &status).await;
        Self { name, pod, budget }
    }

    async fn drive(&self, site: &Site, _: &Crash<'_>) {
        site.wait_removed(&self.name).await;
        // No kubelet runs here, so a deleted pod stays.
        let pod = site.get("pods", &self.pod).await;
        assert_eq!(pod["metadata"]["deletionGracePeriodSeconds"], 1);
        assert_eq!(site.cloud.instances(), []);
    }
}

/// The Node becomes Ready again between the crash and the restart.
struct RecoveringNode(UnhealthyNode);

impl Scenario for RecoveringNode {
    const CONTROLLERS: &[Controller] = &[Disruption];
    const OTHERS: &[Controller] = &[];

    fn required(version: Version) -> Vec<Action> {
        [Verb::Delete, Verb::Patch].map(|verb| Action::write(verb, version.claims)).into()
    }

    fn stops_at(point: &Point, version: Version) -> bool {
        point.writes(&[version.claims, "nodes"])
    }

    async fn prepare(site: &mut Site) -> Self {
        Self(UnhealthyNode::prepare(site).await)
    }

    async fn while_stopped(&self, site: &Site) {
        site.set_ready(&self.0.name, "True").await;
    }

    async fn drive(&self, site: &Site, crash: &Crash<'_>) {
        let (UnhealthyNode { name, pod, budget }, claims) = (&self.0, site.version.claims);
        let has_deadline = async || {
            let claim = site.get_claim(name).await;
            !claim["metadata"]["annotations"][DEADLINE].is_null()
        };
        until("the crash or the end of the repair", async || {
            crash.is_reached() || is_deleting(&site.get_claim(name).await) && has_deadline().await
        })
        .await;
        crash.wait_restarted("start", |_| true).await;
        if !is_deleting(&site.get_claim(name).await) {
            crash.wait_drift_check().await;
            assert!(!is_deleting(&site.get_claim(name).await), "{name} recovered and was deleted");
            assert!(!has_deadline().await, "{name} is not deleting, but has a deadline");
            site.delete(claims, name).await;
        }

        let must_obey_budget = !has_deadline().await;
        let _termination = start_unobserved(site, &[Termination]).await;
        if must_obey_budget {
            site.wait_message(name, "Drained", budget).await;
            assert!(!is_deleting(&site.get("pods", pod).await), "{pod} went against its budget");
            site.allow(budget, 1).await;
        }
        site.wait_removed(name).await;
        assert_eq!(site.cloud.instances(), []);
    }
}

#[test]
fn an_unhealthy_node_goes_despite_a_crash_at_every_point() {
    crash_in_both_versions::<UnhealthyNode>();
}

#[test]
fn a_node_that_recovers_after_a_crash_at_any_point_keeps_no_deadline() {
    crash_in_both_versions::<RecoveringNode>();
}
