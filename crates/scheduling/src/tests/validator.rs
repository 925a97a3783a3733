//! Checks a plan the slow way, by launching its claims and binding its pods as kube-scheduler
//! would. It shares no code with the solver.

use std::collections::{BTreeMap, BTreeSet};

use lifecycle_api::{
    Choice, InclusionPolicy, NodeSelector, Pod, PodAffinityTerm, WhenUnsatisfiable, keys,
    validate_requirement,
};
use lifecycle_core::{Effect, Quantity, Resources, names};

use crate::{ExistingNode, NewNode, Plan, PoolSupply, Problem};

pub(super) fn launched(
    at: usize,
    supply: &PoolSupply,
    new: &NewNode,
    choice: Choice,
) -> ExistingNode {
    let mut labels = supply.pool.claim_labels();
    labels.overlay(&new.labels);
    labels.overlay(&choice.labels());
    labels.set(keys::REGISTERED, "true");
    labels.set(keys::INITIALIZED, "true");
    let mut node =
        ExistingNode::new(format!("new-{at}"), labels, choice.instance_type.allocatable());
    node.taints = [&supply.pool.template.taints[..], &choice.instance_type.taints].concat();
    node.attach_limits =
        supply.attach_limits.get(&choice.instance_type.name).cloned().unwrap_or_default();
    node
}

fn label<'n>(node: &'n ExistingNode, key: &str) -> Option<&'n str> {
    let key = if key.ends_with("/zone") { names::ZONE } else { key };
    node.labels.get(names::current_key(key)).or((key == names::HOSTNAME).then_some(&node.id))
}

fn selects(selector: &NodeSelector, node: &ExistingNode) -> bool {
    selector.terms.iter().any(|term| {
        term.match_expressions.len() + term.match_fields.len() > 0
            && term.match_expressions.iter().all(|spec| spec.matches(label(node, &spec.key)))
            && term.match_fields.iter().all(|spec| spec.matches(Some(&node.id)))
    })
}

fn wants(pod: &Pod, node: &ExistingNode) -> bool {
    let mut required = pod.spec.affinity.iter().flat_map(|a| &a.node_affinity.required);
    pod.spec.node_selector.iter().all(|(key, value)| label(node, key) == Some(value))
        && required.all(|selector| selects(selector, node))
}

fn tolerates(pod: &Pod, node: &ExistingNode) -> bool {
    let mut binding = node.taints.iter().filter(|taint| taint.effect != Effect::PreferNoSchedule);
    binding.all(|taint| taint.is_tolerated_by(&pod.spec.tolerations))
}

fn staying<'p>(problem: &Problem, node: &'p ExistingNode) -> Vec<&'p Pod> {
    let leaves = |pod: &Pod| {
        !pod.meta.name.is_empty()
            && problem.pods.iter().any(|pending| pending.pod.path() == pod.path())
    };
    node.pods.iter().map(|pod| &**pod).filter(|pod| !pod.is_finished() && !leaves(pod)).collect()
}

/// The pods that stay on `node`, and the daemon pods that it will get.
fn present<'p>(problem: &'p Problem, node: &'p ExistingNode) -> Vec<&'p Pod> {
    let mut present = staying(problem, node);
    let daemons = problem.daemons.iter().map(|daemon| &**daemon);
    if node.takes_pods && !present.iter().any(|pod| pod.is_daemon()) {
        present.extend(daemons.filter(|daemon| wants(daemon, node) && tolerates(daemon, node)));
    }
    present
}

/// Checks the constraints that involve only one node.
fn check_node(problem: &Problem, node: &ExistingNode, added: &[usize]) {
    let mut present = present(problem, node);
    let mut used = Resources::new();
    present.iter().for_each(|pod| used.add(&pod.spec.requests));
    for pod in added.iter().map(|&pod| &*problem.pods[pod].pod) {
        assert!(node.takes_pods && wants(pod, node) && tolerates(pod, node), "{pod:?} on {node:?}");
        used.add(&pod.spec.requests);
        for (name, _) in pod.spec.requests.entries().filter(|(_, amount)| !amount.is_zero()) {
            assert!(used.amount(name) <= node.allocatable.amount(name), "{name} of {}", node.id);
        }
        for port in &pod.spec.host_ports {
            assert!(!present.iter().flat_map(|p| &p.spec.host_ports).any(|p| p.clashes_with(port)));
        }
        present.push(pod);
        for name in &pod.volume_claims {
            let (driver, reach) = volume(problem, name);
            assert!(reach.is_none_or(|reach| selects(&reach, node)), "{name} from {}", node.id);
            let all = present.iter().flat_map(|pod| &pod.volume_claims);
            let attached: BTreeSet<_> =
                all.filter(|name| volume(problem, name).0 == driver).collect();
            assert!(
                node.attach_limits.get(driver).is_none_or(|&most| attached.len() <= most as usize)
            );
        }
    }
}

