//! One of the small recordings of cf2e7cf, restored beside others. Each has its own pools and pods.

use std::{ops::Deref, path::Path};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    recording,
    restore::{ending_at, restore, restore_instances},
};
use crate::harness::{site::Site, *};

pub(super) const ZONE: &str = "topology.kubernetes.io/zone";

pub(super) struct Scene<'a> {
    site: &'a Site,
    /// The name of its pool, and the start of its other names.
    pub(super) title: String,
    recorded: Value,
    leaving: Extremes,
}

impl Deref for Scene<'_> {
    type Target = Site;

    fn deref(&self) -> &Site {
        self.site
    }
}

impl<'a> Scene<'a> {
    /// The recording ends so many `minutes` from now. A wait of a few seconds outlasts the test if
    /// that is in the future.
    pub(super) async fn restore(site: &'a Site, cloud: &Path, scene: &str, minutes: i64) -> Self {
        let file = recording("cf2e7cf", &format!("{}/{scene}.json", site.version.name));
        let end = Timestamp::now() + SignedDuration::from_mins(minutes);
        let recorded = restore(site, ending_at(end, &file)).await;
        // No saving moves an only replica without consent, and nothing replaces a pod without an owner.
        for it in items(&recorded, "/objects").iter().filter(|it| it["kind"] == "Pod") {
            let (own, usual) = (&it["metadata"], &pod(name(it), "")["metadata"]);
            let owners = own.get("ownerReferences").unwrap_or(&usual["ownerReferences"]);
            let metadata = json!({"annotations": usual["annotations"], "ownerReferences": owners});
            site.patch("pods", name(it), &json!({"metadata": metadata})).await;
        }
        restore_instances(cloud, &recorded);
        let title = format!("{}-{scene}", site.version.name);
        let start = title.clone();
        let leaving =
            site.extremes("nodes", move |it| name(it).starts_with(&start) && is_leaving(it)).await;
        Self { site, title, recorded, leaving }
    }

    /// The name of the claim that has this role in the recording, and of its Node.
    pub(super) fn role(&self, role: &str) -> &str {
        text(&self.recorded["claims"], &format!("/{role}"))
    }

    fn recorded(&self, kinds: &[&str]) -> impl Iterator<Item = &Value> {
        items(&self.recorded, "/objects").iter().filter(|it| kinds.contains(&text(it, "/kind")))
    }

    fn recorded_claims(&self) -> Vec<&str> {
        self.recorded(&["NodeClaim", "Machine"]).map(name).collect()
    }

    /// The names of its claims now, deleting ones included.
    pub(super) async fn claim_names(&self) -> Vec<String> {
        let all = self.list(self.version.claims).await;
        all.iter().map(name).filter(|it| it.starts_with(&self.title)).map(String::from).collect()
    }

    /// Waits for a claim that is neither in the recording nor `known`, and returns its name.
    pub(super) async fn wait_purchase(&self, known: &[&str]) -> String {
        let known = [&self.recorded_claims(), known].concat();
        until(&format!("{} to get a claim", self.title), async || {
            self.claim_names().await.into_iter().find(|it| !known.contains(&it.as_str()))
        })
        .await
    }

    /// Waits for the claim's launch, and returns one of its labels.
    pub(super) async fn launched_with(&self, claim: &str, label: &str) -> Value {
        self.launched(claim).await;
        self.get_claim(claim).await["metadata"]["labels"][label].take()
    }

    /// Creates a pod of the workload of the recorded pods. It is pending unless `spec` has a node.
    pub(super) async fn add_replica(&self, suffix: &str, spec: Value) -> String {
        let (model, name) = (self.recorded(&["Pod"]).next().unwrap(), self.pod(suffix));
        let fresh = json!({"ownerReferences": model["metadata"]["ownerReferences"]});
        let spec = with(with(model["spec"].clone(), json!({"nodeName": null})), spec);
        self.create(&with(pod(&name, ""), json!({"metadata": fresh, "spec": spec}))).await;
        let status = if spec["nodeName"].is_null() {
            json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]})
        } else {
            json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]})
        };
        self.patch("pods", &format!("{name}/status"), &json!({"status": status})).await;
        name
    }

    pub(super) fn pod(&self, suffix: &str) -> String {
        format!("{}-{suffix}", self.title)
    }

    /// Ends the back-offs of its pools with an edit that drifts nothing.
    pub(super) async fn touch_pools(&self) {
        for pool in self.recorded(&["NodePool", "Provisioner"]) {
            self.patch(self.version.pools, name(pool), &json!({"spec": {"weight": 50}})).await;
        }
    }

    /// Fails if it has gained or lost a claim, or if a Node was chosen for disruption for a moment.
    pub(super) async fn assert_untouched(&self) {
        assert_eq!(self.leaving.most(), 0, "a Node of {} was disrupted", self.title);
        assert_eq!(self.claim_names().await, self.recorded_claims(), "{}", self.title);
    }

    pub(super) async fn wait_disrupted(&self) {
        let what = format!("a Node of {} to be disrupted", self.title);
        until(&what, async || self.leaving.most() > 0).await;
    }
}
