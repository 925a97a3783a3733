//! Another controller that writes to the Nodes.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use fastrand::Rng;
use joiner_checker::{
    Fact, Kind, Object,
    keys::{OTHER_FINALIZER, OTHER_PREFIX, STARTUP_TAINT},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::CHURN;
use crate::soak::world::{RngExt, World};

pub(in crate::soak) struct OtherWriter<'a> {
    world: &'a World,
    /// The owner that it adds to Nodes. It must exist, or Kubernetes would remove the references.
    owner: Value,
    other_entries: AtomicU64,
}

impl<'a> OtherWriter<'a> {
    pub(in crate::soak) async fn new(world: &'a World) -> Result<Self> {
        let owner = world.api.get("/api/v1/namespaces/default").await?.context("no namespace")?;
        let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": owner.name(), "uid": owner.uid()});
        Ok(Self { world, owner, other_entries: AtomicU64::new(0) })
    }

    /// Adds a label, an annotation, a taint, a condition, an owner and a finalizer to a Node.
    pub(in crate::soak) async fn write_to(&self, name: &str) -> Result<()> {
        let (api, url) = (&self.world.api, Kind::Node.url_of(name));
        let key = format!("{OTHER_PREFIX}{}", self.other_entries.fetch_add(1, Ordering::Relaxed));
        let condition = json!({"status": {"conditions": [{"type": key, "status": "True"}]}});
        let Some(node) = api.extend(&format!("{url}/status"), &condition).await? else {
            return Ok(());
        };
        let mut taints = node.items("/spec/taints").to_vec();
        taints.push(json!({"key": key, "effect": "PreferNoSchedule"}));
        let mut patch = taint_patch(&node, &taints);
        let metadata = &mut patch["metadata"];
        metadata["labels"] = json!({&key: "here"});
        metadata["annotations"] = json!({&key: "here"});
        metadata["ownerReferences"] = json!([self.owner]);
        if !node.is_deleting() {
            metadata["finalizers"] = json!([OTHER_FINALIZER]);
        }
        if api.extend(&url, &patch).await?.is_some() {
            self.world.count(CHURN, "writes by the other writer");
        }
        Ok(())
    }

    pub(in crate::soak) async fn run(&self, mut rng: Rng) -> Result<()> {
        let api = &self.world.api;
        loop {
            sleep(rng.millis(100..500)).await;
            let nodes: Vec<_> = self.world.objects.lock().all(Kind::Node).cloned().collect();
            if let Some(node) = rng.choice(&nodes).filter(|_| self.world.has_faults()) {
                self.write_to(node.name()).await?;
            }
            for node in nodes.iter().filter(|_| rng.percent(30)) {
                let url = Kind::Node.url_of(node.name());
                if node.is_deleting() && node.has_finalizer(OTHER_FINALIZER) {
                    self.world.cause(Fact::Released { node: node.name().into() });
                    let metadata =
                        json!({"$deleteFromPrimitiveList/finalizers": [OTHER_FINALIZER]});
                    api.extend(&url, &json!({"metadata": metadata})).await?;
                } else if node.has_taint(STARTUP_TAINT) {
                    let mut taints = node.items("/spec/taints").to_vec();
                    taints.retain(|taint| taint["key"] != STARTUP_TAINT);
                    api.extend(&url, &taint_patch(node, &taints)).await?;
                }
            }
        }
    }
}

/// Taints are replaced as a whole, so the patch carries the `resourceVersion`.
fn taint_patch(node: &Value, taints: &[Value]) -> Value {
    json!({"metadata": {"resourceVersion": node.revision().to_string()}, "spec": {"taints": taints}})
}
