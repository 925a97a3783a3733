//! Evicts a pod, unless its PodDisruptionBudget refuses.

use joiner_checker::Object;
use serde_json::{Value, json};

use super::{DeleteOptions, Refusal, Store, Verb, writes::check_preconditions};
use crate::time::stamp;

impl Store {
    pub(super) fn evict(
        &mut self,
        by: &'static str,
        key: &str,
        options: &DeleteOptions,
    ) -> Result<(), Refusal> {
        let (_, pod) = self.find("pods", key)?;
        check_preconditions(&options.preconditions, &pod)?;
        let runs = !pod.is_finished() && !pod.is_deleting() && pod["status"]["phase"] != "Pending";
        let selects = |budget: &Value| {
            let selector = budget.at("/spec/selector");
            budget.at("/metadata/namespace") == pod.at("/metadata/namespace")
                && !selector.is_null()
                && selector.selects(&pod)
        };
        let budgets = self.all("poddisruptionbudgets").filter(|it| runs && selects(it));
        match &budgets.cloned().collect::<Vec<_>>()[..] {
            [] => {}
            [budget] => self.spend(budget, &pod)?,
            _ => {
                let message = "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.";
                return Err(Refusal::new(500, message));
            }
        }
        self.delete_as((by, Verb::Evict), ("pods", key), options).map(drop)
    }

    fn spend(&mut self, budget: &Value, pod: &Value) -> Result<(), Refusal> {
        let number = |path| budget.at(path).as_i64().unwrap_or(0);
        let desired = number("/status/desiredHealthy");
        let is_whole = desired > 0 && number("/status/currentHealthy") >= desired;
        let always_allows = budget.text("/spec/unhealthyPodEvictionPolicy") == "AlwaysAllow";
        if !pod.is("Ready") && (is_whole || always_allows) {
            return Ok(());
        }
        let allowed = number("/status/disruptionsAllowed");
        if allowed <= 0 || number("/status/observedGeneration") < number("/metadata/generation") {
            let message = "Cannot evict pod as it would violate the pod's disruption budget.";
            return Err(Refusal::new(429, message));
        }
        let status =
            json!({"disruptionsAllowed": allowed - 1, "disruptedPods": {pod.name(): stamp(0)}});
        let key = super::store::key_of(budget);
        self.merge("apiserver", "poddisruptionbudgets", &key, &json!({"status": status}));
        Ok(())
    }
}
