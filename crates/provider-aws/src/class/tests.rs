//! Classes: their checks and their hash as tables, and the rest against the simulated account.

mod annotations;
mod resolving;

use cloudprovider::LaunchContext;
use lifecycle_api::NodeClass;
use serde_json::{Value, json};

use super::{Problem, Spec};

/// Applies a JSON merge patch.
pub(crate) fn merge(object: &mut Value, patch: &Value) {
    let (Some(fields), Some(changes)) = (object.as_object_mut(), patch.as_object()) else {
        return object.clone_from(patch);
    };
    for (key, change) in changes {
        match change {
            Value::Null => drop(fields.remove(key)),
            _ => merge(fields.entry(key).or_insert(Value::Null), change),
        }
    }
}

/// The class that works in the simulated account, with `patch` applied to its spec.
pub(crate) fn class(patch: Value) -> NodeClass {
    let mut class = crate::tests::class();
    (class.meta.uid, class.meta.generation) = ("c1".into(), 1);
    merge(&mut class.spec, &patch);
    class
}

pub(crate) fn context(class: &NodeClass) -> LaunchContext {
    LaunchContext::new("ours", None, Some(class.clone().into()))
}

#[test]
fn what_cannot_be_used_is_named() {
    let image = |term: Value| json!({"amiSelectorTerms": [term]});
    let kubelet = |settings: Value| json!({"kubelet": settings});
    let efa = json!({"networkCardIndex": 0, "deviceIndex": 0, "interfaceType": "efa-only"});
    let unsupported = [
        (json!({"placementGroupSelector": {"name": "a"}}), "spec.placementGroupSelector"),
        (json!({"amiFamily": "Windows2022"}), "the amiFamily Windows2022"),
        (image(json!({"alias": "al2@latest"})), "the alias al2@latest"),
        (image(json!({"alias": "al2023@"})), "the alias al2023@"),
        (json!({"enclave": true, "hibernate": true}), "spec.enclave, spec.hibernate"),
        (kubelet(json!({"podPidsLimit": 9})), "spec.kubelet.podPidsLimit"),
        (json!({"blockDeviceMappings": [{"ebs": {"a": 1}}]}), "spec.blockDeviceMappings.0.ebs.a"),
        (json!({"instanceStorePolicy": "RAID10"}), "RAID10"),
    ];
    let invalid = [
        (json!({"subnetSelectorTerms": null}), "spec: missing field `subnetSelectorTerms`"),
        (json!({"subnetSelectorTerms": [{"tags": {}}]}), "subnetSelectorTerms needs"),
        (json!({"securityGroupSelectorTerms": [{"name": ""}]}), "securityGroupSelectorTerms needs"),
        (image(json!({"owner": "self"})), "amiSelectorTerms needs"),
        (image(json!({"id": "ami-1", "name": "a"})), "may have nothing else"),
        (image(json!({"id": "ami-1"})), "amiFamily is needed"),
        (json!({"amiFamily": "Bottlerocket"}), "the family of the alias"),
        (json!({"capacityReservationSelectorTerms": [{"ownerID": "1"}]}), "capacityReservation"),
        (json!({"instanceProfile": "p"}), "exactly one of role"),
        (json!({"role": null}), "exactly one of role"),
        (json!({"tags": {"kubernetes.io/cluster/a": "owned"}}), "kubernetes.io/cluster/a"),
        (json!({"blockDeviceMappings": [{"ebs": {}}]}), "needs a volumeSize"),
        (json!({"networkInterfaces": [efa]}), "networkInterfaces needs"),
        (kubelet(json!({"maxPods": "cel: vcpus * 8"})), "spec.kubelet.maxPods: invalid type"),
        (kubelet(json!({"kubeReserved": {"cpu": "-1"}})), "kubeReserved cannot have \"-1\""),
        (kubelet(json!({"systemReserved": {"gpu": "1"}})), "systemReserved has \"gpu\""),
        (kubelet(json!({"evictionHard": {"memory.available": "NaN%"}})), "NaN%"),
        (kubelet(json!({"evictionSoft": {"memory.available": "1Gi"}})), "the same keys"),
    ];
    for (expected, cases) in [("Unsupported", &unsupported[..]), ("InvalidSpec", &invalid[..])] {
        for (patch, part) in cases {
            let read = Spec::read(&class(patch.clone()).spec);
            let Err(Problem::Unusable { reason, message }) = read else { panic!("{patch}") };
            assert!(reason == expected && message.contains(part), "{patch}: {reason}: {message}");
        }
    }
    Spec::read(&class(json!({"amiFamily": "Custom"})).spec).unwrap();
}
