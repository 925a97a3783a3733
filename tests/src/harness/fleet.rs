//! What a [`Site`] needs in order to provision and disrupt without a scheduler or kubelets.

use std::time::Duration;

use controllers::Controller;
use serde_json::{Value, json};

use super::{site::Site, *};

impl Site {
    /// An operator with every controller, and timers that suit a test.
    pub(crate) fn full_operator(&self) -> controllers::Builder {
        let mut settings = self.settings.clone();
        if !is_virtual() {
            (settings.batch_idle, settings.batch_max) = (Duration::ZERO, Duration::ZERO);
            settings.min_empty_time = Duration::ZERO;
        }
        let added = [Controller::Provisioning, Controller::Disruption];
        self.operator().controllers(added).settings(settings)
    }

    pub(crate) async fn start_all(&self) -> Embedded {
        Embedded::start(self.full_operator()).await
    }

    /// Changes the pool's spec with the patch for this site's version.
    pub(crate) async fn edit_pool(&self, v1: Value, v1alpha5: Value) -> Value {
        let spec = if self.version == V1 { v1 } else { v1alpha5 };
        self.patch(self.version.pools, &self.tag, &json!({"spec": spec})).await
    }

    /// Makes the pool repack its nodes at once, with the widest budget.
    pub(crate) async fn consolidate(&self) {
        let disruption = json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]});
        self.edit_pool(
            json!({"disruption": disruption}),
            json!({"consolidation": {"enabled": true}}),
        )
        .await;
    }

    /// A small on-demand machine with one pod, which only this site's pool matches.
    pub(crate) async fn on_demand_machine(&self, name: &str, cpu: &str) -> String {
        let on_demand = one_of("karpenter.sh/capacity-type", &["on-demand"]);
        let (machine, _) = self.machine(name, json!({"spec": {"requirements": [on_demand]}})).await;
        let selector = json!({self.version.pool_label: self.tag});
        let spec = json!({"containers": [container(cpu)], "nodeSelector": selector});
        self.run_pod(name, &machine, json!({"spec": spec})).await;
        machine
    }

    /// Changes the fields that a NodePool has in its template, and a Provisioner in its spec.
    pub(crate) async fn edit_template(&self, fields: Value) -> Value {
        self.edit_pool(json!({"template": {"spec": fields}}), fields).await
    }

    /// Creates an unschedulable pod that only this site's pool matches.
    pub(crate) async fn pending_pod(&self, name: &str, cpu: &str) -> String {
        self.pending_pod_for(&self.tag, name, cpu).await
    }

    pub(crate) async fn pending_pod_for(&self, pool: &str, name: &str, cpu: &str) -> String {
        let spec = json!({
            "containers": [container(cpu)],
            "nodeSelector": {self.version.pool_label: pool},
        });
        self.pending_pod_with(name, spec).await
    }

    pub(crate) async fn pending_pod_with(&self, name: &str, spec: Value) -> String {
        let name = self.named(name);
        self.create(&with(pod(&name, ""), json!({"spec": spec}))).await;
        let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let status = json!({"status": {"conditions": [refused]}});
        self.patch("pods", &format!("{name}/status"), &status).await;
        name
    }

    /// The pool's claims, deleting ones included.
    pub(crate) async fn claims(&self) -> Vec<Value> {
        let mut claims = self.list(self.version.claims).await;
        claims.retain(|claim| claim["metadata"]["labels"][self.version.pool_label] == self.tag);
        claims
    }

    /// Waits for a claim of the pool that has none of these names, and returns its name.
    pub(crate) async fn wait_new_claim(&self, known: &[&str]) -> String {
        until("a new claim", async || {
            let claims = self.claims().await;
            claims.iter().map(name).find(|it| !known.contains(it)).map(String::from)
        })
        .await
    }

    /// Gives a claim that Joiner made its Node, and waits until it is initialized.
    pub(crate) async fn boot(&self, claim: &str) -> Value {
        self.create(&booted(claim, &self.launched(claim).await)).await;
        self.wait_ready(claim).await
    }

    /// Waits for an Event with `reason` about `name` that has `part` in its message.
    pub(crate) async fn wait_said(&self, name: &str, reason: &str, part: &str) {
        until(&format!("{reason} about {name} to say {part:?}"), async || {
            let mut events = self.list("events").await;
            events.retain(|it| it["reason"] == reason && it["involvedObject"]["name"] == name);
            let said: Vec<_> = events.iter().map(|it| text(it, "/message").to_owned()).collect();
            if said.iter().any(|message| message.contains(part)) {
                Ok(())
            } else {
                Err(json!(said))
            }
        })
        .await;
    }
}
