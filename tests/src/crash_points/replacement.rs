//! A drifted node is replaced once, and a replacement that is undone leaves nothing behind.

use cloudprovider::fake::Method;
use controllers::Controller::{self, *};
use serde_json::{Value, json};
use testbed::Verb;

use super::{
    crash::{Action, Crash, Point, start_unobserved},
    provisioning::assert_only_purchase,
    sweep::{Scenario, crash_in_both_versions},
};
use crate::harness::{site::*, *};

const DISRUPTION: &str = "joiner/disruption";
const BACKOFF: &str = "joiner/replacement-backoff";

/// A machine with a pod that needs all of it, in a pool that has moved to another zone.
struct DriftedNode {
    old: String,
    pod: String,
}

impl DriftedNode {
    /// Waits until provisioning has answered, and returns the replacement's name.
    async fn wait_replacement(&self, site: &Site) -> String {
        let new = site.wait_new_claim(&[&self.old]).await;
        let names_it = |it: &Value| it["metadata"]["annotations"].to_string().contains(&new);
        site.wait_for(site.version.claims, &self.old, "to name its replacement", names_it).await;
        site.wait_for("nodes", &self.old, "to be tainted", is_leaving).await;
        new
    }

    /// Brings the disruption to where it waits for the replacement, and returns that one's name.
    async fn begin_replacing(site: &mut Site) -> (Self, String) {
        let this = Self::prepare(site).await;
        let _joiner = start_unobserved(site, Self::CONTROLLERS).await;
        let new = this.wait_replacement(site).await;
        site.wait_true(site.version.claims, &this.old, "DisruptionReason").await;
        (this, new)
    }

    async fn assert_still_running(&self, site: &Site) {
        for (resource, name) in [(site.version.claims, &self.old), ("pods", &self.pod)] {
            assert!(!is_deleting(&site.get(resource, name).await), "{name} was deleted");
        }
    }
}

/// What a disruption has left on a claim and its Node.
async fn leftovers(site: &Site, name: &str) -> Vec<String> {
    let (claim, node) = (site.get_claim(name).await, site.get("nodes", name).await);
    let annotations = [&claim, &node].map(|it| &it["metadata"]["annotations"][DISRUPTION]);
    let conditions =
        ["DisruptionReason", "Drifted", "MachineDrifted"].map(|kind| condition(&claim, kind));
    let all = annotations.into_iter().chain(conditions).chain(items(&node, "/spec/taints"));
    all.filter(|it| !it.is_null()).map(Value::to_string).collect()
}

impl Scenario for DriftedNode {
    const CONTROLLERS: &[Controller] = &[Provisioning, Disruption];
    const OTHERS: &[Controller] = &[Launch, Registration, Termination];

    fn required(Version { claims, .. }: Version) -> Vec<Action> {
        let writes = [(Verb::Patch, "nodes"), (Verb::Create, claims), (Verb::Delete, claims)];
        writes.map(|(verb, resource)| Action::write(verb, resource)).into()
    }

    fn stops_at(point: &Point, version: Version) -> bool {
        point.writes(&[version.claims, "nodes"]) || point.is_first_call(Method::Drift)
    }

    async fn prepare(site: &mut Site) -> Self {
        let _joiner = start_unobserved(site, &[Launch, Registration]).await;
        let (old, _) = site.machine("old", json!({})).await;
        let selector = json!({site.version.pool_label: site.tag});
        let spec = json!({"containers": [container("1500m")], "nodeSelector": selector});
        let pod = site.run_pod("web", &old, json!({"spec": spec})).await;
        let zone = one_of("topology.kubernetes.io/zone", &["zone-b"]);
        site.edit_template(json!({"requirements": [zone]})).await;
        Self { old, pod }
    }

    async fn drive(&self, site: &Site, crash: &Crash<'_>) {
        let Version { claims, initialized, .. } = site.version;
        let new = self.wait_replacement(site).await;
        let not_ready = json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}});
        site.create(&with(booted(&new, &site.launched(&new).await), not_ready)).await;
        site.wait_reason(claims, &new, initialized, "NodeNotReady").await;
        crash.wait_drift_check().await;
        self.assert_still_running(site).await;

        site.set_ready(&new, "True").await;
        site.wait_removed(&self.old).await;
        crash.wait_drift_check().await;
        assert_eq!(site.try_get("pods", &self.pod).await, None);
        assert_only_purchase(site, &new).await;
        site.wait_for("nodes", &new, "to open", |it| items(it, "/spec/taints").is_empty()).await;
        assert_eq!(leftovers(site, &new).await, [""; 0]);
    }
}

/// The pool's edit is reverted while the replacement is starting.
struct RevertedDrift(DriftedNode);

impl Scenario for RevertedDrift {
    const CONTROLLERS: &[Controller] = &[Disruption];
    const OTHERS: &[Controller] = &[];

    fn required(version: Version) -> Vec<Action> {
        ["nodes", version.claims].map(|resource| Action::write(Verb::Patch, resource)).into()
    }

    fn stops_at(point: &Point, version: Version) -> bool {
        point.writes(&[version.claims, "nodes"])
    }

    async fn prepare(site: &mut Site) -> Self {
        let (drifted, _) = DriftedNode::begin_replacing(site).await;
        site.edit_template(json!({"requirements": []})).await;
        Self(drifted)
    }

    async fn drive(&self, site: &Site, crash: &Crash<'_>) {
        let old = &self.0.old;
        until(&format!("{old} to be restored"), async || {
            let left = leftovers(site, old).await;
            if left.is_empty() { Ok(()) } else { Err(left.join(", ")) }
        })
        .await;
        crash.wait_drift_check().await;
        assert_eq!(leftovers(site, old).await, [""; 0]);
        self.0.assert_still_running(site).await;
    }
}

/// The replacement is deleted before it comes up.
struct LostReplacement(DriftedNode);

impl Scenario for LostReplacement {
    const CONTROLLERS: &[Controller] = &[Disruption];
    const OTHERS: &[Controller] = &[];

    fn required(Version { claims, .. }: Version) -> Vec<Action> {
        ["poolstates", "nodes", claims].map(|resource| Action::write(Verb::Patch, resource)).into()
    }

    fn stops_at(point: &Point, version: Version) -> bool {
        Self::required(version).contains(&point.action)
    }

    async fn prepare(site: &mut Site) -> Self {
        let (drifted, new) = DriftedNode::begin_replacing(site).await;
        site.delete(site.version.claims, &new).await;
        Self(drifted)
    }

    async fn drive(&self, site: &Site, crash: &Crash<'_>) {
        let (claims, old) = (site.version.claims, &self.0.old);
        let is_unmarked = |it: &Value| it["metadata"]["annotations"][DISRUPTION].is_null();
        site.wait_for(claims, old, "to be restored", is_unmarked).await;
        assert!(site.record(BACKOFF).await.is_object(), "{} has no back-off", site.tag);
        assert!(!is_leaving(&site.get("nodes", old).await), "{old} is still tainted");
        crash.wait_restarted("start", |_| true).await;
        self.0.assert_still_running(site).await;
    }
}

#[test]
fn a_lost_replacement_backs_its_pool_off_despite_a_crash_at_every_point() {
    crash_in_both_versions::<LostReplacement>();
}

#[test]
fn a_drifted_node_is_replaced_once_despite_a_crash_at_every_point() {
    crash_in_both_versions::<DriftedNode>();
}

#[test]
fn an_undone_replacement_leaves_nothing_behind_despite_a_crash_at_every_point() {
    crash_in_both_versions::<RevertedDrift>();
}
