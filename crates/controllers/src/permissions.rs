//! Turns a controller's definition into the RBAC rules from which roles are generated.

use std::collections::{BTreeMap, BTreeSet};

use cloudprovider::{Call, Reach, definition::ProviderDef};
use cluster_state::Kind;
use lifecycle_api::{ApiVersion, ClassKind};
use serde_json::{Value, json};

use crate::{Controller, runtime::Scope};

/// What verbs are granted on.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subject {
    /// Where.
    pub reach: Reach,
    /// The API group; empty for the core group.
    pub group: String,
    /// The resource, perhaps with a subresource.
    pub resource: String,
    /// The one object, if not all.
    pub name: Option<String>,
}

/// The verbs that are needed on each subject.
pub type Permissions = BTreeMap<Subject, BTreeSet<&'static str>>;

const WATCH: &[&str] = &["list", "watch"];
const LEASES: &str = "leases.coordination.k8s.io";

/// The kind of a provider's node classes, and their resource.
pub fn node_class(provider: &ProviderDef) -> (ClassKind, String) {
    let spec = (provider.class_crd)().spec;
    (ClassKind::new(spec.group, spec.names.kind), spec.names.plural)
}

/// `resource` as kubectl names it, for each API version where it stands for several.
fn spelled_out(resource: &str) -> Vec<String> {
    let (kind, subresource) = resource.split_at(resource.find('/').unwrap_or(resource.len()));
    let plural = match kind {
        "claims" => ApiVersion::claim_plural,
        "pools" => ApiVersion::pool_plural,
        _ => return vec![resource.into()],
    };
    ApiVersion::ALL.iter().map(|v| format!("{}{subresource}.karpenter.sh", plural(*v))).collect()
}

/// All that `controller` needs where `provider` is the cloud; `None` if it does not run with that provider.
pub fn permissions(controller: Controller, provider: &ProviderDef) -> Option<Permissions> {
    let def = controller.definition();
    if !def.runs_with(provider.name) {
        return None;
    }
    let mut all = Permissions::new();
    let mut grant = |reach, resource: &str, name: Option<&str>, verbs: &[&'static str]| {
        for resource in spelled_out(resource) {
            let (resource, group) = resource.split_once('.').unwrap_or((&resource, ""));
            let (group, resource, name) = (group.into(), resource.into(), name.map(Into::into));
            all.entry(Subject { reach, group, resource, name }).or_default().extend(verbs);
        }
    };
    let kinds = def.kinds(ApiVersion::ALL);
    for kind in &kinds {
        grant(Reach::Cluster, &kind.resource_type().to_string(), None, WATCH);
    }
    for (resource, verbs) in def.rbac {
        grant(Reach::Cluster, resource, None, verbs);
    }
    // Events about objects without a namespace go to `default`.
    let events =
        if kinds.contains(&Kind::Pod) { Reach::Cluster } else { Reach::Namespace("default") };
    grant(events, "events", None, &["create", "patch"]);

    let (class, classes) = node_class(provider);
    if controller.needs_provider() {
        grant(Reach::Cluster, &format!("{classes}.{}", class.group), None, WATCH);
        grant(Reach::Cluster, "namespaces", Some("kube-system"), &["get"]);
        let is_called = |call| call == Call::Any || def.calls.contains(&call);
        for it in provider.grants.iter().filter(|it| is_called(it.call)) {
            grant(it.reach, it.resource, it.name, it.verbs);
        }
    }
    if def.is_kubelet() {
        grant(Reach::Namespace("kube-node-lease"), LEASES, None, &["create", "patch"]);
    }
    let lease = def.lease_name(&Scope { class: Some(class), ..Scope::default() });
    grant(Reach::Home, LEASES, Some(&lease), &["get", "update"]);
    if def.may_serve_every_class() {
        // To give way to a process that runs the same controller without `--node-class`.
        grant(Reach::Home, LEASES, Some(&def.lease_name(&Scope::default())), &["get"]);
    }
    // RBAC cannot limit creation by name.
    grant(Reach::Home, LEASES, None, &["create"]);
    Some(all)
}

/// The RBAC rules for each `place` that gets a role. Resources that differ in nothing else share a rule.
pub fn rules<P: Ord>(
    permissions: &Permissions,
    place: impl Fn(&Subject) -> P,
) -> BTreeMap<P, Vec<Value>> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (subject @ Subject { group, resource, name, .. }, verbs) in permissions {
        alike.entry((place(subject), group, name, verbs)).or_default().push(resource);
    }
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for ((place, group, name, verbs), resources) in alike {
        let mut rule = json!({"apiGroups": [group], "resources": resources, "verbs": verbs});
        if let Some(name) = name {
            rule["resourceNames"] = json!([name]);
        }
        // Whether keys keep their order depends on the features of the build.
        rule.sort_all_objects();
        rules.entry(place).or_default().push(rule);
    }
    rules
}
