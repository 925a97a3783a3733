//! What the server adds to an object, what it leaves out, and what it refuses.

use joiner_checker::Object;
use serde_json::{Value, json};

use super::{Refusal, resource::Resource};

const MAX_ANNOTATION_BYTES: usize = 256 << 10;
const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

/// Prepares an object that is being created.
pub(super) fn admit_new(object: &mut Value, resource: &Resource, taints_nodes: bool) {
    if resource.kind != "Node" {
        object["metadata"]["generation"] = 1.into();
        object.as_object_mut().map(|it| it.remove("status"));
    }
    match resource.kind.as_str() {
        "Node" if taints_nodes && !object.has_taint(NOT_READY) => {
            push(&mut object["spec"]["taints"], json!({"key": NOT_READY, "effect": "NoSchedule"}));
        }
        "Pod" => {
            object["status"] = json!({"phase": "Pending"});
            let spec = &mut object["spec"];
            if spec["terminationGracePeriodSeconds"].is_null() {
                spec["terminationGracePeriodSeconds"] = 30.into();
            }
            for key in [NOT_READY, UNREACHABLE] {
                let covers = |it: &Value| {
                    [key, ""].contains(&it.text("/key"))
                        && ["NoExecute", ""].contains(&it.text("/effect"))
                };
                if !spec.items("/tolerations").iter().any(covers) {
                    let added = json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300});
                    push(&mut spec["tolerations"], added);
                }
            }
        }
        "Deployment" | "StatefulSet" if object["spec"]["replicas"].is_null() => {
            object["spec"]["replicas"] = 1.into();
        }
        _ => {}
    }
}

/// Prepares an object for any write.
pub(super) fn admit(object: &mut Value, resource: &Resource) -> Result<(), Refusal> {
    // Go leaves out the empty fields of its own types.
    let is_set = |_: &String, value: &mut Value| match value {
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => !value.is_null() && *value != false && *value != "",
    };
    let typed = ["metadata"].into_iter().chain((resource.kind == "Node").then_some("spec"));
    for part in typed {
        match object[part].as_object_mut() {
            Some(fields) => fields.retain(is_set),
            None => object[part] = json!({}),
        }
    }
    apply_defaults(object, &resource.schema);

    let annotations = object.entries("/metadata/annotations");
    let bytes = annotations.map(|(key, value)| key.len() + value.as_str().map_or(0, str::len));
    if bytes.sum::<usize>() > MAX_ANNOTATION_BYTES {
        let message = format!(
            "metadata.annotations: Too long: may not be more than {MAX_ANNOTATION_BYTES} bytes"
        );
        return Err(Refusal::new(422, message));
    }
    let taints = if resource.kind == "Node" { object.items("/spec/taints") } else { &[] };
    let is_repeat = |(index, it): (usize, &Value)| {
        taints[..index]
            .iter()
            .any(|other| other["key"] == it["key"] && other["effect"] == it["effect"])
    };
    if taints.iter().enumerate().any(is_repeat) {
        return Err(Refusal::new(422, "taints must be unique by key and effect pair"));
    }
    Ok(())
}

fn apply_defaults(value: &mut Value, schema: &Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|it| apply_defaults(it, &schema["items"])),
        Value::Object(fields) => {
            for (name, property) in schema.entries("/properties") {
                if fields.get(name).is_none_or(Value::is_null) {
                    match property.get("default") {
                        Some(default) => fields.insert(name.clone(), default.clone()),
                        None => fields.remove(name),
                    };
                }
                fields.get_mut(name).into_iter().for_each(|it| apply_defaults(it, property));
            }
        }
        _ => {}
    }
}
