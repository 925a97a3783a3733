//! Reads what each CapacityBuffer refers to. It asks for those few objects by name, because a watch
//! would cache every Deployment and ReplicaSet of the cluster.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use cluster_state::{Change, Object, ResourceType};
use lifecycle_api::{CapacityBuffer, Pod};
use lifecycle_core::{Meta, names};
use parking_lot::Mutex;
use serde::Deserialize;

use super::super::batch::Batcher;
use crate::{
    Error,
    hash::HashMap,
    runtime::{Context, Queue, Requeue, Target, report},
};

const REFRESH: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(5);
const ACTIVE: &str = "buffer.x-k8s.io/active-capacity";
const WORKLOADS: [(&str, &str); 3] =
    [("Deployment", "deployments"), ("StatefulSet", "statefulsets"), ("ReplicaSet", "replicasets")];

/// What is known of the object that a buffer refers to.
#[derive(Debug, Clone)]
pub(super) enum Template {
    Found {
        pod: Arc<Pod>,
        generation: i64,
        /// A workload's replicas.
        scale: Option<u32>,
    },
    /// The buffer keeps no room, with the reason and the message of its condition.
    Unusable(&'static str, String),
    /// Reading it failed, which is no evidence that its room is not needed.
    Unknown(String),
}

/// By the buffers' UIDs and generations.
pub(super) type Known = HashMap<(String, i64), Template>;

pub(super) fn key_of(buffer: &CapacityBuffer) -> (String, i64) {
    (buffer.meta.uid.clone(), buffer.meta.generation)
}

/// The buffer that has come, gone or been edited.
pub(super) fn edited(change: &Change) -> Option<&CapacityBuffer> {
    match (&change.before, &change.after) {
        (Some(Object::CapacityBuffer(old)), Some(Object::CapacityBuffer(new))) => {
            (key_of(old) != key_of(new)).then_some(new)
        }
        (Some(Object::CapacityBuffer(it)), _) | (_, Some(Object::CapacityBuffer(it))) => Some(it),
        _ => None,
    }
}

/// The resource and the name that the buffer refers to, and the reason to give if that is missing.
fn source(buffer: &CapacityBuffer) -> Result<(ResourceType, &str, &'static str), String> {
    let spec = &buffer.spec;
    if let Some(other) = spec.provisioning_strategy.as_ref().filter(|it| *it != ACTIVE) {
        return Err(format!("the provisioningStrategy is {other:?}, and only {ACTIVE} works"));
    }
    let (resource, name, reason) = match (&spec.pod_template_ref, &spec.scalable_ref) {
        (Some(it), None) => (
            ResourceType::new("v1", "PodTemplate", "podtemplates"),
            &it.name,
            "PodTemplateNotFound",
        ),
        (None, Some(it)) => {
            let is_apps = ["", "apps"].contains(&it.api_group.as_str());
            let (kind, plural) =
                (WORKLOADS.iter().find(|(kind, _)| is_apps && *kind == it.kind))
                    .ok_or("scalableRef must be a Deployment, StatefulSet or ReplicaSet of apps")?;
            (ResourceType::new("apps/v1", kind, plural), &it.name, "ScalableRefNotFound")
        }
        _ => return Err("set one of podTemplateRef and scalableRef".into()),
    };
    // The name becomes part of a URL.
    if !names::is_object_name(name) {
        return Err(format!("{name:?} is not the name of a {}", resource.kind));
    }
    Ok((resource, name, reason))
}

fn decode(reply: &str, namespace: &str) -> Template {
    #[derive(Deserialize)]
    struct Stored {
        metadata: Meta,
        #[serde(default)]
        template: Pod,
        spec: Option<Workload>,
    }
    #[derive(Deserialize)]
    struct Workload {
        replicas: Option<u32>,
        template: Pod,
    }
    match serde_json::from_str(reply) {
        Ok(Stored { metadata, template, spec }) => {
            let (mut pod, scale) =
                spec.map_or((template, None), |it| (it.template, it.replicas.or(Some(1))));
            pod.meta.namespace = namespace.into();
            Template::Found { pod: Arc::new(pod), generation: metadata.generation, scale }
        }
        Err(cause) => Template::Unknown(format!("its template cannot be read: {cause}")),
    }
}

#[derive(Default)]
pub(in super::super) struct Templates {
    pub(super) known: Mutex<Known>,
    /// Whether one has been read since the last round that packed the room.
    pub(super) is_fresh: AtomicBool,
}

impl Templates {
    /// Runs beside the rounds, so that a slow read keeps no pending pod waiting.
    pub(in super::super) async fn run(&self, context: &Context, batcher: &Batcher) -> Infallible {
        let queue = Queue::new("provisioning", 8);
        let trigger = queue.trigger();
        let _subscription = (context.cluster)
            .subscribe(move |_, change| trigger.all(edited(change).map(CapacityBuffer::path)));
        queue.trigger().all(context.cluster.view().all::<CapacityBuffer>().map(|it| it.path()));
        queue.run(context, |path| self.reconcile(context, batcher, path)).await
    }

