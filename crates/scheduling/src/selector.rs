//! Sets of pods, as topology rules describe them, and an index from a pod to the sets it is in.

use std::collections::HashMap;

use lifecycle_api::{Pod, PodAffinityTerm, SpreadConstraint, WhenUnsatisfiable};
use lifecycle_core::{LabelSelector, Labels, Operator, RequirementSpec};

use crate::Problem;

/// Selects the pods of one affinity term or spread constraint.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct PodSelector<'a> {
    namespaces: Vec<&'a str>,
    namespace_selector: Option<&'a LabelSelector>,
    labels: Option<&'a LabelSelector>,
    /// Labels of the rule's owner, and whether a pod must have or must lack each.
    own_labels: Vec<(&'a str, &'a str, bool)>,
}

fn own_labels<'a>(pod: &'a Pod, keys: &'a [String], same: bool) -> Vec<(&'a str, &'a str, bool)> {
    keys.iter().filter_map(|key| Some((&**key, pod.meta.labels.get(key)?, same))).collect()
}

impl<'a> PodSelector<'a> {
    pub(crate) fn of_term(pod: &'a Pod, term: &'a PodAffinityTerm) -> Self {
        let mut namespaces: Vec<_> = term.namespaces.iter().map(String::as_str).collect();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(&pod.meta.namespace);
        }
        let mut own = own_labels(pod, &term.match_label_keys, true);
        own.extend(own_labels(pod, &term.mismatch_label_keys, false));
        Self {
            namespaces,
            namespace_selector: term.namespace_selector.as_ref(),
            labels: term.label_selector.as_ref(),
            own_labels: own,
        }
    }

    pub(crate) fn of_spread(pod: &'a Pod, constraint: &'a SpreadConstraint) -> Self {
        Self {
            namespaces: vec![&pod.meta.namespace],
            namespace_selector: None,
            labels: constraint.label_selector.as_ref(),
            own_labels: own_labels(pod, &constraint.match_label_keys, true),
        }
    }

    /// The pods that `pod` prefers to keep away from, each with the topology key.
    pub(crate) fn preferred_apart(pod: &'a Pod) -> impl Iterator<Item = (Self, &'a str)> {
        let spread = pod.spec.spread.iter();
        let spread = spread.filter(|it| it.when_unsatisfiable == WhenUnsatisfiable::ScheduleAnyway);
        let terms = pod.spec.affinity.iter().flat_map(|it| &it.pod_anti_affinity.preferred);
        (spread.map(|it| (Self::of_spread(pod, it), &*it.topology_key)))
            .chain(terms.map(|it| (Self::of_term(pod, &it.term), &*it.term.topology_key)))
    }

    /// Whether it picks every pod of its namespaces.
    pub(crate) fn is_blank(&self) -> bool {
        self.own_labels.is_empty() && self.labels == Some(&LabelSelector::default())
    }

    pub(crate) fn picking_none(self) -> Self {
        Self { labels: None, ..self }
    }

    /// The labels to index the selector by: every selected pod has one. `None` if it needs a scan.
    fn index_labels(&self) -> Option<Vec<(&'a str, &'a str)>> {
        let Some(labels) = self.labels else { return Some(Vec::new()) };
        // The last key is usually the most specific: `app` sorts before `app.kubernetes.io/name`.
        if let Some(label) = labels.match_labels.iter().last() {
            return Some(vec![label]);
        }
        let is_list = |spec: &&RequirementSpec| spec.operator == Operator::In;
        let list = labels.match_expressions.iter().find(is_list)?;
        Some(list.values.iter().map(|value| (&*list.key, &**value)).collect())
    }
}

/// Interns sets of pods, each the intersection of some selectors.
#[derive(Default)]
pub(crate) struct PodSets<'a> {
    namespaces: HashMap<&'a str, &'a Labels>,
    sets: Vec<Vec<PodSelector<'a>>>,
    ids: HashMap<Vec<PodSelector<'a>>, usize>,
    by_label: HashMap<(&'a str, &'a str), Vec<usize>>,
    unindexed: Vec<usize>,
}

impl<'a> PodSets<'a> {
    pub(crate) fn new(problem: &'a Problem) -> Self {
        let namespaces = problem.namespaces.iter().map(|n| (&*n.meta.name, &n.meta.labels));
        Self { namespaces: namespaces.collect(), ..Self::default() }
    }

    pub(crate) fn intern(&mut self, selectors: Vec<PodSelector<'a>>) -> usize {
        *self.ids.entry(selectors).or_insert_with_key(|selectors| {
            let id = self.sets.len();
            match selectors.iter().find_map(PodSelector::index_labels) {
                Some(labels) => {
                    labels.into_iter().for_each(|l| self.by_label.entry(l).or_default().push(id));
                }
                None => self.unindexed.push(id),
            }
            self.sets.push(selectors.clone());
            id
        })
    }

    pub(crate) fn contains(&self, set: usize, pod: &Pod) -> bool {
        let (namespace, labels) = (&*pod.meta.namespace, &pod.meta.labels);
        let selects_namespace = |selector: &LabelSelector| {
            selector.matches(self.namespaces.get(namespace).copied().unwrap_or(&Labels::new()))
        };
        self.sets[set].iter().all(|selector| {
            (selector.namespaces.contains(&namespace)
                || selector.namespace_selector.is_some_and(selects_namespace))
                && selector.labels.is_some_and(|wanted| wanted.matches(labels))
                && (selector.own_labels.iter())
                    .all(|&(key, value, same)| (labels.get(key) == Some(value)) == same)
        })
    }

    /// The sets that hold `pod`, in order.
    pub(crate) fn holding(&self, pod: &'a Pod) -> Vec<usize> {
        let indexed =
            pod.meta.labels.iter().filter_map(|label| self.by_label.get(&label)).flatten();
        let candidates = indexed.chain(&self.unindexed).copied();
        let mut sets: Vec<_> = candidates.filter(|&set| self.contains(set, pod)).collect();
        sets.sort_unstable();
        sets.dedup();
        sets
    }
}
