//! What the chart's templates need to know about each controller: its flags and its RBAC rules.

use std::fmt::Write;

use anyhow::Result;
use cloudprovider::{Reach, definition::ProviderDef};
use controllers::{
    Controller,
    cli::Program,
    declared::{Subject, node_class, permissions, rules},
};

/// The chart's roles, probes and mounts depend on these, so its `flags` value may not set them.
const RESERVED: [&str; 16] = [
    "bind-address",
    "cluster-api-cluster",
    "cluster-api-kubeconfig",
    "cluster-api-provider-id-prefix",
    "cluster-name",
    "context",
    "disable-leader-election",
    "exec-command",
    "health-probe-port",
    "interruption-queue",
    "kubeconfig",
    "leader-election-name",
    "leader-election-namespace",
    "metrics-port",
    "node-class",
    "provider",
];

/// YAML with a rule to a line, so that a change of permissions is plain to see in a diff.
pub(super) fn needs(provider: &ProviderDef) -> Result<String> {
    let (class, _) = node_class(provider);
    let mut text = format!("nodeClass: {}/{}\ncontrollers:\n", class.group, class.kind);
    for controller in Controller::ALL {
        let Some(permissions) = permissions(*controller, provider) else { continue };
        let command = Program::single(*controller).command();
        let flags = command.get_arguments().filter_map(|arg| arg.get_long());
        let flags: Vec<_> = flags.filter(|flag| !RESERVED.contains(flag)).collect();
        let watches = |resource| {
            permissions.iter().any(|(it, verbs)| it.resource == resource && verbs.contains("watch"))
        };
        writeln!(text, "  {controller}:")?;
        writeln!(text, "    needsProvider: {}", controller.needs_provider())?;
        let takes_class = command.get_arguments().any(|arg| arg.get_id() == "node-class");
        writeln!(text, "    takesNodeClass: {takes_class}")?;
        writeln!(text, "    watchesPods: {}", watches("pods"))?;
        writeln!(text, "    flags: [{}]\n    rules:", flags.join(", "))?;
        for (place, rules) in rules(&permissions, place) {
            writeln!(text, "      {place}:")?;
            rules.iter().try_for_each(|rule| writeln!(text, "        - {rule}"))?;
        }
    }
    Ok(text)
}

/// Where the chart grants a permission. No namespace can have one of the capitalized names.
fn place(subject: &Subject) -> &'static str {
    match subject.reach {
        Reach::Cluster => "Cluster",
        Reach::Home if subject.resource == "leases" => "Election",
        Reach::Home => "Release",
        Reach::Management => "Management",
        Reach::Namespace(name) => name,
    }
}
