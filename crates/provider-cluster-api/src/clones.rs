//! Builds a claim's Machine from a deployment, and the Machine's clones from the templates.

use cloudprovider::CreateRequest;
use lifecycle_api::keys::CLUSTER_ID;
use lifecycle_core::names;
use serde_json::{Value, json};

use crate::{
    bootstrap::Format,
    catalogue::Placement,
    keys,
    machine::Launch,
    metadata,
    objects::{BOOTSTRAP_REF, Deployment, INFRASTRUCTURE_REF, Machine, Reference, Template, pairs},
};

/// The Machine called `name`, in the API version that `deployment` was read in.
pub(crate) fn machine(
    api_version: &str,
    name: &str,
    deployment: &Deployment,
    placement: &Placement,
    request: &CreateRequest,
) -> Result<Value, String> {
    let (claim, source) = (&request.claim.meta, deployment.source()?);
    let (mut labels, mut annotations) = metadata::of(deployment);
    labels.set(keys::CLAIM_UID, claim.uid.as_str());
    labels.set(keys::DEPLOYMENT, deployment.meta.name.as_str());
    if names::is_label_value(&claim.name) {
        labels.set(keys::CLAIM, claim.name.as_str());
    }

    // The source has shown that the spec and its references are objects.
    let mut spec = deployment.spec.template.spec.clone();
    let templates = [
        (INFRASTRUCTURE_REF, Some(&source.infrastructure)),
        (BOOTSTRAP_REF, source.bootstrap.as_ref()),
    ];
    for (pointer, template) in templates {
        if let Some((reference, template)) = spec.pointer_mut(pointer).zip(template) {
            reference["kind"] = template.cloned_kind().into();
            reference["name"] = name.into();
        }
    }
    spec["clusterName"] = deployment.spec.cluster_name.as_str().into();
    if let Some(domain) = &placement.failure_domain {
        spec["failureDomain"] = domain.as_str().into();
    }

    let mut launch = Launch {
        offering: request.offering.clone(),
        source,
        labels: request.register_labels.clone(),
        taints: request.register_taints.clone(),
    };
    launch.offering.zone.clone_from(&placement.zone);
    // A kubelet sets these labels again whenever it starts, and would overwrite the cloud's.
    launch.labels.retain(|key, _| !names::describes_machine(key));
    annotations.set(CLUSTER_ID, request.template.cluster_id.as_str());
    annotations.set(keys::LAUNCH, json!(launch).to_string());
    let metadata = json!({
        "name": name,
        "labels": labels,
        "annotations": annotations,
        "finalizers": [keys::MACHINE_FINALIZER],
    });
    Ok(json!({"apiVersion": api_version, "kind": "Machine", "metadata": metadata, "spec": spec}))
}

/// The object that `owner`, a Machine in `api_version`, refers to in place of `template`.
pub(crate) fn clone_of(
    (reference, template): (&Reference, &Template),
    (api_version, owner): (&str, &Machine),
    launch: &Launch,
) -> Value {
    let mut labels = pairs(&template.spec, "/template/metadata/labels");
    labels.overlay(&owner.meta.labels);
    let mut annotations = pairs(&template.spec, "/template/metadata/annotations");
    annotations.overlay(&owner.meta.annotations);
    annotations.retain(|key, _| key != keys::LAUNCH && key != keys::PROPAGATED);
    annotations.set(keys::CLONED_FROM_NAME, reference.name.as_str());
    annotations.set(keys::CLONED_FROM_KIND, format!("{}.{}", reference.kind, reference.group));

    let mut spec = template.cloned_spec().clone();
    if let Some(format) = Format::of(reference, &template.api_version) {
        format.add(&mut spec, &launch.labels, &launch.taints);
    }
    // With an owner the clone cannot outlive the Machine. Cluster API makes that owner its controller.
    let (name, uid) = (&owner.meta.name, &owner.meta.uid);
    let owner = json!({"apiVersion": api_version, "kind": "Machine", "name": name, "uid": uid});
    let mut clone = json!({
        "apiVersion": template.api_version,
        "kind": reference.cloned_kind(),
        "metadata": {"name": name, "labels": labels, "annotations": annotations, "ownerReferences": [owner]},
    });
    if !spec.is_null() {
        clone["spec"] = spec;
    }
    clone
}
