//! A move of consolidation is finished or undone whole.

use controllers::Controller::{self, *};
use serde_json::{Value, json};
use testbed::Verb;

use super::{
    crash::{Action, Crash, Point, start_unobserved},
    sweep::{Scenario, crash_at_every_point, crash_in_both_versions},
};
use crate::harness::{site::*, *};

/// On-demand machines with a small pod each, which one spot machine can replace.
struct Underutilized(Vec<String>);

impl Underutilized {
    /// Waits until provisioning has answered, and returns the replacement's name.
    async fn wait_replacement(&self, site: &Site) -> String {
        let new = site.wait_new_claim(&self.0.iter().map(String::as_str).collect::<Vec<_>>()).await;
        let names_it = |it: &Value| {
            it["metadata"]["annotations"]["joiner/disruption"].to_string().contains(&new)
        };
        for old in &self.0 {
            site.wait_for(site.version.claims, old, "to name its replacement", names_it).await;
            site.wait_true(site.version.claims, old, "DisruptionReason").await;
        }
        new
    }

    async fn assert_still_running(&self, site: &Site) {
        for old in &self.0 {
            assert!(!is_deleting(&site.get_claim(old).await), "{old} was deleted");
        }
    }
}

impl Scenario for Underutilized {
    const CONTROLLERS: &[Controller] = &[Provisioning, Disruption];
    const OTHERS: &[Controller] = &[Launch, Registration, Termination];

    fn required(Version { claims, .. }: Version) -> Vec<Action> {
        let writes = [(Verb::Patch, "nodes"), (Verb::Create, claims), (Verb::Delete, claims)];
        writes.map(|(verb, resource)| Action::write(verb, resource)).into()
    }

    fn stops_at(point: &Point, version: Version) -> bool {
        point.writes(&[version.claims, "nodes"])
    }

    async fn prepare(site: &mut Site) -> Self {
        let _joiner = start_unobserved(site, &[Launch, Registration, Provisioning]).await;
        // A Provisioner this small loses one node at a time.
        let names = if site.version == V1 { &["a", "b"][..] } else { &["a"] };
        let mut machines = Vec::new();
        for name in names {
            machines.push(site.on_demand_machine(name, "500m").await);
        }
        // Until the pool is Ready, the best move is one that launches nothing.
        site.wait_true(site.version.pools, &site.tag, "Ready").await;
        site.consolidate().await;
        Self(machines)
    }

    async fn drive(&self, site: &Site, crash: &Crash<'_>) {
        let new = self.wait_replacement(site).await;
        let id = site.launched(&new).await;
        self.assert_still_running(site).await;
        site.create(&booted(&new, &id)).await;
        for old in &self.0 {
            site.wait_removed(old).await;
        }
        crash.wait_drift_check().await;
        assert_eq!(site.instance_ids(), [id]);
        assert_eq!(site.claims().await.len(), 1);
    }
}

/// The pool stops consolidating while the replacement is starting.
struct CalledOff(Underutilized, String);

impl Scenario for CalledOff {
    const CONTROLLERS: &[Controller] = &[Disruption];
    const OTHERS: &[Controller] = &[];

    fn required(Version { claims, .. }: Version) -> Vec<Action> {
        let writes = [(Verb::Patch, "poolstates"), (Verb::Patch, "nodes"), (Verb::Delete, claims)];
        writes.map(|(verb, resource)| Action::write(verb, resource)).into()
    }

    fn stops_at(point: &Point, version: Version) -> bool {
        point.writes(&[version.claims, version.pools, "poolstates", "nodes"])
    }

    async fn prepare(site: &mut Site) -> Self {
        let fleet = Underutilized::prepare(site).await;
        let joiner = start_unobserved(site, Underutilized::CONTROLLERS).await;
        let new = fleet.wait_replacement(site).await;
        drop(joiner);
        site.edit_pool(json!({"disruption": {"consolidationPolicy": "WhenEmpty"}}), json!({}))
            .await;
        Self(fleet, new)
    }

    async fn drive(&self, site: &Site, crash: &Crash<'_>) {
        let Self(fleet, new) = self;
        site.wait_gone(site.version.claims, new).await;
        for old in &fleet.0 {
            let is_unmarked =
                |it: &Value| !it["metadata"]["annotations"].to_string().contains("joiner/move");
            site.wait_for(site.version.claims, old, "to be restored", is_unmarked).await;
            assert!(!is_leaving(&site.get("nodes", old).await), "{old} is still tainted");
        }
        crash.wait_restarted("start", |_| true).await;
        fleet.assert_still_running(site).await;
    }
}

#[test]
fn a_move_buys_one_machine_and_removes_all_its_nodes_despite_a_crash_at_every_point() {
    crash_in_both_versions::<Underutilized>();
}

#[test]
fn an_undone_move_leaves_nothing_behind_despite_a_crash_at_every_point() {
    crash_at_every_point::<CalledOff>(V1);
}