fn volume<'p>(problem: &'p Problem, claim: &str) -> (&'p str, Option<NodeSelector>) {
    let claim = problem.volume_claims.iter().find(|c| c.meta.name == claim).unwrap();
    if let Some(volume) =
        problem.volumes.iter().find(|v| Some(&*v.meta.name) == claim.volume_name())
    {
        return (volume.driver().unwrap_or(""), volume.reachable_from().cloned());
    }
    let class = problem.storage_classes.iter().find(|c| Some(&*c.meta.name) == claim.class_name());
    (&class.unwrap().provisioner, class.unwrap().reachable_from())
}

fn picks(problem: &Problem, owner: &Pod, term: &PodAffinityTerm, pod: &Pod) -> bool {
    let namespace = problem.namespaces.iter().find(|n| n.meta.name == pod.meta.namespace);
    let labels = namespace.map(|n| n.meta.labels.clone()).unwrap_or_default();
    let in_namespace = match &term.namespace_selector {
        None if term.namespaces.is_empty() => owner.meta.namespace == pod.meta.namespace,
        selector => {
            term.namespaces.contains(&pod.meta.namespace)
                || selector.as_ref().is_some_and(|selector| selector.matches(&labels))
        }
    };
    in_namespace && term.label_selector.as_ref().is_some_and(|s| s.matches(&pod.meta.labels))
}

/// Checks the rules about other pods, with every node up and `bound` already in place.
fn check_topology(
    problem: &Problem,
    nodes: &[ExistingNode],
    bound: &[(&Pod, usize)],
    pod: &Pod,
    at: usize,
) {
    let near = |key: &str, other: usize| {
        label(&nodes[at], key).is_some_and(|value| label(&nodes[other], key) == Some(value))
    };
    let avoids = |owner: &Pod, target: &Pod, node: usize| {
        let mut terms = owner.spec.affinity.iter().flat_map(|a| &a.pod_anti_affinity.required);
        terms.any(|term| near(&term.topology_key, node) && picks(problem, owner, term, target))
    };
    assert!(
        !bound.iter().any(|&(other, node)| avoids(pod, other, node) || avoids(other, pod, node))
    );

    let terms: Vec<_> = pod.spec.affinity.iter().flat_map(|a| &a.pod_affinity.required).collect();
    let is_friend = |other: &Pod| terms.iter().all(|term| picks(problem, pod, term, other));
    let friends = || bound.iter().filter(|(other, _)| is_friend(other)).map(|&(_, node)| node);
    let has_key =
        |node: usize| terms.iter().any(|t| label(&nodes[node], &t.topology_key).is_some());
    for term in &terms {
        let is_first = is_friend(pod) && !friends().any(has_key) && near(&term.topology_key, at);
        assert!(is_first || friends().any(|node| near(&term.topology_key, node)), "affinity");
    }

    let rules = || {
        pod.spec.spread.iter().filter(|c| c.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule)
    };
    for rule in rules() {
        let domain = |node| {
            let counts = rules().all(|rule| label(node, &rule.topology_key).is_some())
                && (rule.node_affinity_policy == Some(InclusionPolicy::Ignore) || wants(pod, node))
                && (rule.node_taints_policy != Some(InclusionPolicy::Honor)
                    || tolerates(pod, node));
            label(node, &rule.topology_key).filter(|_| counts)
        };
        let is_counted = |other: &Pod| {
            other.meta.namespace == pod.meta.namespace
                && rule.label_selector.as_ref().is_some_and(|s| s.matches(&other.meta.labels))
                && rule
                    .match_label_keys
                    .iter()
                    .all(|k| other.meta.labels.get(k) == pod.meta.labels.get(k))
        };
        let mut counts: BTreeMap<_, u32> =
            nodes.iter().filter_map(domain).map(|d| (d, 0)).collect();
        let counted = bound.iter().filter(|(other, _)| is_counted(other));
        counted
            .filter_map(|&(_, node)| domain(&nodes[node]))
            .for_each(|d| *counts.get_mut(d).unwrap() += 1);
        let enough = counts.len() >= rule.min_domains.unwrap_or(1) as usize;
        let least = if enough { *counts.values().min().unwrap() } else { 0 };
        let skew = counts[domain(&nodes[at]).unwrap()] + u32::from(is_counted(pod)) - least;
        assert!(skew <= rule.max_skew, "skew over {}: {counts:?}", rule.topology_key);
    }
}

