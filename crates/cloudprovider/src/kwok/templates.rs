//! Turns template Nodes into groups.

use std::collections::BTreeMap;

use lifecycle_api::{Node, keys};
use lifecycle_core::{Effect, Taint, merge, names, text::first_few};

use super::{
    config::{Config, embedded},
    node_keys, sanitize, types,
};
use crate::{
    InstanceType, Offering,
    manifests::{self, Object},
    validate,
};

const DEFAULT_MAX: usize = 200;

#[derive(Debug, Clone)]
pub(super) struct Group {
    pub(super) name: String,
    pub(super) min: usize,
    pub(super) max: usize,
    /// The target that the templates ask for.
    pub(super) desired: usize,
    /// What its Nodes have in common.
    pub(super) shape: Node,
    pub(super) instance_type: InstanceType,
}

/// The Nodes among `objects`, and those in the manifest of a templates ConfigMap.
pub(super) fn nodes(
    mut objects: Vec<Object>,
    warnings: &mut Vec<String>,
) -> Result<Vec<Node>, String> {
    for text in embedded(&objects, "templates").collect::<Vec<_>>() {
        let inner = manifests::parse(text.as_bytes());
        objects.extend(inner.map_err(|error| format!("the ConfigMap's templates key {error}"))?);
    }
    let (mut nodes, mut skipped) = (Vec::new(), Vec::new());
    for object in &objects {
        let name = object.name();
        match object.kind() {
            "Node" => nodes.push(object.decode().map_err(|why| format!("node {name:?}: {why}"))?),
            "" => skipped.push(format!("{name:?}, which has no kind")),
            kind => skipped.push(format!("{kind} {name:?}")),
        }
    }
    if nodes.is_empty() {
        let found = if skipped.is_empty() { "nothing".into() } else { first_few(&skipped, 3) };
        return Err(format!("holds no node (found {found}); add an object of kind Node"));
    }
    if !skipped.is_empty() {
        warnings.push(format!("skipped what is not a Node: {}", first_few(&skipped, 5)));
    }
    Ok(nodes)
}

/// A template written by hand may carry kwok's annotation, but it has no UID.
fn is_fake(node: &Node) -> bool {
    node.provider_id.starts_with(node_keys::PREFIX)
        || node_keys::is_simulated(node) && !node.meta.uid.is_empty()
}

/// The groups by name. The first template of a group gives its shape and bounds.
pub(super) fn groups(
    templates: &[Node],
    config: &Config,
    warnings: &mut Vec<String>,
) -> Result<BTreeMap<String, Group>, String> {
    let mut groups = BTreeMap::<String, Group>::new();
    let (mut fake, mut keyless) = (Vec::new(), Vec::new());
    for template in templates {
        let node = format!("{:?}", template.meta.name);
        if is_fake(template) {
            fake.push(node);
        } else if let Some(value) = config.group_by.value(template) {
            let name =
                template.meta.annotations.get(node_keys::GROUP).filter(|name| !name.is_empty());
            let name = name.unwrap_or(value);
            if let Some(group) = groups.get_mut(name) {
                group.desired = group.desired.saturating_add(1).min(group.max);
            } else {
                let group = group(name, template, config.skip_taint);
                groups.insert(name.into(), group.map_err(|why| format!("node {node}: {why}"))?);
            }
        } else {
            keyless.push(node);
        }
    }
    let key = &config.group_by;
    if groups.is_empty() {
        let aside = if fake.is_empty() { "" } else { " (simulated nodes are not templates)" };
        return Err(format!(
            "no node has {key}{aside}; add it, or name another key under nodegroups in the config"
        ));
    }
    if !keyless.is_empty() {
        warnings.push(format!("skipped nodes without {key}: {}", first_few(&keyless, 5)));
    }
    if !fake.is_empty() && !config.from_cluster {
        warnings.push(format!("skipped simulated nodes: {}", first_few(&fake, 5)));
    }
    Ok(groups)
}

fn count(template: &Node, key: &str) -> Result<Option<usize>, String> {
    let text = template.meta.annotations.get(key).map(str::trim).filter(|text| !text.is_empty());
    let parse = |text: &str| {
        text.parse().map_err(|_| format!("{key} is {text:?}; use a whole number from 0 up"))
    };
    text.map(parse).transpose()
}

fn group(name: &str, template: &Node, skip_taint: bool) -> Result<Group, String> {
    let min = count(template, node_keys::MIN)?.unwrap_or(0);
    let max = count(template, node_keys::MAX)?.unwrap_or(DEFAULT_MAX);
    let desired = count(template, node_keys::DESIRED)?.unwrap_or(min);
    if min > max {
        return Err(format!(
            "{} is {min}, above max-count {max}; change one of them",
            node_keys::MIN
        ));
    }
    if !(min..=max).contains(&desired) {
        return Err(format!("{} is {desired}; keep it from {min} to {max}", node_keys::DESIRED));
    }

    let mut shape = sanitize::shape(template);
    shape.meta.annotations.set(node_keys::GROUP, name);
    if !skip_taint {
        let taint = Taint::new("kwok-provider", Effect::NoSchedule).with_value("true");
        merge::add_missing(&mut shape.taints, &[taint]);
    }
    let instance_type = instance_type(name, &shape, max > 0);
    if !shape.meta.labels.contains(names::INSTANCE_TYPE) {
        shape.meta.labels.set(names::INSTANCE_TYPE, instance_type.name.as_str());
    }
    validate::labels(&shape.meta.labels)?;
    validate::amounts("allocatable", &shape.allocatable)?;
    validate::instance_type(&instance_type)?;
    Ok(Group { name: name.into(), min, max, desired, shape, instance_type })
}

fn instance_type(group: &str, shape: &Node, available: bool) -> InstanceType {
    let mut labels = shape.meta.labels.clone();
    let zone = labels.remove(names::ZONE).unwrap_or_default();
    let capacity_type = labels.remove(keys::CAPACITY_TYPE).unwrap_or_else(|| "on-demand".into());
    labels.retain(|key, _| names::current_key(key) != names::INSTANCE_TYPE);

    let price = types::price(&shape.capacity, &capacity_type);
    let mut offering = Offering::new(&*zone, &*capacity_type, price);
    offering.available = available;
    let mut it =
        InstanceType::new(node_keys::label_value(group), shape.capacity.clone(), vec![offering]);
    it.labels = labels;
    it.taints = shape.taints.clone();
    // Measured from `allocatable`, so that huge pages are not taken off the memory twice.
    let mut overhead = it.allocatable();
    overhead.subtract(&shape.allocatable);
    overhead.drop_zeros();
    it.overhead = overhead;
    it
}
