//! Tells a node class's owner what is wrong with its MachineDeployments.

use std::collections::HashMap;

use jiff::Timestamp;
use kube::{
    Api,
    api::{Patch, PatchParams},
};
use lifecycle_api::NodeClass;
use lifecycle_core::{
    Condition, ConditionStatus, Conditions,
    text::{first_few, one_line},
};
use parking_lot::Mutex;
use serde_json::json;

use crate::{ClusterAPINodeClass, api::with_timeout};

/// What was found while a class's catalogue was built.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// Why nothing can be launched from a deployment, or from the class.
    pub(crate) unusable: Vec<String>,
    /// The deployments whose bootstrap configs Joiner cannot edit.
    pub(crate) unedited: Vec<String>,
}

/// The class's conditions with `findings`. Ready is left alone, since a class that is not Ready is
/// never passed to the provider, which could then not correct it.
pub(crate) fn conditions(class: &NodeClass, findings: &Findings, now: Timestamp) -> Conditions {
    let unedited = format!(
        "Joiner cannot edit the bootstrap config of {}, so a Node gets its pool's labels and taints \
         only after it has joined",
        first_few(&findings.unedited, 5)
    );
    let unusable = findings.unusable.iter().take(5).cloned().collect::<Vec<_>>().join("; ");
    let mut all = class.status.conditions.as_slice().to_vec();
    for (kind, is_true, reason, message) in [
        ("DeploymentsUsable", findings.unusable.is_empty(), "DeploymentUnusable", unusable),
        ("KubeletConfigured", findings.unedited.is_empty(), "BootstrapKindUnknown", unedited),
    ] {
        let mut wanted = if is_true {
            Condition::new(kind, ConditionStatus::True).because(kind, "")
        } else {
            Condition::new(kind, ConditionStatus::False).because(reason, one_line(&message, 3000))
        };
        let unchanged = class.status.conditions.get(kind).filter(|it| it.status == wanted.status);
        let second = Timestamp::from_second(now.as_second()).ok();
        wanted.since = unchanged.map_or(second, |it| it.since);
        match all.iter_mut().find(|it| it.kind == kind) {
            Some(stored) => *stored = wanted,
            None => all.push(wanted),
        }
    }
    all.into()
}

pub(crate) struct ClassWriter {
    api: Api<ClusterAPINodeClass>,
    /// The version of each class at which a write was last answered, so that it is not repeated.
    answered: Mutex<HashMap<String, String>>,
}

impl ClassWriter {
    pub(crate) fn new(client: kube::Client) -> Self {
        Self { api: Api::all(client), answered: Mutex::default() }
    }

    /// A failure is only logged, because launches do not depend on these conditions.
    pub(crate) async fn report(&self, class: &NodeClass, findings: &Findings) {
        let (name, version) = (&class.meta.name, &class.meta.resource_version);
        let wanted = conditions(class, findings, Timestamp::now());
        // A class without a version was read from a file.
        if version.is_empty()
            || wanted == class.status.conditions
            || self.answered.lock().insert(name.clone(), version.clone()).as_ref() == Some(version)
        {
            return;
        }
        let patch =
            json!({"metadata": {"resourceVersion": version}, "status": {"conditions": wanted}});
        let (patch, params) = (Patch::Merge(patch), PatchParams::apply("joiner"));
        let Err(error) = with_timeout(self.api.patch_status(name, &params, &patch)).await else {
            return;
        };
        match &error {
            kube::Error::Api(status) if matches!(status.code, 404 | 409) => return,
            kube::Error::Api(status) if matches!(status.code, 403 | 422) => {}
            _ => drop(self.answered.lock().remove(name)),
        }
        let error = one_line(&error.to_string(), 600);
        tracing::warn!(class = name, "cannot write the node class's conditions: {error}");
    }
}