/// Checks a claim, and returns each node that it could become, the likeliest first.
fn check_claim(
    problem: &Problem,
    at: usize,
    new: &NewNode,
    charged: &mut Resources,
) -> Vec<ExistingNode> {
    let supply = problem.pools.iter().find(|supply| supply.pool.key() == new.pool).unwrap();
    let mut choices = supply.catalogue.suitable(&new.requirements, &new.requests);
    choices.retain(|choice| choice.offering.is_in_stock());
    assert_eq!((choices[0].id(), choices[0].offering.price), (new.offering.clone(), new.price));
    assert!(!new.pods.is_empty() && !problem.set_aside.contains(&new.offering));
    for spec in new.requirements.to_specs() {
        validate_requirement(&spec).unwrap();
        assert!(!supply.pool.version.is_restricted(&spec.key));
    }
    let mut most = Resources::new();
    let types: Vec<_> =
        new.requirements.get(names::INSTANCE_TYPE).unwrap().listed().unwrap().collect();
    assert!(types.len() <= 60);
    types.iter().for_each(|name| most.raise_to(&supply.catalogue.get(name).unwrap().capacity));
    most.set(keys::NODES, Quantity::whole(1));
    charged.add(&most);
    for (name, &left) in supply.headroom.entries() {
        assert!(charged.amount(name) <= left.max(Quantity::ZERO), "limit on {name}");
    }
    let nodes: Vec<_> = choices.iter().map(|&choice| launched(at, supply, new, choice)).collect();
    let of_pool = supply.pool.requirements();
    for node in &nodes {
        assert_eq!(of_pool.iter().find(|(key, it)| !it.matches(node.labels.get(key))), None);
        check_node(problem, node, &new.pods);
    }
    for (key, requirement) in of_pool.iter() {
        let values: BTreeSet<_> = nodes.iter().filter_map(|node| node.labels.get(key)).collect();
        assert!(
            values.len() >= requirement.min_values().unwrap_or(0) as usize,
            "minValues of {key}"
        );
    }
    nodes
}

pub(super) fn check(problem: &Problem, plan: &Plan) {
    let mut seen: Vec<_> =
        plan.order.iter().copied().chain(plan.unplaced.iter().map(|u| u.pod)).collect();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..problem.pods.len()));
    assert!(plan.new_nodes.len() <= problem.max_new_nodes.unwrap_or(usize::MAX));

    let mut homes: Vec<_> = plan.placements.iter().map(|p| (p.pod, p.node)).collect();
    for (at, node) in problem.nodes.iter().enumerate() {
        let added: Vec<_> = homes.iter().filter(|home| home.1 == at).map(|home| home.0).collect();
        check_node(problem, node, &added);
    }
    // The nodes if every launch gets its first choice, and if every launch gets its last.
    let mut clusters = [problem.nodes.clone(), problem.nodes.clone()];
    let mut charged = BTreeMap::new();
    for (at, new) in plan.new_nodes.iter().enumerate() {
        let nodes = check_claim(
            problem,
            problem.nodes.len() + at,
            new,
            charged.entry(&new.pool.name).or_default(),
        );
        homes.extend(new.pods.iter().map(|&pod| (pod, problem.nodes.len() + at)));
        clusters[0].extend(nodes.first().cloned());
        clusters[1].extend(nodes.last().cloned());
    }
    assert_eq!(homes.len(), plan.order.len());
    let homes: BTreeMap<_, _> = homes.into_iter().collect();
    for nodes in &clusters {
        let on = |(at, node)| present(problem, node).into_iter().map(move |pod| (pod, at));
        let mut bound: Vec<_> = nodes.iter().enumerate().flat_map(on).collect();
        for index in &plan.order {
            let pod = &*problem.pods[*index].pod;
            check_topology(problem, nodes, &bound, pod, homes[index]);
            bound.push((pod, homes[index]));
        }
    }
}
