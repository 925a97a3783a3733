//! Converts spread constraints, pod affinity and anti-affinity into rules on pod counts by domain.

use std::{cmp::Reverse, collections::HashMap};

use lifecycle_api::{
    Affinity, InclusionPolicy, Pod, PodAffinityTerm, PreferredPodTerm, SpreadConstraint,
    WhenUnsatisfiable,
};
use lifecycle_core::{Operator, RequirementSpec, names};

use crate::{
    Problem,
    mask::{Mask, Masks},
    matcher::Matcher,
    selector::{PodSelector, PodSets},
};

/// Replicas that prefer to be apart get and keep so many hosts or zones, even if that costs more.
pub(crate) const KEPT_DOMAINS: usize = 3;

/// A condition on the number of pods that `counter` has in a node's domain.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Rule {
    pub(crate) counter: usize,
    pub(crate) kind: RuleKind,
}

impl Rule {
    pub(crate) fn is_spread(&self) -> bool {
        matches!(self.kind, RuleKind::Spread { .. })
    }

    pub(crate) fn is_apart(&self) -> bool {
        matches!(self.kind, RuleKind::Apart { .. })
    }

    pub(crate) fn is_affinity(&self) -> bool {
        matches!(self.kind, RuleKind::Affinity { .. })
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum RuleKind {
    /// The count is at most `slack` above that of the emptiest domain.
    Spread { slack: usize, min_domains: usize },
    /// The count is not zero. A pod that matches its own terms may go anywhere while the counters
    /// in `first_of` are all zero, as in kube-scheduler.
    Affinity { first_of: Option<Vec<usize>> },
    /// The count is zero.
    AntiAffinity,
    /// The count is zero, until [`KEPT_DOMAINS`] domains have a pod. With `is_even` it is then at
    /// most their mean.
    Apart { is_even: bool },
}

/// Which pods a counter counts, and by which topology key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct CounterSpec<'a> {
    pub(crate) key: &'a str,
    set: usize,
    /// Whether to count the pods with anti-affinity to the set, instead of the pods in the set.
    counts_owners: bool,
    /// The nodes that count for a spread constraint.
    pub(crate) nodes: Option<Mask>,
}

/// The rules in a pod's own spec. Preferences are in the order in which they are dropped.
#[derive(Default)]
pub(crate) struct OwnRules {
    pub(crate) required: Vec<Rule>,
    pub(crate) preferred_terms: Vec<Rule>,
    pub(crate) preferred_spread: Vec<Rule>,
    /// The counters of those preferences that keep the pod away from its own replicas.
    pub(crate) apart: Vec<usize>,
}

/// Converts pods' specs into rules, and collects the counters that those rules need.
pub(crate) struct RuleSet<'a> {
    sets: PodSets<'a>,
    pub(crate) specs: Vec<CounterSpec<'a>>,
    ids: HashMap<CounterSpec<'a>, usize>,
    by_set: HashMap<usize, Vec<usize>>,
}

fn by_weight(terms: &[PreferredPodTerm]) -> Vec<&PodAffinityTerm> {
    let mut terms: Vec<_> = terms.iter().collect();
    terms.sort_by_key(|term| Reverse(term.weight));
    terms.into_iter().map(|preferred| &preferred.term).collect()
}

impl<'a> RuleSet<'a> {
    pub(crate) fn new(problem: &'a Problem) -> Self {
        let sets = PodSets::new(problem);
        Self { sets, specs: Vec::new(), ids: HashMap::new(), by_set: HashMap::new() }
    }

    fn counter(&mut self, spec: CounterSpec<'a>) -> usize {
        *self.ids.entry(spec).or_insert_with_key(|spec| {
            self.by_set.entry(spec.set).or_default().push(self.specs.len());
            self.specs.push(spec.clone());
            self.specs.len() - 1
        })
    }

    fn term_counter(&mut self, pod: &'a Pod, term: &'a PodAffinityTerm, owners: bool) -> usize {
        let set = self.sets.intern(vec![PodSelector::of_term(pod, term)]);
        self.counter(CounterSpec {
            key: &term.topology_key,
            set,
            counts_owners: owners,
            nodes: None,
        })
    }

    /// The counters that keep other pods away because of this pod's required anti-affinity.
    pub(crate) fn anti_counters(&mut self, pod: &'a Pod) -> Vec<usize> {
        let terms = pod.spec.affinity.iter().flat_map(|all| &all.pod_anti_affinity.required);
        terms.map(|term| self.term_counter(pod, term, true)).collect()
    }

