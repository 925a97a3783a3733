//! A healthy pool makes progress whatever another does.

use serde_json::Value;

use crate::{Checked, Checker, Object, Rule::Isolation, broken, keys::HEALTHY_POOL};

impl Checker {
    pub(crate) fn note_waiting(&mut self, pod: &Value, is_gone: bool) {
        if pod.label("app") != Some(HEALTHY_POOL) {
            return;
        }
        if pod.host().is_empty() && !is_gone {
            self.waiting.entry(pod.name().into()).or_insert(self.now);
        } else if let Some(since) = self.waiting.remove(pod.name()) {
            self.healthy_waits.push(self.now.duration_since(since));
        }
    }

    pub(crate) fn check_waiting(&self) -> Checked {
        let patience = self.terms.patience;
        match self.waiting.iter().find(|(_, since)| self.now.duration_since(**since) > patience) {
            Some((pod, _)) => {
                let detail = format!("the pod {pod} has had no Node for {patience:#}");
                broken(Isolation, HEALTHY_POOL, detail)
            }
            None => Ok(()),
        }
    }
}