    async fn reconcile(
        &self,
        context: &Context,
        batcher: &Batcher,
        path: String,
    ) -> Result<Requeue, Error> {
        let (namespace, name) = path.split_once('/').unwrap_or_default();
        let buffer = context.cluster.view().get::<CapacityBuffer>(namespace, name).cloned();
        let Some(buffer) = buffer.filter(|it| it.meta.unreadable.is_none()) else {
            batcher.open();
            return Ok(Requeue::Never);
        };
        let (mut known, mut pause) = (read(context, &buffer).await, REFRESH);
        if let Template::Unknown(_) = known {
            let last = self.known.lock().remove(&key_of(&buffer));
            known = last.filter(|it| matches!(it, Template::Found { .. })).unwrap_or(known);
            pause = RETRY;
        }
        self.known.lock().insert(key_of(&buffer), known);
        self.is_fresh.store(true, Ordering::Relaxed);
        batcher.open();
        Ok(Requeue::After(pause))
    }
}

async fn read(context: &Context, buffer: &CapacityBuffer) -> Template {
    let (resource, name, if_missing) = match source(buffer) {
        Ok(found) => found,
        Err(why) => return Template::Unusable("ResolutionFailed", why),
    };
    let mut meta = Meta::named(name);
    meta.namespace.clone_from(&buffer.meta.namespace);
    match context.api.get(Target::new(&resource, &meta)).await {
        Ok(reply) => decode(&reply, &meta.namespace),
        Err(error) if error.code() == Some(404) => {
            Template::Unusable(if_missing, format!("the {} {name} does not exist", resource.kind))
        }
        Err(error) => {
            report("provisioning", &buffer.path(), &error);
            Template::Unknown(error.to_string())
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_buffer_refers_to_one_template_or_workload_by_a_plain_name() {
        let workload =
            |group, kind| json!({"scalableRef": {"apiGroup": group, "kind": kind, "name": "a"}});
        for (spec, expected) in [
            (json!({"podTemplateRef": {"name": "a.b"}}), "podtemplates"),
            (workload("", "Deployment"), "deployments.apps"),
            (workload("apps", "StatefulSet"), "statefulsets.apps"),
            (workload("x.io", "Deployment"), "scalableRef must be"),
            (json!({"podTemplateRef": {"name": "a/b"}}), "\"a/b\" is not the name"),
            (json!({"podTemplateRef": {"name": "My Pod"}}), "\"My Pod\" is not the name"),
            (json!({"provisioningStrategy": "standby"}), "the provisioningStrategy"),
            (json!({"replicas": 1}), "set one of"),
        ] {
            let buffer = CapacityBuffer::deserialize(json!({"spec": spec})).unwrap();
            let found = source(&buffer).map_or_else(|why| why, |it| it.0.to_string());
            assert!(found.starts_with(expected), "{spec}: {found}");
        }
    }
}
