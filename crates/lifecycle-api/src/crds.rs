//! The CustomResourceDefinitions, generated from the types.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceColumnDefinition, CustomResourceDefinition, JSON, JSONSchemaProps,
};
use kube::CustomResourceExt;
use lifecycle_core::names;
use serde_json::json;

use crate::{ApiVersion, crd_rules, keys, pool_state, v1, v1alpha5};

/// The CRDs of one version's claim and pool, and last that of PoolState, which both versions share.
pub fn crds(version: ApiVersion) -> Vec<CustomResourceDefinition> {
    let label = |key: &str| format!(".metadata.labels.{}", key.replace('.', "\\."));
    let class = version.pick("nodeClassRef", "machineTemplateRef");
    let claim_columns = vec![
        column("Type", label(names::INSTANCE_TYPE)),
        column("Capacity", label(keys::CAPACITY_TYPE)),
        column("Zone", label(names::ZONE)),
        column("Node", ".status.nodeName"),
        condition_column("Ready"),
        age_column(),
        wide(column("ID", ".status.providerID")),
        wide(column(version.pool_kind(), label(version.pool_label()))),
        wide(column("NodeClass", format!(".spec.{class}.name"))),
        wide(condition_column(version.marker_condition(crate::Marker::Drifted))),
    ];
    let cpu = column("CPU", ".status.resources.cpu");
    let memory = column("Memory", ".status.resources.memory");
    let weight = wide(integer(column("Weight", ".spec.weight")));
    let paused = column("Paused", ".spec.paused");
    let paused = CustomResourceColumnDefinition { type_: "boolean".into(), ..paused };
    let state = optional_spec(finish::<pool_state::Resource>(vec![paused, age_column()]));
    match version {
        ApiVersion::V1 => {
            let pool_columns = vec![
                column("NodeClass", ".spec.template.spec.nodeClassRef.name"),
                integer(column("Nodes", ".status.nodes")),
                condition_column("Ready"),
                age_column(),
                weight,
                wide(cpu),
                wide(memory),
            ];
            vec![
                finish::<v1::NodeClaim>(claim_columns),
                finish::<v1::NodePool>(pool_columns),
                state,
            ]
        }
        ApiVersion::V1Alpha5 => vec![
            optional_spec(finish::<v1alpha5::Machine>(claim_columns)),
            optional_spec(finish::<v1alpha5::Provisioner>(vec![cpu, memory, age_column(), weight])),
            state,
        ],
    }
}

/// The [`crds`] of every version, each once.
pub fn all_crds() -> Vec<CustomResourceDefinition> {
    let mut all: Vec<_> = ApiVersion::ALL.iter().flat_map(|version| crds(*version)).collect();
    let mut names = std::collections::BTreeSet::new();
    all.retain(|crd| names.insert(crd.metadata.name.clone()));
    all
}

/// The CRD of the node class `K`. If it has a status, a class is Ready until a controller says otherwise.
pub fn class_crd<K: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = finish::<K>(vec![condition_column("Ready"), age_column()]);
    if let Some(status) = schema(&mut crd).and_then(|s| s.properties.as_mut()?.get_mut("status")) {
        status.default = Some(JSON(json!({"conditions": [{
            "type": "Ready", "status": "True", "reason": "Ready", "message": "",
            "lastTransitionTime": "2024-01-01T00:00:00Z",
        }]})));
    }
    optional_spec(crd)
}

fn finish<K: CustomResourceExt>(
    columns: Vec<CustomResourceColumnDefinition>,
) -> CustomResourceDefinition {
    let mut crd = K::crd();
    let kind = crd.spec.names.kind.clone();
    for version in &mut crd.spec.versions {
        version.additional_printer_columns = Some(columns.clone());
    }
    if let Some(schema) = schema(&mut crd) {
        drop_nullable(schema);
        crd_rules::add(&kind, schema);
    }
    crd
}

/// With `nullable`, a key left blank in a manifest would be stored as null, not dropped or
/// defaulted.
fn drop_nullable(schema: &mut JSONSchemaProps) {
    use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::JSONSchemaPropsOrArray;
    schema.nullable = None;
    schema.properties.iter_mut().flat_map(|all| all.values_mut()).for_each(drop_nullable);
    if let Some(JSONSchemaPropsOrArray::Schema(items)) = &mut schema.items {
        drop_nullable(items);
    }
}

fn schema(crd: &mut CustomResourceDefinition) -> Option<&mut JSONSchemaProps> {
    crd.spec.versions.first_mut()?.schema.as_mut()?.open_api_v3_schema.as_mut()
}

fn optional_spec(mut crd: CustomResourceDefinition) -> CustomResourceDefinition {
    if let Some(schema) = schema(&mut crd) {
        schema.required = None;
    }
    crd
}

fn column(name: &str, path: impl Into<String>) -> CustomResourceColumnDefinition {
    CustomResourceColumnDefinition {
        name: name.into(),
        json_path: path.into(),
        type_: "string".into(),
        ..Default::default()
    }
}

fn condition_column(kind: &str) -> CustomResourceColumnDefinition {
    column(kind, format!(".status.conditions[?(@.type==\"{kind}\")].status"))
}

fn age_column() -> CustomResourceColumnDefinition {
    let column = column("Age", ".metadata.creationTimestamp");
    CustomResourceColumnDefinition { type_: "date".into(), ..column }
}

fn integer(column: CustomResourceColumnDefinition) -> CustomResourceColumnDefinition {
    CustomResourceColumnDefinition { type_: "integer".into(), ..column }
}

fn wide(column: CustomResourceColumnDefinition) -> CustomResourceColumnDefinition {
    CustomResourceColumnDefinition { priority: Some(1), ..column }
}
