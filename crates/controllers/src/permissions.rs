//! Turns a controller's definition into the RBAC rules from which the chart's roles are generated.

use std::collections::{BTreeMap, BTreeSet};

use cluster_state::Kind;
use kube::Resource;
use lifecycle_api::{ApiVersion, ClassKind, ExecNodeClass, KWOKNodeClass};

use crate::{Controller, cli::ProviderName, runtime::Scope};

/// Where a permission holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// In the whole cluster.
    Cluster,
    /// In the namespace that Joiner runs in.
    Home,
    /// In this namespace.
    Namespace(&'static str),
    /// In the namespace of Cluster API's Cluster, in the management cluster.
    Management,
}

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

/// The kind of a built-in provider's node classes, and their resource.
pub fn node_class(provider: ProviderName) -> (ClassKind, String) {
    match provider {
        ProviderName::Kwok => (ClassKind::of::<KWOKNodeClass>(), KWOKNodeClass::plural(&()).into()),
        ProviderName::Exec => (ClassKind::of::<ExecNodeClass>(), ExecNodeClass::plural(&()).into()),
        #[cfg(feature = "cluster-api")]
        ProviderName::ClusterApi => {
            use lifecycle_api::ClusterAPINodeClass as Class;
            (ClassKind::of::<Class>(), Class::plural(&()).into())
        }
    }
}

/// What the calls that `controller` makes to the cluster-api provider need. The chart replaces
/// `CLUSTER` with the Cluster's name, and `KIND` and `GROUP` with each kind that is cloned.
#[cfg(feature = "cluster-api")]
fn for_cluster_api(
    controller: Controller,
    mut grant: impl FnMut(Reach, &str, Option<&str>, &[&'static str]),
) {
    use Controller::{Disruption, Gc, Launch, Provisioning, Termination};
    let (read, machines) = (&["get", "list", "watch"], "machines.cluster.x-k8s.io");
    grant(Reach::Management, "clusters.cluster.x-k8s.io", Some("CLUSTER"), read);
    grant(Reach::Management, machines, None, read);
    if [Launch, Gc, Termination].contains(&controller) {
        grant(Reach::Management, machines, None, &["patch", "delete"]);
    }
    if [Launch, Provisioning, Disruption].contains(&controller) {
        grant(Reach::Management, "machinedeployments.cluster.x-k8s.io", None, WATCH);
        grant(Reach::Management, "KINDtemplates.GROUP", None, WATCH);
        let status = "clusterapinodeclasses/status.karpenter.cluster.x-k8s.io";
        grant(Reach::Cluster, status, None, &["patch"]);
    }
    if controller == Launch {
        grant(Reach::Management, machines, None, &["create"]);
        grant(Reach::Management, "KINDs.GROUP", None, &["create"]);
    }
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
pub fn permissions(controller: Controller, provider: ProviderName) -> Option<Permissions> {
    let (def, is_simulated) = (controller.definition(), provider == ProviderName::Kwok);
    if controller == Controller::Kwok && !is_simulated {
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
    let provided = if is_simulated { def.kwok_rbac } else { &[] };
    for (resource, verbs) in def.rbac.iter().chain(provided) {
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
        #[cfg(feature = "cluster-api")]
        if provider == ProviderName::ClusterApi {
            for_cluster_api(controller, &mut grant);
        }
        if is_simulated {
            grant(Reach::Home, "configmaps", None, &["get", "list", "watch"]);
        }
    }
    if controller == Controller::Kwok {
        grant(Reach::Namespace("kube-node-lease"), LEASES, None, &["create", "patch"]);
    }
    let lease = def.lease_name(&Scope { class: Some(class), ..Scope::default() });
    grant(Reach::Home, LEASES, Some(&lease), &["get", "update"]);
    if def.may_serve_every_class() {
        // To warn of a process that runs the same controller without `--node-class`.
        grant(Reach::Home, LEASES, Some(&def.lease_name(&Scope::default())), &["get"]);
    }
    // RBAC cannot limit creation by name.
    grant(Reach::Home, LEASES, None, &["create"]);
    Some(all)
}
