//! Checks that a move leaves replicas that prefer to be apart as many hosts and zones as they keep.

use std::collections::{BTreeMap, BTreeSet};

use lifecycle_core::names;

use super::{Stay, member::Removed};
use crate::{
    NewNode, Plan, Problem,
    rules::KEPT_DOMAINS,
    selector::{PodSelector, PodSets},
};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Domain<'a> {
    Host(usize),
    Value(&'a str),
}

fn of_new<'a>(node: &'a NewNode, key: &str) -> Option<&'a str> {
    let zone = Some(&*node.offering.zone).filter(|it| key == names::ZONE && !it.is_empty());
    zone.or(node.labels.get(key))
}

/// The first `count` pods of `problem` leave its nodes `removed` as `plan` says.
pub(super) fn check(
    problem: &Problem,
    removed: &Removed,
    plan: &Plan,
    count: usize,
) -> Result<(), Stay> {
    let (mut sets, mut rules) = (PodSets::new(problem), BTreeMap::new());
    for pod in problem.pods.iter().take(count).filter(|_| !problem.ignores_preferences) {
        for (selector, key) in PodSelector::preferred_apart(&pod.pod) {
            let set = sets.intern(vec![selector]);
            if sets.contains(set, &pod.pod) {
                rules.entry((set, key)).or_insert((&*pod.pod, BTreeSet::new(), BTreeSet::new()));
            }
        }
    }
    if rules.is_empty() {
        return Ok(());
    }
    let all = problem.nodes.iter().enumerate();
    let bound = all.flat_map(|(node, it)| it.pods.iter().map(move |pod| (node, &**pod)));
    let bound = bound.filter(|(_, pod)| !pod.is_finished() && !pod.meta.is_deleting());
    let moved = |pod: usize| (pod < count).then(|| &*problem.pods[pod].pod);
    let on_existing = plan.placements.iter().filter_map(|it| Some((it.node, moved(it.pod)?)));
    let new = (problem.nodes.len()..).zip(&plan.new_nodes);
    let on_new =
        new.flat_map(|(node, it)| it.pods.iter().filter_map(move |&pod| Some((node, moved(pod)?))));
    let places = (bound.map(|it| (it, true, !removed.contains(it.0))))
        .chain(on_existing.chain(on_new).map(|it| (it, false, true)));
    for ((node, pod), is_before, is_after) in places {
        for set in sets.holding(pod) {
            for ((_, key), (_, before, after)) in rules.range_mut((set, "")..(set + 1, "")) {
                let domain = || match problem.nodes.get(node) {
                    _ if *key == names::HOSTNAME => Some(Domain::Host(node)),
                    Some(existing) => existing.labels.get(key).map(Domain::Value),
                    None => {
                        of_new(&plan.new_nodes[node - problem.nodes.len()], key).map(Domain::Value)
                    }
                };
                before.extend(domain().filter(|_| is_before));
                after.extend(domain().filter(|_| is_after));
            }
        }
    }
    let lost = rules
        .into_iter()
        .find(|(_, (_, before, after))| after.len() < before.len().min(KEPT_DOMAINS));
    lost.map_or(Ok(()), |((_, key), (pod, ..))| {
        Err(Stay::Apart { pod: pod.path(), key: key.into() })
    })
}