    /// The counters that select `pod`, and the rules that other pods' anti-affinity imposes on it.
    /// The result is complete only after the rules of all pods have been read.
    pub(crate) fn memberships(&self, pod: &'a Pod) -> (Vec<usize>, Vec<Rule>) {
        let (mut counted_in, mut imposed) = (Vec::new(), Vec::new());
        let sets = self.sets.holding(pod);
        for &counter in sets.iter().filter_map(|set| self.by_set.get(set)).flatten() {
            if self.specs[counter].counts_owners {
                imposed.push(Rule { counter, kind: RuleKind::AntiAffinity });
            } else {
                counted_in.push(counter);
            }
        }
        (counted_in, imposed)
    }

    pub(crate) fn read(&mut self, pod: &'a Pod, matcher: &Matcher, masks: &Masks) -> OwnRules {
        let mut rules = OwnRules::default();
        for constraint in &pod.spec.spread {
            let rule = self.spread(pod, constraint, matcher, masks);
            match constraint.when_unsatisfiable {
                WhenUnsatisfiable::DoNotSchedule => rules.required.push(rule),
                WhenUnsatisfiable::ScheduleAnyway => rules.preferred_spread.push(rule),
            }
        }
        if let Some(affinity) = &pod.spec.affinity {
            self.read_affinity(pod, affinity, &mut rules);
        }
        let soft = rules.preferred_terms.iter().filter(|it| !it.is_affinity());
        let counters = soft.chain(&rules.preferred_spread).map(|it| it.counter);
        rules.apart = counters.filter(|&it| self.sets.contains(self.specs[it].set, pod)).collect();
        // Hosts can be had even where zones cannot, so they are given up last.
        rules.apart.sort_by_key(|&it| self.specs[it].key == names::HOSTNAME);
        rules
    }

    fn read_affinity(&mut self, pod: &'a Pod, affinity: &'a Affinity, rules: &mut OwnRules) {
        rules.required.extend(self.affinity(pod, &affinity.pod_affinity.required));
        for term in &affinity.pod_anti_affinity.required {
            rules.required.push(self.anti_affinity(pod, term));
        }
        for term in by_weight(&affinity.pod_affinity.preferred) {
            rules.preferred_terms.extend(self.affinity(pod, std::slice::from_ref(term)));
        }
        for term in by_weight(&affinity.pod_anti_affinity.preferred) {
            rules.preferred_terms.push(self.anti_affinity(pod, term));
        }
    }

    fn anti_affinity(&mut self, pod: &'a Pod, term: &'a PodAffinityTerm) -> Rule {
        Rule { counter: self.term_counter(pod, term, false), kind: RuleKind::AntiAffinity }
    }

    /// kube-scheduler counts only the pods that match all the terms at once.
    fn affinity(&mut self, pod: &'a Pod, terms: &'a [PodAffinityTerm]) -> Vec<Rule> {
        if terms.is_empty() {
            return Vec::new();
        }
        let set = self.sets.intern(terms.iter().map(|t| PodSelector::of_term(pod, t)).collect());
        let spec = |key| CounterSpec { key, set, counts_owners: false, nodes: None };
        let counters: Vec<_> = terms.iter().map(|t| self.counter(spec(&t.topology_key))).collect();
        let first_of = self.sets.contains(set, pod).then(|| counters.clone());
        let kind = RuleKind::Affinity { first_of };
        counters.into_iter().map(|counter| Rule { counter, kind: kind.clone() }).collect()
    }

    fn spread(
        &mut self,
        pod: &'a Pod,
        constraint: &'a SpreadConstraint,
        matcher: &Matcher,
        masks: &Masks,
    ) -> Rule {
        let mut nodes = match constraint.node_affinity_policy {
            Some(InclusionPolicy::Ignore) => matcher.all(),
            _ => matcher.selected_by(&pod.spec),
        };
        if constraint.node_taints_policy == Some(InclusionPolicy::Honor) {
            nodes &= matcher.tolerated(&pod.spec.tolerations);
        }
        // kube-scheduler leaves out a node that lacks the key of any required constraint.
        let is_required = |other: &&SpreadConstraint| {
            other.when_unsatisfiable == WhenUnsatisfiable::DoNotSchedule
        };
        for other in pod.spec.spread.iter().filter(is_required).chain([constraint]) {
            let has_key = RequirementSpec::new(&other.topology_key, Operator::Exists, [""; 0]);
            matcher.narrow(&mut nodes, &has_key);
        }
        // kube-scheduler counts no pods for an empty selector.
        let selector = PodSelector::of_spread(pod, constraint);
        let selector = if selector.is_blank() { selector.picking_none() } else { selector };
        let set = self.sets.intern(vec![selector]);
        let slack = (constraint.max_skew.max(1) - u32::from(self.sets.contains(set, pod))) as usize;
        let min_domains = constraint.min_domains.unwrap_or(1) as usize;
        let (key, nodes) = (&*constraint.topology_key, Some(masks.intern(nodes)));
        let counter = self.counter(CounterSpec { key, set, counts_owners: false, nodes });
        Rule { counter, kind: RuleKind::Spread { slack, min_domains } }
    }
}
