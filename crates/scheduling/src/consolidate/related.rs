//! Finds the nodes whose pods decide, through a rule by zone or another wide domain, where the pods
//! of some other nodes may go. A rule by hostname involves only the node that takes the pod.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use lifecycle_api::WhenUnsatisfiable;
use lifecycle_core::names;

use crate::{
    Problem,
    rules::KEPT_DOMAINS,
    selector::{PodSelector, PodSets},
};

/// What nodes can have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Link {
    /// A pod of this set.
    Member(usize),
    /// A pod with anti-affinity to this set.
    Avoider(usize),
    /// A pod of this set, which prefers to be apart. A few such nodes in different domains are enough.
    Apart(usize),
}

pub(super) struct Related {
    /// For each node, what its pods are to other pods, and what they must know of.
    links: Vec<(BTreeSet<Link>, BTreeSet<Link>)>,
    nodes: HashMap<Link, BTreeSet<usize>>,
    /// One node of each domain, because an empty domain counts for a spread constraint too.
    domains: Vec<usize>,
}

impl Related {
    pub(super) fn new(problem: &Problem) -> Self {
        let (mut sets, mut keys) = (PodSets::new(problem), BTreeSet::new());
        let mut links = vec![(BTreeSet::new(), BTreeSet::new()); problem.nodes.len()];
        let mut domains = HashMap::<_, BTreeMap<_, HashSet<_>>>::new();
        for (node, (is, needs)) in problem.nodes.iter().zip(&mut links) {
            for pod in &node.pods {
                for (selector, key) in PodSelector::preferred_apart(pod) {
                    let set = sets.intern(vec![selector]);
                    needs.insert(Link::Apart(set));
                    domains.entry(set).or_default().entry(key).or_default();
                }
                for rule in &pod.spec.spread {
                    if rule.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule
                        && rule.topology_key != names::HOSTNAME
                    {
                        needs.insert(Link::Member(
                            sets.intern(vec![PodSelector::of_spread(pod, rule)]),
                        ));
                        keys.insert(&rule.topology_key);
                    }
                }
                let Some(affinity) = &pod.spec.affinity else { continue };
                // Even by hostname, a pod may be the first of its set only if there is no other.
                for term in &affinity.pod_affinity.required {
                    needs.insert(Link::Member(sets.intern(vec![PodSelector::of_term(pod, term)])));
                }
                let apart = affinity.pod_anti_affinity.required.iter();
                for term in apart.filter(|it| it.topology_key != names::HOSTNAME) {
                    let set = sets.intern(vec![PodSelector::of_term(pod, term)]);
                    needs.insert(Link::Member(set));
                    is.insert(Link::Avoider(set));
                }
            }
        }
        let mut nodes = HashMap::<_, BTreeSet<_>>::new();
        let is_unused = links.iter().all(|(_, needs)| needs.is_empty());
        for (at, (is, needs)) in links.iter_mut().enumerate().filter(|_| !is_unused) {
            for set in problem.nodes[at].pods.iter().flat_map(|pod| sets.holding(pod)) {
                is.insert(Link::Member(set));
                needs.insert(Link::Avoider(set));
                for (key, seen) in domains.get_mut(&set).into_iter().flatten() {
                    if seen.len() < 2 * KEPT_DOMAINS
                        && seen.insert(problem.nodes[at].labels.get(key))
                    {
                        is.insert(Link::Apart(set));
                    }
                }
            }
            for link in &*is {
                nodes.entry(*link).or_default().insert(at);
            }
        }
        let mut seen = HashSet::new();
        let domains = (0..problem.nodes.len()).filter(|&at| {
            let labels = &problem.nodes[at].labels;
            seen.insert(keys.iter().map(|key| labels.get(key)).collect::<Vec<_>>())
        });
        Self { domains: domains.filter(|_| !keys.is_empty()).collect(), links, nodes }
    }

    /// The nodes besides `known` that matter to the pods of `members`.
    pub(super) fn outside(&self, members: &[usize], known: &[usize]) -> BTreeSet<usize> {
        let needs: BTreeSet<_> = members.iter().flat_map(|&node| &self.links[node].1).collect();
        let linked = needs.into_iter().filter_map(|link| self.nodes.get(link)).flatten();
        let mut found: BTreeSet<_> = linked.chain(&self.domains).copied().collect();
        for node in known {
            found.remove(node);
        }
        found
    }

    /// Any of `hosts` may now have any pod of `removed`.
    pub(super) fn note_move(&mut self, removed: &[usize], hosts: &BTreeSet<usize>) {
        let moved: BTreeSet<_> = removed.iter().flat_map(|&node| &self.links[node].0).collect();
        for link in moved {
            self.nodes.entry(*link).or_default().extend(hosts);
        }
    }
}
