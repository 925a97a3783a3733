//! `joiner roles`.

use anyhow::Result;
use cloudprovider::{Reach, definition::ProviderDef};
use controllers::{
    Controller,
    cli::output,
    declared::{Permissions, permissions, rules},
};
use serde_json::json;

const RBAC: &str = "rbac.authorization.k8s.io";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The namespace that it runs in
    #[arg(short, long, value_name = "NAME", default_value = "joiner")]
    namespace: String,
}

pub(crate) fn print(
    Args { namespace }: &Args,
    provider: &ProviderDef,
    account: &str,
) -> Result<()> {
    let mut all = Permissions::new();
    for (subject, verbs) in
        Controller::ALL.iter().filter_map(|it| permissions(*it, provider)).flatten()
    {
        all.entry(subject).or_default().extend(verbs);
    }
    if all.extract_if(.., |it, _| it.reach == Reach::Management).count() > 0 {
        eprintln!("note: the rights in the management cluster are left out; the chart grants them");
    }
    let by_namespace = rules(&all, |it| match it.reach {
        Reach::Cluster | Reach::Management => None,
        Reach::Home => Some(namespace.as_str()),
        Reach::Namespace(name) => Some(name),
    });
    let metadata = json!({"name": account, "namespace": namespace});
    let mut objects =
        vec![json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})];
    // Accounts of one name in two namespaces must not share a role.
    let (name, version) = (format!("{namespace}:{account}"), format!("{RBAC}/v1"));
    for (place, rules) in by_namespace {
        let (kind, metadata) = match place {
            Some(place) => ("Role", json!({"name": name, "namespace": place})),
            None => ("ClusterRole", json!({"name": name})),
        };
        objects.push(
            json!({"apiVersion": version, "kind": kind, "metadata": metadata, "rules": rules}),
        );
        objects.push(json!({
            "apiVersion": version, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": namespace}],
        }));
    }
    output::yaml(&objects)
}
